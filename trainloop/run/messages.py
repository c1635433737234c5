"""The first and the last lines that an attempt prints."""

from collections.abc import Iterator

import torch

from trainloop.config import TrainConfig
from trainloop.data.source import Source
from trainloop.parallel import processes
from trainloop.reporting.console import format_values, say
from trainloop.run.changes import Comparison
from trainloop.run.opening import Opening
from trainloop.run.plan import Plan
from trainloop.state import RunState
from trainloop.tracking.parts import Parts


def say_opening(
    opening: Opening,
    plan: Plan,
    comparison: Comparison,
    state: RunState,
    data: Source,
    parts: Parts,
    device: str,
) -> None:
    checkpoint, folder = opening.checkpoint, opening.folder
    if state.finished:
        subject = checkpoint or "The run"
        say(f"{subject} is finished, so there is nothing to do.")
        return
    if state.step:
        place = f"step {state.step} (epoch {state.epoch}, batch {state.batch})"
        say(f"Continuing from {checkpoint or 'memory'} at {place}.")
    else:
        say(f"Starting a new run in {folder.label}." if folder else "Starting a new run.")
    if folder and folder.is_mirrored:
        say(f"Working in {folder.path}, from which checkpoints and logs go to {folder.label}.")
    steps = plan.total_steps
    updates = f"{steps} updates" if steps and steps > 1 else "Updates"
    place = f"sharded on {device}" if opening.config.shard else f"on {device}"
    say(f"{updates} of {_size_of_update(plan, data, device)}, {place}.")
    for key, (old, new) in comparison.changes.items():
        say(f"Changed: {key} {old} -> {new}")
    for note in (*comparison.notes, *_notes_on_arithmetic(opening.config, parts, device)):
        say(note)


def _notes_on_arithmetic(config: TrainConfig, parts: Parts, device: str) -> Iterator[str]:
    dtypes = {one.dtype for one in parts.parameters if one.requires_grad} - {torch.float32}
    if names := " and ".join(sorted(str(one).removeprefix("torch.") for one in dtypes)):
        note = f"Note: weights are trained in {names}, not in float32."
        if any(one.itemsize < 4 for one in dtypes):
            note += (
                " Small updates then round to nothing. If that is not meant, call model.float()."
            )
        yield note
    if config.deterministic and device == "mps":
        yield "Note: some of MPS's kernels are not deterministic, so runs may differ in rounding."
    if config.deterministic and str(config.compile).startswith("max-autotune"):
        yield "Note: max-autotune picks kernels by timing, so runs may differ in rounding."


def _size_of_update(plan: Plan, data: Source, device: str) -> str:
    batches, batch_size = plan.batches_per_step, getattr(data.loader, "batch_size", None)
    text = f"{batches * batch_size} samples" if batch_size else f"{batches} batches"
    if processes.size() > 1:
        threads = torch.get_num_threads()
        text += f" over {processes.size()} processes"
        if device == "cpu":  # the bits depend on it, and torchrun has a default of its own
            text += " of 1 thread" if threads == 1 else f" of {threads} threads"
    if data.shards_itself:
        text += " (each with its own shard)"
    return text


def say_closing(state: RunState, path: str | None, stop_reason: str | None) -> None:
    if state.finished:
        line = f"Finished at step {state.step}"
        if state.metrics:
            line += f" with {format_values(state.logged_metrics())}"
    elif stop_reason:
        line = f"Stopped by {stop_reason} at step {state.step}"
    else:
        line = f"Paused at step {state.step}"
    place = f"Saved in {path}" if path else "Not saved"
    say(f"{line}. {place}, digest {state.digest}.")
    if path and stop_reason and not state.finished:
        say("To continue, run the same command again, without --resume-from or --restart.")
