"""Keeps autocast from holding a 16-bit copy of the whole model until the backward pass."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor


def remade_for_backward(is_gathered_weight: Callable[[Any], bool]) -> AbstractContextManager[Any]:
    """In here autograd keeps no cast of such a weight, and casts it again when it needs that."""
    if torch._C._autograd._top_saved_tensors_default_hooks(False) is not None:
        return nullcontext()  # activation checkpointing has hooks of its own, which keep nothing

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        weight, dtype = _source_of(tensor if tensor._base is None else tensor._base), tensor.dtype
        if is_gathered_weight(weight) and tensor._version == 0:
            place = tensor.shape, tensor.stride(), tensor.storage_offset()
            return lambda: weight.detach().to(dtype).as_strided(*place)
        kept, version = tensor.detach(), tensor._version

        def unpack() -> Tensor:
            if kept._version != version:  # autograd leaves this check to the hooks
                raise RuntimeError("a tensor that the backward pass needs was changed in place")
            return kept

        return unpack

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack())


def _source_of(cast: Tensor) -> Any:
    node = cast.grad_fn
    if node is None or node.name() != "ToCopyBackward0":
        return None
    return getattr(node.next_functions[0][0], "variable", None)
