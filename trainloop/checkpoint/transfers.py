"""Moves files between this disk and a store, over many connections and with little memory."""

import os
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import xxhash
from tqdm import tqdm

from trainloop.checkpoint import files
from trainloop.checkpoint.store import CONNECTIONS, Span, Store, StoreError, side_by_side
from trainloop.text import is_terminal

# The keys that make up a file when they are joined, each with its size.
Pieces = list[tuple[str, int]]
_SECONDS_BEFORE_PROGRESS = 2


def progress_bar(title: str, total: int) -> Any:
    """It shows only for a long transfer, and away from a terminal only now and then."""
    options: dict[str, Any] = {"unit": "B", "unit_scale": True, "leave": False, "miniters": 0}
    options |= {
        "delay": _SECONDS_BEFORE_PROGRESS,
        "mininterval": 0.1 if is_terminal(sys.stderr) else 10,
    }
    return tqdm(desc=title, total=total, disable=sys.stderr is None, **options)


def hash_of(span: Span) -> str:
    hasher = xxhash.xxh3_64()
    for part in span.parts(2**20):
        hasher.update(part.read())
    return hasher.hexdigest()


def download(store: Store, wanted: Mapping[Path, Pieces]) -> None:
    """What the store lacks is left out of a file. Without anything, the file is not made."""
    paths = list(wanted)
    total = sum(size for pieces in wanted.values() for _, size in pieces)
    with progress_bar(f"Fetching from {store.label}", total) as bar:
        for start in range(0, len(paths), 8 * CONNECTIONS):  # each needs an open file
            _download(store, {one: wanted[one] for one in paths[start:][: 8 * CONNECTIONS]}, bar)


def _download(store: Store, wanted: Mapping[Path, Pieces], bar: Any) -> None:
    def fetch(path: Path, key: str, whole_size: int, start: int, target: Span) -> None:
        data = _read(store, key, whole_size, start, target.size)
        written = 0
        while written < len(data):
            written += os.pwrite(target.descriptor, data[written:], target.start + written)
        if written < target.size:
            gaps[path].append((target.start + written, target.start + target.size))
        bar.update(target.size)

    tasks, gaps = [], {path: list[tuple[int, int]]() for path in wanted}
    with ExitStack() as stack:
        for path, pieces in wanted.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            descriptor, end = stack.enter_context(files.scratch_for(path).open("wb")).fileno(), 0
            for key, size in pieces:
                parts = Span(descriptor, end, size).parts()
                tasks += [(path, key, size, part.start - end, part) for part in parts]
                end += size
        side_by_side(lambda task: fetch(*task), tasks)
    for path in wanted:
        scratch = files.scratch_for(path)
        if gaps[path]:
            _close_gaps(scratch, sorted(gaps[path]))
        if gaps[path] and not scratch.stat().st_size:
            scratch.unlink()
        else:
            os.replace(scratch, path)


def _close_gaps(path: Path, gaps: list[tuple[int, int]]) -> None:
    """So a log that has lost one piece keeps the rows after it."""
    ends = [*(start for start, _ in gaps[1:]), path.stat().st_size]
    with path.open("r+b", buffering=0) as file:
        file.seek(gaps[0][0])
        for (_, start), end in zip(gaps, ends, strict=True):
            for part in Span(file.fileno(), start, end - start).parts():
                file.write(part.read())
        file.truncate()


def _read(store: Store, key: str, whole_size: int, start: int, size: int) -> bytes:
    """Less than `size` only if the store really has less."""
    try:
        return store.read(key, start, size)
    except FileNotFoundError:
        return b""
    except StoreError:  # which is also how a store answers a range past the end
        if store.list(key.rpartition("/")[0]).get(key) == whole_size:
            raise
        return b""
