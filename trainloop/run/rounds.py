"""An update's batches over all processes: their weights, their order and their mean loss."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property, reduce
from operator import add
from typing import Any

import torch
from torch import Tensor

from trainloop.parallel import processes
from trainloop.parallel.single import Parallel
from trainloop.reporting.meter import Meter
from trainloop.tracking.parts import Parts


class Rounds:
    """Whatever it adds up, it adds in the order of the batches, as one process would.

    Args:
        own_weights: The loss weights of this process's batches.
        full_size: The batches in a full update, over all processes.
        size: Those in this one, if they are dealt in turn and none is added or dropped.
    """

    def __init__(
        self,
        own_weights: list[float],
        full_size: int,
        size: int | None,
        parts: Parts,
        parallel: Parallel,
        meter: Meter,
        device: torch.device,
    ) -> None:
        self.own_weight = sum(own_weights)
        self._count = None if size is None else _rounds_for(size)
        self._parts, self._parallel = parts, parallel
        self._meter, self._device = meter, device
        # The weights travel while the first forward pass runs.
        padding = [0.0] * (_rounds_for(full_size) - len(own_weights))
        self._wait_for_weights = processes.start_exchange(own_weights + padding)
        # What each of this process's batches adds to the mean loss, by its index.
        self._shares: dict[int, Tensor] = {}
        self._ran = 0

    @cached_property
    def _weights(self) -> list[float]:
        return [one for row in zip(*self._wait_for_weights(), strict=True) for one in row]

    @property
    def total_weight(self) -> float:
        return self.own_weight if processes.size() == 1 else sum(self._weights)

    def run(
        self, batches: list[Any], trained: list[Tensor], may_overlap: bool
    ) -> Iterator[tuple[int, Any]]:
        """Gives each batch with its index. Afterwards `trained` have their summed gradients."""
        size, count, self._shares = processes.size(), self._count, {}
        if count is None:
            count = int(max(1, *(row[0] for row in processes.exchange([len(batches)]))))
        self._parallel.begin_rounds(trained, count, may_overlap)
        for index in range(count):
            if index < len(batches):
                with self._meter.in_batch(index * size + processes.rank()):
                    yield index, batches[index]
            self._parallel.end_round()
        self._ran = count

    def add_loss(self, index: int, loss: Tensor, weight: float) -> None:
        share = loss.detach()
        if weight != self.total_weight:
            share = share.float() * (weight / self.total_weight)
        self._shares[index] = share

    def start_mean_loss(self) -> Callable[[], Tensor | float]:
        """After `run`. What it returns waits for the mean, which is the same on all processes."""
        own = list(self._shares.values())
        if processes.size() == 1:
            return lambda: reduce(add, own) if own else 0.0
        wait = processes.start_dealing_back(self._shares, self._ran, self._device)
        # They travel in float64, which only the lone batch of such a model can have had.
        is_double = self._parts.has_float64 and self.total_weight in self._weights
        return lambda: reduce(add, wait().to(torch.float64 if is_double else torch.float32))


def _rounds_for(batches: int) -> int:
    return math.ceil(batches / processes.size())
