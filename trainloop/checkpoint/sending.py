"""One commit's uploads: a checkpoint's files, and what is new in each log."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from trainloop.checkpoint import transfers
from trainloop.checkpoint.mirror import Entry, Log, Mirror
from trainloop.checkpoint.store import Span, side_by_side
from trainloop.errors import SaveError

# A log with so many pieces is sent anew as one.
_MAX_PIECES = 64


class Shipment:
    """Files are opened as they are added, so that no prune can take them away before `send`."""

    def __init__(self, mirror: Mirror, stack: ExitStack) -> None:
        self._mirror, self._stack, self._stamp = mirror, stack, mirror.new_stamp()
        self._files: dict[str, Span] = {}
        self._logs: dict[str, Span] = {}
        self._checks: list[Callable[[], None]] = []

    def _open(self, path: Path) -> Span:
        descriptor = self._stack.enter_context(path.open("rb")).fileno()
        return Span(descriptor, 0, os.fstat(descriptor).st_size)

    def add_checkpoint(
        self, path: Path, names: list[str], hashes: dict[str, str], outpost: Entry | None
    ) -> Entry:
        """`send` fails unless the files that `hashes` names still have those.

        They join the files at the `outpost`, which other nodes have uploaded.
        """
        there = outpost["files"] if outpost else {}
        at = outpost["at"] if outpost else f"checkpoints/{path.name}.{self._stamp}"
        spans = {name: self._open(path / name) for name in names if name not in there}
        self._files |= {f"{at}/{name}": span for name, span in spans.items()}
        self._checks += [
            partial(_check, path / n, spans.get(n), one)
            for n, one in hashes.items()
            if n not in there
        ]
        return Entry(at=at, files=there | {name: span.size for name, span in spans.items()})

    def add_log(self, name: str, path: Path, max_size: float) -> None:
        span = self._open(path)
        self._logs[name] = span._replace(size=int(min(span.size, max_size)))

    def send(self, on_bytes: Callable[[int], None]) -> dict[str, Log]:
        """Returns the logs' entries."""
        logs = {name: self._extended(name, span) for name, span in self._logs.items()}
        by_size = sorted(self._files.items(), key=lambda pair: -pair[1].size)
        puts = [partial(self._mirror.put, key, span, on_bytes) for key, span in by_size]
        side_by_side(lambda job: job(), [*puts, *self._checks])
        return logs

    def _extended(self, name: str, span: Span) -> Log:
        """Only what has been appended is sent."""
        old = self._mirror.index["logs"].get(name, Log(pieces=[], xxh3=""))
        pieces, size = old["pieces"], sum(size for _, size in old["pieces"])
        is_continued = (
            size <= span.size and transfers.hash_of(span._replace(size=size)) == old["xxh3"]
        )
        if is_continued and size == span.size:
            return old
        if not is_continued or len(pieces) >= _MAX_PIECES:
            pieces, size = [], 0
        if size < span.size:
            key = f"files/{name}.{self._stamp}"
            self._files[key] = Span(span.descriptor, size, span.size - size)
            pieces = [*pieces, (key, span.size - size)]
        return Log(pieces=pieces, xxh3=transfers.hash_of(span))


def _check(path: Path, span: Span | None, expected: str) -> None:
    if span is None or transfers.hash_of(span) != expected:
        raise SaveError(
            f"{path} was damaged on this disk before it was uploaded. Earlier checkpoints are "
            "intact. Check the disk or train.work_dir, then run the same command again."
        )
