"""From the name of a run or a checkpoint, which is a path or a URL, to a folder on this disk."""

import errno
import fcntl
import os
import re
import tempfile
import time
from collections.abc import Callable, Container, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import xxhash

from trainloop import secrets
from trainloop.checkpoint import files
from trainloop.checkpoint.fetched_folder import FetchedFolder, note_entry
from trainloop.checkpoint.folder import Checkpoint, RunFolder, find_checkpoint
from trainloop.checkpoint.history import EVENTS_FILE
from trainloop.checkpoint.lock import Lock, is_locked
from trainloop.checkpoint.manifest import CHECKPOINT_NAME, FILE_NAME, MANIFEST, Manifest
from trainloop.checkpoint.mirror import HEADS, Entry, Mirror, writer_of
from trainloop.checkpoint.store import Store, open_store
from trainloop.checkpoint.working_folder import WorkingFolder
from trainloop.config import TrainConfig, url_scheme
from trainloop.errors import ResumeError, UsageError

# Chooses the files of a checkpoint that are needed. None is all of them.
Needed = Callable[[Manifest], Container[str] | None]
_IN_RUN = re.compile(rf"(.*?)/((aside/\d+/)?(latest|best|{CHECKPOINT_NAME.pattern}))")
_SCRATCH = "fetched-"


def _normal(location: str | Path) -> str:
    """The same text for the same place. `Path` makes one slash of a URL's two."""
    text, scheme = str(location), url_scheme(location)
    if scheme and scheme.lower() != "file":
        parts = filter(None, text[len(scheme) + 1 :].split("/"))
        return f"{scheme.lower()}://{'/'.join(parts)}"
    return os.path.abspath(os.path.expanduser(re.sub("(?i)^file:/+", "/", text)))


def _is_mirror(path: str) -> bool:
    """Even one that has lost its heads."""
    folders = [folder for name in (HEADS, "checkpoints") if (folder := Path(path, name)).is_dir()]
    with suppress(OSError):
        return any(writer_of(name) for folder in folders for name in os.listdir(folder))
    return False


def _work_root(work_dir: str | Path | None) -> Path:
    cache = Path(os.getenv("XDG_CACHE_HOME") or "~/.cache", "trainloop")
    return Path(work_dir or cache).expanduser().absolute()


# A run's own folder.


def run_folder(config: TrainConfig, say: Callable[[str], None]) -> RunFolder:
    """The folder itself, or else the working folder of its mirror."""
    location = config.checkpoint_dir
    assert location is not None
    place = _normal(location)
    if config.folder and not _needs_mirror(config.folder):
        return RunFolder(config.folder)
    store = store_of(config)
    name = re.sub(r"[^\w-]", "_", secrets.hide(place).rpartition("/")[2])[:40]
    path = _work_root(config.work_dir) / f"{name}-{xxhash.xxh3_64_hexdigest(place.encode())}"
    if {EVENTS_FILE, MANIFEST} & store.list("").keys():
        raise UsageError(
            f"{store.label} holds a run or a checkpoint as a plain folder, which a mirror cannot "
            "take over. Choose another train.checkpoint_dir, and name a checkpoint in this one "
            "with --resume-from."
        )
    return WorkingFolder(path, Mirror(store), config.keep_last, say)


def store_of(config: TrainConfig) -> Store:
    location = config.checkpoint_dir
    assert location is not None
    return open_store(_normal(location), label=_label_of(location))


def _label_of(location: str | Path) -> str:
    is_url = url_scheme(location) and url_scheme(_normal(location))
    return secrets.hide(_normal(location) if is_url else str(location).rstrip("/"))


def _needs_mirror(folder: Path) -> bool:
    """A folder keeps the layout that it began with. A new one is tried out."""
    if _is_mirror(str(folder)):
        return True
    if (folder / EVENTS_FILE).exists() or (folder.is_dir() and RunFolder(folder).names()):
        return False
    trial = files.unique_scratch_for(folder / "trial")
    with files.explaining_failure(folder):
        files.make_folder(trial)
        try:
            files.write(trial / "file", [b"trainloop"])
            return not _is_ordinary(trial)
        finally:
            files.discard(trial)


