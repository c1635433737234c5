"""A run's folder: which checkpoint is the newest, which are kept, and which are set aside.

It needs no torch, so that `inspect` answers at once.
"""

import errno
import os
import threading
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from trainloop.checkpoint import files, log_ends, manifest
from trainloop.checkpoint.history import History
from trainloop.checkpoint.lock import Lock
from trainloop.checkpoint.manifest import CHECKPOINT_NAME, MANIFEST, SAFETY_FILE, Manifest
from trainloop.errors import DamagedCheckpoint, ResumeError, suggest

_SAFETY_SAVES_KEPT = 2
_POINTERS = ("latest", "best")
# Kept on the disk beside the history's own size, to record that the disk is full.
_RESERVED_BYTES = 2**15


class Checkpoint(NamedTuple):
    """A checkpoint's folder, and its manifest."""

    path: Path
    manifest: Manifest
    # What the user calls it, where that is not its path.
    label: str | None = None

    def __str__(self) -> str:
        return self.label or str(self.path)

    @property
    def name(self) -> str:
        """The name that it was written under, whatever its folder is called now."""
        return str(self.manifest["names"][0])

    @property
    def save_point(self) -> tuple[int, bool]:
        """As `RunState.save_point`: a later checkpoint's is greater."""
        state = self.manifest["state"]
        return state["step"], not state["evaluation_cut"]


class Outpost(NamedTuple):
    """Where in the store a process on another node may put its files of one checkpoint."""

    at: str
    # The run's present writer. A store whose newest head is another's is not to be written to.
    writer: str


def find_checkpoint(path: str | Path) -> Path:
    """The checkpoint's own folder. A run's folder stands for its newest checkpoint."""
    path = Path(path).expanduser()
    if not path.is_dir():
        raise ResumeError(_why_no_checkpoint(path))
    if os.path.lexists(path / "latest"):
        return find_checkpoint(path / "latest")
    return path.parent / os.readlink(path) if path.is_symlink() else path


def _why_no_checkpoint(path: Path) -> str:
    problem, parent = f"there is no checkpoint at {path}.", RunFolder(path.parent)
    if path.is_file():
        return f"{problem} Name the checkpoint's folder, not a file."
    if path.parent.is_dir() and (names := parent.names(links=True)):
        return f"{problem} {suggest(path.name, [*names[-20:], *parent.pointers()])}"
    return problem


