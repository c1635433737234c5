import json
from pathlib import Path

import pytest

from tests.support import checkpoints, python, rows
from trainloop.cli import recipe


def digest(folder="ckpt"):
    return json.loads(Path(folder, "latest/manifest.json").read_text())["digest"]


def test_the_same_command_starts_continues_and_then_does_nothing(cli):
    assert cli("r.yaml", "train.checkpoint_dir=reference")[0] == 0
    assert "Starting a new run" in cli("r.yaml", "train.stop_at_step=3")[1]
    assert "Continuing from ckpt/step_3" in cli("r.yaml")[1]
    assert "nothing to do" in cli("r.yaml")[1]
    assert "bit for bit" in cli("r.yaml", "--resume-from", "ckpt/epoch_0")[1]
    assert (digest(), rows()) == (digest("reference"), rows("reference"))
    assert "Starting a new run" in cli("--restart", "r.yaml", "train.seed=1")[1]
    assert "epoch_1" in checkpoints("ckpt/aside/2")


def test_a_changed_setting_is_refused_until_it_is_allowed(cli):
    cli("r.yaml", "train.stop_at_step=3")
    status, output = cli("r.yaml", "optimizer.lr=5e-5", "model.dropout=0.1")
    assert status == 2 and "optimizer.lr   0.01    5e-05" in output
    flags = output.split("accept them with ")[1].split(",")[0].split()
    assert cli("r.yaml", "optimizer.lr=5e-5", "model.dropout=0.1", *flags)[0] == 0


def test_a_time_limit_exits_with_75(cli):
    assert cli("r.yaml", "train.stop_after_minutes=1e-9")[0] == 75


def test_a_section_that_is_commented_out_changes_nothing(recipe_file):
    Path("o.yaml").write_text("scheduler:\ntrain:\n#  epochs: 9\n")
    assert recipe.load("r.yaml", ["o.yaml"]).values == recipe.load("r.yaml", []).values
    Path("o.yaml").write_text("train:\n  checkpoint_dir:\n")
    assert recipe.load("r.yaml", ["o.yaml"]).config.checkpoint_dir == "ckpt"
    changed = recipe.load("r.yaml", ["optimizer._target_=torch.optim.SGD"])
    assert changed.values["optimizer"] == {"_target_": "torch.optim.SGD"}


def test_overlays_and_overrides_apply_from_left_to_right(recipe_file):
    Path("o.yaml").write_text(
        "optimizer: {_target_: torch.optim.SGD, momentum: 0.9}\ndata: {size: 5}"
    )
    changes = ["data.size=4", "o.yaml", "optimizer._args_=[1, 2]", "optimizer._args_.1=3"]
    values = recipe.load("r.yaml", changes).values
    assert values["optimizer"] == {"_target_": "torch.optim.SGD", "momentum": 0.9, "_args_": [1, 3]}
    assert values["loader"]["dataset"]["size"] == 5


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *(("2e-5", 2e-5), (".5e3", 500.0), ("1e4", 1e4), ("10_000", 10_000), ("010", 10)),
        *(("12:30", "12:30"), ("2027-01-02", "2027-01-02"), ("None", None), ("no", False)),
        *(("'1.10'", "1.10"), ("naïve café", "naïve café")),
    ],
)
def test_values_read_as_people_mean_them(recipe_file, text, value):
    Path("o.yaml").write_text(f"data:\n  size: {text}\n", encoding="utf-8")
    for change in ("o.yaml", f"data.size={text}"):
        found = recipe.load("r.yaml", [change]).values["data"]["size"]
        assert (found, type(found)) == (value, type(value))


