import dataclasses
import gc
import math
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
    DEVICES,
    Augmented,
    assert_exact,
    build,
    build_full,
    checkpoints,
    network,
    noise,
    rows,
    tree,
    weights,
)
from trainloop import Diverged, ResumeError, SeededLoader, TrainConfig, Trainer, UsageError
from trainloop.schedules import warmup_cosine, warmup_linear

SGD = partial(torch.optim.SGD, lr=1.0)


def tokens(counts):
    generator = torch.Generator().manual_seed(0)
    targets = torch.randint(3, (len(counts), 20), generator=generator)
    targets[torch.arange(20) >= torch.tensor(counts)[:, None]] = -100
    return TensorDataset(torch.randn(len(counts), 20, 4, generator=generator), targets)


def token_loss(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def one_update(batch_size, counts=(1, 3, 0, 20), **config):
    trainer = build(
        model=lambda: nn.Linear(4, 3),
        optimizer=SGD,
        loader=SeededLoader(tokens(counts), batch_size, shuffle=False),
        loss_fn=token_loss,
        **{"epochs": 1, "checkpoint_dir": f"ckpt{batch_size}"} | config,
    )
    trainer.fit()
    return trainer.model.weight.detach()


def test_accumulation_equals_one_large_batch_in_a_short_window_too():
    torch.testing.assert_close(one_update(1, batches_per_step=6), one_update(4))
    assert rows("ckpt1")[0]["loss"] == pytest.approx(rows("ckpt4")[0]["loss"])


def test_a_batch_that_is_given_twice_in_an_update_is_seeded_for_each_place():
    batch = torch.randn(8, 4), torch.randint(3, (8,))
    make = partial(build, batches_per_step=2, checkpoint_dir=None)
    (repeated := make(loader=[batch, batch])).fit()
    (distinct := make(loader=[batch, [*batch]])).fit()
    assert weights(repeated) == weights(distinct)


def test_an_update_without_targets_changes_nothing():
    untrained = build(model=lambda: nn.Linear(4, 3)).model.weight
    assert torch.equal(one_update(2, counts=(0, 0)), untrained)


def test_matches_a_plain_loop_bit_for_bit():
    data = TensorDataset(torch.randn(10, 4), torch.randint(3, (10,)))
    model = partial(network, dropout=0.0)
    loader = SeededLoader(data, 4, shuffle=False)
    (trainer := build(model=model, loader=loader, clip_grad_norm=0.1)).fit()
    plain = build(model=model)
    for inputs, targets in 3 * list(torch.utils.data.DataLoader(data, 4)):
        F.cross_entropy(plain.model(inputs), targets).backward()
        nn.utils.clip_grad_norm_(plain.model.parameters(), 0.1)
        plain.optimizer.step()
        plain.optimizer.zero_grad()
    assert weights(trainer) == weights(plain)


def test_schedules_have_the_stated_shape():
    def rates(schedule, **options):
        optimizer = SGD([nn.Parameter(torch.zeros(1))])
        return [schedule(optimizer, 6, 2, **options).lr_lambdas[0](step) for step in range(8)]

    assert rates(warmup_linear) == [0, 0.5, 1, 0.75, 0.5, 0.25, 0, 0]
    assert rates(warmup_cosine, final_ratio=0.2)[2::2] == pytest.approx([1, 0.6, 0.2])


class Overflowing(Trainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.scaler.scale, self.scaler.growth_interval = 4.0, 3
        self.scales = []

    def compute_loss(self, batch):
        self.scales.append(self.scaler.scale)
        return super().compute_loss(batch) * (1e9 if self.state.step == 4 else 1)


@pytest.mark.parametrize("device", DEVICES[:2])
def test_an_fp16_overflow_skips_the_update_and_the_schedule(device):
    make = partial(build, Overflowing, precision="fp16", scheduler=warmup_linear, device=device)
    assert_exact(make)
    trainer = make()
    assert trainer.fit().step == 15
    assert trainer.scales[:9] == [4, 4, 4, 8, 8, 4, 4, 4, 8]
    assert trainer.scheduler.last_epoch == 14


def test_fp16_gradients_are_unscaled():
    expected = one_update(4)
    found = one_update(4, precision="fp16", checkpoint_dir=None)
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=0)


class DirectStep(Trainer):
    def train_step(self, batches):
        self.backward(self.compute_loss(batches[0]))
        self.optimizer.step()


class DirectBackward(Trainer):
    def train_step(self, batches):
        self.compute_loss(batches[0]).backward()
        self.optimizer_step()


@pytest.mark.parametrize(
    ("kind", "remedy"), [(DirectStep, "optimizer_step"), (DirectBackward, "self.backward")]
)
def test_bypassing_the_loss_scale_is_an_error(kind, remedy):
    assert build(kind, checkpoint_dir=None).fit().finished
    with pytest.raises(UsageError, match=remedy):
        build(kind, precision="fp16").fit()


@pytest.mark.parametrize("options", [{"scheduler": warmup_linear}, {"clip_grad_norm": 1.0}])
def test_bypassing_the_schedule_or_the_clipping_is_an_error(options):
    with pytest.raises(UsageError, match="optimizer_step"):
        build(DirectStep, **options).fit()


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


def test_the_constructor_trains_the_model_and_says_what_it_unpins(capsys):
    assert build(model=lambda: network().eval()).model[1].training
    assert "normalisation" in capsys.readouterr().out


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


def test_an_operation_without_a_deterministic_kernel_names_the_setting():
    class Putting(Trainer):
        def compute_loss(self, batch):
            torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))
            return super().compute_loss(batch)

    with pytest.raises(UsageError, match="train.deterministic"):
        build(Putting).fit()
    assert build(Putting, deterministic=False).fit().finished