class RunFolder:
    """After a kill or a power cut at any moment, each checkpoint that has a manifest is whole.

    An old checkpoint goes only once a newer one is on disk. Going back deletes no checkpoint: the
    later ones move to `aside/N`. Only the process that holds the folder's lock may change it.
    """

    # Whether this is the working folder of a run whose home is a store.
    is_mirrored = False

    def __init__(self, path: Path, label: str | None = None) -> None:
        """`label` is what the user calls it, where that is not its path."""
        self.path, self.label = path, label or str(path)
        self.history = History(path, self.changing)
        self._lock: Lock | None = None
        self._one_change_at_a_time = threading.RLock()
        # What pruning may remove, oldest first. Listed once, since a folder may hold thousands.
        self._saves: _Saves | None = None
        self._has_leftovers = False

    def label_of(self, path: Path) -> str:
        if self.label == str(self.path) or not path.is_relative_to(self.path):
            return str(path)
        return f"{self.label}/{path.relative_to(self.path)}".removesuffix("/.")

    # The right to change it.

    @contextmanager
    def locked(self) -> Iterator[None]:
        with closing(Lock(self.path, self.label)) as self._lock:
            self._lock.reserve(self.history.size + _RESERVED_BYTES)
            try:
                yield
            finally:
                self.release_space()

    def release_space(self) -> None:
        """Before the run's end is recorded, which must work on a full disk too."""
        if self._lock:
            self._lock.reserve(0)

    def check_lock(self) -> None:
        """Raises if the folder has been removed, or replaced by another run's."""
        if self._lock:
            self._lock.check()

    @contextmanager
    def changing(self) -> Iterator[None]:
        with self._one_change_at_a_time, files.explaining_failure(self.path):
            self.check_lock()
            yield

    # A mirrored folder has these to do. A plain one is complete as it stands.

    def take_over(self, may_train: bool) -> None:
        """Once the settings have passed their check, and before the first change."""

    def check(self) -> None:
        """Raises if the run must not go on."""

    def flush(self, is_hurried: bool = False) -> None:
        """Wait until all changes would survive the loss of this machine, or raise."""

    def open_outpost(self, staging: Path, name: str) -> Outpost | None:
        """None where all processes share this folder."""
        return None

    def note_uploads(self, staging: Path, sizes: dict[str, int]) -> None:
        """Before `commit`: these files are at the outpost, and not on this disk."""

    # What it holds.

    def open(self, path: Path, needed: Callable[[Manifest], Container[str] | None]) -> Checkpoint:
        """The checkpoint that `path` leads to, with the files that are `needed` verified."""
        path = self.find(path)
        return self.verify(path, needed(self.read(path).manifest))

    def find(self, path: Path) -> Path:
        return find_checkpoint(path)

    def read(self, path: Path) -> Checkpoint:
        """Only its manifest is checked."""
        return Checkpoint(path, manifest.read(path), self.label_of(path))

    def verify(self, path: Path, only: Container[str] | None = None) -> Checkpoint:
        return Checkpoint(path, manifest.verify(path, only), self.label_of(path))

    def names(self, links: bool = False) -> list[str]:
        """Epoch checkpoints in order, then step checkpoints in order."""
        with os.scandir(self.path) as entries:
            found = [entry.name for entry in entries if links or not entry.is_symlink()]
        return sorted(filter(CHECKPOINT_NAME.fullmatch, found), key=_parse)

    def names_by_kind(self) -> list[list[str]]:
        """Two lists, each in order. Only the manifests tell how epochs and steps interleave."""
        names = self.names()
        return [[name for name in names if name.startswith(kind)] for kind in ("epoch", "step")]

    def in_order(self, names: Iterable[str]) -> list[str]:
        """Oldest first, with a link after its target, and damaged checkpoints last."""

        def rank(name: str) -> tuple[float, bool, bool]:
            path = self.path / name
            with suppress(DamagedCheckpoint):
                return *Checkpoint(path, manifest.read(path)).save_point, path.is_symlink()
            return float("inf"), True, path.is_symlink()

        return sorted(names, key=rank)

    def pointers(self) -> list[str]:
        """Those of the links `latest` and `best` that exist."""
        return [name for name in _POINTERS if (self.path / name).is_symlink()]

    def newest_intact(
        self, try_reading: Callable[[Checkpoint], object] | None
    ) -> tuple[Checkpoint | None, list[str]]:
        """The checkpoint to continue from, verified, and what is wrong with each newer one.

        `try_reading` raises `DamagedCheckpoint` for one that is whole, but cannot be opened.
        Without it, only manifests are read.
        """
        kinds = self.names_by_kind()
        problems: dict[str, str] = {}
        while candidates := self._newest_of_each(kinds, problems):
            newest = max(candidates, key=lambda candidate: candidate.save_point)
            try:
                if try_reading:
                    try_reading(self.verify(newest.path))
            except DamagedCheckpoint as error:
                problems[newest.name] = str(error)
            else:
                newer = [text for name, text in problems.items() if _is_after(name, newest)]
                return newest, newer + self._missing_latest()
        if found := [*problems.values(), *self._missing_latest()]:
            raise ResumeError(
                f"{self.label} holds no intact checkpoint:\n  " + "\n  ".join(found[:10]) + "\n"
                "Restore one from a backup, or start over with --restart."
            )
        if self.history.has_had_checkpoint():
            raise ResumeError(
                f"{self.label} once had a checkpoint, and has none now. Restore one from a backup, "
                "or start over with --restart."
            )
        return None, []

    def _newest_of_each(self, kinds: list[list[str]], problems: dict[str, str]) -> list[Checkpoint]:
        """The last of each list that has no problem so far. It adds to `problems` on the way."""
        found = []
        for names in kinds:
            for name in reversed(names):
                if name in problems:
                    continue
                try:
                    found.append(_under_own_name(self.read(self.path / name)))
                    break
                except DamagedCheckpoint as error:
                    problems[name] = str(error)
        return found

    def _missing_latest(self) -> list[str]:
        latest = self.path / "latest"
        is_missing = latest.is_symlink() and not latest.exists()
        return (
            [f"{self.label_of(self.path / os.readlink(latest))} is missing"] if is_missing else []
        )

    def holds(self, checkpoint: Checkpoint) -> bool:
        """Whether it is one of this run's own, and not set aside or from elsewhere."""
        return checkpoint.path.resolve() == self.path.resolve() / checkpoint.name

    def has_set_aside(self, name: str, digest: str) -> bool:
        """Whether the same state was saved under this name before the run went back."""
        for path in self.path.glob(f"aside/*/{name}"):
            with suppress(ResumeError):
                if manifest.read(path)["digest"] == digest:
                    return True
        return False

    # Adding a checkpoint.

    def stage(self, name: str) -> Path:
        """A new hidden folder, to write a checkpoint's files into."""
        self.check_lock()
        staging = files.unique_scratch_for(self.path / name)
        staging.mkdir()
        return staging

    def commit(self, staging: Path, saved: Manifest, keep_last: int | None) -> None:
        """Give the staged files their manifest and their name, move the links, and then prune."""
        for path in log_ends.paths(self.path).values():
            with suppress(FileNotFoundError):  # a log that is deleted costs no checkpoint
                files.sync(path)  # the manifest says where the logs end, so they must be on disk
        with self.changing():
            files.write(staging / MANIFEST, [manifest.serialize(saved)])
            self._publish(Checkpoint(staging, saved))
            self._point_to(saved)
            self.history.note_save()
            if saved["lacks"]:  # the earlier ones may be the only ones that the run can go on from
                self._saves = None
            else:
                self._prune(saved, keep_last)

    def _publish(self, staged: Checkpoint) -> None:
        files.sync(staged.path)
        target = self.path / staged.name
        if not target.is_dir():
            files.move(staged.path, target)
            return
        # The user's hook has put files of its own there. Ours join them, the manifest last,
        # so that a kill half-way leaves a folder that a resume takes for damaged and passes over.
        for name in (*staged.manifest["files"], MANIFEST):
            if (target / name).exists():
                raise FileExistsError(errno.EEXIST, f"{target / name} is in the way")
            files.move(staged.path / name, target / name)
        files.remove(staged.path)

    def _point_to(self, newest: Manifest) -> None:
        name, *aliases = newest["names"]
        for link in ("latest", *aliases):
            files.point(self.path / link, name)
        best = _name_of_best(newest)
        files.point(self.path / "best", best if best and (self.path / best).is_dir() else None)

    def _prune(self, newest: Manifest, keep_last: int | None) -> None:
        name = newest["names"][0]
        if self._has_leftovers:
            files.clear_scratch(self.path)
        if self._saves is None:
            self._saves = self._list_saves(before=name, with_regular=keep_last is not None)
        safety, regular = self._saves
        if SAFETY_FILE in newest["files"]:
            safety.append(name)
        else:
            regular.append(name)
        self._remove_oldest(safety, _SAFETY_SAVES_KEPT, spare=_name_of_best(newest))
        if keep_last:
            self._remove_oldest(regular, keep_last, spare=_name_of_best(newest))

    def _list_saves(self, before: str, with_regular: bool) -> "_Saves":
        names = [name for name in self.names() if name != before]
        is_safety = {name: (self.path / name / SAFETY_FILE).exists() for name in names}
        regular = []
        if with_regular:  # this reads every manifest
            regular = [name for name in names if not is_safety[name] and self._prunable(name)]
        return _Saves([name for name in names if is_safety[name]], self.in_order(regular))

    def _remove_oldest(self, names: list[str], keep: int, spare: str | None) -> None:
        for name in [name for name in names[:-keep] if name != spare]:
            self.check_lock()
            try:
                if checkpoint := self._prunable(name):
                    for alias in checkpoint.manifest["names"][1:]:
                        files.point(self.path / alias, None)
                    self._remove(checkpoint.path)
            except OSError:  # the next prune tries again
                self._has_leftovers = True
            else:
                names.remove(name)

    def _remove(self, checkpoint: Path) -> None:
        files.remove(checkpoint)

    def _prunable(self, name: str) -> Checkpoint | None:
        """The checkpoint, unless it is damaged, or someone has renamed it or added a file to it."""
        with suppress(ResumeError):
            path = self.path / name
            checkpoint = _under_own_name(Checkpoint(path, manifest.read(path)))
            visible = {file for file in os.listdir(path) if not file.startswith(".")}
            if visible <= {*checkpoint.manifest["files"], MANIFEST}:
                return checkpoint
        return None

    # Going back.

    def rewind_to(self, start: Checkpoint | None) -> Path | None:
        """Make `start` the newest checkpoint here, and cut the logs back to it. None starts over.

        Returns the folder to which any later checkpoints have moved.
        """
        with self.changing():
            files.clear_scratch(self.path)
            if start is None:
                aside = self._set_aside(after=None)
                log_ends.rewind(self.path, {}, source=self.path)
                for name in _POINTERS:
                    files.point(self.path / name, None)
                return aside
            is_here, home = self.holds(start), start.path.resolve().parent
            # Copied first, since `start` may be among what is about to move.
            copies = [] if is_here else self._stage_copies(start)
            aside = self._set_aside(after=start if is_here else None)
            ends = start.manifest["logs"]["marks"]
            if is_here:
                log_ends.rewind(self.path, ends, self.path, start.save_point)
            else:
                log_ends.rewind(self.path, ends, source=home)
            for staged in copies:
                self._publish(staged)
            self._point_to(start.manifest)
            return aside

    def _set_aside(self, after: Checkpoint | None) -> Path | None:
        """Move the later checkpoints, or all, to a new `aside/N`, with a copy of the logs."""
        later = [name for name in self.names(links=True) if not after or _is_after(name, after)]
        # A tool that follows links, such as scp, leaves a folder where a link should be.
        for name in (*_POINTERS, *(after.manifest["names"][1:] if after else ())):
            if (self.path / name).exists() and not (self.path / name).is_symlink():
                later.append(name)
        ends = after.manifest["logs"]["marks"] if after else {}
        if not later and not log_ends.have_other_content(self.path, ends):
            return None

        aside = self._new_aside()
        log_ends.copy_logs(self.path, aside)
        for name in self.pointers():
            files.point(self.path / name, None)
        # Newest first, so that a kill half-way leaves an earlier state of the same run.
        for name in reversed(self.in_order(later)):
            if (self.path / name).is_symlink():
                files.point(self.path / name, None)
            else:
                files.move(self.path / name, aside / name)
        return aside

    def _new_aside(self) -> Path:
        taken = [int(path.name) for path in self.path.glob("aside/*") if path.name.isdigit()]
        aside = self.path / "aside" / str(max(taken, default=0) + 1)
        files.make_folder(aside)
        return aside

    def _stage_copies(self, start: Checkpoint) -> list[Checkpoint]:
        """Copy in `start` and the best checkpoint that it names, so this folder stands alone."""
        best = self.find_best_of(start)
        originals = [best, start] if best and best.name != start.name else [start]
        return list(map(self._stage_copy, originals))

    def _stage_copy(self, original: Checkpoint) -> Checkpoint:
        staging = self.stage(original.name)
        for name in (*original.manifest["files"], MANIFEST):
            files.write(staging / name, files.read_chunks(original.path / name))
        return Checkpoint(staging, original.manifest)

    def find_best_of(self, start: Checkpoint) -> Checkpoint | None:
        """Look next to `start`, and then here: what is in `aside/` may have its best here."""
        best = start.manifest["state"]["best"]
        if best is None:
            return None
        for folder in (start.path.parent, self.path):
            with suppress(ResumeError):
                found = self.verify(folder / best["checkpoint"])
                if found.manifest["state"]["best"] == best:
                    return found
        return None


