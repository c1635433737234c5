"""`Trainer.writer`: torch's SummaryWriter, writing into the run's one event file."""

import time
from collections.abc import Callable
from typing import Any

from torch.utils.tensorboard import FileWriter, SummaryWriter

from trainloop.reporting.log_files import LogFiles, Writer


class _EventSink(FileWriter):
    def __init__(self, files: LogFiles, current_step: Callable[[], int]) -> None:
        self._files, self._current_step = files, current_step

    def add_event(self, event: Any, step: int | None = None, walltime: float | None = None) -> None:
        event.wall_time = walltime or time.time()
        event.step = self._current_step() if step is None else int(step)
        self._files.add_event(event)

    def flush(self) -> None:
        pass

    def close(self) -> None:
        pass


class Board(SummaryWriter, Writer):
    """The step defaults to the run's."""

    def __init__(self, files: LogFiles, log_dir: str, current_step: Callable[[], int]) -> None:
        self._sink = _EventSink(files, current_step)
        super().__init__(log_dir)

    def _get_file_writer(self) -> FileWriter:
        return self._sink

    def add_scalars(
        self, main_tag: str, tag_scalar_dict: dict, global_step: Any = None, walltime: Any = None
    ) -> None:
        # torch would start a new event file for each tag, which no resume would cut back.
        for tag, value in tag_scalar_dict.items():
            self.add_scalar(f"{main_tag}/{tag}", value, global_step, walltime)
