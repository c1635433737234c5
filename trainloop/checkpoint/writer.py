"""Writes checkpoints in the background, one at a time."""

import cmath
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import xxhash
from torch import Tensor

from trainloop import bulk, sharded
from trainloop.checkpoint import files, manifest, tensor_file
from trainloop.checkpoint.folder import RunFolder
from trainloop.checkpoint.format import COLUMNS_FILE, Encoded, json_chunks
from trainloop.checkpoint.manifest import SAFETY_FILE, Manifest
from trainloop.checkpoint.tensor_file import Snapshot
from trainloop.config import TrainConfig
from trainloop.errors import Diverged
from trainloop.parallel import processes

# The bytes of each file, in pieces, by its name.
Chunks = Mapping[str, Iterable[Any]]
# Each file's entry in the manifest.
Listing = dict[str, dict[str, Any]]


class Written(NamedTuple):
    """A checkpoint that is on this disk, and would survive a power cut."""

    name: str
    label: str
    digest: str


class _Cancelled(Exception):
    """Ends a write after a second Ctrl-C."""


class CheckpointWriter:
    """A checkpoint holds the state as it was during `start`, and appears whole or not at all.

    `start` copies every tensor while training waits. A thread then checks that the weights are
    finite, writes and hashes the files in a hidden folder, and has the run's folder commit it.
    Without `save_in_background` nothing is copied, and training waits for all of that.
    """

    def __init__(self, folder: RunFolder, config: TrainConfig) -> None:
        self._folder, self._config = folder, config
        self._snapshots: dict[str, Snapshot] = {}
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="trainloop-save")
        self._in_flight: Future[Written | None] | None = None
        self._cancelled = threading.Event()

    @bulk.collector_paused()
    def start(
        self, draft: Manifest, encoded: Encoded, trained: list[Tensor], is_safety: bool
    ) -> None:
        """Returns once training may go on. The previous save must have been collected.

        `draft` is the manifest without its files and digest. The save fails with `Diverged` if any
        tensor in `trained` is not finite.
        """
        assert self._in_flight is None
        must_be_finite = locate(trained, encoded)
        encoded, chunks = self._take(encoded)
        if is_safety and processes.is_main():
            chunks = {
                **chunks,
                SAFETY_FILE: [b"Saved for a signal or the clock. Only the newest two are kept.\n"],
            }
        self._in_flight = self._thread.submit(self._write, draft, encoded, chunks, must_be_finite)
        if not self._config.save_in_background:
            self._wait()

    def _take(self, live: Encoded) -> tuple[Encoded, Chunks]:
        """The content in a form that stays as it is until it is written."""
        if not self._config.save_in_background:
            return live, live_chunks(live)
        tables = {name: table for name, table in live.tensors.items() if name != COLUMNS_FILE}
        fit_snapshots(self._snapshots, tables)
        for name, table in tables.items():
            self._snapshots[name].fill(table)
        bulk.wait_for(tensor for table in live.tensors.values() for tensor in table.values())
        tensors = {name: snapshot.tensors for name, snapshot in self._snapshots.items()}
        copied = live._replace(tensors=live.tensors | tensors)
        chunks = {name: snapshot.chunks() for name, snapshot in self._snapshots.items()}
        return copied, {**live_chunks(copied), **chunks}

    def _write(
        self,
        draft: Manifest,
        encoded: Encoded,
        chunks: Chunks,
        must_be_finite: list[tuple[str, str]],
    ) -> Written | None:
        check_finite(encoded, must_be_finite, draft["state"]["step"])
        with files.explaining_failure(self._folder.path):
            staging = self._folder.stage(draft["names"][0])
            try:
                return self._commit(staging, draft, self._write_files(staging, encoded, chunks))
            except Exception:
                files.discard(staging)
                self._folder.check_lock()  # which names the cause, if the folder is gone
                raise

    def _write_files(self, folder: Path, encoded: Encoded, chunks: Chunks) -> Listing:
        return list_files(
            encoded, chunks, lambda name, data: files.write(folder / name, self._cancellable(data))
        )

    def _commit(self, staging: Path, draft: Manifest, listing: Listing) -> Written:
        name, digest = draft["names"][0], manifest.digest_of(listing)
        whole = draft | {"digest": digest, "files": listing}
        self._folder.commit(staging, whole, self._config.keep_last)
        return Written(name, self._folder.label_of(self._folder.path / name), digest)

    def _cancellable(self, chunks: Iterator[Any]) -> Iterator[Any]:
        for chunk in chunks:
            if self._cancelled.is_set():
                raise _Cancelled
            yield chunk

    def collect(self, wait: bool) -> Written | None:
        """The save that has ended since the last call, if any. Its error is raised here."""
        if self._in_flight is None or not (wait or self._in_flight.done()):
            return None
        self._wait()
        ended, self._in_flight = self._in_flight, None
        return ended.result()

    def _wait(self) -> None:
        assert self._in_flight is not None
        self._in_flight.exception()  # unlike `result`, this leaves an error for `collect` to raise

    def close(self, cancel: bool) -> None:
        """Wait for the save in flight, or with `cancel` drop it."""
        if cancel:
            self._cancelled.set()
        self._thread.shutdown()
        self._snapshots = {}


