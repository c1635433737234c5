"""Turns the records of `captured.py` back into objects, without running any of their code."""

import types
from collections import deque
from collections.abc import Mapping
from datetime import date, timedelta
from enum import Enum
from functools import partial
from itertools import islice, repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainloop import sharded
from trainloop.errors import ResumeError
from trainloop.tracking import arrays, classes, columns, kinds
from trainloop.tracking.baseline import Baseline
from trainloop.tracking.captured import ID_OF, TENSORS, Column, Made, Placeholder, Reference
from trainloop.tracking.kinds import ABSENT, Kind
from trainloop.tracking.packing import CLASS, COPY, DEVICE_TENSOR, IN_PARTS, NEW, TENSOR
from trainloop.tracking.tables import picked


class Missing(ResumeError):
    """The checkpoint refers to something that this program does not have."""


class Unpacker:
    """Values must be unpacked in the order that they were packed in.

    Args:
        baseline: What exists without the checkpoint.
        device: Where the tensors go that were on a device.
        reusable: Objects to fill, by name, where a new one would be made.
    """

    def __init__(
        self, baseline: Baseline, device: torch.device, reusable: Mapping[str, Any]
    ) -> None:
        self._baseline, self._device, self._reusable = baseline, device, reusable
        self._walks: list[Any] = baseline.with_peers
        # The objects that it has made, and the lists of those that were stored as columns.
        self.made: dict[str, Any] = {}
        self._made_rows: dict[str, list[Any]] = {}
        # Whether the tensors in the records are copies already, which nothing else uses.
        self.may_keep_tensors = False
        # Whether single tensors that were on the host go to the device. Long lists of them stay.
        self.moves_host_tensors = False
        # The sharded weight whose optimizer's state is being unpacked, if any.
        self.sharded_weight: Tensor | None = None
        self._by_hash: list[tuple[Any, Any]] = []

    def unpack(self, saved: Any) -> Any:
        """Anything that is no record stands for itself."""
        cls = type(saved)
        if cls is Reference:
            return self._find(saved.name)
        if cls is Made:
            return self._make(saved)
        if cls is Column:
            return self._column(saved)
        if cls is tuple:
            return tuple(map(self.unpack, saved))
        if cls is Placeholder:
            return id(self.unpack(saved.content)) if saved.name == ID_OF else ABSENT
        return saved

    def unpack_many(self, saved: Any) -> list[Any]:
        return list(map(self.unpack, saved)) if isinstance(saved, list) else self.unpack(saved)

    def fill_by_hash(self) -> None:
        """Call it after each whole value. A key's hash may need attributes that come after it."""
        while self._by_hash:
            mapping, pairs = self._by_hash.pop()
            kinds.refill(mapping, dict(pairs))

    def _find(self, name: str) -> Any:
        if name.startswith(NEW) and (own := name.removeprefix(NEW)) in self.made:
            return self.made[own]
        for walk in self._walks:
            if node := walk.nodes.get(name):
                return node.value
            if name in walk.volatile_texts:
                return walk.volatile_texts[name]
        rows, sign, position = name.rpartition("#")
        if sign and position.isdigit():
            return self._pick(rows, np.array([int(position)]))[0]
        raise Missing(f"the checkpoint refers to {name}, which this Trainer does not have")

    def _pick(self, name: str, positions: np.ndarray) -> list[Any]:
        found: list[Any] = [self._made_rows.get(name[len(NEW) :])] if name.startswith(NEW) else []
        found += [walk.rows.lists.get(name) for walk in self._walks]
        found += [self._baseline.long_lists.get(name.removesuffix(".<text>"))]
        rows: Any = next((rows for rows in found if rows is not None), [])
        if positions.max() >= len(rows):
            raise Missing(f"the checkpoint refers to items of {name} that this Trainer lacks")
        return picked(rows, positions)

    def _class(self, name: str) -> Any:
        found = classes.find(name, self._baseline)
        if found is None:
            raise Missing(f"the checkpoint holds a {name}, which this program does not define")
        return found

    def _make(self, saved: Made) -> Any:
        if saved.kind in (TENSOR, DEVICE_TENSOR, COPY):
            array = self.made[saved.name] = self._array(saved)
            return array
        if saved.kind == TENSORS:
            tensors, on_host = saved.content
            made = self.made[saved.name] = {}
            for key, tensor in tensors.items():
                place = TENSOR if key in on_host else DEVICE_TENSOR
                made[key] = self._make(Made(f"{saved.name}.{key}", place, tensor))
            return made
        if saved.kind == CLASS:
            return self._class(saved.content)
        if saved.kind == IN_PARTS:
            first, *fillings = saved.content
            value = self.unpack_many(first)
            for filling in fillings:
                self._fill(self.made[filling.name], filling.content)
            return value
        cls, content = self._class(saved.kind), saved.content
        kind = kinds.kind_of_class(cls)
        if kind is Kind.VALUE:
            return _value(cls, self.unpack(content))
        if kind is Kind.BINDING:
            return self._binding(cls, {k: self.unpack(v) for k, v in content["attributes"].items()})
        if kind is Kind.TUPLE:
            value = kinds.maker_of(cls).__new__(cls, self.unpack_many(content["items"]))
        else:
            value = self.made[saved.name] = self._empty(saved, cls)
        self._fill(value, content)
        return value

    def _binding(self, cls: Any, parts: dict[str, Any]) -> Any:
        if cls is partial:
            return partial(parts["func"], *parts["args"], **parts["keywords"])
        owner, function = parts["__self__"], parts.get("__func__")
        if "name" in parts and any(owner is one for one in reversed(self.made.values())):
            function = classes.method_of(owner, parts["name"], self._baseline)
        if function is None:
            raise Missing(f"the checkpoint holds a method that a {type(owner).__name__} lacks")
        return types.MethodType(function, owner)

    def _array(self, saved: Made) -> Any:
        content, old = saved.content, self._reusable.get(saved.name)
        # Only if it is equal, since it may be a view of something that must not be written to.
        if type(old) is type(content) and arrays.hash_of(old) == arrays.hash_of(content):
            return old
        if saved.kind == COPY:
            return arrays.copy_of(content)
        weight = self.sharded_weight
        if sharded.was_saved_sharded(content) or getattr(weight, "shape", None) == content.shape:
            return sharded.spread(content, self._device)
        # A copy, since a mapped tensor's alignment can change the bits of a product.
        device = self._device if saved.kind == DEVICE_TENSOR or self.moves_host_tensors else "cpu"
        return content.to(device, copy=not self.may_keep_tensors)

    def _empty(self, saved: Made, cls: Any) -> Any:
        content, old = saved.content, self._reusable.get(saved.name)
        if "form" in content:
            shape, strides, dtype, is_cpu = content["form"]
            device = torch.device("cpu") if is_cpu else self._device
            return Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)
        if "data" in content:
            data = self.unpack(content["data"])
            return (
                data.view(cls) if issubclass(cls, np.ndarray) else Tensor._make_subclass(cls, data)
            )
        if type(old) is cls:
            for key in kinds.attributes_of(old).keys() - content.get("attributes", {}).keys():
                kinds.set_attribute(old, key, ABSENT)
            return old
        value = _blank(cls)
        if isinstance(value, nn.Module):
            nn.Module.__init__(value)
        elif isinstance(value, deque):
            deque.__init__(value, (), content["maxlen"])
        return value

    def _fill(self, value: Any, content: dict[str, Any]) -> None:
        if "factory" in content:
            value.default_factory = self.unpack(content["factory"])
        if "keys" in content:
            keys = self.unpack_many(content["keys"])
            pairs = zip(keys, self.unpack_many(content["items"]), strict=True)
            if any(kinds.kind_of_class(cls) is Kind.OBJECT for cls in set(map(type, keys))):
                self._by_hash.append((value, pairs))
            else:
                kinds.refill(value, dict(pairs))
        elif "items" in content and not isinstance(value, tuple | frozenset):
            kinds.refill(value, self.unpack_many(content["items"]))
        for key, member in content.get("attributes", {}).items():
            kinds.set_attribute(value, key, self.unpack(member))

    def _column(self, saved: Column) -> list[Any]:
        if saved.form == columns.PARTS:
            values = [value for _, part in saved.content for value in self.unpack_many(part)]
            return picked(values, np.concatenate([places for places, _ in saved.content]).argsort())
        if saved.form == columns.REPEATS:
            return picked(self.unpack_many(saved.content[0]), saved.content[1])
        if saved.form == columns.KNOWN:
            return self._pick(*saved.content)
        if saved.form == columns.NUMBERS:
            numbers, is_pythons = saved.content
            return numbers.tolist() if is_pythons else list(numbers)
        if saved.form == columns.STACK:
            rows = self._made_rows[saved.name] = self._unstack(*saved.content)
            return rows
        return self._records(saved)

    def _unstack(self, stack: Any, is_on_device: bool) -> list[Any]:
        """Each row gets memory of its own, or keeping one would keep them all."""
        if isinstance(stack, np.ndarray):
            return [stack[number, ...].copy() for number in range(len(stack))]
        stack = stack.to(self._device) if is_on_device else stack
        rows: list[Tensor] = []
        split: Any = torch.unbind_copy  # which is quicker, but makes each row contiguous
        for part in stack.split(columns.ROWS_AT_ONCE):
            rows += split(part) if stack.is_contiguous() else map(Tensor.clone, part)
        return rows

    def _records(self, saved: Column) -> list[Any]:
        cls = self._class(saved.content[0])
        is_ragged = saved.form == columns.RAGGED
        keys = None if is_ragged else saved.content[1]
        # The rows exist before their fields are unpacked, which may refer to them.
        rows: list[Any] = []
        if not issubclass(cls, tuple):
            count = len(saved.content[1]) if is_ragged else saved.content[3]
            rows = self._made_rows[saved.name] = list(map(_blank, repeat(cls, count)))
        fields: Any
        if is_ragged:
            items = iter(self.unpack_many(saved.content[2]))
            fields = map(islice, repeat(items), saved.content[1].tolist())
        else:
            fields = zip(*map(self.unpack_many, saved.content[2]), strict=True)
        if issubclass(cls, tuple):
            return list(map(partial(tuple.__new__, cls), fields))
        for row, values in zip(rows, fields, strict=True):
            if keys is None:
                row.extend(values)
            elif kinds.slots_of(cls):
                for key, value in zip(keys, values, strict=True):
                    kinds.set_attribute(row, key, value)
            else:
                (row if cls is dict else vars(row)).update(zip(keys, values, strict=True))
        return rows


def _blank(cls: Any) -> Any:
    kind = kinds.kind_of_class(cls)
    if kind is Kind.STATEFUL:
        kind = kinds.plain_kind_of_class(cls)
    if kind not in (Kind.CONTAINER, Kind.OBJECT, Kind.MODULE):
        raise Missing(f"the checkpoint holds a {cls.__name__}, which cannot be rebuilt")
    return kinds.maker_of(cls).__new__(cls)


def _value(cls: Any, content: Any) -> Any:
    if issubclass(cls, Enum):
        return cls[content[0]] if isinstance(content, list) else cls(content)
    if issubclass(cls, np.dtype):
        return np.dtype(content)
    if cls is timedelta:
        return timedelta(*content)
    return cls.fromisoformat(content) if issubclass(cls, date) else cls(content)
