"""File operations for a run's folder. Once one has returned, its work survives a power cut."""

import errno
import fcntl
import mmap
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash

from trainloop.errors import ResumeError, SaveError

# Whatever starts with this is unfinished work, and is removed at the next start.
SCRATCH_PREFIX = ".tmp-"
CHUNK_BYTES = 32 * 2**20
_held_locks: set[int] = set()


@contextmanager
def explaining_failure(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SaveError.of(folder, error) from error


def scratch_for(path: Path) -> Path:
    # TensorBoard would read any file with "tfevents" in its name.
    return path.with_name(SCRATCH_PREFIX + path.name.replace("tfevents", ""))


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(path: Path) -> None:
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(exist_ok=True)
        sync(path.parent)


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
        os.fsync(descriptor)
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
        hidden = scratch_for(path)
        move(path, hidden)
        path = hidden
    shutil.rmtree(path)


def clear_scratch(folder: Path) -> None:
    for path in list(folder.glob(f"{SCRATCH_PREFIX}*")):
        remove(path)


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


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The kernel drops this lock with the process, so it is never stale."""
    with explaining_failure(folder):
        make_folder(folder)
        descriptor = os.open(folder / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
    _held_locks.add(descriptor)
    try:
        if not _try_lock(descriptor, folder):
            time.sleep(0.2)  # `inspect` holds it for an instant
            if not _try_lock(descriptor, folder):
                raise ResumeError(
                    f"another run is using {folder}. Stop it, or choose another "
                    "train.checkpoint_dir."
                )
        yield
    finally:
        _held_locks.discard(descriptor)
        os.close(descriptor)


def _try_lock(descriptor: int, folder: Path) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        raise SaveError(
            f"cannot lock {folder}: {error}. Choose a train.checkpoint_dir on a file system with "
            "flock."
        ) from error
    return True


def is_locked(folder: Path) -> bool:
    with suppress(FileNotFoundError), (folder / ".lock").open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _release_in_child() -> None:
    # A forked worker may outlive its killed parent for a moment, and would keep the lock.
    while _held_locks:
        os.close(_held_locks.pop())


os.register_at_fork(after_in_child=_release_in_child)
