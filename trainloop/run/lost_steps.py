"""Steps that are trained a second time, checked against what they logged the first time."""

import math
from collections import deque
from collections.abc import Mapping
from typing import Any

from trainloop.checkpoint import files, log_ends
from trainloop.checkpoint.folder import Checkpoint, RunFolder
from trainloop.reporting.console import say
from trainloop.reporting.logs import as_logged
from trainloop.text import parse_json_lines

# Any other value in a row may be a clock or a memory reading, which no two attempts share.
_COMPARED = ("loss", "grad_norm", "lr")


class LostSteps:
    """Says that the steps after the checkpoint were reproduced, or names the first that was not.

    That finds state that no checkpoint holds, wherever it hides. It never stops the run.
    Build it before the logs are cut back.
    """

    def __init__(self, folder: RunFolder, checkpoint: Checkpoint) -> None:
        self._history = folder.history
        with files.explaining_failure(folder.path):
            text = log_ends.metrics_after(folder.path, checkpoint.manifest["logs"]["marks"])
            rows = [row for row in parse_json_lines(text) if _is_of_steps(row)]
            events = self._history.events() if rows else []
        last = _last_unchanged_step(events, checkpoint.manifest["state"]["step"])
        self._rows = deque(row for row in rows if row["step"] <= last)

    def check(self, row: Mapping[str, float]) -> None:
        """Gets each row that the run logs now."""
        if not self._rows or not _is_of_steps(row):
            return
        before, now = self._rows.popleft(), as_logged(row)
        step = now["step"]
        if before["step"] != step:  # the cadence has changed, so the means are over other steps
            self._rows.clear()
        elif names := [name for name in _COMPARED if before.get(name) != now.get(name)]:
            self._rows.clear()
            difference = f"{names[0]} was {before.get(names[0])}, and is {now.get(names[0])}"
            say(
                f"Warning: at step {step} the run differs from what it logged before "
                f"({difference}). Unless a note above explains that, it depends on something that "
                "is not saved or not repeatable. `trainloop verify` can find out what."
            )
            self._history.add("running", step=step, not_reproduced=difference)
        elif not self._rows:
            say(f"The steps up to {step} were trained again, and reproduced what they had logged.")


def _is_of_steps(row: Mapping[str, Any]) -> bool:
    """As opposed to the row of an evaluation or an epoch, which has no speed."""
    return "time/steps_per_second" in row and isinstance(row.get("step"), int)


def _last_unchanged_step(events: list[dict[str, Any]], checkpoint_step: int) -> float:
    """Up to this step, the rows in the log were trained with the checkpoint's own settings."""
    changed_at: list[int] = []
    for start in (event for event in events if "changes" in event):
        # Each start has cut the log back to its step, and with it the effect of later changes.
        changed_at = [step for step in changed_at if step < start["step"]]
        if start["changes"]:
            changed_at.append(start["step"])
    return min((step for step in changed_at if step >= checkpoint_step), default=math.inf)
