"""What can be known of a run before it starts: its length, and why it could not work."""

import math
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from torch import nn

from trainloop import distributed
from trainloop.config import TrainConfig
from trainloop.data.source import Source
from trainloop.errors import UsageError
from trainloop.reporting.console import say
from trainloop.state import RunState


def total_steps(config: TrainConfig, data: Source, batches_per_step: int) -> int | None:
    per_epoch = data.steps_per_epoch(batches_per_step)
    by_epochs = None if per_epoch is None or not config.epochs else config.epochs * per_epoch
    return min(
        (steps for steps in (by_epochs, config.max_steps) if steps is not None), default=None
    )


def schedule_length(config: TrainConfig, data: Source, batches_per_step: int) -> int | None:
    """How often the scheduler will be stepped."""
    steps = total_steps(config, data, batches_per_step)
    if config.scheduler_interval == "step":
        return None if steps is None else max(1, steps)
    per_epoch = data.steps_per_epoch(batches_per_step)
    return math.ceil(steps / per_epoch) if steps and per_epoch else config.epochs


def check_data(config: TrainConfig, data: Source, batches_per_step: int) -> None:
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


def check_dealing(
    data: Source,
    size: int,
    modules: Iterable[nn.Module],
    has_custom_step: bool,
    is_first_start: bool,
) -> None:
    """Whether every process can do its part of every update."""
    processes = distributed.size()
    if size < processes and is_first_start or data.shards_itself and size % processes:
        need = "a multiple of" if data.shards_itself else "at least"
        raise UsageError(
            f"train.batches_per_step counts over all processes, so it must be {need} {processes}, "
            f"not {size}"
        )
    is_synced = any(isinstance(one, nn.SyncBatchNorm) for m in modules for one in m.modules())
    if processes == 1 or not (is_synced or has_custom_step):
        return
    sizes = [size]
    if not data.drop_last:
        is_even = len(set(data.shard_lengths)) == 1
        sizes.append(data.length % size if data.length and is_even else 1)
    if any(count % processes if is_synced else 0 < count < processes for count in sizes):
        raise UsageError(
            f"{'SyncBatchNorm' if is_synced else 'a custom train_step'} needs each of the "
            f"{processes} processes to take part in every update, and some update would leave one "
            f"out. Set drop_last=True on the loader, and train.batches_per_step to a multiple of "
            f"{processes}."
        )


def check_space(
    folder: Path, config: TrainConfig, state: RunState, steps: int | None, checkpoint_bytes: int
) -> None:
    """Warn if the checkpoints that are still to come will not fit."""
    steps_left = (steps or state.step) - state.step
    by_steps = steps_left // config.save_every_steps if config.save_every_steps else 0
    by_epochs = (config.epochs or state.epoch) - state.epoch
    by_epochs = by_epochs // config.save_every_epochs if config.save_every_epochs else 0
    count = max(1, by_steps + by_epochs)
    if config.keep_last:  # a new one is written before an old one goes
        count = min(count, config.keep_last + 1 + bool(config.monitor))
    needed, free = count * checkpoint_bytes, shutil.disk_usage(folder).free
    if needed > free:
        say(
            f"Warning: the {count} planned checkpoints need {needed / 1e9:.3g} GB, and {folder} "
            f"has {free / 1e9:.3g} GB free. Set train.keep_last, or save less often."
        )
