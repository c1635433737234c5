"""Keeps the copies of a model on several processes equal.

Gradients are summed after the backward pass, in buckets whose layout depends on the parameters
alone. DistributedDataParallel regroups its buckets after the first iteration, which changes the
order of additions: a resumed process then rounds differently from one that kept running.
"""

from collections.abc import Iterable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from trainloop import distributed
from trainloop.errors import UsageError

_BUCKET_BYTES = 25 * 2**20
_SPARSE = 2**20  # outweighs any number of dense gradients in a sum of flags


def refuse_sharded(name: str, module: nn.Module) -> None:
    kinds = {type(part).__name__ for part in (*module.modules(), *module.parameters())}
    if sharded := kinds & {"DTensor", "FullyShardedDataParallel", "ShardedTensor"}:
        raise UsageError(
            f"{name} is sharded ({sharded.pop()}), and a checkpoint would hold only a part of it. "
            "Pass the whole model: trainloop keeps a copy on each process."
        )


@torch.no_grad()
def copy_from_main(tensors: Iterable[Tensor]) -> None:
    for bucket in _buckets(list(tensors)):
        dist.broadcast(flat := _flatten_dense_tensors(bucket), 0)
        torch._foreach_copy_(bucket, _unflatten_dense_tensors(flat, bucket))


@torch.no_grad()
def sum_gradients(parameters: Iterable[Tensor]) -> None:
    """A parameter that no process used keeps no gradient, as on one process."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    flags = [0 if p.grad is None else _SPARSE if p.grad.is_sparse else 1 for p in trained]
    wait_for_uses, running = distributed.start_total(flags), []
    for bucket in _buckets(trained):
        own = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in bucket]
        flat = _flatten_dense_tensors(own)
        running.append(dist.all_reduce(flat, async_op=True))
        # The bucket takes the place of the gradients, so they are in memory only once.
        for parameter, summed in zip(bucket, _unflatten_dense_tensors(flat, bucket), strict=True):
            parameter.grad = summed
    for work in running:
        work.wait()
    for parameter, uses in zip(trained, wait_for_uses(), strict=True):
        assert parameter.grad is not None
        if not uses or uses >= _SPARSE:
            parameter.grad = parameter.grad.to_sparse(1) if uses else None
        elif not parameter.is_contiguous():  # a fused optimizer needs the same layout
            parameter.grad = torch.empty_like(parameter).copy_(parameter.grad)


def _buckets(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        bucket: list[Tensor] = []
        filled = 0
        for tensor in (tensor for tensor in tensors if tensor.dtype == dtype):
            if bucket and filled + tensor.nbytes > _BUCKET_BYTES:
                yield bucket
                bucket, filled = [], 0
            bucket.append(tensor)
            filled += tensor.nbytes
        yield bucket
