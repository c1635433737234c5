import dataclasses
import gc
import re
import signal
import threading
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from tests.support import (
    ROOT,
    Augmented,
    assert_exact,
    build,
    build_full,
    network,
    rows,
    weights,
)
from trainloop import SeededLoader, Trainer, UsageError


def test_matches_a_plain_loop_bit_for_bit():
    data = TensorDataset(torch.randn(10, 4), torch.randint(3, (10,)))
    model = partial(network, dropout=0.0)
    loader = SeededLoader(data, 4, shuffle=False)
    (trainer := build(model=model, loader=loader, clip_grad_norm=0.1)).fit()
    plain = build(model=model)
    for inputs, targets in 3 * list(torch.utils.data.DataLoader(data, 4)):
        F.cross_entropy(plain.model(inputs.to(plain.device)), targets.to(plain.device)).backward()
        nn.utils.clip_grad_norm_(plain.model.parameters(), 0.1)
        plain.optimizer.step()
        plain.optimizer.zero_grad()
    assert weights(trainer) == weights(plain)


@pytest.mark.parametrize(
    ("method", "result", "message"),
    [
        ("train_step", torch.ones(()), "train_step must return a Mapping"),
        ("compute_loss", None, "compute_loss must return a Tensor"),
        ("eval_step", {"correct": torch.ones(3)}, "'correct' is not a number"),
    ],
)
def test_a_method_that_returns_the_wrong_thing_is_named(method, result, message):
    with pytest.raises(UsageError, match=message):
        build_full(type("Wrong", (Trainer,), {method: lambda self, batch: result})).fit()


def test_a_method_that_is_patched_on_the_base_class_counts_as_overridden(monkeypatch):
    heard = []
    monkeypatch.setattr(Trainer, "on_log", lambda self, values: heard.append(values["step"]))
    build().fit()
    assert heard == [row["step"] for row in rows()]


def test_a_loss_for_each_sample_is_named():
    with pytest.raises(UsageError, match=r"the loss has the shape \[4\]"):
        build(loss_fn=nn.CrossEntropyLoss(reduction="none")).fit()


def test_no_gradient_outlives_its_step():
    class Leaky(Trainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.teacher = nn.Linear(4, 3)

        def compute_loss(self, batch):
            assert self.teacher.weight.grad is None
            return F.mse_loss(self.model(batch[0]), self.teacher(batch[0]))

    assert build(Leaky).fit().finished


def test_the_constructor_trains_the_model_and_says_what_it_unpins(capsys):
    assert build(model=lambda: network().eval()).model[1].training
    assert "normalisation" in capsys.readouterr().out


@pytest.mark.parametrize("hook", ["train_step", "on_log", "on_epoch_end"])
def test_stop_finishes_with_an_evaluation_and_a_checkpoint(hook):
    def stopping(self, *args):
        result = getattr(Trainer, hook)(self, *args)
        self.stop()
        return result

    make = partial(build_full, type("Stopping", (Trainer,), {hook: stopping}), eval_every_steps=50)
    state = make().fit()
    assert (state.finished, state.step) == (True, {"train_step": 1, "on_log": 2}.get(hook, 3))
    assert [row["step"] for row in rows() if "eval/loss" in row] == [state.step]
    assert make().fit().step == state.step


def test_fit_leaves_the_process_as_it_found_it():
    def look():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        flags = torch.are_deterministic_algorithms_enabled(), torch.get_num_threads()
        return (
            handlers,
            flags,
            gc.isenabled(),
            torch.get_rng_state().tolist(),
            threading.active_count(),
        )

    trainer = build_full()
    before = look()
    trainer.fit()
    assert look() == before


def test_fit_goes_on_from_memory_without_a_folder(tmp_path):
    trainer = build_full(checkpoint_dir=None, stop_at_step=4)
    trainer.fit()
    trainer.config = dataclasses.replace(trainer.config, stop_at_step=None)
    assert trainer.fit().digest == build_full(checkpoint_dir=None).fit().digest
    assert not any(tmp_path.iterdir())


def test_a_subclass_may_use_any_private_name_but_not_replace_the_loader():
    class Private(Trainer):
        def _step(self, batch):
            self._score = self._update = self.state.step
            return super().compute_loss(batch)

        compute_loss = _step

    assert_exact(lambda: build(Private))
    trainer = build()
    trainer.loader = SeededLoader(Augmented(), 2)
    with pytest.raises(UsageError, match="self.loader cannot be replaced"):
        trainer.fit()


def test_every_name_that_the_docs_do_not_list_is_a_subclasss_own():
    listed = (ROOT / "docs/subclassing.md").read_text()
    reference = build_full(checkpoint_dir=None)
    names = [name for name in dir(reference) if "__" not in name]
    unlisted = [name for name in names if not re.search(rf"`(self\.)?{name}[`(]", listed)]
    assert unlisted == ["_observe"]

    class Squatting(Trainer):
        def compute_loss(self, batch):
            self._run = self._observe = self.attempt = self.state.step
            return super().compute_loss(batch)

    assert_exact(lambda: build_full(Squatting))
    build_full(Squatting, stop_at_step=4).fit()
    (resumed := build_full(Squatting, stop_at_step=4)).fit()
    assert (resumed._run, resumed._observe, resumed.attempt) == (3, 3, 3)


def test_the_loops_own_attributes_are_no_settings():
    build().fit()
    assert "_Trainer__" not in Path("ckpt/latest/manifest.json").read_text()
