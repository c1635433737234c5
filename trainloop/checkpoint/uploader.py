"""The thread that commits a working folder to its store, and keeps trying through an outage."""

import threading
import time
from collections.abc import Callable

from trainloop.checkpoint.store import StoreError
from trainloop.checkpoint.transfers import progress_bar

# A wait ends after so long without a byte sent, or with so many commits failed.
PATIENCE_SECONDS, _MAX_FAILURES = 120, 20
_MAX_SECONDS_BETWEEN_TRIES = 10
_SECONDS_BETWEEN_WARNINGS = 300


class GiveUp(BaseException):
    """Ends the upload under way. A store does not try that again."""


class Uploader:
    """Calls `push` after each `wake`, until that returns False for nothing more to do.

    A `StoreError` is an outage, which never stops training. Any other error is raised by `check`.
    """

    def __init__(self, push: Callable[[], bool], label: str, say: Callable[[str], None]) -> None:
        self._push, self._label, self._say = push, label, say
        self._changed = threading.Condition()
        self._is_due = self._is_busy = self._is_stopped = False
        self._error: BaseException | None = None
        self._outage: StoreError | None = None
        self._failures = self._bytes_sent = 0
        self._committed_at = self._progress_at = time.monotonic()
        self._next_warning = 0.0
        # A daemon, so that a call which hangs does not keep the process alive.
        self._thread = threading.Thread(target=self._run, name="trainloop-mirror", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        with self._changed:
            self._is_due = True
            self._changed.notify_all()

    def count_bytes(self, count: int) -> None:
        """`push` calls this from any thread."""
        self._bytes_sent, self._progress_at = self._bytes_sent + count, time.monotonic()
        if self._is_stopped:
            raise GiveUp

    def check(self) -> None:
        if self._error:
            raise self._error

    def wait(self, total_bytes: int) -> str | None:
        """Until all is committed. Returns why not, if it has given up."""
        started, failures, sent = time.monotonic(), self._failures, self._bytes_sent
        with progress_bar(f"Uploading to {self._label}", total_bytes) as bar, self._changed:
            self._changed.notify_all()  # an outage may be over, so try now
            while (self._is_due or self._is_busy) and not self._error:
                now = time.monotonic()
                is_stalled = now - max(started, self._progress_at) > PATIENCE_SECONDS
                is_futile = self._failures - failures > _MAX_FAILURES
                if is_stalled or (is_futile and now - started > PATIENCE_SECONDS):
                    return self._outage.cause if self._outage else "it does not answer"
                self._changed.wait(0.1)
                bar.update(min(total_bytes, self._bytes_sent - sent) - bar.n)
        self.check()
        return None

    def stop(self) -> None:
        with self._changed:
            self._is_stopped, is_busy = True, self._is_busy
            self._changed.notify_all()
        self._thread.join(0 if is_busy else None)

    def _run(self) -> None:
        seconds = 0.1
        while self._take_turn():
            is_due = True
            try:
                is_due, seconds = self._push(), 0.1
                self._note_commit()
            except GiveUp:
                pass
            except StoreError as error:
                self._note_outage(error)
                seconds = min(2 * seconds, _MAX_SECONDS_BETWEEN_TRIES)
            except BaseException as error:
                self._error = error
            with self._changed:
                self._is_due, self._is_busy = self._is_due or is_due, False
                self._changed.notify_all()
                if self._outage and not self._is_stopped:
                    self._changed.wait(seconds)

    def _take_turn(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._is_due or self._is_stopped)
            if self._is_stopped or self._error:
                return False
            self._is_due, self._is_busy = False, True
            return True

    def _note_commit(self) -> None:
        if self._outage:
            self._say(f"{self._label} can be reached again.")
        self._outage, self._next_warning = None, 0
        self._committed_at = self._progress_at = time.monotonic()

    def _note_outage(self, error: StoreError) -> None:
        self._outage, now = error, time.monotonic()
        self._failures += 1
        if now >= self._next_warning:
            self._next_warning = now + _SECONDS_BETWEEN_WARNINGS
            age = now - self._committed_at
            self._say(
                f"Warning: cannot write to {self._label} ({error.cause}). Its last commit is "
                f"{f'{age / 60:.0f} minutes' if age > 120 else f'{age:.0f} seconds'} old. The run "
                "goes on, and keeps trying."
            )
