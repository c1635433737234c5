"""Running means of logged values. A value stays on its device until a row or a save needs it."""

import math
import time
from operator import itemgetter
from typing import Any

from torch import Tensor

from trainloop import distributed
from trainloop.errors import Diverged, UsageError
from trainloop.state import RunState

# By group and name, the mean and its weight.
Means = dict[str, dict[str, list[float]]]
# Since the last row, in this epoch, and from outside the steps.
_GROUPS = ("steps", "epoch", "hooks")
_MAX_PENDING = 10_000
_NOT_IN_EPOCH_MEANS = ("grad_norm", "lr")


def _frozen_number(name: str, value: Any) -> Any:
    """A copy that stays on its device, since the caller may go on changing the value."""
    if isinstance(value, (float, int)):
        return value
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.item() if value.is_cpu else value.detach().clone()
    if getattr(value, "size", None) != 1:
        raise UsageError(f"{name!r} cannot be logged: it must be a single number")
    return value.item()


def parse_means(saved: Any) -> Means:
    return {
        group: {name: [float(mean), float(weight)] for name, (mean, weight) in saved[group].items()}
        for group in _GROUPS
    }


class Meter:
    def __init__(self, state: RunState) -> None:
        self._state = state
        # The weight of this process's part of the step that is under way.
        self.step_weight: float | None = None
        self.means: Means = {group: {} for group in _GROUPS}
        self._pending: list[tuple[int, str, str, Any, float]] = []
        self.restart_clock()

    def restart_clock(self) -> None:
        self._since, self._steps, self.samples = time.perf_counter(), 0, 0

    def add(self, name: str, value: Any) -> None:
        """Count the value towards its mean."""
        value, step = _frozen_number(name, value), self._state.step
        if self.step_weight is None:
            self._pending.append((step, "hooks", name, value, 1))
        else:
            self._pending.append((step + 1, "steps", name, value, self.step_weight))

    def replace(self, name: str, value: Any) -> None:
        """Report the newest step's value, and no mean."""
        self._pending.append((self._state.step + 1, "newest", name, _frozen_number(name, value), 1))

    def require_finite(self, name: str, value: Tensor) -> None:
        if value.numel() != 1:
            raise UsageError(f"the {name} has the shape {list(value.shape)}. Take its mean.")
        self._pending.append((self._state.step + 1, "finite", name, _frozen_number(name, value), 1))

    def count_step(self) -> None:
        self._steps += 1
        if self._steps % _MAX_PENDING == 0:
            self.settle()

    def settle(self) -> None:
        """Read the pending values of all processes. The order of additions is always the same."""
        own = [(step, group, name, float(v), w) for step, group, name, v, w in self._pending]
        self._pending.clear()
        entries = [entry for part in distributed.gather(own) for entry in part]
        for step, group, name, value, weight in sorted(entries, key=itemgetter(0)):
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

    def load(self, means: Means) -> None:
        self._pending.clear()
        self.means = parse_means(means)
