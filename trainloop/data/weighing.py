"""A batch's weight: the number that its mean loss was divided by.

With it, the mean over several batches is the loss of one large batch. `loss_probe.py` finds the
rule that a run's loss follows, and this file applies it on the host.
"""

from collections.abc import Mapping
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from trainloop.data.batches import count_samples, is_pair, members_of
from trainloop.tracking.arrays import version_of

IGNORED_LABEL = -100
# With class weights, these losses divide by the sum of the labels' weights and not by their count.
_CLASS_WEIGHTED = ("CrossEntropyLoss", "NLLLoss", "cross_entropy", "nll_loss")
# For class weights on a device: their version, and their values at that version.
_host_copies: Any = WeakIdKeyDictionary()


class Labels(TypedDict):
    """Which entries of a batch the loss counts."""

    # The keys, positions and attributes that lead to their tensor.
    path: list[str | int]
    # The value that does not count. None counts the tensor's rows.
    ignored: int | None
    # A model that predicts the next token never predicts the first.
    skips_first: bool
    class_weights: list[float] | None


class Weighing(TypedDict, total=False):
    """What a probe has found, as a manifest holds it. It is empty where none was needed."""

    # With neither of these two, a batch has its usual weight.
    labels: Labels
    counts_samples: bool
    # The loss is a sum, so the losses of batches add up.
    is_sum: bool


def is_sum(weighing: Weighing | None) -> bool:
    return weighing is not None and weighing.get("is_sum", False)


def weight_of(batch: Any, weighing: Weighing | None, loss_fn: Any) -> float:
    if weighing and weighing.get("counts_samples"):
        return count_samples(batch)
    if weighing and (labels := weighing.get("labels")):
        tensor = batch
        for key in labels["path"]:
            tensor = members_of(tensor).get(key)
        if isinstance(tensor, Tensor):  # a batch of another task may lack it
            return count(tensor, labels["ignored"], labels["skips_first"], labels["class_weights"])
    if (tensor := usual_labels(batch)) is None:
        return count_samples(batch)
    ignored, class_weights = options_of(loss_fn)
    return count(tensor, ignored, False, class_weights)


def count(labels: Tensor, ignored: int | None, skips_first: bool, class_weights: Any) -> float:
    if ignored is None:
        return len(labels)
    if skips_first:
        labels = labels[..., 1:]
    if class_weights is None and labels.ndim == 1:  # NumPy would add 2% to a tiny model's step
        listed = labels.tolist()
        return len(listed) - listed.count(ignored)
    values = (labels.float() if labels.is_floating_point() else labels).numpy(force=True)
    if class_weights is None:
        return int(np.count_nonzero(values != ignored))
    return float(np.asarray(class_weights)[values[values != ignored]].sum())


def usual_labels(batch: Any) -> Tensor | None:
    """The class numbers in a batch's `labels`, or in the second of a pair."""
    if is_pair(batch):
        labels = batch[1]
    elif isinstance(batch, (dict, Mapping)):
        labels = batch.get("labels")
    else:
        labels = getattr(batch, "labels", None)
    is_of_classes = isinstance(labels, Tensor) and labels.dtype == torch.int64 and labels.ndim > 0
    return labels if is_of_classes else None


def options_of(loss_fn: Any) -> tuple[int, np.ndarray | None]:
    """The label that one of torch's losses ignores, and its class weights."""
    # A partial has its options as keywords, and a module as attributes and buffers.
    options = getattr(loss_fn, "keywords", None) or getattr(loss_fn, "__dict__", {})
    ignored = options.get("ignore_index", IGNORED_LABEL)
    weights = options.get("_buffers", options).get("weight")
    if weights is None:
        return ignored, None
    name = getattr(getattr(loss_fn, "func", loss_fn), "__name__", type(loss_fn).__name__)
    return ignored, _on_host(weights) if name in _CLASS_WEIGHTED else None


def _on_host(weights: Tensor) -> np.ndarray:
    """Copied only when they change, since a copy makes the host wait for the device."""
    if weights.is_cpu:
        return weights.numpy(force=True)
    if _host_copies.get(weights, [None])[0] != version_of(weights):
        _host_copies[weights] = version_of(weights), weights.numpy(force=True)
    return _host_copies[weights][1]
