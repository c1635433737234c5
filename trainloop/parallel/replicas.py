"""A whole copy of the model on each process."""

from collections.abc import Iterable, Iterator, Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors
from torch.nn.parameter import is_lazy

from trainloop.errors import UsageError
from trainloop.parallel import processes
from trainloop.parallel.single import Parallel

_BUCKET_BYTES = 25 * 2**20
# Each process reports one of these for each parameter. Their sum still shows a sparse gradient.
_UNUSED, _DENSE, _SPARSE = 0, 1, 2**20


class Replicas(Parallel):
    """Sums the gradients in buckets whose layout depends on the parameters alone.

    DistributedDataParallel regroups its buckets after the first iteration, which changes the order
    of additions. A resumed process then rounds differently from one that kept running.
    """

    exchanges_gradients = True

    def __init__(self) -> None:
        self._with_buffers: list[nn.Module] = []

    def prepare(self, modules: Mapping[str, nn.Module], parameters: list[Tensor]) -> None:
        super().prepare(modules, parameters)
        if any(map(is_lazy, parameters)):
            raise UsageError("run a lazy module once before fit, so that all processes share it")
        # A module without parameters, such as a metric, keeps buffers of its own on each process.
        models = [module for module in modules.values() if list(module.parameters())]
        self._with_buffers = models if _buffers_of(models) else []
        _copy_from_main(parameters + _buffers_of(models))

    def share_buffers(self) -> None:
        # Listed anew each time, since a step may replace a buffer.
        _copy_from_main(_buffers_of(self._with_buffers))

    def split_gradients(self, parameters: list[Tensor]) -> None:
        if not processes.is_main():
            for parameter in parameters:
                parameter.grad = None

    def mean(self, own: Tensor, own_weight: float, total_weight: float) -> Tensor:
        total = own.double() * own_weight
        dist.all_reduce(total)
        return total / (total_weight or 1)

    @torch.no_grad()
    def sum_gradients(self, parameters: list[Tensor]) -> None:
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        wait_for_uses = processes.start_total([_use_of(parameter) for parameter in trained])
        running = []
        for bucket in _buckets(trained):
            own = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in bucket]
            flat = _flatten_dense_tensors(own)
            running.append(dist.all_reduce(flat, async_op=True))
            # The bucket takes the place of the gradients, so they are in memory only once.
            for parameter, view in zip(bucket, _unflatten_dense_tensors(flat, bucket), strict=True):
                parameter.grad = view
        for work in running:
            work.wait()

        # Give each gradient the form that it would have on one process.
        for parameter, uses in zip(trained, wait_for_uses(), strict=True):
            assert parameter.grad is not None
            if uses == _UNUSED:
                parameter.grad = None
            elif uses >= _SPARSE:
                parameter.grad = parameter.grad.to_sparse(1)
            elif not parameter.is_contiguous():  # a fused optimizer needs the parameter's layout
                parameter.grad = torch.empty_like(parameter).copy_(parameter.grad)


def _use_of(parameter: Tensor) -> int:
    if parameter.grad is None:
        return _UNUSED
    return _SPARSE if parameter.grad.is_sparse else _DENSE


def _buffers_of(modules: Iterable[nn.Module]) -> list[Tensor]:
    return list({id(buffer): buffer for module in modules for buffer in module.buffers()}.values())


@torch.no_grad()
def _copy_from_main(tensors: list[Tensor]) -> None:
    for bucket in _buckets(tensors):
        flat = _flatten_dense_tensors(bucket)
        dist.broadcast(flat, 0)
        torch._foreach_copy_(bucket, _unflatten_dense_tensors(flat, bucket))


def _buckets(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    """Runs of tensors of one dtype and device, each to be sent as one message."""
    for form in dict.fromkeys((tensor.dtype, tensor.device) for tensor in tensors):
        bucket: list[Tensor] = []
        filled = 0
        for tensor in (tensor for tensor in tensors if (tensor.dtype, tensor.device) == form):
            if bucket and filled + tensor.nbytes > _BUCKET_BYTES:
                yield bucket
                bucket, filled = [], 0
            bucket.append(tensor)
            filled += tensor.nbytes
        yield bucket
