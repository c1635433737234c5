"""A folder on this disk that stands for a run in a store, and fetches its files as needed."""

import json
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from trainloop.checkpoint import files, transfers
from trainloop.checkpoint.folder import Checkpoint, RunFolder
from trainloop.checkpoint.lock import LOCK_FILE
from trainloop.checkpoint.manifest import MANIFEST
from trainloop.checkpoint.mirror import CHECKPOINT_PATH, LOG_PATH, Entry, Mirror
from trainloop.errors import DamagedCheckpoint, ResumeError

T = TypeVar("T")
# In each checkpoint's folder, its entry in the index. It follows the folder into `aside/`.
ENTRY_FILE = ".entry"
# The same for those of its files that other nodes have uploaded, before it has an entry.
OUTPOST_FILE = ".outpost"
# Where a checkpoint that was never uploaded waits while the folder is laid out anew.
RESCUED = ".rescued"
# It says that the folder above was made for this one, and is to go with it.
MADE_PARENT = ".made-parent"


class FetchedFolder(RunFolder):
    """It has every checkpoint's folder and the links, so `RunFolder`'s rules apply unchanged."""

    def __init__(self, path: Path, mirror: Mirror) -> None:
        super().__init__(path, mirror.store.label)
        self.mirror = mirror

    def lay_out(self) -> None:
        """Make this folder what the mirror's index says, without any file of the run's."""
        with files.explaining_failure(self.path):
            for path in list(self.path.iterdir()):
                if path.name not in (LOCK_FILE, RESCUED, MADE_PARENT):
                    files.remove(path)
            self._add_missing_folders()
            for name, target in self.mirror.index["links"].items():
                (self.path / name).symlink_to(target)
            for name in self.mirror.index["logs"]:  # a folder in `aside/` may hold nothing else
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)

    def _add_missing_folders(self) -> None:
        here = {entry["at"] for entry in self._entries().values() if entry}
        for name, entry in self.mirror.index["checkpoints"].items():
            # A folder without an entry is of a commit after which the run was killed at once.
            if entry["at"] not in here and self._entry_of(self.path / name) is None:
                (self.path / name).mkdir(parents=True, exist_ok=True)
                note_entry(self.path / name, entry)

    def _entries(self) -> dict[str, Entry | None]:
        """Each checkpoint's folder by its path in the run, with its entry if it has one."""
        paths = (*self.path.glob("*_*"), *self.path.glob("aside/*/*_*"))
        names = {str(one.relative_to(self.path)): one for one in paths if not one.is_symlink()}
        return {n: self._entry_of(one) for n, one in names.items() if CHECKPOINT_PATH.fullmatch(n)}

    def _entry_of(self, checkpoint: Path, file: str = ENTRY_FILE) -> Entry | None:
        """None for one that is not uploaded yet, or that is another run's."""
        with suppress(OSError, ValueError):
            if checkpoint.is_relative_to(self.path):
                return json.loads((checkpoint / file).read_bytes())
        return None

    def following(self, function: Callable[[], T]) -> T:
        """Call it again if it has failed since a live writer has pruned what it was reading."""
        while True:
            try:
                return function()
            except ResumeError:
                if self.mirror.writer or not self.mirror.read():
                    raise
                self.lay_out()

    def urls(self) -> dict[str, str]:
        """Where the store has each checkpoint as a plain folder."""
        entries = self.mirror.index["checkpoints"]
        return {name: f"{self.label}/{entry['at']}" for name, entry in entries.items()}

    # Fetching.

    def fetch(self, checkpoints: Iterable[Path], only: Container[str] | None) -> None:
        wanted = {
            path / name: [(f"{entry['at']}/{name}".lstrip("/"), size)]
            for path in checkpoints
            if (entry := self._entry_of(path) or self._entry_of(path, OUTPOST_FILE))
            for name, size in entry["files"].items()
            if (only is None or name in only) and not (path / name).exists()
        }
        self._download(wanted)

    def fetch_logs(self, folder: Path, only: Container[str] | None = None) -> None:
        """Those of the run itself, or of one of its folders in `aside/`."""
        wanted = {}
        for name, log in self.mirror.index["logs"].items():
            path, match = self.path / name, LOG_PATH.fullmatch(name)
            is_in_folder = match is not None and self.path / (match[1] or "") == folder
            if is_in_folder and (only is None or name in only) and not path.exists():
                wanted[path] = log["pieces"]
        self._download(wanted)

    def _download(self, wanted: dict[Path, transfers.Pieces]) -> None:
        if wanted:
            with files.explaining_failure(self.path):
                transfers.download(self.mirror.store, wanted)

    def find(self, path: Path) -> Path:
        with self._naming_the_store():
            return super().find(path)

    def read(self, path: Path) -> Checkpoint:
        return self._fetching(path, [MANIFEST], partial(super().read, path))

    def verify(self, path: Path, only: Container[str] | None = None) -> Checkpoint:
        listed = [
            name for name in self.read(path).manifest["files"] if only is None or name in only
        ]
        return self._fetching(path, listed, partial(super().verify, path, only))

    def _fetching(self, path: Path, names: list[str], check: Callable[[], T]) -> T:
        """A bad copy on this disk is no damage, so it is fetched again before it counts as such."""
        self.fetch([path], names)
        with suppress(DamagedCheckpoint):
            return check()
        for name in names if self._entry_of(path) else ():
            (path / name).unlink(missing_ok=True)
        self.fetch([path], names)
        with self._naming_the_store():
            return check()

    @contextmanager
    def _naming_the_store(self) -> Iterator[None]:
        try:
            yield
        except ResumeError as error:
            raise type(error)(str(error).replace(str(self.path), self.label)) from None


def note_entry(checkpoint: Path, entry: Entry) -> None:
    (checkpoint / ENTRY_FILE).write_text(json.dumps(entry))
