"""File operations for a run's folder. Once one has returned, its work survives a power cut."""

import errno
import fcntl
import mmap
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash

from trainloop.errors import SaveError

# Whatever starts with this is unfinished work, and is removed at the next start.
SCRATCH_PREFIX = ".tmp-"
CHUNK_BYTES = 32 * 2**20


@contextmanager
def explaining_failure(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SaveError.of(folder, error) from error


def scratch_for(path: Path) -> Path:
    # TensorBoard would read any file with "tfevents" in its name.
    return path.with_name(SCRATCH_PREFIX + path.name.replace("tfevents", ""))


def unique_scratch_for(path: Path) -> Path:
    """For a folder, since an earlier one may have resisted its removal."""
    return scratch_for(path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}"))


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        _flush(descriptor)
    finally:
        os.close(descriptor)


def _flush(descriptor: int) -> None:
    os.fsync(descriptor)
    if hasattr(fcntl, "F_FULLFSYNC"):  # macOS's fsync leaves the data in the drive's cache
        with suppress(OSError):  # a network drive has no such call
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def make_folder(path: Path) -> None:
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(exist_ok=True)
        sync(path.parent)


def make_private_folder(path: Path) -> None:
    try:
        make_folder(path.parent)
        path.mkdir(mode=0o700, exist_ok=True)
    except OSError as error:
        raise SaveError(f"cannot make {path}: {error.strerror}. Set train.work_dir.") from error


def write(path: Path, chunks: Iterable[Any]) -> None:
    """Write and fsync. A snapshot's whole chunks go past the page cache, which spares a copy."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
    try:
        for chunk in chunks:
            view = memoryview(chunk).cast("B")
            if isinstance(view.obj, mmap.mmap) and len(view) == CHUNK_BYTES:
                view = view[_write_direct(descriptor, view) :]
            while view:
                view = view[os.write(descriptor, view) :]
        _flush(descriptor)
    finally:
        os.close(descriptor)


def _write_direct(descriptor: int, view: memoryview) -> int:
    """Returns how many bytes it has written. O_DIRECT needs memory that starts on a page."""
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | getattr(os, "O_DIRECT", 0))
        return os.write(descriptor, view)
    except OSError as error:
        if error.errno != errno.EINVAL:  # which a file system without direct I/O answers
            raise
        return 0
    finally:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)


def read_chunks(path: Path, size: int | None = None) -> Iterator[bytes]:
    left = path.stat().st_size if size is None else size
    with path.open("rb") as file:
        while chunk := file.read(min(left, CHUNK_BYTES)):
            left -= len(chunk)
            yield chunk


def replace(path: Path, chunks: Iterable[Any]) -> None:
    """The file has either its old content or all of the new."""
    write(scratch_for(path), chunks)
    move(scratch_for(path), path)


def move(source: Path, target: Path) -> None:
    os.replace(source, target)
    # The target's folder first, or a power cut could leave the file under neither name.
    for folder in dict.fromkeys([target.parent, source.parent]):
        sync(folder)


def point(link: Path, name: str | None) -> None:
    """Make `link` a relative symbolic link to `name`, or remove it."""
    if name == (os.readlink(link) if link.is_symlink() else None):
        return
    if name is None:
        link.unlink()
        sync(link.parent)
    else:
        os.symlink(name, scratch_for(link))
        move(scratch_for(link), link)


def remove(path: Path) -> None:
    """A folder is renamed first, so that half a checkpoint is never seen under its name."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    if not path.name.startswith(SCRATCH_PREFIX):
        hidden = unique_scratch_for(path)
        move(path, hidden)
        path = hidden
    shutil.rmtree(path)


def discard(path: Path) -> None:
    """Remove what can be removed. On NFS, a file that another process has open cannot."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def clear_scratch(folder: Path) -> None:
    for path in list(folder.glob(f"{SCRATCH_PREFIX}*")):
        discard(path)


def hash_file(path: Path) -> str:
    hasher = xxhash.xxh3_64()
    size = path.stat().st_size
    with path.open("rb") as file:
        # Mapped piece by piece, so that checking a checkpoint takes no memory.
        for offset in range(0, size, CHUNK_BYTES):
            length = min(CHUNK_BYTES, size - offset)
            flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
            with mmap.mmap(file.fileno(), length, flags, mmap.PROT_READ, offset=offset) as piece:
                hasher.update(piece)
    return hasher.hexdigest()