class Poisoned(Trainer):
    def __init__(self, *args, poison, **kwargs):
        super().__init__(*args, **kwargs)
        self.poison = poison

    def compute_loss(self, batch):
        loss = super().compute_loss(batch)
        if self.state.step == 6 and self.poison == "loss":
            return loss * math.nan
        if self.state.step == 6 and self.poison == "gradient":
            return loss + (self.model[0].bias * 0).sum().sqrt()
        return loss

    def optimizer_step(self):
        super().optimizer_step()
        if self.state.step == 6 and self.poison == "weight":
            self.model[4].bias.data[0] = math.inf
        if self.state.step == 6 and self.poison == "statistic":
            self.model[1].running_var[0] = math.inf


@pytest.mark.parametrize("poison", ["loss", "gradient", "weight", "statistic"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_divergence_names_the_step_and_spares_the_checkpoints(poison, precision):
    options = {
        "save_every_steps": 1,
        "keep_last": 1,
        "log_every_steps": 100,
        "precision": precision,
    }
    with pytest.raises(
        Diverged, match=f"{poison}.*step 7" if poison in ("loss", "gradient") else "step [78]"
    ):
        build(Poisoned, arguments={"poison": poison}, **options).fit()
    assert checkpoints() == {"step_6"}


def test_divergence_is_found_when_nothing_is_logged_or_saved():
    trainer = build(Poisoned, arguments={"poison": "loss"}, checkpoint_dir=None, log_every_steps=99)
    with pytest.raises(Diverged, match="step 7"):
        trainer.fit()
    with pytest.raises(ResumeError, match="half-way"):
        trainer.fit()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({}, "no length"),
        ({"epochs": 0}, "train.epochs must be more than 0"),
        ({"epochs": 1.5}, "whole number"),
        ({"epochs": True}, "whole number"),
        ({"epochs": 1, "precision": "fp8"}, "one of fp32, bf16, fp16"),
        ({"epochs": 1, "clip_grad_norm": math.nan}, "more than 0"),
        ({"epochs": 1, "patience": 2}, "needs train.monitor"),
        ({"epochs": 1, "compile": "yes"}, "true or false"),
        ({"epochs": 1, "checkpoint_dir": "s3://bucket/run"}, r"a URL \(s3://\)"),
        ({"epochs": 1, "checkpoint_dir": Path("gs://bucket") / "run"}, r"a URL \(gs://\)"),
    ],
)
def test_bad_settings_are_named(config, message):
    with pytest.raises(UsageError, match=message):
        TrainConfig(**config)


@pytest.mark.parametrize("folder", ["runs/2027-01-02T10:30/a", "lr:0.1/a", "./s3:/bucket"])
def test_a_folder_may_have_a_colon_in_its_name(folder):
    assert TrainConfig(epochs=1, checkpoint_dir=folder).folder == Path(folder)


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
