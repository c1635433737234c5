"""Lines and the progress bar. Only the main process prints."""

import math
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tqdm import tqdm

from trainloop.parallel import processes
from trainloop.text import is_terminal

_SECONDS_BETWEEN_LINES = 10


def say(text: str) -> None:
    if processes.is_main() and sys.stdout is not None:
        # A closed pipe must not cost the checkpoint: `| tee` dies of the same signal as the job.
        with suppress(OSError, ValueError):
            tqdm.write(text, nolock=True)
            sys.stdout.flush()


def format_values(values: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.5g}" for name, value in values.items())


class Progress:
    """A bar on a terminal, and a plain line now and then anywhere else."""

    def __init__(self, unit: str, total: int | None) -> None:
        self._unit, self._total = unit, total
        self._next_line = math.inf
        self._bar: Any = None
        self._details = ""

    def start(self, done: int) -> None:
        self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
        if processes.is_main() and is_terminal(sys.stderr):
            self._bar = tqdm(
                initial=done, total=self._total, unit=self._unit, leave=False, dynamic_ncols=True
            )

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
