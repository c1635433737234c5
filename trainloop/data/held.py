"""The state that samplers, datasets and collate functions hold: generators, counters, lists."""

import copy
import functools
import logging
import types
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainloop import rng
from trainloop.hashing import SCALAR_TYPES, closure_of, content_hash
from trainloop.state import RunState

_SHORT = 64
_MAX_DEPTH = 12
# A larger array is data, not an order. A resume still notices if it was changed in place.
_MAX_ARRAY_BYTES = 64 * 2**20
_NEVER_ENTERED = (type, types.ModuleType, logging.Logger, np.ndarray, Tensor, Optimizer, RunState)
# These rebuild their generators from a seed and the epoch, and their internals are not ours.
_SELF_CONTAINED_PACKAGES = ("datasets", "litdata", "multiprocessing", "threading")


class Slot(NamedTuple):
    """A value and where it is held. `owner` is None where it cannot be replaced."""

    path: str
    owner: dict[Any, Any] | None
    key: Any
    value: Any


def slots(roots: dict[str, Any], skip: Any = None) -> list[Slot]:
    """Everything reachable from `roots`, apart from `skip` and the inside of long plain lists."""
    found: list[Slot] = []
    entered = {id(skip)}

    def visit(slot: Slot, depth: int) -> None:
        value = slot.value
        if isinstance(value, SCALAR_TYPES):
            found.append(slot)
        elif id(value) not in entered and depth < _MAX_DEPTH:
            entered.add(id(value))
            found.append(slot)
            owner, members = _members(value)
            start = len(found)
            for number, (key, member) in enumerate(members):
                visit(Slot(f"{slot.path}.{key}", owner, key, member), depth + 1)
                is_long = isinstance(value, list | tuple | dict) and len(value) > _SHORT
                if is_long and number == 0 and not _generators(found[start:]):
                    del found[start:]  # these are samples
                    break

    for name, root in roots.items():
        visit(Slot(name, None, name, root), 0)
    return found


def _members(value: Any) -> tuple[dict[Any, Any] | None, Any]:
    if isinstance(value, _NEVER_ENTERED) or rng.is_generator(value) or _is_trained(value):
        return None, ()
    if isinstance(value, dict):
        return value, value.items()
    if isinstance(value, list | tuple):
        return None, enumerate(value)
    if isinstance(value, functools.partial):
        return None, enumerate((value.func, value.args, value.keywords))
    if isinstance(value, types.MethodType):
        return None, [("self", value.__self__)]
    if isinstance(value, types.FunctionType):
        # A closure's lists and dicts are more often results being collected than state.
        captured = closure_of(value).items()
        return None, [
            (name, one) for name, one in captured if rng.is_generator(one) or callable(one)
        ]
    attributes = getattr(value, "__dict__", None)
    if type(value).__module__.partition(".")[0] in _SELF_CONTAINED_PACKAGES:
        # All but the function that a map-style `datasets.Dataset` applies to its samples.
        return None, [("transform", (attributes or {}).get("_format_kwargs"))]
    return (attributes, attributes.items()) if isinstance(attributes, dict) else (None, ())


def _is_trained(value: Any) -> bool:
    """A model or a Trainer that the pipeline refers to. Its state is not the pipeline's."""
    if isinstance(value, nn.Module):
        return next(value.parameters(), None) is not None
    return isinstance(getattr(value, "__dict__", {}).get("state"), RunState)


def _generators(found: list[Slot]) -> dict[str, Any]:
    return {slot.path: slot.value for slot in found if rng.is_generator(slot.value)}


def set_epoch(roots: dict[str, Any], epoch: int, skip: Any = None) -> None:
    """Tell the outermost objects that have `set_epoch`. What they wrap is theirs to tell."""
    told: tuple[str, ...] = ()
    for path, _, _, value in slots(roots, skip):
        if callable(getattr(type(value), "set_epoch", None)) and not path.startswith(told):
            value.set_epoch(epoch)
            told += (f"{path}.",)


