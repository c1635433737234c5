"""From the outputs of `eval_step` to metrics that do not depend on the number of processes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainloop.data.batches import map_tensors
from trainloop.errors import UsageError, suggest
from trainloop.parallel import processes


class BatchOutput(NamedTuple):
    """What `eval_step` returned for the batch with this number and weight."""

    number: int
    weight: float
    values: Mapping[str, Any]


def keep(number: int, weight: float, values: Mapping[str, Any]) -> BatchOutput:
    """On the host, so that a long evaluation does not fill the device."""
    return BatchOutput(number, weight, map_tensors(dict(values), _own_copy))


def _own_copy(tensor: Tensor) -> Tensor:
    # A slice such as logits[:, 0] would keep all of its base alive, and NumPy has no bfloat16.
    is_half = tensor.is_floating_point() and tensor.itemsize < 4
    return tensor.detach().to("cpu", torch.float32 if is_half else tensor.dtype, copy=True)


def gather(own: list[BatchOutput]) -> list[BatchOutput]:
    """Those of all processes, in the order of the batches."""
    outputs = [output for part in processes.gather(own) for output in part]
    return sorted(outputs, key=lambda output: output.number)


def join(outputs: list[BatchOutput], are_sums: bool = False) -> dict[str, Any]:
    """Single numbers become weighted means, or else add up. All else is joined by the sample."""
    by_name: dict[str, list[tuple[float, Any]]] = {}
    for output in outputs:
        for name, value in output.values.items():
            by_name.setdefault(name, []).append((output.weight, value))
    if are_sums:
        return {name: sum(float(v) for _, v in weighted) for name, weighted in by_name.items()}
    return {name: _join(weighted) for name, weighted in by_name.items()}


def _join(weighted: list[tuple[float, Any]]) -> Any:
    values = [value for _, value in weighted]
    if isinstance(values[0], Mapping):
        return {key: _join([(w, value[key]) for w, value in weighted]) for key in values[0]}
    if isinstance(values[0], str):
        return values
    if all(map(_is_single_number, values)):
        total = sum(weight for weight, _ in weighted)
        if not total:
            return float("nan")
        return sum(weight * float(value) for weight, value in weighted if weight) / total
    # The user's squeeze() leaves a last batch of one sample without a dimension to join along.
    values = [value.reshape(1) if getattr(value, "ndim", 1) == 0 else value for value in values]
    if isinstance(values[0], Tensor | np.ndarray) and len({v.shape[1:] for v in values}) == 1:
        return torch.cat(values) if isinstance(values[0], Tensor) else np.concatenate(values)
    return [sample for value in values for sample in value]


def _is_single_number(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "ndim", None) == 0


def single_numbers(outputs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in outputs.items() if _is_single_number(value)}


def as_numbers(metrics: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    for name, value in metrics.items():
        if not _is_single_number(value):
            raise UsageError(f"the metric {name!r} is not a number: reduce it in eval_metrics")
    return {f"{prefix}{name}": float(value) for name, value in metrics.items()}


def monitored(metrics: Mapping[str, float], monitor: str) -> float:
    if (name := find_monitored(metrics, monitor)) is None:
        name = monitor.removeprefix("eval/")
        raise UsageError(f"train.monitor: there is no metric {name}. {suggest(name, metrics)}")
    return metrics[name]


def find_monitored(metrics: Mapping[str, float], monitor: str) -> str | None:
    """Its name among the metrics. The logs call `loss` "eval/loss", so that name works too."""
    return next(
        (name for name in (monitor, monitor.removeprefix("eval/")) if name in metrics), None
    )
