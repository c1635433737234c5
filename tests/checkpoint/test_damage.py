import json
import random
import shutil
from pathlib import Path

import pytest

from tests.support import build, build_full, checkpoints, rows, weights
from trainloop import ResumeError
from trainloop.checkpoint import files, manifest

FILES = ["manifest.json", "model.safetensors", "optimizer.safetensors", "state.json"]


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) * 3 // 4] ^= 1
    path.write_bytes(data)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-9])


@pytest.mark.parametrize("harm", [flip, truncate, Path.unlink])
@pytest.mark.parametrize("name", FILES)
def test_damage_is_refused_by_name_or_passed_over(harm, name, capsys):
    reference = build_full(checkpoint_dir="reference").fit().digest
    build_full(stop_at_step=7).fit()
    harm(Path("ckpt/step_7", name))
    trainer = build_full()
    untouched = weights(trainer)
    with pytest.raises(ResumeError, match=f"step_7/{name}"):
        trainer.fit("ckpt/latest")
    assert weights(trainer) == untouched
    assert trainer.fit().digest == reference
    output = capsys.readouterr().out
    assert f"Passing over a checkpoint: ckpt/step_7/{name}" in output
    assert "Continuing from ckpt/epoch_1" in output
    assert checkpoints("ckpt/aside/1") == {"step_7"}
    assert rows() == rows("reference")


@pytest.mark.parametrize("harm", [lambda path: flip(path / "state.json"), shutil.rmtree])
def test_with_nothing_intact_it_never_starts_over_by_itself(harm):
    build(stop_at_step=2).fit()
    harm(Path("ckpt/step_2"))
    with pytest.raises(ResumeError, match="no intact checkpoint"):
        build().fit()
    assert build().fit(restart=True).finished


def test_a_mistyped_path_is_refused():
    build(stop_at_step=5).fit()
    with pytest.raises(ResumeError, match="no checkpoint at ckpt/epoch0. Did you mean epoch_0"):
        build().fit("ckpt/epoch0")


def rewrite(path, saved):
    """As someone would who knows how the checksum is made."""
    saved.pop("checksum", None)
    path.write_bytes(manifest.serialize(saved))


def forge(checkpoint, edit):
    """Edit the text of a checkpoint's state, and make its hashes right again."""
    path, record = Path(checkpoint, "state.json"), Path(checkpoint, "manifest.json")
    path.write_text(edit(path.read_text()))
    saved = json.loads(record.read_text())
    saved["files"]["state.json"] = {"size": path.stat().st_size, "xxh3": files.hash_file(path)}
    rewrite(record, saved)


def test_a_newer_format_is_refused_as_such_and_not_passed_over():
    build(stop_at_step=7).fit()
    path = Path("ckpt/step_7/manifest.json")
    rewrite(path, json.loads(path.read_text()) | {"format": 3})
    with pytest.raises(ResumeError, match="format version 3.*Upgrade"):
        build().fit()


@pytest.mark.parametrize("name", ["../outside", "/etc/hostname"])
def test_a_manifest_cannot_reach_outside_its_folder(name, monkeypatch):
    build(stop_at_step=2).fit()
    Path("ckpt/outside").write_text("secret")
    path = Path("ckpt/step_2/manifest.json")
    saved = json.loads(path.read_text())
    saved["files"][name] = {"size": 6, "xxh3": files.hash_file(Path("ckpt/outside"))}
    rewrite(path, saved)
    with pytest.raises(ResumeError, match="damaged|missing"):
        build().fit("ckpt/step_2")


def mutate(node, chooser):
    key = chooser.choice(list(node) if isinstance(node, dict) else range(len(node)))
    if isinstance(node[key], dict | list) and node[key] and chooser.random() < 0.85:
        mutate(node[key], chooser)
    elif chooser.random() < 0.3:
        del node[key]
    else:
        node[key] = chooser.choice([None, -1, 2**70, 0.5, "../x", [], {}, [[]], {"a": 1}, True])


def test_a_mutated_manifest_gives_only_a_resume_error():
    build_full(stop_at_step=4, monitor="loss").fit()
    path = Path("ckpt/step_4/manifest.json")
    original = path.read_text()
    trainer = build_full(monitor="loss", checkpoint_dir=None, stop_at_step=0)
    refused = 0
    for seed in range(400):
        saved = json.loads(original)
        mutate(saved, random.Random(seed))
        if saved != json.loads(original):
            path.write_text(json.dumps(saved))
            with pytest.raises(ResumeError):
                trainer.fit("ckpt/step_4")
        rewrite(path, saved)  # with a valid checksum, a harmless change may pass
        try:
            trainer.fit("ckpt/step_4")
        except ResumeError:
            refused += 1
    assert refused > 200


@pytest.mark.parametrize(
    "node",
    [
        {"eval": "1"},
        {"defaultdict": ["exec", []]},
        {"numpy_generator": [False, {"dict": [["bit_generator", "seed"]]}]},
        {"raw_array": ["O", [1], "00" * 8]},
        {"raw_array": ["f8", [2**40], ""]},
        {"tensor": "missing"},
    ],
)
def test_a_forged_state_file_builds_nothing_of_its_own_choice(node):
    build(stop_at_step=2).fit()
    forge("ckpt/step_2", lambda text: json.dumps(json.loads(text) | {"processes": [node]}))
    with pytest.raises(ResumeError, match="cannot be read"):
        build().fit()
