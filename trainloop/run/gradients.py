"""Clipping and clearing gradients, whether they are dense, sparse or sharded."""

from collections.abc import Iterable

from torch import Tensor, nn
from torch.optim import Optimizer

from trainloop import sharded
from trainloop.parallel.single import Parallel
from trainloop.tracking.optimizers import parameters_of


def clip_gradients(
    optimizer: Optimizer, max_norm: float | None, parallel: Parallel
) -> Tensor | None:
    """Returns the gradients' norm before clipping, or None if there are no gradients."""
    parameters = parameters_of(optimizer)
    if not (gradients := gradients_of(parameters)):
        return None
    norm = parallel.norm(parameters, gradients)
    if max_norm is not None:
        nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
        for parameter in parameters:
            _values_of(parameter)  # torch leaves a sparse one marked as not coalesced
    return norm


def gradients_of(parameters: list[Tensor]) -> list[Tensor]:
    """The numbers that this process holds of them, which can be changed in place."""
    return [one for one in map(_values_of, parameters) if one is not None]


def _values_of(parameter: Tensor) -> Tensor | None:
    gradient = parameter.grad
    if gradient is None or not gradient.is_sparse:
        return sharded.own_part(gradient)
    parameter.grad = gradient.coalesce()
    return parameter.grad._values()


def clear_gradients(parameters: Iterable[Tensor]) -> None:
    for parameter in parameters:
        parameter.grad = None
