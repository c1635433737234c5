"""Saves and restores what a sampler or a stream holds: generators, counters, orders, buffers."""

import copy
from collections import deque
from collections.abc import Container, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainloop import rng
from trainloop.data.search import SHORT, Slot, generators, members_of, slots
from trainloop.hashing import SCALAR_TYPES, content_hash

# More than this is data, not state. A resume in mid-epoch still notices if it was changed.
_MAX_ARRAY_BYTES = 64 * 2**20
_MAX_BUFFERED_ITEMS = 100_000
_COLLECTIONS = (list, deque, set)
_ABSENT = object()


class PipelineState:
    """Knows what has changed under `roots` since it was built, and can put such changes back.

    It keeps a copy of each scalar, collection, array and generator that it finds. `skip` and
    `thorough` are as for `slots`.
    """

    def __init__(self, roots: dict[str, Any], skip: Any = None, thorough: bool = False) -> None:
        found = slots(roots, skip, thorough)
        self._slots = {slot.path: slot for slot in found if _is_tracked(slot.value)}
        self._start = {path: _copy(slot.value) for path, slot in self._slots.items()}
        owners = {slot.path: members_of(slot.value)[0] for slot in found}
        # The attribute dicts in which a new attribute may appear, with the names they have now.
        self._owners = {
            path: (owner, set(owner))
            for path, owner in owners.items()
            if owner is not None and len(owner) <= 4 * SHORT
        }

    def _current(self) -> Iterator[Slot]:
        for slot in self._slots.values():
            owner = slot.owner
            yield slot if owner is None else slot._replace(value=owner.get(slot.key, _ABSENT))
        for path, (owner, keys) in self._owners.items():
            for key in [key for key in owner if key not in keys and isinstance(key, str)]:
                yield Slot(f"{path}.{key}", owner, key, owner[key])

    def changes(self) -> dict[str, Any]:
        """By path: the value, or for a reordered list the places that its items started in."""
        changes, incomplete = {}, set()
        current = list(self._current())
        for path, owner, _, value in current:
            start = self._start.get(path, _ABSENT)
            # A generator always counts, since the OS may have seeded it.
            if not rng.is_generator(value) and _is_same(value, start):
                continue
            if (order := _new_order(value, start)) is not None:
                changes[path] = {"order": order}
            elif _is_tracked(value) and _is_saveable(value):
                changes[path] = copy.deepcopy(value)
            else:
                incomplete.add(id(owner))
        # Leave out a flag such as `is_open` when its file handle is left out, or a resume would
        # never open the file.
        flags = [s.path for s in current if type(s.value) is bool and id(s.owner) in incomplete]
        return {path: value for path, value in changes.items() if path not in flags}

    def restore(self, changes: dict[str, Any], only: Container[str] | None = None) -> None:
        """Apply what `changes` gave, and reset all else. `only` limits both to these paths."""
        current = {slot.path: slot for slot in self._current()}
        for path in changes.keys() - current.keys():
            parent, _, key = path.rpartition(".")
            if parent in self._owners:
                current[path] = Slot(path, self._owners[parent][0], key, _ABSENT)
        for path, slot in current.items():
            if only is not None and path not in only:
                continue
            if isinstance(saved := changes.get(path), dict):
                _assign(slot, [self._start[path][place] for place in saved["order"]])
            elif path in changes:
                _assign(slot, copy.deepcopy(saved))
            elif path in self._start:
                _assign(slot, _copy(self._start[path]))
            elif slot.owner is not None and _is_tracked(slot.value):
                del slot.owner[slot.key]  # made by an iteration that is being taken back

    def reseed_generators(self) -> None:
        # One seed for all: generators that were seeded alike may have to agree.
        for generator in generators(list(self._current())).values():
            rng.reseed(generator, 0)


class Curriculum:
    """What is set on a map-style dataset between epochs. What loading changes is left out."""

    def __init__(self, roots: dict[str, Any]) -> None:
        self._roots = roots
        self._paths: set[str] = set()
        self.values: dict[str, Any] = {}

    @cached_property
    def _pipeline(self) -> PipelineState:
        return PipelineState(self._roots)

    @contextmanager
    def watching(self) -> Iterator[None]:
        before = self._pipeline.changes()
        yield
        after = self._pipeline.changes()
        changed = {
            path
            for path in before | after
            if not rng.is_generator(value := after.get(path, ...))  # seeded for each batch
            and content_hash(value) != content_hash(before.get(path, ...))
        }
        if changed:
            self._paths |= changed
            self.values = {path: after[path] for path in sorted(self._paths) if path in after}

    def restore(self, values: dict[str, Any]) -> None:
        self.values = values
        self._paths |= values.keys()
        if self._paths:
            self._pipeline.restore(values, only=self._paths)


def _is_array(value: Any) -> bool:
    if isinstance(value, Tensor):
        is_plain = type(value) is Tensor and value.layout == torch.strided and value.is_leaf
    else:
        is_plain = type(value) is np.ndarray and value.flags.writeable and not value.dtype.hasobject
    return is_plain and value.nbytes <= _MAX_ARRAY_BYTES


def _is_tracked(value: Any) -> bool:
    is_simple = isinstance(value, SCALAR_TYPES) or type(value) in _COLLECTIONS
    return is_simple or _is_array(value) or rng.is_generator(value)


def _is_saveable(value: Any) -> bool:
    """Whether a checkpoint can hold it."""
    if type(value) in (*_COLLECTIONS, tuple, dict):
        items = [*value, *value.values()] if type(value) is dict else value
        if all(type(item) in (int, float) for item in items):
            return True
        return len(value) <= _MAX_BUFFERED_ITEMS and all(map(_is_saveable, items))
    return _is_tracked(value)


def _new_order(value: Any, start: Any) -> list[int] | None:
    """For a list that holds only objects from `start`, their places there."""
    if type(value) is not list or type(start) is not list or not value or type(value[0]) is int:
        return None
    places = {id(item): place for place, item in enumerate(start)}
    return [places[id(item)] for item in value] if all(id(i) in places for i in value) else None


def _copy(value: Any) -> Any:
    return copy.copy(value) if type(value) in _COLLECTIONS else copy.deepcopy(value)


def _is_same(value: Any, other: Any) -> bool:
    if type(value) is not type(other):
        return False
    if type(value) in (list, deque):
        pairs = zip(value, other, strict=False)
        return len(value) == len(other) and all(
            a is b or (type(a) is type(b) and isinstance(a, SCALAR_TYPES) and a == b)
            for a, b in pairs
        )
    return value is other or content_hash(value) == content_hash(other)


def _assign(slot: Slot, wanted: Any) -> None:
    """In place where possible, since others may refer to the same object."""
    value, is_alike = slot.value, type(slot.value) is type(wanted)
    if is_alike and rng.is_generator(value):
        rng.set_state(value, rng.get_state(wanted))
    elif _is_same(value, wanted):
        return
    elif is_alike and type(value) in _COLLECTIONS:
        value.clear()
        if type(value) is set:
            value.update(wanted)
        else:
            value.extend(wanted)
    elif (
        is_alike and _is_array(value) and (value.shape, value.dtype) == (wanted.shape, wanted.dtype)
    ):
        value[...] = wanted
    elif slot.owner is not None:
        slot.owner[slot.key] = wanted
