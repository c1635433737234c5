"""Appends to metrics.jsonl and to TensorBoard's event file, unbuffered and on the calling thread.

A checkpoint records the files' sizes, so all that was logged before it must be in them.
"""

import io
import json
import math
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from trainloop.errors import SaveError
from trainloop.state import RunState

# How far back the rows that an editor has missed are looked for.
_SEARCHED_BYTES = 16 * 2**20


def as_logged(row: Mapping[str, float]) -> dict[str, float | None]:
    """JSON has no NaN and no infinity."""
    return {name: value if math.isfinite(value) else None for name, value in row.items()}


class _Appender:
    """A log file. What `write` is given is in the file at that path when it returns.

    Args:
        path: Someone may delete it, edit it, or save another file in its place.
        check_folder: Raises if the path has become another run's.
        header: What a new file starts with. None for one of lines.
    """

    def __init__(self, path: Path, check_folder: Callable[[], None], header: bytes | None) -> None:
        self._path, self._check_folder, self._header = path, check_folder, header
        self._open()

    def _open(self) -> None:
        if not self._path.parent.is_dir():
            self._path.parent.mkdir()
        self._file = self._path.open("a+b", buffering=0)
        self._seen = os.fstat(self._file.fileno())
        self._size = self._seen.st_size
        if self._size == 0:
            self._append(self._header or b"")
        elif self._header is None and not _tail_of(self._file, 1).endswith(b"\n"):
            self._append(b"\n")

    def write(self, data: bytes) -> None:
        try:
            if not self._is_as_left():
                self._reopen()
            self._append(data)
        except OSError as error:
            raise SaveError.of(self._path, error) from error

    def _append(self, data: bytes) -> None:
        self._size += len(data)
        while data:
            data = data[self._file.write(data) :]

    def _is_as_left(self) -> bool:
        try:
            now = self._path.stat()
        except FileNotFoundError:
            return False
        return os.path.samestat(now, self._seen) and now.st_size == self._size

    def _reopen(self) -> None:
        """An editor saves the log as it was when it was opened. The old file has the rows since."""
        self._check_folder()
        with self._file as old:
            self._open()
            is_replaced = not os.path.samestat(os.fstat(old.fileno()), self._seen)
            if is_replaced and self._header is None and self._size:
                last_row = _tail_of(self._file, _SEARCHED_BYTES).strip().rpartition(b"\n")[2]
                _, found, later = _tail_of(old, _SEARCHED_BYTES).rpartition(last_row + b"\n")
                self._append(later if found else b"")

    def close(self) -> None:
        self._file.close()


def _tail_of(file: Any, size: int) -> bytes:
    return os.pread(file.fileno(), size, max(0, os.fstat(file.fileno()).st_size - size))


def _record_of(event: Any) -> bytes:
    RecordWriter(buffer := io.BytesIO()).write(event.SerializeToString())
    return buffer.getvalue()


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

    def open(self, paths: dict[str, Path], check_folder: Callable[[], None]) -> None:
        first_event = Event(wall_time=time.time(), file_version="brain.Event:2")
        headers = {"metrics": None, "events": _record_of(first_event)}
        self._files = {name: _Appender(paths[name], check_folder, headers[name]) for name in paths}

    def add_event(self, event: Any) -> None:
        if self._files:
            self._files["events"].write(_record_of(event))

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