def _is_ordinary(trial: Path) -> bool:
    """Whether its file system has locks, links and folder renames."""
    try:
        with (trial / "file").open("ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        (trial / "link").symlink_to("file")
        os.readlink(trial / "link")
        (trial / "folder").mkdir()
        os.replace(trial / "file", trial / "folder/file")
        os.replace(trial / "folder", trial / "renamed")
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.ENOENT):
            raise
        return False
    return True


def path_within(config: TrainConfig, folder: RunFolder, location: str | Path) -> str | None:
    """Its name in this mirrored run, such as "step_500". None for any other place."""
    if not isinstance(folder, WorkingFolder):
        return None
    own, place = _normal(config.checkpoint_dir or ""), _normal(location)
    if place == own:
        return "latest"
    entries = sorted(folder.mirror.index["checkpoints"].items(), key=lambda pair: len(pair[0]))
    if names := [name for name, entry in entries if place == f"{own}/{entry['at']}"]:
        return names[0]
    return match[2] if (match := _IN_RUN.fullmatch(place)) and match[1] == own else None


# Reading any run or checkpoint.


def is_in_store(location: str | Path) -> bool:
    place = _normal(location)
    runs = [place, match[1]] if (match := _IN_RUN.fullmatch(place)) else [place]
    return bool(url_scheme(place)) or any(map(_is_mirror, runs))


def local_path(location: str | Path) -> Path:
    """Of a place that is in no store."""
    return Path(_normal(location) if url_scheme(location) else location).expanduser()


def check_exists(location: str | Path) -> None:
    """A quick look, for a path alone. In a store it would cost as much as `opened` begins with."""
    if not is_in_store(location):
        find_checkpoint(local_path(location))


@contextmanager
def opened(
    location: str | Path,
    needed: Needed = lambda manifest: None,
    work_dir: str | Path | None = None,
    with_its_run: bool = False,
) -> Iterator[Checkpoint]:
    """The checkpoint, verified and on this disk. A run's folder stands for its newest one.

    `with_its_run` also fetches the logs and the best checkpoint, which a new folder takes over.
    """
    with viewing(location, work_dir) as (folder, path):
        if not isinstance(folder, FetchedFolder):
            yield folder.open(path, needed)
            return

        def fetch() -> Checkpoint:
            checkpoint = folder.open(path, needed)
            if with_its_run:
                folder.fetch_logs(checkpoint.path.parent)
                folder.find_best_of(checkpoint)
            return checkpoint

        yield folder.following(fetch)


@contextmanager
def viewing(
    location: str | Path, work_dir: str | Path | None = None
) -> Iterator[tuple[RunFolder, Path]]:
    """A folder to read through, and the path that stands for `location`."""
    if not is_in_store(location):
        yield RunFolder(local_path(location)), local_path(location)
        return
    place, label = _normal(location), _label_of(location)
    choices = [(place, "")]
    if match := _IN_RUN.fullmatch(place):
        choices.insert(0, (match[1], match[2]))
    with scratch_folder(work_dir) as path:
        for run, rest in choices:
            store = open_store(run, label=label.removesuffix(rest).rstrip("/"))
            if (mirror := Mirror(store)).read():
                (folder := FetchedFolder(path, mirror)).lay_out()
                yield folder, path / rest
                return
        # A checkpoint that is a plain folder in the store.
        sizes = {name: size for name, size in store.list("").items() if FILE_NAME.fullmatch(name)}
        if MANIFEST not in sizes:
            raise ResumeError(
                f"there is no run or checkpoint at {label}. Check the bucket and the path. "
                "In a plain folder that was copied there, name a checkpoint, such as epoch_0."
            )
        (path := path / "checkpoint").mkdir()
        note_entry(path, Entry(at="", files=sizes))
        yield FetchedFolder(path, mirror), path


@contextmanager
def scratch_folder(work_dir: str | Path | None) -> Iterator[Path]:
    """A private one, for as long as it is needed. Those of killed processes are cleared too."""
    root = _work_root(work_dir)
    with files.explaining_failure(root):
        files.make_folder(root)
        for other in root.glob(f"{_SCRATCH}*"):
            with suppress(OSError):
                if time.time() - other.stat().st_mtime > 60 and not is_locked(other):
                    files.discard(other)
        path = Path(tempfile.mkdtemp(prefix=_SCRATCH, dir=root))
    try:
        with closing(Lock(path, str(path))):
            yield path
    finally:
        files.discard(path)