def digest_of(encoded: Encoded, trained: list[Tensor], step: int) -> str:
    """The digest that a checkpoint of this state would have. The weights are checked as for one."""
    check_finite(encoded, locate(trained, encoded), step)
    return manifest.digest_of(list_files(encoded, live_chunks(encoded)))


def fit_snapshots(snapshots: dict[str, Snapshot], tables: dict[str, dict[str, Tensor]]) -> None:
    # Those that no longer fit are freed first, so that there is never more than one copy.
    for name in [name for name in snapshots if not snapshots[name].fits(tables.get(name, {}))]:
        del snapshots[name]
    snapshots.update({n: Snapshot(table) for n, table in tables.items() if n not in snapshots})


def _discard(file: str, chunks: Iterator[Any]) -> None:
    for _ in chunks:
        pass


def live_chunks(encoded: Encoded) -> Chunks:
    tensor_files: Any = {name: tensor_file.chunks(table) for name, table in encoded.tensors.items()}
    return {name: json_chunks(tree) for name, tree in encoded.trees.items()} | tensor_files


def list_files(
    encoded: Encoded, chunks: Chunks, consume: Callable[[str, Iterator[Any]], object] = _discard
) -> Listing:
    """Hand each file's chunks to `consume`, and hash them on the way."""
    listing: Listing = {}

    def hashed(name: str) -> Iterator[Any]:
        hasher, size = xxhash.xxh3_64(), 0
        for chunk in chunks[name]:
            hasher.update(chunk)
            size += len(chunk)
            yield chunk
        listing[name] = {"size": size, "xxh3": hasher.hexdigest()}

    for name in chunks:
        consume(name, hashed(name))
    for name, table in encoded.tensors.items():
        listing[name]["tensors"] = list(table)
    return listing


def locate(wanted: list[Tensor], live: Encoded) -> list[tuple[str, str]]:
    """The file and the name of each of these tensors, by which its copy can be found too."""
    addresses = set(map(_address_of, wanted))
    return [
        (file, name)
        for file, table in live.tensors.items()
        for name, tensor in table.items()
        if _address_of(tensor) in addresses
    ]


def _address_of(tensor: Tensor) -> int:
    return sharded.address_of(tensor) if sharded.is_sharded(tensor) else tensor.data_ptr()


def check_finite(encoded: Encoded, places: list[tuple[str, str]], step: int) -> None:
    for file, name in places:
        if file not in encoded.tensors:  # another process writes it
            continue
        weight = encoded.tensors[file][name]
        # A sum is the quickest test, but finite weights can overflow it.
        if not (cmath.isfinite(weight.sum().item()) or weight.isfinite().all()):
            raise Diverged.of(f"the weight {name} is not finite after step {step}")
