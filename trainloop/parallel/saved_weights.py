"""What autograd keeps of a sharded model for the backward pass."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainloop.parallel.unit import Unit


def gathered_on_demand(units: Mapping[int, Unit]) -> torch.autograd.graph.saved_tensors_hooks:
    """In here, a backward pass gathers each weight that it needs, however it has come to it.

    FSDP2 does so only on the way through a unit's output, which a gradient penalty or a loss that a
    block keeps for itself does not take. autocast's copy of a weight is dropped and made again, or
    those would add up to the whole model. `units` are by the storage of their gathered weights.
    """

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        weight = _source_of_cast(tensor if tensor._base is None else tensor._base)
        if tensor._version == 0 and (owner := holder_of(weight, units)):
            dtype, place = tensor.dtype, (tensor.shape, tensor.stride(), tensor.storage_offset())

            def cast_again() -> Tensor:
                owner.gather()
                return weight.detach().to(dtype).as_strided(*place)

            return cast_again
        kept, version, unit = tensor.detach(), tensor._version, holder_of(tensor, units)

        def unpack() -> Tensor:
            if unit:
                unit.gather()
            elif kept._version != version:  # autograd leaves this check to the hooks
                raise RuntimeError("a tensor that the backward pass needs was changed in place")
            return kept

        return unpack

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack())


def holder_of(tensor: Any, units: Mapping[int, Unit]) -> Unit | None:
    """The unit of which this is a gathered weight, or a view of one."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    return units.get(tensor.untyped_storage()._cdata) if is_plain else None


def _source_of_cast(tensor: Tensor) -> Any:
    node = tensor.grad_fn
    if node is None or node.name() != "ToCopyBackward0":
        return None
    return getattr(node.next_functions[0][0], "variable", None)
