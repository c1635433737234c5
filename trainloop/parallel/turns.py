"""Lets sharded processes run different code without a hang, and without dummy batches.

Gathering a unit's weights, or summing its gradients, takes all processes. So before either, each
says what it is waiting for, and all then do the one thing whose turn it is. A process that has no
batch, has skipped a block or has finished its evaluation serves the others until they catch up.
"""

from collections.abc import Callable
from enum import IntEnum
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from trainloop.errors import UsageError
from trainloop.parallel import processes
from trainloop.parallel.unit import Unit

_COLLECTIVES = {
    "_c10d_functional": ["all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor"],
    "c10d": ["barrier"],
}


class Need(IntEnum):
    """What a process waits for. The lowest comes first."""

    WEIGHTS = 0
    SUM = 1
    # For the others to end the backward passes of this round, if they have one.
    END_OF_PASS = 2
    # For the others to come to the same line of the user's code, where torch has a collective.
    SAME_LINE = 3
    # For the others to need nothing more.
    NOTHING = 4


class _Wish(NamedTuple):
    """One process's need, and for which unit."""

    need: int
    unit: int
    # The units that its pass may still reach, and the places of the gradients that it would send.
    due: set[int]
    places: set[int]


class Turns:
    """It guarantees that each weight's gradients of one round are added in rank order."""

    def __init__(self, units: list[Unit], is_ordered: bool) -> None:
        self._units, self._is_ordered = units, is_ordered
        self._most_places = max(len(unit.shards) for unit in units)
        self._add_up: Callable[[], None] | None = None

    def meet(self, is_in_users_code: bool) -> None:
        self.wait_for(Need.SAME_LINE if is_in_users_code else Need.NOTHING)

    def wait_for(self, need: Need, unit: Unit | None = None) -> None:
        """Serve the others until it is this need's turn. For `SUM`, it sends the gradients too."""
        own = _Wish(
            need,
            self._units.index(unit) if unit else 0,
            {number for number, one in enumerate(self._units) if one.is_due},
            set(unit.arrived) if unit else set(),
        )
        while not self._take_turn(own, self._exchange(own)):
            pass
        if need > Need.SUM:
            self._finish_sum()

    def _exchange(self, own: _Wish) -> list[_Wish]:
        if processes.size() == 1:
            return [own]
        count = len(self._units)
        flags = [number in own.due for number in range(count)]
        flags += [place in own.places for place in range(self._most_places)]
        rows = processes.start_exchange_now([own.need, own.unit, *flags])()
        return [
            _Wish(int(need), int(unit), _set_of(flags[:count]), _set_of(flags[count:]))
            for need, unit, *flags in rows
        ]

    def _take_turn(self, own: _Wish, wishes: list[_Wish]) -> bool:
        """Returns whether it was this process's."""
        need = min(wish.need for wish in wishes)
        wanted = [wish.unit for wish in wishes if wish.need == need]
        if need == Need.WEIGHTS:
            if (own.need, own.unit) == (need, min(wanted)):
                return True
            self._units[min(wanted)].lend()
            return False
        if need == Need.SUM:
            return processes.rank() in self._sum(wanted, wishes)
        if need == Need.SAME_LINE and len(wanted) < len(wishes):
            ranks = [rank for rank, wish in enumerate(wishes) if wish.need == need]
            raise UsageError(
                f"process {ranks[0]} needs the whole of a sharded tensor, as for `weight.norm()` "
                "or torch.save, where not all processes do. Do that on all of them, in "
                "optimizer_step or on_epoch_end, or take the weights from a checkpoint."
            )
        return own.need == need

    def _sum(self, wanted: list[int], wishes: list[_Wish]) -> dict[int, set[int]]:
        """Sum one unit's gradients. Returns the places that each process has sent."""
        # Best is a unit that no process has still to reach. The first that waits may always go.
        complete = (one for one in wanted if not any(one in wish.due for wish in wishes))
        number, senders = next(complete, wanted[0]), {}
        for rank, wish in enumerate(wishes):
            if (wish.need, wish.unit) == (Need.SUM, number):
                senders[rank] = wish.places
            elif number in wish.due:
                break
        self._finish_sum()
        self._add_up = self._units[number].start_reduce(senders, self._is_ordered)
        if self._units[number].device.type == "cpu":  # where a later wait saves no time
            self._finish_sum()
        return senders

    def _finish_sum(self) -> None:
        add_up, self._add_up = self._add_up, None
        if add_up:
            add_up()


@cache
def guard_collectives() -> list[torch.library.Library]:
    """Have the processes meet before each barrier, and before each collective of DTensor's.

    That lasts as long as what this returns, which the cache keeps.
    """

    def guarded(operator: Any, keys: Any, *arguments: Any) -> Any:
        # A barrier of another group may be another thread's, or only some processes'.
        is_barrier = operator is torch.ops.c10d.barrier.default
        if not is_barrier or dist.ProcessGroup.unbox(arguments[1]) is dist.group.WORLD:
            processes.meet(is_in_users_code=True)
        return operator.redispatch(keys.remove(torch.DispatchKey.BackendSelect), *arguments)

    libraries = [torch.library.Library(namespace, "IMPL") for namespace in _COLLECTIVES]
    for library in libraries:
        for name in _COLLECTIVES[library.ns]:
            operator = getattr(getattr(torch.ops, library.ns), name).default
            # Every call passes this key just before its device's kernel.
            library.impl(name, partial(guarded, operator), "BackendSelect", with_keyset=True)
    return libraries


def _set_of(flags: list[float]) -> set[int]:
    return {number for number, flag in enumerate(flags) if flag}
