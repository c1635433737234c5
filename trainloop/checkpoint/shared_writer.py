"""Writes a sharded run's checkpoints, with each process writing some of the files."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from trainloop import bulk, sharded
from trainloop.checkpoint import files, manifest, places, writer
from trainloop.checkpoint.folder import Outpost, RunFolder
from trainloop.checkpoint.format import Encoded
from trainloop.checkpoint.manifest import Manifest
from trainloop.checkpoint.mirror import Mirror
from trainloop.checkpoint.store import Span
from trainloop.checkpoint.tensor_file import Snapshot
from trainloop.checkpoint.writer import CheckpointWriter, Chunks, Listing, Written
from trainloop.config import TrainConfig
from trainloop.errors import ProcessFailed, TrainloopError, UsageError
from trainloop.hashing import content_hash
from trainloop.parallel import processes

T = TypeVar("T")
# Where a process has put its files: in the checkpoint's folder, in the store, or nowhere yet.
_STAGED, _UPLOADED, _UNSENT = range(3)


class _Report(NamedTuple):
    """What one process has done with its files."""

    listing: Listing
    place: int


class SharedWriter(CheckpointWriter):
    """Tensor file j is received, hashed and written by process j modulo their number.

    The files hold whole tensors, so they are the same on any number. The main process commits once
    all have reported, and so a kill of any process leaves the checkpoint whole or absent.

    A node that lacks the main process's disk uploads its files itself. If the store is out of its
    reach, it hands them to the main process, which keeps them until that is over.
    """

    def __init__(self, folder: RunFolder, config: TrainConfig) -> None:
        super().__init__(folder, config)
        self._group = processes.new_host_group() if processes.size() > 1 else None

    def _take(self, live: Encoded) -> tuple[Encoded, Chunks]:
        own, chunks = _collect(live, self._snapshots)
        if not self._config.save_in_background:
            self._snapshots = {}
        return own, chunks

    def _write(
        self, draft: Manifest, own: Encoded, chunks: Chunks, must_be_finite: list[tuple[str, str]]
    ) -> Written | None:
        """Only the main process gets the result, or the error of any."""
        name, is_main, staging = draft["names"][0], processes.is_main(), None
        try:
            self._on_all(partial(writer.check_finite, own, must_be_finite, draft["state"]["step"]))
            staging, outpost = self._on_all(lambda: self._stage(name) if is_main else None)[0]
            reports = self._on_all(partial(self._put, staging, outpost, own, chunks))
            self._hand_over(reports, staging, chunks)
            if not is_main:
                return None
            listing = {file: one for report in reports for file, one in report.listing.items()}
            uploaded = [file for one in reports if one.place == _UPLOADED for file in one.listing]
            with files.explaining_failure(self._folder.path):
                self._folder.note_uploads(staging, {f: listing[f]["size"] for f in uploaded})
                return self._commit(staging, draft, dict(sorted(listing.items())))
        except Exception:
            if not is_main:
                return None
            if staging:
                files.discard(staging)
            self._folder.check_lock()  # which names the cause, if the folder is gone
            raise

    def _on_all(self, job: Callable[[], T]) -> list[Any]:
        """Each process's result. The first error on any is raised on all."""
        outcome: Any
        try:
            with files.explaining_failure(self._folder.path):
                outcome = job()
        except TrainloopError as error:
            outcome = error
        except Exception as error:
            outcome = ProcessFailed(f"process {processes.rank()} could not save: {error!r}")
        outcomes = processes.gather_in(self._group, outcome) if self._group else [outcome]
        if errors := [one for one in outcomes if isinstance(one, Exception)]:
            raise errors[0]
        return outcomes

    def _stage(self, name: str) -> tuple[Path, Outpost | None]:
        staging = self._folder.stage(name)
        return staging, self._folder.open_outpost(staging, name) if self._group else None

    def _put(self, staging: Path, outpost: Outpost | None, own: Encoded, chunks: Chunks) -> _Report:
        if outpost is None or _can_see(staging):
            staging.mkdir(exist_ok=True)  # a network file system may not show it here yet
            return _Report(self._write_files(staging, own, chunks), _STAGED)
        with suppress(TrainloopError, OSError):
            return _Report(self._upload(outpost, own, chunks), _UPLOADED)
        return _Report(writer.list_files(own, chunks), _UNSENT)

    def _upload(self, outpost: Outpost, own: Encoded, chunks: Chunks) -> Listing:
        if not chunks:
            return {}
        store = places.store_of(self._config)
        Mirror(store).check_writer(outpost.writer)
        with places.scratch_folder(self._config.work_dir) as scratch:
            listing = self._write_files(scratch, own, chunks)
            for name, entry in listing.items():
                with (scratch / name).open("rb") as file:
                    store.put(f"{outpost.at}/{name}", Span(file.fileno(), 0, entry["size"]))
        return listing

    def _hand_over(self, reports: list[_Report], staging: Path, chunks: Chunks) -> None:
        if reports[processes.rank()].place == _UNSENT:
            for name in reports[processes.rank()].listing:
                for chunk in chunks[name]:
                    dist.send(torch.frombuffer(chunk, dtype=torch.uint8), 0, self._group)
        if not processes.is_main():
            return
        arriving = {
            name: self._receive(rank, entry["size"])
            for rank, report in enumerate(reports)
            for name, entry in (report.listing if report.place == _UNSENT else {}).items()
        }
        try:
            with files.explaining_failure(self._folder.path):
                for name, pieces in arriving.items():
                    files.write(staging / name, pieces)
        finally:  # after a full disk too, or the senders would wait for ever
            for pieces in arriving.values():
                deque(pieces, maxlen=0)

    def _receive(self, rank: int, size: int) -> Iterator[bytearray]:
        for start in range(0, size, files.CHUNK_BYTES):
            chunk = bytearray(min(files.CHUNK_BYTES, size - start))
            dist.recv(torch.frombuffer(chunk, dtype=torch.uint8), rank, self._group)
            yield chunk

    def close(self, cancel: bool) -> None:
        super().close(cancel)
        if self._group:
            dist.destroy_process_group(self._group)


