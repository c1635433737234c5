"""A whole copy of the model on each process."""

import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors
from torch.autograd.graph import get_gradient_edge

from trainloop.parallel import processes, refusals
from trainloop.parallel.buckets import Bucket, Sums, in_buckets
from trainloop.parallel.single import Parallel


class Replicas(Parallel):
    """Sends each gradient off as the backward pass makes it, to be added in batch order.

    It does not use DistributedDataParallel, whose order of additions depends on the number of
    processes and changes after the first step, and which hangs on a process without a batch.
    """

    exchanges_gradients = True

    def __init__(self, is_ordered: bool) -> None:
        super().__init__()
        self.is_ordered = is_ordered
        self._names: dict[int, str] = {}
        self._with_buffers: list[nn.Module] = []
        # SyncBatchNorm has collectives of its own in the backward pass, among which buckets that
        # are ready at different times on different processes would take different places.
        self._may_overlap = True
        self._sums: Sums | None = None
        self._is_overlapping = False
        # With a layer that is kept on the CPU, autograd calls hooks from two threads.
        self._one_at_a_time = threading.Lock()
        # By a parameter's id, the node that accumulates its gradient, and our hook on that.
        self._hooks: dict[int, tuple[Any, Any]] = {}
        # By id, whether any update has given the parameter a dense gradient.
        self._has_been_used: dict[int, bool] = {}
        self._layout: tuple[list[int], list[Bucket]] = [], []

    def prepare(self, modules: Mapping[str, nn.Module], parameters: list[Tensor]) -> None:
        super().prepare(modules, parameters)
        refusals.refuse_lazy(parameters)
        for name, module in modules.items():
            refusals.refuse_wrapped(name, module)
            self._names |= {id(one): own for own, one in module.named_parameters(prefix=name)}
        layers = (layer for module in modules.values() for layer in module.modules())
        self._may_overlap = not any(isinstance(layer, nn.SyncBatchNorm) for layer in layers)
        _copy_from_main(parameters)
        self.share_buffers_of(modules.values())

    def share_buffers_of(self, modules: Iterable[nn.Module]) -> None:
        # A module without parameters, such as a metric, keeps buffers of its own on each process.
        models = [module for module in modules if list(module.parameters())]
        self._with_buffers = models if _buffers_of(models) else []
        _copy_from_main(_buffers_of(models))

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            with super().running():
                yield
        finally:
            for _, hook in self._hooks.values():
                hook.remove()
            self._hooks, self._sums, self._layout = {}, None, ([], [])

    @contextmanager
    def in_step(self) -> Iterator[None]:
        yield
        # Listed anew each time, since a step may replace a buffer.
        _copy_from_main(_buffers_of(self._with_buffers))

    def begin_rounds(self, parameters: list[Tensor], count: int, may_overlap: bool) -> None:
        trained = [one for one in parameters if one.requires_grad]
        self._sums = None
        if trained:
            self._sums = Sums(trained, self._buckets_for(trained), count, self.is_ordered)
        self._is_overlapping = may_overlap and self._may_overlap
        for parameter in trained if self._is_overlapping else ():
            if id(parameter) not in self._hooks:
                node = get_gradient_edge(parameter).node
                self._hooks[id(parameter)] = (
                    node,
                    node.register_hook(partial(self._hear, parameter)),
                )

    def _buckets_for(self, trained: list[Tensor]) -> list[Bucket]:
        """From the last layer to the first, in which order a backward pass reaches them."""
        # One that never has a gradient would hold up its bucket and all after it. The backend's
        # order of additions depends on the buckets, which must then be the same after a resume.
        if self.is_ordered:
            trained = [one for one in trained if self._has_been_used.get(id(one), True)]
        if (ids := list(map(id, trained))) != self._layout[0]:
            self._layout = ids, list(map(Bucket, in_buckets(trained[::-1])))
        return self._layout[1]

    def _hear(self, parameter: Tensor, *_: object) -> None:
        if self._sums and self._is_overlapping:
            with self._one_at_a_time:
                self._sums.take(parameter)

    def end_round(self) -> None:
        if (sums := self._sums) is None:
            return
        sums.end_round()
        if sums.rounds_left:
            return
        self._sums = None
        self._has_been_used = (
            dict.fromkeys(self._layout[0], False)
            | self._has_been_used
            | dict.fromkeys(sums.used, True)
        )
        self.reached_twice.update(self._names.get(key, "a weight") for key in sums.reached_twice)

    def sum_gradients(self, parameters: list[Tensor]) -> None:
        if trained := [one for one in parameters if one.requires_grad]:
            buckets = list(map(Bucket, in_buckets(trained)))
            Sums(trained, buckets, 1, self.is_ordered).end_round()

    def split_gradients(self, parameters: list[Tensor]) -> None:
        if not processes.is_main():
            for parameter in parameters:
                parameter.grad = None


def _buffers_of(modules: Iterable[nn.Module]) -> list[Tensor]:
    return list({id(buffer): buffer for module in modules for buffer in module.buffers()}.values())


@torch.no_grad()
def _copy_from_main(tensors: list[Tensor]) -> None:
    for bucket in in_buckets(tensors):
        flat = _flatten_dense_tensors(bucket)
        processes.broadcast(flat)
        torch._foreach_copy_(bucket, _unflatten_dense_tensors(flat, bucket))
