"""The record of a run's starts and stops. Needs no torch."""

import json
import os
import time
from pathlib import Path
from typing import Any

from trainloop.checkpoint import files
from trainloop.text import parse_json_lines


class History:
    """`history.jsonl`, and the one-word `status` file for job scripts. No crash tears either."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._events_path, self._status_path = folder / "history.jsonl", folder / "status"

    @property
    def status(self) -> str | None:
        return self._status_path.read_text().strip() if self._status_path.is_file() else None

    def events(self) -> list[dict[str, Any]]:
        return parse_json_lines(self._read())

    def has(self, details: dict[str, Any]) -> bool:
        """Whether any event has all of these details."""
        return any(details.items() <= event.items() for event in self.events())

    def add(self, status: str, **details: Any) -> None:
        event = {"time": time.strftime("%Y-%m-%dT%H:%M:%S%z"), "status": status, **details}
        with files.explaining_failure(self._folder):
            # Replaced and not appended to, so that no crash leaves half a line.
            files.replace(self._events_path, [self._read(), json.dumps(event).encode() + b"\n"])
            files.replace(self._status_path, [f"{status}\n".encode()])

    def _read(self) -> bytes:
        return self._events_path.read_bytes() if self._events_path.is_file() else b""


def is_restarted_job() -> bool:
    """Whether SLURM or torchrun is running this job's command a second time."""
    counts = (os.getenv(f"{name}_RESTART_COUNT", "0") for name in ("SLURM", "TORCHELASTIC"))
    return any(count not in ("", "0") for count in counts)
