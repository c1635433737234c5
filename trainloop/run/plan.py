"""What is known of a run before its first step: its length, and the settings of its data."""

import math
import shutil
from collections.abc import Iterator
from typing import Any, NamedTuple

from trainloop.checkpoint.folder import RunFolder
from trainloop.config import TrainConfig
from trainloop.data.source import Source
from trainloop.errors import UsageError
from trainloop.parallel import processes
from trainloop.reporting.console import say
from trainloop.run.changes import config_settings
from trainloop.run.opening import Opening
from trainloop.state import RunState


class Plan(NamedTuple):
    """The same on every process. A length is None where the loader does not know its own."""

    is_first_start: bool
    batches_per_step: int
    total_steps: int | None
    total_epochs: int | None
    # An epoch that gets past this batch looks endless.
    overdue_batch: float
    # What a resume compares of the config and the data.
    settings: dict[str, Any]


def make_plan(opening: Opening, state: RunState, data: Source) -> Plan:
    """Look at the data, and settle the run's length."""
    config = opening.config
    # Unless the config says otherwise, a run keeps its batches per step on any number of processes.
    earlier = state.batches_per_step if opening.has_trained else None
    if opening.checkpoint:
        earlier = opening.checkpoint.manifest["state"]["batches_per_step"]
    batches_per_step = config.batches_per_step or earlier or processes.size()

    settings = config_settings(config, batches_per_step)
    settings |= data.identify(is_first_start=earlier is None)
    _check_data(config, data, batches_per_step)
    return Plan(
        is_first_start=earlier is None,
        batches_per_step=batches_per_step,
        total_steps=_total_steps(config, data, batches_per_step),
        total_epochs=run_length(config, data, batches_per_step, "epoch"),
        overdue_batch=2 * data.length if data.length and not config.max_steps else math.inf,
        settings=settings,
    )


def _total_steps(config: TrainConfig, data: Source, batches_per_step: int) -> int | None:
    per_epoch = data.steps_per_epoch(batches_per_step)
    if per_epoch is None or config.epochs is None:
        return config.max_steps
    by_epochs = config.epochs * per_epoch
    return min(by_epochs, config.max_steps) if config.max_steps else by_epochs


def run_length(config: TrainConfig, data: Source, batches_per_step: int, unit: str) -> int | None:
    """The unit is "step" or "epoch"."""
    steps = _total_steps(config, data, batches_per_step)
    if unit == "step":
        return None if steps is None else max(1, steps)
    per_epoch = data.steps_per_epoch(batches_per_step)
    return math.ceil(steps / per_epoch) if steps and per_epoch else config.epochs


def _check_data(config: TrainConfig, data: Source, batches_per_step: int) -> None:
    if data.steps_per_epoch(batches_per_step) == 0 and not data.shards_itself:
        raise UsageError(data.why_empty(batches_per_step))
    if data.holds_iterator and config.epochs != 1:
        if config.epochs and isinstance(data.loader, Iterator):
            raise UsageError(
                f"an iterator can be read only once, and train.epochs is {config.epochs}. Pass "
                "something that starts anew on each iter(), such as a list or an IterableDataset."
            )
        say(
            "Warning: the loader holds an iterator, whose position cannot be saved, so only the "
            "first epoch can resume exactly. Make the iterator inside __iter__."
        )
    if not data.repeats:
        say(
            "Warning: the loader gave other batches the second time under the same seed, so this "
            "run cannot resume exactly. Does it read the clock, or make an unseeded generator?"
        )
    if data.length is None and config.max_steps is None:
        say("The loader has no length. If it is endless, so is this run: set train.max_steps.")
    if data.length is None and data.replays and config.checkpoint_dir is not None:
        say(
            "Note: this stream cannot seek, so each resume replays its epoch so far, and an "
            "endless one the whole run. To avoid that, give it state_dict, load_state_dict and "
            "exact_state_dict = True."
        )


def check_space(
    folder: RunFolder, config: TrainConfig, state: RunState, plan: Plan, checkpoint_bytes: int
) -> None:
    """Warn if the checkpoints that are still to come will not fit."""
    count = 0
    if plan.total_steps and config.save_every_steps:
        count += (plan.total_steps - state.step) // config.save_every_steps
    if plan.total_epochs and config.save_every_epochs:
        count += (plan.total_epochs - state.epoch) // config.save_every_epochs
    count = max(1, count)
    if kept := 1 if folder.is_mirrored else config.keep_last:
        # A new one is written before an old one goes, and the best is kept besides.
        count = min(count, kept + (2 if config.monitor else 1))
    needed, free = count * checkpoint_bytes, shutil.disk_usage(folder.path).free
    if needed > free:
        remedy = (
            "Set train.work_dir"
            if folder.is_mirrored
            else "Set train.keep_last, or save less often"
        )
        say(
            f"Warning: the {count} planned checkpoints need {needed / 1e9:.3g} GB, and "
            f"{folder.path} has {free / 1e9:.3g} GB free. {remedy}."
        )
