"""Gives each process the checkpoint that the main one has, where the nodes share no disk."""

import os
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch

from trainloop.checkpoint import files, manifest, places
from trainloop.checkpoint.folder import Checkpoint
from trainloop.errors import ResumeError
from trainloop.parallel import processes


@contextmanager
def on_every_process(
    checkpoint: Checkpoint, work_dir: str | Path | None, left_out: Container[str] = ()
) -> Iterator[Checkpoint]:
    """A node that cannot see the main process's files is sent a copy, which its processes share."""
    if processes.size() == 1:
        yield checkpoint
        return
    sizes = {n: one["size"] for n, one in checkpoint.manifest["files"].items() if n not in left_out}
    node = os.getenv("GROUP_RANK", f"of process {processes.rank()}")
    lacking = processes.gather(None if _can_see(checkpoint, sizes) else node)
    with ExitStack() as stack:
        if any(lacking):
            path = None
            if lacking[processes.rank()] and lacking.index(node) == processes.rank():
                path = stack.enter_context(places.scratch_folder(work_dir))
            for name, size in sizes.items():
                _send(checkpoint.path / name, size, path and path / name)
            paths = processes.gather(path)
            if lacking[processes.rank()]:
                checkpoint = checkpoint._replace(path=paths[lacking.index(node)] or checkpoint.path)
        yield checkpoint
        processes.gather(None)  # no file goes before all have opened it


def _can_see(checkpoint: Checkpoint, sizes: dict[str, int]) -> bool:
    """Another node may have an older folder under the same path."""
    with suppress(ResumeError, OSError):
        is_same = manifest.read(checkpoint.path)["checksum"] == checkpoint.manifest["checksum"]
        return is_same and all((checkpoint.path / n).stat().st_size == s for n, s in sizes.items())
    return False


def _send(source: Path, size: int, target: Path | None) -> None:
    chunks = files.read_chunks(source)  # which only the main process opens
    with open(target or os.devnull, "wb") as file:
        for start in range(0, size, files.CHUNK_BYTES):
            length = min(files.CHUNK_BYTES, size - start)
            buffer = bytearray(next(chunks) if processes.is_main() else length)
            processes.broadcast(torch.frombuffer(buffer, dtype=torch.uint8))
            with files.explaining_failure(target or source):
                file.write(buffer)
