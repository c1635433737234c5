"""How `verify` shortens a run and watches it, without patching anything."""

from typing import Any, Protocol

from trainloop.config import TrainConfig
from trainloop.tracking.tracker import Tracker


class Observer(Protocol):
    """The loop tells it of each step. An ordinary run has none."""

    # Epochs end after so many steps. None leaves them whole.
    steps_per_epoch: int | None = None

    def adjust(self, config: TrainConfig) -> TrainConfig:
        """The settings to run with, in place of the user's."""

    def see_batches(self, batches: list[Any]) -> None:
        """Gets this process's batches, before the step that trains on them."""

    def see_state(self, tracker: Tracker) -> None:
        """Called wherever the run could stop: before its first step, and after each one."""
