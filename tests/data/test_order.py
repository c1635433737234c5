import itertools
import math
import random
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import torch

from tests.support import Augmented, assert_exact, build
from trainloop import SeededLoader
from trainloop.data.order import index_batches, permutation
from trainloop.rng import SeedStream, derive


def test_the_order_and_the_seeds_are_part_of_the_format():
    assert derive(42, "data", "order", 1) == 858919051717060422
    assert permutation(8, 7, 0, 8).tolist() == [2, 0, 6, 1, 5, 7, 4, 3]
    assert permutation(10**9, 7, 10**9 - 3, 10**9).tolist() == [224369033, 879369138, 650651186]
    assert SeedStream(42, "model", 0).seed(5) == 8580380432289909894


@pytest.mark.parametrize("size", [1, 2, 4096, 4097, 20_001, 2**16])
def test_every_index_comes_once_from_any_position(size):
    batches = list(index_batches(size, 7, key=1))
    assert sorted(itertools.chain(*batches)) == list(range(size))
    first = len(batches) * 5 // 6
    assert list(index_batches(size, 7, key=1, first=first)) == batches[first:]


def is_uniform(counts, cells):
    expected = sum(counts.values()) / cells
    chi_square = sum((n - expected) ** 2 / expected for n in counts.values())
    return len(counts) == cells and chi_square < cells + 5 * math.sqrt(2 * cells)


@pytest.mark.parametrize("size", [2, 3, 4, 5])
def test_tiny_shuffles_are_uniform(size):
    orders = Counter(tuple(permutation(size, derive(0, e), 0, size)) for e in range(6000))
    assert is_uniform(orders, math.factorial(size))


def test_neighbours_in_a_large_shuffle_are_independent():
    pairs = Counter(tuple(permutation(5000, derive(e), 0, 2) // 1000) for e in range(1500))
    assert is_uniform(pairs, 25)


def test_two_seeds_share_no_epoch():
    keys = {derive(seed, "data", "order", epoch) for seed in range(9) for epoch in range(9)}
    assert len(keys) == 81


def test_no_seed_repeats_in_the_bits_that_the_cpu_generator_reads():
    stream = SeedStream(0, "data")
    seeds = {stream.seed(counter, slot) % 2**32 for counter in range(100_000) for slot in range(3)}
    assert len(seeds) == 300_000


def test_memory_does_not_grow_with_the_dataset():
    tracemalloc.start()
    batch = next(index_batches(10**9, 32, key=1, first=31_000_000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(batch)) == 32 and peak < 4e6


def test_length_grouping_shuffles_and_pads_little():
    lengths = random.Random(0).choices(range(10, 100), k=3001)
    batches = list(index_batches(3001, 16, key=1, lengths=lengths))
    assert sorted(itertools.chain(*batches)) == list(range(3001))
    longest = [max(lengths[index] for index in batch) for batch in batches]
    assert sum(n * len(b) for n, b in zip(longest, batches, strict=True)) < 1.03 * sum(lengths)
    assert abs(np.corrcoef(longest[:50], range(50))[0, 1]) < 0.5
    assert list(index_batches(3001, 16, key=1, lengths=lengths, first=77)) == batches[77:]
    other = index_batches(3001, 16, key=2, lengths=lengths)
    assert not set(map(frozenset, batches)) & set(map(frozenset, other))


def test_drop_last_drops_the_short_batch_and_the_short_update():
    def make():
        return build(loader=SeededLoader(Augmented(22), 4, drop_last=True), batches_per_step=2)

    assert_exact(make)
    assert make().fit().total_batches == 3 * 4


@pytest.mark.parametrize(
    "wrap", [lambda data: data, lambda data: torch.utils.data.Subset(data, [8, 2, 5])]
)
def test_tensor_datasets_give_what_the_default_collate_gives(wrap):
    data = wrap(torch.utils.data.TensorDataset(torch.randn(9, 2, 3).mT, torch.arange(9)))
    ours, theirs = SeededLoader(data, 2, shuffle=False), torch.utils.data.DataLoader(data, 2)
    assert len(ours) == len(theirs)
    for found, expected in zip(ours, theirs, strict=True):
        assert type(found) is type(expected) and all(map(torch.equal, found, expected))
