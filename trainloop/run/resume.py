"""Brings the state and the data to where a checkpoint was: `read`, `restore`, then `seek`."""

import copy
import re
from collections.abc import Collection
from contextlib import closing
from typing import NamedTuple

import torch

from trainloop.checkpoint import format
from trainloop.checkpoint.folder import Checkpoint
from trainloop.checkpoint.manifest import Manifest
from trainloop.data.source import Position, Source
from trainloop.errors import Interrupted, ResumeError
from trainloop.hashing import content_hash
from trainloop.parallel import processes
from trainloop.reporting.console import Progress, say
from trainloop.reporting.meter import Means, Meter, parse_means
from trainloop.run import format_1
from trainloop.run.changes import Comparison
from trainloop.run.signals import Signals
from trainloop.state import RunState
from trainloop.tracking import settings
from trainloop.tracking.captured import Captured, Edits
from trainloop.tracking.tracker import Tracker

# After a change to one of these, the saved state of the sampler or stream fits no longer.
_OTHER_PIPELINE = ("data.", "loader.sampler", "loader.processes", "loader.num_workers")


class Saved(NamedTuple):
    """A checkpoint that has been read and found usable, as this process sees it."""

    manifest: Manifest
    captured: Captured
    means: Means
    # Whose entries in `captured` this process takes.
    rank: int
    # What each process had for itself, and starts anew since their number has changed.
    started_anew: set[str]


def read(
    checkpoint: Checkpoint, allowed: Collection[str], device: torch.device, for_shards: bool
) -> Saved:
    """Anything that is wrong with the checkpoint is raised here, before any state is touched."""
    # The optimizer keeps its tensors. Shards, or those for a device, come straight from the file.
    can_keep = device.type == "cpu" and not for_shards
    captured = format.read(checkpoint, "copied" if can_keep else "mapped", for_shards)
    manifest = checkpoint.manifest
    before, now = manifest["environment"]["processes"], processes.size()
    with format.malformed_as_damage(checkpoint):
        means = parse_means(manifest["logs"]["means"])
        if before == now:
            return Saved(manifest, captured, means, processes.rank(), set())
        is_old = manifest["format"] == 1
        entries = [
            format_1.per_process_view(o) if is_old else o["trainer"] for o in captured.processes
        ]
        per_process = per_process_names(entries)
    if refused := sorted(name for name in per_process if not settings.is_allowed(name, allowed)):
        raise ResumeError(
            f"{checkpoint} was saved by {before} processes and there are {now} now, but each "
            f"process had its own {', '.join(refused)}. Use {before} again, or start that state "
            f"anew with {settings.as_flags(refused)}."
        )
    return Saved(manifest, captured, means, 0, per_process)


def per_process_names(entries: list[Edits]) -> set[str]:
    """The paths of the attributes on which the processes did not agree."""
    is_alone = len(entries) == 1  # which spares reading its tensors
    first, *others = (
        {(str(slot), is_alone or content_hash(one)) for slot, one in e.items()} for e in entries
    )
    paths = {path for other in others for path, _ in other ^ first}
    # Each process has its own named generators, even where only one process saved them.
    paths |= {path for path, _ in first if settings.is_under(path, ["rng"])}
    return {re.sub(r"((trainer\.)?[^.]+).*", r"\1", path) for path in paths}


def restore(
    saved: Saved,
    comparison: Comparison,
    tracker: Tracker,
    state: RunState,
    data: Source,
    meter: Meter,
) -> None:
    """Take on the saved state. Where a change was allowed, the new value stays."""
    changes, is_old = comparison.changes, saved.manifest["format"] == 1
    old_values = {key: old for key, (old, _) in changes.items()}
    captured, own = saved.captured, saved.captured.of_process(saved.rank)
    if is_old:
        captured, own = format_1.Migration(tracker).upgrade(captured, own)

    # The data comes first, since the Trainer may hold what a curriculum has made.
    if not any(key.startswith(_OTHER_PIPELINE) for key in changes):
        place = copy.deepcopy(own["data"])
        data.load_state_dict(format_1.upgrade_data(place, data) if is_old else place)
    if not comparison.has_other_eval_data:
        tracker.curricula[1].restore(copy.deepcopy(own["eval_data"]))
    variables = captured.globals[saved.rank % len(captured.globals)]
    changed = old_values | dict.fromkeys(saved.started_anew)
    if unused := tracker.restore(captured, own, variables, changed):
        say(f"Note: this program has no {unused[0]}, so its saved value is not used.")
    if is_old:
        format_1.finish(tracker, saved.captured.optimizers, changed)
    meter.load(saved.means)
    state.load_json(copy.deepcopy(saved.manifest["state"]))
    if any(key.startswith(("train.monitor", "train.eval_batches", "eval_")) for key in changes):
        state.forget_scores()
    if comparison.may_change_loss:
        state.weighing = None

    reordering = [key for key in changes if _changes_order(key, data)]
    has_same_readers = {"loader.processes", "loader.num_workers"}.isdisjoint(changes)
    if reordering and has_same_readers and data.keep_place(copy.deepcopy(own["data"])):
        say("The data has changed, and the stream goes on from its saved state.")
    elif reordering == ["loader.batch_size"] and not data.drop_last:
        old_size = old_values["loader.batch_size"]
        _move_to(data.convert_position(state.batch, old_size), data, state)
    elif reordering:
        _move_to(0, data, state)


def _changes_order(key: str, data: Source) -> bool:
    """Whether the saved position in the epoch means something else after a change to `key`."""
    if key == "train.batches_per_step":
        return data.drop_last  # the epoch may then end before the saved position
    if key.startswith("loader.collate_fn"):
        return False
    return key.startswith(("data.", "loader.", "train.seed"))


def _move_to(batch: int, data: Source, state: RunState) -> None:
    data.abandon_epoch()
    if state.is_inside_epoch:
        state.batch = batch
        if batch == 0:
            say(f"The data or its order has changed, so epoch {state.epoch} starts anew.")


def seek(data: Source, state: RunState, signals: Signals, allowed: Collection[str]) -> None:
    """Open the epoch now, so that data that is not where it was is refused before any step."""
    if not state.is_inside_epoch:
        return
    progress, own_problem = Progress("skipped batch", state.batch), None

    def on_skip(done: int) -> None:
        progress.move_to(done * (processes.size() if data.shards_itself else 1))
        # Several processes skip at their own pace, so they could not agree on stopping here.
        if processes.size() == 1 and signals.is_signalled():
            say("Stopped while skipping to the saved position. Nothing has changed.")
            raise Interrupted(signals.exit_status)

    with closing(progress):
        progress.start(0)
        try:
            data.seek(Position.of(state), state.batches_per_step, on_skip)
        except ResumeError as error:
            own_problem = error
    problems = [problem for problem in processes.gather(own_problem) if problem]
    if problems and "data" not in allowed:
        raise problems[0]
    if problems:
        _move_to(0, data, state)
