"""Takes back what `compute_loss` does to the training state while it serves an evaluation."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from trainloop.hashing import content_hash
from trainloop.tracking import settings
from trainloop.tracking.baseline import Baseline, Effort
from trainloop.tracking.nodes import Change
from trainloop.tracking.tracker import SHALLOW_CELLS, Tracker

# A larger tensor shows its changes by its version.
TO_NOTICE = Effort(SHALLOW_CELLS, hashed_bytes=2**20)
_SETTLED = "settled"


class SideEffects:
    """Learns which paths the training steps change, and undoes an evaluation's changes to those.

    So a noise level that decays with each batch is put back, and predictions that only an
    evaluation collects are kept.
    """

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._paths: set[str] = set()
        self._before_steps: Baseline | None = None
        # After a resume, the hashes of the values that had changed between the last pause and the
        # checkpoint. They may still come back to those, as a pointer into a ring does.
        self._unsettled: dict[str, str] = {}

    def watch_steps(self) -> None:
        """Call it before each step."""
        if self._before_steps is None:
            self._before_steps = self._tracker.bookmark(TO_NOTICE)

    def pause(self) -> None:
        """Note what the steps have changed, and watch nothing until the next one."""
        self._paths.update(self.state())
        self._before_steps, self._unsettled = None, {}

    def state(self) -> dict[str, str]:
        """For a checkpoint. A path has the hash of its earlier value if it may yet return to it."""
        found = dict(self._unsettled)
        for path, change in _paths_of(self._before_steps).items() if self._before_steps else ():
            if path not in self._unsettled:
                found[path] = _hash_of(change.start)
            elif found[path] and found[path] == _hash_of(change.now):
                del found[path]
        return found | dict.fromkeys(sorted(self._paths), _SETTLED)

    def load(self, state: dict[str, str]) -> None:
        self._paths = {path for path, earlier in state.items() if earlier == _SETTLED}
        self._unsettled = {path: state[path] for path in state.keys() - self._paths}
        self._before_steps = None

    @contextmanager
    def undone(self) -> Iterator[Callable[[], None]]:
        """Call what this gives when the batches are through and `eval_metrics` is to come.

        That still sees what they did, and whatever it changes itself is kept.
        """
        if not self._paths:
            yield lambda: None
            return
        before = self._tracker.bookmark()
        changes: dict[str, Change] = {}
        after: list[Baseline] = []

        def end_batches() -> None:
            changes.update(
                {p: c for p, c in _paths_of(before).items() if _overlaps(p, self._paths)}
            )
            if changes:
                after.append(self._tracker.bookmark(TO_NOTICE))

        yield end_batches
        kept = [path for baseline in after for path in _paths_of(baseline)]
        for path, change in changes.items():
            if not _overlaps(path, kept):
                before.undo(change)


def _hash_of(value: Any) -> str:
    is_text = isinstance(value, str | bytes)  # which may be a secret
    return content_hash(value) if settings.is_scalar(value) and not is_text else ""


def _paths_of(baseline: Baseline) -> dict[str, Change]:
    return {baseline.path_of(change.slot): change for change in baseline.changes()}


def _overlaps(path: str, others: Iterable[str]) -> bool:
    return any(settings.overlap(path, one) for one in others)
