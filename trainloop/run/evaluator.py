"""Sets the stage for an evaluation, and leaves no trace of it."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainloop import distributed, runtime
from trainloop.checkpoint import contents, logs, settings
from trainloop.checkpoint.capture import Capture
from trainloop.checkpoint.folder import Checkpoint, open_checkpoint
from trainloop.checkpoint.restore import Restore
from trainloop.data.opening import open_source
from trainloop.data.search import unsharded
from trainloop.data.source import Source
from trainloop.errors import UsageError
from trainloop.evaluation import eval_mode
from trainloop.reporting.meter import Meter
from trainloop.run import messages
from trainloop.run.holdings import Holdings, record_origin
from trainloop.stopping import TIME_LIMIT

if TYPE_CHECKING:
    from trainloop.run.lifecycle import Run


class Evaluator:
    def __init__(self, run: "Run") -> None:
        self._run, self._trainer = run, run.trainer
        self._sources: dict[tuple[int, str], Source] = {}
        # Cuts evaluations short, for `verify`.
        self.step_limit: int | None = None
        self._may_abandon = self.was_abandoned = False
        # How long the logs were before the abandoned evaluation.
        self.log_marks: logs.Marks | None = None

    def sources(self, loaders: Any) -> dict[str, Source]:
        """By the prefix of their metrics. They last as long as the run, as their workers may."""
        if loaders is None:
            raise UsageError("there is nothing to evaluate on: pass a loader or an eval_loader")
        sources = {}
        for name, loader in loaders.items() if isinstance(loaders, Mapping) else [("", loaders)]:
            source = self._sources.get((id(loader), name))
            if source is None:
                source = open_source(loader, self._trainer.config.seed, "eval")
                source.step_limit = self.step_limit
                if distributed.size() > 1:
                    with unsharded(loader):
                        source.identify(first_start=False)
                self._sources[id(loader), name] = source
            sources[f"{name}/" if name else ""] = source
        return sources

    def close(self, keep: Any = ()) -> None:
        for key in self._sources.keys() - keep:
            self._sources.pop(key).close()

    @contextmanager
    def session(self, loaders: Any, checkpoint: str | Path | None) -> Iterator[dict[str, Source]]:
        run, trainer = self._run, self._trainer
        holdings = Holdings(trainer)
        with ExitStack() as stack:
            if loaders is not None or not run.is_open:
                stack.callback(self.close, keep=set(self._sources))
            if not run.is_open:
                stack.enter_context(distributed.sharing_failure())
                stack.enter_context(runtime.exact_arithmetic(trainer.config))
                stack.callback(setattr, run, "meter", run.meter)
                run.meter = Meter(run.state)
                holdings.prepare()
            elif checkpoint is not None:  # it may be the one that is being written
                distributed.on_main(lambda: run.checkpointer.collect(wait=True))
            if checkpoint is not None:
                stack.enter_context(self._visiting(open_checkpoint(checkpoint)))
                holdings = Holdings(trainer)
            stack.enter_context(run.state.rng.undone())
            stack.enter_context(eval_mode(holdings.modules.values()))
            loaders = trainer.eval_loader if loaders is None else loaders
            if distributed.size() > 1:
                stack.enter_context(unsharded(loaders))
            yield self.sources(loaders)

    @contextmanager
    def _visiting(self, checkpoint: Checkpoint) -> Iterator[None]:
        """Take on a checkpoint's weights and attributes for a while."""
        state, device = self._run.state, self._trainer.device
        origin = self._run.origin or record_origin(self._trainer)
        now = Capture(origin, strict=False, copies=True)
        present, position = now.contents(copies=True), state.to_json()
        saved = contents.read(checkpoint, optimizers=None)
        changed = settings.differences(checkpoint.manifest["settings"], origin.settings)
        messages.other_model(changed)
        try:
            own = saved.processes[distributed.rank() % len(saved.processes)]
            Restore(origin, device, changed, to_train=False).apply(saved, own)
            state.load_json(checkpoint.manifest["state"])
            yield
        finally:
            Restore(origin, device, to_train=False).apply(present, now.own)
            state.load_json(position)

    @contextmanager
    def abandonable(self) -> Iterator[None]:
        """If a signal cuts the evaluation in here short, take back all that it has done."""
        run = self._run
        assert run.origin is not None
        run.meter.settle()
        before = Capture(run.origin, strict=False, copies=True).own
        means, stop_requested = copy.deepcopy(run.meter.means), run.stop_requested
        self.log_marks = (
            logs.marks(run.folder.path) if run.folder and distributed.is_main() else None
        )
        self._may_abandon = True
        try:
            yield
        finally:
            self._may_abandon = False
        if self.was_abandoned:
            Restore(run.origin, self._trainer.device).apply(contents.Contents(), before)
            run.meter.load(means)
            run.stop_requested = stop_requested

    def should_abandon(self) -> bool:
        if self._may_abandon:
            stopper = self._run.stopper
            stopper.agree()
            # A time limit shorter than the evaluation must not keep the run from ever getting on.
            is_retry = self._run.state.evaluation_cut and stopper.reason == TIME_LIMIT
            self.was_abandoned = stopper.reason is not None and not is_retry
        return self._may_abandon and self.was_abandoned
