"""What differs between a checkpoint and the run that is to go on from it, and whether it may."""

import copy
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from trainloop.checkpoint.folder import Checkpoint
from trainloop.config import TrainConfig
from trainloop.errors import ResumeError
from trainloop.run import format_1, runtime
from trainloop.run.opening import Opening
from trainloop.state import RunState
from trainloop.tracking import settings
from trainloop.tracking.settings import Changes, differences, in_both
from trainloop.tracking.tracker import Tracker

# The fields of TrainConfig that decide the result. Any other may change at a resume.
_DECIDING_FIELDS = ("seed", "clip_grad_norm", "scheduler_interval", "precision", "monitor")
# These decide it only if a metric is monitored.
_MONITORING_FIELDS = ("monitor_mode", "patience", "eval_every_steps", "eval_batches")
# A resume may change these for the steps still to come.
SKIPPING = ("train.skip_nonfinite", "train.skip_steps")
_PATHS_SHOWN = 5
_ORIGIN_NAMES = {"source": "the code of your classes", "eval_data": "the evaluation data"}


class Description(NamedTuple):
    """What a manifest says of its run, in four kinds that a resume treats differently."""

    # A change is refused unless it is allowed.
    settings: dict[str, Any]
    # The same for values inside the data, except that these may come and go, as a cache does.
    data: dict[str, Any]
    # The code, its globals, the initial weights and more. A change is refused for a finished run.
    origin: dict[str, Any]
    # The machine and the libraries. A change gets a note.
    environment: dict[str, Any]


class Comparison(NamedTuple):
    """The changed settings, all of them allowed, and what else to tell the user."""

    changes: Changes
    notes: list[str]
    # The clock readings and the ids of the run's first start, which it keeps.
    first_values: dict[str, Any]
    has_other_eval_data: bool
    has_other_code: bool
    is_finished: bool

    @property
    def may_change_loss(self) -> bool:
        keys = [key for key in self.changes if not key.startswith(("optimizer", "scheduler"))]
        return self.has_other_code or any(key not in SKIPPING for key in keys)


def config_settings(config: TrainConfig, batches_per_step: int) -> dict[str, Any]:
    names = _DECIDING_FIELDS + (_MONITORING_FIELDS if config.monitor else ())
    values = {name: getattr(config, name) for name in names}
    if config.monitor:
        values["monitor_mode"] = config.best_mode
    values["batches_per_step"] = batches_per_step
    values["skip_nonfinite"] = config.skip_nonfinite
    values["skip_steps"] = list(map(list, config.skip_steps))  # type: ignore[arg-type]
    # Format 1 lacks these, so they are recorded only where they are set.
    unset = [key for key in ("eval_batches", "skip_nonfinite", "skip_steps") if not values.get(key)]
    return {f"train.{name}": value for name, value in values.items() if name not in unset}


def compare(opening: Opening, now: Description, state: RunState, tracker: Tracker) -> Comparison:
    """Raises a ResumeError unless the run may go on from the opening's checkpoint."""
    checkpoint, allowed = opening.checkpoint, opening.request.allowed
    if checkpoint is None:
        return Comparison(
            {}, [], {}, has_other_eval_data=False, has_other_code=False, is_finished=False
        )
    _refuse_gaps(checkpoint, tracker, allowed)
    moved = _moved(checkpoint.manifest["environment"], now.environment)
    edited = in_both(differences(checkpoint.manifest["origin"], now.origin))
    if "python" in moved:  # another Python compiles the same code to other bytecode
        edited = {key: pair for key, pair in edited.items() if not key.startswith("source")}
    changes = _changed_settings(checkpoint, now, tracker, upgraded=moved.keys())
    first_values = tracker.own_values(changes, is_same_code="source" not in edited)
    first_values = {k: v for k, v in first_values.items() if not settings.is_allowed(k, allowed)}
    changes = {key: pair for key, pair in changes.items() if key not in first_values}
    allowed = [*allowed, *_free_skipping(changes, checkpoint.manifest["state"]["step"])]
    if refused := {k: pair for k, pair in changes.items() if not settings.is_allowed(k, allowed)}:
        raise settings.refusal(checkpoint, refused)

    saved_state = copy.copy(state)
    saved_state.load_json(checkpoint.manifest["state"])
    is_finished = saved_state.is_finished(opening.config)
    if is_finished:
        _refuse_old_result(checkpoint, changes, edited, allowed)
    # Only the config and the evaluation data are read anew. All else keeps its first baseline.
    if opening.has_trained and any(not key.startswith(("train.", "eval_")) for key in changes):
        raise ResumeError("this Trainer has already trained: build a new one to change it")

    notes = [f"Note: {key} keeps its first value, {value}." for key, value in first_values.items()]
    if edited:
        notes.append(f"Note: {_in_words(edited)} changed since the run started.")
    if moved and not is_finished:
        listed = ", ".join(f"{key} {old} -> {new}" for key, (old, new) in moved.items())
        notes.append(f"Note: the batches are the same, but rounding may now differ ({listed}).")
    if "cpu" in moved.get("device", ()) and not is_finished:
        notes.append("Note: each kind of device draws other random numbers, as for dropout.")
    if opening.has_trained:
        notes.append("Note: the checkpoint replaces whatever was set on this Trainer since.")
    has_other_eval_data = any(key.startswith("eval_data") for key in edited | changes)
    has_other_code = any(key.startswith(("source", "globals.")) for key in edited)
    return Comparison(
        changes, notes, first_values, has_other_eval_data, has_other_code, is_finished
    )


