"""When a run is saved, under which names, and what goes into the checkpoint."""

import copy
import time
import uuid
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from trainloop import bulk, distributed
from trainloop.checkpoint import contents, files, logs, saver
from trainloop.checkpoint.capture import Capture
from trainloop.checkpoint.deferring import FrozenWeights
from trainloop.config import TrainConfig, is_due
from trainloop.errors import UsageError
from trainloop.hashing import content_hash
from trainloop.reporting.console import say
from trainloop.run import planning
from trainloop.run.starting import Start
from trainloop.state import RunState

if TYPE_CHECKING:
    from trainloop.run.lifecycle import Run

_SECONDS_TO_SEE_FOLDER = 10


def claim_folder(path: Path, stack: ExitStack) -> None:
    """Lock the folder, and see that it can be written and that all processes see it."""

    def lock_and_mark() -> str:
        stack.enter_context(files.locked(path))
        with files.explaining_failure(path):
            mark = files.scratch_for(path / uuid.uuid4().hex)
            files.write(mark, [b"trainloop"])
            files.point(mark.with_suffix(".link"), mark.name)
        return mark.name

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


def kept_names(state: RunState, config: TrainConfig) -> list[str]:
    """The names under which this step is due as a checkpoint that is kept."""
    if state.evaluation_cut:
        return []
    by_step = is_due(state.step, config.save_every_steps) or state.step == config.stop_at_step
    by_epoch = state.batch == 0 and is_due(state.epoch, config.save_every_epochs)
    is_best = state.best is not None and state.best["step"] == state.step
    if not (by_step or by_epoch):
        if not (state.finished or is_best):
            return []
        by_step, by_epoch = state.batch != 0, state.batch == 0
    names = {f"epoch_{state.epoch - 1}": by_epoch, f"step_{state.step}": by_step}
    return [name for name, is_wanted in names.items() if is_wanted]


class Checkpointer:
    """For one `fit`. All processes call these methods together, and the main one writes."""

    def __init__(self, run: "Run", start: Start) -> None:
        self._run, self._start = run, start
        self._state, self._config, self._folder = run.state, run.trainer.config, run.folder
        self._saver = None
        if self._folder and distributed.is_main():
            self._saver = saver.Saver(self._folder, self._config)
        self._frozen = None if self._config.save_frozen else FrozenWeights()
        self._may_defer = self._config.save_in_background
        resumed = start.checkpoint
        self._saved_at = self._position() if resumed else None
        self._newest = resumed and saver.Saved(resumed.path, resumed.manifest["digest"], None)

    def _position(self) -> tuple[int, bool]:
        return self._state.step, self._state.evaluation_cut

    @bulk.collector_paused()
    def _encode(self, may_defer: bool = False) -> tuple[bytes, saver.Tables]:
        """On the main process, the state of all."""
        state, is_alone = self._state, distributed.size() == 1
        if self._frozen:
            self._frozen.in_a_hurry = may_defer
        found = Capture(
            self._start.origin,
            strict=self._folder is not None,
            copies=not is_alone,
            frozen=self._frozen,
        )
        found.own["data"] = self._run.data.state_dict()
        whole = found.contents() if distributed.is_main() else contents.Contents()
        if not is_alone and distributed.differs(content_hash(found.own)):
            whole.processes = distributed.gather(found.own)
        return contents.encode(whole, [state.epoch, state.step, state.batch, state.total_batches])

    def rehearse(self) -> None:
        """Find what cannot be saved now, and not after an hour."""
        if self._folder:
            text, tables = self._encode()
            size = len(text) + sum(t.nbytes for table in tables.values() for t in table.values())
            steps = self._start.total_steps
            planning.check_space(self._folder.path, self._config, self._state, steps, size)

    def save_if_due(self) -> None:
        run, state = self._run, self._state
        self.collect(wait=False)
        names = kept_names(state, self._config)
        is_due = names or run.stopper.reason or run.stopper.save_due
        if not (is_due and self._folder) or self._saved_at == self._position():
            return
        is_safety = not names
        names = names or [f"step_{state.step}{'_unevaluated' if state.evaluation_cut else ''}"]
        if state.best is not None:
            step = state.best["step"]
            state.best.setdefault("checkpoint", names[0] if step == state.step else f"step_{step}")
        run.meter.settle()
        self.collect(wait=True)
        # A checkpoint that is dropped can be made up for only by a run that goes on.
        is_best = state.best is not None and state.best["step"] == state.step
        may_defer = self._may_defer and not (run.should_stop() or is_best)
        text, tables = self._encode(may_defer)
        if self._saver:
            marks = (
                run.evaluator.log_marks if state.evaluation_cut else logs.marks(self._folder.path)
            )
            changing = {
                "state": state.to_json(),
                "logs": {"marks": marks, "means": run.meter.means},
            }
            record = {"names": names, **copy.deepcopy(changing), **self._start.description}
            can_overlap = may_defer and run.has_standard_update and run.trainer.device.type == "cpu"
            overlapped = run.trainer.optimizer if can_overlap else None
            self._saver.start(
                saver.Job(
                    record, text, tables, is_safety, self._trained(tables), overlapped, self._frozen
                )
            )
        self._saved_at = self._position()
        run.stopper.note_save()

    def _trained(self, tables: saver.Tables) -> list[tuple[str, str]]:
        places = {tensor.data_ptr() for tensor in self._start.holdings.trained()}
        return [(f, n) for f in tables for n, one in tables[f].items() if one.data_ptr() in places]

    def collect(self, wait: bool) -> None:
        """Raises the error of a background save."""
        try:
            saved = self._saver.collect(wait) if self._saver else None
        except saver.Overtaken:
            say("Training overtook a save, which is dropped. The run is saved again without haste.")
            self._may_defer = False
            self._run.stopper.request_save()
            return
        self._newest = saved or self._newest
        if saved and saved.twin:
            say(f"{saved.path} reproduced the earlier run bit for bit, so one copy is kept.")

    def finish(self) -> tuple[Path | None, str]:
        """Where the present state is durably saved, if anywhere, and its digest."""
        distributed.on_main(lambda: self.collect(wait=True))
        newest = distributed.gather(self._newest)[0]
        if newest and self._saved_at == self._position():
            return newest.path, newest.digest
        text, tables = self._encode()
        saver.check_finite(tables, self._trained(tables), self._state.step)
        return None, distributed.on_main(lambda: saver.digest(text, tables))

    def close(self, cancel: bool) -> None:
        if self._saver:
            self._saver.close(cancel)
