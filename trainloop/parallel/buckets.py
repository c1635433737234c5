"""Sums whole gradients over the processes, in the order of their batches.

One process adds its gradients as ((g0 + g1) + g2) + ... Here each process owns a slice of every
bucket. In each round it is sent that slice of all gradients, and adds them in the same order. No
collective adds anything, so neither the buckets nor the number of processes show in the result.
"""

from collections.abc import Iterator
from functools import reduce
from itertools import accumulate
from operator import add, itemgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainloop.parallel import processes

BUCKET_BYTES = 25 * 2**20
# In elements. On a GPU, the address of a gradient decides which kernel takes its norm.
_ALIGNMENT = 64


def in_buckets(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    """Runs of tensors of one dtype and device, each to be sent as one message."""
    for form in dict.fromkeys((tensor.dtype, tensor.device) for tensor in tensors):
        bucket: list[Tensor] = []
        filled = 0
        for tensor in (tensor for tensor in tensors if (tensor.dtype, tensor.device) == form):
            if bucket and filled + tensor.nbytes > BUCKET_BYTES:
                yield bucket
                bucket, filled = [], 0
            bucket.append(tensor)
            filled += tensor.nbytes
        yield bucket


def _rounded_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


class Bucket:
    """The gradients of some parameters as one flat tensor, each laid out as its parameter is."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters = parameters
        sizes = (_rounded_up(one.numel(), _ALIGNMENT) for one in parameters)
        *offsets, end = accumulate(sizes, initial=0)
        strides = (torch.empty_like(one, device="meta").stride() for one in parameters)
        self._places = list(zip((one.shape for one in parameters), strides, offsets, strict=True))
        self._size = _rounded_up(end, processes.size())
        self._kept: list[torch.UntypedStorage] = []

    def empty(self) -> Tensor:
        """On the host, new memory costs more than the exchange. So any that is unused is reused."""
        like = self.parameters[0]
        for storage in self._kept:
            if torch._C._storage_Use_Count(storage._cdata) == 1:
                return like.new_empty(0).set_(storage)
        flat = like.new_empty(self._size)
        if flat.is_cpu:
            self._kept = [*self._kept[-1:], flat.untyped_storage()]
        return flat

    def views_of(self, flat: Tensor) -> list[Tensor]:
        return [flat.as_strided(*place) for place in self._places]

    def flatten(self, gradients: list[Tensor | None]) -> Tensor:
        flat = self.empty()
        for view, gradient in zip(self.views_of(flat), gradients, strict=True):
            if gradient is None:
                view.zero_().neg_()  # adding -0.0 changes no bit, where 0.0 would change a -0.0
            else:
                view.copy_(gradient)
        return flat


class Sums:
    """The exchange of one update's gradients. After the last round, each parameter has its sum.

    Args:
        parameters: All that may get a gradient.
        buckets: Where the usual gradients travel. Any other is sent by itself at the end: a sparse
            one, a parameter's second in one round, and that of a parameter without a bucket.
        rounds: How often `end_round` will be called.
        is_ordered: False lets each process add its own rounds, and the backend add those sums.
    """

    def __init__(
        self, parameters: list[Tensor], buckets: list[Bucket], rounds: int, is_ordered: bool
    ) -> None:
        self._parameters, self._buckets, self._is_ordered = parameters, buckets, is_ordered
        self._numbers = {id(one): number for number, one in enumerate(parameters)}
        self._bucket_of = {id(p): n for n, one in enumerate(buckets) for p in one.parameters}
        self.rounds_left = rounds
        # By id, the parameters that had a dense gradient on any process, and those with a second.
        self.used: set[int] = set()
        self.reached_twice: set[int] = set()
        # Each bucket's own slice of the sum so far.
        self._totals: dict[int, Tensor] = {}
        self._gathering: list[tuple[list[Any], Bucket, Tensor]] = []
        # Each with its place in the order of the additions, and the number of its parameter.
        self._strays: list[tuple[tuple[bool, int, int], int, Tensor]] = []
        self._begin_round()

    def _begin_round(self) -> None:
        self._arrived: dict[int, Tensor | None] = {}
        self._missing = [len(bucket.parameters) for bucket in self._buckets]
        self._sent = 0
        self._in_flight: tuple[Any, int, Tensor, Tensor] | None = None

    @property
    def _sends_this_round(self) -> bool:
        return self._is_ordered or self.rounds_left == 1

    @torch.no_grad()
    def take(self, parameter: Tensor) -> None:
        """Call it when the parameter has its gradient, to send that as early as possible."""
        if parameter.grad is None or not self._sends_this_round:
            return
        self._note(parameter)
        # Buckets leave in a fixed order, whatever order this process's gradients come in.
        while self._sent < len(self._buckets) and not self._missing[self._sent]:
            self._send_next()

    def _note(self, parameter: Tensor) -> None:
        key, gradient, parameter.grad = id(parameter), parameter.grad, None
        assert gradient is not None
        is_second = key in self._arrived
        if is_second:
            self.reached_twice.add(key)
        elif not gradient.is_sparse:
            self.used.add(key)
        if is_second or gradient.is_sparse or key not in self._bucket_of:
            place = is_second, -self.rounds_left, processes.rank()
            self._strays.append((place, self._numbers[key], gradient))
            self._arrived.setdefault(key, None)
        else:
            self._arrived[key] = gradient
            self._missing[self._bucket_of[key]] -= 1

    def _send_next(self) -> None:
        number, self._sent = self._sent, self._sent + 1
        bucket = self._buckets[number]
        keys = list(map(id, bucket.parameters))
        flat = bucket.flatten([self._arrived.get(key) for key in keys])
        self._arrived.update((key, None) for key in keys if key in self._arrived)
        if not self._is_ordered:
            self._gathering.append(([dist.all_reduce(flat, async_op=True)], bucket, flat))
            return
        received = bucket.empty()
        work = dist.all_to_all_single(received, flat, async_op=True)
        self._add_received()  # of the bucket before, which has had time to arrive
        self._in_flight = work, number, flat, received

    def _add_received(self) -> None:
        if self._in_flight is None:
            return
        (work, number, flat, received), self._in_flight = self._in_flight, None
        work.wait()
        terms, rows = list(received.view(processes.size(), -1)), flat.view(processes.size(), -1)
        if number in self._totals:
            terms.insert(0, self._totals.pop(number))
        # What was sent is no longer needed, so the last round's sums take its place.
        place = rows[processes.rank()] if self.rounds_left == 1 else None
        total = torch.add(terms[0], terms[1], out=place)
        for term in terms[2:]:
            total += term
        if place is None:
            self._totals[number] = total
        else:
            self._gathering.append(
                (processes.start_sharing_rows(rows), self._buckets[number], flat)
            )

    @torch.no_grad()
    def end_round(self) -> None:
        if self._sends_this_round:
            for parameter in self._parameters:
                if parameter.grad is not None:
                    self._note(parameter)
            if is_last := self.rounds_left == 1:
                uses = [id(one) in self.used for one in self._parameters]
                wait_for_uses = processes.start_exchange([bool(self._strays), *uses])
            while self._sent < len(self._buckets):
                self._send_next()
            self._add_received()
            if is_last:
                self._hand_out(*map(any, zip(*wait_for_uses(), strict=True)))
        self.rounds_left -= 1
        self._begin_round()

    def _hand_out(self, has_strays: bool, *uses: bool) -> None:
        """A parameter that no batch has reached keeps no gradient, as on one process."""
        self.used = {id(one) for one, use in zip(self._parameters, uses, strict=True) if use}
        for works, bucket, flat in self._gathering:
            for work in works:
                work.wait()
            for parameter, view in zip(bucket.parameters, bucket.views_of(flat), strict=True):
                parameter.grad = view if id(parameter) in self.used else None
        if has_strays:
            self._add_strays()

    def _add_strays(self) -> None:
        own = [(place, number, gradient.cpu()) for place, number, gradient in self._strays]
        by_number: dict[int, list[Tensor]] = {}
        everyones = (stray for part in processes.gather(own) for stray in part)
        for (is_second, *_), number, gradient in sorted(everyones, key=itemgetter(0)):
            parameter = self._parameters[number]
            first = [] if parameter.grad is None else [parameter.grad]
            by_number.setdefault(number, first).append(gradient.to(parameter.device))
            if is_second:
                self.reached_twice.add(id(parameter))
        for number, gradients in by_number.items():
            # torch adds a sparse tensor to a dense one, and not the other way round.
            gradients.sort(key=lambda gradient: gradient.is_sparse)
            self._parameters[number].grad = reduce(add, gradients)
