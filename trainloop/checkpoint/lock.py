"""The lock on a folder. The kernel drops it with the process, and a file server with its lease."""

import fcntl
import os
import time
from contextlib import suppress
from pathlib import Path

from trainloop.checkpoint import files
from trainloop.errors import FolderInUse, SaveError

LOCK_FILE = ".lock"
_held: set[int] = set()


class Lock:
    """It also notices when the folder has been removed or replaced under its holder."""

    def __init__(self, folder: Path, label: str) -> None:
        self._folder, self._label = folder, label
        with files.explaining_failure(folder):
            files.make_folder(folder)
            self._file = os.open(folder / LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o666)
            # Held open, so that no new folder gets its number.
            self._directory = os.open(folder, os.O_RDONLY)
        _held.add(self._file)
        try:
            self._acquire()
        except BaseException:
            self.close()
            raise

    def _acquire(self) -> None:
        for seconds in (0, 0.2):  # `inspect` holds it for an instant
            time.sleep(seconds)
            try:
                return fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            except OSError as error:
                raise SaveError(
                    f"cannot lock {self._folder}: {error.strerror}. Move it to a file system with "
                    "flock."
                ) from error
        raise FolderInUse(
            f"another run is using {self._label}. Stop it, or choose another train.checkpoint_dir. "
            "If its machine is lost, try again once the file server has dropped its lock."
        )

    def check(self) -> None:
        """Call it before each change, since the path may be another run's by now."""
        try:
            is_ours = os.path.samestat(os.fstat(self._directory), self._folder.stat())
            with suppress(FileNotFoundError):  # nobody else holds a lock file that is merely gone
                own, named = os.fstat(self._file), (self._folder / LOCK_FILE).stat()
                is_ours = is_ours and os.path.samestat(own, named)
        except OSError:
            is_ours = False
        if not is_ours:
            raise SaveError(
                f"{self._folder} was removed or replaced while this run was using it. The run "
                "stops, and leaves alone whatever is there now."
            )

    def reserve(self, size: int) -> None:
        """Keep so many bytes of the disk in the lock file, or with 0 give them back."""
        with suppress(OSError):
            os.ftruncate(self._file, 0)
            os.pwrite(self._file, os.urandom(size), 0)  # which no file system can compress

    def close(self) -> None:
        if self._file in _held:
            _held.remove(self._file)
            os.close(self._file)
        os.close(self._directory)


def is_locked(folder: Path) -> bool:
    with suppress(OSError), (folder / LOCK_FILE).open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _release_in_child() -> None:
    # A forked worker may outlive its killed parent for a moment, and would keep the lock.
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_release_in_child)
