"""Writes checkpoints in the background, one at a time."""

import json
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import xxhash
from torch import Tensor

from trainloop.checkpoint import files, manifest, tensor_file
from trainloop.checkpoint.folder import RunFolder
from trainloop.checkpoint.manifest import MODEL_FILE, SAFETY_MARK, STATE_FILE, Manifest
from trainloop.config import TrainConfig
from trainloop.errors import Diverged

Tables = dict[str, dict[str, Tensor]]


class Saved(NamedTuple):
    path: Path
    digest: str
    # A set-aside checkpoint with the same digest, which is now removed.
    twin: Path | None


class _Cancelled(Exception):
    pass


def _list(
    streams: dict[str, Iterable[Any]], consume: Callable[[str, Iterator[Any]], object]
) -> dict[str, dict[str, Any]]:
    """Each file's size and hash, taken as its bytes go by."""
    listing: dict[str, dict[str, Any]] = {}

    def hashed(name: str) -> Iterator[Any]:
        hasher, size = xxhash.xxh3_64(), 0
        for chunk in streams[name]:
            hasher.update(chunk)
            size += len(chunk)
            yield chunk
        listing[name] = {"size": size, "xxh3": hasher.hexdigest()}

    for name in streams:
        consume(name, hashed(name))
    return listing


def digest(state: bytes, tables: Tables) -> str:
    """What a checkpoint of this state would have as its digest."""
    streams: dict[str, Iterable[Any]] = {n: tensor_file.stream(t) for n, t in tables.items()}
    listing = _list(streams | {STATE_FILE: [state]}, lambda name, chunks: sum(map(len, chunks)))
    return manifest.digest_of(listing)


def check_finite(weights: dict[str, Tensor], names: Iterable[str], step: int) -> None:
    for name in names:
        # A sum is the quickest test, though it can overflow by itself.
        if name in weights and not (
            weights[name].sum().isfinite() or weights[name].isfinite().all()
        ):
            raise Diverged(f"the weight {name} is not finite after step {step}")


class Saver:
    def __init__(self, folder: RunFolder, config: TrainConfig) -> None:
        self._folder, self._config = folder, config
        self._snapshots: dict[str, tensor_file.Snapshot] = {}
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="trainloop-save")
        self._in_flight: Future[Saved] | None = None
        self._cancelled = threading.Event()

    def start(
        self, record: Manifest, state: bytes, tables: Tables, trained: list[str], is_safety: bool
    ) -> None:
        """Returns once training may change the tensors. `trained` weights must be finite."""
        assert self._in_flight is None
        record = json.loads(json.dumps(record))  # training goes on changing the original
        streams: dict[str, Iterable[Any]] = {STATE_FILE: [state]}
        if is_safety:
            streams[SAFETY_MARK] = []
        if self._config.save_in_background:
            self._snapshots = {
                n: s for n, s in self._snapshots.items() if s.fits(tables.get(n, {}))
            }
            for name, tensors in tables.items():
                if name not in self._snapshots:
                    self._snapshots[name] = tensor_file.Snapshot(tensors)
                self._snapshots[name].fill(tensors)
                streams[name] = self._snapshots[name].stream()
            tables = {name: snapshot.tensors for name, snapshot in self._snapshots.items()}
        else:
            streams |= {name: tensor_file.stream(tensors) for name, tensors in tables.items()}
        self._in_flight = self._thread.submit(self._write, record, streams, tables, trained)
        if not self._config.save_in_background:
            self._in_flight.exception()

    def _write(
        self,
        record: Manifest,
        streams: dict[str, Iterable[Any]],
        tables: Tables,
        trained: list[str],
    ) -> Saved:
        check_finite(tables.get(MODEL_FILE, {}), trained, record["state"]["step"])
        with files.explaining_failure(self._folder.path):
            staging = self._folder.stage(record["names"][0])
            try:
                listing = _list(
                    streams, lambda name, chunks: files.write(staging / name, self._watch(chunks))
                )
                for name, tensors in tables.items():
                    listing[name]["tensors"] = list(tensors)
                record |= {"digest": manifest.digest_of(listing), "files": listing}
                twin = self._folder.commit(staging, record, self._config.keep_last)
            except Exception:
                with suppress(OSError):  # on a full disk, the space is needed to say so
                    files.remove(staging)
                raise
        return Saved(self._folder.path / record["names"][0], record["digest"], twin)

    def _watch(self, chunks: Iterator[Any]) -> Iterator[Any]:
        for chunk in chunks:
            if self._cancelled.is_set():
                raise _Cancelled
            yield chunk

    def collect(self, wait: bool) -> Saved | None:
        """The save that has finished, if any. Its error is raised here."""
        if self._in_flight is None or not (wait or self._in_flight.done()):
            return None
        self._in_flight.exception()  # so that Ctrl-C during the wait leaves it in flight
        finished, self._in_flight = self._in_flight, None
        return finished.result()

    def close(self, cancel: bool) -> None:
        if cancel:
            self._cancelled.set()
        self._thread.shutdown()
        self._snapshots = {}
