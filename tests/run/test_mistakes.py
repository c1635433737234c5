"""What is certainly a mistake is named by the first step, and nothing else is refused."""

import dataclasses
import itertools
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset, random_split

from tests.support import (
    Augmented,
    assert_exact,
    build,
    build_full,
    checkpoints,
    network,
    rows,
    subclass,
)
from trainloop import SeededLoader, TrainConfig, Trainer, UsageError


def assert_refused(trainer, message, by_step=0):
    with pytest.raises(UsageError, match=message):
        trainer.fit()
    assert trainer.state.step == by_step


class Scoring(Trainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.scored = []

    def eval_step(self, batch):
        self.scored.append(len(batch[0]))
        self.log(batches=1)
        self.optimizer.param_groups[0]["lr"] *= 0.9
        return {"error": torch.rand(()), f"of_size_{len(batch[0])}": 1.0}


def test_a_mistyped_monitor():
    assert_refused(build_full(Scoring, monitor="eror"), "Did you mean error")
    assert_refused(build_full(monitor="val_loss"), "Did you mean loss")
    assert not Path("ckpt/metrics.jsonl").exists()


def test_trying_the_evaluation_leaves_no_trace():
    def end(**config):
        trainer = build_full(Scoring, scheduler=None, **config)
        return trainer.fit().digest, trainer.scored

    # Only the last batch gives this metric.
    assert end(monitor="of_size_1", checkpoint_dir="tried") == end(checkpoint_dir="untried")
    assert rows("tried") == rows("untried")


def test_an_error_in_trying_is_passed_over_and_an_override_may_add_a_metric():
    class Choosy(Trainer):
        def eval_metrics(self, outputs):
            return {"late": 1 / self.state.step}

    class Adding(Trainer):
        def evaluate(self, *args):
            return super().evaluate(*args) | {"late": 1}

    class Late(Trainer):
        def eval_metrics(self, outputs):
            return {"late": 1} if self.state.step else {}

    for kind in (Choosy, Adding, Late):
        assert build_full(kind, monitor="late", checkpoint_dir=None).fit().finished


@pytest.mark.parametrize("name", ["accuracy", "val/F1", "top1_acc", "valAcc", "mIoU", "roc_auc"])
def test_a_score_needs_a_direction(name):
    with pytest.raises(UsageError, match="monitor_mode"):
        TrainConfig(epochs=1, monitor=name)
    assert TrainConfig(epochs=1, monitor=name, monitor_mode="min").best_mode == "min"


@pytest.mark.parametrize("name", ["loss", "dice_loss", "top1_error", "recall/loss", "mape", "wer"])
def test_a_loss_needs_none(name):
    assert TrainConfig(epochs=1, monitor=name).best_mode == "min"


class Ported(Trainer):
    def validation_step(self, batch):
        return {"loss": self.compute_loss(batch)}


class Adapted(Ported):
    def eval_step(self, batch):
        return self.validation_step(batch)


def test_another_frameworks_hook():
    assert_refused(build_full(Ported), "nothing calls Ported.valid.*use eval_step")
    assert build_full(Adapted).fit().finished


def test_a_hook_that_the_script_calls():
    class Ported(Trainer):
        def on_train_end(self):
            return "called"

    (trainer := build(Ported)).fit()
    assert trainer.on_train_end() == "called"


class Forgetful(Trainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.head = nn.Linear(3, 3)
        self.heads = torch.optim.SGD(self.head.parameters())


def test_an_optimizer_that_nothing_steps():
    class Unstepped(Trainer):
        def train_step(self, batches):
            self.backward(self.compute_loss(batches[0]))

    assert_refused(build(Forgetful), "nothing steps self.heads")
    assert_refused(build(Unstepped), "nothing steps self.optimizer")


def test_an_optimizer_may_sit_out_the_first_steps():
    class Later(Forgetful):
        def train_step(self, batches):
            self.backward(self.compute_loss(batches[0]))
            if self.state.step % 3 == 2:
                self.optimizer_step()
                self.optimizer_step(self.heads)

    assert build(Later, clip_grad_norm=1.0).fit().finished


class Wrapped(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


@pytest.mark.parametrize(
    "make",
    [
        lambda: itertools.islice(SeededLoader(Augmented(), 4), 3),
        lambda: DataLoader(Wrapped(Augmented()[n] for n in range(9)), 3),
    ],
)
def test_an_eval_loader_that_can_be_read_only_once(make):
    assert_refused(build(eval_loader=make()), "eval_loader.*only once.*eval_batches")
    assert build(eval_loader=make(), epochs=1, monitor="loss").fit().metrics["loss"] > 0


def test_an_endless_eval_loader_is_cut_short(capsys):
    class Endless:
        def __iter__(self):
            return itertools.cycle(SeededLoader(Augmented(), 3))

    build(eval_loader=Endless(), stop_at_step=1, checkpoint_dir=None).fit()
    assert "set train.eval_batches" in capsys.readouterr().out
    (trainer := build(Scoring, eval_loader=Endless(), eval_batches=7, epochs=1)).fit()
    assert trainer.scored == 7 * [3]
    assert_exact(lambda: build(eval_loader=Endless(), eval_batches=2, monitor="loss"))


def test_a_loader_whose_length_raises_is_a_stream():
    class Combined:
        def __len__(self):
            raise RuntimeError("call iter() first")

        def __iter__(self):
            return iter(SeededLoader(Augmented(), 3))

    assert_exact(lambda: build(loader=Combined()))


def table(shift=0):
    return TensorDataset(torch.arange(80.0).view(20, 4) + shift, torch.arange(20) % 3)


def split_into(training, evaluation):
    return build(loader=DataLoader(training, 4), eval_loader=DataLoader(evaluation, 4), epochs=1)


def test_a_split_that_leaks():
    torch.manual_seed(0)
    first, second = (random_split(table(), [12, 8]) for _ in range(2))
    assert_refused(split_into(first[0], second[1]), "of the 8 samples.*random_split")
    whole = table()
    nested = Subset(Subset(whole, range(10, 20)), [0, 1, 5])
    assert_refused(split_into(Subset(whole, range(12)), nested), "2 of the 3")


@pytest.mark.parametrize(
    "evaluation",
    [Subset(table(), range(12, 20)), Subset(table(), range(4)), Subset(table(1), range(8, 20))],
    ids=["disjoint", "training samples", "other data"],
)
def test_a_split_that_is_meant(evaluation):
    assert split_into(Subset(table(), range(12)), evaluation).fit().finished


def test_a_replaced_config():
    def replace(**changes):
        return lambda self: setattr(self, "config", dataclasses.replace(self.config, **changes))

    assert_refused(build(subclass(lambda self: setattr(self, "config", {}))), "replaced by a dict")
    assert_refused(build(subclass(replace(seed=1))), "another seed")
    late = subclass(epoch_end=replace(clip_grad_norm=1.0))
    assert_refused(build(late, save_every_epochs=None), "self.config cannot be", by_step=5)
    assert checkpoints() == {"step_5"}


def test_weights_that_are_not_float32(capsys):
    half = partial(build, model=lambda: network().half(), checkpoint_dir=None)
    assert_refused(half(precision="fp16"), "float16 weights")
    build(model=lambda: network().bfloat16(), precision="bf16", max_steps=1).fit()
    assert "weights are trained in bfloat16" in capsys.readouterr().out
    build(max_steps=1, checkpoint_dir=None).fit()
    assert "weights are trained" not in capsys.readouterr().out


def test_what_a_change_of_mode_leaves_is_found_after_the_first_step():
    class Rebinding(nn.Linear):
        def train(self, mode=True):
            if not mode:
                self.activation = lambda x: x
            return super().train(mode)

    # On a GPU the modes are switched before the start too, and this layer would pass.
    trainer = build_full(model=partial(Rebinding, 4, 3), device="cpu")
    assert_refused(trainer, "model.activation", by_step=1)
