"""Where a run is."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

from trainloop.config import TrainConfig
from trainloop.rng import RngStreams


@dataclass
class RunState:
    """Read it anywhere. Only `fit` moves it."""

    rng: RngStreams = field(repr=False)
    # From 0. It moves on after `on_epoch_end`.
    epoch: int = 0
    # Finished updates.
    step: int = 0
    # Batches consumed over all processes: in this epoch, and in the whole run.
    batch: int = 0
    total_batches: int = 0
    batches_per_step: int = 1
    # The newest evaluation, and the best `value` of the monitored metric with its `step`.
    metrics: dict[str, float] = field(default_factory=dict)
    best: dict[str, Any] | None = None
    finished: bool = False
    # Of the training state, as `fit` left it. Equal digests mean equal bits.
    digest: str | None = None

    evaluated_step: int = 0
    # A signal cut this step's evaluation short, so the resume runs it again.
    evaluation_cut: bool = False
    # The epoch's last batch is consumed, and `on_epoch_end` is still to come.
    epoch_exhausted: bool = False
    stop_requested: bool = False
    # Early stopping: the value to beat, and the evaluations since it was set.
    record: float | None = None
    evaluations_since_record: int = 0

    @property
    def step_epoch(self) -> int:
        """The epoch that the last finished step belongs to."""
        return self.epoch - (self.batch == 0)

    def is_at_limit(self, config: TrainConfig) -> bool:
        epochs = self.epoch + self.epoch_exhausted
        return self.step >= (config.max_steps or math.inf) or epochs >= (config.epochs or math.inf)

    def is_over(self, config: TrainConfig) -> bool:
        is_out_of_patience = self.evaluations_since_record >= (config.patience or math.inf)
        return self.stop_requested or is_out_of_patience or self.is_at_limit(config)

    def note_score(self, value: float, mode: str, scheduled: bool) -> None:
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
        if scheduled and beats(self.record):
            self.record, self.evaluations_since_record = value, 0
        elif scheduled:
            self.evaluations_since_record += 1

    def forget_scores(self) -> None:
        self.best, self.record, self.evaluations_since_record = None, None, 0

    def to_json(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _SAVED_FIELDS}

    def load_json(self, saved: dict[str, Any]) -> None:
        for name in _SAVED_FIELDS:
            setattr(self, name, saved[name])


_SAVED_FIELDS = [entry.name for entry in fields(RunState) if entry.name not in ("rng", "digest")]
