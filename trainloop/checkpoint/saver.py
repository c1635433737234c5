"""Writes checkpoints in the background, one at a time."""

import cmath
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import xxhash
from torch import Tensor
from torch.optim import Optimizer

from trainloop import bulk
from trainloop.checkpoint import files, manifest, tensor_file
from trainloop.checkpoint.contents import OPTIMIZER_FILE
from trainloop.checkpoint.deferring import FrozenWeights, GuardedState
from trainloop.checkpoint.folder import RunFolder
from trainloop.checkpoint.manifest import SAFETY_MARK, STATE_FILE, Manifest
from trainloop.config import TrainConfig
from trainloop.errors import Diverged

Tables = dict[str, dict[str, Tensor]]
Streams = Mapping[str, Iterable[Any]]


class Saved(NamedTuple):
    path: Path
    digest: str
    # A set-aside checkpoint with the same digest, which is now removed.
    twin: Path | None


class Overtaken(Exception):
    """Training changed what the background had yet to look at, so the checkpoint was dropped."""


class _Cancelled(Exception):
    pass


def _list(
    streams: Streams, consume: Callable[[str, Iterator[Any]], object]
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


def check_finite(tables: Tables, trained: list[tuple[str, str]], step: int) -> None:
    for file, name in trained:
        weight = tables[file][name]
        # A sum is the quickest test, though it can overflow by itself.
        if not (cmath.isfinite(weight.sum().item()) or weight.isfinite().all()):
            raise Diverged(f"the weight {name} is not finite after step {step}")


class Job(NamedTuple):
    # The manifest so far.
    record: Manifest
    state: bytes
    tables: Tables
    is_safety: bool
    # The weights that must be finite, by file and name.
    trained: list[tuple[str, str]]
    # Its state is copied in the background, while the next forward and backward passes run.
    overlapped: Optimizer | None
    frozen: FrozenWeights | None


class Saver:
    def __init__(self, folder: RunFolder, config: TrainConfig) -> None:
        self._folder, self._config = folder, config
        self._snapshots: dict[str, tensor_file.Snapshot] = {}
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="trainloop-save")
        self._in_flight: Future[Saved] | None = None
        self._guard: GuardedState | None = None
        self._cancelled = threading.Event()

    @bulk.collector_paused()
    def start(self, job: Job) -> None:
        """Returns once training may go on."""
        assert self._in_flight is None
        if not self._config.save_in_background:
            streams = {name: tensor_file.stream(table) for name, table in job.tables.items()}
            self._in_flight = self._thread.submit(self._write, job, streams)
            self._in_flight.exception()
            return
        late = {}
        if job.overlapped:
            table = job.tables.get(OPTIMIZER_FILE, {})
            late = {name: t for name, t in table.items() if name.startswith("optimizer.state.")}
        kept = self._snapshots = {
            name: one for name, one in self._snapshots.items() if one.fits(job.tables.get(name, {}))
        }
        for name, table in job.tables.items():
            kept[name] = kept.get(name) or tensor_file.Snapshot(table)
            kept[name].fill({key: t for key, t in table.items() if late.get(key) is not t})
        job = job._replace(tables={name: snapshot.tensors for name, snapshot in kept.items()})
        versions = [tensor._version for tensor in late.values()]
        guard = self._guard = GuardedState(job.overlapped) if job.overlapped and late else None

        def finish_and_write() -> Saved:
            if guard is not None:
                try:
                    kept[OPTIMIZER_FILE].fill_beside_training(late)
                    if versions != [tensor._version for tensor in late.values()]:
                        raise Overtaken  # through a reference that was taken earlier
                finally:
                    guard.copied.set()
            return self._write(job, {name: one.stream() for name, one in kept.items()})

        self._in_flight = self._thread.submit(finish_and_write)

    def _write(self, job: Job, tensor_streams: Streams) -> Saved:
        record = job.record
        if job.frozen and not job.frozen.confirm():
            raise Overtaken
        check_finite(job.tables, job.trained, record["state"]["step"])
        streams = {STATE_FILE: [job.state], **tensor_streams}
        if job.is_safety:
            streams[SAFETY_MARK] = []
        with files.explaining_failure(self._folder.path):
            staging = self._folder.stage(record["names"][0])
            try:
                listing = _list(
                    streams, lambda name, chunks: files.write(staging / name, self._watch(chunks))
                )
                for name, table in job.tables.items():
                    listing[name]["tensors"] = list(table)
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
        self._release()
        return finished.result()

    def close(self, cancel: bool) -> None:
        if cancel:
            self._cancelled.set()
        self._thread.shutdown()
        self._release()
        self._snapshots = {}

    def _release(self) -> None:
        if self._guard is not None:
            self._guard.copied.set()  # it has been, unless Ctrl-C came before the thread began
            self._guard.release()
            self._guard = None
