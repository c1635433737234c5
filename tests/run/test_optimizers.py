"""The optimizers and schedulers of other libraries train as they do in a plain loop."""

import copy
import dataclasses
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torch.optim import SGD, lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

from tests.support import DEVICE, assert_exact, build, rows, subclass, weights
from trainloop import Trainer, UsageError, load_weights
from trainloop.cli.main import main
from trainloop.schedules import warmup_linear

GENERATOR = torch.Generator().manual_seed(0)
DATA = TensorDataset(torch.randn(12, 4, generator=GENERATOR), torch.arange(12) % 3)
LOADER = DataLoader(DATA, 4)
small = partial(build, model=partial(nn.Linear, 4, 3), loader=LOADER)


def library(name, path):
    module = pytest.importorskip(name)
    return getattr(module, path)


class NoRate(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"size": 0.1})

    @torch.no_grad()
    def step(self, closure=None):
        assert closure is None, "not supported"
        for parameter in self.param_groups[0]["params"]:
            parameter -= 0.1 * parameter.grad


class Wrapper:
    """No subclass, and with no `state_dict`."""

    def __init__(self, params):
        self.inner, self.steps = SGD(params, 0.1, momentum=0.9), 0

    @property
    def param_groups(self):
        return self.inner.param_groups

    def step(self):
        self.steps += 1
        self.param_groups[0]["lr"] = 0.1 / self.steps
        self.inner.step()


class Delegating:
    def __init__(self, params):
        self.inner = SGD(params, 0.1, momentum=0.9)

    def __getattr__(self, name):
        return getattr(self.inner, name)


def schedule_free_wrapper(params):
    return library("schedulefree", "ScheduleFreeWrapper")(SGD(params, 0.1))


OPTIMIZERS = {
    "no rate": NoRate,
    "a wrapper": Wrapper,
    "one that delegates": Delegating,
    "Adafactor": lambda params: library("transformers", "Adafactor")(params),
    "Lion": lambda params: library("pytorch_optimizer", "Lion")(params, 0.1),
    "SAM": lambda params: library("pytorch_optimizer", "SAM")(params, SGD, lr=0.1, momentum=0.9),
    "schedule-free": lambda params: library("schedulefree", "AdamWScheduleFree")(params, 0.1),
    "a schedule-free wrapper": schedule_free_wrapper,
}


def plain_loop(name):
    model = small().model
    optimizer = OPTIMIZERS[name](model.parameters())
    getattr(optimizer, "train", int)()
    for inputs, targets in 3 * list(LOADER):

        def closure(inputs=inputs, targets=targets):
            F.cross_entropy(model(inputs.to(DEVICE)), targets.to(DEVICE)).backward()

        model.zero_grad()
        closure()
        optimizer.step(*[closure][: name == "SAM"])
    getattr(optimizer, "eval", int)()
    return model


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_trains_as_in_a_plain_loop_and_resumes(name):
    make = partial(small, optimizer=OPTIMIZERS[name], eval_loader=LOADER)
    (trainer := make()).fit()
    assert trainer.model.weight.equal(plain_loop(name).weight)
    assert_exact(make)


def test_a_wrapper_may_be_given_built():
    model = nn.Linear(4, 3)
    assert small(model=lambda: model, optimizer=Wrapper(model.parameters())).fit().finished


@pytest.mark.parametrize(("name", "passes"), [("Lion", 9), ("SAM", 18)])
def test_a_closure_costs_a_pass_only_where_the_weights_have_moved(name, passes):
    def count(self):
        self.passes = getattr(self, "passes", 0) + 1

    (trainer := small(subclass(step=count), optimizer=OPTIMIZERS[name])).fit()
    assert trainer.passes == passes


