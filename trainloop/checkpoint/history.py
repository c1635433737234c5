"""The record of a run's starts and stops. Needs no torch."""

import json
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from trainloop.checkpoint import files
from trainloop.text import parse_json_lines

EVENTS_FILE, STATUS_FILE = "history.jsonl", "status"


class History:
    """`history.jsonl`, and the one-word `status` file for job scripts. No crash tears either.

    Each write is made inside `changing`.
    """

    def __init__(self, folder: Path, changing: Callable[[], AbstractContextManager[None]]) -> None:
        self._changing = changing
        self._events_path, self._status_path = folder / EVENTS_FILE, folder / STATUS_FILE
        self._has_noted_save = False

    @property
    def status(self) -> str | None:
        return _read(self._status_path).decode("utf-8-sig", "replace").strip() or None

    @property
    def size(self) -> int:
        return len(_read(self._events_path))

    def events(self) -> list[dict[str, Any]]:
        found = parse_json_lines(_read(self._events_path))
        return [event for event in found if {"time", "status", "step"} <= event.keys()]

    def has(self, details: dict[str, Any]) -> bool:
        """Whether any event has all of these details."""
        return any(details.items() <= event.items() for event in self.events())

    def has_had_checkpoint(self) -> bool:
        """Whether the run has written or used one since it last started from nothing."""
        for event in reversed(self.events()):
            if event.get("saved") or event.get("from") or (event.get("digest") and event["step"]):
                return True
            if "from" in event:
                break
        return False

    def add(self, status: str, **details: Any) -> None:
        event = {"time": time.strftime("%Y-%m-%dT%H:%M:%S%z"), "status": status, **details}
        with self._changing():
            self._write([*self.events(), event])
            files.replace(self._status_path, [f"{status}\n".encode()])

    def note_save(self) -> None:
        """So that even after a kill, a folder that has lost its checkpoints is no new run."""
        if self._has_noted_save:
            return
        with self._changing():
            if (events := self.events()) and not self.has_had_checkpoint():
                self._write([*events[:-1], events[-1] | {"saved": True}])
        self._has_noted_save = True

    def _write(self, events: list[dict[str, Any]]) -> None:
        # Replaced and not appended to, so that no crash leaves half a line.
        files.replace(self._events_path, [json.dumps(one).encode() + b"\n" for one in events])


def _read(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() else b""
