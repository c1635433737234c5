"""Nested state as JSON and a table of tensors, and back, without changing a bit or a type.

JSON's own scalars and lists stand for themselves. Anything else is `{"tag": payload}`.
Decoding calls only the constructors named here, so a checkpoint can never run code.
"""

import math
import random
import struct
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping, Set
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainloop import rng, sharded
from trainloop.tracking import arrays
from trainloop.tracking.captured import (
    Column,
    Filled,
    Made,
    Placeholder,
    Reference,
    Slot,
    Unsaveable,
)

_MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
# Python refuses to turn a much longer integer into decimal text, or back.
_MAX_INT_BITS = 4096
_COLLECTIONS = {kind.__name__: kind for kind in (tuple, set, frozenset, torch.Size)}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, set, dict)}
_BIT_GENERATORS = {
    name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
}
_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


class Encoder:
    """Collects the tensors of what it encodes in `tensors`, named by their paths."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        # The names of those that are columns, which are copies already.
        self.columns: set[str] = set()
        self._is_in_column = False
        # By id. The entries of several processes may hold one, and it is stored once.
        self._sharded: dict[int, Any] = {}

    def encode(self, value: Any, path: str) -> Any:
        kind = type(value)
        if value is None or kind in (bool, str) or (kind is float and math.isfinite(value)):
            return value
        if kind is int:
            return value if value.bit_length() <= _MAX_INT_BITS else {"int": hex(value)}
        if sharded.is_by_rows(value):
            if id(value) not in self._sharded:
                self._sharded[id(value)] = self._tensor(value, path)
            return self._sharded[id(value)]
        if isinstance(value, Tensor):
            return self._tensor(sharded.own_part(value), path)
        if kind is Reference:
            return {"reference": value.name}
        if kind is Slot:
            return {"slot": [value.owner, value.part, self.encode(value.key, path)]}
        if kind is Placeholder:
            return {"placeholder": [value.name, self.encode(value.content, path)]}
        if kind is Made or kind is Column:
            outer, self._is_in_column = self._is_in_column, kind is Column
            content = self.encode(value.content, value.name)
            self._is_in_column = outer
            tag, sort = ("made", value.kind) if kind is Made else ("column", value.form)
            return {tag: [value.name, sort, content]}
        if kind is list:
            return self._items(value, path)
        if kind in _COLLECTIONS.values():
            items = self._items(value, path)
            return {kind.__name__: sorted(items, key=repr) if isinstance(value, Set) else items}
        if kind in _MAPPINGS.values():
            return {kind.__name__: self._pairs(value, path)}
        if kind is defaultdict and value.default_factory in _FACTORIES.values():
            return {"defaultdict": [value.default_factory.__name__, self._pairs(value, path)]}
        if kind is deque:
            return {"deque": [self._items(value, path), value.maxlen]}
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            return self._array(value, path)
        if rng.is_generator(value):
            return self._generator(value, path)
        if kind is float:
            return {"float": struct.pack(">d", value).hex()}
        if kind is complex:
            return {"complex": self._items((value.real, value.imag), path)}
        if kind is bytes:
            return {"bytes": value.hex()}
        if kind is range:
            return {"range": [value.start, value.stop, value.step]}
        if kind in (torch.dtype, torch.device):
            return {kind.__name__: str(value)}
        raise Unsaveable(path, f"a checkpoint cannot hold a {kind.__name__}")

    def _items(self, items: Any, path: str) -> list[Any]:
        if set(map(type, items)) <= {str, bool, type(None)}:
            return list(items)
        return [self.encode(item, path) for item in items]

    def _pairs(self, mapping: Any, path: str) -> list[Any]:
        prefix = f"{path}." if path else ""
        return [
            [self.encode(k, path), self.encode(v, str(k) if type(k) is Slot else f"{prefix}{k}")]
            for k, v in mapping.items()
        ]

    def _tensor(self, tensor: Tensor, path: str) -> Any:
        if tensor.is_sparse:
            parts = [tensor._indices(), tensor._values(), list(tensor.shape), tensor.is_coalesced()]
            return {"sparse": self._items(parts, path)}
        if tensor.dtype == torch.complex128:  # which safetensors lacks
            return {"complex128": self._tensor(torch.view_as_real(tensor.resolve_conj()), path)}
        if problem := arrays.why_unstorable(tensor):
            raise Unsaveable(path, problem, "Keep it as an ordinary dense tensor")
        name = path.encode(errors="backslashreplace").decode()
        while name in self.tensors or name == "__metadata__":
            name += f"'{len(self.tensors)}"
        self.tensors[name] = tensor.detach() if tensor.requires_grad else tensor
        if self._is_in_column:
            self.columns.add(name)
        if tensor.is_contiguous():
            return {"tensor": name}
        # The layout in memory decides the order of a sum, and so its bits.
        return {"permuted": [name, list(tensor.dim_order())]}

    def _array(self, value: np.ndarray | np.generic, path: str) -> Any:
        dtype = np.lib.format.dtype_to_descr(value.dtype)
        if isinstance(value, np.generic):
            return {"scalar": [self.encode(dtype, path), value.tobytes().hex()]}
        if value.dtype.kind in "biuf" and value.dtype.isnative and value.dtype.itemsize <= 8:
            own = value if self._is_in_column else value.copy(order="K")
            return {"array": self._tensor(torch.from_numpy(own), path)}
        return {"raw_array": [self.encode(dtype, path), list(value.shape), value.tobytes().hex()]}

    def _generator(self, generator: Any, path: str) -> Any:
        state = self.encode(rng.get_state(generator), path)
        if isinstance(generator, torch.Generator):
            return {"torch_generator": [generator.device.type, state]}
        if isinstance(generator, random.Random):
            return {"random": state}
        return {"numpy_generator": [isinstance(generator, np.random.RandomState), state]}


def decode(node: Any, tensors: Mapping[str, Tensor]) -> Any:
    """The value that `node` stands for. It refers to `tensors`, and does not copy them."""
    if type(node) is list:
        return [decode(item, tensors) for item in node]
    if type(node) is not dict:
        return node
    ((tag, payload),) = node.items()
    if tag == "tensor":
        return tensors[payload]
    content = decode(payload, tensors)
    if tag == "permuted":
        name, order = content
        inverse = [order.index(dimension) for dimension in range(len(order))]
        return tensors[name].permute(order).contiguous().permute(inverse)
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](content)
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(content))
    return _DECODERS[tag](content)


def _known(name: str, content: Any) -> Any:
    """Format 1 had one tag for these three."""
    if name in ("<deleted>", "<left alone>", "<device>", "<frozen>"):
        return Placeholder(name, content)
    return Reference(name) if content is None else Filled(name, content)


def _with_state(generator: Any, state: Any) -> Any:
    rng.set_state(generator, state)
    return generator


def _torch_generator(device: str, state: Tensor) -> torch.Generator:
    if device != "cpu" and not torch.get_device_module(device).is_available():
        return torch.Generator().manual_seed(rng.seed_of(state))
    return _with_state(torch.Generator(device), state.clone())


def _numpy_generator(is_legacy: bool, state: dict[str, Any]) -> Any:
    bits = _BIT_GENERATORS[state["bit_generator"]](0)
    generator = np.random.RandomState(bits) if is_legacy else np.random.Generator(bits)
    return _with_state(generator, state)


def _raw_array(description: Any, shape: list[int], data: str) -> np.ndarray:
    dtype = np.lib.format.descr_to_dtype(description)
    if dtype.itemsize == 0:  # an empty string, which frombuffer refuses
        return np.zeros((), dtype)
    return np.frombuffer(bytes.fromhex(data), dtype).reshape(shape).copy()


def _sparse(indices: Tensor, values: Tensor, shape: list[int], is_coalesced: bool) -> Tensor:
    return torch.sparse_coo_tensor(
        indices, values, shape, is_coalesced=is_coalesced, check_invariants=True
    )


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "reference": Reference,
    "slot": lambda content: Slot(*content),
    "placeholder": lambda content: Placeholder(*content),
    "made": lambda content: Made(*content),
    "column": lambda content: Column(*content),
    "int": lambda content: int(content, 16),
    "known": lambda content: _known(*content),
    "defaultdict": lambda content: defaultdict(_FACTORIES[content[0]], content[1]),
    "deque": lambda content: deque(*content),
    "float": lambda content: struct.unpack(">d", bytes.fromhex(content))[0],
    "complex": lambda content: complex(*content),
    "bytes": bytes.fromhex,
    "range": lambda content: range(*content),
    "dtype": _DTYPES.__getitem__,
    "device": torch.device,
    "sparse": lambda content: _sparse(*content),
    "complex128": torch.view_as_complex,
    "array": lambda content: content.numpy().copy(order="K"),
    "scalar": lambda content: _raw_array(content[0], [], content[1])[()],
    "raw_array": lambda content: _raw_array(*content),
    "torch_generator": lambda content: _torch_generator(*content),
    "numpy_generator": lambda content: _numpy_generator(*content),
    "random": lambda content: _with_state(random.Random(0), content),
}
