"""Where a run's logs ended at a checkpoint, and cutting them back to there.

Logs only grow, so a checkpoint records their sizes, and cutting one back parses nothing.
"""

import codecs
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from trainloop.checkpoint import files
from trainloop.text import parse_json_lines

# For each log, its `size` and the hash of its `tail`. The manifest calls them "marks".
LogEnds = dict[str, dict[str, Any]]
_EVENTS = "events.out.tfevents.{:010d}.trainloop"
_TAIL_BYTES = 256
# Some 20,000 rows. A step back may pass over millions.
_MAX_READ_BYTES = 4 * 2**20


def _event_files(folder: Path) -> list[Path]:
    return sorted((folder / "tensorboard").glob("events.out.tfevents.*.trainloop"))


def paths(folder: Path) -> dict[str, Path]:
    events = _event_files(folder) or [folder / "tensorboard" / _EVENTS.format(0)]
    return {"metrics": folder / "metrics.jsonl", "events": events[-1]}


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _end_at(path: Path, size: int) -> dict[str, Any]:
    tail = b""
    if size:
        with path.open("rb") as file:
            tail = os.pread(file.fileno(), min(size, _TAIL_BYTES), max(0, size - _TAIL_BYTES))
    return {"size": size, "tail": xxhash.xxh3_64_hexdigest(tail)}


def measure(folder: Path) -> LogEnds:
    return {name: _end_at(path, _size(path)) for name, path in paths(folder).items()}


def _valid_size(path: Path, end: dict[str, Any] | None) -> int:
    """How much of the log belongs to the checkpoint. None of it, if someone has edited it."""
    if end and end["size"] <= _size(path) and _end_at(path, end["size"]) == end:
        return int(end["size"])
    return 0


def have_other_content(folder: Path, saved: LogEnds) -> bool:
    """Whether a log has content that is not what the checkpoint saw, or a continuation of that."""
    for name, path in paths(folder).items():
        was_empty = saved.get(name) == _end_at(path, 0)
        if _size(path) and not was_empty and not _valid_size(path, saved.get(name)):
            return True
    return False


def metrics_after(folder: Path, saved: LogEnds) -> bytes:
    """How metrics.jsonl goes on after the checkpoint. Nothing, if it is not the log that it saw."""
    path, end = paths(folder)["metrics"], saved.get("metrics")
    if end is None or end["size"] >= _size(path) or _end_at(path, end["size"]) != end:
        return b""
    with path.open("rb") as file:
        file.seek(end["size"])
        return file.read(_MAX_READ_BYTES)


def copy_logs(source: Path, target: Path) -> None:
    for path in paths(source).values():
        if _size(path):
            copied = target / path.relative_to(source)
            files.make_folder(copied.parent)
            files.replace(copied, files.read_chunks(path))


def rewind(
    folder: Path, saved: LogEnds, source: Path, save_point: tuple[int, bool] | None = None
) -> None:
    """Make the logs in `folder` what those in `source` were at the checkpoint.

    With its `save_point`, a log that someone has edited keeps what belongs to earlier steps.
    """
    files.make_folder(folder / "tensorboard")
    files.clear_scratch(folder / "tensorboard")
    for name, path in paths(folder).items():
        original = paths(source)[name]
        size = _valid_size(original, saved.get(name))
        if original == path and path.exists() and size == _size(path):
            continue
        content: Iterable[bytes] = files.read_chunks(original, size) if size else ()
        if save_point and not size and _size(original) and saved.get(name, {}).get("size"):
            content = (_earlier_rows if name == "metrics" else _earlier_events)(
                original, save_point
            )
        if name == "events" and path.exists():
            # A running TensorBoard notices a new file, but not an old one that has shrunk.
            path = path.with_name(_EVENTS.format(int(path.name.split(".")[3]) + 1))
        files.replace(path, content)
    for outdated in _event_files(folder)[:-1]:
        files.remove(outdated)


def _earlier_rows(path: Path, save_point: tuple[int, bool]) -> Iterator[bytes]:
    with path.open("rb") as file:
        for line in file:
            for row in parse_json_lines(line):
                if _is_earlier(row.get("step"), row, save_point):
                    yield line.removeprefix(codecs.BOM_UTF8).strip() + b"\n"


def _earlier_events(path: Path, save_point: tuple[int, bool]) -> Iterator[bytes]:
    """A record is its length and a checksum, then an event and a checksum."""
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event

    with path.open("rb") as file, suppress(DecodeError):
        while len(head := file.read(12)) == 12:
            length = int.from_bytes(head[:8], "little") + 4
            if file.tell() + length > _size(path):
                return
            rest = file.read(length)
            event = Event.FromString(rest[:-4])
            if _is_earlier(event.step, [one.tag for one in event.summary.value], save_point):
                yield head + rest


def _is_earlier(step: Any, names: Iterable[str], save_point: tuple[int, bool]) -> bool:
    """A step's evaluation and its epoch's end come after a checkpoint whose evaluation was cut."""
    is_after_evaluation = any(name.startswith(("eval/", "epoch/")) for name in names)
    return isinstance(step, int | float) and (step, is_after_evaluation) <= save_point
