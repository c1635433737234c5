"""Weighting, loss scaling, clipping and divergence."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from tests.support import (
    DEVICES,
    assert_exact,
    build,
    checkpoints,
    rows,
    weights,
)
from trainloop import Diverged, ResumeError, SeededLoader, Trainer, UsageError
from trainloop.parallel.single import Parallel
from trainloop.run.gradients import clip_gradients
from trainloop.schedules import warmup_linear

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


def test_an_override_of_optimizer_step_sees_true_gradients():
    class Looking(Trainer):
        transient = ("seen",)

        def train_step(self, batches):
            with self.autocast():
                self.backward(self.compute_loss(batches[0]))
            self.optimizer_step(chosen=self.optimizer)

        def optimizer_step(self, chosen):
            self.seen = self.model.bias.grad.clone()
            super().optimizer_step(chosen)

    def seen(precision):
        options = {"max_steps": 1, "precision": precision, "checkpoint_dir": None}
        trainer = build(Looking, model=lambda: nn.Linear(4, 3), **options)
        if trainer.scaler:
            trainer.scaler.scale = 64.0
        trainer.fit()
        return trainer.seen

    torch.testing.assert_close(seen("fp16"), seen("fp32"), atol=2e-3, rtol=0)


def test_the_norm_of_mixed_dtypes_is_added_up_in_the_parameters_order():
    torch.manual_seed(0)
    dtypes = 20 * [torch.float32, torch.bfloat16]
    parameters = [nn.Parameter(torch.zeros(50, dtype=dtype)) for dtype in dtypes]
    for _ in range(20):
        for parameter in parameters:
            parameter.grad = torch.randn_like(parameter)
        expected = torch.stack([parameter.grad.norm() for parameter in parameters]).norm()
        assert clip_gradients(SGD(parameters), 1.0, Parallel()).equal(expected)


def test_a_sparse_gradient_is_clipped_and_stays_coalesced():
    table = nn.Embedding(9, 4, sparse=True)
    table(torch.tensor([1, 1])).sum().backward()
    assert clip_gradients(SGD(table.parameters()), 1.0, Parallel()) == 4
    assert table.weight.grad.values().tolist() == [pytest.approx([0.5] * 4)]
