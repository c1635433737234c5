"""From losses to one optimizer update: weighting, loss scaling, reduction and clipping."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainloop import distributed, replicas
from trainloop.errors import UsageError
from trainloop.rng import RngStreams

# Below this many weights, one copy of the gradients is cheaper than a norm for each.
_TINY_MODEL = 2**16


class LossScaler:
    """fp16's dynamic loss scale. It changes only between steps, however many optimizers run."""

    def __init__(self) -> None:
        self.scale = 2.0**16
        self.growth_interval = 2000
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
    """The bookkeeping of one step on this process."""

    def __init__(
        self, batches: list[Any], numbers: list[int], weights: list[float], scaler: Any
    ) -> None:
        self.batches, self.numbers = batches, numbers
        # By each batch's id.
        self.weights = dict(zip(map(id, batches), weights, strict=True))
        self.own_weight = sum(weights)
        self._wait_for_weight = distributed.start_total([self.own_weight])
        self.scaler: LossScaler | None = scaler
        self.overflowed = False
        self.optimizer_calls = 0
        self.in_optimizer_step = False
        self.is_stepping = False
        # The optimizers whose gradients are summed and unscaled, and not yet used.
        self._collected: set[Optimizer] = set()
        self._used_backward = False

    @property
    def total_weight(self) -> float:
        """Over all processes. It is summed during the first forward pass."""
        return self._wait_for_weight()[0]

    def seed_for(self, batch: Any, place: int, streams: RngStreams) -> None:
        """Set the model stream from one of this step's batches. It starts out set for the first.

        `place` tells apart the uses of one object that a loader gives several times.
        """
        if id(batch) not in self.weights:
            return
        if place >= len(self.batches) or self.batches[place] is not batch:
            place = [*map(id, self.batches)].index(id(batch))
        if place or self._used_backward:
            streams.use("model", self.numbers[place])

    def backward(self, loss: Tensor, weight: float) -> None:
        self._used_backward = True
        if weight:
            factor = weight / self.total_weight * (self.scaler.scale if self.scaler else 1)
            (loss if factor == 1 else loss.float() * factor).backward()

    def collect_gradients(self, optimizer: Optimizer) -> None:
        """Give `optimizer` the true gradients: summed over the processes and unscaled."""
        if self.scaler is None and distributed.size() == 1 or optimizer in self._collected:
            return
        self._collected.add(optimizer)
        if not self._used_backward and _gradients(optimizer):
            raise UsageError(
                "call self.backward(loss), not loss.backward(): it scales the loss for fp16 and "
                "weights it across processes"
            )
        if distributed.size() > 1:
            replicas.sum_gradients(parameters_of(optimizer))
        if self.scaler and (gradients := _gradients(optimizer)):
            torch._foreach_mul_(gradients, 1 / self.scaler.scale)

    def release_gradients(self, optimizer: Optimizer) -> None:
        clear_gradients(parameters_of(optimizer))
        self._collected.discard(optimizer)

    def step(self, optimizer: Optimizer, closure: Callable[[], Tensor]) -> None:
        self.is_stepping = True
        optimizer.step(closure) if _needs_closure(type(optimizer)) else optimizer.step()  # type: ignore[arg-type]
        self.is_stepping = False

    def clip(self, optimizer: Optimizer, max_norm: float | None) -> Tensor | None:
        """Returns the gradients' norm before clipping, or None if there are none."""
        if not (gradients := _gradients(optimizer)):
            return None
        if max_norm is None and sum(map(Tensor.numel, gradients)) < _TINY_MODEL:
            return torch.linalg.vector_norm(torch._utils._flatten_dense_tensors(gradients))
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
        if max_norm is not None:
            torch._foreach_mul_(gradients, (max_norm / (norm + 1e-6)).clamp(max=1))
        return norm

    def is_overflow(self, norm: Tensor | None) -> bool:
        """Whether this is fp16's routine overflow. Once the scale is down to 1, none is."""
        if self.scaler is None or self.scaler.scale <= 1 or norm is None or norm.isfinite():
            return False
        self.overflowed = True
        return True


def as_update(method: Callable[..., None]) -> Callable[..., None]:
    """Give `optimizer_step`, and each override of it, true gradients and the update stream."""

    @wraps(method)
    def wrapper(trainer: Any, *args: Any, **kwargs: Any) -> None:
        update, state = trainer._run.current_update(), trainer.state
        update.collect_gradients(next(iter((*args, *kwargs.values())), None) or trainer.optimizer)
        if update.in_optimizer_step or not trainer._run.may_draw_in_update:
            method(trainer, *args, **kwargs)
            return
        update.in_optimizer_step = True
        state.rng.use("update", state.step, update.optimizer_calls)
        method(trainer, *args, **kwargs)
        update.in_optimizer_step = False
        update.optimizer_calls += 1
        # What a custom step draws from here on must again differ between the processes.
        state.rng.use("model", next(iter(update.numbers), 0), update.optimizer_calls)

    wrapper.is_update = True  # type: ignore[attr-defined]
    return wrapper


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _gradients(optimizer: Optimizer) -> list[Tensor]:
    gradients = []
    for parameter in parameters_of(optimizer):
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
def _needs_closure(kind: type[Optimizer]) -> bool:
    """Whether this optimizer evaluates the loss itself, as LBFGS does."""
    closure = inspect.signature(kind.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


@contextmanager
def forbid_direct_steps(
    optimizers: Iterable[Optimizer], current: Callable[[], Update | None]
) -> Iterator[None]:
    def check(*_: object) -> None:
        if (update := current()) and not update.is_stepping:
            raise UsageError(
                "call self.optimizer_step(optimizer), not optimizer.step(): it also unscales, sums "
                "over the processes, clips and steps the scheduler"
            )

    with ExitStack() as stack:
        for optimizer in optimizers:
            if hasattr(optimizer, "_optimizer_step_pre_hooks"):  # wrappers often skip __init__
                stack.enter_context(optimizer.register_step_pre_hook(check))
        yield
