"""One digest and one metrics.jsonl on any number of processes, as replicas and as shards."""

import json
import math
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.parallel.forks import on
from tests.parallel.models import Stack, loader, make
from tests.support import Augmented, network
from trainloop import SeededLoader, Trainer
from trainloop.parallel import buckets

both_ways = pytest.mark.parametrize("shard", [False, True], ids=["replicas", "shards"])


def end_of(count, folder, **options):
    """The digest, and the text of the logs with their keys in order."""
    (digest,) = set(on(count, lambda: make(checkpoint_dir=folder, **options).fit().digest))
    rows = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return digest, [[pair for pair in row.items() if "time/" not in pair[0]] for row in rows]


def assert_same(counts=(3,), **options):
    expected = end_of(1, "on1", **options)
    for count in counts:
        assert end_of(count, f"on{count}", **options) == expected, count
    return expected


class Logging(Trainer):
    def loss_weight(self, batch):
        return 0.1 + batch[0].abs().mean().item() / 7

    def compute_loss(self, batch):
        self.log(size=batch[0].abs().mean(), wave=math.sin(batch[0].sum()))
        return super().compute_loss(batch)

    def optimizer_step(self):
        self.log(third=self.state.step / 3)
        super().optimizer_step()

    def on_epoch_end(self):
        self.log(bias=self.model.head.bias.sum())


@both_ways
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_one_to_four_processes_and_a_run_that_moves(shard, precision):
    options = {"shard": shard, "precision": precision, "kind": Logging, "clip_grad_norm": 0.5}
    expected = assert_same((2, 3, 4) if precision == "fp32" else (), **options)
    for count, stop in ((4, 1), (3, 3), (1, 4), (2, None)):
        moved = end_of(count, "moved", stop_at_step=stop, **options)
    assert moved == expected


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_without_clipping_shards_give_the_digest_of_a_whole_model(precision):
    whole = make(checkpoint_dir=None, precision=precision).fit().digest
    assert end_of(2, "sharded", shard=True, precision=precision)[0] == whole
    for count, shard, stop in ((3, True, 1), (2, False, 3), (2, True, 4), (1, False, None)):
        moved, _ = end_of(count, "moved", shard=shard, stop_at_step=stop, precision=precision)
    assert moved == whole


class Moody(Stack):
    """Which blocks run, in which order and with which weights, depends on the batch."""

    def __init__(self):
        super().__init__(depth=4)
        self.rare, self.never = nn.Linear(6, 6), nn.Linear(6, 6)
        self.blocks[1].never = nn.Linear(2, 2)

    def forward(self, x):
        h, order = self.first(x), torch.randperm(4).tolist()
        for index in order[: 1 + int(x[0, 0]) % 4]:
            h = self.blocks[index](h)
        return self.head(self.rare(h) if self.training and x[0, 0] % 7 == 0 else h)


class Contrary(Stack):
    """Batches take the same blocks in opposite orders, so no block is finished on all at once."""

    def forward(self, x):
        h = self.first(x / 30)
        for block in self.blocks[:: 1 if x[0, 0] % 2 else -1]:
            h = block(h)
        return self.head(h)


class Tied(Stack):
    def __init__(self):
        super().__init__(depth=4)
        self.blocks[1].up.weight = self.blocks[0].up.weight
        self.blocks[2].down.weight.requires_grad_(False)
        self.blocks.append(self.blocks[3])
        self.temperature = nn.Parameter(torch.tensor(1.5))
        self.shift = nn.Parameter(torch.zeros(3, dtype=torch.float64))

    def forward(self, x):
        return super().forward(x) / self.temperature + self.shift.float()


class Checkpointed(Stack):
    def forward(self, x):
        h = self.first(x)
        for number, block in enumerate(self.blocks):
            h = checkpoint(block, h, use_reentrant=number == 1)
        return self.head(h)


class Sparse(Stack):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 3, sparse=True)

    def forward(self, x):
        return super().forward(x) + self.table(x[:, 0].long() % 5)


class Convolved(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(2, 5, 2), nn.ReLU(True), nn.Conv2d(5, 3, 2))
        self.to(memory_format=torch.channels_last)

    def forward(self, x):
        return self.layers((x.repeat(1, 5)[:, :18] / 30).view(-1, 2, 3, 3)).flatten(1)