class Reseeder:
    """Makes the generators held under `roots` follow a stream, as the global ones do."""

    def __init__(self, stream: rng.Stream, roots: dict[str, Any], skip: Any = None) -> None:
        self._stream, self._roots, self._skip = stream, roots, skip
        self._generators: dict[str, Any] | None = None

    @property
    def is_new(self) -> bool:
        return self._generators is None

    def run(self, counter: int, load: Callable[[], Any]) -> Any:
        """The first call runs `load` again if it made a generator that was not there before."""
        if self._generators is None:
            before = self._generators = self._find()
            result = self.run(counter, load)
            self._generators = self._find()
            if self._generators == before:
                return result
        self._stream.use(counter)
        for path, generator in self._generators.items():
            rng.reseed(generator, rng.derive(self._stream.seed(counter), path))
        return load()

    def _find(self) -> dict[str, Any]:
        return _generators(slots(self._roots, self._skip))


class HeldState:
    """Saves and restores what has changed under `roots` since this was built."""

    def __init__(self, roots: dict[str, Any], skip: Any = None) -> None:
        self._roots, self._skip = roots, skip
        self._start = {
            slot.path: _copy(slot.value) for slot in self._slots() if _is_tracked(slot.value)
        }

    def _slots(self) -> list[Slot]:
        return slots(self._roots, self._skip)

    def changes(self) -> dict[str, Any]:
        """By path: a generator, an array, a scalar, or a list as its items or their new order."""
        changes = {}
        for path, owner, _, value in self._slots():
            start = self._start.get(path, ...)
            if rng.is_generator(value):  # always, since it may have been seeded by the OS
                changes[path] = copy.deepcopy(value)
            elif not _is_tracked(value) or _is_same(value, start):
                continue
            elif not isinstance(value, list):
                if owner is not None or _is_array(value):
                    changes[path] = _copy(value)
            elif all(isinstance(item, int | float) for item in value):
                changes[path] = list(value)
            elif isinstance(start, list):
                places = {id(item): place for place, item in enumerate(start)}
                if all(id(item) in places for item in value):
                    changes[path] = {"order": [places[id(item)] for item in value]}
        return changes

    def restore(self, changes: dict[str, Any], only: Container[str] | None = None) -> None:
        found = {slot.path: slot for slot in self._slots()}
        for path, slot in found.items():
            if only is not None and path not in only:
                continue
            if path in changes or path in self._start:
                wanted = changes.get(path, self._start.get(path))
                if isinstance(wanted, dict):
                    wanted = [self._start[path][place] for place in wanted["order"]]
                _assign(slot, wanted)
            elif slot.owner is not None and (
                rng.is_generator(slot.value) or isinstance(slot.value, int | float)
            ):
                del slot.owner[slot.key]  # made by an iteration that is being taken back
        for path in changes.keys() - found.keys():
            parent, _, key = path.rpartition(".")
            if parent in found and (owner := _members(found[parent].value)[0]) is not None:
                owner[key] = copy.deepcopy(changes[path])

    def reseed_generators(self) -> None:
        # One seed for all: generators that were seeded alike may have to agree.
        for generator in _generators(self._slots()).values():
            rng.reseed(generator, 0)


def _is_array(value: Any) -> bool:
    if isinstance(value, Tensor):
        is_plain = type(value) is Tensor and value.layout == torch.strided
    else:
        is_plain = type(value) is np.ndarray and value.flags.writeable and not value.dtype.hasobject
    return is_plain and value.nbytes <= _MAX_ARRAY_BYTES


def _is_tracked(value: Any) -> bool:
    return isinstance(value, (*SCALAR_TYPES, list)) or _is_array(value) or rng.is_generator(value)


def _copy(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone()
    return list(value) if isinstance(value, list) else copy.deepcopy(value)


def _is_same(value: Any, other: Any) -> bool:
    if isinstance(value, list) and isinstance(other, list):
        return len(value) == len(other) and all(
            a is b or isinstance(a, SCALAR_TYPES) and a == b
            for a, b in zip(value, other, strict=True)
        )
    return value is other or content_hash(value) == content_hash(other)


def _assign(slot: Slot, wanted: Any) -> None:
    """In place where possible, since others may refer to the same object."""
    value = slot.value
    if type(value) is type(wanted) and rng.is_generator(value):
        rng.set_state(value, rng.get_state(wanted))
    elif _is_same(value, wanted):
        return
    elif type(value) is type(wanted) and (
        isinstance(value, list) or _is_array(value) and value.ndim and value.shape == wanted.shape
    ):
        value[:] = wanted
    elif slot.owner is not None:
        slot.owner[slot.key] = _copy(wanted)
