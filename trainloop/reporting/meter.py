"""Running means of logged values. A value stays on its device until a row or a save needs it."""

import copy
import math
import time
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from trainloop.errors import Diverged, UsageError
from trainloop.parallel import processes
from trainloop.state import RunState

# By group and name, the mean and its weight.
Means = dict[str, dict[str, list[float]]]
# What the steps have logged since the last row, the same in this epoch, and what hooks have logged.
_GROUPS = ("steps", "epoch", "hooks")
_NOT_IN_EPOCH_MEANS = ("grad_norm", "lr")
_MAX_UNSETTLED_STEPS = 10_000


class Meter:
    """Reading a value off a GPU makes the host wait. So values are queued, and `settle` reads them.

    It adds them in the same order whenever that happens, so no mean depends on when a run saved.
    """

    def __init__(self, state: RunState) -> None:
        self._state = state
        self.means: Means = {group: {} for group in _GROUPS}
        # (step, what to do with it, name, value, weight)
        self._queue: list[tuple[int, str, str, Any, float]] = []
        self._since, self._steps, self._samples = time.perf_counter(), 0, 0

    def add(self, name: str, value: Any, weight: float | None) -> None:
        """Count the value towards its mean. `weight` is that of the step under way, if any."""
        value, step = _unchanging(name, value), self._state.step
        if weight is None:
            self._queue.append((step, "hooks", name, value, 1))
        else:
            self._queue.append((step + 1, "steps", name, value, weight))

    def replace(self, name: str, value: Any) -> None:
        """Report the newest step's value, and no mean."""
        self._queue.append((self._state.step + 1, "newest", name, _unchanging(name, value), 1))

    def require_finite(self, name: str, value: Tensor) -> Any:
        """If it is not, `settle` raises `Diverged`. That comes before every row and every save.

        Returns the value as it was queued, which is quicker to log than the tensor.
        """
        if value.numel() != 1:
            raise UsageError(f"the {name} has the shape {list(value.shape)}. Take its mean.")
        number = _unchanging(name, value)
        self._queue.append((self._state.step + 1, "finite", name, number, 1))
        return number

    def skip_step(self) -> None:
        """Drop all that the step under way has logged, and count it as skipped."""
        step = self._state.step + 1
        self._queue = [entry for entry in self._queue if entry[0] != step]
        if processes.is_main():
            self._queue.append((step, "count", "skipped_steps", 1, 1))

    def count_step(self, samples: int) -> None:
        self._steps += 1
        self._samples += samples
        if self._steps % _MAX_UNSETTLED_STEPS == 0:
            self.settle()

    def settle(self) -> None:
        """Read the queued values of all processes into the means."""
        numbers = _read([value for _, _, _, value, _ in self._queue])
        own = [(*entry[:3], one, entry[4]) for entry, one in zip(self._queue, numbers, strict=True)]
        self._queue.clear()
        entries = [entry for part in processes.gather(own) for entry in part]
        for step, use, name, value, weight in sorted(entries, key=itemgetter(0)):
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
        (samples,) = processes.total([self._samples])
        self.restart_clock()
        if not steps:
            return {}
        return {
            "time/steps_per_second": steps / seconds,
            "time/samples_per_second": samples / seconds,
        }

    def restart_clock(self) -> None:
        self._since, self._steps, self._samples = time.perf_counter(), 0, 0

    def load(self, means: Means) -> None:
        self.means, self._queue = means, []

    def bookmark(self) -> Callable[[], None]:
        """A function that takes back all that is logged from now on."""
        means, queue = copy.deepcopy(self.means), list(self._queue)

        def go_back() -> None:
            self.means, self._queue = means, queue

        return go_back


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
        return value.item() if value.is_cpu else value.detach().reshape(()).clone()
    if getattr(value, "size", None) != 1:
        raise UsageError(f"{name!r} cannot be logged: it must be a single number")
    return value.item()
