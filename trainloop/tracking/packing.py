"""Turns live values into the records of `captured.py`. `unpacking.py` is its reverse."""

import inspect
import math
import types
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainloop import secrets, sharded
from trainloop.tracking import arrays, classes, kinds, settings
from trainloop.tracking.baseline import Baseline
from trainloop.tracking.captured import (
    DELETED,
    ID_OF,
    TENSORS,
    Made,
    Placeholder,
    Reference,
    Unsaveable,
    label_of,
)
from trainloop.tracking.kinds import LONG, Kind
from trainloop.tracking.nodes import Node
from trainloop.tracking.tables import Index
from trainloop.tracking.walk import MAX_NAME_LENGTH

# References to what the run has made start with this, which keeps them apart from other names.
NEW = "new "
# The kinds of `Made` that are no class's name.
TENSOR, DEVICE_TENSOR = "<tensor>", "<device tensor>"
COPY, CLASS = "<copy>", "<class>"
# An object this deep is first made empty, and filled after the value that holds it. Neither Python
# nor its JSON reader could recurse down a linked list.
IN_PARTS, FILLING = "<in parts>", "<filling>"
FLAT_DEPTH = 10
# Only tuples can be nested more deeply than that.
MAX_DEPTH = 40
_AS_THEY_ARE = {type(None), bool, int, float, complex, range, torch.dtype, torch.device}
BEFORE_FIT = "Make it before fit, and switch it on by a flag or a number"


