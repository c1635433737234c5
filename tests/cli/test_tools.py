"""inspect, eval, diff, export and init."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support import ROOT, build, network, rows, tree
from trainloop import ResumeError, load_weights


def test_inspect_a_checkpoint(cli):
    cli("r.yaml")
    status, output = cli("inspect", "ckpt/latest")
    assert status == 0
    for text in (
        "epoch_1: intact",
        "step 10, epoch 2",
        "optimizer.lr",
        "torch",
        "model.safetensors",
    ):
        assert text in output
    assert json.loads(cli("inspect", "ckpt/epoch_0", "--json")[1])["state"]["step"] == 5
    Path("ckpt/epoch_0/model.safetensors").write_bytes(b"")
    status, output = cli("inspect", "ckpt/epoch_0")
    assert status == 1 and "model.safetensors is damaged" in output
    assert cli("inspect", ".")[0] == 2


def test_inspect_a_run(cli):
    cli("r.yaml", "train.stop_at_step=3")
    assert cli("inspect", "ckpt")[1].startswith("ckpt: paused")
    cli("r.yaml", "optimizer.lr=0.5", "--allow-change", "optimizer.lr")
    output = cli("inspect", "ckpt")[1]
    assert "continued from step_3 at step 3  optimizer.lr 0.01 -> 0.5" in output
    report = json.loads(cli("inspect", "ckpt", "--json")[1])
    assert [entry["name"] for entry in report["checkpoints"]] == ["step_3", "epoch_0", "epoch_1"]
    assert (report["status"], report["latest"]) == ("finished", "epoch_1")
    Path("ckpt/status").write_text("running\n")
    assert cli("inspect", "ckpt")[1].startswith("ckpt: killed")


def test_eval_gives_the_logged_score_and_writes_nothing(cli):
    cli("r.yaml")
    before, logged = tree(), next(row["eval/loss"] for row in rows() if "eval/loss" in row)
    assert json.loads(cli("eval", "r.yaml", "ckpt/epoch_0")[1]) == {"loss": logged}
    assert json.loads(cli("eval", "r.yaml", "ckpt/epoch_0", "data.size=6")[1])["loss"] != logged
    assert cli("eval", "r.yaml", "ckpt/epoch_0", "model.batch_norm=false")[0] == 2
    assert "model.3.p was 0.3" in cli("eval", "r.yaml", "ckpt", "model.dropout=0")[1]
    assert tree() == before


def test_diff(cli):
    cli("r.yaml")
    cli("r.yaml", "train.checkpoint_dir=same", "train.log_every_steps=1")
    assert cli("diff", "ckpt/latest", "same/latest")[0] == 0
    status, output = cli("diff", "ckpt/epoch_0", "ckpt/epoch_1", "--all")
    lines = dict(line.split(maxsplit=1) for line in output.splitlines())
    old, new = (load_file(f"ckpt/epoch_{n}/model.safetensors")["0.weight"] for n in (0, 1))
    assert (status, lines["step"]) == (1, "5 -> 10")
    assert lines["model.0.weight"] == f"32 of 32 values, by up to {(old - new).abs().max():.3g}"


def test_diff_never_calls_states_equal_whose_digests_differ(cli):
    for order in ("ab", "ba"):
        trainer = build(checkpoint_dir=order, epochs=1)
        trainer.on_epoch_end = partial(setattr, trainer, "queue", dict.fromkeys(order, 1))
        trainer.transient = ["on_epoch_end"]
        trainer.fit()
    status, output = cli("diff", "ab", "ba")
    assert status == 1 and "the order of their entries" in output


def test_the_models_weights_need_only_their_own_files(cli):
    cli(ROOT / "recipes/gan.yaml", "train.max_steps=3", "train.checkpoint_dir=ckpt")
    Path("ckpt/latest/optimizer.safetensors").unlink()
    assert cli("export", "ckpt", "critic", "--module", "critic")[0] == 0
    Path("ckpt/latest/state.safetensors").write_text("damaged")
    assert "state.safetensors is damaged" in cli("export", "ckpt", "x", "--module", "critic")[1]
    assert cli("export", "ckpt", "model")[0] == 0
    exported, saved = (Path(name, "model.safetensors") for name in ("model", "ckpt/latest"))
    assert exported.read_bytes() == saved.read_bytes()
    saved.write_bytes(saved.read_bytes()[:-4] + b"flip")
    assert "model.safetensors is damaged" in cli("export", "ckpt", "x")[1]


def test_export_and_load_weights(cli):
    cli("r.yaml")
    assert cli("export", "ckpt/latest", "out/")[0] == 0
    exported, model = load_file("out/model.safetensors"), load_weights(network(), "ckpt/latest")
    assert all(torch.equal(exported[name], weight) for name, weight in model.state_dict().items())
    status, output = cli("export", "ckpt/epoch_0", "out")
    assert status == 2 and "exists already" in output
    with pytest.raises(ResumeError, match="1.weight"):
        load_weights(network(batch_norm=False), "ckpt/latest")


def test_export_another_module(cli):
    cli(ROOT / "recipes/gan.yaml", "train.max_steps=3", "train.checkpoint_dir=ckpt")
    assert cli("export", "ckpt", "ema.safetensors", "--module", "ema.module")[0] == 0
    average, live = load_file("ema.safetensors"), load_file("ckpt/latest/model.safetensors")
    assert average.keys() == live.keys() and not torch.equal(average["0.weight"], live["0.weight"])
    assert "Did you mean critic?" in cli("export", "ckpt", "x", "--module", "critik")[1]


def test_init_copies_a_recipe_and_never_overwrites(cli):
    assert cli("init", "gan")[0] == 0
    assert {path.name for path in Path("recipes").iterdir()} == {"gan.py", "gan.yaml"}
    assert Path("configs/debug.yaml").exists() and not Path("configs/mrpc_smoke.yaml").exists()
    Path("recipes/gan.py").write_text("mine")
    assert "kept     recipes/gan.py" in cli("init")[1]
    assert Path("recipes/gan.py").read_text() == "mine"
    assert Path("recipes/mrpc_smoke/dev.tsv").exists()
    assert "Did you mean gan?" in cli("init", "gna")[1]


@pytest.mark.parametrize("url", ["s4://me:hunter2@bucket/run", "simplecache::gs://bucket/run"])
def test_a_url_of_an_unknown_kind_is_refused_wherever_a_path_goes(cli, url):
    cli("r.yaml")
    shutil.copytree("ckpt", url, symlinks=True)  # a local folder that the URL's text would name
    before = set(Path().iterdir())
    for arguments in (
        ["r.yaml", f"train.checkpoint_dir={url}"],
        ["r.yaml", "--resume-from", url],
        ["inspect", url],
        ["export", "ckpt", url],
    ):
        status, output = cli(*arguments)
        assert status == 2 and "a URL" in output and "hunter2" not in output
    assert set(Path().iterdir()) - {Path("cache")} == before
    assert not list(Path().glob("cache/trainloop/*"))
