"""Running means of logged values. A value stays on its device until a row or a save needs it."""

import math
import time
from typing import Any

from torch import Tensor

from trainloop import distributed
from trainloop.errors import Diverged, UsageError

_MAX_PENDING = 10_000
_NOT_IN_EPOCH_MEANS = ("grad_norm", "lr")


def frozen_number(name: str, value: Any) -> Any:
    """A copy that stays on its device, since the caller may go on changing the value."""
    if isinstance(value, int | float):
        return value
    if isinstance(value, Tensor) and value.numel() == 1:
        return (value.detach() if value.requires_grad else value).clone()
    if getattr(value, "size", None) != 1:
        raise UsageError(f"{name!r} cannot be logged: it must be a single number")
    return value.item()


class Meter:
    def __init__(self) -> None:
        # Name to [mean, weight]: since the last row, in this epoch, and from outside the steps.
        self.means: dict[str, dict[str, list[float]]] = {"steps": {}, "epoch": {}, "hooks": {}}
        self._pending: list[tuple[int, str, str, Any, float]] = []
        self.restart_clock()

    def restart_clock(self) -> None:
        self._since, self._steps, self.samples = time.perf_counter(), 0, 0

    def add(self, step: int, group: str, name: str, value: Any, weight: float) -> None:
        """`group` is "steps" or "hooks" for a mean, "newest" for no mean, or "finite" to check."""
        self._pending.append((step, group, name, value, weight))

    def count_step(self) -> None:
        self._steps += 1
        if self._steps % _MAX_PENDING == 0:
            self.settle()

    def settle(self) -> None:
        """Read the pending values of all processes. The order of additions is always the same."""
        own = [(*entry[:3], float(entry[3]), entry[4]) for entry in self._pending]
        self._pending.clear()
        entries = [entry for part in distributed.gather(own) for entry in part]
        for step, group, name, value, weight in sorted(entries, key=lambda entry: entry[0]):
            if group == "finite":
                if not math.isfinite(value):
                    raise Diverged(f"the {name} is {value} at step {step}")
            elif group == "newest":
                self.means["steps"][name] = [value, 1]
            elif weight:
                self._average(group, name, value, weight)
                if group == "steps" and name not in _NOT_IN_EPOCH_MEANS:
                    self._average("epoch", name, value, weight)

    def _average(self, group: str, name: str, value: float, weight: float) -> None:
        mean, total = self.means[group].get(name, (0.0, 0))
        total += weight
        # In this form, the mean of equal values is that value to the last digit.
        self.means[group][name] = [mean + (value - mean) * (weight / total), total]

    def take(self, group: str) -> dict[str, float]:
        self.settle()
        taken, self.means[group] = self.means[group], {}
        return {name: mean for name, (mean, _) in taken.items()}

    def take_rates(self) -> dict[str, float]:
        """Of this process's own work, so that a resume causes no jump."""
        seconds, steps = time.perf_counter() - self._since, self._steps
        (samples,) = distributed.total([self.samples])
        self.restart_clock()
        if not steps:
            return {}
        return {
            "time/steps_per_second": steps / seconds,
            "time/samples_per_second": samples / seconds,
        }

    def load(self, means: dict[str, dict[str, list[float]]]) -> None:
        self._pending.clear()
        self.means = {
            group: {name: [float(m), float(w)] for name, (m, w) in means[group].items()}
            for group in self.means
        }