class Viewing(nn.Module):
    """A Linear gives a view for an input of three dimensions, which ReLU then edits."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(4, 5), nn.Linear(5, 7), nn.ReLU(True), nn.Linear(7, 3)
        )

    def forward(self, x):
        return self.layers(x[:, None] / 30)[:, 0]


@both_ways
@pytest.mark.parametrize("model", [Moody, Contrary, Tied, Checkpointed, Sparse, Convolved, Viewing])
def test_models(model, shard, monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 200)
    optimizer = partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1 * (model != Sparse))
    options = {"model": model, "optimizer": optimizer, "epochs": 1}
    if model is Contrary:  # so that neighbours disagree
        options["loader"] = lambda: SeededLoader(Augmented(32), 3, shuffle=False)
    assert_same(shard=shard, **options)
    if shard:
        make(checkpoint_dir="whole", **options).fit()
        found, expected = (load_file(f"{one}/latest/model.safetensors") for one in ("on3", "whole"))
        torch.testing.assert_close(found, expected)


class Choosy(Trainer):
    def loss_weight(self, batch):
        return int(batch[0][0, 0]) % 3 * (self.state.step != 1)


class TwoOptimizers(Trainer):
    def __init__(self, model, optimizer, *args, **kwargs):
        super().__init__(model, optimizer(model.blocks.parameters()), *args, **kwargs)
        self.other = torch.optim.Adagrad([*model.first.parameters(), *model.head.parameters()])

    def optimizer_step(self):
        super().optimizer_step()
        super().optimizer_step(self.other)


class Wrapping(Trainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.smooth = 0.0

    def train_step(self, batches):
        values = super().train_step(batches)
        self.smooth = 0.9 * self.smooth + 0.1 * float(values["loss"])
        return values | {"smooth": self.smooth}


class ByParts(Trainer):
    def compute_loss(self, batch):
        hidden = F.linear(batch[0] / 30, self.model.first.weight, self.model.first.bias)
        return F.cross_entropy(self.model.head(self.model.blocks[1](hidden)), batch[1])


@both_ways
@pytest.mark.parametrize("kind", [Choosy, TwoOptimizers, Wrapping, ByParts])
def test_trainers(kind, shard):
    assert_same(kind=kind, shard=shard, epochs=1, drop_last=kind is Wrapping)


def test_a_model_in_float64():
    class Double(Stack):
        def forward(self, x):
            return super().forward(x.double())

    assert_same(model=lambda: Double().double(), epochs=1)


def test_buckets_leave_during_the_backward_pass_past_an_unused_layer(monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 200)

    def job():
        events, send = [], dist.all_to_all_single
        dist.all_to_all_single = lambda *a, **k: (events.append(a[0].dtype), send(*a, **k))[1]
        trainer = make(checkpoint_dir=None, batches_per_step=2, max_steps=2, scheduler=None)
        trainer.model.unused = nn.Linear(6, 6)
        trainer.optimizer.add_param_group({"params": trainer.model.unused.parameters()})
        trainer.model.first.weight.register_hook(lambda _: events.append("last gradient"))
        trainer.fit()
        return [one for one in events if one != torch.float64]

    events = on(2, job)[0]
    last = len(events) - 1 - events[::-1].index("last gradient")
    assert events[0] == "last gradient" and 0 < len(events[last + 1 :]) <= 2


@both_ways
def test_unordered_sums_resume_exactly_and_agree_to_rounding(shard):
    options = {"shard": shard, "ordered_sums": False, "model": Moody, "epochs": 1}
    expected = end_of(3, "straight", **options)
    end_of(3, "resumed", stop_at_step=2, **options)
    assert end_of(3, "resumed", **options) == expected
    ordered = end_of(1, "ordered", shard=shard, model=Moody, epochs=1)
    assert dict(expected[1][-1]) == pytest.approx(dict(ordered[1][-1]), rel=1e-4)


def test_unordered_sums_make_one_exchange_for_each_update():
    def job():
        sums, all_reduce = [], dist.all_reduce
        dist.all_reduce = lambda *a, **k: (sums.append(1), all_reduce(*a, **k))[1]
        return make(ordered_sums=False, checkpoint_dir=None).fit().step, len(sums)

    assert on(2, job)[0] == (6, 6)


# Each limit is named.


class Counting(Trainer):
    seen = 0

    def compute_loss(self, batch):
        self.seen += 1
        return super().compute_loss(batch)


class Joining(Trainer):
    def train_step(self, batches):
        self.backward(self.compute_loss([torch.cat(part) for part in zip(*batches, strict=True)]))
        self.optimizer_step()


class Drawing(Trainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.state.rng.generator("noise")


class Reentering(Stack):
    def forward(self, x):
        h = self.first(x)
        for _ in range(2):
            h = checkpoint(self.blocks[0], h, use_reentrant=True)
        return self.head(h)


def own_shard():
    return SeededLoader(torch.utils.data.Subset(Augmented(40), range(dist.get_rank(), 40, 2)), 2)


LIMITS = {
    "running statistics of model.1": {"model": network},
    "if train_step joins its batches": {"kind": Joining, "drop_last": True},
    "its own trainer.seen": {"kind": Counting},
    "its own rng": {"kind": Drawing},
    "its own shard of the data": {"loader": own_shard, "batches_per_step": 4},
    "train.ordered_sums is false": {"ordered_sums": False},
    "gives model.blocks.0.down.bias several gradients": {"model": Reentering},
    "a fused AdamW": {"shard": True, "optimizer": partial(torch.optim.AdamW, fused=True)},
    "arithmetic of Muon": {
        "shard": True,
        "optimizer": lambda weights: torch.optim.Muon([one for one in weights if one.ndim == 2]),
    },
}


@pytest.mark.parametrize("limit", LIMITS)
def test_each_limit_is_named_and_the_run_resumes_exactly(limit, capfd):
    options = LIMITS[limit] | {"max_steps": 3}
    end_of(2, "resumed", stop_at_step=2, **options)
    notes = [line for line in capfd.readouterr().out.splitlines() if "other bits" in line]
    assert len(notes) == 1 and limit in notes[0]
    assert end_of(2, "resumed", **options) == end_of(2, "straight", **options)


def test_a_move_says_only_what_may_differ(capfd):
    end_of(2, "run", stop_at_step=2)
    assert "over 2 processes of 1 thread" in capfd.readouterr().out
    end_of(3, "run", stop_at_step=4)
    assert "Note" not in capfd.readouterr().out
    end_of(1, "run", shard=True, stop_at_step=5)
    assert "rounding may now differ (shard False -> True)" in capfd.readouterr().out
    end_of(2, "statistics", model=network, stop_at_step=1)
    capfd.readouterr()
    end_of(1, "statistics", model=network)
    assert "running statistics of model.1" in capfd.readouterr().out


def test_one_process_is_told_of_no_limit(capsys):
    make(kind=Counting, model=network, loader=loader).fit()
    assert "other bits" not in capsys.readouterr().out
