"""Tells a command that a scheduler is running again from one that its user has just typed."""

import os
import time
import uuid
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from trainloop.checkpoint.history import History
from trainloop.parallel import processes

_THIS_PROCESS = uuid.uuid4().hex[:8]


class Job(NamedTuple):
    """What the history notes of each start, by which a later one finds its own earlier ones."""

    # The id that SLURM or torchrun gives it, which another job may have had too.
    job: str | None
    # One for each node's torchrun, which outlives its restarts and its changes of membership.
    launchers: list[str]
    process: str
    # When `fit` was called, in seconds since 1970.
    called: float

    @classmethod
    def now(cls) -> "Job":
        """All processes must call this."""
        name = os.getenv("SLURM_JOB_ID") or os.getenv("TORCHELASTIC_RUN_ID")
        launchers = sorted(set(filter(None, processes.gather(_launcher()))))
        return cls(name, launchers, _THIS_PROCESS, round(time.time(), 3))

    def details(self) -> dict[str, Any]:
        return self._asdict() if self.launchers else {"job": self.job}

    def earlier_starts(self, history: History) -> list[dict[str, Any]]:
        """Those of the same launch of torchrun, in processes that it has since replaced."""
        found, launchers = [], set(self.launchers)
        for event in reversed(history.events() if launchers else []):
            if launchers.intersection(event.get("launchers", ())):
                launchers.update(event["launchers"])
                found.append(event)
        return [event for event in found if event["process"] != self.process]

    def has_made(self, request: str, history: History) -> bool:
        """Whether it has applied this `--restart` or `--resume-from` before."""
        counts = (os.getenv(f"{name}_RESTART_COUNT") for name in ("SLURM", "TORCHELASTIC"))
        is_restarted = any(count not in (None, "", "0") for count in counts)
        if is_restarted and history.has({"job": self.job, "request": request}):
            return True
        return any(event["request"] == request for event in self.earlier_starts(history))

    def seconds_used(self, history: History) -> float:
        """From the launch's first call of `fit` to this one."""
        calls = [event["called"] for event in self.earlier_starts(history)]
        return self.called - min(calls, default=self.called)


def _launcher() -> str | None:
    """torchrun makes a folder of a random name when it starts: FOLDER/attempt_N/RANK/error.json."""
    if error_file := os.getenv("TORCHELASTIC_ERROR_FILE"):
        return xxhash.xxh32_hexdigest(os.fsencode(Path(error_file).parent.parent.parent))
    return None
