"""The items of long collections, noted and checked in bulk: a walk is too slow for a million."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, chain, compress, count
from operator import attrgetter, is_, is_not
from typing import Any

import numpy as np
import xxhash
from torch import Tensor

from trainloop.tracking import arrays, kinds
from trainloop.tracking.kinds import ABSENT, Kind


def ids_of(values: Sequence[Any]) -> np.ndarray:
    return np.fromiter(map(id, values), np.int64, len(values))


def picked(values: Sequence[Any], positions: Any) -> list[Any]:
    return list(map(values.__getitem__, positions.tolist()))


def groups_of(values: Sequence[Any], label: Callable[[Any], Any]) -> list[np.ndarray]:
    """The positions of the values that have each label, in the order that the labels come in."""
    numbers = dict(zip(dict.fromkeys(map(label, values)), count()))
    if len(numbers) == 1:
        return [np.arange(len(values))]
    return groups_by(np.fromiter(map(numbers.get, map(label, values)), np.int64, len(values)))


def are_distinct(ids: np.ndarray) -> bool:
    return bool(np.diff(np.sort(ids)).all())


def groups_by(numbers: np.ndarray) -> list[np.ndarray]:
    order = numbers.argsort(kind="stable")
    return np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1)


def are_identical(one: Iterable[Any], other: Iterable[Any]) -> bool:
    """For as far as the shorter one goes."""
    return all(map(is_, one, other))


class Index:
    """Finds an object among named lists of millions. The nth of `rows` is called `rows#n`."""

    def __init__(self) -> None:
        self.lists: dict[str, Sequence[Any]] = {}
        # The objects are numbered through all lists. `_numbers` is in the order of the sorted ids.
        self._starts = [0]
        self._ids = self._numbers = np.zeros(0, np.int64)

    def add(self, name: str, values: Sequence[Any], ids: np.ndarray) -> None:
        self.lists[name] = values
        numbers = np.arange(self._starts[-1], self._starts[-1] + len(values))
        self._starts.append(self._starts[-1] + len(values))
        ids, numbers = np.concatenate([self._ids, ids]), np.concatenate([self._numbers, numbers])
        order = ids.argsort(kind="stable")
        self._ids, self._numbers = ids[order], numbers[order]

    def keep_only(self, lists: int) -> None:
        """Forget all but the first so many lists."""
        while len(self.lists) > lists:
            self.lists.popitem()
            self._starts.pop()
            kept = self._numbers < self._starts[-1]
            self._ids, self._numbers = self._ids[kept], self._numbers[kept]

    def locate(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each id the number of its list, or -1, and its position there."""
        if not self.lists:
            return np.full(len(ids), -1), ids
        places = self._ids.searchsorted(ids).clip(max=len(self._ids) - 1)
        numbers, starts = self._numbers[places], np.array(self._starts)
        lists = starts.searchsorted(numbers, side="right") - 1
        return np.where(self._ids[places] == ids, lists, -1), numbers - starts[lists]

    def name_of(self, value: Any) -> str | None:
        place = self._ids.searchsorted(id(value)) if self.lists else 0
        if place == len(self._ids) or self._ids[place] != id(value):
            return None
        number = int(self._numbers[place])
        which = bisect_right(self._starts, number) - 1
        return f"{list(self.lists)[which]}#{number - self._starts[which]}"

    def get(self, name: str) -> Any:
        own, _, position = name.rpartition("#")
        values = self.lists.get(own, ())
        is_there = position.isdigit() and int(position) < len(values)
        return values[int(position)] if is_there else ABSENT


