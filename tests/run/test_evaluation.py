"""Scores, the best checkpoint, and that evaluating leaves no trace."""

import signal
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from tests.support import (
    Augmented,
    assert_exact,
    build,
    build_full,
    checkpoints,
    noise,
    rows,
    tree,
    weights,
)
from trainloop import SeededLoader, Trainer, UsageError


class Busy(Trainer):
    """Draws random numbers wherever it should make no difference."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.model[1].eval()

    def compute_loss(self, batch):
        return super().compute_loss(batch) * torch.rand((), generator=self.state.rng.generator("a"))

    def on_log(self, values):
        noise(), torch.rand((), generator=self.state.rng.generator("a"))


def test_evaluating_and_logging_never_change_training():
    results = set()
    for every in (None, 1, 7):
        options = (
            {"eval_every_steps": every, "log_every_steps": every}
            if every
            else {"eval_loader": None}
        )
        trainer = build_full(Busy, checkpoint_dir=None, **options)
        results.add(trainer.fit().digest)
        assert [layer.training for layer in trainer.model] == [True, False, True, True, True]
    assert len(results) == 1


@pytest.mark.parametrize(
    "loss_fn",
    [
        nn.CrossEntropyLoss(ignore_index=0),
        nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 9.0])),
        partial(F.cross_entropy, ignore_index=1),
    ],
)
def test_the_weight_follows_the_losss_own_options(loss_fn):
    data = TensorDataset(torch.randn(9, 4), torch.arange(9) % 3)
    whole, single = (build(loss_fn=loss_fn).evaluate(SeededLoader(data, size)) for size in (9, 1))
    assert single == pytest.approx(whole)


class Scoring(Trainer):
    def eval_step(self, batch):
        return {
            "mean_id": batch[0][:, 0].mean(),
            "ids": batch[0][:, 0],
            "names": ["x"] * len(batch[1]),
        }

    def eval_metrics(self, outputs):
        assert len(outputs["names"]) == len(outputs["ids"])
        return {"mean_id": outputs["mean_id"], "count": len(outputs["ids"].unique())}


def test_evaluation_weights_scalars_gathers_samples_and_writes_nothing(tmp_path):
    loaders = {"a": SeededLoader(Augmented(7), 3), "b": SeededLoader(Augmented(2), 3)}
    metrics = build(Scoring, eval_loader=loaders).evaluate()
    assert metrics == pytest.approx({"a/mean_id": 3, "a/count": 7, "b/mean_id": 0.5, "b/count": 2})
    assert not any(tmp_path.iterdir())


def test_evaluating_a_checkpoint_gives_its_score_and_leaves_the_trainer_alone():
    (trained := build_full()).fit()
    logged, before = [row["eval/loss"] for row in rows() if "eval/loss" in row], tree()
    for trainer in (trained, build_full()):
        own, step = weights(trainer), trainer.state.step
        assert trainer.evaluate(checkpoint="ckpt/epoch_0") == {"loss": logged[0]}
        assert (weights(trainer), trainer.state.step) == (own, step)
    assert tree() == before


class Peaking(Trainer):
    def eval_metrics(self, outputs):
        return {"score": [1, 5, 4, 5, 3, 9, 9][self.state.step // 2 - 1]}


def test_evaluating_on_another_model_names_the_first_few_differences(capsys):
    def model(dropout):
        return nn.Sequential(nn.Linear(4, 3), *(nn.Dropout(dropout) for _ in range(8)))

    build(model=partial(model, 0.1), epochs=1).fit()
    build(model=partial(model, 0.2)).evaluate(SeededLoader(Augmented(), 4), checkpoint="ckpt")
    notes = capsys.readouterr().err.splitlines()
    assert notes[0] == "Note: model.1.p was 0.1 in training, and is 0.2 here."
    assert notes[5:] == ["Note: 3 more of the model's settings differ."]


def test_best_and_patience_survive_a_resume_after_every_step():
    options = {"monitor": "score", "monitor_mode": "max", "patience": 3, "eval_every_steps": 2}
    make = partial(build_full, Peaking, epochs=9, **options)
    assert_exact(make)
    for stop in range(1, 12):
        state = make(stop_at_step=stop, keep_last=1).fit()
    assert (state.step, state.finished) == (10, True)
    assert state.best == {"value": 5, "step": 4, "checkpoint": "step_4"}
    assert checkpoints() == {"step_4", "step_10"}


def test_a_mistyped_monitor_names_the_metric():
    with pytest.raises(UsageError, match="Did you mean loss"):
        build_full(monitor="los").fit()


def test_averaged_weights_swapped_in_for_evaluation_are_never_saved_as_live_ones():
    class Averaging(Trainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.live = [p.data for p in self.model.parameters()]
            self.average, self.updates = [p.clone() for p in self.live], 0

        def optimizer_step(self):
            super().optimizer_step()
            self.average = [0.9 * a + 0.1 * p for a, p in zip(self.average, self.live, strict=True)]
            self.updates += 1

        def swap(self):
            for live, average in zip(self.live, self.average, strict=True):
                kept = live.clone()
                live.copy_(average)
                average.copy_(kept)

        def evaluate(self):
            self.swap()
            if self.state.step == interrupt_at:
                signal.raise_signal(signal.SIGUSR1)
            metrics = super().evaluate()
            self.swap()
            return metrics

    interrupt_at = None
    assert_exact(lambda: build_full(Averaging))
    reference = build_full(Averaging, checkpoint_dir=None).fit().digest
    interrupt_at = 3
    with pytest.raises(SystemExit):
        build_full(Averaging).fit()
    interrupt_at = None
    assert build_full(Averaging).fit().digest == reference
