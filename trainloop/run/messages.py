"""The first and last lines of a run, and the first of an evaluation."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

from trainloop import distributed
from trainloop.reporting.console import format_values, say
from trainloop.run.resuming import Changes
from trainloop.state import RunState

if TYPE_CHECKING:
    from trainloop.run.lifecycle import Run
    from trainloop.run.starting import Start

_NOTES_SHOWN = 5


def opening(run: "Run", start: "Start", notes: list[str]) -> None:
    state, checkpoint, steps = run.state, start.checkpoint, start.total_steps
    if state.finished:
        subject = checkpoint.path if checkpoint else "The run"
        say(f"{subject} is finished, so there is nothing to do.")
        return
    if state.step:
        place = f"step {state.step} (epoch {state.epoch}, batch {state.batch})"
        say(f"Continuing from {checkpoint.path if checkpoint else 'memory'} at {place}.")
    else:
        say(f"Starting a new run in {run.folder.path}." if run.folder else "Starting a new run.")
    size, batch_size = state.batches_per_step, getattr(run.data.loader, "batch_size", None)
    amount = f"{size * batch_size} samples" if batch_size else f"{size} batches"
    if distributed.size() > 1:
        amount += f" over {distributed.size()} processes"
        amount += " (each with its own shard)" if run.data.shards_itself else ""
    updates = f"{steps} updates" if steps and steps > 1 else "Updates"
    say(f"{updates} of {amount}, on {run.trainer.device.type}.")
    for key, (old, new) in start.changes.items():
        say(f"Changed: {key} {old} -> {new}")
    for note in notes:
        say(note)


def closing(state: RunState, path: Path | None, reason: str | None) -> None:
    verb = "Finished" if state.finished else f"Stopped by {reason}" if reason else "Paused"
    line = f"{verb} at step {state.step}"
    if state.finished and state.metrics:
        line += f" with {format_values({f'eval/{k}': v for k, v in state.metrics.items()})}"
    say(f"{line}. {f'Saved in {path}' if path else 'Not saved'}, digest {state.digest}.")
    if path and reason:
        say("To continue, run the same command again, without --resume-from or --restart.")


def other_model(changes: Changes) -> None:
    """On stderr, since `eval` prints its JSON on stdout."""
    keys = [key for key in changes if key.startswith("model.") and distributed.is_main()]
    for key in keys[:_NOTES_SHOWN]:
        old, new = changes[key]
        print(f"Note: {key} was {old} in training, and is {new} here.", file=sys.stderr)
    if more := keys[_NOTES_SHOWN:]:
        print(f"Note: {len(more)} more of the model's settings differ.", file=sys.stderr)
