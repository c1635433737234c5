"""Steps an optimizer, with the closure that LBFGS requires and that SAM only calls optional."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from trainloop.tracking.optimizers import parameters_of

Closure = Callable[[], Tensor]
# For each optimizer with an optional closure, whether it has ever had its batches run again.
_reevaluates: Any = WeakIdKeyDictionary()


def step(optimizer: Any, reevaluate: Closure, last_loss: Closure) -> None:
    """`reevaluate` runs the update's batches again. `last_loss` gives the loss that they had."""
    parameter = _closure_parameter(optimizer)
    if parameter is None:
        optimizer.step()
    elif parameter.default is parameter.empty:
        optimizer.step(reevaluate)
    else:
        _step_with_optional(optimizer, reevaluate, last_loss)


def may_reevaluate(optimizer: Any) -> bool:
    """False once it has made a step without."""
    return _closure_parameter(optimizer) is not None and _reevaluates.get(optimizer, True)


def _closure_parameter(optimizer: Any) -> inspect.Parameter | None:
    # A wrapper that passes all calls on has no `step` of its own.
    step = getattr(type(optimizer), "step", None)
    return _parameter_of(step) if step else None


@cache
def _parameter_of(step: Callable[..., Any]) -> inspect.Parameter | None:
    """None too where it is certain that the optimizer has no use for one."""
    parameter = inspect.signature(step).parameters.get("closure")
    is_torchs = getattr(step, "__module__", "").startswith("torch.optim.")
    return None if is_torchs and parameter and parameter.default is None else parameter


def _step_with_optional(optimizer: Any, reevaluate: Closure, last_loss: Closure) -> None:
    """Most optimizers call a closure first of all, when its work is done. That costs no pass."""
    before, calls = _marks_of(optimizer), 0
    _reevaluates.setdefault(optimizer, False)

    def closure() -> Tensor:
        nonlocal calls
        calls += 1
        if calls == 1 and _marks_of(optimizer) == before:
            return last_loss()
        _reevaluates[optimizer] = True
        with torch.enable_grad():
            return reevaluate()

    try:
        optimizer.step(closure=closure)
    except Exception as error:
        # Some have the argument only to refuse it.
        is_refusal = isinstance(error, AssertionError | NotImplementedError)
        if calls or not (is_refusal or "closure" in str(error).lower()):
            raise
        if _marks_of(optimizer) != before:
            raise
        optimizer.step()


def _marks_of(optimizer: Optimizer) -> list[tuple[int, ...]]:
    """They differ once a weight or a gradient has been changed, cleared or replaced."""
    return [
        (one._version, id(one.grad), -1 if one.grad is None else one.grad._version)
        for one in parameters_of(optimizer)
    ]
