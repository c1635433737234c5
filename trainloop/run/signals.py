"""Signals and clocks. They only set flags, which the loop reads after each step."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from trainloop.config import TrainConfig
from trainloop.errors import STOP_SIGNALS
from trainloop.parallel import processes

TIME_LIMIT = "the time limit"
_CTRL_C = "Ctrl-C"
# A name of its own, so that a test can put in a clock that it controls.
clock = time.monotonic


class Signals:
    """The reasons for an attempt to save or stop.

    Each process hears its own signals and reads its own clock. `agree` pools them, so `reason` and
    `is_safety_save_due` are the same on every process, and all act at the same step.
    """

    def __init__(self, config: TrainConfig) -> None:
        # Why the attempt is to stop before the run's end, in words.
        self.reason: str | None = None
        self.is_safety_save_due = False
        # Whether the user's code on this process has asked to finish the run.
        self.stop_requested = False
        self._received: set[int] = set()
        self._deadline = clock() + 60 * (config.stop_after_minutes or math.inf)
        self._save_interval = 60 * (config.save_every_minutes or math.inf)
        self._next_save = clock() + self._save_interval

    @property
    def exit_status(self) -> int:
        return 130 if self.reason == _CTRL_C else 75

    def count_as_used(self, seconds: float) -> None:
        """Take so much off the time limit. All processes must call this."""
        self._deadline -= seconds
        if seconds:
            self.agree()

    def restart_save_clock(self) -> None:
        self._next_save = clock() + self._save_interval

    def agree(self) -> bool:
        """Update the flags from all processes. Returns whether any has `stop_requested`."""
        now = clock()
        is_quiet = not self._received and now < min(self._deadline, self._next_save)
        if is_quiet and processes.size() == 1:  # the usual step, which this keeps quick
            self.is_safety_save_due = False
            return self.stop_requested
        own_reasons = [number in self._received for number in STOP_SIGNALS]
        own_reasons.append(now >= self._deadline)
        own = [now >= self._next_save, self.stop_requested, *own_reasons]
        is_save_due, is_stop_requested, *reasons = processes.total(own)
        self.is_safety_save_due = bool(is_save_due)
        if any(reasons):
            names = [_CTRL_C if one == signal.SIGINT else one.name for one in STOP_SIGNALS]
            names.append(TIME_LIMIT)
            self.reason = next(name for name, seen in zip(names, reasons, strict=True) if seen)
        return bool(is_stop_requested)

    def is_signalled(self) -> bool:
        """Whether a signal has come, which then sets `reason`. Only for a run on one process."""
        if self._received:
            self.agree()
        return bool(self._received)

    @contextmanager
    def listening(self) -> Iterator[None]:
        # Python lets only the main thread set handlers.
        numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
        is_under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
        heard = [one for one in numbers if not (one == signal.SIGHUP and is_under_nohup)]
        previous = {number: signal.signal(number, self._receive) for number in heard}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _receive(self, number: int, frame: object) -> None:
        if number == signal.SIGINT and number in self._received:
            raise KeyboardInterrupt
        self._received.add(number)