def test_a_recipe_as_windows_saves_it_gives_the_same_run(cli, recipe_file, monkeypatch, tmp_path):
    cli("r.yaml", "train.max_steps=10")
    monkeypatch.setenv("HOME", str(tmp_path))
    text = "# größe\n" + recipe_file.read_text().replace("0.01", "1e-2") + "  max_steps: 1e1\n\n\n"
    Path("my recipes").mkdir()
    Path("my recipes/R.YAML").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert cli("~/my recipes/R.YAML", "train.checkpoint_dir=~/mein lauf ü")[0] == 0
    assert digest("mein lauf ü") == digest()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"train:\n\tepochs: 1\n", "o.yaml, line 2: YAML does not allow a tab"),
        (b"train:\n  seed: 1\n  seed: 2\n", "o.yaml, line 3: the key seed appears twice"),
        (b"train:\n  # caf\xe9\n", "o.yaml, line 2: this is not UTF-8"),
        ("train: {}".encode("utf-16"), "o.yaml, line 1: this is not UTF-8"),
        (b"train: [1\n", "o.yaml, line 2"),
        (b"- 1\n", "o.yaml must hold sections"),
        (b"train:\n  epochs: three\n", "o.yaml: train.epochs must be a whole number"),
        (b"train:\n  epohcs: 3\n", "o.yaml: train.epohcs is not a setting. Did you mean epochs?"),
        (b"Train:\n  epochs: 3\n", "o.yaml: nothing uses the section Train. Did you mean train?"),
        (b"optimiser:\n  lr: 3\n", "section optimiser. Did you mean optimizer?"),
        (b"epochs: 3\n", "Did you mean train.epochs?"),
        (b"data:\n  sise: 3\n", "o.yaml: nothing uses data.sise. Did you mean data.size?"),
        (b"optimizer:\n  lrr: 3\n", "optimizer.lrr is not an argument of AdamW. Did you mean lr?"),
        (b"optimizer:\n  lr: fast\n", "o.yaml: optimizer.lr must be a number"),
        (b"optimizer:\n  _target_: torch.optim.Adamw\n", "no Adamw. Did you mean AdamW?"),
        (b"optimizer:\n  _target_: troch.optim.SGD\n", "no module troch. Did you mean torch?"),
        (b"scheduler:\n  _target_: torch.optim.lr_scheduler.StepLR\n", "step_size is missing"),
        (b"loader:\n  batch_size: 1.5\n", "loader.batch_size must be a whole number"),
        (b"loader:\n  batch_size: ${data.sise}\n", "Did you mean data.size?"),
        (b"loader:\n  dataset:\n    sift: 1\n", "loader.dataset.sift is not an argument"),
        (b"train:\n  epochs:2\n", "o.yaml: train must be a section"),
        (b"lr: 1\n", "Did you mean optimizer.lr?"),
        (
            b"loader: {_target_: torch.utils.data.DataLoader, dataset: [], shuffle: flase}",
            "shuffle",
        ),
        (b"model: null\n", "the section model is missing"),
    ],
)
def test_a_mistake_gets_one_short_message_before_any_model_is_built(
    cli, content, message, monkeypatch
):
    monkeypatch.setattr("torch.nn.Linear", None)
    Path("o.yaml").write_bytes(content)
    status, output = cli("r.yaml", "o.yaml")
    assert (status, output.count("\n")) == (2, 1)
    assert message in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["s.yaml"], "s.yaml does not exist. Did you mean r.yaml?"),
        (["recipes/gan.yaml"], "`trainloop init`"),
        (["inspct", "r.yaml"], "neither a recipe nor a command"),
        (["r.yaml", "train.epochs"], "neither an overlay"),
        (["r.yaml", "train.epochs.x=1"], "train.epochs has no entry x"),
        (["r.yaml", "train.sed=1"], "the command line: train.sed is not a setting"),
        (["r.yaml", "--resume-from", "ckpt/epoch_7"], "no checkpoint at ckpt/epoch_7"),
        (["r.yaml", "train.device=tpu"], "train.device is 'tpu'"),
    ],
)
def test_bad_arguments(cli, arguments, message):
    status, output = cli(*arguments)
    assert status == 2 and message in output
    assert not Path("ckpt").exists()


def test_an_error_in_the_users_code_keeps_its_traceback(cli):
    Path("broken_recipe.py").write_text("import no_such_package")
    with pytest.raises(ModuleNotFoundError, match="no_such_package"):
        cli("r.yaml", "model._target_=broken_recipe.model")
    with pytest.raises(ValueError, match="dropout probability"):
        cli("r.yaml", "model.dropout=2")


@pytest.mark.parametrize(
    "arguments",
    [["--help"], ["gone.yaml"], ["bad.yaml"], ["r.yaml", "train.x=1"], ["inspect", "ckpt/latest"]],
)
def test_quick_answers_do_not_import_torch(cli, arguments):
    cli("r.yaml")
    Path("bad.yaml").write_text("a: [")
    result = python("-X", "importtime", "-m", "trainloop", *arguments)
    assert "trainloop.cli.main" in result.stderr and "Traceback" not in result.stderr
    assert " torch" not in result.stderr
