"""From losses to one update: weighting and scaling the losses, summing and clipping gradients."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainloop.errors import UsageError
from trainloop.parallel import processes
from trainloop.parallel.single import Parallel
from trainloop.state import RunState
from trainloop.tracking.optimizers import parameters_of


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
        state: RunState,
        scaler: LossScaler | None,
        parallel: Parallel,
    ) -> None:
        self.batches, self._numbers = batches, numbers
        self._state, self._scaler, self._parallel = state, scaler, parallel
        # By each batch's id.
        self._loss_weights = dict(zip(map(id, batches), loss_weights, strict=True))
        self.own_loss_weight = sum(loss_weights)
        # The processes add up their loss weights while the first forward pass runs.
        self._wait_for_total = processes.start_total([self.own_loss_weight])
        self.overflowed = False
        self.is_stepping = False
        self._has_run_backward = False
        # The optimizers whose gradients are summed and unscaled, and not yet discarded.
        self._completed: set[Optimizer] = set()
        self._is_drawing_equally = False
        self._optimizer_steps = 0

    def loss_weight_of(self, batch: Any) -> float | None:
        """None for a batch that a custom `train_step` has made itself."""
        return self._loss_weights.get(id(batch))

    def mean_over_processes(self, own_mean: float) -> float:
        (total,) = processes.total([own_mean * self.own_loss_weight])
        return total / (self._wait_for_total()[0] or 1)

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

    def backward(self, loss: Tensor, loss_weight: float) -> None:
        self._has_run_backward = True
        if not loss_weight:
            return
        factor = loss_weight / self._wait_for_total()[0]
        if self._scaler:
            factor *= self._scaler.scale
        if factor != 1:
            loss = loss.float() * factor
        loss.backward()

    def complete_gradients(self, optimizer: Optimizer) -> None:
        """Sum the optimizer's gradients over the processes and unscale them, once."""
        is_needed = self._scaler or self._parallel.exchanges_gradients
        if not is_needed or optimizer in self._completed:
            return
        self._completed.add(optimizer)
        parameters = parameters_of(optimizer)
        if not self._has_run_backward and _gradients(parameters):
            raise UsageError(
                "call self.backward(loss), not loss.backward(): it scales the loss for fp16 and "
                "weights it across processes"
            )
        self._parallel.sum_gradients(parameters)
        if self._scaler and (gradients := _gradients(parameters)):
            torch._foreach_mul_(gradients, 1 / self._scaler.scale)

    def is_overflow(self, norm: Tensor | None) -> bool:
        """Whether fp16's scale was too large. At a scale of 1, the run has diverged instead."""
        if self._scaler is None or self._scaler.scale <= 1 or norm is None or norm.isfinite():
            return False
        self.overflowed = True
        return True

    def step(self, optimizer: Optimizer, closure: Callable[[], Any]) -> None:
        self.is_stepping = True
        if _needs_closure(type(optimizer).step):
            optimizer.step(closure)
        else:
            optimizer.step()
        self.is_stepping = False

    def discard_gradients(self, optimizer: Optimizer) -> None:
        clear_gradients(parameters_of(optimizer))
        self._completed.discard(optimizer)


def clip_gradients(optimizer: Optimizer, max_norm: float | None) -> Tensor | None:
    """Returns the gradients' norm before clipping, or None if there are no gradients."""
    parameters = parameters_of(optimizer)
    gradients = _gradients(parameters)
    if not gradients:
        return None
    # Not torch's `get_total_norm`. For mixed dtypes it adds in another order, so a run that an
    # earlier release began would continue to other bits.
    norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
    if max_norm is not None:
        nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
        for parameter in parameters:
            _coalesced_gradient(parameter)  # torch leaves a sparse one marked as not coalesced
    return norm


def _gradients(parameters: list[Tensor]) -> list[Tensor]:
    return [one for one in map(_coalesced_gradient, parameters) if one is not None]


def _coalesced_gradient(parameter: Tensor) -> Tensor | None:
    """Coalesce a sparse gradient, and give its values, which can be changed in place."""
    gradient = parameter.grad
    if gradient is None or not gradient.is_sparse:
        return gradient
    parameter.grad = gradient.coalesce()
    return parameter.grad._values()


def clear_gradients(parameters: Iterable[Tensor]) -> None:
    for parameter in parameters:
        parameter.grad = None


@cache
def _needs_closure(step: Callable[..., Any]) -> bool:
    """Whether an optimizer's `step` evaluates the loss itself, as that of LBFGS does."""
    closure = inspect.signature(step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


@contextmanager
def forbid_direct_steps(
    optimizers: Iterable[Optimizer], current_update: Callable[[], Update | None]
) -> Iterator[None]:
    """Make `optimizer.step()` an error inside a step, unless `Update.step` has called it."""

    def check(*_: object) -> None:
        update = current_update()
        if update and not update.is_stepping:
            raise UsageError(
                "call self.optimizer_step(optimizer), not optimizer.step(): it also unscales, sums "
                "over the processes, clips and steps the scheduler"
            )

    with ExitStack() as stack:
        for optimizer in optimizers:
            # A wrapper that skips Optimizer.__init__ can take no hooks.
            if hasattr(optimizer, "_optimizer_step_pre_hooks"):
                stack.enter_context(optimizer.register_step_pre_hook(check))
        yield
