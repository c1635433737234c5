"""What differs between a checkpoint and the run that is to go on from it, and whether it may."""

import copy
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from trainloop.checkpoint.folder import Checkpoint
from trainloop.config import TrainConfig
from trainloop.errors import ResumeError
from trainloop.run.opening import Opening
from trainloop.state import RunState
from trainloop.tracking import settings
from trainloop.tracking.settings import Changes

# The fields of TrainConfig that decide the result. Any other may change at a resume.
_DECIDING_FIELDS = ("seed", "clip_grad_norm", "scheduler_interval", "precision", "monitor")
# These decide it only if a metric is monitored.
_MONITORING_FIELDS = ("monitor_mode", "patience", "eval_every_steps")
# The entries of the environment that are no library's version.
_MACHINE_KEYS = {"processes", "threads", "device", "cpu", "compile", "deterministic"}
_ORIGIN_NAMES = {"source": "the code of your classes", "initial_weights": "the initial weights"}


class Description(NamedTuple):
    """What a manifest says of its run, in three kinds that a resume treats differently."""

    # A change is refused unless it is allowed.
    settings: dict[str, Any]
    # Hashes of the code and the initial weights. A change is refused only for a finished run.
    origin: dict[str, Any]
    # The machine and the libraries. A change gets a note.
    environment: dict[str, Any]


class Comparison(NamedTuple):
    """The changed settings, all of them allowed, and what else to tell the user."""

    changes: Changes
    notes: list[str]


def config_settings(config: TrainConfig, batches_per_step: int) -> dict[str, Any]:
    names = _DECIDING_FIELDS + (_MONITORING_FIELDS if config.monitor else ())
    values = {f"train.{name}": getattr(config, name) for name in names}
    return values | {"train.batches_per_step": batches_per_step}


def compare(
    opening: Opening, now: Description, state: RunState, is_left_out: Callable[[str], bool]
) -> Comparison:
    """Raises a ResumeError unless the run may go on from the opening's checkpoint."""
    checkpoint, allowed = opening.checkpoint, opening.request.allowed
    if checkpoint is None:
        return Comparison({}, [])
    moved = settings.differences(checkpoint.manifest["environment"], now.environment)
    changes = _changed_settings(checkpoint, now, moved, is_left_out)
    if refused := {k: pair for k, pair in changes.items() if not settings.is_allowed(k, allowed)}:
        raise settings.refusal(checkpoint.path, refused)

    saved_state = copy.copy(state)
    saved_state.load_json(checkpoint.manifest["state"])
    is_finished = saved_state.is_finished(opening.config)
    edited = settings.differences(checkpoint.manifest["origin"], now.origin)
    if "python" in moved:  # another Python compiles the same code to other bytecode
        edited.pop("source", None)
    if is_finished:
        _refuse_old_result(checkpoint, changes, edited, allowed)
    # Only the config and the evaluation data are read anew. All else keeps its first baseline.
    if opening.has_trained and any(not key.startswith(("train.", "eval_")) for key in changes):
        raise ResumeError("this Trainer has already trained: build a new one to change it")

    notes = []
    if edited:
        notes.append(f"Note: {_in_words(edited)} changed since the run started.")
    if moved and not is_finished:
        listed = ", ".join(f"{key} {old} -> {new}" for key, (old, new) in moved.items())
        notes.append(f"Note: the batches are the same, but rounding may now differ ({listed}).")
    if opening.has_trained:
        notes.append("Note: the checkpoint replaces whatever was set on this Trainer since.")
    return Comparison(changes, notes)


def _changed_settings(
    checkpoint: Checkpoint, now: Description, moved: Changes, is_left_out: Callable[[str], bool]
) -> Changes:
    changes = settings.differences(checkpoint.manifest["settings"], now.settings)
    changes = {key: pair for key, pair in changes.items() if not is_left_out(key)}
    if moved.keys() - _MACHINE_KEYS:  # a library has another version
        changes = {k: pair for k, pair in changes.items() if not settings.is_new_or_gone(k, *pair)}
    if "train.monitor" in changes:  # these are recorded only with a monitor, so they change too
        dependent = (*(f"train.{name}" for name in _MONITORING_FIELDS), "eval_")
        changes = {key: pair for key, pair in changes.items() if not key.startswith(dependent)}
    return changes


def _refuse_old_result(
    checkpoint: Checkpoint, changes: Changes, edited: Changes, allowed: Collection[str]
) -> None:
    """A finished run trains no further, so an edited experiment would get the unedited result."""
    if changes.keys() - {"train.patience"}:
        raise ResumeError(
            f"{checkpoint.path} is a finished run, so the new {', '.join(list(changes)[:3])} "
            "would have no effect. Make the run longer, resume from an earlier checkpoint, or "
            "--restart."
        )
    if refused := [key for key in edited if key not in allowed]:
        message = (
            f"{checkpoint.path} is a finished run, and {_in_words(edited)} changed since, so its "
            "result may not be this experiment's. Choose another train.checkpoint_dir, start over "
            f"with --restart, or accept it with {settings.as_flags(refused)}."
        )
        if "initial_weights" in refused:
            message += " Call seed_everything before building the model."
        raise ResumeError(message)


def _in_words(edited: Changes) -> str:
    return " and ".join(_ORIGIN_NAMES.get(key, key) for key in edited)


def with_first_weights(now: Description, opening: Opening) -> Description:
    """A resumed run's initial weights are those of its first start, not the ones just built."""
    if opening.checkpoint is None or "initial_weights" in opening.request.allowed:
        return now
    first = opening.checkpoint.manifest["origin"].get("initial_weights")
    return now._replace(origin=now.origin | {"initial_weights": first})
