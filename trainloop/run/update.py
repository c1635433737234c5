"""From losses to one update of the weights: weighting, loss scaling, summing and clipping."""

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
        weights: list[float],
        state: RunState,
        scaler: LossScaler | None,
        parallel: Parallel,
    ) -> None:
        self.batches, self._numbers = batches, numbers
        self._state, self._scaler, self._parallel = state, scaler, parallel
        self._weight_by_id = dict(zip(map(id, batches), weights, strict=True))
        self.own_weight = sum(weights)
        # The processes add up their weights while the first forward pass runs.
        self._wait_for_total = processes.start_total([self.own_weight])
        self.overflowed = False
        self.is_stepping = False
        self._has_run_backward = False
        # The optimizers whose gradients are summed and unscaled, and not yet discarded.
        self._finished: set[Optimizer] = set()
        self._is_drawing_equally = False
        self._optimizer_steps = 0

    def weight_of(self, batch: Any) -> float | None:
        """None for a batch that a custom `train_step` has made itself."""
        return self._weight_by_id.get(id(batch))

    def mean_over_processes(self, own_mean: float) -> float:
        (total,) = processes.total([own_mean * self.own_weight])
        return total / (self._wait_for_total()[0] or 1)

    # Random numbers.

    def seed_for(self, batch: Any, place: int) -> None:
        """Set the model stream from the batch's number, if it is one of this step's batches.

        `place` is its index, which tells apart the uses of an object that a loader gives twice.
        """
        if id(batch) not in self._weight_by_id:
            return
        if place >= len(self.batches) or self.batches[place] is not batch:  # an override reordered
            place = [id(own) for own in self.batches].index(id(batch))
        if place or self._has_run_backward:  # the step begins with the first batch's seed
            self._state.rng.use("model", self._numbers[place])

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
        rng.use("update", self._state.step, part=self._optimizer_steps)
        yield
        self._is_drawing_equally = False
        self._optimizer_steps += 1
        # What a custom `train_step` draws from here on must differ between the processes again.
        rng.use("model", self._numbers[0] if self._numbers else 0, part=self._optimizer_steps)

    # Gradients.

    def backward(self, loss: Tensor, weight: float) -> None:
        self._has_run_backward = True
        if not weight:
            return
        factor = weight / self._wait_for_total()[0]
        if self._scaler:
            factor *= self._scaler.scale
        if factor != 1:
            loss = loss.float() * factor
        loss.backward()

    def finish_gradients(self, optimizer: Optimizer) -> None:
        """Sum the optimizer's gradients over the processes and unscale them, once."""
        needs_finishing = self._scaler or self._parallel.exchanges_gradients
        if not needs_finishing or optimizer in self._finished:
            return
        self._finished.add(optimizer)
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
        self._finished.discard(optimizer)


def clip_gradients(optimizer: Optimizer, max_norm: float | None) -> Tensor | None:
    """Returns the gradients' norm before clipping, or None if there are no gradients."""
    parameters = parameters_of(optimizer)
    gradients = _gradients(parameters)
    if not gradients:
        return None
    # torch's `get_total_norm` sorts the gradients by dtype, which gives a model of mixed dtypes
    # other bits than its earlier checkpoints were trained with.
    norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
    if max_norm is not None:
        nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
        _gradients(parameters)  # torch leaves a sparse one marked as not coalesced
    return norm


def _gradients(parameters: list[Tensor]) -> list[Tensor]:
    """As dense tensors that can be changed in place. A sparse gradient is coalesced for that."""
    gradients = []
    for parameter in parameters:
        if (gradient := parameter.grad) is not None:
            if gradient.is_sparse:
                parameter.grad = gradient.coalesce()
                gradient = parameter.grad._values()
            gradients.append(gradient)
    return gradients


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
