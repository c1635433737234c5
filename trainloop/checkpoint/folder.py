"""A run's folder: which checkpoints it holds, which it keeps, and its history. Needs no torch."""

import errno
import json
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from trainloop.checkpoint import files, logs, manifest
from trainloop.checkpoint.manifest import CHECKPOINT_NAME, MANIFEST, SAFETY_MARK, Manifest
from trainloop.config import url_scheme
from trainloop.errors import DamagedCheckpoint, ResumeError, suggest

_SAFETY_SAVES_KEPT = 2


class Checkpoint(NamedTuple):
    path: Path
    manifest: Manifest


def _parse(name: str) -> tuple[str, int, bool]:
    """The kind and number in a checkpoint's name, and whether its step is complete."""
    match = CHECKPOINT_NAME.fullmatch(name)
    assert match
    return match[1], int(match[2]), not match[3]


def _progress(saved: Manifest) -> tuple[int, bool]:
    return saved["state"]["step"], not saved["state"]["evaluation_cut"]


def is_restarted_job() -> bool:
    counts = (os.getenv(f"{name}_RESTART_COUNT", "0") for name in ("SLURM", "TORCHELASTIC"))
    return any(count not in ("", "0") for count in counts)


def require_checkpoint(path: str | Path) -> Path:
    """The checkpoint's own folder. A run's folder stands for its newest checkpoint."""
    path = Path(path).expanduser()
    if not path.is_dir():
        if scheme := url_scheme(path):
            raise ResumeError(
                f"trainloop cannot open a URL ({scheme}://). Copy the checkpoint to a folder first."
            )
        hint = ""
        if path.is_file():
            hint = " Name the checkpoint's folder, not a file."
        elif path.parent.is_dir() and (names := RunFolder(path.parent).names(links=True)):
            hint = " " + suggest(path.name, [*names[-20:], *RunFolder(path.parent).pointers()])
        raise ResumeError(f"there is no checkpoint at {path}.{hint}")
    if (path / "latest").exists() or (path / "latest").is_symlink():
        return require_checkpoint(path / "latest")
    return path.parent / os.readlink(path) if path.is_symlink() else path


def open_checkpoint(path: str | Path) -> Checkpoint:
    """The checkpoint at `path`, verified."""
    path = require_checkpoint(path)
    return Checkpoint(path, manifest.verify(path))


