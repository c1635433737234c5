"""One call of `fit`: it restores the run, saves it as it goes, and records how it ended."""

import copy
import math
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from typing import Any

from trainloop import bulk, secrets, sharded
from trainloop.checkpoint import format, log_ends, shared_writer, writer
from trainloop.checkpoint.folder import RunFolder
from trainloop.checkpoint.manifest import Manifest
from trainloop.checkpoint.shared_writer import SharedWriter
from trainloop.checkpoint.writer import CheckpointWriter, Written
from trainloop.config import TrainConfig
from trainloop.data.source import Source
from trainloop.errors import Interrupted, SaveError
from trainloop.hashing import content_hash
from trainloop.parallel import processes
from trainloop.parallel.single import Parallel
from trainloop.reporting.console import Progress, say
from trainloop.reporting.logs import Logs
from trainloop.reporting.meter import Meter
from trainloop.run import changes, format_1, messages, resume, schedule_free, sharing, spreading
from trainloop.run.evaluation import EvaluationGuard
from trainloop.run.limits import Limits
from trainloop.run.lost_steps import LostSteps
from trainloop.run.opening import Opening
from trainloop.run.plan import Plan, check_space
from trainloop.run.tracking import Tracking
from trainloop.state import RunState, is_due
from trainloop.tracking import settings
from trainloop.tracking.captured import Unsaveable, refusal_of
from trainloop.tracking.parts import Parts


