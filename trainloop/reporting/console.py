"""Lines and the progress bar. Only the main process prints."""

import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tqdm import tqdm

from trainloop import distributed

_SECONDS_BETWEEN_LINES = 10


def say(text: str) -> None:
    if distributed.is_main():
        # A closed pipe must not cost the checkpoint: `| tee` dies of the same signal as the job.
        with suppress(OSError):
            tqdm.write(text, nolock=True)
            sys.stdout.flush()


def format_values(values: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.5g}" for name, value in values.items())


class Progress:
    """A bar on a terminal, and a plain line now and then anywhere else."""

    def __init__(self, unit: str, done: int, total: int | None) -> None:
        self._unit, self._total = unit, total
        self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
        self._bar: Any = None
        self._details = ""
        if distributed.is_main() and sys.stderr.isatty():
            self._bar = tqdm(initial=done, total=total, unit=unit, leave=False, dynamic_ncols=True)

    def describe(self, details: str) -> None:
        self._details = details
        if self._bar is not None:
            self._bar.set_postfix_str(details, refresh=False)

    def move_to(self, done: int) -> None:
        if self._bar is not None:
            self._bar.update(done - self._bar.n)
        elif time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
            position = f"{self._unit} {done}" + (f"/{self._total}" if self._total else "")
            say(f"{position}: {self._details}" if self._details else position)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
