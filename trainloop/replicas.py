"""Keeps the copies of a model on several processes equal.

Gradients are summed after the backward pass, in buckets whose layout depends on the parameters
alone. DistributedDataParallel regroups its buckets after the first iteration, which changes the
order of additions: a resumed process then rounds differently from one that kept running.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainloop import distributed
from trainloop.errors import UsageError

_BUCKET_BYTES = 64 * 2**20
_SPARSE = 2**20  # outweighs any number of dense gradients in a sum of flags


def refuse_sharded(name: str, module: nn.Module) -> None:
    kinds = {type(part).__name__ for part in (*module.modules(), *module.parameters())}
    if sharded := kinds & {"DTensor", "FullyShardedDataParallel", "ShardedTensor"}:
        raise UsageError(
            f"{name} is sharded ({sharded.pop()}), and a checkpoint would hold only a part of it. "
            "Pass the whole model: trainloop keeps a copy on each process."
        )


def copy_from_main(tensors: Iterable[Tensor]) -> None:
    _exchange(list(tensors), lambda flat: dist.broadcast(flat, 0, async_op=True))


def sum_gradients(parameters: Sequence[Tensor]) -> None:
    """A parameter that no process used keeps no gradient, as on one process."""
    flags = [0 if p.grad is None else _SPARSE if p.grad.is_sparse else 1 for p in parameters]
    uses = distributed.total(flags)
    used = [(p, count) for p, count in zip(parameters, uses, strict=True) if count]
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p, _ in used]
    _exchange(gradients, lambda flat: dist.all_reduce(flat, async_op=True))
    for (parameter, count), gradient in zip(used, gradients, strict=True):
        parameter.grad = gradient.to_sparse(1) if count >= _SPARSE else gradient


@torch.no_grad()
def _exchange(tensors: list[Tensor], start: Callable[[Tensor], dist.Work]) -> None:
    running = []
    for bucket in _buckets(tensors):
        flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
        running.append((bucket, flat, start(flat)))
        if len(running) > 1:  # two in flight hide the copies and bound the extra memory
            _finish(*running.pop(0))
    for exchange in running:
        _finish(*exchange)


def _finish(bucket: list[Tensor], flat: Tensor, work: dist.Work) -> None:
    work.wait()
    pieces = flat.split([tensor.numel() for tensor in bucket])
    torch._foreach_copy_(bucket, [p.view_as(t) for p, t in zip(pieces, bucket, strict=True)])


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
