import random
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset, default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from trainloop import SeededLoader
from trainloop.data.batches import collate
from trainloop.hashing import content_hash

Pair = namedtuple("Pair", "first second")
LEAVES = [
    lambda: torch.randn(2, 3).T,
    lambda: torch.randint(9, ()),
    lambda: torch.nn.Parameter(torch.randn(2)),
    lambda: np.random.rand(2),
    lambda: random.randrange(9),
    random.random,
    lambda: "text",
]
CONTAINERS = [
    lambda a, b: {"b": a, "a": b},
    lambda a, b: OrderedDict(b=a, a=b),
    lambda a, b: (a, b),
    lambda a, b: [a, b],
    Pair,
]


def sample_maker(chooser, depth=0):
    if depth == 3 or chooser.random() < 0.3:
        return chooser.choice(LEAVES)
    container = chooser.choice(CONTAINERS)
    first, second = sample_maker(chooser, depth + 1), sample_maker(chooser, depth + 1)
    return lambda: container(first(), second())


def test_collate_equals_torchs_in_values_and_types():
    for seed in range(300):
        make = sample_maker(random.Random(seed))
        samples = [make() for _ in range(1 + seed % 3)]
        assert content_hash(collate(samples)) == content_hash(default_collate(samples))


@pytest.mark.parametrize(
    "samples",
    [[(1, 2), (1,)], [torch.ones(1), torch.ones(2)], [torch.eye(2).to_sparse()]],
    ids=["unequal lengths", "unequal shapes", "sparse"],
)
def test_collate_refuses_what_torchs_does(samples):
    with pytest.raises(RuntimeError, match="equal size|sparse"):
        collate(samples)


@pytest.mark.parametrize("make", [TensorDataset, lambda rows: list(zip(rows))])
def test_an_extended_default_collate_is_honoured(make, monkeypatch):
    monkeypatch.setitem(default_collate_fn_map, torch.Tensor, lambda rows, **_: sum(rows))
    (batch,) = SeededLoader(make(torch.arange(4)), 4)
    assert batch[0].tolist() == 6
