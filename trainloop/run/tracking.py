"""Tells the tracker and the data's watch what the loop is doing, and describes the run."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

from trainloop.config import TrainConfig
from trainloop.run import runtime
from trainloop.run.changes import Description
from trainloop.run.data_watch import DataWatch
from trainloop.run.evaluation import EvalSources
from trainloop.run.plan import Plan
from trainloop.state import RunState
from trainloop.tracking.curriculum import QUICK, THOROUGH
from trainloop.tracking.side_effects import SideEffects
from trainloop.tracking.tracker import Tracker

_UNWATCHED = nullcontext()


class Tracking:
    """All that is known of the user's objects. It lasts from a Trainer's first `fit` to its last.

    `runs_compute_loss` says whether an evaluation may run the code of a training step.
    """

    def __init__(self, tracker: Tracker, data: DataWatch, runs_compute_loss: bool) -> None:
        self.tracker, self.data = tracker, data
        self.side_effects = SideEffects(tracker)
        self._runs_compute_loss = runs_compute_loss
        self._is_first_step = True
        self._has_new_eval_data = False

    def begin_attempt(self) -> None:
        self._is_first_step = True

    def watching_step(self, state: RunState) -> AbstractContextManager[None]:
        """A first step is watched closely. For the others, a lookout over the data must do."""
        if self._runs_compute_loss:
            # An epoch's first step counts by itself, since the whole epoch may undo its changes.
            if 0 < state.batch <= state.batches_per_step:
                self.side_effects.pause()
            self.side_effects.watch_steps()
        is_first, self._is_first_step = self._is_first_step or state.batch == 0, False
        return self.data.watching(QUICK) if is_first else _UNWATCHED

    def watching_epoch_end(self) -> AbstractContextManager[None]:
        self.side_effects.pause()
        return self.data.watching(THOROUGH)

    @contextmanager
    def evaluating(self, restart_workers: Callable[[], None]) -> Iterator[None]:
        self.side_effects.pause()
        with self.data.evaluating():
            self.settle_evaluation_data()
            if self._has_new_eval_data:
                restart_workers()
            self._has_new_eval_data = False
            yield

    def settle_evaluation_data(self) -> None:
        self._has_new_eval_data |= self.data.settle_evaluation()


def describe_run(
    config: TrainConfig, plan: Plan, tracking: Tracking, sources: EvalSources, eval_loader: Any
) -> Description:
    """Call it after the tracker has started, since loading samples may fill a cache on `self`."""
    tracker, settings, eval_data = tracking.tracker, dict(plan.settings), {}
    # Without a monitor this only tells a finished run's evaluation data, and is worth no error.
    with nullcontext() if config.monitor else suppress(Exception):
        eval_data = sources.identify(eval_loader, config.seed)
    data, sampler = tracking.data.describe_training()
    eval_values = tracking.data.describe_evaluation()
    origin = tracker.origin | sampler | {"eval_data": eval_loader is not None}
    if config.monitor:  # the evaluation data then decides which checkpoint is the best
        settings, data = settings | eval_data, data | eval_values
    else:
        origin |= eval_data | eval_values | {"eval_data.batches": config.eval_batches}
    environment = runtime.describe(config, tracker.device, tracker.baseline.libraries)
    return Description(settings | tracker.settings, data, origin, environment)
