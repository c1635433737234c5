"""What can be said of a batch without knowing the model."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainloop.errors import UsageError

IGNORED_LABEL = -100
# Each step checks against these several times, and the check against Mapping alone is slow.
_MAPPINGS = (dict, Mapping)
_HOST = torch.device("cpu")
# With class weights, these losses divide by the sum of the labels' weights and not by their count.
_CLASS_WEIGHTED = ("CrossEntropyLoss", "NLLLoss", "cross_entropy", "nll_loss")


def map_tensors(value: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """The same structure with `function` applied to each tensor."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, _MAPPINGS):
        mapped = copy.copy(value) if isinstance(value, MutableMapping) else {}
        mapped.update({key: map_tensors(item, function) for key, item in value.items()})
        return mapped
    if isinstance(value, list | tuple):
        items = [map_tensors(item, function) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            mapped_field = map_tensors(getattr(value, field.name), function)
            object.__setattr__(record, field.name, mapped_field)
        return record
    return value


def to_device(batch: Any, device: torch.device) -> Any:
    if device == _HOST:
        return batch
    if hasattr(batch, "to") and not isinstance(batch, Tensor | Mapping):
        return batch.to(device)  # a batch type of its own, such as a graph
    return map_tensors(batch, lambda t: t.to(device, non_blocking=device.type == "cuda"))


def count_samples(batch: Any) -> int:
    """The first dimension of the batch's first array, or else its length."""
    if (array := _first_array(batch)) is not None:
        return array.shape[0]
    if isinstance(batch, _MAPPINGS):
        batch = next(iter(batch.values()), ())
    return len(batch) if isinstance(batch, list | tuple) else 1


def _first_array(value: Any) -> Any:
    if getattr(value, "ndim", 0):
        return value
    items: Any = ()
    if isinstance(value, (list, tuple)):
        items = value
    elif isinstance(value, _MAPPINGS):
        items = value.values()
    elif dataclasses.is_dataclass(value):
        items = [getattr(value, field.name) for field in dataclasses.fields(value)]
    for item in items:
        if (array := _first_array(item)) is not None:
            return array
    return None


def is_pair(batch: Any) -> bool:
    return isinstance(batch, (list, tuple)) and len(batch) == 2


def default_weight(model: Any, loss_fn: Any, batch: Any) -> float:
    """The denominator of the batch's mean loss: its labelled tokens, or its samples."""
    is_mapping, labels = isinstance(batch, _MAPPINGS), None
    if is_mapping:
        labels = batch.get("labels")
    elif is_pair(batch):
        labels = batch[1]
    if not isinstance(labels, Tensor) or labels.dtype != torch.int64 or labels.ndim == 0:
        return count_samples(batch)
    if is_mapping and labels.ndim > 1 and _is_causal(model):
        labels = labels[..., 1:]  # the first is never predicted
    # A partial has its options as keywords, and a module as attributes and buffers.
    options = getattr(loss_fn, "keywords", None) or getattr(loss_fn, "__dict__", {})
    ignored = options.get("ignore_index", IGNORED_LABEL)
    class_weights = options.get("_buffers", options).get("weight")
    if class_weights is None and labels.ndim == 1:  # NumPy would add 2% to a tiny model's step
        listed = labels.tolist()
        return len(listed) - listed.count(ignored)
    values = labels.numpy(force=True)
    counted = values != ignored
    if class_weights is not None and _name_of(loss_fn) in _CLASS_WEIGHTED:
        return float(class_weights.numpy(force=True)[values[counted]].sum())
    return int(np.count_nonzero(counted))


def _name_of(loss_fn: Any) -> str:
    return getattr(getattr(loss_fn, "func", loss_fn), "__name__", type(loss_fn).__name__)


def _is_causal(model: Any) -> bool:
    """Whether this is, or wraps, one of transformers' left-to-right language models."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    classes = type(getattr(base, "_orig_mod", base)).__mro__
    return any(kind.__name__.endswith(("ForCausalLM", "LMHeadModel")) for kind in classes)


def default_loss(model: Any, loss_fn: Any, batch: Any) -> Tensor:
    if is_pair(batch) and loss_fn is not None:
        return loss_fn(model(batch[0]), batch[1])
    if isinstance(batch, _MAPPINGS):
        output = model(**batch)
        if isinstance(output, _MAPPINGS):
            loss = output.get("loss")
        else:
            loss = getattr(output, "loss", output)
        if isinstance(loss, Tensor) and loss.numel() == 1:
            return loss
    raise UsageError(
        f"there is no loss for this batch (a {type(batch).__name__}). Pass loss_fn for (inputs, "
        "targets) pairs, have the model return a `loss` for dict batches, or override compute_loss."
    )
