"""Tensors, NumPy arrays and generators: what changes in place, with no trace in its holder."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainloop import rng, sharded
from trainloop.hashing import content_hash, is_dense

# The names that safetensors has for the types that it can hold.
DTYPE_NAMES = {
    torch.bool: "BOOL",
    torch.bfloat16: "BF16",
    torch.complex64: "C64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    **{getattr(torch, f"float{bits}"): f"F{bits}" for bits in (16, 32, 64)},
    **{getattr(torch, f"int{bits}"): f"I{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): f"U{bits}" for bits in (8, 16, 32, 64)},
}
_SAMPLED_ELEMENTS = 4096


def why_unstorable(value: Any) -> str | None:
    if isinstance(value, np.ndarray):
        return "it is an array of Python objects" if value.dtype.hasobject else None
    if not (sharded.is_on_every_process(value) or sharded.is_by_rows(value)):
        return "it is computed from sharded weights, and needs `.full_tensor()` to be whole"
    is_known = value.dtype in DTYPE_NAMES or value.dtype is torch.complex128
    if is_known and (is_dense(value) or value.is_sparse):
        return None
    return f"safetensors cannot hold this tensor ({value.dtype}, {value.layout})"


def size_of(value: Any) -> int:
    return 0 if isinstance(value, Tensor) and not is_dense(value) else value.nbytes


def version_of(value: Any) -> int:
    """It counts a tensor's edits in place, except those through `.data` or NumPy."""
    return value._version if isinstance(value, Tensor) and not value.is_inference() else 0


def hash_of(value: Any) -> str:
    return content_hash(value.detach() if isinstance(value, Tensor) else value)


def hash_of_sample(value: Any) -> str:
    """The hash of evenly spaced elements, for an array that is too large to read whole."""
    value = sharded.own_part(value)
    count = value.numel() if isinstance(value, Tensor) else value.size
    if count <= _SAMPLED_ELEMENTS or size_of(value) == 0:
        return hash_of(value)
    places = np.unravel_index(np.arange(0, count, count // _SAMPLED_ELEMENTS), value.shape)
    return hash_of(value[places])


def copy_of(value: Any) -> Any:
    """On the host, and with no graph. Of a sharded tensor, this process's rows."""
    if isinstance(value, Tensor):
        return sharded.own_part(value).detach().to("cpu", copy=True)
    return value.copy(order="K") if isinstance(value, np.ndarray) else copy.deepcopy(value)


@torch.no_grad()
def overwrite(target: Any, content: Any) -> None:
    """In place, since optimizers and other attributes may refer to the same object."""
    if rng.is_generator(target):
        rng.continue_from(target, content)
    elif isinstance(target, np.ndarray):
        if target.shape != content.shape:
            target.resize(content.shape, refcheck=False)
        if target.flags.writeable:
            target[...] = content
    elif sharded.is_sharded(target):
        Tensor.copy_(*sharded.fitted(target, content))
    elif (target.shape, target.dtype) != (content.shape, content.dtype):
        target.data = content.to(target.device, copy=True)
    elif hash_of(target) != hash_of(content):  # a constant may be expanded, and must not be written
        with torch.inference_mode(target.is_inference()), torch.no_grad():
            target.copy_(content)
