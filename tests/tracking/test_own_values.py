"""An unedited job continues, an edited one never gets the old result, and no secret leaks."""

import os
import sys
import time
import uuid
from argparse import Namespace
from datetime import datetime
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from omegaconf import OmegaConf
from torch.utils.data import DataLoader, Dataset, WeightedRandomSampler

from tests.support import Augmented, build, network, sample, setting, subclass, tree
from trainloop import ResumeError, SeededLoader, Trainer, UsageError
from trainloop.cli.main import main

OWN = {
    "time": time.time,
    "nanoseconds": time.time_ns,
    "counter": time.perf_counter,
    "datetime": datetime.now,
    "text": lambda: str(datetime.now()),
    "id": lambda: uuid.uuid4().hex,
    "uuid": uuid.uuid4,
    "in a dict": lambda: {"id": f"run-{os.urandom(4).hex()}", "started": time.time(), "rate": 1},
    "in a namespace": lambda: SimpleNamespace(started=time.monotonic()),
}


@pytest.mark.parametrize("name", OWN)
def test_a_clock_reading_or_an_id_keeps_its_first_value(name, capsys):
    make = partial(build, subclass(setting(own=OWN[name])))
    (first := make(stop_at_step=2)).fit()
    make(stop_at_step=4).fit()
    (last := make()).fit()
    assert last.own == first.own and make().fit().finished
    assert "keeps its first value" in capsys.readouterr().out


class Named(Trainer):
    def __init__(self, *args, name=None, **kwargs):
        super().__init__(*args, **kwargs)
        self.name = name or os.getenv("RUN_NAME") or sys.argv[-1]


class Reading(Trainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.name = Path("name.txt").read_text()


@pytest.mark.parametrize("way", ["argument", "environment", "command line", "literal", "file"])
def test_a_text_that_is_given_is_no_id(way, monkeypatch):
    def fit(number):
        name = f"resnet{number}x{os.getpid()}"
        if way == "literal":
            kind = subclass(setting(name=lambda: ["resnet18", "resnet34"][number]))
            return build(kind, stop_at_step=2).fit()
        if way == "file":
            Path("name.txt").write_text(name)
            return build(Reading, stop_at_step=2).fit()
        monkeypatch.setenv("RUN_NAME", name * (way == "environment"))
        monkeypatch.setattr(sys, "argv", [name * (way == "command line")])
        return build(Named, arguments={"name": name * (way == "argument")}, stop_at_step=2).fit()

    fit(0)
    with pytest.raises(ResumeError, match="trainer.name"):
        fit(1)


def test_an_attribute_that_starts_empty_needs_no_permission():
    metrics = pytest.importorskip("torchmetrics")
    build(subclass(), stop_at_step=2).fit()
    with pytest.raises(ResumeError, match="trainer.decay"):
        build(subclass(setting(decay=lambda: 0.9))).fit()
    empty = {"history": list, "count": int, "sums": lambda: {"a": torch.zeros(2), "b": []}}
    accuracy = partial(metrics.Accuracy, "multiclass", num_classes=3)
    assert build(subclass(setting(**empty, accuracy=accuracy))).fit().finished


def test_an_upgrade_excuses_only_that_librarys_own_attributes(monkeypatch):
    build(stop_at_step=2).fit()
    monkeypatch.setattr(np, "__version__", "9.9")
    monkeypatch.setattr(torch, "__version__", "9.9.0")
    with pytest.raises(ResumeError, match="loss_fn.reduction"):
        build(loss_fn=partial(F.cross_entropy, reduction="sum")).fit()
    trainer = build()
    trainer.model[3].new_option = trainer.optimizer.param_groups[0]["new_option"] = 1
    assert trainer.fit().finished


args = Namespace(power=2, resume=None)


def penalty(loss):
    return loss**args.power


class Penalised(Trainer):
    def compute_loss(self, batch):
        return penalty(super().compute_loss(batch))


class Flipping(Dataset):
    def __init__(self, flip=0.0, wrong=None, wrong_in_list=None, name="a"):
        started = time.perf_counter()
        self.flip, self.name, self.pid = flip, name, os.getpid()
        self.labels, self.rows = torch.arange(2000) % 3, [{"extra": 0} for _ in range(2000)]
        if wrong:
            self.labels[wrong] = 0
        if wrong_in_list:
            self.rows[wrong_in_list]["extra"] = 1
        self.seconds_to_load = time.perf_counter() - started

    def __len__(self):
        return 18

    def __getitem__(self, index):
        sign = -1 if torch.rand(()) < self.flip else 1
        return sign * sample(index, self.rows[index]["extra"])[0], self.labels[index]


def experiment(dataset=None, weight=1.0, eval_size=7, teacher_seed=0, **config):
    sampler = WeightedRandomSampler([1.0] * 17 + [weight], 18)
    loader = DataLoader(Flipping(**dataset or {}), 4, sampler=sampler)
    trainer = build(
        Penalised, loader=loader, eval_loader=SeededLoader(Augmented(eval_size), 4), **config
    )
    torch.manual_seed(teacher_seed)
    trainer.teacher = network()
    return trainer


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"dataset": {"flip": 1e-9}}, "data.dataset.flip"),
        ({"dataset": {"wrong": 1999}}, "data.dataset.labels"),
        ({"dataset": {"wrong_in_list": 1999}}, "data.dataset.rows"),
        ({"weight": 1.0001}, "finished run.*loader.sampler"),
        ({"eval_size": 8}, "finished run.*evaluation data"),
        ({"teacher_seed": 1}, "finished run.*initial weights of teacher"),
    ],
)
def test_an_edited_experiment_does_not_get_the_old_result(edit, message):
    experiment().fit()
    assert experiment(dataset={"name": "moved"}).fit().finished
    with pytest.raises(ResumeError, match=message):
        experiment(**edit).fit()


