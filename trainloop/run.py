"""Everything around the loop: opening a run, resuming it, saving it and closing it."""

import copy
import math
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainloop import building, distributed, planning, replicas, resuming, runtime, saving
from trainloop.checkpoint import contents, files, logs, settings
from trainloop.checkpoint.capture import Capture
from trainloop.checkpoint.folder import Checkpoint, RunFolder, open_checkpoint
from trainloop.checkpoint.origin import Origin
from trainloop.checkpoint.restore import Restore
from trainloop.data.opening import open_source
from trainloop.data.source import Position, Source, Window
from trainloop.errors import Diverged, Interrupted, ResumeError, SaveError, UsageError
from trainloop.evaluation import eval_mode
from trainloop.holdings import Holdings, record_origin
from trainloop.reporting.console import Progress, format_values, say
from trainloop.reporting.log_files import LogFiles
from trainloop.reporting.meter import Meter
from trainloop.stopping import Stopper
from trainloop.update import clear_gradients, forbid_direct_steps

if TYPE_CHECKING:
    from trainloop.trainer import Trainer

_SECONDS_TO_SEE_FOLDER = 10


class Run:
    def __init__(self, trainer: "Trainer") -> None:
        self.trainer, self.state = trainer, trainer.state
        self.data = open_source(trainer.loader, trainer.config.seed, "data")
        self.meter, self.log_files = Meter(), LogFiles()
        self.stop_requested = self.evaluation_abandoned = False
        self.origin: Origin | None = None
        self._scheduler_factory: building.SchedulerFactory | None = None
        self._data_settings: dict[str, Any] | None = None
        self._eval_sources: dict[tuple[int, str], Source] = {}
        self._is_open = self._may_abandon = False
        # An error may have left the state half-way through a step.
        self._is_torn = False

    @cached_property
    def board(self) -> Any:
        from trainloop.reporting.board import Board  # slow to import, and seldom needed

        log_dir = (self.trainer.config.folder or Path()) / "tensorboard"
        return Board(self.log_files, str(log_dir), lambda: self.state.step)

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
        allowed = [allowed] if isinstance(allowed, str) else list(allowed)
        request = resuming.Request(resume_from, restart, allowed)
        config = self.trainer.config
        self._check(request)
        self.stopper = Stopper(config)
        self.folder = RunFolder(config.folder) if config.folder else None
        self.stop_requested = self.evaluation_abandoned = self._is_recorded = False
        self._marks: logs.Marks | None = None
        with ExitStack() as stack:
            stack.enter_context(distributed.sharing_failure())
            stack.enter_context(self.stopper.listening())
            stack.enter_context(runtime.exact_arithmetic(config))
            if self.folder:
                self._claim(self.folder.path, stack)
            stack.push(self._record_failure)
            stack.callback(self._close)
            self._is_open = True
            self._start(request, stack)
            yield self
            self._finish()

    def _check(self, request: resuming.Request) -> None:
        trainer = self.trainer
        if self._is_open:
            raise UsageError("fit is already running on this Trainer")
        if request.restart and request.resume_from is not None:
            raise UsageError("give either --resume-from or --restart, not both")
        if request.restart and self.origin is not None:
            raise ResumeError("this Trainer has already trained: build a new one to restart")
        if trainer.config.monitor and trainer.eval_loader is None:
            raise UsageError("train.monitor needs an eval_loader")
        building.check_scheduler(trainer.scheduler, trainer.config)

    def _claim(self, path: Path, stack: ExitStack) -> None:
        """Lock the folder, and see that it can be written and that all processes see it."""

        def lock_and_mark() -> Path:
            stack.enter_context(files.locked(path))
            with files.explaining_failure(path):
                mark = files.scratch_for(path / uuid.uuid4().hex)
                files.write(mark, [b"trainloop"])
                files.point(mark.with_suffix(".link"), mark.name)
            return mark.relative_to(path)

        mark = path / distributed.on_main(lock_and_mark)
        deadline = time.monotonic() + _SECONDS_TO_SEE_FOLDER  # network file systems lag
        while not mark.exists() and time.monotonic() < deadline:
            time.sleep(0.1)
        sightings = distributed.gather(mark.exists())
        if distributed.is_main():
            with files.explaining_failure(path):
                files.clear_scratch(path)
        if not all(sightings):
            raise UsageError(
                f"process {sightings.index(False)} cannot see {path} as the main process does. "
                "Put train.checkpoint_dir on a file system that all nodes share."
            )

    def _start(self, request: resuming.Request, stack: ExitStack) -> None:
        trainer, config, state = self.trainer, self.trainer.config, self.state
        start = distributed.on_main(lambda: resuming.choose_start(self.folder, request))
        if start is None and self._is_torn:
            raise ResumeError("this Trainer failed half-way with no checkpoint: build a new one")
        if start:
            runtime.adopt_thread_count(start.manifest["environment"]["threads"])
        self.holdings = Holdings(trainer)
        self.holdings.prepare()
        size = self._plan(start)
        origin = self.origin or record_origin(trainer)
        modules = self.holdings.modules.values()
        description = {
            "settings": resuming.config_settings(config, size) | self._identify() | origin.settings,
            "origin": origin.identity,
            "environment": runtime.describe(config, self.trainer.device, modules),
        }
        changes, notes = self._resume(start, origin, description, request) if start else ({}, [])
        self.origin, state.batches_per_step = origin, size
        state.finished = state.is_over(config) and not state.evaluation_cut
        self._first_step, self._saved_as = state.step, start and (state.step, state.evaluation_cut)
        self._start_path = start and start.path
        state.digest = start and start.manifest["digest"]
        self.checkpointer = saving.Checkpointer(
            self.folder, config, state, origin, self.data, description
        )
        stack.push(lambda kind, *_: self.checkpointer.close(cancel=kind is KeyboardInterrupt))
        self._announce(start, changes, notes)
        if not self.should_stop():
            self._seek(request)
        distributed.on_main(lambda: self._rewind_folder(start, request, changes))
        self.progress = stack.enter_context(closing(Progress("step", state.step, self.total_steps)))
        self._parameters = self.holdings.parameters()
        self._buffers_travel = distributed.size() > 1 and bool(self.holdings.buffers())
        if trainer.scaler or distributed.size() > 1:
            stack.enter_context(forbid_direct_steps(self.holdings.optimizers, self._is_stepping))
        self.meter.restart_clock()
        self._is_torn = True

    def _is_stepping(self) -> bool:
        return self.trainer._update is None or self.trainer._update.is_stepping

    def _plan(self, start: Checkpoint | None) -> int:
        """Look at the data, and settle the batches per step and the run's length."""
        trainer, config = self.trainer, self.trainer.config
        earlier = start.manifest["state"] if start else self.state.to_json() if self.origin else {}
        size = config.batches_per_step or earlier.get("batches_per_step") or distributed.size()
        if self._data_settings is None:
            self._data_settings = _identify(self.data, first_start=start is None)
        planning.check_data(config, self.data, size)
        is_custom = not type(trainer).train_step.__module__.startswith("trainloop.")
        modules = list(self.holdings.modules.values())
        planning.check_dealing(self.data, size, modules, is_custom, is_first_start=not earlier)
        self.total_steps = planning.total_steps(config, self.data, size)
        length = planning.schedule_length(config, self.data, size)
        factory = self._scheduler_factory
        if (
            factory
            and trainer.scheduler
            and self.origin is None
            and factory.is_stale(trainer.scheduler, length)
        ):
            trainer.scheduler = factory(length)
        return size

    def _identify(self) -> dict[str, Any]:
        found = dict(self._data_settings or {})
        if self.trainer.config.monitor:  # the evaluation data then decides what is best
            for prefix, source in self._sources(self.trainer.eval_loader).items():
                identity = _identify(source, first_start=False)
                keys = [key for key in identity if key.startswith("data.")]
                found |= {f"eval_{key} {prefix}".strip(" /"): identity[key] for key in keys}
        return found

    def _resume(
        self, start: Checkpoint, origin: Origin, now: dict[str, Any], request: resuming.Request
    ) -> tuple[resuming.Changes, list[str]]:
        state, allowed = self.state, request.allowed

        def check() -> tuple[resuming.Changes, list[str]]:
            changes = resuming.check_settings(start, now["settings"], now["environment"], allowed)
            future = copy.copy(state)
            future.load_json(start.manifest["state"])
            is_over = future.is_over(self.trainer.config) and not future.evaluation_cut
            if is_over and changes.keys() - {"train.patience"}:
                raise ResumeError(
                    f"{start.path} is a finished run, so the new {', '.join(changes)} would have no "
                    "effect. Make the run longer, resume from an earlier checkpoint, or --restart."
                )
            identity = now["origin"], now["environment"]
            return changes, resuming.check_identity(start, *identity, allowed, is_over)

        changes, notes = distributed.on_main(check)
        if changes and self.origin is not None:
            if any(not key.startswith(("train.", "eval_")) for key in changes):
                raise ResumeError("this Trainer has already trained: build a new one to change it")
        saved = contents.read(start)
        with contents.malformed_as_damage(start):
            own, left_fresh = resuming.own_part(start, saved, allowed)
            self.meter.load(start.manifest["logs"]["means"])
        self._is_torn, self.origin = True, origin
        Restore(origin, self.trainer.device, changes.keys() | left_fresh).apply(saved, own)
        state.load_json(copy.deepcopy(start.manifest["state"]))
        if any(key.startswith(("train.monitor", "eval_")) for key in changes):
            state.forget_scores()
        self._restore_data(own["data"], changes)
        return changes, notes

    def _restore_data(self, saved: dict[str, Any], changes: resuming.Changes) -> None:
        reordering = ("data.", "loader.", "train.seed")
        reordering += ("train.batches_per_step",) * self.data.drop_last
        moved = [key for key in changes if key.startswith(reordering)]
        if not any(key.startswith(("data.", "loader.sampler", "loader.proc")) for key in moved):
            self.data.load_state_dict(saved)
        if moved == ["loader.batch_size"]:
            old_size = changes["loader.batch_size"][0]
            self._move_in_epoch(self.data.convert_position(self.state.batch, old_size))
        elif any(not key.startswith("loader.collate_fn") for key in moved):
            self._move_in_epoch(0)

    def _move_in_epoch(self, batch: int) -> None:
        state = self.state
        self.data.abandon_epoch()
        if state.batch and not state.epoch_exhausted:
            state.batch = batch
            if batch == 0:
                say(f"The data or its order has changed, so epoch {state.epoch} starts anew.")

    def _seek(self, request: resuming.Request) -> None:
        """Open the epoch now, so that a stream that is not where it was is refused up front."""
        with closing(Progress("skipping batch", 0, self.state.batch)) as progress:

            def on_skip(done: int) -> None:
                progress.move_to(done)
                if distributed.size() == 1 and self.stopper.signalled():
                    say("Stopped while skipping to the saved position. Nothing has changed.")
                    raise Interrupted(self.stopper.exit_status)

            self.data.on_skip = on_skip
            problem = None
            try:
                if self.state.batch and not self.state.epoch_exhausted:
                    self.data.seek(Position.of(self.state), self.state.batches_per_step)
            except ResumeError as error:
                problem = error
        if problem := next(filter(None, distributed.gather(problem)), None):
            if "data" not in request.allowed:
                raise problem
            self._move_in_epoch(0)

    def _announce(
        self, start: Checkpoint | None, changes: resuming.Changes, notes: list[str]
    ) -> None:
        state, steps, size = self.state, self.total_steps, self.state.batches_per_step
        place = f"step {state.step}" + (f" of {steps}" if steps else "")
        place += f" (epoch {state.epoch}, batch {state.batch})"
        if state.finished:
            say(f"{start.path if start else 'The run'} is finished, so there is nothing to do.")
        elif start or state.step:
            say(f"Continuing from {start.path if start else 'memory'} at {place}.")
        else:
            say(
                f"Starting a new run in {self.folder.path}."
                if self.folder
                else "Starting a new run."
            )
        if not state.finished:
            batch_size = getattr(self.data.loader, "batch_size", None)
            amount = f"{size * batch_size} samples" if batch_size else f"{size} batches"
            processes = f" over {distributed.size()} processes" * (distributed.size() > 1)
            length = f"{steps} updates" if steps else "Updates"
            say(f"{length} of {amount}{processes}, on {self.trainer.device.type}.")
        for key, (old, new) in changes.items():
            say(f"Changed: {key} {old} -> {new}")
        for note in notes:
            say(note)

    def _rewind_folder(
        self, start: Checkpoint | None, request: resuming.Request, changes: resuming.Changes
    ) -> None:
        if self.folder is None:
            return
        with files.explaining_failure(self.folder.path):
            if aside := self.folder.rewind_to(start):
                say(f"What came after this point is kept in {aside}.")
            if not (self.state.finished and self.folder.status == "finished" and aside is None):
                details = {"from": start and start.path.name, "changes": changes}
                self.folder.record("running", step=self.state.step, **details, **request.describe())
                self._is_recorded = True
                self.log_files.open(logs.paths(self.folder.path))

    def should_stop(self) -> bool:
        state, stop_at_step = self.state, self.trainer.config.stop_at_step
        is_paused = state.step >= (math.inf if stop_at_step is None else stop_at_step)
        return state.finished or is_paused or self.stopper.reason is not None

    def next_window(self) -> Window:
        return self.data.take(Position.of(self.state), self.state.batches_per_step)

    def finish_step(self) -> None:
        state = self.state
        clear_gradients(self._parameters)
        if self._buffers_travel:
            replicas.copy_from_main(self.holdings.buffers())
        self.meter.count_step()
        self.progress.move_to(state.step)
        if state.step == self._first_step + 1 and self.folder:
            size = self.checkpointer.rehearse()
            if distributed.is_main():
                config = self.trainer.config
                planning.check_space(self.folder.path, config, state, self.total_steps, size)

    def agree(self) -> None:
        self.state.stop_requested |= self.stopper.agree(self.stop_requested)

    def save_if_due(self) -> None:
        state, stopper = self.state, self.stopper
        self.checkpointer.collect(wait=False)
        names = saving.kept_names(state, self.trainer.config)
        is_due = names or stopper.reason or stopper.save_due
        if is_due and self.folder and self._saved_as != (state.step, state.evaluation_cut):
            self.meter.settle()
            self.checkpointer.save(names, self.meter.means, self._marks)
            self._saved_as = state.step, state.evaluation_cut
            stopper.note_save()

    def _finish(self) -> None:
        state, checkpointer = self.state, self.checkpointer
        self.meter.settle()
        checkpointer.collect(wait=True)
        path = self._start_path
        if newest := distributed.gather(checkpointer.newest)[0]:
            path, state.digest = newest.path, newest.digest
        elif state.step != self._first_step or state.digest is None:
            path, state.digest = None, checkpointer.digest()
        self._is_torn = False
        self._record("finished" if state.finished else "paused", digest=state.digest)
        reason = None if state.finished else self.stopper.reason
        verb = "Finished" if state.finished else f"Stopped by {reason}" if reason else "Paused"
        scores = {f"eval/{name}": value for name, value in state.metrics.items()}
        is_scored = state.finished and scores
        say(
            f"{verb} at step {state.step}{f' with {format_values(scores)}' if is_scored else ''}. "
            f"{f'Saved in {path}' if path else 'Not saved'}, digest {state.digest}."
        )
        if path and not state.finished:
            say("To continue, run it again without --resume-from, --restart or train.stop_at_step.")
        if reason:
            raise Interrupted(self.stopper.exit_status)

    def _record(self, status: str, **details: Any) -> None:
        if self._is_recorded and self.folder:
            self._is_recorded = False
            with files.explaining_failure(self.folder.path):
                self.folder.record(status, step=self.state.step, **details)

    def _record_failure(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if isinstance(error, Diverged) and self.folder:
            error.args = (
                f"{error}, and nothing since was saved. Try a lower rate or train.clip_grad_norm, "
                "with --allow-change or --restart.",
            )
        with suppress(SaveError):  # the first error is the one to report
            self._record("paused" if kind is KeyboardInterrupt else "failed", error=repr(error))

    def _close(self) -> None:
        self._is_open = False
        self.log_files.close()
        self.data.close()
        self._close_eval_sources()

    def _close_eval_sources(self) -> None:
        while self._eval_sources:
            self._eval_sources.popitem()[1].close()

    def _sources(self, loaders: Any) -> dict[str, Source]:
        """By the prefix of their metrics. They last as long as the run, as their workers may."""
        if loaders is None:
            raise UsageError("there is nothing to evaluate on: pass a loader or an eval_loader")
        named = loaders if isinstance(loaders, Mapping) else {"": loaders}
        sources = {}
        for name, loader in named.items():
            if (key := (id(loader), name)) not in self._eval_sources:
                source = open_source(loader, self.trainer.config.seed, f"eval/{name}")
                if distributed.size() > 1:
                    source.identify(first_start=False)
                self._eval_sources[key] = source
            sources[f"{name}/" if name else ""] = self._eval_sources[key]
        return sources

    @contextmanager
    def evaluating(
        self, loaders: Any, checkpoint: str | Path | None
    ) -> Iterator[dict[str, Source]]:
        trainer, holdings = self.trainer, Holdings(self.trainer)
        with ExitStack() as stack:
            if self._is_open:
                self.meter.settle()
            else:
                stack.enter_context(distributed.sharing_failure())
                stack.enter_context(runtime.exact_arithmetic(trainer.config))
                stack.callback(self._close_eval_sources)
                stack.callback(setattr, self, "meter", self.meter)
                self.meter = Meter()
                holdings.prepare()
            if checkpoint is not None:
                stack.enter_context(self._visiting(open_checkpoint(checkpoint)))
            stack.enter_context(self.state.rng.undone())
            stack.enter_context(eval_mode(Holdings(trainer).modules.values()))
            yield self._sources(trainer.eval_loader if loaders is None else loaders)

    @contextmanager
    def _visiting(self, checkpoint: Checkpoint) -> Iterator[None]:
        """Take on a checkpoint's weights and attributes for a while."""
        origin, device = self.origin or record_origin(self.trainer), self.trainer.device
        now = Capture(origin, strict=False, copies=True)
        present, position = now.contents(copies=True), self.state.to_json()
        saved = contents.read(checkpoint)
        changed = settings.differences(checkpoint.manifest["settings"], origin.settings)
        try:
            own = saved.processes[distributed.rank() % len(saved.processes)]
            Restore(origin, device, changed, to_train=False).apply(saved, own)
            self.state.load_json(checkpoint.manifest["state"])
            yield
        finally:
            Restore(origin, device, to_train=False).apply(present, now.own)
            self.state.load_json(position)

    @contextmanager
    def abandonable(self) -> Iterator[None]:
        """If a signal cuts the evaluation in here short, take back all that it has done."""
        assert self.origin is not None
        self.meter.settle()
        before = Capture(self.origin, strict=False, copies=True).own
        means = copy.deepcopy(self.meter.means)
        marks = logs.marks(self.folder.path) if self.folder and distributed.is_main() else None
        self._may_abandon = True
        try:
            yield
        finally:
            self._may_abandon = False
        if self.evaluation_abandoned:
            Restore(self.origin, self.trainer.device).apply(contents.Contents(), before)
            self.meter.load(means)
            self._marks, self.stop_requested = marks, False

    def abandons_evaluation(self) -> bool:
        if self._may_abandon:
            self.stopper.agree()
            # A time limit shorter than the evaluation must not keep the run from ever getting on.
            is_retry = self.state.evaluation_cut and self.stopper.reason == "the time limit"
            self.evaluation_abandoned = self.stopper.reason is not None and not is_retry
        return self._may_abandon and self.evaluation_abandoned


def _identify(source: Source, first_start: bool) -> dict[str, Any]:
    collate = settings.describe("loader.collate_fn", getattr(source.loader, "collate_fn", None))
    return {k: settings.show(k, v) for k, v in source.identify(first_start).items()} | collate