def _moved(saved: dict[str, Any], now: dict[str, Any]) -> Changes:
    """The changes to the environment that may show in the rounding."""
    if saved["processes"] > 1:  # format 1 does not say
        saved = {"sums": runtime.BY_BACKEND} | saved
    moved = in_both(differences({"shard": False} | saved, now))
    if runtime.BY_BACKEND not in (saved.get("sums"), now["sums"]):
        moved.pop("processes", None)  # where their number still shows, `Limits` says so
    return moved


def _free_skipping(changes: Changes, step: int) -> list[str]:
    """Those of `SKIPPING` that need no permission: a step that is done cannot be skipped now."""

    def done(spans: Any) -> list[tuple[int, int]]:
        listed = [] if spans == settings.ABSENT else spans
        return [(first, min(last, step)) for first, last in listed if first <= step]

    before, now = map(done, changes.get("train.skip_steps", ([], [])))
    return list(SKIPPING) if before == now else ["train.skip_nonfinite"]


def _refuse_gaps(checkpoint: Checkpoint, tracker: Tracker, allowed: Collection[str]) -> None:
    lacks = [
        path for path in checkpoint.manifest["lacks"] if not tracker.baseline.is_left_out(path)
    ]
    if lacks := [path for path in lacks if not settings.is_allowed(path, allowed)]:
        names = ", ".join(repr(path.removeprefix("trainer.")) for path in lacks[:_PATHS_SHOWN])
        raise ResumeError(
            f"{checkpoint} lacks {', '.join(lacks[:_PATHS_SHOWN])}, which could not be saved. "
            f"If training does not depend on that, add {names} to `transient`. Otherwise change "
            "the program, and use --resume-from with an earlier checkpoint, or --restart."
        )


def _changed_settings(
    checkpoint: Checkpoint, now: Description, tracker: Tracker, upgraded: Collection[str]
) -> Changes:
    saved = checkpoint.manifest["settings"]
    if checkpoint.manifest["format"] == 1:
        saved = format_1.upgrade_settings(saved, tracker)
    changes = {
        key: pair
        for key, pair in differences(saved, now.settings).items()
        if not tracker.is_free_to_differ(key, *pair, upgraded)
    }
    changes |= in_both(differences(checkpoint.manifest["data"], now.data))
    if changes.get("data.fingerprint", [""])[0] is None:  # the data did not repeat, and now does
        del changes["data.fingerprint"]
    if "train.monitor" in changes:  # these are recorded only with a monitor, so they change too
        dependent = (*(f"train.{name}" for name in _MONITORING_FIELDS), "eval_")
        changes = {key: pair for key, pair in changes.items() if not key.startswith(dependent)}
    return changes


def _refuse_old_result(
    checkpoint: Checkpoint, changes: Changes, edited: Changes, allowed: Collection[str]
) -> None:
    """A finished run trains no further, so an edited experiment would get the unedited result."""
    if changes.keys() - {"train.patience", *SKIPPING}:
        raise ResumeError(
            f"{checkpoint} is a finished run, so the new {', '.join(list(changes)[:3])} "
            "would have no effect. Make the run longer, resume from an earlier checkpoint, or "
            "--restart."
        )
    unallowed = [key for key in edited if not settings.is_allowed(key, allowed)]
    if refused := list(dict.fromkeys(map(_subject_of, unallowed))):
        message = (
            f"{checkpoint} is a finished run, and {_in_words(edited)} changed since, so its "
            "result may not be this experiment's. Choose another train.checkpoint_dir, start over "
            f"with --restart, or accept it with {settings.as_flags(refused)}."
        )
        if "initial_weights" in refused:
            message += " Call seed_everything before building the model."
        raise ResumeError(message)


def _subject_of(key: str) -> str:
    """What to allow for this key of the origin."""
    return (
        key
        if key.startswith(("globals.", "trainer."))
        else re.sub(r"(loader\.\w+|\w+).*", r"\1", key)
    )


def _in_words(edited: Changes) -> str:
    modules = [key.partition(".")[2] for key in edited if key.startswith("initial_weights.")]
    weights = f"the initial weights of {', '.join(modules)}" if modules else "the initial weights"
    names = _ORIGIN_NAMES | {"initial_weights": weights}
    subjects = list(dict.fromkeys(map(_subject_of, edited)))[:_PATHS_SHOWN]
    return " and ".join(names.get(subject, subject) for subject in subjects)


def with_first_weights(now: Description, opening: Opening) -> Description:
    """A resumed run's initial weights are those of its first start, not the ones just built."""
    if opening.checkpoint is None or "initial_weights" in opening.request.allowed:
        return now
    origin = {k: v for k, v in now.origin.items() if not k.startswith("initial_weights")}
    saved = opening.checkpoint.manifest["origin"]
    first = {key: value for key, value in saved.items() if key.startswith("initial_weights")}
    return now._replace(origin=origin | first)
