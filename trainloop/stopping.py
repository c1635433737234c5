"""Signals and clocks. They only set flags, which the loop reads after each step."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from trainloop import distributed
from trainloop.config import TrainConfig

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
TIME_LIMIT = "the time limit"
_REASONS = ("Ctrl-C", "SIGTERM", "SIGUSR1", TIME_LIMIT)
clock = time.monotonic


class Stopper:
    """The flags of one `fit`. `reason` and `save_due` are the same on every process."""

    def __init__(self, config: TrainConfig) -> None:
        self.reason: str | None = None
        self.save_due = False
        self._received: set[int] = set()
        self._deadline = clock() + 60 * (config.stop_after_minutes or math.inf)
        self._save_interval = 60 * (config.save_every_minutes or math.inf)
        self.note_save()

    @property
    def exit_status(self) -> int:
        return 130 if self.reason == "Ctrl-C" else 75

    def note_save(self) -> None:
        self._next_save = clock() + self._save_interval

    def request_save(self) -> None:
        self._next_save = clock()

    def is_signalled(self) -> bool:
        """For a single process, between steps."""
        if self._received:
            self.agree()
        return bool(self._received)

    def agree(self, stop_requested: bool = False) -> bool:
        """Update the flags from all processes. Returns whether any called `Trainer.stop`."""
        now = clock()
        self.save_due = False
        if (
            distributed.size() == 1
            and not self._received
            and now < min(self._deadline, self._next_save)
        ):
            return stop_requested
        own = [number in self._received for number in STOP_SIGNALS]
        own += [now >= self._deadline, now >= self._next_save, stop_requested]
        *reasons, save_due, any_requested = distributed.total(own)
        self.save_due = bool(save_due)
        if any(reasons):
            self.reason = next(name for name, seen in zip(_REASONS, reasons, strict=True) if seen)
        return bool(any_requested)

    @contextmanager
    def listening(self) -> Iterator[None]:
        # Python lets only the main thread set handlers.
        numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, self._receive) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _receive(self, number: int, frame: object) -> None:
        if number == signal.SIGINT and number in self._received:
            raise KeyboardInterrupt
        self._received.add(number)