class Attempt:
    """One call of `fit`. A run that is stopped and started again has several.

    The constructor and `read_checkpoint` may refuse the resume, and change nothing. `begin` is the
    first to touch the state or the folder. Once `conclude` has returned, the state is on disk.
    All processes make the same calls, and the main one alone changes the run's folder.
    """

    def __init__(
        self,
        opening: Opening,
        plan: Plan,
        description: changes.Description,
        tracking: Tracking,
        parts: Parts,
        state: RunState,
        data: Source,
        meter: Meter,
        logs: Logs,
        parallel: Parallel,
    ) -> None:
        self._arguments = plan, description, tracking, parts, state, data, meter, logs, parallel
        self._parallel = parallel
        self.tracking, self.parts = tracking, parts
        self._tracker = tracker = tracking.tracker
        self._opening, self._plan = opening, plan
        self.config, self._signals, self._folder = opening.config, opening.signals, opening.folder
        self._state, self._data, self._meter, self._logs = state, data, meter, logs

        # How the run differs from the checkpoint's, and what each manifest is to say of it.
        self._comparison = processes.on_main(
            lambda: changes.compare(opening, description, state, tracker)
        )
        first = {k: settings.show(k, v) for k, v in self._comparison.first_values.items()}
        description = description._replace(settings=description.settings | first)
        self._description = changes.with_first_weights(description, opening)

        self.progress = Progress("step", plan.total_steps)
        self.evaluation_guard = EvaluationGuard(self._signals, self._folder, tracker, state, meter)
        self._checkpoint_writer: CheckpointWriter | None = None
        self._limits = Limits(self.config, parts, data, parallel, opening.checkpoint)
        # The newest checkpoint on disk, and the save point of the last save that was started.
        self._newest: Written | None = None
        self._last_save_point: tuple[int, bool] | None = None
        if checkpoint := opening.checkpoint:
            folder = self._folder  # which gets a copy of one from elsewhere
            label = folder.label_of(folder.path / checkpoint.name) if folder else str(checkpoint)
            self._newest = Written(checkpoint.name, label, checkpoint.manifest["digest"])
            self._last_save_point = checkpoint.save_point
        self._lost_steps = self._find_lost_steps()
        self._has_stepped = self._has_rehearsed = False
        self._owes_end_record = False
        self._overdue_batch = plan.overdue_batch
        is_of_format_1 = checkpoint is not None and checkpoint.manifest["format"] == 1
        self.old_weights = format_1.OldWeights(state) if is_of_format_1 else None
        self.is_new_run = plan.is_first_start
        is_new = self.is_new_run or "train.monitor" in self._comparison.changes
        self.has_new_monitor = is_new and self.config.monitor is not None

    # Resuming.

    def _find_lost_steps(self) -> LostSteps | None:
        """None unless the run is to repeat what it did after the checkpoint."""
        folder, checkpoint = self._folder, self._opening.checkpoint
        if not (folder and checkpoint and processes.is_main()) or self._comparison.changes:
            return None
        return LostSteps(folder, checkpoint) if folder.holds(checkpoint) else None

    def taken_over(self) -> "Attempt":
        """For a run in a store, a new attempt: an earlier start may have committed meanwhile."""
        if not (self._folder and self._folder.is_mirrored):
            return self
        return Attempt(self._opening.taken_over(self._comparison.is_finished), *self._arguments)

    def read_checkpoint(self) -> resume.Saved | None:
        """None for a new run, and for a second `fit` on a Trainer that has no folder."""
        checkpoint, allowed = self._opening.checkpoint, self._opening.request.allowed
        if checkpoint is None:
            return None
        with sharing.on_every_process(checkpoint, self.config.work_dir) as own_copy:
            return resume.read(own_copy, allowed, self._tracker.device, self._parallel.is_sharded)

    def begin(self, saved: resume.Saved | None, has_custom_step: bool) -> None:
        """Put the state, the data and the folder back to where the checkpoint saw them."""
        state, data = self._state, self._data
        if self._folder and self._parallel.is_sharded:
            self._checkpoint_writer = SharedWriter(self._folder, self.config)
        elif self._folder and processes.is_main():
            self._checkpoint_writer = CheckpointWriter(self._folder, self.config)
        if saved:
            self._start_optimizers()  # or their switch to training would move the restored weights
            self._tracker.keep(self._comparison.first_values)
            resume.restore(saved, self._comparison, self._tracker, state, data, self._meter)
            self.tracking.side_effects.load(saved.manifest["changed_by_steps"])
            spreading.spread(self._tracker.roots, self.parts, self._parallel, self._tracker.device)
        self._start_optimizers()
        self.tracking.begin_attempt()
        state.batches_per_step = self._plan.batches_per_step
        state.finished = state.is_finished(self.config)
        device = self._tracker.device.type
        messages.say_opening(
            self._opening, self._plan, self._comparison, state, data, self.parts, device
        )
        if not state.finished:
            self._limits.say_known(has_custom_step, saved)
        if not self.should_stop():
            resume.seek(data, state, self._signals, self._opening.request.allowed)
        if folder := self._folder:
            processes.on_main(lambda: self._rewind(folder))
        self.progress.start(state.step)
        self._meter.restart_clock()

    def _start_optimizers(self) -> None:
        for optimizer in schedule_free.among(self.parts.optimizers.values()):
            optimizer.train()

    def _rewind(self, folder: RunFolder) -> None:
        state, checkpoint = self._state, self._opening.checkpoint
        with folder.changing():  # as one change, so that no commit holds half of it
            aside = folder.rewind_to(checkpoint)
            if aside:
                say(f"What came after this point is kept in {folder.label_of(aside)}.")
            if state.best and "best" not in folder.pointers():
                say(f"The best checkpoint so far, of step {state.best['step']}, is gone.")
            if state.finished and folder.history.status == "finished" and not aside:
                return  # starting a finished run again leaves no trace
            name = checkpoint.path.name if checkpoint else None
            details = {"from": name, "changes": self._comparison.changes}
            request = self._opening.request
            details |= request.job.details() | {"request": request.summary}
            folder.history.add("running", step=state.step, **details)
            self._owes_end_record = True
            self._logs.open(log_ends.paths(folder.path), folder.check_lock)

    # Between the steps.

    def note_step(self) -> None:
        """Show the progress, and say so if the epoch looks endless."""
        state = self._state
        self.progress.move_to(state.step)
        self._has_stepped = True
        self._limits.note_step()
        # The first limit is twice the loader's length at the start. The length is asked for again
        # only past that, since it may be slow to get, and a curriculum may have added data.
        if state.batch > self._overdue_batch and state.batch > 2 * (self._data.length or 0):
            say("The loader is far past its length. If it is endless, set train.max_steps.")
            self._overdue_batch = math.inf

    def watching_batch(self) -> AbstractContextManager[None]:
        return self._limits.watching_batch(self._tracker)

    def note_weighing(self) -> None:
        """Call it once the loss has been measured, which a resume does again after a change."""
        checkpoint, now = self._opening.checkpoint, self._state.weighing
        before = checkpoint.manifest["state"]["weighing"] if checkpoint else None
        if before and now and before != now and "unmeasured" not in (before["kind"], now["kind"]):
            say("Note: the loss now counts other things, so the batches have other weights.")

    def note_row(self, row: dict[str, float]) -> None:
        if self._lost_steps:
            self._lost_steps.check(row)

    def request_stop(self) -> None:
        self._signals.stop_requested = True

    def agree_on_stopping(self) -> None:
        """Learn of signals, clocks and `request_stop` on any process."""
        self._state.stop_requested |= self._signals.agree()

    def should_stop(self) -> bool:
        state, stop_at_step = self._state, self.config.stop_at_step
        is_paused = stop_at_step is not None and state.step >= stop_at_step
        return state.finished or is_paused or self._signals.reason is not None

    # Saving.

    def save_if_due(self, is_ending: bool = False) -> None:
        """Hand the state to the writer. It returns when training may change the state again."""
        state, signals = self._state, self._signals
        self._collect_save(wait=False)
        if self._folder is None or self._last_save_point == state.save_point:
            return
        self._folder.check()
        suffix = "_unevaluated" if state.evaluation_cut else ""
        if names := _names_due(state, self.config):
            self._save(names, is_safety=False)
        elif is_ending or signals.reason or signals.is_safety_save_due or self._finds_gaps():
            self._save([f"step_{state.step}{suffix}"], is_safety=True)

    def _finds_gaps(self) -> bool:
        """Look after the first step and each epoch, and not only at a save after an hour."""
        if not self._has_stepped or (self._has_rehearsed and self._state.batch > 0):
            return False
        return bool(self._capture()[1])

    def _save(self, names: list[str], is_safety: bool) -> None:
        """A state that has gaps is saved without them, so that refusing it costs no step."""
        state = self._state
        state.name_best_checkpoint(names[0])
        self._meter.settle()  # which raises if a loss was not finite
        self._collect_save(wait=True)
        encoded, gaps = self._capture()
        if self._checkpoint_writer:
            draft, trained = self._draft(names, encoded, gaps), self.parts.trained_tensors()
            self._checkpoint_writer.start(draft, encoded, trained, is_safety)
        self._last_save_point = state.save_point
        self._signals.restart_save_clock()
        if gaps:
            self.wait_for_save()
            raise refusal_of(list(gaps.values()), f"Step {state.step} is saved as {names[0]}")

    def _draft(self, names: list[str], encoded: format.Encoded, gaps: Iterable[str]) -> Manifest:
        """The manifest, but for what the writer learns of the files."""
        state, ends = self._state, self.evaluation_guard.log_ends_before
        if self._folder and processes.is_main() and not state.evaluation_cut:
            ends = log_ends.measure(self._folder.path)
        # A global that the run changes is state, and no longer counts as code.
        changed, origin = self._tracker.changed_variables(), self._description.origin
        return {
            "names": names,
            "state": copy.deepcopy(state.to_json()),
            # "marks" is the format's word for the ends of the logs.
            "logs": {"marks": ends, "means": copy.deepcopy(self._meter.means)},
            **self._description._asdict(),
            "origin": {key: origin[key] for key in origin if key not in changed},
            "lacks": list(gaps),
            "sharded": encoded.sharded_names(),
            "changed_by_steps": self.tracking.side_effects.state(),
        }

    @bulk.collector_paused()
    def _capture(self) -> tuple[format.Encoded, dict[str, Unsaveable]]:
        """A checkpoint's content, complete on each process that writes, and by path what it lacks.

        Its tensors are the live ones.
        """
        parallel = self._parallel
        parallel.release()
        self.tracking.settle_evaluation_data()
        captured, gaps = self._tracker.capture(
            save_frozen=self.config.save_frozen,
            with_weights=processes.is_main() or parallel.is_sharded,
            copies=processes.size() > 1,  # to send them to the main process
            scored=schedule_free.scored_copies(self.parts.optimizers.values()),
        )
        (own,) = captured.processes
        own["data"] = self._data.state_dict()
        # The checkpoint gets one entry if the processes agree on it, or else one for each.
        if processes.size() > 1 and processes.differs(content_hash(own, _form_of_shard)):
            captured.processes = parallel.gather_state(own)
            self._limits.note_own_state(captured.processes)
        gathered = parallel.gather_state((captured.globals[0], gaps))
        captured.globals = [variables for variables, _ in gathered]
        encoded = format.encode(captured, self._state)
        if parallel.is_sharded:
            encoded = encoded.in_parts()
        if self._folder and not self._has_rehearsed and processes.is_main():
            check_space(self._folder, self.config, self._state, self._plan, encoded.nbytes)
        self._has_rehearsed = True
        return encoded, {path: error for _, own in gathered for path, error in own.items()}

    def wait_for_save(self) -> None:
        """Until all that has been saved would survive the loss of this machine."""
        processes.on_main(lambda: self._collect_save(wait=True))
        self._flush()

    def _flush(self) -> None:
        if folder := self._folder:
            processes.on_main(lambda: folder.flush(is_hurried=self._signals.reason is not None))

    def _collect_save(self, wait: bool) -> None:
        """Take note of a save that has ended. Its error, if any, is raised here."""
        if (
            self._checkpoint_writer
            and self._folder
            and (written := self._checkpoint_writer.collect(wait))
        ):
            self._newest = written
            if self._folder.has_set_aside(written.name, written.digest):
                say(f"{written.label} reproduced the earlier run bit for bit.")

    # Ending.

    def conclude(self) -> None:
        """Wait until the last checkpoint is on disk, and say where the run stands."""
        state = self._state
        self._meter.settle()
        path, state.digest = self._final_checkpoint()
        self._record_end("finished" if state.finished else "paused", digest=state.digest)
        self._flush()
        messages.say_closing(state, path, self._signals.reason)

    def _final_checkpoint(self) -> tuple[str | None, str]:
        """Where the present state is saved, if anywhere, and its digest."""
        self.wait_for_save()
        newest = processes.gather(self._newest)[0]
        if newest and self._last_save_point == self._state.save_point:
            return newest.label, newest.digest
        encoded, trained = self._capture()[0], self.parts.trained_tensors()
        if self._parallel.is_sharded:
            return None, shared_writer.digest_of(encoded, trained, self._state.step)
        return None, processes.on_main(lambda: writer.digest_of(encoded, trained, self._state.step))

    def raise_if_interrupted(self) -> None:
        """So that the code after `fit` never takes a half-trained model for a finished one."""
        if self._signals.reason and not self._state.finished:
            raise Interrupted(self._signals.exit_status)

    def close(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        """Ends every attempt that has begun, with the error that ended it, if any."""
        is_second_ctrl_c = kind is KeyboardInterrupt
        try:
            self.progress.close()
            if self._checkpoint_writer:
                self._checkpoint_writer.close(cancel=is_second_ctrl_c)
        finally:  # the wait for the writer may be interrupted too
            self._logs.close()
            # After `conclude` the end is already recorded, and this does nothing.
            with suppress(SaveError):  # the first error is the one to report
                self._record_end(
                    "paused" if is_second_ctrl_c else "failed", error=secrets.hide(repr(error))
                )
        if error and self._folder and not is_second_ctrl_c:
            try:
                self._folder.flush(is_hurried=True)
            except SaveError as problem:
                if problem is not error:
                    error.add_note(f"Also, {problem}")

    def _record_end(self, status: str, **details: Any) -> None:
        """Record how this attempt ended, once, and only if its start was recorded."""
        if self._owes_end_record and self._folder:
            self._owes_end_record = False
            self._folder.release_space()
            self._folder.history.add(status, step=self._state.step, **details)


def _form_of_shard(value: Any) -> Any:
    """Each process has other rows of it, and yet they agree."""
    return sharded.is_sharded(value) and (value.dtype, value.shape)


def _names_due(state: RunState, config: TrainConfig) -> list[str]:
    """The names to keep this step under. The first is its folder, and a second is a link to it."""
    if state.evaluation_cut:
        return []
    is_epoch_end = state.batch == 0
    names = []
    if is_epoch_end and is_due(state.epoch, config.save_every_epochs):
        names.append(f"epoch_{state.epoch - 1}")
    if is_due(state.step, config.save_every_steps) or state.step == config.stop_at_step:
        names.append(f"step_{state.step}")
    if not names and (state.finished or state.is_best_step):
        names.append(f"epoch_{state.epoch - 1}" if is_epoch_end else f"step_{state.step}")
    return names
