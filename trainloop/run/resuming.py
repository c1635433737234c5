"""Decides where a run starts, and whether it may go on from there."""

import copy
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from trainloop.checkpoint import settings
from trainloop.checkpoint.folder import Checkpoint, RunFolder, is_restarted_job, open_checkpoint
from trainloop.checkpoint.origin import Origin
from trainloop.config import TrainConfig
from trainloop.data.source import Source
from trainloop.errors import ResumeError
from trainloop.reporting.console import say
from trainloop.state import RunState

Changes = dict[str, tuple[Any, Any]]
_DECIDING_FIELDS = ("seed", "clip_grad_norm", "scheduler_interval", "precision", "monitor")
_MONITORING_FIELDS = ("monitor_mode", "patience", "eval_every_steps")


class Request(NamedTuple):
    resume_from: str | Path | None
    restart: bool
    allowed: Collection[str]

    def describe(self) -> dict[str, Any]:
        """What the history notes, so that a requeued job does not rewind a second time."""
        job = os.getenv("SLURM_JOB_ID") or os.getenv("TORCHELASTIC_RUN_ID")
        source = self.resume_from and Path(self.resume_from).name
        return {"job": job, "request": "restart" if self.restart else source}


def choose_start(folder: RunFolder | None, request: Request) -> Checkpoint | None:
    is_explicit = request.restart or request.resume_from is not None
    if folder and is_explicit and _was_applied(folder, request):
        say("This job has been restarted, so it continues from its newest checkpoint.")
    elif is_explicit:
        return None if request.resume_from is None else open_checkpoint(request.resume_from)
    if folder is None:
        return None
    checkpoint, problems = folder.newest_intact()
    for problem in problems:
        say(f"Passing over a checkpoint: {problem}.")
    return checkpoint


def _was_applied(folder: RunFolder, request: Request) -> bool:
    own = request.describe().items()
    return is_restarted_job() and any(own <= event.items() for event in folder.history())


def config_settings(config: TrainConfig, batches_per_step: int) -> dict[str, Any]:
    names = _DECIDING_FIELDS + (_MONITORING_FIELDS if config.monitor else ())
    values = {name: getattr(config, name) for name in names}
    return {f"train.{k}": v for k, v in (values | {"batches_per_step": batches_per_step}).items()}


def data_settings(source: Source, first_start: bool) -> dict[str, Any]:
    collate = settings.describe("loader.collate_fn", getattr(source.loader, "collate_fn", None))
    identity = source.identify(first_start)
    return {key: settings.show(key, value) for key, value in identity.items()} | collate


def _check_settings(
    checkpoint: Checkpoint, now: dict[str, Any], allowed: Collection[str], origin: Origin
) -> Changes:
    """The allowed changes. Any other is refused."""
    changes = settings.differences(checkpoint.manifest["settings"], now["settings"])
    changes = {key: pair for key, pair in changes.items() if not origin.is_left_out(key)}
    moved = settings.differences(checkpoint.manifest["environment"], now["environment"])
    if moved.keys() - {"processes", "threads", "device", "cpu", "compile", "deterministic"}:
        changes = {k: pair for k, pair in changes.items() if not settings.is_new_or_gone(k, *pair)}
    if "train.monitor" in changes:  # the rest comes and goes with it
        following = tuple(f"train.{name}" for name in _MONITORING_FIELDS) + ("eval_",)
        changes = {key: pair for key, pair in changes.items() if not key.startswith(following)}
    if refused := {k: pair for k, pair in changes.items() if not settings.is_allowed(k, allowed)}:
        raise settings.refusal(checkpoint.path, refused)
    return changes


def _check_identity(
    checkpoint: Checkpoint,
    identity: dict[str, str],
    environment: dict[str, Any],
    allowed: Collection[str],
    is_finished: bool,
) -> list[str]:
    """What to tell the user about the code, the initial weights and the machine."""
    saved = checkpoint.manifest
    moved = settings.differences(saved["environment"], environment)
    edited = settings.differences(saved["origin"], identity)
    if "python" in moved:  # and with it the bytecode
        edited.pop("source", None)
    names = {"source": "the code of your classes", "initial_weights": "the initial weights"}
    what = " and ".join(names.get(key, key) for key in edited)
    if is_finished and (refused := [key for key in edited if key not in allowed]):
        raise ResumeError(
            f"{checkpoint.path} is a finished run, and {what} changed since, so its result may "
            "not be this experiment's. Choose another train.checkpoint_dir, start over with "
            f"--restart, or accept it with {settings.as_flags(refused)}."
            + " Call seed_everything before building the model."
            * ("initial_weights" in refused)
        )
    notes = [f"Note: {what} changed since the run started."] if edited else []
    if moved and not is_finished:
        listed = ", ".join(f"{key} {old} -> {new}" for key, (old, new) in moved.items())
        notes.append(f"Note: the batches are the same, but rounding may now differ ({listed}).")
    return notes


def check(
    checkpoint: Checkpoint | None,
    now: dict[str, Any],
    state: RunState,
    config: TrainConfig,
    allowed: Collection[str],
    origin: Origin,
) -> tuple[Changes, list[str]]:
    """Refuse the resume, or return the allowed changes and what else to tell the user."""
    if checkpoint is None:
        return {}, []
    changes = _check_settings(checkpoint, now, allowed, origin)
    saved = copy.copy(state)
    saved.load_json(checkpoint.manifest["state"])
    is_finished = saved.is_over(config) and not saved.evaluation_cut
    if is_finished and changes.keys() - {"train.patience"}:
        raise ResumeError(
            f"{checkpoint.path} is a finished run, so the new {', '.join(list(changes)[:3])} "
            "would have no effect. Make the run longer, resume from an earlier checkpoint, or "
            "--restart."
        )
    return changes, _check_identity(
        checkpoint, now["origin"], now["environment"], allowed, is_finished
    )
