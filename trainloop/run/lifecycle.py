"""Opens a run, accompanies its steps, and closes it."""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainloop import distributed, replicas, runtime
from trainloop.checkpoint import files, logs
from trainloop.checkpoint.folder import Checkpoint, RunFolder
from trainloop.checkpoint.origin import Origin
from trainloop.data.opening import open_source
from trainloop.data.search import unsharded
from trainloop.data.source import Position, Window
from trainloop.errors import Diverged, Interrupted, ResumeError, SaveError, UsageError
from trainloop.reporting.console import Progress, say
from trainloop.reporting.log_files import LogFiles
from trainloop.reporting.meter import Meter
from trainloop.run import building, messages, planning, restoring, resuming, saving
from trainloop.run.evaluator import Evaluator
from trainloop.run.holdings import Holdings, record_origin
from trainloop.run.resuming import Changes, Request
from trainloop.stopping import Stopper
from trainloop.update import LossScaler, Update, clear_gradients, forbid_direct_steps

if TYPE_CHECKING:
    from trainloop.trainer import Trainer


class Run:
    """One for each Trainer. It may be opened several times."""

    def __init__(self, trainer: "Trainer") -> None:
        self.trainer, self.state = trainer, trainer.state
        self.data = open_source(trainer.loader, trainer.config.seed, "data")
        self.evaluator = Evaluator(self)
        self.meter, self.log_files = Meter(), LogFiles()
        self.is_open = self.stop_requested = False
        # The step that is under way.
        self.update: Update | None = None
        # None until the Trainer's state has been trained or restored.
        self.origin: Origin | None = None
        self._scheduler_factory: building.SchedulerFactory | None = None
        self._data_settings: dict[str, Any] | None = None
        # An error may have left the state half-way through a step or a restore.
        self._is_torn = False

    @cached_property
    def board(self) -> Any:
        from trainloop.reporting.board import Board  # slow to import, and seldom needed

        log_dir = (self.trainer.config.folder or Path()) / "tensorboard"
        return Board(self.log_files, str(log_dir), lambda: self.state.step)

    @property
    def has_custom_step(self) -> bool:
        return self.trainer.train_step.__module__ != "trainloop.trainer"

    @property
    def has_standard_update(self) -> bool:
        """Whether only trainloop's and torch's own code runs in an update."""
        trainer = self.trainer
        is_torchs = type(trainer.optimizer).__module__.startswith("torch.optim.")
        is_ours = trainer.optimizer_step.__module__ == "trainloop.trainer"
        return is_torchs and is_ours and not self.has_custom_step

    def build_scheduler(self, scheduler: Any) -> Any:
        config = self.trainer.config
        if callable(scheduler) and (isinstance(scheduler, type) or not hasattr(scheduler, "step")):
            self._scheduler_factory = building.SchedulerFactory(scheduler, self.trainer.optimizer)
            size = config.batches_per_step or distributed.size()
            return self._scheduler_factory(planning.schedule_length(config, self.data, size))
        return scheduler

    @contextmanager
    def open(
        self, resume_from: str | Path | None, restart: bool, allowed: Iterable[str]
    ) -> Iterator["Run"]:
        request = Request(
            resume_from, restart, [allowed] if isinstance(allowed, str) else [*allowed]
        )
        self._check(request)
        config = self.trainer.config
        self.stopper = Stopper(config)
        self.folder = RunFolder(config.folder) if config.folder else None
        self.stop_requested = self._is_in_history = False
        with ExitStack() as stack:
            stack.enter_context(distributed.sharing_failure())
            stack.enter_context(self.stopper.listening())
            stack.enter_context(runtime.exact_arithmetic(config))
            if self.folder:
                saving.claim_folder(self.folder.path, stack)
            stack.push(self._close)
            self.is_open = True
            self._start(request, stack)
            yield self
            self._finish()

    def _check(self, request: Request) -> None:
        trainer = self.trainer
        if self.is_open:
            raise UsageError("fit is already running on this Trainer")
        if request.restart and request.resume_from is not None:
            raise UsageError("give either --resume-from or --restart, not both")
        if request.restart and self.origin is not None:
            raise ResumeError("this Trainer has already trained: build a new one to restart")
        if not isinstance(trainer.scaler, LossScaler | None):
            raise UsageError(
                'self.scaler is trainloop\'s own: remove yours, and set precision="fp16"'
            )
        if trainer.config.monitor and trainer.eval_loader is None:
            raise UsageError("train.monitor needs an eval_loader")
        building.check_scheduler(trainer.scheduler, trainer.config)

    def _start(self, request: Request, stack: ExitStack) -> None:
        """Nothing in the folder changes until every check has passed."""
        trainer, config, state = self.trainer, self.trainer.config, self.state
        start = distributed.on_main(lambda: resuming.choose_start(self.folder, request))
        if start:
            runtime.adopt_thread_count(start.manifest["environment"]["threads"])
        elif self._is_torn:
            raise ResumeError("this Trainer failed half-way with no checkpoint: build a new one")
        self.holdings = holdings = Holdings(trainer)
        holdings.prepare()
        size = self._plan(start)
        origin = self.origin or record_origin(trainer)
        description: dict[str, Any] = {
            "settings": resuming.config_settings(config, size) | self._identify() | origin.settings,
            "origin": origin.identity,
            "environment": runtime.describe(config, trainer.device, holdings.modules.values()),
        }
        changes, notes = distributed.on_main(
            lambda: resuming.check(start, description, state, config, request.allowed, origin)
        )
        if start and "initial_weights" not in request.allowed:  # those of the run's first start
            first = start.manifest["origin"].get("initial_weights")
            description["origin"] = origin.identity | {"initial_weights": first}
        if start and self.origin:
            notes.append("Note: the checkpoint replaces whatever was set on this Trainer since.")
        if self.origin and any(not key.startswith(("train.", "eval_")) for key in changes):
            raise ResumeError("this Trainer has already trained: build a new one to change it")
        if start:
            saved = restoring.read(start, request.allowed, trainer.device)
            self.origin, self._is_torn = origin, True
            restoring.apply(self, origin, saved, changes)
            del saved  # which maps the files
        self.origin, self._is_torn, state.batches_per_step = origin, True, size
        state.finished = state.is_over(config) and not state.evaluation_cut
        messages.opening(self, start, changes, notes)
        if not self.should_stop():
            restoring.seek(self, request.allowed)
        distributed.on_main(lambda: self._rewind_folder(start, request, changes))

        self.checkpointer = saving.Checkpointer(self, origin, description, start)
        stack.push(lambda kind, *_: self.checkpointer.close(cancel=kind is KeyboardInterrupt))
        self.progress = stack.enter_context(closing(Progress("step", state.step, self.total_steps)))
        if trainer.scaler or trainer.scheduler or config.clip_grad_norm or distributed.size() > 1:
            stack.enter_context(forbid_direct_steps(holdings.optimizers, lambda: self.update))
        self._parameters, self._first_step = holdings.parameters(), state.step
        # Setting the update stream is a tenth of a tiny model's step, and torch never draws there.
        self.may_draw_in_update = not (self.has_standard_update and distributed.size() == 1)
        self._syncs_buffers = distributed.size() > 1 and bool(holdings.buffers())
        self._overdue_batch = math.inf if config.max_steps else 2 * (self.data.length or math.inf)
        self.meter.restart_clock()

    def _plan(self, start: Checkpoint | None) -> int:
        """Look at the data, and settle the run's length. Returns the batches per step."""
        trainer, config = self.trainer, self.trainer.config
        earlier = start.manifest["state"] if start else self.state.to_json() if self.origin else {}
        size = config.batches_per_step or earlier.get("batches_per_step") or distributed.size()
        if self._data_settings is None:
            self._data_settings = resuming.data_settings(self.data, first_start=start is None)
        planning.check_data(config, self.data, size)
        modules = self.holdings.modules.values()
        planning.check_dealing(
            self.data, size, modules, self.has_custom_step, is_first_start=not earlier
        )
        self.total_steps = planning.total_steps(config, self.data, size)
        length, factory = planning.schedule_length(config, self.data, size), self._scheduler_factory
        if factory and self.origin is None and factory.is_stale(trainer.scheduler, length):
            trainer.scheduler = factory(length)
        return size

    def _identify(self) -> dict[str, Any]:
        found, loaders = dict(self._data_settings or {}), self.trainer.eval_loader
        if self.trainer.config.monitor:  # the evaluation data then decides what is best
            with unsharded(loaders):
                for prefix, source in self.evaluator.sources(loaders).items():
                    for key, value in resuming.data_settings(source, first_start=False).items():
                        if key.startswith("data."):
                            found[f"eval_{key}.{prefix}".rstrip("./")] = value
        return found

    def _rewind_folder(self, start: Checkpoint | None, request: Request, changes: Changes) -> None:
        if self.folder is None:
            return
        with files.explaining_failure(self.folder.path):
            if aside := self.folder.rewind_to(start):
                say(f"What came after this point is kept in {aside}.")
            if self.state.best and "best" not in self.folder.pointers():
                say(f"The best checkpoint so far, of step {self.state.best['step']}, is gone.")
            if aside or not (self.state.finished and self.folder.status == "finished"):
                details = {"from": start and start.path.name, "changes": changes}
                self.folder.record("running", step=self.state.step, **details, **request.describe())
                self._is_in_history = True
                self.log_files.open(logs.paths(self.folder.path))

    def should_stop(self) -> bool:
        state, stop_at_step = self.state, self.trainer.config.stop_at_step
        is_paused = stop_at_step is not None and state.step >= stop_at_step
        return state.finished or is_paused or self.stopper.reason is not None

    def current_update(self) -> Update:
        if self.update is None:
            raise UsageError("backward and optimizer_step work only inside train_step")
        return self.update

    def note(self, group: str, name: str, value: Any) -> None:
        weight = self.update.own_weight if self.update else 1
        self.meter.add(self.state.step + bool(self.update), group, name, value, weight)

    def next_window(self) -> Window:
        if self.trainer.loader is not self.data.loader:
            raise UsageError(
                "self.loader cannot be replaced, since a resume would not know of it. Change its "
                "dataset in on_epoch_end, or start the next phase with allow_change."
            )
        return self.data.take(Position.of(self.state), self.state.batches_per_step)

    def finish_step(self) -> None:
        state = self.state
        clear_gradients(self._parameters)
        if self._syncs_buffers:
            replicas.copy_from_main(self.holdings.buffers())
        self.meter.count_step()
        self.progress.move_to(state.step)
        if state.step == self._first_step + 1:
            self.checkpointer.rehearse()
        if state.batch > self._overdue_batch and state.batch > 2 * (self.data.length or 0):
            say("The loader is far past its length. If it is endless, set train.max_steps.")
            self._overdue_batch = math.inf

    def agree(self) -> None:
        """Learn of signals, clocks and `Trainer.stop` on any process."""
        self.state.stop_requested |= self.stopper.agree(self.stop_requested)

    def _finish(self) -> None:
        state = self.state
        self.meter.settle()
        path, state.digest = self.checkpointer.finish()
        self._is_torn = False
        self._record("finished" if state.finished else "paused", digest=state.digest)
        reason = None if state.finished else self.stopper.reason
        messages.closing(state, path, reason)
        if reason:
            raise Interrupted(self.stopper.exit_status)

    def _record(self, status: str, **details: Any) -> None:
        if self._is_in_history and self.folder:
            self._is_in_history = False
            with files.explaining_failure(self.folder.path):
                self.folder.record(status, step=self.state.step, **details)

    def _close(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self.is_open = False
        self.log_files.close()
        if isinstance(error, Diverged):
            error.add_note(
                "Nothing from that step on was saved. Try a lower learning rate or "
                "train.clip_grad_norm, with --allow-change or --restart."
            )
        with suppress(SaveError):  # the first error is the one to report
            self._record("paused" if kind is KeyboardInterrupt else "failed", error=repr(error))
        self.data.close()
        self.evaluator.close()
