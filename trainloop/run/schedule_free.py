"""Optimizers with `train()` and `eval()`, which keep one set of weights to train and one to use."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from trainloop import bulk
from trainloop.tracking.optimizers import is_optimizer, parameters_of


def among(optimizers: Iterable[Any]) -> list[Any]:
    modes = ("train", "eval")
    return [one for one in optimizers if all(callable(getattr(one, m, None)) for m in modes)]


def use_scored_weights(optimizers: Iterable[Any]) -> Callable[[], None]:
    """Put the weights to use into the parameters. What it returns takes that back, bit for bit."""
    stack = ExitStack()
    for optimizer in among(optimizers):
        _to_eval_mode(optimizer, stack)
    return stack.close


def scored_copies(optimizers: Iterable[Any]) -> dict[int, Tensor]:
    """The weights to use, by the id of their parameter."""
    chosen = among(optimizers)
    go_back = use_scored_weights(chosen)
    try:
        return {id(p): p.detach().clone() for optimizer in chosen for p in _trained(optimizer)}
    finally:
        go_back()


def _to_eval_mode(optimizer: Any, way_back: ExitStack) -> None:
    copies = [(one, one.detach().clone()) for one in _trained(optimizer)]
    flags, state = _flags_of(optimizer), getattr(optimizer, "state", {})
    way_back.callback(_drop_empty_entries, state, set(map(id, state)))
    optimizer.eval()
    # If nothing has changed, it was in eval mode already, and whoever put it there brings it back.
    if flags != _flags_of(optimizer) or not all(torch.equal(*pair) for pair in copies):
        way_back.callback(bulk.copy, copies)  # since the way there and back rounds
        way_back.callback(optimizer.train)


def _drop_empty_entries(state: dict[Any, Any], earlier_keys: set[int]) -> None:
    """A mere look at an optimizer's state makes one."""
    for key in [key for key in state if id(key) not in earlier_keys and not state[key]]:
        del state[key]


def _trained(optimizer: Any) -> list[Tensor]:
    """A frozen base is left out, unless it was trained before."""
    state = getattr(optimizer, "state", {})
    return [one for one in parameters_of(optimizer) if one.requires_grad or state.get(one)]


def _flags_of(optimizer: Any) -> list[bool]:
    values = [one for part in (vars(optimizer), *optimizer.param_groups) for one in part.values()]
    inner = [flag for one in values if is_optimizer(one) for flag in _flags_of(one)]
    return [one for one in values if isinstance(one, bool)] + inner
