"""Tensors whose rows are spread over the processes: torch's DTensor, as FSDP2 lays it out.

torch's module for them is slow to import, so only a run that makes one imports it.
"""

from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# On a tensor of a checkpoint, this attribute says that it was sharded when it was saved.
_WAS_SHARDED = "_trainloop_was_sharded"
# On the parameter that stands in for a shard during a pass, this attribute is that shard.
_SHARD = "_trainloop_shard"


def is_sharded(value: Any) -> bool:
    return is_sharded_class(type(value))


def is_sharded_class(cls: type) -> bool:
    return cls.__name__ == "DTensor"


def own_part(tensor: Any) -> Any:
    """What this process holds of it, which is all of any other tensor."""
    return tensor._local_tensor if is_sharded(tensor) else tensor


def address_of(tensor: Tensor) -> int:
    """That of its memory, which a weight has even on a process that holds none of its rows."""
    return int(own_part(tensor).untyped_storage().data_ptr())


def whole(tensor: Any) -> Any:
    """For a sharded one, all processes must call this."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def is_by_rows(tensor: Any) -> bool:
    """An operation on sharded tensors may also give one that each process has whole, or a sum."""
    return is_sharded(tensor) and bool(tensor.placements[0].is_shard(0))


def is_on_every_process(tensor: Any) -> bool:
    return not is_sharded(tensor) or bool(tensor.placements[0].is_replicate())


def rows_each(tensor: Tensor) -> int:
    """The last processes have fewer, or none."""
    return -(-len(tensor) // dist.get_world_size())


def rows_of(tensor: Tensor, rank: int) -> Tensor:
    each = rows_each(tensor)
    return tensor[rank * each : (rank + 1) * each]


def fitted(target: Any, source: Any) -> tuple[Tensor, Tensor]:
    """This process's part of each, where `source` is whole, sharded alike, or such a part."""
    if is_by_rows(target) and not is_sharded(source) and source.shape == target.shape:
        source = rows_of(source, dist.get_rank())
    return own_part(target), own_part(source)


def spread(tensor: Tensor, device: torch.device) -> Tensor:
    """A sharded copy of a whole tensor, of which only this process's rows are read."""
    from torch.distributed.tensor import DTensor, Shard

    rows = rows_of(tensor.detach(), dist.get_rank())
    own = rows.to(device, copy=True, memory_format=torch.contiguous_format)
    stride = torch.empty(tensor.shape, device="meta").stride()
    placed = mesh(own.device.type), [Shard(0)]
    return DTensor.from_local(own, *placed, shape=tensor.shape, stride=stride)


@cache
def mesh(device_type: str) -> Any:
    from torch.distributed.device_mesh import DeviceMesh

    assert dist.group.WORLD is not None
    return DeviceMesh.from_group(dist.group.WORLD, device_type)


def mark_as_gathered(gathered: Tensor, shard: Tensor) -> None:
    setattr(gathered, _SHARD, shard)


def shard_of(parameter: Tensor) -> Tensor:
    """A layer may keep a gathered parameter, as an LSTM does, whose memory is then freed."""
    return vars(parameter).get(_SHARD, parameter)


def mark_as_saved_sharded(tensor: Tensor) -> None:
    setattr(tensor, _WAS_SHARDED, True)


def was_saved_sharded(tensor: Any) -> bool:
    return hasattr(tensor, _WAS_SHARDED)
