"""Evaluation data that would give no score, or a false one, named before training."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from torch.utils.data import Subset

from trainloop import rng
from trainloop.config import TrainConfig
from trainloop.data.source import Source
from trainloop.errors import UsageError
from trainloop.hashing import content_hash
from trainloop.reporting.console import say
from trainloop.run.plan import Plan

_SAMPLES_COMPARED = 4


def check(sources: Mapping[str, Source], training: Source, config: TrainConfig, plan: Plan) -> None:
    """`sources` have been identified, and go by the prefix of their metrics."""
    every = config.eval_every_steps or training.steps_per_epoch(plan.batches_per_step)
    if every and plan.total_steps:
        is_read_again = plan.total_steps > every
    else:
        is_read_again = not config.max_steps and (config.epochs != 1 or every is not None)
    for prefix, source in sources.items():
        name = f"eval_loader[{prefix.removesuffix('/')!r}]" if prefix else "eval_loader"
        if source.holds_iterator and is_read_again and not source.starts_anew():
            raise UsageError(
                f"{name} is or holds an iterator, which can be read only once. Pass something that "
                "starts anew on each iter(), such as a list or a DataLoader. To evaluate only a "
                "part of it, set train.eval_batches."
            )
        if source.length is None and config.eval_batches is None:
            say(f"The {name} has no length. If it is endless, set train.eval_batches.")
        if plan.is_first_start:
            _check_split(name, training.dataset, source.dataset)


def _check_split(name: str, training: Any, evaluation: Any) -> None:
    """One that lies wholly within the other is meant, as for a score on training samples."""
    if not (isinstance(training, Subset) and isinstance(evaluation, Subset)):
        return
    (whole, trained), (other, scored) = _unwrapped(training), _unwrapped(evaluation)
    shared = np.intersect1d(trained, scored, assume_unique=True)
    if 0 < len(shared) < min(len(trained), len(scored)) and _are_alike(whole, other, shared):
        raise UsageError(
            f"{len(shared)} of the {len(scored)} samples of {name} are training samples too, so "
            "its score would be too good. Split the dataset once, or give each call of "
            "random_split a generator with the same seed."
        )


def _unwrapped(dataset: Any) -> tuple[Any, np.ndarray]:
    """The dataset inside all subsets, and the distinct indices of it that they choose."""
    indices = np.asarray(dataset.indices)
    while isinstance(dataset := dataset.dataset, Subset):
        indices = np.asarray(dataset.indices)[indices]
    return dataset, np.unique(indices)


def _are_alike(dataset: Any, other: Any, indices: np.ndarray) -> bool:
    """A recipe builds a dataset anew for each loader, so two objects may be the same data."""
    if dataset is other:
        return True
    with suppress(Exception), rng.keep_globals():
        return (type(dataset), len(dataset)) == (type(other), len(other)) and all(
            content_hash(dataset[index]) == content_hash(other[index])
            for index in indices[:_SAMPLES_COMPARED].tolist()
        )
    return False
