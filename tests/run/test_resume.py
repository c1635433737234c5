"""A run that is stopped after every step equals one that never stopped."""

import inspect
import itertools
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim import lr_scheduler as lrs
from torch.optim.swa_utils import SWALR

from tests.support import (
    DEVICES,
    Augmented,
    Recording,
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
from trainloop import ResumeError, SeededLoader, Trainer
from trainloop.testing import assert_resumes_exactly


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_every_step_with_the_worker_count_changing(device, precision):
    workers = itertools.cycle([0, 1, 2] if precision == "fp32" else [0])
    assert_exact(lambda: build_full(workers=next(workers), precision=precision, device=device))


def test_in_fresh_processes():
    assert_resumes_exactly(partial(build_full, workers=1), stops=[4], shorten=False)


def test_a_run_by_steps_cycles_and_counts_epochs():
    make = partial(build_full, epochs=None, max_steps=8)
    assert_exact(make)
    state = make().fit()
    assert (state.step, state.epoch, state.batch) == (8, 2, 4)
    assert checkpoints() == {"epoch_0", "epoch_1", "step_8"}


class VaryingLength(Augmented):
    def __getitem__(self, index):
        features, label = super().__getitem__(index)
        return features.repeat(1 + 2 * (index >= 8), 1), label


class Pooling(nn.Sequential):
    def forward(self, x):
        return super().forward(x.mean(1))


@pytest.mark.parametrize("device", DEVICES[:2])
def test_compiled_with_varying_shapes(device):
    def make():
        torch._dynamo.reset()
        loader = SeededLoader(VaryingLength(12), 4, lengths=[0] * 8 + [1] * 4)
        return build(model=lambda: Pooling(*network()), loader=loader, compile=True, device=device)

    torch._dynamo.utils.counters.clear()
    assert_exact(make, stops=[1, 2, 4, 5])
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] >= 2


def wrap_whole(model):
    return torch.compile(model, backend="eager")


def wrap_layer(model):
    model[0] = torch.compile(model[0], backend="eager")
    return model


def test_compiled_wrappers_leave_no_trace_in_the_keys():
    reference = build(checkpoint_dir="reference")
    reference.fit()
    forms = [wrap_whole, wrap_layer, lambda model: model, wrap_whole, wrap_layer]
    for step, wrap in zip([2, 4, 7, 9, None], forms, strict=True):
        build(model=lambda wrap=wrap: wrap(network()), stop_at_step=step).fit()
        assert load_file("ckpt/latest/model.safetensors").keys() == network().state_dict().keys()
    saved = load_file("ckpt/latest/model.safetensors")
    assert all(saved[name].equal(w.cpu()) for name, w in reference.model.state_dict().items())


def test_a_wrapper_that_renames_its_parameters():
    assert_exact(lambda: build(model=lambda: checkpoint_wrapper(network())))


def classes_in(module, base):
    found = [kind for _, kind in inspect.getmembers(module, inspect.isclass)]
    return [kind for kind in found if issubclass(kind, base) and kind is not base]


class SparseModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(18, 3, sparse=True)

    def forward(self, x):
        return self.table(x[:, 0].long() // 2) * x[:, 1:2]


@pytest.mark.parametrize("kind", classes_in(torch.optim, torch.optim.Optimizer))
def test_every_optimizer(kind):
    def optimizer(model):
        matrices = [p for p in model.parameters() if p.ndim == 2]
        options = {"SGD": {"momentum": 0.9}, "LBFGS": {"max_iter": 3, "history_size": 4}}
        chosen = matrices if kind.__name__ == "Muon" else model.parameters()
        return kind(chosen, lr=0.01, **options.get(kind.__name__, {}))

    model = SparseModel if kind is torch.optim.SparseAdam else network
    make = partial(build_full, model=model, optimizer=optimizer)
    assert_exact(make)
    trainer = make()
    before = weights(trainer)
    trainer.fit()
    assert trainer.optimizer.state
    assert weights(trainer) != before


def test_sparse_momentum():
    assert_exact(lambda: build(model=SparseModel, optimizer=partial(torch.optim.SGD, momentum=0.9)))


def test_fused_optimizer_with_a_tensor_rate():
    def optimizer(parameters):
        return torch.optim.AdamW(parameters, lr=torch.tensor(0.01), fused=True)

    assert_exact(lambda: build_full(optimizer=optimizer))


SCHEDULERS = {
    lrs.ChainedScheduler: lambda o: lrs.ChainedScheduler([lrs.LinearLR(o), lrs.StepLR(o, 2)]),
    lrs.ConstantLR: lrs.ConstantLR,
    lrs.CosineAnnealingLR: lrs.CosineAnnealingLR,
    lrs.CosineAnnealingWarmRestarts: partial(lrs.CosineAnnealingWarmRestarts, T_0=2, T_mult=2),
    lrs.CyclicLR: partial(lrs.CyclicLR, base_lr=0.001, max_lr=0.02, step_size_up=2),
    lrs.ExponentialLR: partial(lrs.ExponentialLR, gamma=0.8),
    lrs.LambdaLR: lambda o, total: lrs.LambdaLR(o, lambda step: 1 - step / (total + 1)),
    lrs.LinearLR: lrs.LinearLR,
    lrs.MultiStepLR: partial(lrs.MultiStepLR, milestones=[2, 2, 5]),
    lrs.MultiplicativeLR: partial(lrs.MultiplicativeLR, lr_lambda=lambda step: 0.9),
    lrs.OneCycleLR: partial(lrs.OneCycleLR, max_lr=0.02),
    lrs.PolynomialLR: lrs.PolynomialLR,
    lrs.ReduceLROnPlateau: partial(lrs.ReduceLROnPlateau, patience=1, threshold=0.5),
    lrs.SequentialLR: lambda o: lrs.SequentialLR(o, [lrs.LinearLR(o), lrs.StepLR(o, 2)], [3]),
    lrs.StepLR: partial(lrs.StepLR, step_size=2),
    SWALR: partial(SWALR, swa_lr=0.002, anneal_epochs=4),
}


def test_the_table_has_every_scheduler():
    public = {kind for kind in classes_in(lrs, lrs.LRScheduler) if kind.__name__[0] != "_"}
    assert public <= SCHEDULERS.keys()


@pytest.mark.parametrize("kind", SCHEDULERS)
def test_every_scheduler(kind):
    make = partial(
        build_full,
        scheduler=SCHEDULERS[kind],
        monitor="loss",
        eval_every_steps=1,
        log_every_steps=1,
    )
    assert_exact(make)
    make().fit()
    assert len({row["lr"] for row in rows() if "lr" in row}) > 1


def test_a_schedule_by_epochs():
    scheduler = partial(lrs.ExponentialLR, gamma=0.5)
    make = partial(build_full, scheduler=scheduler, scheduler_interval="epoch", log_every_steps=1)
    assert_exact(make)
    make().fit()
    assert [row["lr"] for row in rows() if "lr" in row] == [0.01] * 3 + [0.005] * 3 + [0.0025] * 3


@pytest.mark.parametrize(
    ("parameters", "state"), [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)]
)
def test_optimizer_state_keeps_its_dtype(parameters, state):
    class Momentum(torch.optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {"lr": 0.01})

        @torch.no_grad()
        def step(self):
            for p in self.param_groups[0]["params"]:
                velocity = self.state[p].setdefault("velocity", torch.zeros_like(p, dtype=state))
                p.sub_(0.01 * velocity.mul_(0.9).add_(p.grad))

    class Casting(Trainer):
        def compute_loss(self, batch):
            return super().compute_loss((batch[0].to(parameters), batch[1]))

    assert_exact(lambda: build(Casting, model=lambda: network().to(parameters), optimizer=Momentum))


class TwoLayers(nn.Module):
    def __init__(self, order="ab"):
        super().__init__()
        layers = {"a": nn.Linear(4, 3), "b": nn.Linear(4, 3)}
        for name in order:
            self.add_module(name, layers[name])
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return self.a(x) + (2 * self.b(x) if self.calls > 4 else 0)


def test_a_branch_without_a_gradient_yet():
    assert_exact(lambda: build(model=TwoLayers))


def test_optimizer_state_follows_names_not_positions():
    reference = build(model=TwoLayers, checkpoint_dir=None)
    reference.fit()
    build(model=TwoLayers, stop_at_step=7).fit()
    swapped = build(model=partial(TwoLayers, "ba"))
    swapped.fit()
    for name, weight in reference.model.state_dict().items():
        assert torch.equal(swapped.model.state_dict()[name], weight)


