"""Tensors that are large enough to be hashed and copied on other threads."""

from functools import partial

import pytest
import torch
from torch import nn

from tests.support import assert_exact, build, weights
from trainloop import Trainer, bulk, load_weights
from trainloop.hashing import content_hash


@pytest.fixture(autouse=True)
def _with_spare_cores(monkeypatch):
    monkeypatch.setattr(bulk, "count_cores", lambda: 4)


def test_hashes_and_copies_keep_their_order():
    sources = [torch.randn(size) for size in (2**20, 3, 2**19, 0, 2**20)]
    targets = [torch.empty_like(source) for source in sources]
    bulk.copy(zip(targets, sources, strict=True))
    assert bulk.hashes(targets) == list(map(content_hash, sources))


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


def wide():
    return nn.Sequential(nn.Linear(4, 768), nn.Linear(768, 768), nn.Linear(768, 3))


def test_weights_load_in_inference_mode():
    (trainer := build(model=wide, epochs=1)).fit()
    with torch.inference_mode():
        loaded = load_weights(wide(), "ckpt")
    assert content_hash(dict(loaded.state_dict())) == weights(trainer)


@pytest.mark.parametrize("save_in_background", [True, False])
def test_what_has_been_hashed_saved_or_restored_can_still_be_resized(save_in_background):
    class Growing(Trainer):
        def optimizer_step(self, optimizer=None):
            super().optimizer_step(optimizer)
            state = self.optimizer.state[self.model[0].weight]
            for tensor in (self.model.seen, state.setdefault("history", torch.zeros(2**19))):
                tensor.resize_(len(tensor) + 1)[-1] = self.state.step

    def model():
        (layers := wide()).register_buffer("seen", torch.zeros(1))
        return layers

    options = {"optimizer": torch.optim.SGD, "save_in_background": save_in_background}
    assert_exact(partial(build, Growing, model=model, epochs=1, **options), stops=[2])


@pytest.mark.parametrize("size", [4, 1024])
@pytest.mark.parametrize("kind", ["buffer", "parameter"])
def test_a_sparse_weight_is_restored(kind, size):
    class Decaying(Trainer):
        def on_epoch_end(self):
            self.model.graph.detach()._values().mul_(0.5)

    def model():
        layer, graph = nn.Linear(4, 3), torch.eye(size).to_sparse()
        layer.graph = nn.Buffer(graph) if kind == "buffer" else nn.Parameter(graph)
        return layer

    assert_exact(partial(build, Decaying, model=model), stops=[7])
