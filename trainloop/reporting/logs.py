"""Appends to metrics.jsonl and to TensorBoard's event file, unbuffered and on the calling thread.

A checkpoint records the files' sizes, so all that was logged before it must be in them.
"""

import json
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from trainloop.errors import SaveError
from trainloop.state import RunState


def as_logged(row: Mapping[str, float]) -> dict[str, float | None]:
    """JSON has no NaN and no infinity."""
    return {name: value if math.isfinite(value) else None for name, value in row.items()}


class _Appender:
    """A log file. What `write` is given is in the file when it returns."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("ab", buffering=0)
        self.is_empty = self._file.tell() == 0

    def write(self, data: bytes) -> None:
        try:
            while data:
                data = data[self._file.write(data) :]
        except OSError as error:
            raise SaveError.of(Path(self._file.name), error) from error

    def close(self) -> None:
        self._file.close()


class Logs:
    """The two logs of a run, which get the same rows.

    It drops what it is given while closed: outside `fit`, and on all processes but the main one.
    """

    def __init__(self, state: RunState) -> None:
        self._state = state
        self._files: dict[str, _Appender] = {}
        self._board: Any = None

    def board(self, folder: Path | None) -> Any:
        """The SummaryWriter for the user's own images, texts and curves."""
        if self._board is None:
            from trainloop.reporting.board import Board  # slow to import, and seldom needed

            self._board = Board(self.add_event, self._state, str(Path(folder or "", "tensorboard")))
        return self._board

    def is_board(self, value: Any) -> bool:
        return self._board is not None and value is self._board

    def open(self, paths: dict[str, Path]) -> None:
        self._files = {name: _Appender(path) for name, path in paths.items()}
        if self._files["events"].is_empty:
            self.add_event(Event(wall_time=time.time(), file_version="brain.Event:2"))

    def add_event(self, event: Any) -> None:
        if self._files:
            RecordWriter(self._files["events"]).write(event.SerializeToString())

    def add_row(self, row: dict[str, float]) -> None:
        if not self._files:
            return
        line = json.dumps(as_logged(row), ensure_ascii=False)
        self._files["metrics"].write(line.encode() + b"\n")
        event = Event(wall_time=time.time(), step=int(row["step"]))
        for name, value in row.items():
            if name not in ("step", "epoch"):
                event.summary.value.add(tag=name, simple_value=value)
        self.add_event(event)

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()
