"""Running means of logged values. A value stays on its device until a row or a save needs it."""

import copy
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from trainloop import sharded
from trainloop.errors import Diverged, UsageError
from trainloop.parallel import processes
from trainloop.state import RunState

# By group and name, the mean and its weight.
Means = dict[str, dict[str, list[float]]]
# What the steps have logged since the last row, the same in this epoch, and what hooks have logged.
_GROUPS = ("steps", "epoch", "hooks")
_NOT_IN_EPOCH_MEANS = ("grad_norm", "lr")
_MAX_UNSETTLED_STEPS = 10_000
# A queued value: its step, its batch, what to do with it, its name, itself, its weight, and this
# process's share of that weight.
_Entry = tuple[int, float, str, str, Any, float, float]
# In place of a batch's number, for what each process logs of a whole step or in a hook.
_NO_BATCH = math.inf


class Meter:
    """Reading a value off a GPU makes the host wait. So values are queued, and `settle` reads them.

    It adds them in the order of their steps and batches, so no mean depends on when a run saved,
    or on which process had a batch.
    """

    def __init__(self, state: RunState) -> None:
        self._state = state
        self.means: Means = {group: {} for group in _GROUPS}
        # The number of the batch under way, among those of its update or its evaluation.
        self._batch: float = _NO_BATCH
        self._queue: list[_Entry] = []
        self.restart_clock()

    def add(self, name: str, value: Any, weights: tuple[float, float] | None) -> None:
        """Count the value towards its mean. In a step, `weights` are its own and this process's."""
        value, step = _unchanging(name, value), self._state.step
        if weights is None:
            self._queue.append((step, self._batch, "hooks", name, value, 1, 1))
        else:
            self._queue.append((step + 1, self._batch, "steps", name, value, *weights))

    @contextmanager
    def in_batch(self, number: int) -> Iterator[None]:
        outer, self._batch = self._batch, number
        try:
            yield
        finally:
            self._batch = outer

    def _add_to_step(self, use: str, name: str, value: Any) -> None:
        self._queue.append((self._state.step + 1, self._batch, use, name, value, 1, 1))

    def replace(self, name: str, value: Any) -> None:
        """Report the newest step's value, and no mean."""
        self._add_to_step("newest", name, _unchanging(name, value))

    def require_finite(self, name: str, value: Tensor) -> Any:
        """If it is not, `settle` raises `Diverged`. That comes before every row and every save.

        Returns the value as it was queued, which is quicker to log than the tensor.
        """
        if value.numel() != 1:
            raise UsageError(f"the {name} has the shape {list(value.shape)}. Take its mean.")
        number = _unchanging(name, value)
        self._add_to_step("finite", name, number)
        return number

    def skip_step(self) -> None:
        """Drop all that the step under way has logged, and count it as skipped."""
        step = self._state.step + 1
        self._queue = [entry for entry in self._queue if entry[0] != step]
        self._add_to_step("count", "skipped_steps", 1)

    def count_step(self, samples: int, tokens: int) -> None:
        self._steps += 1
        self._samples += samples
        self._tokens += tokens
        if self._steps % _MAX_UNSETTLED_STEPS == 0:
            self.settle()

    def settle(self) -> None:
        """Read the queued values of all processes into the means."""
        numbers = _read([entry[4] for entry in self._queue])
        own = [(*e[:4], number, *e[5:]) for e, number in zip(self._queue, numbers, strict=True)]
        self._queue.clear()
        entries = own if processes.size() == 1 else _as_on_one_process(processes.gather(own))
        for step, _, use, name, value, weight, _ in sorted(entries, key=itemgetter(0, 1)):
            if use == "finite":
                if not math.isfinite(value):
                    raise Diverged.of(f"the {name} is {value} at step {step}")
            elif use == "newest":
                self.means["steps"][name] = [value, 1]
            elif use == "count":
                for group in ("steps", "epoch"):
                    self.means[group][name] = [self.means[group].get(name, [0])[0] + value, 1]
            elif weight:
                self._average(use, name, value, weight)
                if use == "steps" and name not in _NOT_IN_EPOCH_MEANS:
                    self._average("epoch", name, value, weight)

    def _average(self, group: str, name: str, value: float, weight: float) -> None:
        mean, total = self.means[group].get(name, (0.0, 0))
        total += weight
        # In this form, the mean of equal values is that value to the last digit.
        self.means[group][name] = [mean + (value - mean) * (weight / total), total]

    def take(self, group: str) -> dict[str, float]:
        """The group's means, which then start anew."""
        self.settle()
        taken, self.means[group] = self.means[group], {}
        return {name: mean for name, (mean, _) in taken.items()}

    def take_rates(self) -> dict[str, float]:
        """The speed since the last row. It counts only the steps and the time since the resume."""
        seconds, steps = time.perf_counter() - self._since, self._steps
        samples, tokens = processes.total([self._samples, self._tokens])
        self.restart_clock()
        if not steps:
            return {}
        counts = {"steps": steps, "samples": samples} | ({"tokens": tokens} if tokens else {})
        return {f"time/{unit}_per_second": count / seconds for unit, count in counts.items()}

    def restart_clock(self) -> None:
        self._since, self._steps, self._samples, self._tokens = time.perf_counter(), 0, 0, 0

    def load(self, means: Means) -> None:
        self.means, self._queue = means, []

    def bookmark(self) -> Callable[[], None]:
        """A function that takes back all that is logged from now on."""
        means, queue = copy.deepcopy(self.means), list(self._queue)

        def go_back() -> None:
            self.means, self._queue = means, queue

        return go_back


def _as_on_one_process(queues: list[list[Any]]) -> list[Any]:
    """A value that several processes have logged for the same step becomes their weighted mean."""
    of_batches, of_steps = [], dict[Any, Any]()
    for queue in queues:
        repeats: Counter[Any] = Counter()
        for entry in queue:
            step, batch, use, name, value, _, share = entry
            if batch != _NO_BATCH:
                of_batches.append(entry)
                continue
            repeats[step, use, name] += 1
            key = step, use, name, repeats[step, use, name]
            if (other := of_steps.get(key)) and other[6]:
                mean, total = other[4], other[6] + share
                if share and value != mean:
                    mean += (value - mean) * (share / total)
                entry = *entry[:4], mean, entry[5], total
            of_steps[key] = entry
    return [*of_batches, *(entry for entry in of_steps.values() if entry[6])]


def parse_means(saved: Any) -> Means:
    """A checked copy of the means in a manifest."""
    return {
        group: {name: [float(mean), float(weight)] for name, (mean, weight) in saved[group].items()}
        for group in _GROUPS
    }


def _read(values: list[Any]) -> list[float]:
    """The host waits for the device once for each type of tensor, and not for each value."""
    places: dict[Any, list[int]] = {}
    for place, value in enumerate(values):
        if isinstance(value, Tensor):
            places.setdefault((value.device, value.dtype), []).append(place)
    for group in places.values():
        numbers = torch.stack([values[place] for place in group]).cpu().tolist()
        for place, number in zip(group, numbers, strict=True):
            values[place] = number
    return list(map(float, values))


def _unchanging(name: str, value: Any) -> Any:
    """The number, or its copy on its device, since the caller may go on changing the value."""
    if isinstance(value, (float, int)):
        return value
    if isinstance(value, Tensor) and value.numel() == 1:
        value = sharded.whole(value)  # which a weight of one element may be
        return value.item() if value.is_cpu else value.detach().reshape(()).clone()
    if getattr(value, "size", None) != 1:
        raise UsageError(f"{name!r} cannot be logged: it must be a single number")
    return value.item()