class _Saves(NamedTuple):
    """Names of checkpoints. The newest two safety saves are kept, and `keep_last` of the others."""

    safety: list[str]
    regular: list[str]


def _under_own_name(checkpoint: Checkpoint) -> Checkpoint:
    if checkpoint.name != checkpoint.path.name:
        raise DamagedCheckpoint(f"{checkpoint} is a copy of {checkpoint.name}")
    return checkpoint


def _name_of_best(saved: Manifest) -> str | None:
    best = saved["state"]["best"]
    return best["checkpoint"] if best else None


def _parse(name: str) -> tuple[str, int, bool]:
    """The kind and the number in a checkpoint's name, and whether its step was evaluated."""
    match = CHECKPOINT_NAME.fullmatch(name)
    assert match
    return match[1], int(match[2]), not match[3]


def _is_after(name: str, checkpoint: Checkpoint) -> bool:
    """Whether `name` comes after this checkpoint. Only the name is read, as it may be damaged."""
    kind, number, is_evaluated = _parse(name)
    if kind == "step":
        return (number, is_evaluated) > checkpoint.save_point
    state = checkpoint.manifest["state"]
    first_unsaved_epoch: int = state["epoch"]
    # The run's last evaluation comes after the epoch count has moved on. If a signal cut it, the
    # epoch before is not saved yet, so a checkpoint of that name is a later one.
    if state["evaluation_cut"] and state["batch"] == 0:
        first_unsaved_epoch -= 1
    return number >= first_unsaved_epoch
