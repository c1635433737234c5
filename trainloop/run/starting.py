"""Takes a Trainer from a call of `fit` to its first step. It changes nothing in the folder."""

from typing import TYPE_CHECKING, Any, NamedTuple

from trainloop import distributed, runtime
from trainloop.checkpoint.folder import Checkpoint
from trainloop.checkpoint.origin import Origin
from trainloop.data.search import unsharded
from trainloop.errors import ResumeError, UsageError
from trainloop.run import building, messages, planning, restoring, resuming
from trainloop.run.holdings import Holdings, record_origin
from trainloop.run.resuming import Changes, Request
from trainloop.update import LossScaler

if TYPE_CHECKING:
    from trainloop.run.lifecycle import Run


class Start(NamedTuple):
    # None for a new run, and for one that goes on from memory.
    checkpoint: Checkpoint | None
    origin: Origin
    holdings: Holdings
    total_steps: int | None
    # What each manifest says of the run: its settings, its origin and its environment.
    description: dict[str, Any]
    changes: Changes


def check_request(run: "Run", request: Request) -> None:
    trainer = run.trainer
    if run.is_open:
        raise UsageError("fit is already running on this Trainer")
    if request.restart and request.resume_from is not None:
        raise UsageError("give either --resume-from or --restart, not both")
    if request.restart and run.origin is not None:
        raise ResumeError("this Trainer has already trained: build a new one to restart")
    if not isinstance(trainer.scaler, LossScaler | None):
        raise UsageError('self.scaler is trainloop\'s own: remove yours, and set precision="fp16"')
    if trainer.config.monitor and trainer.eval_loader is None:
        raise UsageError("train.monitor needs an eval_loader")
    building.check_scheduler(trainer.scheduler, trainer.config)


def begin(run: "Run", request: Request) -> Start:
    """Choose the checkpoint, compare it with what was built, and take on its state."""
    trainer, config, state = run.trainer, run.trainer.config, run.state
    checkpoint = distributed.on_main(lambda: resuming.choose_start(run.folder, request))
    if checkpoint:
        runtime.adopt_thread_count(checkpoint.manifest["environment"]["threads"])
    elif run.is_torn:
        raise ResumeError("this Trainer failed half-way with no checkpoint: build a new one")
    holdings = Holdings(trainer)
    holdings.prepare()
    batches_per_step = _plan(run, holdings, checkpoint)
    origin = run.origin or record_origin(trainer)
    description: dict[str, Any] = {
        "settings": _settings(run, batches_per_step) | origin.settings,
        "origin": origin.identity,
        "environment": runtime.describe(config, trainer.device, holdings.modules.values()),
    }

    changes, notes = distributed.on_main(
        lambda: resuming.check(checkpoint, description, state, config, request.allowed, origin)
    )
    if checkpoint and "initial_weights" not in request.allowed:  # those of the run's first start
        first = checkpoint.manifest["origin"].get("initial_weights")
        description["origin"] = origin.identity | {"initial_weights": first}
    if checkpoint and run.origin:
        notes.append("Note: the checkpoint replaces whatever was set on this Trainer since.")
    total_steps = planning.total_steps(config, run.data, batches_per_step)
    start = Start(checkpoint, origin, holdings, total_steps, description, changes)
    _take_on(run, start, request)

    state.batches_per_step = batches_per_step
    state.finished = state.is_over(config) and not state.evaluation_cut
    messages.opening(run, start, notes)
    if not run.should_stop():
        restoring.seek(run, request.allowed)
    return start


def _plan(run: "Run", holdings: Holdings, checkpoint: Checkpoint | None) -> int:
    """Look at the data, and settle the run's length. Returns the batches per step."""
    trainer, config, data = run.trainer, run.trainer.config, run.data
    earlier = run.state.to_json() if run.origin else {}
    earlier = checkpoint.manifest["state"] if checkpoint else earlier
    size = config.batches_per_step or earlier.get("batches_per_step") or distributed.size()
    if not run.data_settings:
        run.data_settings = resuming.data_settings(data, first_start=checkpoint is None)
    planning.check_data(config, data, size)
    modules, has_custom_step = holdings.modules.values(), run.is_overridden("train_step")
    planning.check_dealing(data, size, modules, has_custom_step, is_first_start=not earlier)
    length, factory = planning.schedule_length(config, data, size), run.scheduler_factory
    if factory and run.origin is None and factory.is_stale(trainer.scheduler, length):
        trainer.scheduler = factory(length)
    return size


def _settings(run: "Run", batches_per_step: int) -> dict[str, Any]:
    trainer, config = run.trainer, run.trainer.config
    settings = resuming.config_settings(config, batches_per_step) | run.data_settings
    if config.monitor:  # the evaluation data then decides what is best
        with unsharded(trainer.eval_loader):
            for prefix, source in run.evaluator.sources(trainer.eval_loader).items():
                for key, value in resuming.data_settings(source, first_start=False).items():
                    if key.startswith("data."):
                        settings[f"eval_{key}.{prefix}".rstrip("./")] = value
    return settings


def _take_on(run: "Run", start: Start, request: Request) -> None:
    """From here on the Trainer counts as trained, and as torn until `fit` ends well."""
    checkpoint, origin, changes = start.checkpoint, start.origin, start.changes
    if run.origin and any(not key.startswith(("train.", "eval_")) for key in changes):
        raise ResumeError("this Trainer has already trained: build a new one to change it")
    saved = checkpoint and restoring.read(checkpoint, request.allowed, run.trainer.device)
    run.origin, run.is_torn = origin, True
    if saved:
        restoring.apply(run, origin, saved, changes)
