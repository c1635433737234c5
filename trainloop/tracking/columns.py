"""Stores a long list by columns, such as a replay buffer's states as one stacked tensor."""

from collections.abc import Sequence
from enum import Enum
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainloop.tracking import arrays, kinds, settings
from trainloop.tracking.captured import Column
from trainloop.tracking.kinds import LONG, Kind
from trainloop.tracking.packing import FLAT_DEPTH, NEW, Packer
from trainloop.tracking.tables import Index, are_distinct, groups_by, groups_of, ids_of, picked

# The forms of a column, and what its content is.
PARTS = "parts"  # pairs of positions and the values that go there
REPEATS = "repeats"  # the distinct objects, and which of them stands at each position
KNOWN = "known"  # the name of a list that exists already, and positions in it
NUMBERS = "numbers"  # an array, and whether its elements are to be Python's own numbers
STACK = "stack"  # one tensor or array with a row for each, and whether those were on the device
RECORDS = "records"  # their class, their keys or None, a column for each field, and their number
RAGGED = "ragged"  # their class, the length of each, and all their items

_NUMBER_TYPES = {float: np.float64, int: np.int64, bool: np.bool_}
_MAX_STACKED_BYTES = 2**18
# `torch.stack` makes a view of each row, which takes more memory than a small row does.
ROWS_AT_ONCE = 2048
_MAX_FIELDS = 16
# What a row counts for against `max_bytes`, about its size in memory.
_ROW_BYTES = 640


