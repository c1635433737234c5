"""A hash of what any Python object contains, wherever it lies in memory."""

import types
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
import xxhash

from trainloop import sharded
from trainloop.rng import get_state, is_generator

SCALAR_TYPES = (type(None), bool, int, float, complex, str, bytes, np.generic)
_NAMED_TYPES = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)


def tensor_bytes(tensor: torch.Tensor) -> np.ndarray:
    """A dense tensor's elements in row order, without a copy where that is possible."""
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    # Not `numpy()`, after which the tensor could never be resized, as an observer's buffers are.
    return np.from_dlpack(tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8))


def closure_of(function: types.FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            found[name] = cell.cell_contents
    return found


def content_hash(value: Any, token_for: Callable[[Any], Any] | None = None) -> str:
    """Equal for equal content, in any process. A sharded tensor counts by this process's rows.

    With `token_for`, an object for which it returns anything counts by its type and that alone, and
    each object counts only once, so that a tangled graph takes no longer than its size.
    """
    hasher = xxhash.xxh3_64()
    # Holding each object keeps its id unique.
    entered: dict[int, Any] = {}

    def add(value: Any) -> None:
        if not (token_for and sharded.is_sharded(value) and token_for(value)):
            value = sharded.own_part(value)
        hasher.update(type(value).__name__.encode())
        if isinstance(value, np.generic):
            hasher.update(value.tobytes())
        elif isinstance(value, SCALAR_TYPES):
            hasher.update(repr(value).encode())
        elif id(value) in entered:
            return
        elif token_for and (token := token_for(value)):
            hasher.update(repr(token).encode())
        elif isinstance(value, torch.Tensor) and is_dense(value):
            hasher.update(f"{value.dtype}{tuple(value.shape)}".encode())
            hasher.update(tensor_bytes(value).data)
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            hasher.update(f"{value.dtype}{value.shape}".encode())
            hasher.update(
                np.ascontiguousarray(value).reshape(-1).view(np.uint8).data if value.nbytes else b""
            )
        else:
            entered[id(value)] = value
            for part in _parts(value, token_for):
                add(part)
            if not token_for or isinstance(value, tuple):
                del entered[id(value)]
            hasher.update(b")")

    add(value)
    return hasher.hexdigest()


def is_dense(tensor: torch.Tensor) -> bool:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta:
        return False
    cls = type(tensor)
    return cls is torch.Tensor or not (torch.nn.parameter.is_lazy(tensor) or is_wrapper(cls))


def is_wrapper(cls: Any) -> bool:
    """Whether this class of tensors keeps its numbers in other tensors, as a quantised one does."""
    has_own_dispatch = cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return has_own_dispatch and not sharded.is_sharded_class(cls)


def _parts(value: Any, token_for: Callable[[Any], Any] | None) -> Any:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, set | frozenset):
        return sorted(content_hash(item, token_for) for item in value)
    if isinstance(value, torch.Tensor):
        if value.is_nested:
            return value.unbind()
        if is_wrapper(type(value)):
            return [vars(value)]
        return [] if value.layout == torch.strided else [value.to_dense()]
    if is_generator(value):
        return [get_state(value)]
    if isinstance(value, _NAMED_TYPES):
        return [value.__name__]
    if isinstance(value, partial):  # whose pickle changes when its __dict__ is first looked at
        return [value.func, value.args, value.keywords]
    if isinstance(value, PurePath):
        return []  # paths may change
    try:
        # What pickle would store: the arguments, the state, and any list and dict items.
        reduced = value.__reduce_ex__(4)
    except Exception:
        return [getattr(value, "__dict__", None)]
    if isinstance(reduced, str):
        return [reduced]
    return [*reduced[1:3], *(list(items or ()) for items in reduced[3:5])]
