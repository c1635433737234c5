"""From losses to one update: weighting and scaling the losses, summing gradients, and the step."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainloop.errors import UsageError
from trainloop.parallel import processes
from trainloop.parallel.single import Parallel
from trainloop.run import closures
from trainloop.run.gradients import clear_gradients, gradients_of
from trainloop.run.rollback import Rollback
from trainloop.run.rounds import Rounds
from trainloop.state import RunState
from trainloop.tracking.optimizers import parameters_of
from trainloop.tracking.parts import Parts


class LossScaler:
    """fp16's dynamic loss scale.

    torch's GradScaler unscales an optimizer once in a step, and takes no closure. This one changes
    only between steps, so a step may use any optimizer any number of times.
    """

    def __init__(self) -> None:
        self.scale = 2.0**16
        """What each loss is multiplied by. An overflow halves it."""
        self.growth_interval = 2000
        """The scale doubles after so many steps without an overflow."""
        self.good_steps = 0

    def update(self, overflowed: bool) -> None:
        self.good_steps = 0 if overflowed else self.good_steps + 1
        if overflowed:
            self.scale /= 2
        elif self.good_steps >= self.growth_interval:
            self.scale, self.good_steps = self.scale * 2, 0

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class Verdict(Enum):
    """What becomes of an optimizer's gradients."""

    STEP = auto()
    # The weights stay, and the schedule moves on.
    SKIP = auto()
    # Both stay.
    OVERFLOW = auto()


class _BadPass(BaseException):
    """Leaves an optimizer's step half-way, with a `Verdict`. No optimizer catches it."""


