"""Finds generators and `set_epoch` in a pipeline.

A generator's path here is part of its seed, and so of the checkpoint format. That is why these
paths are not those of `tracking/walk.py`, which are free to change.
"""

import functools
import logging
import types
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import Dataset, DistributedSampler

from trainloop import rng
from trainloop.hashing import SCALAR_TYPES, closure_of
from trainloop.state import RunState
from trainloop.tracking import code, kinds

# A longer collection is taken for samples.
SHORT = 64
_MAX_DEPTH = 12
_NEVER_ENTERED = (type, types.ModuleType, logging.Logger, np.ndarray, Tensor, Optimizer, RunState)
# These libraries rebuild their own generators from a seed and the epoch. Only the attributes that
# lead to the user's functions are entered.
WAYS_THROUGH = {
    "datasets": ("_format_kwargs", "_ex_iterable", "ex_iterable", "function", "fn_kwargs"),
    "litdata": ("dataset", "transform", "collate_fn"),
    "multiprocessing": (),
    "threading": (),
}


class Place(NamedTuple):
    """A value and where it is held."""

    path: str
    key: Any
    value: Any


def places(roots: dict[str, Any], skip: Any = None) -> list[Place]:
    """Everything reachable from `roots`, apart from `skip`.

    A long collection is taken for samples and left closed, unless its first item is a dataset or
    holds a generator.
    """
    found: list[Place] = []
    entered = {id(skip)}

    def visit(place: Place, depth: int) -> None:
        value = place.value
        if isinstance(value, SCALAR_TYPES):
            found.append(place)
        elif id(value) not in entered and depth < _MAX_DEPTH:
            entered.add(id(value))
            found.append(place)
            if depth and isinstance(value, Iterator) and not isinstance(value, Dataset):
                return
            _, members = members_of(value)
            start = len(found)
            is_long = isinstance(value, list | tuple | dict | deque) and len(value) > SHORT
            is_long = is_long and place.key != "datasets"  # ConcatDataset's parts
            for key, member in members:
                visit(Place(f"{place.path}.{key}", key, member), depth + 1)
                if is_long and not (isinstance(member, Dataset) or generators(found[start:])):
                    del found[start:]
                    break
                is_long = False

    for name, root in roots.items():
        visit(Place(name, name, root), 0)
    return found


def members_of(value: Any) -> tuple[dict[Any, Any] | None, Any]:
    """The dict in which the members can be replaced, if any, and the members by key."""
    if isinstance(value, _NEVER_ENTERED) or rng.is_generator(value) or is_trained(value):
        return None, ()
    if isinstance(value, dict):
        return value, value.items()
    if isinstance(value, list | tuple | deque):
        return None, enumerate(value)
    if isinstance(value, functools.partial):
        return None, enumerate((value.func, value.args, value.keywords))
    if isinstance(value, types.MethodType):
        return None, [("self", value.__self__)]
    if isinstance(value, types.FunctionType):
        # A closure's lists and dicts are more often results being collected than state.
        captured = closure_of(value).items()
        return None, [(key, one) for key, one in captured if rng.is_generator(one) or callable(one)]
    attributes = getattr(value, "__dict__", None)
    members = kinds.stored_attributes(value)
    if (ways := ways_through(value)) is not None:
        return None, [(key, members[key]) for key in ways if key in members]
    return attributes if isinstance(attributes, dict) else None, members.items()


def ways_through(value: Any) -> tuple[str, ...] | None:
    return WAYS_THROUGH.get(code.package_of(type(value)))


def is_trained(value: Any) -> bool:
    """A model or a Trainer that the pipeline refers to. Its state is not the pipeline's."""
    if isinstance(value, nn.Module):
        return next(value.parameters(), None) is not None
    return isinstance(getattr(value, "__dict__", {}).get("state"), RunState)


def generators(found: list[Place]) -> dict[str, Any]:
    return {place.path: place.value for place in found if rng.is_generator(place.value)}


def global_generators(found: list[Place]) -> dict[str, Any]:
    """Those in the globals that the user's code among `found` names, unless one is held too."""
    values = [place.value for place in found]
    definitions = [one if isinstance(one, types.FunctionType) else type(one) for one in values]
    named = {
        name: one.read() for name, one in code.Code(dict.fromkeys(definitions)).variables.items()
    }
    held = set(map(id, values))
    return {
        f"globals.{k}": v for k, v in named.items() if rng.is_generator(v) and id(v) not in held
    }


def epoch_listeners(roots: dict[str, Any], skip: Any = None) -> list[Any]:
    """The outermost objects that have `set_epoch`. What they wrap is theirs to tell."""
    found: dict[str, Any] = {}
    for path, _, value in places(roots, skip):
        if callable(getattr(type(value), "set_epoch", None)) and not path.startswith(tuple(found)):
            found[f"{path}."] = value
    return list(found.values())


def set_epoch(roots: dict[str, Any], epoch: int, skip: Any = None) -> None:
    for listener in epoch_listeners(roots, skip):
        listener.set_epoch(epoch)


@contextmanager
def unsharded(loaders: Any) -> Iterator[None]:
    """Make each `DistributedSampler` give all samples: its padding would count twice."""
    found = [s.value for s in places({"": loaders}) if isinstance(s.value, DistributedSampler)]
    originals = [dict(vars(sampler)) for sampler in found]
    for sampler in found:
        size = len(sampler.dataset)  # type: ignore[arg-type]
        vars(sampler).update(rank=0, num_replicas=1, num_samples=size, total_size=size)
    try:
        yield
    finally:
        for sampler, original in zip(found, originals, strict=True):
            vars(sampler).update(original)