def test_tied_weights_stay_tied():
    def model():
        layers = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
        layers[2].weight = layers[0].weight
        return layers

    assert_exact(lambda: build(model=model))
    build(model=model, stop_at_step=2).fit()
    (resumed := build(model=model)).fit()
    assert resumed.model[0].weight is resumed.model[2].weight
    model().load_state_dict(load_file("ckpt/latest/model.safetensors"))


def test_channels_last_keeps_its_layout():
    class Images(Trainer):
        def compute_loss(self, batch):
            return self.model(batch[0].view(-1, 4, 1, 1).repeat(1, 1, 5, 5)).square().mean()

    def make(**config):
        model = lambda: nn.Conv2d(4, 6, 3).to(memory_format=torch.channels_last)  # noqa: E731
        return build(Images, model=model, optimizer=partial(torch.optim.Adam, fused=True), **config)

    assert_exact(make)


def test_a_lazy_module():
    assert_exact(lambda: build(model=lambda: nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())))


@pytest.mark.parametrize("device", DEVICES)
def test_every_generator_in_the_step(device):
    class Drawing(Trainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.private = torch.Generator().manual_seed(1)
            self.draws = []

        def compute_loss(self, batch):
            named = self.state.rng.generator("noise")
            self.draws += [noise(), torch.rand((), device=self.device).item()]
            self.draws += [torch.rand((), generator=g).item() for g in (self.private, named)]
            return super().compute_loss(batch)

        def on_epoch_end(self):
            self.draws.append(noise())

    assert_exact(lambda: build(Drawing, device=device))
    (trainer := build(Drawing, device=device)).fit()
    assert len(set(trainer.draws)) == len(trainer.draws)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("stops", [[4], [9], [10], [1, 2, 2, 3], [15, 24]])
def test_exactly_the_remaining_batches_follow(stops, workers):
    def make(workers, **config):
        options = {"num_workers": workers, "prefetch_factor": 8 if workers else None}
        return build(Recording, loader=SeededLoader(Augmented(40), 4, **options), **config)

    (reference := make(0, checkpoint_dir=None)).fit()
    seen = []
    for stop in [*stops, None]:
        (trainer := make(workers, stop_at_step=stop)).fit()
        seen += trainer.seen
        assert len(seen) == (stop or 30)
    assert seen == reference.seen
    assert all(sorted(reference.ids(epoch)) == list(range(40)) for epoch in range(3))
    assert len({tuple(reference.ids(epoch)) for epoch in range(3)}) == 3


def test_hooks_see_the_same_counters_and_run_once():
    class Watching(Trainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.record = []

        def train_step(self, batches):
            self.record.append((self.state.step, self.state.epoch, self.state.batch, len(batches)))
            return super().train_step(batches)

        def on_epoch_end(self):
            self.record.append(("end", self.state.epoch))

    def make():
        return build(Watching, loader=SeededLoader(Augmented(40), 4), batches_per_step=4, epochs=2)

    assert_exact(make)
    (trainer := make()).fit()
    assert trainer.record == [
        *[(0, 0, 0, 4), (1, 0, 4, 4), (2, 0, 8, 2), ("end", 0)],
        *[(3, 1, 0, 4), (4, 1, 4, 4), (5, 1, 8, 2), ("end", 1)],
    ]


def test_a_finished_run_changes_nothing_and_can_be_extended():
    make = partial(build_full, epochs=None, scheduler=None, monitor="loss", patience=50)
    digest = make(max_steps=10).fit().digest
    before = tree()
    state = make(max_steps=10).fit()
    assert (state.finished, state.digest) == (True, digest)
    assert tree() == before
    extended = make(max_steps=20).fit()
    reference = make(max_steps=20, checkpoint_dir="reference").fit()
    assert extended.digest == reference.digest
    assert extended.evaluations_since_record == reference.evaluations_since_record


def test_the_same_trainer_can_go_back_and_on():
    trainer = build_full()
    digest = trainer.fit().digest
    assert trainer.fit().digest == digest
    assert trainer.fit(resume_from="ckpt/epoch_0").digest == digest
    with pytest.raises(ResumeError, match="already trained"):
        trainer.fit(restart=True)


def test_the_digest_is_the_same_without_a_folder_and_at_any_cadence():
    digests = {
        build_full(checkpoint_dir=None).fit().digest,
        build_full(save_every_steps=1, log_every_steps=1, eval_every_steps=1).fit().digest,
        build_full(checkpoint_dir="other", save_in_background=False).fit().digest,
    }
    assert len(digests) == 1
    assert build_full(checkpoint_dir=None, seed=1).fit().digest not in digests
