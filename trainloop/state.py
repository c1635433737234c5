"""Where a run is."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

from trainloop.config import TrainConfig
from trainloop.rng import RngStreams


def is_due(count: int, every: int | None) -> bool:
    return every is not None and count % every == 0


@dataclass
class RunState:
    """Where a run is, as `Trainer.state`. Read it anywhere. Only `fit` moves it."""

    rng: RngStreams = field(repr=False)
    """The run's random numbers. `rng.generator(name)` is a generator that is saved with the run."""
    epoch: int = 0
    """From 0. It moves on after `on_epoch_end`."""
    step: int = 0
    """Finished updates."""
    batch: int = 0
    """Batches consumed in this epoch, over all processes."""
    total_batches: int = 0
    """Batches consumed in the whole run, over all processes."""
    batches_per_step: int = 1
    """Batches in a full update, over all processes."""
    metrics: dict[str, float] = field(default_factory=dict)
    """The results of the newest evaluation."""
    best: dict[str, Any] | None = None
    """The best `value` of the monitored metric, with its `step` and its `checkpoint`."""
    finished: bool = False
    """Whether the run has ended, as opposed to being paused."""
    digest: str | None = None
    """The hash of the training state as `fit` left it. Equal digests mean equal bits."""

    evaluated_step: int = 0
    """The step that `metrics` belong to."""
    evaluation_cut: bool = False
    """A signal cut this step's evaluation short, so a resume runs it again."""
    epoch_exhausted: bool = False
    """The epoch's last batch is consumed, and `on_epoch_end` is still to come."""
    stop_requested: bool = False
    """`Trainer.stop` has been called on some process."""
    record: float | None = None
    """The score to beat, for `patience`."""
    evaluations_since_record: int = 0
    """The run is over when this reaches `patience`."""
    skipped_in_a_row: int = 0
    """The updates that `skip_nonfinite` has skipped since the last good one."""
    weighing: Any = None
    """What the loss divides by, as it was measured at the first step. See `data/weighing.py`."""

    @property
    def step_epoch(self) -> int:
        """The epoch that the last finished step belongs to."""
        return self.epoch - 1 if self.batch == 0 else self.epoch

    @property
    def save_point(self) -> tuple[int, bool]:
        """The step, and whether its evaluation is complete. A later checkpoint's is greater."""
        return self.step, not self.evaluation_cut

    @property
    def is_inside_epoch(self) -> bool:
        """Whether this epoch has both batches that are consumed and batches to come."""
        return self.batch > 0 and not self.epoch_exhausted

    @property
    def is_best_step(self) -> bool:
        """Whether this step's evaluation is the best so far."""
        return self.best is not None and self.best["step"] == self.step

    def logged_metrics(self) -> dict[str, float]:
        """`metrics` under the names that they have in the logs."""
        return {f"eval/{name}": value for name, value in self.metrics.items()}

    def is_evaluation_due(self, config: TrainConfig) -> bool:
        """Whether a periodic one is. The run's last step is evaluated in any case."""
        every = config.eval_every_steps
        return is_due(self.step, every) if every else self.epoch_exhausted

    def is_at_limit(self, config: TrainConfig) -> bool:
        """Whether all planned steps or epochs are trained."""
        epochs = self.epoch + 1 if self.epoch_exhausted else self.epoch
        return self.step >= (config.max_steps or math.inf) or epochs >= (config.epochs or math.inf)

    def is_over(self, config: TrainConfig) -> bool:
        """Whether training has ended: by its length, by `patience` or by `Trainer.stop`."""
        is_out_of_patience = self.evaluations_since_record >= (config.patience or math.inf)
        return self.stop_requested or is_out_of_patience or self.is_at_limit(config)

    def is_finished(self, config: TrainConfig) -> bool:
        """Whether it is over, and owes no evaluation either."""
        return self.is_over(config) and not self.evaluation_cut

    # The loop moves it with these.

    def count_step(self, batches: int, ends_epoch: bool) -> None:
        """Move past an update of so many batches, over all processes."""
        self.step += 1
        self.batch += batches
        self.total_batches += batches
        self.epoch_exhausted = ends_epoch

    def count_epoch(self) -> None:
        """Move to the start of the next epoch."""
        self.epoch, self.batch, self.epoch_exhausted = self.epoch + 1, 0, False

    def note_score(self, value: float, mode: str, is_periodic: bool) -> None:
        """Track the monitored metric.

        The extra evaluation of a run's last step does not count towards patience, so that
        extending the run equals having planned it longer.
        """

        def beats(other: float | None) -> bool:
            if other is None:
                return not math.isnan(value)
            return value < other if mode == "min" else value > other

        if beats(self.best["value"] if self.best else None):
            self.best = {"value": value, "step": self.step}
        if is_periodic and beats(self.record):
            self.record, self.evaluations_since_record = value, 0
        elif is_periodic:
            self.evaluations_since_record += 1

    def name_best_checkpoint(self, name_of_this_step: str) -> None:
        """Before a save, so that the manifest can say where the best checkpoint is."""
        if self.best is not None:
            # An earlier best has no name yet only if the run had no folder then.
            name = name_of_this_step if self.is_best_step else f"step_{self.best['step']}"
            self.best.setdefault("checkpoint", name)

    def forget_scores(self) -> None:
        """Start the search for the best anew, since earlier scores no longer compare."""
        self.best, self.record, self.evaluations_since_record = None, None, 0

    def to_json(self) -> dict[str, Any]:
        """The fields that a manifest holds."""
        return {name: getattr(self, name) for name in _SAVED_FIELDS}

    def load_json(self, saved: dict[str, Any]) -> None:
        """Take on what `to_json` gave."""
        for name in _SAVED_FIELDS:
            setattr(self, name, saved[name])


_SAVED_FIELDS = [entry.name for entry in fields(RunState) if entry.name not in ("rng", "digest")]