class ColumnPacker(Packer):
    """For each value it makes a few calls into C, where `Packer` would run Python."""

    def pack_many(self, values: Sequence[Any], path: str) -> Any:
        if len(values) <= LONG or self.optimizer_device or self.depth > 2 * FLAT_DEPTH:
            return super().pack_many(values, path)
        with self.one_deeper(path):
            if len(groups := groups_of(values, type)) > 1:
                return self._parts(values, groups, path)
            kind = kinds.kind_of_class(type(values[0]))
            if kind is Kind.VALUE and not isinstance(values[0], Enum):
                return self._values(values, path)
            if kind is Kind.TUPLE:
                return self._records(values, None, path)
            return self._objects(values, path)

    def _parts(self, values: Sequence[Any], groups: list[np.ndarray], path: str) -> Column:
        parts = [(group, self.pack_many(picked(values, group), path)) for group in groups]
        return Column(self.unique(path), PARTS, parts)

    def _values(self, values: Sequence[Any], path: str) -> Any:
        first = values[0]
        if first is None:
            return list(values)
        if type(first) is str and settings.is_path(path, first):  # which may be another next time
            known = self._among(self.baseline.texts, "", values, ids_of(values), path)
            if known is not None:
                return known
        is_pythons = type(first) in _NUMBER_TYPES
        is_too_large = type(first) is int and not -(2**63) <= min(values) <= max(values) < 2**63
        if (is_pythons or isinstance(first, np.number | np.bool_)) and not is_too_large:
            numbers: np.ndarray = np.array(values, _NUMBER_TYPES.get(type(first), type(first)))
            return Column(self.unique(path), NUMBERS, (numbers, is_pythons))
        self.spend(_ROW_BYTES * len(values), path)
        return [self.pack(value, path) for value in values]

    def _among(
        self, index: Index, prefix: str, values: Sequence[Any], ids: np.ndarray, path: str
    ) -> Column | None:
        """None if the index has none of the values."""
        lists, positions = index.locate(ids)
        if lists.max() < 0:
            return None
        if lists.min() != lists.max():
            return self._parts(values, groups_by(lists), path)
        name = list(index.lists)[lists[0]]
        if index is self.baseline.rows:
            self.on_reference(table := self.baseline.nodes[name], table.value)
        return Column(self.unique(path), KNOWN, (prefix + name, positions))

    def _objects(self, values: Sequence[Any], path: str) -> Any:
        ids = ids_of(values)
        if not are_distinct(ids):
            _, firsts, which = np.unique(ids, return_index=True, return_inverse=True)
            # In the order that they come in, since that of their ids differs between runs.
            order = firsts.argsort()
            distinct = self.pack_many(picked(values, firsts[order]), path)
            return Column(self.unique(path), REPEATS, (distinct, order.argsort()[which]))

        walks = self.baseline.with_peers
        singles = np.fromiter(chain(self.made, self.stand_ins), np.int64)
        is_single = np.isin(ids, np.concatenate([singles, *(walk.known_ids() for walk in walks)]))
        if is_single.any():
            # A freed tensor's id may have passed to a new object.
            places = np.flatnonzero(is_single)
            is_single[places] = [
                self.name_of(value) is not None for value in picked(values, places)
            ]
        if is_single.all() or isinstance(values[0], Enum):
            return super().pack_many(values, path)
        if is_single.any():
            return self._parts(values, groups_by(is_single), path)
        for index, prefix in (*((walk.rows, "") for walk in walks), (self.made_rows, NEW)):
            if (known := self._among(index, prefix, values, ids, path)) is not None:
                return known
        if type(values[0]) in (Tensor, np.ndarray):
            return self._stack(values, ids, path)
        return self._records(values, ids, path)

    def _stack(self, values: Sequence[Any], ids: np.ndarray, path: str) -> Any:
        first = values[0]
        is_tensor = isinstance(first, Tensor)
        if is_tensor and set(map(attrgetter("layout", "is_nested"), values)) != {
            (torch.strided, False)
        }:
            return super().pack_many(values, path)
        form = attrgetter("shape", "dtype", "device") if is_tensor else attrgetter("shape", "dtype")
        if len(groups := groups_of(values, form)) > 1:
            return self._parts(values, groups, path)
        # The order of the dimensions in memory decides the bits of a sum.
        layout = Tensor.stride if is_tensor else attrgetter("strides")
        if first.ndim > 1 and len(groups := groups_of(values, layout)) > 1:
            return self._parts(values, groups, path)
        has_parameter = is_tensor and any(
            one.is_leaf for one in filter(attrgetter("requires_grad"), values)
        )
        is_unusual = (
            has_parameter
            or arrays.why_unstorable(first)
            or (not is_tensor and first.ndim > 1 and not first.flags.c_contiguous)
        )
        if is_unusual or first.nbytes > _MAX_STACKED_BYTES:
            return super().pack_many(values, path)

        self.spend(max(first.nbytes, _ROW_BYTES) * len(values), path)
        name = self.unique(path)
        self.made_rows.add(name, values, ids)
        if not is_tensor:
            return Column(name, STACK, (np.array(values, first.dtype), False))
        order = [0, *(dimension + 1 for dimension in first.dim_order())]
        stack = torch.empty_permuted((len(values), *first.shape), order, dtype=first.dtype)
        with torch.no_grad():
            for start in range(0, len(values), ROWS_AT_ONCE):
                rows = slice(start, start + ROWS_AT_ONCE)
                stack[rows] = torch.stack(list(values[rows]))
        return Column(name, STACK, (stack, not first.is_cpu))

    def _records(self, values: Sequence[Any], ids: np.ndarray | None, path: str) -> Any:
        """Containers, tuples or plain objects of one class. A tuple has no identity to keep."""
        first = values[0]
        cls, holders = type(first), values
        is_sequence = cls in (list, tuple) or (hasattr(cls, "_fields") and not cls.__dictoffset__)
        if not (is_sequence or cls is dict):
            if kinds.kind_of(first) is not Kind.OBJECT or isinstance(first, Tensor):
                return super().pack_many(values, path)
            holders = list(map(kinds.stored_attributes if kinds.slots_of(cls) else vars, values))
        if not is_sequence and len(groups := groups_of(holders, tuple)) > 1:
            return self._parts(values, groups, path)
        keys = None if is_sequence else list(holders[0])
        if keys is not None and not (0 < len(keys) <= LONG and settings.is_plain(keys)):
            return super().pack_many(values, path)

        self.spend(_ROW_BYTES * len(values), path)
        name, class_name = self.unique(path), self.class_name(first, path)
        if ids is not None:
            self.made_rows.add(name, values, ids)
        if is_sequence and not (0 < len(first) <= _MAX_FIELDS and len(set(map(len, values))) == 1):
            lengths = np.fromiter(map(len, values), np.int64, len(values))
            items = self.pack_many(list(chain.from_iterable(values)), f"{path}.items")
            return Column(name, RAGGED, (class_name, lengths, items))
        fields = keys or range(len(first))
        labels = getattr(cls, "_fields", fields) if is_sequence else fields
        columns = [
            self.pack_many(list(map(itemgetter(field), holders)), f"{path}.{label}")
            for field, label in zip(fields, labels, strict=True)
        ]
        return Column(name, RECORDS, (class_name, keys, columns, len(values)))
