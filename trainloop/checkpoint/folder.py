"""A run's folder: which checkpoint is the newest, which are kept, and which are set aside.

It needs no torch, so that `inspect` answers at once.
"""

import errno
import os
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from trainloop.checkpoint import files, log_ends, manifest
from trainloop.checkpoint.history import History
from trainloop.checkpoint.manifest import CHECKPOINT_NAME, MANIFEST, SAFETY_FILE, Manifest
from trainloop.config import url_scheme
from trainloop.errors import DamagedCheckpoint, ResumeError, suggest

_SAFETY_SAVES_KEPT = 2
_POINTERS = ("latest", "best")


class Checkpoint(NamedTuple):
    """A checkpoint's folder, and its manifest."""

    path: Path
    manifest: Manifest

    @property
    def name(self) -> str:
        """The name that it was written under, whatever its folder is called now."""
        return str(self.manifest["names"][0])

    @property
    def save_point(self) -> tuple[int, bool]:
        """As `RunState.save_point`: a later checkpoint's is greater."""
        state = self.manifest["state"]
        return state["step"], not state["evaluation_cut"]


def find_checkpoint(path: str | Path) -> Path:
    """The checkpoint's own folder. A run's folder stands for its newest checkpoint."""
    refuse_url(path)
    path = Path(path).expanduser()
    if not path.is_dir():
        raise ResumeError(_why_no_checkpoint(path))
    if os.path.lexists(path / "latest"):
        return find_checkpoint(path / "latest")
    return path.parent / os.readlink(path) if path.is_symlink() else path


def refuse_url(path: str | Path) -> None:
    """Even if a local folder has that name: nobody may think that their run is in a bucket."""
    if scheme := url_scheme(path):
        raise ResumeError(
            f"trainloop cannot open a URL ({scheme}://). Copy the checkpoint to a folder first."
        )


def _why_no_checkpoint(path: Path) -> str:
    problem, parent = f"there is no checkpoint at {path}.", RunFolder(path.parent)
    if path.is_file():
        return f"{problem} Name the checkpoint's folder, not a file."
    if path.parent.is_dir() and (names := parent.names(links=True)):
        return f"{problem} {suggest(path.name, [*names[-20:], *parent.pointers()])}"
    return problem


def open_checkpoint(path: str | Path, only: Container[str] | None = None) -> Checkpoint:
    """The checkpoint at `path`, verified. With `only`, no other file is looked at."""
    path = find_checkpoint(path)
    return Checkpoint(path, manifest.verify(path, only))


class RunFolder:
    """After a kill or a power cut at any moment, each checkpoint that has a manifest is whole.

    An old checkpoint goes only once a newer one is on disk. Going back deletes no checkpoint: the
    later ones move to `aside/N`. Only the process that holds the folder's lock may change it.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.history = History(path)
        # What pruning may remove, oldest first. Listed once, since a folder may hold thousands.
        self._saves: _Saves | None = None

    # What it holds.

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
        self, try_reading: Callable[[Checkpoint], object]
    ) -> tuple[Checkpoint | None, list[str]]:
        """The checkpoint to continue from, verified, and what is wrong with each newer one.

        `try_reading` raises `DamagedCheckpoint` for one that is whole, but cannot be opened.
        """
        kinds = self.names_by_kind()
        problems: dict[str, str] = {}
        while candidates := self._newest_of_each(kinds, problems):
            newest = max(candidates, key=lambda candidate: candidate.save_point)
            try:
                manifest.verify(newest.path)
                try_reading(newest)
            except DamagedCheckpoint as error:
                problems[newest.name] = str(error)
            else:
                newer = [text for name, text in problems.items() if _is_after(name, newest)]
                return newest, newer + self._missing_latest()
        if found := [*problems.values(), *self._missing_latest()]:
            raise ResumeError(
                f"{self.path} holds no intact checkpoint:\n  " + "\n  ".join(found[:10]) + "\n"
                "Restore one from a backup, or start over with --restart."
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
                    found.append(_read_under_own_name(self.path / name))
                    break
                except DamagedCheckpoint as error:
                    problems[name] = str(error)
        return found

    def _missing_latest(self) -> list[str]:
        latest = self.path / "latest"
        is_missing = latest.is_symlink() and not latest.exists()
        return [f"{self.path / os.readlink(latest)} is missing"] if is_missing else []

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
        staging = files.scratch_for(self.path / name)
        staging.mkdir()
        return staging

    def commit(self, staging: Path, saved: Manifest, keep_last: int | None) -> None:
        """Give the staged files their manifest and their name, move the links, and then prune."""
        for path in log_ends.paths(self.path).values():
            files.sync(path)  # the manifest says where the logs end, so they must be on disk
        files.write(staging / MANIFEST, [manifest.serialize(saved)])
        self._publish(Checkpoint(staging, saved))
        self._point_to(saved)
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
            names.remove(name)
            if checkpoint := self._prunable(name):
                for alias in checkpoint.manifest["names"][1:]:
                    files.point(self.path / alias, None)
                files.remove(checkpoint.path)

    def _prunable(self, name: str) -> Checkpoint | None:
        """The checkpoint, unless it is damaged, or someone has renamed it or added a file to it."""
        with suppress(ResumeError):
            checkpoint = _read_under_own_name(self.path / name)
            if set(os.listdir(checkpoint.path)) <= {*checkpoint.manifest["files"], MANIFEST}:
                return checkpoint
        return None

    # Going back.

    def rewind_to(self, start: Checkpoint | None) -> Path | None:
        """Make `start` the newest checkpoint here, and cut the logs back to it. None starts over.

        Returns the folder to which any later checkpoints have moved.
        """
        with files.explaining_failure(self.path):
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
            log_ends.rewind(self.path, ends, source=self.path if is_here else home)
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

        taken = [int(path.name) for path in self.path.glob("aside/*") if path.name.isdigit()]
        aside = self.path / "aside" / str(max(taken, default=0) + 1)
        files.make_folder(aside)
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

    def _stage_copies(self, start: Checkpoint) -> list[Checkpoint]:
        """Copy in `start` and the best checkpoint that it names, so this folder stands alone."""
        best = self._find_best_of(start)
        originals = [best, start] if best and best.name != start.name else [start]
        copies = []
        for original in originals:
            staging = self.stage(original.name)
            for name in (*original.manifest["files"], MANIFEST):
                files.write(staging / name, files.read_chunks(original.path / name))
            copies.append(Checkpoint(staging, original.manifest))
        return copies

    def _find_best_of(self, start: Checkpoint) -> Checkpoint | None:
        """Look next to `start`, and then here: what is in `aside/` may have its best here."""
        best = start.manifest["state"]["best"]
        if best is None:
            return None
        for folder in (start.path.parent, self.path):
            with suppress(ResumeError):
                found = open_checkpoint(folder / best["checkpoint"])
                if found.manifest["state"]["best"] == best:
                    return found
        return None


class _Saves(NamedTuple):
    """Names of checkpoints. The newest two safety saves are kept, and `keep_last` of the others."""

    safety: list[str]
    regular: list[str]


def _read_under_own_name(path: Path) -> Checkpoint:
    checkpoint = Checkpoint(path, manifest.read(path))
    if checkpoint.name != path.name:
        raise DamagedCheckpoint(f"{path} is a copy of {checkpoint.name}")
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