class Update:
    """One step's bookkeeping on this process.

    It guarantees that an optimizer gets the gradient of the weighted mean loss over all batches on
    all processes, and that a batch's number in the run decides its dropout.
    """

    def __init__(
        self,
        batches: list[Any],
        numbers: list[int],
        loss_weights: list[float],
        rounds: Rounds,
        parts: Parts,
        state: RunState,
        scaler: LossScaler | None,
        parallel: Parallel,
        skip_nonfinite: int,
        rollback: Rollback | None,
    ) -> None:
        """`rollback` is for a step with `skip_nonfinite` or a `scaler`."""
        self.batches, self._numbers = batches, numbers
        self._state, self._scaler, self._parallel = state, scaler, parallel
        # By each batch's id.
        self._loss_weights = dict(zip(map(id, batches), loss_weights, strict=True))
        self.rounds, self._parts, self.own_loss_weight = rounds, parts, rounds.own_weight
        self._skip_nonfinite, self._rollback = skip_nonfinite, rollback
        # Whether fp16's scale was too large, and whether nothing of this step is to be kept.
        self.overflowed = self.is_skipped = False
        self.is_stepping = False
        # Those that `optimizer_step` was called for.
        self.optimizers: list[Optimizer] = []
        self._has_run_backward = False
        # Each loss since gradients were last discarded, with its weight.
        self._losses: list[tuple[Tensor | float, float]] = []
        # The mean loss on all processes, if those losses were exactly the update's batches'.
        self._mean_loss: Callable[[], Tensor | float] | None = None
        # By id, the parameters whose gradients are summed, or unscaled, and not yet discarded.
        self._summed: dict[int, Tensor] = {}
        self._unscaled: dict[int, Tensor] = {}
        self._is_drawing_equally = False
        self._optimizer_steps = 0

    def loss_weight_of(self, batch: Any) -> float | None:
        """None for a batch that a custom `train_step` has made itself."""
        return self._loss_weights.get(id(batch))

    @property
    def total_loss_weight(self) -> float:
        return self.rounds.total_weight

    @property
    def log_weights(self) -> tuple[float, float]:
        return self.total_loss_weight, self.own_loss_weight

    def in_rounds(self, batches: list[Any], may_overlap: bool) -> Iterator[tuple[int, Any]]:
        """This process's batches with their indices. Their gradients are summed in batch order."""
        self._reopen_gradients()
        trained = self._parts.optimized() if self._parallel.exchanges_gradients else []
        yield from self.rounds.run(batches, trained, may_overlap)
        self._summed = {id(one): one for one in trained}

    def start_mean_loss(self) -> Callable[[], Tensor | float]:
        """That of the rounds that have just ended."""
        self._mean_loss = self.rounds.start_mean_loss()
        return self._mean_loss

    def closure_loss(self, optimizer: Optimizer) -> Tensor:
        """The weighted mean of the losses since the last step, on the parameters' device."""
        device = parameters_of(optimizer)[0].device
        if self._mean_loss:
            return _as_tensor(self._mean_loss(), device)
        # A custom `train_step` has run the backward passes.
        own = sum(loss * (weight / self.total_loss_weight) for loss, weight in self._losses)
        return processes.start_dealing_back({0: _as_tensor(own, device)}, 1, device)().sum().float()

    # Random numbers.

    def seed_for(self, batch: Any, index: int) -> None:
        """Seed the generators from the batch's number, if it is one of this step's batches.

        `index` is its place in the caller's list. A loader may give the same object twice.
        """
        if id(batch) not in self._loss_weights:
            return
        if index >= len(self.batches) or self.batches[index] is not batch:  # the list was reordered
            index = [id(one) for one in self.batches].index(id(batch))
        is_seeded = index == 0 and not self._has_run_backward  # as the step began
        if not is_seeded:
            self._state.rng.use("model", self._numbers[index])

    def equal_draws(self, may_draw: bool) -> AbstractContextManager[None]:
        """All processes draw the same numbers in here, so a random update keeps them equal."""
        # Seeding would add a twentieth to a tiny model's step, so it is done only if needed.
        is_needed = may_draw or self._parallel.exchanges_gradients
        return (
            self._update_stream() if is_needed and not self._is_drawing_equally else nullcontext()
        )

    @contextmanager
    def _update_stream(self) -> Iterator[None]:
        rng = self._state.rng
        self._is_drawing_equally = True
        rng.use("update", self._state.step, self._optimizer_steps)
        yield
        self._is_drawing_equally = False
        self._optimizer_steps += 1
        # What a custom `train_step` draws from here on must differ between the processes again.
        rng.use("model", self._numbers[0] if self._numbers else 0, self._optimizer_steps)

    # Gradients.

    def backward(self, loss: Tensor, loss_weight: float, copy: Tensor | float) -> None:
        """`copy` has the loss's value, and stays as it is."""
        self._has_run_backward = True
        self._reopen_gradients()
        self._mean_loss = None
        if not loss_weight:
            return
        self._losses.append((copy, loss_weight))
        factor = loss_weight / self.total_loss_weight
        if self._scaler:
            factor *= self._scaler.scale
        if factor != 1:
            loss = loss.float() * factor
        self._parallel.backward(loss)

    def complete_gradients(self, optimizer: Optimizer) -> None:
        """Sum the optimizer's gradients over the processes and unscale them, once."""
        if not (self._scaler or self._parallel.exchanges_gradients):
            return
        parameters = parameters_of(optimizer)
        done = self._summed if self._parallel.exchanges_gradients else self._unscaled
        if not self._has_run_backward and gradients_of(
            [p for p in parameters if id(p) not in done]
        ):
            raise UsageError(
                "call self.backward(loss), not loss.backward(): it scales the loss for fp16 and "
                "weights it across processes"
            )
        if self._parallel.exchanges_gradients:
            self._parallel.sum_gradients(_add_new(parameters, self._summed))
        if self._scaler and (gradients := gradients_of(_add_new(parameters, self._unscaled))):
            torch._foreach_mul_(gradients, 1 / self._scaler.scale)

    def _reopen_gradients(self) -> None:
        """Take back `complete_gradients`, so that a further backward pass can add to them."""
        if not (self._summed or self._unscaled):
            return
        self._parallel.split_gradients(list(self._summed.values()))
        if self._scaler and (gradients := gradients_of(list(self._unscaled.values()))):
            torch._foreach_mul_(gradients, self._scaler.scale)
        self._summed, self._unscaled = {}, {}

    def discard_gradients(self, optimizer: Optimizer) -> None:
        # Opacus, for one, keeps a gradient for each sample. torch's own method is only slower.
        if getattr(type(optimizer), "zero_grad", None) is not Optimizer.zero_grad:
            getattr(optimizer, "zero_grad", lambda: None)()
        parameters = parameters_of(optimizer)
        clear_gradients(parameters)
        self._losses, self._mean_loss = [], None
        for parameter in parameters if self._summed or self._unscaled else ():
            self._summed.pop(id(parameter), None)
            self._unscaled.pop(id(parameter), None)

    # Stepping or skipping.

    def judge(self, optimizer: Optimizer, norm: Tensor | None) -> Verdict:
        """What to do with gradients of this norm. All processes reach the same verdict."""
        self.optimizers.append(optimizer)
        # At a scale of 1, the run has diverged instead.
        may_overflow = self._scaler is not None and self._scaler.scale > 1
        may_skip = self._state.skipped_in_a_row < self._skip_nonfinite
        if not (may_overflow or may_skip):
            return Verdict.STEP  # without a look, which would make the host wait for the device
        if not self.is_skipped:
            own_total = sum(loss for loss, _ in self._losses)
            has_bad_loss = processes.total([not math.isfinite(own_total)])[0] > 0
            if not has_bad_loss and (norm is None or norm.isfinite()):
                return Verdict.STEP
            if may_overflow and not (has_bad_loss and self._skip_nonfinite):
                self.overflowed = True
                # An overflow in the backward pass alone has spoilt nothing but these gradients.
                if not has_bad_loss:
                    return Verdict.OVERFLOW
            elif not may_skip:
                return Verdict.STEP  # and so to `Diverged`
            self._skip()
        return Verdict.OVERFLOW if self.overflowed else Verdict.SKIP

    def _skip(self) -> None:
        assert self._rollback is not None
        self.is_skipped = True
        self._rollback.keep_other_weights()

    def judge_again(self, optimizer: Optimizer, norm: Tensor | None) -> None:
        """Inside a closure. It ends the optimizer's step if the new gradients are bad."""
        can_go_back = self._rollback is not None and self._rollback.has_kept(optimizer)
        if can_go_back and (verdict := self.judge(optimizer, norm)) is not Verdict.STEP:
            raise _BadPass(verdict)

    def step(self, optimizer: Optimizer, reevaluate: closures.Closure) -> Verdict:
        if self._rollback:
            self._rollback.before_stepping(optimizer, closures.may_reevaluate(optimizer))
        self.is_stepping = True
        try:
            closures.step(optimizer, reevaluate, lambda: self.closure_loss(optimizer))
        except _BadPass as bad:
            self._skip()
            return bad.args[0]
        finally:
            self.is_stepping = False
        return Verdict.STEP

    def finish(self) -> None:
        """After `train_step`: take back a skipped step, and move the loss scale."""
        if self.is_skipped and self._rollback:
            self._rollback.undo()
        if self._scaler:
            self._scaler.update(self.overflowed)
        if not self.overflowed:
            self._state.skipped_in_a_row = (
                self._state.skipped_in_a_row + 1 if self.is_skipped else 0
            )


def _as_tensor(loss: Tensor | float, device: torch.device) -> Tensor:
    if isinstance(loss, Tensor):
        return loss.float()
    return torch.full((), loss, dtype=torch.float32, device=device)


def _add_new(parameters: list[Tensor], done: dict[int, Tensor]) -> list[Tensor]:
    """Returns those that were not yet in `done`."""
    new = {id(one): one for one in parameters if id(one) not in done}
    done.update(new)
    return list(new.values())
