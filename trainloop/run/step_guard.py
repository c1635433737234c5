"""Refuses an update that goes round `optimizer_step`, and an optimizer that nothing steps."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook

from trainloop.errors import UsageError
from trainloop.run.update import Update
from trainloop.tracking.optimizers import parameters_of
from trainloop.tracking.parts import Parts

_REASON = "it also unscales, sums over the processes, clips, skips and steps the scheduler"


class StepGuard:
    """Hears of the step of any optimizer, such as the one inside a wrapper.

    Args:
        parts: The Trainer's.
        is_read: Whether any of the user's code reads an attribute of this name.
        has_duties: Whether `optimizer_step` has to unscale, clip, sum or skip.
        is_scheduled: Whether it has to step a scheduler.
        is_shared: Whether it has to sum, which any optimizer on the Trainer's weights needs.
    """

    def __init__(
        self,
        parts: Parts,
        is_read: Callable[[str], bool],
        has_duties: bool,
        is_scheduled: bool,
        is_shared: bool,
    ) -> None:
        self._parts, self._is_read, self._is_shared = parts, is_read, is_shared
        self._has_duties, self._is_scheduled = has_duties, is_scheduled
        self._stepped_directly: list[Any] = []
        self._is_first_step = True

    def listening(self, current_update: Callable[[], Update | None]) -> AbstractContextManager[Any]:
        def hear(optimizer: Any, *_: object) -> None:
            update = current_update()
            if update is None or update.is_stepping:
                return
            is_own = any(optimizer is one for one in self._parts.optimizers.values())
            if is_own and (self._has_duties or self._is_scheduled):
                raise UsageError(
                    f"call self.optimizer_step(optimizer), not optimizer.step(): {_REASON}"
                )
            self._stepped_directly.append(optimizer)

        return register_optimizer_step_pre_hook(hear)

    def check(self, update: Update, is_new_run: bool) -> None:
        """Call it after each `train_step`."""
        if self._stepped_directly and (self._has_duties or self._is_scheduled):
            self._check_direct_steps(update)
        if self._is_first_step:
            self._is_first_step = False
            self._check_idle_optimizers(update, is_new_run)
        self._stepped_directly.clear()

    def _check_direct_steps(self, update: Update) -> None:
        """An inner loop may step weights by itself, if `optimizer_step` then takes them over."""
        parts = self._parts
        guarded = _weights_of(parts.optimizers.values())
        if self._is_shared:
            guarded = set(map(id, parts.parameters))
        for optimizer in self._stepped_directly:
            if _weights_of([optimizer]) & guarded - _weights_of(update.optimizers):
                raise UsageError(
                    f"a {type(optimizer).__name__} has updated the weights by itself. Keep the "
                    f"optimizer on self, and call self.optimizer_step(optimizer): {_REASON}. It "
                    "gives a closure to one that takes two passes, such as SAM."
                )

    def _check_idle_optimizers(self, update: Update, is_new_run: bool) -> None:
        """One may sit out the first step, so it counts only if no code could ever step it."""
        is_read = self._is_read
        if any(map(is_read, ("getattr", "vars", "__dict__"))):
            return
        stepped = _weights_of([*update.optimizers, *self._stepped_directly])
        for name, optimizer in self._parts.optimizers.items():
            if _weights_of([optimizer]) & stepped:
                continue
            if name != "optimizer":
                is_idle = is_new_run and not is_read(name.partition(".")[0])
            elif is_read("optimizer_step") or is_read("train_step"):
                is_idle = False
            elif self._has_duties or (self._is_scheduled and not is_read("scheduler")):
                raise UsageError(f"train_step must call self.optimizer_step(): {_REASON}")
            else:  # the user's code may apply the gradients itself
                is_idle = is_read("backward") and not (is_read("optimizer") or is_read("grad"))
            if is_idle:
                raise UsageError(
                    f"nothing steps self.{name}, so its weights would never train. Call "
                    f"self.optimizer_step(self.{name}) in train_step, or remove it."
                )


def _weights_of(optimizers: Iterable[Any]) -> set[int]:
    return {id(one) for optimizer in optimizers for one in parameters_of(optimizer)}