class RunFolder:
    """Only the process that holds the lock may change it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # Oldest first, and listed once: a folder may hold thousands.
        self._safety_saves: list[str] | None = None
        self._regular_saves: list[str] | None = None

    def names(self, links: bool = False) -> list[str]:
        """Epoch checkpoints in order, then step checkpoints in order."""
        with os.scandir(self.path) as entries:
            found = [e.name for e in entries if links or not e.is_symlink()]
        return sorted(filter(CHECKPOINT_NAME.fullmatch, found), key=_parse)

    def pointers(self) -> list[str]:
        return [name for name in ("latest", "best") if (self.path / name).is_symlink()]

    def newest_intact(self) -> tuple[Checkpoint | None, list[str]]:
        """Also returns what is wrong with each newer checkpoint."""
        names = self.names()
        queues = [[name for name in names if name.startswith(kind)] for kind in ("epoch", "step")]
        problems: dict[str, str] = {}

        def open_last(queue: list[str], reader: Callable[[Path], Manifest]) -> Manifest | None:
            try:
                found = reader(self.path / queue[-1])
                if (name := found["names"][0]) != queue[-1]:
                    raise DamagedCheckpoint(f"{self.path / queue[-1]} is a copy of {name}")
                return found
            except DamagedCheckpoint as error:
                problems[queue.pop()] = str(error)
                return None

        while queues := [queue for queue in queues if queue]:
            heads = [open_last(queue, manifest.read) for queue in queues]
            if None not in heads:
                progress = [_progress(head) for head in heads if head]
                queue = queues[progress.index(max(progress))]
                if saved := open_last(queue, manifest.verify):
                    newer = [text for name, text in problems.items() if _is_after(name, saved)]
                    return Checkpoint(self.path / queue[-1], saved), newer + self._lost_latest()
        if found := [*problems.values(), *self._lost_latest()]:
            raise ResumeError(
                f"{self.path} holds no intact checkpoint:\n  " + "\n  ".join(found[:10]) + "\n"
                "Restore one from a backup, or start over with --restart."
            )
        return None, []

    def _lost_latest(self) -> list[str]:
        latest = self.path / "latest"
        is_lost = latest.is_symlink() and not latest.exists()
        return [f"{self.path / os.readlink(latest)} is missing"] if is_lost else []

    def holds(self, checkpoint: Checkpoint) -> bool:
        path = checkpoint.path.resolve()
        return path.parent == self.path.resolve() and path.name == checkpoint.manifest["names"][0]

    def rewind_to(self, start: Checkpoint | None) -> Path | None:
        """Make `start` the newest checkpoint here. Returns where any later ones went.

        They go newest first, so a kill half-way leaves an earlier state of the same run.
        """
        files.clear_scratch(self.path)
        own = start if start and self.holds(start) else None
        copies = self._stage_copies(start) if start and not own else []
        later = [n for n in self.names(links=True) if not own or _is_after(n, own.manifest)]
        # Where a link should be, a copy that followed links has left a folder.
        links = ["latest", "best", *(own.manifest["names"][1:] if own else ())]
        later += [n for n in links if (self.path / n).exists() and not (self.path / n).is_symlink()]
        marks = start.manifest["logs"]["marks"] if start else {}
        source = start.path.resolve().parent if start and not own else self.path
        aside = None
        if later or logs.are_foreign(self.path, marks if own else {}):
            aside = self._new_aside_folder()
            logs.copy(self.path, aside)
            for name in self.pointers():
                files.point(self.path / name, None)
            for name in reversed(self.in_order(later)):
                if (self.path / name).is_symlink():
                    files.point(self.path / name, None)
                else:
                    files.move(self.path / name, aside / name)
        logs.rewind(self.path, marks, source)
        for staging, saved in copies:
            self._publish(staging, saved)
        self._point_to(start.manifest if start else None)
        return aside

    def in_order(self, names: Iterable[str]) -> list[str]:
        def progress(name: str) -> tuple[float, bool, bool]:
            is_link = (self.path / name).is_symlink()
            with suppress(DamagedCheckpoint):
                return *_progress(manifest.read(self.path / name)), is_link
            return float("inf"), True, is_link

        return sorted(names, key=progress)

    def _new_aside_folder(self) -> Path:
        taken = [int(path.name) for path in self.path.glob("aside/*") if path.name.isdigit()]
        path = self.path / "aside" / str(max(taken, default=0) + 1)
        files.make_folder(path)
        return path

    def _stage_copies(self, start: Checkpoint) -> list[Checkpoint]:
        """Of a checkpoint from elsewhere and its best, so that this folder stands alone."""
        originals = {start.manifest["names"][0]: start}
        best = start.manifest["state"]["best"]
        # What is set aside may share its best with this folder.
        for folder in (start.path.parent, self.path) if best else ():
            with suppress(ResumeError):
                found = open_checkpoint(folder / best["checkpoint"])
                if found.manifest["state"]["best"] == best:
                    originals = {best["checkpoint"]: found} | originals
        copies = [Checkpoint(self.stage(name), one.manifest) for name, one in originals.items()]
        for (path, saved), staged in zip(originals.values(), copies, strict=True):
            for name in (*saved["files"], MANIFEST):
                files.write(staged.path / name, files.read_chunks(path / name))
        return copies

    def stage(self, name: str) -> Path:
        """A hidden folder beside the target, to write a checkpoint's files into."""
        staging = files.scratch_for(self.path / name)
        staging.mkdir()
        return staging

    def commit(self, staging: Path, saved: Manifest, keep_last: int | None) -> Path | None:
        """Publish a checkpoint, then prune. Returns a set-aside one that it has made redundant."""
        for path in logs.paths(self.path).values():
            files.sync(path)
        files.write(staging / MANIFEST, [manifest.serialize(saved)])
        self._publish(staging, saved)
        self._point_to(saved)
        self._prune(saved, keep_last)
        return self._drop_twin(saved)

    def _publish(self, staging: Path, saved: Manifest) -> None:
        files.sync(staging)
        target = self.path / saved["names"][0]
        if not target.is_dir():
            files.move(staging, target)
            return
        # A hook has put files of its own there. The manifest still comes last.
        for name in (*saved["files"], MANIFEST):
            if (target / name).exists():
                raise FileExistsError(errno.EEXIST, f"{target / name} is in the way")
            files.move(staging / name, target / name)
        files.remove(staging)

    def _point_to(self, newest: Manifest | None) -> None:
        name, *aliases = newest["names"] if newest else [None]
        for alias in ("latest", *aliases):
            files.point(self.path / str(alias), name)
        best = newest and newest["state"]["best"]
        has_best = best and (self.path / best["checkpoint"]).is_dir()
        files.point(self.path / "best", best["checkpoint"] if best and has_best else None)

    def _prune(self, newest: Manifest, keep_last: int | None) -> None:
        if self._safety_saves is None or self._regular_saves is None:
            names = [name for name in self.names() if name != newest["names"][0]]
            marked = {name for name in names if (self.path / name / SAFETY_MARK).exists()}
            self._safety_saves = [name for name in names if name in marked]
            regular = (name for name in names if name not in marked and self._is_prunable(name))
            self._regular_saves = self.in_order(regular) if keep_last else []
        is_safety = SAFETY_MARK in newest["files"]
        (self._safety_saves if is_safety else self._regular_saves).append(newest["names"][0])
        best = (newest["state"]["best"] or {}).get("checkpoint")
        for saves, keep in (
            (self._safety_saves, _SAFETY_SAVES_KEPT),
            (self._regular_saves, keep_last),
        ):
            for name in saves[:-keep] if keep else ():
                if name != best:
                    saves.remove(name)
                    self._remove(self.path / name)

    def _is_prunable(self, name: str | Path) -> Manifest | None:
        """The manifest, if trainloop wrote all that is in this folder, and under this name."""
        path = self.path / name
        with suppress(ResumeError):
            saved = manifest.read(path)
            if saved["names"][0] == path.name and {*os.listdir(path)} <= {
                *saved["files"],
                MANIFEST,
            }:
                return saved
        return None

    def _remove(self, path: Path) -> bool:
        if saved := self._is_prunable(path.relative_to(self.path)):
            for alias in saved["names"][1:]:
                files.point(path.with_name(alias), None)
            files.remove(path)
        return bool(saved)

    def _drop_twin(self, saved: Manifest) -> Path | None:
        for path in sorted(self.path.glob(f"aside/*/{saved['names'][0]}")):
            files.clear_scratch(path.parent)
            with suppress(ResumeError):
                is_twin = manifest.read(path)["digest"] == saved["digest"]
                if is_twin and manifest.verify(path) and self._remove(path):
                    return path
        return None

    @property
    def status(self) -> str | None:
        path = self.path / "status"
        return path.read_text().strip() if path.is_file() else None

    def history(self) -> list[dict[str, Any]]:
        path = self.path / "history.jsonl"
        lines = path.read_text(encoding="utf-8").splitlines() if path.is_file() else []
        return [json.loads(line) for line in lines if line.strip()]

    def record(self, status: str, **details: Any) -> None:
        """Note a start or a stop. The `status` file is for job scripts."""
        event = {"time": time.strftime("%Y-%m-%dT%H:%M:%S%z"), "status": status, **details}
        path = self.path / "history.jsonl"
        # Replaced and not appended to, so that no crash leaves half a line.
        earlier = path.read_bytes() if path.is_file() else b""
        files.replace(path, [earlier, json.dumps(event).encode() + b"\n"])
        files.replace(self.path / "status", [f"{status}\n".encode()])


def _is_after(name: str, saved: Manifest) -> bool:
    """Whether the checkpoint `name` comes after this one, judged without opening it."""
    kind, number, is_complete = _parse(name)
    state = saved["state"]
    if kind == "step":
        return (number, is_complete) > _progress(saved)
    return bool(number >= state["epoch"] - (state["evaluation_cut"] and state["batch"] == 0))
