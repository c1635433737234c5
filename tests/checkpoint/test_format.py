"""A checkpoint of every released format opens whole, and continues as it was due to."""

import json
import os
import shutil
import tarfile
from pathlib import Path

import pytest
import torch.nn.functional as F
from safetensors.torch import load_file

from tests.checkpoint.released_runs import PROGRAMS, TWO_PROCESSES, library_version
from tests.data.sources import SOURCES
from tests.support import DEVICE, ROOT, Recording, build_full, checkpoints, rows
from tests.tracking.test_tracker import Hoarding

pytestmark = [
    pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:Length of"),
    pytest.mark.skipif(DEVICE == "cuda", reason="the released runs drew their numbers on the CPU"),
]
FORMAT_1 = ROOT / "tests/fixtures/format_1"


def released():
    return json.loads((FORMAT_1 / "expected.json").read_text())


def unpack(name):
    """Put a released run into `ckpt`."""
    with tarfile.open(FORMAT_1 / "runs.tar.xz") as archive:
        members = [member for member in archive if member.name.split("/")[0] == name]
        archive.extractall(members=members, filter="data")
    os.rename(name, "ckpt")


def assert_restored(name, expected, resume_from=None):
    (restored := PROGRAMS[name](stop_at_step=expected["step"])).fit(resume_from)
    assert (restored.values(), restored.notes) == (expected["values"], [])


def assert_continues(name, expected):
    earlier_rows = rows()
    (trainer := PROGRAMS[name]()).fit()
    assert trainer.notes == expected["following"]
    assert rows()[: len(earlier_rows)] == earlier_rows
    return trainer


@pytest.mark.parametrize("name", [name for name in released() if name in SOURCES])
def test_each_kind_of_source(name):
    SOURCES[name]()  # which skips the test if its library is missing
    if (library := released()[name]["library"]) != library_version(name):
        pytest.skip(f"the batches were made by {library}")
    unpack(name)
    assert_restored(name, released()[name])
    assert_continues(name, released()[name])


@pytest.mark.parametrize("name", ["found state", "curriculum", "frozen", "fp16"])
def test_each_kind_of_state(name):
    unpack(name)
    assert_restored(name, released()[name])
    assert_continues(name, released()[name])


def test_the_best_checkpoint_stays_the_best():
    unpack("best")
    assert_restored("best", released()["best"])
    trainer = assert_continues("best", released()["best"])
    assert (os.readlink("ckpt/best"), checkpoints()) == ("epoch_0", {"epoch_0", "epoch_2"})
    assert trainer.state.evaluations_since_record == 2


def test_what_was_set_aside():
    unpack("aside")
    assert_restored("aside", released()["aside"], "ckpt/aside/1/step_5")
    assert_continues("aside", released()["aside"])


def test_a_run_says_so_if_its_batches_now_have_other_weights(capsys):
    unpack("best")
    PROGRAMS["best"](checkpoint_dir=None).fit("ckpt")
    assert "other weights" not in capsys.readouterr().out
    for loss_fn, change in (
        (lambda scores, labels: F.cross_entropy(scores, labels, reduction="sum"), "is a sum"),
        (lambda scores, labels: F.cross_entropy(scores, labels, ignore_index=0), "had the weight"),
    ):
        PROGRAMS["best"](loss_fn=loss_fn, checkpoint_dir=None).fit("ckpt", allow_change="loss_fn")
        assert capsys.readouterr().out.count(change) == 1


def test_an_evaluation_that_was_cut_short_is_run_again():
    unpack("cut evaluation")
    assert os.readlink("ckpt/latest") == "step_6_unevaluated"
    assert_continues("cut evaluation", released()["cut evaluation"])


def test_a_run_of_two_processes_continues_on_one():
    def batches(notes):
        return sorted(note for note in notes if "batch" in note or "dropout" in note)

    unpack(TWO_PROCESSES)
    (trainer := PROGRAMS[TWO_PROCESSES]()).fit(allow_change=["rng", "draws"])
    first, second = released()[TWO_PROCESSES]
    assert batches(trainer.notes) == batches(first["following"] + second["following"])


class Fixture(Recording, Hoarding):
    pass


def test_a_checkpoint_that_was_copied_without_its_links():
    def make(**config):
        return build_full(Fixture, scheduler=None, monitor="loss", **config)

    fixture = FORMAT_1 / "copied"
    shutil.copytree(fixture, "ckpt")
    (restored := make(stop_at_step=4)).fit()
    saved = load_file(fixture / "step_4/model.safetensors")
    assert all(weight.equal(saved[name]) for name, weight in restored.model.state_dict().items())
    assert (restored._count, restored.text, restored.totals.losses) == (10, "é" * 10, [8])
    assert {state["step"].item() for state in restored.optimizer.state.values()} == {4}

    (trainer := make()).fit()
    assert [ids for _, ids, _ in trainer.seen] == json.loads(Path("ckpt/batches.json").read_text())
    assert rows()[: len(rows(fixture))] == rows(fixture)