def _can_see(staging: Path) -> bool:
    """Its name is unique, so it is there only on a disk that the main process has too."""
    return staging.is_dir()


def digest_of(live: Encoded, trained: list[Tensor], step: int) -> str:
    """As `writer.digest_of`, on all processes together."""
    own, chunks = _collect(live, {})
    writer.check_finite(own, writer.locate(trained, live), step)
    listings = processes.gather(writer.list_files(own, chunks))
    return manifest.digest_of({name: one for part in listings for name, one in part.items()})


@torch.no_grad()
def _collect(live: Encoded, snapshots: dict[str, Snapshot]) -> tuple[Encoded, Chunks]:
    """Fill a snapshot of each of this process's files from the rows of all."""
    _check_agreement(live)
    owners = {name: number % processes.size() for number, name in enumerate(live.tensors)}
    own = {name: table for name, table in live.tensors.items() if owners[name] == processes.rank()}
    writer.fit_snapshots(snapshots, own)
    copies, works = [], []
    for name, table in live.tensors.items():
        places = snapshots[name].tensors if name in own else {}
        for key, tensor in table.items():
            if sharded.is_sharded(tensor) and processes.size() > 1:
                works += _send_to(owners[name], tensor, places.get(key))
            elif name in own:
                copies.append((places[key], sharded.own_part(tensor)))
    bulk.copy(copies)
    for work in works:
        work.wait()
    bulk.wait_for(tensor for table in own.values() for tensor in table.values())
    trees = live.trees if processes.is_main() else {}
    copied = Encoded(trees, {name: snapshots[name].tensors for name in own})
    chunks = {name: list(snapshots[name].chunks()) for name in own}
    return copied, {**writer.live_chunks(Encoded(trees, {})), **chunks}


def _check_agreement(live: Encoded) -> None:
    tables = live.tensors.values()
    layout = [[(k, t.dtype, t.shape, sharded.is_sharded(t)) for k, t in t.items()] for t in tables]
    if len(set(map(tuple, processes.exchange(list(content_hash(repr(layout)).encode()))))) > 1:
        raise UsageError(
            "the processes hold different weights or optimizer states, which train.shard cannot "
            "save. Freeze, add and step the same parameters on all of them."
        )


def _send_to(owner: int, tensor: Tensor, place: Tensor | None) -> list[Any]:
    """`place` is where the owner wants it, on the host. Returns the works still to wait for."""
    part, count = sharded.own_part(tensor).contiguous(), processes.size()
    sent = [part.numel() * (rank == owner) for rank in range(count)]
    if place is None:
        target, received = part.new_empty(0), [0] * count
    else:
        # A GPU holds one whole tensor at a time on its way to the host.
        target = place if part.is_cpu else torch.empty_like(place, device=part.device)
        received = [sharded.rows_of(place, rank).numel() for rank in range(count)]
    work = dist.all_to_all_single(target.view(-1), part.view(-1), received, sent, async_op=True)
    if part.is_cpu:
        return [work]
    work.wait()  # which holds up the stream, and not the host
    if place is not None:
        place.copy_(target, non_blocking=True)
    return []
