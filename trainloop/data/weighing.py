"""A batch's weight: the number that its mean loss was divided by.

With it, the mean over several batches is the loss of one large batch. `loss_probe.py` finds the
rule that a run's loss follows, and this file applies it on the host.
"""

import operator
from collections.abc import Mapping
from typing import Any, Literal, NotRequired, TypedDict

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from trainloop.data.batches import count_samples, is_pair, members_of
from trainloop.tracking.arrays import version_of

IGNORED_LABEL = -100
TESTS = ("eq", "ne", "gt", "ge", "lt", "le")
# A slice that drops entries at the ends: its axis, counted from the last, its start and its stop.
Cut = tuple[int, int, int | None]
SKIPPING_FIRST: Cut = (-1, 1, None)
# With class weights, these losses divide by the sum of the labels' weights and not by their count.
_CLASS_WEIGHTED = ("CrossEntropyLoss", "NLLLoss", "cross_entropy", "nll_loss")
# For class weights on a device: their version, and their values at that version.
_host_copies: Any = WeakIdKeyDictionary()


class Labels(TypedDict):
    """Which entries of a batch the loss counts."""

    # The keys, positions and attributes that lead to their tensor.
    path: list[str | int]
    # One of `TESTS`, by which an entry is compared with `number`. Or "sum", or "rows".
    test: str
    number: int
    # A `Cut`, as for a model that predicts the next token and so never the first.
    cut: list[Any] | None
    class_weights: Any


class Weighing(TypedDict):
    """A run's rule, as a manifest holds it."""

    # "unmeasured" is "usual" where there was no need to look. Under "sum", batches add up.
    kind: Literal["unmeasured", "usual", "samples", "sum", "labels"]
    labels: NotRequired[Labels]


def kind_of(weighing: Weighing | None) -> str:
    return weighing["kind"] if weighing else "unmeasured"


def weight_of(batch: Any, weighing: Weighing | None, loss_fn: Any) -> float:
    kind = kind_of(weighing)
    if weighing and kind == "labels":
        tensor = batch
        for key in weighing["labels"]["path"]:
            tensor = members_of(tensor).get(key)
        if isinstance(tensor, Tensor):  # a batch of another task may lack it
            return count(tensor, weighing["labels"])
    if kind == "samples" or (tensor := usual_labels(batch)) is None:
        return count_samples(batch)
    ignored, class_weights = options_of(loss_fn)
    if class_weights is None and tensor.ndim == 1:  # NumPy would add 2% to a tiny model's step
        listed = tensor.tolist()
        return len(listed) - listed.count(ignored)
    rule = Labels(path=[], test="ne", number=ignored, cut=None, class_weights=class_weights)
    return count(tensor, rule)


def count(tensor: Tensor, labels: Labels) -> float:
    if labels["test"] == "rows":
        return len(tensor)
    if labels["cut"]:
        axis, start, stop = labels["cut"]
        tensor = tensor.movedim(axis, 0)[start:stop]
    values = (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True)
    if labels["test"] == "sum":
        return float(values.sum(dtype=np.float64))
    is_counted = getattr(operator, labels["test"])(values, labels["number"])
    if labels["class_weights"] is None:
        return int(np.count_nonzero(is_counted))
    return float(np.asarray(labels["class_weights"])[values[is_counted]].sum())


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
