"""Tensors that are large enough to be hashed and copied on other threads."""

from functools import partial

import pytest
import torch
from torch import nn

from tests.support import assert_exact, build
from trainloop import bulk
from trainloop.hashing import content_hash


@pytest.fixture(autouse=True)
def _with_spare_cores(monkeypatch):
    monkeypatch.setattr(bulk, "count_cores", lambda: 4)


def test_hashes_and_copies_keep_their_order():
    sources = [torch.randn(size) for size in (2**20, 3, 2**19, 0, 2**20)]
    targets = list(map(bulk.empty_like, sources))
    bulk.copy(zip(targets, sources, strict=True))
    assert bulk.hashes(targets) == list(map(content_hash, sources))
    assert all(target.data_ptr() % 64 == 0 for target in targets)


def test_a_failed_copy_is_raised():
    with pytest.raises(RuntimeError, match="must match"):
        bulk.copy([(torch.zeros(2**20), torch.zeros(2**21))])


def test_a_model_with_large_tied_and_transposed_weights_resumes_exactly():
    def model():
        first, twin, transposed = (nn.Linear(768, 768) for _ in range(3))
        twin.weight = first.weight
        transposed.weight = nn.Parameter(transposed.weight.detach().T)
        return nn.Sequential(nn.Linear(4, 768), first, twin, transposed, nn.Linear(768, 3))

    assert_exact(partial(build, model=model, epochs=1), stops=[2])
