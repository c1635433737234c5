"""A checkpoint of every released format opens, and continues with the batches it was due."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.checkpoint.test_found_state import Hoarding
from tests.support import ROOT, Recording, build_full, rows


class Fixture(Recording, Hoarding):
    pass


def make(**config):
    return build_full(Fixture, scheduler=None, monitor="loss", **config)


@pytest.mark.parametrize("version", [1])
def test_a_released_checkpoint_continues_with_the_recorded_batches(version):
    fixture = ROOT / f"tests/fixtures/format_{version}"
    shutil.copytree(fixture, "ckpt")
    (restored := make(stop_at_step=4)).fit()
    saved = load_file(fixture / "step_4/model.safetensors")
    assert all(weight.equal(saved[name]) for name, weight in restored.model.state_dict().items())
    assert (restored._count, restored.text, restored.totals.losses) == (10, "é" * 10, [8])
    assert {state["step"].item() for state in restored.optimizer.state.values()} == {4}

    (trainer := make()).fit()
    assert [ids for _, ids, _ in trainer.seen] == json.loads(Path("ckpt/batches.json").read_text())
    assert rows()[: len(rows(fixture))] == rows(fixture)
