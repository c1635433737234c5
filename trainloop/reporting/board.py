"""`Trainer.writer`: torch's SummaryWriter, writing into the run's one event file."""

import time
from collections.abc import Callable
from typing import Any

from torch.utils.tensorboard import FileWriter, SummaryWriter

from trainloop.state import RunState


class _EventSink(FileWriter):
    """Passes each event on at once, where torch's would queue it for a thread and a new file."""

    def __init__(self, add_event: Callable[[Any], None], state: RunState) -> None:
        self._add_event, self._state = add_event, state

    def add_event(self, event: Any, step: int | None = None, walltime: float | None = None) -> None:
        event.wall_time = walltime or time.time()
        event.step = self._state.step if step is None else int(step)
        self._add_event(event)

    def flush(self) -> None:
        pass

    def close(self) -> None:
        pass


class Board(SummaryWriter):
    """A SummaryWriter whose events a resume cuts back with the logs. Its step is the run's."""

    def __init__(self, add_event: Callable[[Any], None], state: RunState, log_dir: str) -> None:
        self._sink = _EventSink(add_event, state)
        super().__init__(log_dir)

    def _get_file_writer(self) -> FileWriter:
        return self._sink

    def add_scalars(
        self, main_tag: str, tag_scalar_dict: dict, global_step: Any = None, walltime: Any = None
    ) -> None:
        # torch would start a new event file for each tag, which no resume would cut back.
        for tag, value in tag_scalar_dict.items():
            self.add_scalar(f"{main_tag}/{tag}", value, global_step, walltime)
