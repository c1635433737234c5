"""Nested state as JSON and a table of tensors, and back, without changing a bit or a type.

JSON's own scalars and lists stand for themselves. Anything else is `{"tag": payload}`.
Decoding calls only the constructors named here, so a checkpoint can never run code.
"""

import math
import random
import struct
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Set
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainloop import rng
from trainloop.checkpoint.tensor_file import DTYPE_NAMES
from trainloop.tracking.captured import (
    PLACEHOLDER_NAMES,
    PLAIN_MAPPINGS,
    Placeholder,
    Reference,
    Unsaveable,
)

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

    def encode(self, value: Any, path: str) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
            return value
        if isinstance(value, Tensor):
            return self._tensor(value, path)
        if kind is Reference or kind is Placeholder:
            return {"known": [value.name, self.encode(value.content, path)]}
        if kind is list:
            return self._items(value, path)
        if kind in _COLLECTIONS.values():
            items = self._items(value, path)
            return {kind.__name__: sorted(items, key=repr) if isinstance(value, Set) else items}
        if kind in PLAIN_MAPPINGS.values():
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
        return [self.encode(item, f"{path}.{number}") for number, item in enumerate(items)]

    def _pairs(self, mapping: Any, path: str) -> list[Any]:
        prefix = f"{path}." if path else ""
        return [
            [self.encode(k, path), self.encode(v, f"{prefix}{k}".rstrip("."))]
            for k, v in mapping.items()
        ]

    def _tensor(self, tensor: Tensor, path: str) -> Any:
        if tensor.is_sparse:
            parts = [tensor._indices(), tensor._values(), list(tensor.shape), tensor.is_coalesced()]
            return {"sparse": self._items(parts, path)}
        if tensor.dtype == torch.complex128:  # which safetensors lacks
            return {"complex128": self._tensor(torch.view_as_real(tensor.resolve_conj()), path)}
        is_special = tensor.is_nested or tensor.is_meta or tensor.layout != torch.strided
        if is_special or tensor.dtype not in DTYPE_NAMES:
            problem = f"safetensors cannot hold this tensor ({tensor.dtype}, {tensor.layout})"
            raise Unsaveable(path, problem, "Keep it as an ordinary dense tensor")
        name = path.encode(errors="backslashreplace").decode()
        while name in self.tensors or name == "__metadata__":
            name += "'"
        self.tensors[name] = tensor.detach()
        if tensor.is_contiguous():
            return {"tensor": name}
        # The layout in memory decides the order of a sum, and so its bits.
        return {"permuted": [name, list(tensor.dim_order())]}

    def _array(self, value: np.ndarray | np.generic, path: str) -> Any:
        dtype = np.lib.format.dtype_to_descr(value.dtype)
        if isinstance(value, np.generic):
            return {"scalar": [self.encode(dtype, path), value.tobytes().hex()]}
        if value.dtype.kind in "biuf" and value.dtype.isnative and value.dtype.itemsize <= 8:
            return {"array": self._tensor(torch.from_numpy(value.copy(order="K")), path)}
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
    if tag in PLAIN_MAPPINGS:
        return PLAIN_MAPPINGS[tag](dict(content))
    return _DECODERS[tag](content)


def _known(name: str, content: Any) -> Reference | Placeholder:
    return Placeholder(name, content) if name in PLACEHOLDER_NAMES else Reference(name, content)


def _with_state(generator: Any, state: Any) -> Any:
    rng.set_state(generator, state)
    return generator


def _torch_generator(device: str, state: Tensor) -> torch.Generator:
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
