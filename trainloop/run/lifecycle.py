"""Opens a run, accompanies its steps, and closes it."""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainloop import distributed, replicas, runtime
from trainloop.checkpoint import files, logs
from trainloop.checkpoint.folder import RunFolder
from trainloop.checkpoint.origin import Origin
from trainloop.data.opening import open_source
from trainloop.data.source import Position, Window
from trainloop.errors import Diverged, Interrupted, SaveError, UsageError
from trainloop.reporting.console import Progress, say
from trainloop.reporting.log_files import LogFiles
from trainloop.reporting.meter import Meter
from trainloop.run import building, messages, planning, saving, starting
from trainloop.run.evaluator import Evaluator
from trainloop.run.resuming import Request
from trainloop.run.starting import Start
from trainloop.stopping import Stopper
from trainloop.update import Update, clear_gradients, forbid_direct_steps

if TYPE_CHECKING:
    from trainloop.trainer import Trainer


class Run:
    """One for each Trainer. It may be opened several times."""

    # These belong to one `fit`, and are set as it opens.
    stopper: Stopper
    folder: RunFolder | None
    checkpointer: saving.Checkpointer
    progress: Progress
    may_draw_in_update: bool

    def __init__(self, trainer: "Trainer", default_methods: dict[str, Any]) -> None:
        self.trainer, self.state, self._default_methods = trainer, trainer.state, default_methods
        self.data = open_source(trainer.loader, trainer.config.seed, "data")
        self.evaluator = Evaluator(self)
        self.meter, self.log_files = Meter(self.state), LogFiles()
        self.is_open = self.stop_requested = False
        # The step that is under way.
        self.update: Update | None = None
        # None until the Trainer's state has been trained or restored.
        self.origin: Origin | None = None
        self.scheduler_factory: building.SchedulerFactory | None = None
        self.data_settings: dict[str, Any] = {}
        # An error may have left the state half-way through a step or a restore.
        self.is_torn = False

    @cached_property
    def board(self) -> Any:
        from trainloop.reporting.board import Board  # slow to import, and seldom needed

        log_dir = (self.trainer.config.folder or Path()) / "tensorboard"
        return Board(self.log_files, str(log_dir), lambda: self.state.step)

    def is_overridden(self, name: str) -> bool:
        function = getattr(getattr(self.trainer, name), "__func__", None)
        return function is not self._default_methods[name]

    @property
    def has_standard_update(self) -> bool:
        """Whether only trainloop's and torch's own code runs in an update."""
        is_torchs = type(self.trainer.optimizer).__module__.startswith("torch.optim.")
        return is_torchs and not any(map(self.is_overridden, ("train_step", "optimizer_step")))

    def build_scheduler(self, scheduler: Any) -> Any:
        config = self.trainer.config
        if callable(scheduler) and (isinstance(scheduler, type) or not hasattr(scheduler, "step")):
            self.scheduler_factory = building.SchedulerFactory(scheduler, self.trainer.optimizer)
            size = config.batches_per_step or distributed.size()
            return self.scheduler_factory(planning.schedule_length(config, self.data, size))
        return scheduler

    @contextmanager
    def open(
        self, resume_from: str | Path | None, restart: bool, allowed: Iterable[str]
    ) -> Iterator["Run"]:
        request = Request(
            resume_from, restart, [allowed] if isinstance(allowed, str) else [*allowed]
        )
        starting.check_request(self, request)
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
            start = starting.begin(self, request)
            distributed.on_main(lambda: self._rewind_folder(start, request))
            self._prepare_steps(start, stack)
            yield self
            self._finish()

    def _prepare_steps(self, start: Start, stack: ExitStack) -> None:
        trainer, config, is_alone = self.trainer, self.trainer.config, distributed.size() == 1
        self.checkpointer = saving.Checkpointer(self, start)
        stack.push(lambda kind, *_: self.checkpointer.close(cancel=kind is KeyboardInterrupt))
        self.progress = Progress("step", self.state.step, start.total_steps)
        stack.callback(self.progress.close)
        if trainer.scaler or trainer.scheduler or config.clip_grad_norm or not is_alone:
            stack.enter_context(forbid_direct_steps(start.holdings.optimizers, lambda: self.update))
        # Setting the update stream is a tenth of a tiny model's step, and torch never draws there.
        self.may_draw_in_update = not (self.has_standard_update and is_alone)
        self._parameters, self._first_step = start.holdings.parameters(), self.state.step
        self._to_sync = start.holdings if not is_alone and start.holdings.buffers() else None
        self._overdue_batch = math.inf if config.max_steps else 2 * (self.data.length or math.inf)
        self.meter.restart_clock()

    def _rewind_folder(self, start: Start, request: Request) -> None:
        if self.folder is None:
            return
        checkpoint = start.checkpoint
        with files.explaining_failure(self.folder.path):
            if aside := self.folder.rewind_to(checkpoint):
                say(f"What came after this point is kept in {aside}.")
            if self.state.best and "best" not in self.folder.pointers():
                say(f"The best checkpoint so far, of step {self.state.best['step']}, is gone.")
            if aside or not (self.state.finished and self.folder.status == "finished"):
                details = {"from": checkpoint and checkpoint.path.name, "changes": start.changes}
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
        if self._to_sync:
            replicas.copy_from_main(self._to_sync.buffers())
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
        self.is_torn = False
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