def test_a_changed_global_or_helper_counts_as_code(monkeypatch, capsys):
    experiment(stop_at_step=2).fit()
    experiment().fit()
    monkeypatch.setattr(args, "resume", "ckpt")
    assert experiment().fit().finished and "Note" not in capsys.readouterr().out
    with monkeypatch.context() as patch, pytest.raises(ResumeError, match="globals.args.power"):
        patch.setattr(args, "power", 1)
        experiment().fit()
    monkeypatch.setattr(penalty, "__code__", (lambda loss: loss**args.power + 1).__code__)
    with pytest.raises(ResumeError, match="code.*--allow-change source"):
        experiment().fit()
    assert experiment().fit(allow_change="source").finished


def test_an_edited_config_object_does_not_get_the_old_result():
    def fit(**options):
        kind = subclass(
            setting(cfg=lambda: OmegaConf.create(options)), lambda self: self.cfg.factor
        )
        return build(kind).fit()

    fit(factor=1, unused=1)
    with pytest.raises(ResumeError, match="trainer.cfg.factor"):
        fit(factor=2, unused=1)


def with_secrets(secret, decay=0.9, **config):
    def start(self):
        self.hf_token, self.database, self.decay = secret, f"postgres://me:{secret}@db/x", decay
        self.options = {"apiKey": secret, "headers": {"Authorization": f"Bearer {secret}"}, "n": 0}
        self.quota, self.url = {secret: 5}, f"https://host/x?token=SECRET{len(secret)}"
        self.command, self.model.client = ["--key", secret], SimpleNamespace(password=secret)

    def step(self):
        self.options["n"] += 1
        self.copied = dict(self.options), [self.hf_token]
        if self.state.step == 12:
            raise ConnectionError(f"cannot reach {self.database} with {self.hf_token}")

    return build(subclass(start, step), **config)


def test_no_secret_is_written_or_shown_and_one_may_be_rotated(capsys):
    with_secrets("SECRET-one", stop_at_step=2).fit()
    with pytest.raises(ResumeError, match="trainer.decay") as refusal:
        with_secrets("SECRET-two", decay=0.5).fit()
    (resumed := with_secrets("SECRET-two", stop_at_step=2)).fit()
    assert resumed.copied[0]["apiKey"] == resumed.copied[1][0] == "SECRET-two"
    with pytest.raises(ConnectionError):
        with_secrets("SECRET-two").fit()
    main(["inspect", "ckpt", "--json"])
    assert not [name for name, content in tree().items() if b"SECRET" in content]
    assert "SECRET" not in str(refusal.value) + capsys.readouterr().out


@pytest.mark.parametrize("name", ["access_token", "last_request"])
def test_a_secret_that_training_changes_is_refused(name, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "SECRET-of-mine")
    kind = subclass(step=lambda self: setattr(self, name, f"GET ?key={os.environ['MY_API_KEY']}"))
    with pytest.raises(UsageError, match=f"trainer.{name} cannot be saved.*secret") as refusal:
        build(kind).fit()
    assert "SECRET" not in str(refusal.value)
    assert not any(b"SECRET" in content for content in tree().values())


def test_an_entry_of_a_state_dict_is_state_whatever_its_name():
    class Cursor:
        page_token = ""

        def state_dict(self):
            return {"page_token": self.page_token}

        def load_state_dict(self, state):
            self.page_token = state["page_token"]

    def step(self):
        self.cursor.page_token += "x"

    build(subclass(setting(cursor=Cursor), step), stop_at_step=7).fit()
    (resumed := build(subclass(setting(cursor=Cursor), step))).fit()
    assert resumed.cursor.page_token == "x" * 15