@pytest.mark.parametrize("name", ["schedule-free", "a schedule-free wrapper"])
def test_the_scored_weights_are_the_ones_that_are_kept(name):
    make = partial(small, optimizer=OPTIMIZERS[name], eval_loader=LOADER, monitor="loss")
    (trainer := make(stop_at_step=6)).fit()
    best = trainer.state.best["value"]
    assert trainer.evaluate(checkpoint="ckpt/best")["loss"] == best
    (plain := small()).model.load_state_dict(load_file("ckpt/best/model.safetensors"))
    assert plain.evaluate(LOADER)["loss"] == best
    assert main(["export", "ckpt/best", "out"]) == 0
    assert load_file("out/model.safetensors")["weight"].equal(plain.model.weight.cpu())
    assert load_weights(small().model, "ckpt/best").weight.equal(plain.model.weight)
    assert weights(trainer) != weights(plain)


def test_neither_evaluating_nor_finishing_changes_a_schedule_free_run():
    class Careful(Trainer):
        def on_epoch_end(self):
            copies = copy.deepcopy(self.model.state_dict())
            self.optimizer.eval()
            self.evaluate(LOADER)
            self.optimizer.train()
            self.model.load_state_dict(copies)

    make = partial(small, optimizer=OPTIMIZERS["schedule-free"], checkpoint_dir=None)
    expected = make().fit().digest
    assert make(eval_loader=LOADER, eval_every_steps=1).fit().digest == expected
    assert make(Careful).fit().digest == expected
    (extended := make(epochs=2)).fit()
    extended.config = dataclasses.replace(extended.config, epochs=3)
    assert extended.fit().digest == expected


def test_an_evaluation_adds_nothing_to_a_schedule_free_optimizers_state():
    trainer = small(optimizer=OPTIMIZERS["schedule-free"])
    trainer.optimizer.train()
    trainer.optimizer.state.clear()
    trainer.evaluate(LOADER)
    assert not trainer.optimizer.state


