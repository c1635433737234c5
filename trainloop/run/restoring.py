"""Brings a Trainer and its data to where a checkpoint was."""

import copy
from collections.abc import Collection
from contextlib import closing
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from trainloop import distributed
from trainloop.checkpoint import contents, settings
from trainloop.checkpoint.contents import Contents, join
from trainloop.checkpoint.folder import Checkpoint
from trainloop.checkpoint.origin import Origin
from trainloop.checkpoint.restore import Restore
from trainloop.data.source import Position
from trainloop.errors import Interrupted, ResumeError
from trainloop.hashing import content_hash
from trainloop.reporting.console import Progress, say
from trainloop.reporting.meter import parse_means
from trainloop.run.resuming import Changes

if TYPE_CHECKING:
    from trainloop.run.lifecycle import Run


class Loaded(NamedTuple):
    checkpoint: Checkpoint
    contents: Contents
    # This process's part, and what in it cannot be dealt out to another number of processes.
    own: dict[str, Any]
    left_fresh: set[str]


def read(checkpoint: Checkpoint, allowed: Collection[str], device: torch.device) -> Loaded:
    """It touches no state yet."""
    # For another device, each tensor goes there straight from the file.
    saved = contents.read(checkpoint, optimizers="copied" if device.type == "cpu" else "mapped")
    before = checkpoint.manifest["environment"]["processes"]
    with contents.malformed_as_damage(checkpoint):
        parse_means(checkpoint.manifest["logs"]["means"])  # to fail before any state is touched
        if before == distributed.size():
            own = saved.processes[distributed.rank() % len(saved.processes)]
            return Loaded(checkpoint, saved, own, set())
        names = _per_process_names(saved.processes)
    if refused := sorted(name for name in names if not settings.is_allowed(name, allowed)):
        raise ResumeError(
            f"{checkpoint.path} was saved by {before} processes and there are "
            f"{distributed.size()} now, but each process had its own {', '.join(refused)}. Use "
            f"{before} again, or start that state anew with {settings.as_flags(refused)}."
        )
    return Loaded(checkpoint, saved, saved.processes[0], names)


def _per_process_names(parts: list[dict[str, Any]]) -> set[str]:
    hashes = [{key: content_hash(value) for key, value in p["trainer"].items()} for p in parts]
    names = {
        join("trainer", key) for other in hashes for key, _ in other.items() ^ hashes[0].items()
    }
    # Named generators differ by design, also where there was only one process to see it.
    return names | ({"rng"} if parts[0]["rng"].content else set())


def apply(run: "Run", origin: Origin, loaded: Loaded, changes: Changes) -> None:
    saved = loaded.checkpoint.manifest
    changed = {key: old for key, (old, _) in changes.items()} | dict.fromkeys(loaded.left_fresh)
    Restore(origin, run.trainer.device, changed).apply(loaded.contents, loaded.own)
    run.meter.load(saved["logs"]["means"])
    run.state.load_json(copy.deepcopy(saved["state"]))
    if any(key.startswith(("train.monitor", "eval_")) for key in changes):
        run.state.forget_scores()

    new_data = ("data.", "loader.sampler", "loader.processes", "loader.num_workers")
    if not any(key.startswith(new_data) for key in changes):
        run.data.load_state_dict(copy.deepcopy(loaded.own["data"]))
    moved = {key for key in changes if key.startswith(("data.", "loader.", "train.seed"))}
    moved -= {key for key in moved if key.startswith("loader.collate_fn")}
    if run.data.drop_last:  # the epoch may now end before this position
        moved |= changes.keys() & {"train.batches_per_step"}
    if moved == {"loader.batch_size"} and not run.data.drop_last:
        _move_to(run, run.data.convert_position(run.state.batch, changes["loader.batch_size"][0]))
    elif moved:
        _move_to(run, 0)


def _move_to(run: "Run", batch: int) -> None:
    run.data.abandon_epoch()
    if run.state.batch and not run.state.epoch_exhausted:
        run.state.batch = batch
        if batch == 0:
            say(f"The data or its order has changed, so epoch {run.state.epoch} starts anew.")


def seek(run: "Run", allowed: Collection[str]) -> None:
    """Open the epoch now, so that data that is not where it was is refused up front."""
    state, problem = run.state, None
    if state.batch == 0 or state.epoch_exhausted:
        return
    with closing(Progress("skipped batch", 0, state.batch)) as progress:

        def on_skip(done: int) -> None:
            progress.move_to(done * (distributed.size() if run.data.shards_itself else 1))
            if distributed.size() == 1 and run.stopper.is_signalled():
                say("Stopped while skipping to the saved position. Nothing has changed.")
                raise Interrupted(run.stopper.exit_status)

        run.data.on_skip = on_skip
        try:
            run.data.seek(Position.of(state), state.batches_per_step)
        except ResumeError as error:
            problem = error
    if problem := next(filter(None, distributed.gather(problem)), None):
        if "data" not in allowed:
            raise problem
        _move_to(run, 0)