class Table:
    """Containers or plain objects of one class, with all that they held as one flat list."""

    def __init__(self, rows: list[Any]) -> None:
        self.rows = rows
        self._has_attributes = kinds.kind_of_class(type(rows[0])) is Kind.OBJECT
        self._has_keys = self._has_attributes or isinstance(rows[0], dict)
        holders = self._holders()
        self._sizes = list(map(len, holders))
        self._keys = list(chain.from_iterable(holders)) if self._has_keys else []
        self.cells = list(self._cells_of(holders))

    def _holders(self) -> list[Any]:
        if not self._has_attributes:
            return self.rows
        read: Any = kinds.stored_attributes if kinds.slots_of(type(self.rows[0])) else vars
        return list(map(read, self.rows))

    def _cells_of(self, holders: list[Any]) -> Iterable[Any]:
        return chain.from_iterable(
            map(type(holders[0]).values, holders) if self._has_keys else holders
        )

    def changes(self) -> dict[int, Any]:
        """By row, the entries that differ, or for a row without keys all that it holds."""
        if isinstance(self.rows[0], tuple):
            return {}
        holders = self._holders()
        suspects = self._suspects(holders)
        starts = [0, *accumulate(self._sizes)] if suspects else []
        found: dict[int, Any] = {}
        for row in suspects:
            start, now = self._start_of(starts[row], starts[row + 1]), holders[row]
            if self._has_keys:
                pairs = {key: now.get(key, ABSENT) for key in {**start, **now}}.items()
                edit = {k: v for k, v in pairs if not kinds.is_same(start.get(k, ABSENT), v)}
                is_reordered = not self._has_attributes and list(now)[: len(start)] != list(start)
                if edit or is_reordered:
                    found[row] = {**now, **edit} if is_reordered else edit
            elif not kinds.is_same(tuple(start), tuple(now)):
                found[row] = list(now)
        return found

    def _suspects(self, holders: list[Any]) -> Sequence[int]:
        """The rows that may have changed. Where keys or lengths differ, every row may have."""
        keys = chain.from_iterable(holders)
        if list(map(len, holders)) != self._sizes or not are_identical(self._keys, keys):
            return range(len(holders))
        if are_identical(self.cells, self._cells_of(holders)):
            return []
        cells = list(compress(count(), map(is_not, self.cells, self._cells_of(holders))))
        return np.unique(np.cumsum(self._sizes).searchsorted(cells, "right")).tolist()

    def _start_of(self, begin: int, end: int) -> Any:
        cells = self.cells[begin:end]
        return dict(zip(self._keys[begin:end], cells, strict=True)) if self._has_keys else cells

    def apply(self, changes: dict[int, Any]) -> None:
        put = kinds.set_attribute if self._has_attributes else kinds.set_entry
        for row, change in changes.items():
            if not self._has_keys:
                kinds.refill(self.rows[row], change)
            elif not self._has_attributes and change.keys() >= self.rows[row].keys():
                kinds.refill(self.rows[row], {})  # so that the keys get the change's order
            for key, value in change.items() if self._has_keys else ():
                put(self.rows[row], key, value)

    def undo(self, changes: dict[int, Any]) -> bool:
        starts = [0, *accumulate(self._sizes)]
        for row, change in changes.items():
            start = self._start_of(starts[row], starts[row + 1])
            self.apply(
                {
                    row: {k: start.get(k, ABSENT) for k in {**start, **change} if k in change}
                    if self._has_keys
                    else start
                }
            )
        return True


class ArrayTable:
    """Many tensors, whose changes show in their versions, or many arrays, which are hashed."""

    def __init__(self, rows: list[Any]) -> None:
        self.rows = rows
        self.marks = self._marks()
        self._copies: list[Any] | None = None

    def keep_copies(self) -> None:
        self._copies = list(map(arrays.copy_of, self.rows))

    def _marks(self) -> list[int]:
        if not isinstance(self.rows[0], Tensor):
            return list(map(xxhash.xxh3_64_intdigest, map(np.ndarray.tobytes, self.rows)))
        if any(map(Tensor.is_inference, self.rows)):
            return list(map(arrays.version_of, self.rows))
        return list(map(attrgetter("_version"), self.rows))

    def changes(self) -> dict[int, Any]:
        if (marks := self._marks()) == self.marks:
            return {}
        return {row: self.rows[row] for row, mark in enumerate(marks) if mark != self.marks[row]}

    def apply(self, changes: dict[int, Any]) -> None:
        for row, content in changes.items():
            arrays.overwrite(self.rows[row], content)

    def undo(self, changes: dict[int, Any]) -> bool:
        if self._copies is not None:
            self.apply({row: self._copies[row] for row in changes})
        return self._copies is not None