class Packer:
    """Refers to the baseline's objects by name, and takes any other apart, once.

    It raises `Unsaveable` for a value that `Unpacker` could not bring back.

    Args:
        baseline: What exists without the checkpoint.
        on_reference: Hears of each node that a value refers to.
        copies: Otherwise the records hold the live tensors.
        max_bytes: The most that one slot may hold.
    """

    def __init__(
        self,
        baseline: Baseline,
        on_reference: Callable[[Node, Any], bool],
        copies: bool = False,
        max_bytes: float = math.inf,
    ) -> None:
        self.baseline, self.on_reference = baseline, on_reference
        self._copies, self._max_bytes = copies, max_bytes
        # What has been taken apart: single objects by id, each with its name, and whole columns.
        self.made: dict[int, tuple[str, Any]] = {}
        self.made_rows = Index()
        # Objects that have taken the place of a node's, by id.
        self.stand_ins: dict[int, Node] = {}
        # In a `state_dict`, whatever is a container or a tensor is made anew for each call.
        self.is_in_state_dict = False
        # A layer may keep an input that requires a gradient, which is no parameter.
        self.is_in_layer = False
        self.optimizer_device: torch.device | None = None
        self._names: dict[str, int] = defaultdict(int)
        self.depth = self._bytes = 0
        self._unfilled: deque[tuple[Any, Kind, str]] = deque()

    @contextmanager
    def whole_or_not_at_all(self) -> Iterator[None]:
        """If packing fails in here, no later value refers to a part of what was packed."""
        singles, columns, self.depth, self._bytes = len(self.made), len(self.made_rows.lists), 0, 0
        try:
            yield
        except Unsaveable:
            while len(self.made) > singles:
                self.made.popitem()
            self.made_rows.keep_only(columns)
            self._unfilled.clear()
            raise

    @contextmanager
    def for_optimizers(self, device: torch.device) -> Iterator[None]:
        """Their tensors are not copied, keep a name each, and follow the run to another device."""
        copies, self._copies, self.optimizer_device = self._copies, False, device
        yield
        self._copies, self.optimizer_device = copies, None

    def spend(self, count: int, path: str) -> None:
        self._bytes += count
        if self._bytes > self._max_bytes:
            raise Unsaveable(path, "it is too large")

    def unique(self, path: str) -> str:
        if len(path) > MAX_NAME_LENGTH:
            path = path[: MAX_NAME_LENGTH // 2]
        self._names[path] += 1
        return path if self._names[path] == 1 else f"{path}'{self._names[path]}"

    @contextmanager
    def one_deeper(self, path: str) -> Iterator[None]:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            remedy = "Keep its parts in a list, and link them by their numbers"
            raise Unsaveable(path, f"it is nested more than {MAX_DEPTH} deep", remedy)
        yield
        self.depth -= 1

    def pack(self, value: Any, path: str) -> Any:
        cls = type(value)
        if cls in _AS_THEY_ARE:
            return value
        if value is kinds.ABSENT:
            return Placeholder(DELETED)
        kind = kinds.kind_of_class(cls)
        if kind is Kind.VALUE:
            return self._value(value, path)
        if kind is not Kind.TUPLE and (name := self.name_of(value)):
            return Reference(name)
        if self.optimizer_device and cls is dict and self._is_of_new_tensors(value):
            return self._tensors(value, path)
        if cls in (Tensor, np.ndarray) or sharded.is_sharded_class(cls):
            return self._array(value, path)
        with self.one_deeper(path):
            if cls is tuple and len(value) <= LONG:
                return tuple(self.pack(item, f"{path}.{n}") for n, item in enumerate(value))
            return self._new(value, path)

    def with_deep_parts(self, packed: Any) -> Any:
        """What `pack` has given, with the contents of the objects that it has left empty."""
        parts = [packed]
        while self._unfilled:
            value, kind, name = self._unfilled.popleft()
            parts.append(Made(name, FILLING, self._members(value, kind, name)))
        return packed if len(parts) == 1 else Made("", IN_PARTS, parts)

    def name_of(self, value: Any) -> str | None:
        if made := self.made.get(id(value)):
            return NEW + made[0]
        baseline = self.baseline
        if node := self.stand_ins.get(id(value)):
            return node.name
        if node := baseline.node_of(value):
            if self.on_reference(node, node.value):
                return node.name
            if node.kind in (Kind.MODULE, Kind.OPTIMIZER) or isinstance(value, nn.Parameter):
                problem = "it was replaced, and something still refers to the old one"
                raise Unsaveable(node.name, problem, "Change it in place, or replace both")
            return None
        if name := baseline.rows.name_of(value):
            table = baseline.nodes[name.rpartition("#")[0]]
            self.on_reference(table, table.value)
            return name
        for peer in baseline.scope.peers:
            if name := getattr(peer.node_of(value), "name", None) or peer.rows.name_of(value):
                return name
        name = self.made_rows.name_of(value)
        return name and NEW + name

    def pack_key(self, key: Any, path: str) -> Any:
        if type(key) is str and not secrets.holds_secret(key):
            return key
        if type(key) is int and (name := self.baseline.name_of_id(key)):
            return Placeholder(ID_OF, Reference(name))
        return self.pack(key, f"{path}.<key>")

    def pack_many(self, values: Sequence[Any], path: str) -> Any:
        """A list of records. A subclass stores a long one by columns."""
        return [self.pack(value, f"{path}.{number}") for number, value in enumerate(values)]

    def _value(self, value: Any, path: str) -> Any:
        cls = type(value)
        if cls in (str, bytes):
            return self._text(value, path)
        if isinstance(value, np.generic) and not value.dtype.hasobject:
            return value
        content: Any = str(value)
        is_subclass = isinstance(value, str | int | float) and not isinstance(value, Enum)
        if is_subclass or (isinstance(value, np.dtype) and value.fields):
            raise Unsaveable(path, f"a resume could not rebuild this {cls.__name__}", culprit=value)
        if isinstance(value, Enum):
            content = (
                self.pack(value.value, path) if settings.is_plain(value.value) else [value.name]
            )
        elif cls is timedelta:
            content = value.days, value.seconds, value.microseconds
        elif settings.is_path(path, content) and content in self.baseline.volatile:
            content = Reference(self.baseline.volatile[content])
        return Made(path, self.class_name(value, path), content)

    def _text(self, value: str | bytes, path: str) -> Any:
        self.spend(len(value), path)
        text = value if isinstance(value, str) else value.decode("latin-1")
        is_secret, holds_secret = secrets.is_secret(path, text), secrets.holds_secret(text)
        if is_secret or holds_secret or settings.is_path(path, text):
            # One that the run started with is not written, so the next start's takes its place.
            walks = self.baseline.with_peers if text is value else []
            name = next((walk.volatile[text] for walk in walks if text in walk.volatile), None)
            if name := name or self.baseline.texts.name_of(value):
                return Reference(name)
        if holds_secret or (is_secret and not self.is_in_state_dict):
            remedy = "Keep it in a local variable, or give it another name if it is no secret"
            raise Unsaveable(path, "it holds a secret, and no secret is written", remedy)
        return value

    def _register(self, value: Any, path: str, kind: Kind) -> str:
        name = self.unique(path)
        is_fleeting = self.is_in_state_dict and kind in (Kind.ARRAY, Kind.CONTAINER)
        if not is_fleeting and kind not in (Kind.TUPLE, Kind.BINDING):
            self.made[id(value)] = name, value
        return name

    def content_of(self, array: Any, path: str) -> Any:
        """An array's numbers, or a generator's state."""
        if isinstance(array, Tensor | np.ndarray):
            if problem := arrays.why_unstorable(array):
                raise Unsaveable(path, problem, "Keep it as an ordinary dense tensor")
            self.spend(arrays.size_of(array), path)
        if sharded.is_sharded(array):  # each process keeps its rows until the file is written
            return array.detach()
        if isinstance(array, Tensor):
            array = array.detach() if type(array) is Tensor else array.detach().as_subclass(Tensor)
        elif isinstance(array, np.ndarray):
            array = np.asarray(array)
        return arrays.copy_of(array) if self._copies else array

    def _array(self, value: Any, path: str) -> Made:
        kind = COPY
        if isinstance(value, Tensor):
            is_trained = value.requires_grad and value.is_leaf
            if is_trained and not (self.is_in_state_dict or self.is_in_layer):
                raise Unsaveable(path, "this parameter was made during the run", BEFORE_FIT)
            kind = DEVICE_TENSOR if self._is_on_device(value, path.endswith(".step")) else TENSOR
        return Made(self._register(value, path, Kind.ARRAY), kind, self.content_of(value, path))

    def _is_of_new_tensors(self, mapping: dict[Any, Any]) -> bool:
        values = mapping.values()
        ids = set(map(id, values))
        return (
            self.made.keys().isdisjoint(ids)
            and len(ids) == len(values)
            and set(map(type, mapping)) == {str}
            and not any(map(self.baseline.name_of_id, ids))
            and all(
                (type(one) is Tensor or sharded.is_sharded(one))
                and not (one.requires_grad or arrays.why_unstorable(one))
                for one in values
            )
        )

    def _tensors(self, tensors: dict[Any, Tensor], path: str) -> Made:
        """A parameter's state in an optimizer. One by one, these would take much of a pause."""
        name = self._register(tensors, path, Kind.CONTAINER)
        self.made.update({id(one): (f"{name}.{key}", one) for key, one in tensors.items()})
        on_host = [
            key for key, one in tensors.items() if not self._is_on_device(one, key == "step")
        ]
        return Made(name, TENSORS, (dict(tensors), on_host))

    def _is_on_device(self, tensor: Tensor, is_step_count: bool) -> bool:
        """An optimizer's state on the CPU follows the run to a device, but for its step count."""
        follows = self.optimizer_device is not None and self.optimizer_device.type == "cpu"
        return not tensor.is_cpu or (follows and not is_step_count)

    def class_name(self, value: Any, path: str) -> str:
        name = classes.name_of(type(value), self.baseline)
        if name is None:
            problem = f"a resume could not rebuild this {type(value).__name__}"
            raise Unsaveable(path, problem, culprit=value)
        return name

    def _new(self, value: Any, path: str) -> Any:
        """An object that the run has made."""
        cls, kind = type(value), kinds.kind_of(value)
        if kind is Kind.IGNORED:
            return None
        if kind is Kind.GENERATOR:
            return Made(self._register(value, path, kind), COPY, self.content_of(value, path))
        is_definition = isinstance(value, type | types.FunctionType)
        if is_definition and (name := classes.name_of(value, self.baseline)):
            return Made(path, CLASS, name)
        if kind is Kind.STATEFUL:
            kind = kinds.plain_kind_of_class(cls)
        has_parameters = kind is Kind.MODULE and next(value.parameters(), None) is not None
        is_trained = isinstance(value, nn.Parameter) and value.requires_grad
        if (
            kind in (Kind.OPAQUE, Kind.TOOL, Kind.OPTIMIZER)
            or has_parameters
            or (is_trained and not self.is_in_state_dict)
        ):
            what = "function" if inspect.isroutine(value) else cls.__name__
            problem = f"the run did not start with this {what}, so a resume lacks it"
            remedy = BEFORE_FIT if callable(value) else "Make it before fit, or keep it in a local"
            raise Unsaveable(path, problem, remedy, culprit=value)

        class_name = self.class_name(value, path)
        name = self._register(value, path, kind)
        # What it takes to make an empty one.
        content: dict[str, Any] = {"maxlen": value.maxlen} if isinstance(value, deque) else {}
        if kind is Kind.ARRAY:
            content["data"] = self._array(_plain(value), name)
        elif isinstance(value, Tensor) and value.is_nested:
            raise Unsaveable(path, "it is a nested tensor", "Keep it as a list of tensors")
        elif isinstance(value, Tensor):
            content["form"] = tuple(value.shape), value.stride(), value.dtype, value.is_cpu
        if self.depth > FLAT_DEPTH and id(value) in self.made:
            self._unfilled.append((value, kind, name))
            return Made(name, class_name, content)
        return Made(name, class_name, content | self._members(value, kind, name))

    def _members(self, value: Any, kind: Kind, path: str) -> dict[str, Any]:
        found = self._items(value, path) if kind in (Kind.CONTAINER, Kind.TUPLE) else {}
        if attributes := self._attributes(value, path):
            found["attributes"] = attributes
        return found

    def _items(self, container: Any, path: str) -> dict[str, Any]:
        items = self.baseline.items_of(container, path)
        if isinstance(items, set):
            if any(
                kinds.kind_of_class(type(one)) is Kind.OBJECT and not self.name_of(one)
                for one in items
            ):
                raise Unsaveable(path, "a set gives its new objects no order", "Use a list")
            return {"items": sorted((self.pack_key(one, path) for one in items), key=label_of)}
        if not isinstance(items, dict):
            return {"items": self.pack_many(items, path)}
        found = {}
        if isinstance(container, defaultdict):
            found["factory"] = self.pack(container.default_factory, f"{path}.default_factory")
        if len(items) > LONG and self._suits_columns(items):
            keys, values = list(items), list(items.values())
            return found | {
                "keys": self.pack_many(keys, f"{path}.<key>"),
                "items": self.pack_many(values, path),
            }
        keys = [self.pack_key(key, path) for key in items]
        pairs = zip(keys, items.values(), strict=True)
        values = [self.pack(value, f"{path}.{label_of(key)}") for key, value in pairs]
        return found | {"keys": keys, "items": values}

    def _suits_columns(self, mapping: dict[Any, Any]) -> bool:
        """Not if a key is an id, or may say that its text is a secret or a path."""
        first = next(iter(mapping))
        is_by_id = type(first) is int and self.baseline.name_of_id(first)
        has_named_texts = str in map(type, mapping.values()) and str in map(type, mapping)
        return not (is_by_id or has_named_texts or self.optimizer_device)

    def _attributes(self, value: Any, path: str) -> dict[str, Any]:
        # A library's new object may keep its own methods, as Albumentations' transforms do.
        if isinstance(value, types.MethodType) and id(value.__self__) in self.made:
            name = getattr(value.__func__, "__name__", "")
            if classes.method_of(value.__self__, name, self.baseline) is value.__func__:
                return {"__self__": self.pack(value.__self__, path), "name": name}
        attributes = self.baseline.attributes_of(value, path)
        if isinstance(value, Tensor):
            attributes.pop("requires_grad", None)
        if isinstance(value, nn.Module | Tensor) and (hooks := kinds.HOOKS & attributes.keys()):
            raise Unsaveable(path, f"it has a hook in {min(hooks)}", BEFORE_FIT)
        return {key: self.pack(member, f"{path}.{key}") for key, member in attributes.items()}


def _plain(array: Any) -> Any:
    return array.detach().as_subclass(Tensor) if isinstance(array, Tensor) else np.asarray(array)