class Private(Trainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.engine = library("opacus", "PrivacyEngine")(accountant="rdp")
        options = {"noise_multiplier": 1.0, "max_grad_norm": 1.0, "poisson_sampling": False}
        self.model, self.optimizer, _ = self.engine.make_private(
            module=self.model, optimizer=self.optimizer, data_loader=LOADER, **options
        )


@pytest.mark.filterwarnings("ignore")
def test_opacus():
    assert_exact(lambda: small(Private, eval_loader=LOADER))
    small(Private, stop_at_step=4).fit()
    (trainer := small(Private)).fit()
    assert trainer.engine.accountant.history == [(1.0, 1 / 3, 9)]
    with pytest.raises(UsageError, match="gradients of single samples"):
        small(Private, batches_per_step=2, checkpoint_dir=None).fit()


@pytest.mark.filterwarnings("ignore")
def test_opacus_adds_noise_to_an_empty_batch():
    loader = library("opacus", "data_loader").DPDataLoader(DATA, sample_rate=0.05)
    assert any(len(inputs) == 0 for _ in range(3) for inputs, _ in loader)
    (trainer := small(Private, loader=loader)).fit()
    assert trainer.engine.accountant.history[0][2] == 60


@pytest.mark.parametrize("config", [{"skip_nonfinite": 1}, {"precision": "fp16"}])
def test_a_bad_second_pass_is_taken_back(config):
    def spoil(self):
        self.passes = getattr(self, "passes", 0) + 1
        return math.inf if self.passes == 6 else 1

    def end(kind, **more):
        trainer = small(kind, optimizer=OPTIMIZERS["SAM"], checkpoint_dir=None, **config | more)
        if trainer.scaler:
            trainer.scaler.scale = 64.0 if more else 128.0
        trainer.fit()
        return weights(trainer)

    assert end(subclass(step=spoil)) == end(Trainer, skip_steps=3)


class Timms:
    """The interface of timm's schedulers, which cannot be imported without torchvision."""

    def __init__(self, optimizer, t_initial, t_in_epochs=True):
        self.optimizer, self.t_initial, self.t_in_epochs = optimizer, t_initial, t_in_epochs
        self.optimizer.param_groups[0]["lr"] = 1.0

    def step(self, epoch, metric=None):
        self.metric = metric
        if self.t_in_epochs:
            self.optimizer.param_groups[0]["lr"] = 1 - epoch / self.t_initial

    def step_update(self, num_updates, metric=None):
        if not self.t_in_epochs:
            self.optimizer.param_groups[0]["lr"] = 1 - num_updates / self.t_initial


@pytest.mark.parametrize("in_epochs", [True, False])
def test_a_scheduler_in_timms_style(in_epochs):
    options = {"eval_loader": LOADER, "monitor": "loss", "log_every_steps": 1}
    make = partial(small, scheduler=partial(Timms, t_in_epochs=in_epochs), **options)
    (trainer := make()).fit()
    expected = [1 - (step // 3 / 3 if in_epochs else step / 9) for step in range(9)]
    assert [row["lr"] for row in rows() if "lr" in row] == expected
    assert trainer.scheduler.metric == trainer.state.metrics["loss"]
    assert_exact(make)


@pytest.mark.parametrize(
    ("scheduler", "argument"),
    [
        (lr_scheduler.ExponentialLR, "gamma"),
        (lr_scheduler.StepLR, "step_size"),
        (type("Mine", (lr_scheduler.ExponentialLR,), {}), "gamma"),
    ],
)
def test_the_length_is_not_given_as_something_else(scheduler, argument):
    with pytest.raises(UsageError, match=f"needs `{argument}`"):
        small(scheduler=scheduler)


@pytest.mark.parametrize(
    "scheduler",
    [
        lr_scheduler.CosineAnnealingLR,
        lambda o, iterations: lr_scheduler.CosineAnnealingLR(o, iterations),
    ],
)
def test_the_length_is_given_where_it_is_meant(scheduler):
    assert small(scheduler=scheduler).scheduler.T_max == 9


class ByTheInnerOne(Trainer):
    def train_step(self, batches):
        self.backward(self.compute_loss(batches[0]))
        self.optimizer.first_step(zero_grad=True)
        self.backward(self.compute_loss(batches[0]))
        self.optimizer.second_step()


class ByHand(Trainer):
    def train_step(self, batches):
        self.backward(self.compute_loss(batches[0]))
        for parameter in self.model.parameters():
            parameter.data -= self.optimizer.param_groups[0]["lr"] * parameter.grad


@pytest.mark.parametrize("kind", [ByTheInnerOne, ByHand])
@pytest.mark.parametrize(
    "duty", [{"scheduler": warmup_linear}, {"clip_grad_norm": 1.0}, {"skip_nonfinite": 1}]
)
def test_going_round_optimizer_step_is_refused_where_that_loses_something(kind, duty):
    make = partial(small, kind, optimizer=OPTIMIZERS["SAM"], checkpoint_dir=None)
    assert make().fit().finished
    with pytest.raises(UsageError, match="optimizer_step"):
        make(**duty).fit()


def test_an_inner_loop_may_step_the_weights_before_optimizer_step():
    class Reptile(Trainer):
        def train_step(self, batches):
            self.backward(self.compute_loss(batches[0]))
            SGD(self.model.parameters(), 0.1).step()
            self.optimizer_step()

    assert small(Reptile, scheduler=warmup_linear).fit().finished


class Choosing(Trainer):
    """An override with arguments of its own, which also makes a backward pass."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.critic = nn.Linear(3, 1)
        self.critics = SGD(self.critic.parameters(), 0.1)
        if self.scaler:
            self.scaler.scale = 64.0

    def loss(self, batch):
        with self.autocast():
            return self.critic(self.model(batch[0])).float().square().mean()

    def train_step(self, batches):
        for name in ("critic", "model"):
            self.backward(self.loss(batches[0]))
            self.optimizer_step(name, again=batches[0])

    def optimizer_step(self, name, again):
        module = self.critic if name == "critic" else self.model
        self.log(**{name: module.weight.grad.norm()})
        self.backward(self.loss(again))
        super().optimizer_step(self.critics if name == "critic" else None)


def test_an_override_of_optimizer_step_with_its_own_arguments():
    results = []
    for precision in ("fp32", "fp16"):
        options = {"precision": precision, "checkpoint_dir": precision, "max_steps": 2}
        (trainer := small(Choosing, optimizer=partial(SGD, lr=0.1), **options)).fit()
        norms = [rows(precision)[0][name] for name in ("critic", "model")]
        results.append([*norms, *trainer.model.weight.flatten().tolist()])
    assert results[1] == pytest.approx(results[0], abs=5e-3)
