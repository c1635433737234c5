"""Gathers the outputs of an evaluation so that they do not depend on the number of processes."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from trainloop import distributed
from trainloop.data.batches import map_tensors
from trainloop.errors import UsageError, suggest


class BatchOutput(NamedTuple):
    number: int
    weight: float
    values: Mapping[str, Any]


@contextmanager
def eval_mode(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Afterwards each layer has its own mode back, so a pinned BatchNorm stays pinned."""
    modules = list(modules)
    modes = [(layer, layer.training) for module in modules for layer in module.modules()]
    for module in modules:
        module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        # Parents come first, and `train` may do more than set a flag.
        for layer, training in modes:
            if layer.training != training:
                layer.train(training)


def keep(number: int, weight: float, values: Mapping[str, Any]) -> BatchOutput:
    return BatchOutput(number, weight, map_tensors(dict(values), _own_copy))


def _own_copy(tensor: Tensor) -> Tensor:
    # A slice such as logits[:, 0] would keep all of its base alive, and NumPy has no bfloat16.
    is_half = tensor.is_floating_point() and tensor.itemsize < 4
    return tensor.detach().to(torch.float32 if is_half else tensor.dtype, copy=True)


def combine(own: list[BatchOutput]) -> dict[str, Any]:
    """Scalars become weighted means. Everything else is joined in the order of the batches."""
    own = [output._replace(values=map_tensors(output.values, Tensor.cpu)) for output in own]
    outputs = [output for part in distributed.gather(own) for output in part]
    outputs.sort(key=lambda output: output.number)
    names = dict.fromkeys(name for output in outputs for name in output.values)
    return {
        name: _join([(o.weight, o.values[name]) for o in outputs if name in o.values])
        for name in names
    }


def _join(weighted: list[tuple[float, Any]]) -> Any:
    values = [value for _, value in weighted]
    if isinstance(values[0], Mapping):
        return {key: _join([(w, value[key]) for w, value in weighted]) for key in values[0]}
    if isinstance(values[0], str):
        return values
    if all(map(is_scalar, values)):
        total = sum(weight for weight, _ in weighted)
        return sum(w * float(v) for w, v in weighted if w) / total if total else float("nan")
    # squeeze() turns a last batch of one sample into a scalar.
    values = [value.reshape(1) if getattr(value, "ndim", 1) == 0 else value for value in values]
    if isinstance(values[0], Tensor | np.ndarray) and len({v.shape[1:] for v in values}) == 1:
        return torch.cat(values) if isinstance(values[0], Tensor) else np.concatenate(values)
    return [sample for value in values for sample in value]


def is_scalar(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "ndim", None) == 0


def as_numbers(metrics: Mapping[str, Any], prefix: str) -> dict[str, float]:
    for name, value in metrics.items():
        if not is_scalar(value):
            raise UsageError(f"the metric {name!r} is not a number: reduce it in eval_metrics")
    return {f"{prefix}{name}": float(value) for name, value in metrics.items()}


def monitored(metrics: Mapping[str, float], monitor: str) -> float:
    """The logs call `loss` "eval/loss", so that name works too."""
    name = monitor if monitor in metrics else monitor.removeprefix("eval/")
    if name not in metrics:
        raise UsageError(f"train.monitor: there is no metric {name}. {suggest(name, metrics)}")
    return metrics[name]
