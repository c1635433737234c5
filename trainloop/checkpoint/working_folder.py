"""The private folder in which a mirrored run works, and from which a thread commits it."""

import json
import math
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from trainloop.checkpoint import files, log_ends, manifest
from trainloop.checkpoint.fetched_folder import (
    ENTRY_FILE,
    MADE_PARENT,
    OUTPOST_FILE,
    RESCUED,
    FetchedFolder,
    note_entry,
)
from trainloop.checkpoint.folder import Checkpoint, Outpost
from trainloop.checkpoint.lock import LOCK_FILE
from trainloop.checkpoint.manifest import FILE_NAME, MANIFEST, SAFETY_FILE, Manifest
from trainloop.checkpoint.mirror import LOG_PATH, Entry, Index, Mirror, stamp_of, writer_of
from trainloop.checkpoint.sending import Shipment
from trainloop.checkpoint.uploader import GiveUp, Uploader
from trainloop.errors import ResumeError, SaveError

# The head from which this folder was laid out, and the writer that has worked in it since.
_ORIGIN_FILE = ".origin"
# Retention decides by these alone, so they stay on this disk.
_SMALL_FILES = (MANIFEST, SAFETY_FILE)


class WorkingFolder(FetchedFolder):
    """Each commit is this folder between two changes, and always has its newest checkpoint.

    A checkpoint is waiting until it has an entry. Only a prune takes one out of the store, and
    never its absence from this disk.
    """

    is_mirrored = True

    def __init__(
        self, path: Path, mirror: Mirror, keep_last: int | None, say: Callable[[str], None]
    ) -> None:
        super().__init__(path, mirror)
        self._keep_last, self._say = keep_last, say
        self._uploader: Uploader | None = None
        # Whether all that this folder holds has come from the store.
        self._is_fresh = False
        self._named_as_lost: set[str] = set()
        # Where the store has the checkpoints that are pruned.
        self._pruned: set[str] = set()
        # By name, those whose files are up, and whose commit has failed.
        self._uploaded: dict[str, Entry] = {}
        # While the run goes on, logs are sent up to its newest checkpoint, where a record ends.
        self._log_ends: log_ends.LogEnds = {}
        self._must_sweep, self._next_backlog_warning = True, 10
        self._is_hurried = self._is_flushed = self._has_given_up = False

    # Starting.

    @contextmanager
    def locked(self) -> Iterator[None]:
        has_parent = self.path.parent.exists()
        files.make_private_folder(self.path)
        with super().locked():
            try:
                self._is_fresh = os.listdir(self.path) == [LOCK_FILE]
                if not has_parent:
                    (self.path / MADE_PARENT).write_text("work_dir\n")
                self.mirror.read()
                self.lay_out()
                yield
            finally:
                self._close()

    def lay_out(self) -> None:
        """A folder that is ahead of the store, as after an outage, stays as it is."""
        head, (base, writer) = self.mirror.head, self._origin()
        with files.explaining_failure(self.path):
            if head and (head == base or writer_of(head) == writer):
                files.clear_scratch(self.path)
                self._add_missing_folders()
            else:
                self._start_afresh()
            self._note_origin()

    def _origin(self) -> list[str | None]:
        with suppress(OSError, ValueError):
            return json.loads((self.path / _ORIGIN_FILE).read_bytes())
        return [None, None]

    def _note_origin(self) -> None:
        writer = self.mirror.writer or self._origin()[1]
        files.replace(self.path / _ORIGIN_FILE, [json.dumps([self.mirror.head, writer]).encode()])

    def _start_afresh(self) -> None:
        """The run has gone on elsewhere, or this folder is new."""
        waiting = self._waiting()
        # A drive that is not mounted looks like one whose run was deleted.
        held = waiting or (list(self._entries()) if self.mirror.store.is_mount else [])
        if held and self.mirror.head is None:
            problem = "which never arrived there" if waiting else "of a run that was there"
            raise ResumeError(
                f"{self.label} holds no run, but {self.path} has {held[0]}, {problem}. Check the "
                "mount or the endpoint. Or go on in another train.checkpoint_dir, with "
                f"--resume-from {self.path}. To start a new run, delete that folder."
            )
        links, dropped = self._links(), []
        for name in waiting:
            group, _, own_name = name.rpartition("/")
            is_whole = not (self.path / name / OUTPOST_FILE).exists()  # a successor sweeps those
            if is_whole and (group or own_name in (links.get("latest"), links.get("best"))):
                files.make_folder(target := self.path / RESCUED / (Path(group).name or "own"))
                log_ends.copy_logs(self.path / group, target)
                files.move(self.path / name, target / own_name)
            else:
                dropped.append(name)
        (self.path / _ORIGIN_FILE).unlink(missing_ok=True)
        super().lay_out()
        self.fetch_logs(self.path)
        self._name_as_lost([*dropped, *self._set_aside_rescued()])
        self._is_fresh = not self._waiting()

    def _set_aside_rescued(self) -> list[str]:
        """Returns those that it drops: our own newest and best, if the run needs neither."""
        dropped = []
        theirs = self._state_of(self.path / self._links().get("latest", "latest"))
        best = (theirs.get("best") or {}).get("checkpoint")
        for group in sorted(self.path.glob(f"{RESCUED}/*")):
            names = sorted(one.name for one in group.glob("*_*"))
            steps = [self._state_of(group / name).get("step", -1) for name in names]
            is_ahead = max(steps, default=-1) > theirs.get("step", -1)
            is_needed = best in names and best not in self._entries()
            if names and (group.name != "own" or is_ahead or is_needed):
                files.move(group, aside := self._new_aside())
                self._say(
                    f"{', '.join(names)} had not been uploaded, and goes to {self.label_of(aside)}."
                )
            else:
                dropped += names
        files.remove(self.path / RESCUED)
        return dropped

    def _state_of(self, checkpoint: Path) -> dict[str, Any]:
        with suppress(ResumeError):
            return self.read(checkpoint).manifest["state"]
        return {}

    def take_over(self, may_train: bool) -> None:
        """Fence off all earlier starts, unless the run is finished and there is nothing to do."""
        mirror = self.mirror
        is_done = self._is_fresh and self.history.status == "finished"
        if mirror.writer or (is_done and not may_train and not mirror.unused_keys()):
            return
        if mirror.claim():
            self.lay_out()
        with self.changing():
            self._note_origin()
        self._name_losses()
        # Fetched now, since no save may depend on the store.
        needed = [
            self.path / name
            for name, entry in self._entries().items()
            if entry and (self._keep_last or "/" in name or SAFETY_FILE in entry["files"])
        ]
        self.fetch(needed, _SMALL_FILES)
        self._is_fresh = False
        self._uploader = Uploader(self._push, self.label, self._say)

    def _name_losses(self) -> None:
        """The index lists those that were waiting, and an upload that was cut has left keys."""
        mirror = self.mirror
        cut: dict[str, Entry] = {}
        for key, size in mirror.unused_keys().items():
            at, _, file = key.rpartition("/")
            if at.startswith("checkpoints/") and stamp_of(key) > stamp_of(mirror.head or ""):
                name = Path(at).name.partition(".")[0]
                if cut.setdefault(name, Entry(at=at, files={}))["at"] == at:
                    cut[name]["files"][file] = size
        if cut and mirror.has_bad_head:  # they may be whole, and have been acknowledged
            aside = self._new_aside()
            for name in list(cut):
                (aside / name).mkdir()
                note_entry(aside / name, cut.pop(name))
            self._say(f"A head is damaged. What it had added goes to {self.label_of(aside)}.")
        self._name_as_lost([*mirror.index["waiting"], *cut])

    def _name_as_lost(self, checkpoints: list[str]) -> None:
        lost = set(checkpoints) - self._entries().keys() - self._named_as_lost
        self._named_as_lost |= lost
        if names := ", ".join(sorted(lost, key=lambda name: (len(name), name))):
            self._say(f"Note: {names} never arrived in {self.label}, and cannot be used.")

    # Changes, each of which is committed in time.

    @contextmanager
    def changing(self) -> Iterator[None]:
        with super().changing():
            yield
            self._is_flushed = False
            if self._uploader:
                self._uploader.wake()

    def open_outpost(self, staging: Path, name: str) -> Outpost:
        at = f"checkpoints/{name}.{self.mirror.new_stamp()}"
        (staging / OUTPOST_FILE).write_text(json.dumps(Entry(at=at, files={})))
        return Outpost(at, str(self.mirror.writer))

    def note_uploads(self, staging: Path, sizes: dict[str, int]) -> None:
        with self.changing():
            if sizes and (outpost := self._entry_of(staging, OUTPOST_FILE)):
                files.write(
                    staging / OUTPOST_FILE, [json.dumps(outpost | {"files": sizes}).encode()]
                )
            else:
                files.remove(staging / OUTPOST_FILE)

    def _outposts(self) -> set[str]:
        with super().changing():
            paths = [
                *self.path.glob(f"{files.SCRATCH_PREFIX}*"),
                *map(self.path.joinpath, self._waiting()),
            ]
            return {one["at"] for path in paths if (one := self._entry_of(path, OUTPOST_FILE))}

    def commit(self, staging: Path, saved: Manifest, keep_last: int | None) -> None:
        with self.changing():
            self._log_ends = saved["logs"]["marks"]
            super().commit(staging, saved, keep_last)

    def rewind_to(self, start: Checkpoint | None) -> Path | None:
        with self.changing():
            self._log_ends = start.manifest["logs"]["marks"] if start else {}
            if start and start.path.parent.parent == self.path / "aside":
                self.fetch_logs(start.path.parent)
            if aside := super().rewind_to(start):  # to tell when the run has reproduced one
                self.fetch(aside.glob("*_*"), [MANIFEST])
            return aside

    def _stage_copy(self, original: Checkpoint) -> Checkpoint:
        """A copy of one of this run's own shares its files in the store."""
        staged = super()._stage_copy(original)
        if entry := self._entry_of(original.path):
            note_entry(staged.path, entry)
        return staged

    def _remove(self, checkpoint: Path) -> None:
        entry, has_outpost = self._entry_of(checkpoint), (checkpoint / OUTPOST_FILE).exists()
        super()._remove(checkpoint)
        if entry:
            self._pruned.add(entry["at"])
        elif has_outpost:
            self._must_sweep = True

    # Committing, on the uploader's thread.

    def _links(self) -> dict[str, str]:
        with os.scandir(self.path) as entries:
            return {one.name: os.readlink(one) for one in entries if one.is_symlink()}

    def _waiting(self) -> list[str]:
        """The most urgent first: the latest, the best, and then the newer ones."""
        links = self._links()
        names = [n for n, entry in self._entries().items() if not entry and self._files_in(n)]

        def rank(name: str) -> tuple[bool, bool, float]:
            age = -(self.path / name).stat().st_mtime
            return name != links.get("latest"), name != links.get("best"), age

        return sorted(names, key=rank)

    def _files_in(self, name: str) -> list[str]:
        paths = (self.path / name).iterdir()
        return [one.name for one in paths if FILE_NAME.fullmatch(one.name) and one.is_file()]

    def _push(self) -> bool:
        """Commits the newest and the best, or else one other. Returns whether more is due."""
        must_sweep, self._must_sweep = self._must_sweep, True  # a failure may leave keys behind
        self.mirror.check()
        with ExitStack() as stack:
            shipment = Shipment(self.mirror, stack)
            with super().changing():
                added = self._add_checkpoints(shipment)
                index = self._index_with(added)
                is_running = self._add_logs(shipment, index)
            index["logs"] |= shipment.send(lambda count: self._note_sent(count, index, added))
        self._uploaded = added
        self.mirror.commit(index)
        with super().changing():
            has_lost_one = self._note_commit(added)
        self.mirror.clean(must_sweep or not is_running, self._outposts)
        self._must_sweep = False
        return bool(index["waiting"]) or has_lost_one

    def _add_checkpoints(self, shipment: Shipment) -> dict[str, Entry]:
        waiting, links, added = self._waiting(), self._links(), {}
        # If the best came after the newest, it would never be its turn while saves come quickly.
        urgent = [name for name in waiting if name in (links.get("latest"), links.get("best"))]
        for name in urgent if urgent and not self._is_hurried else waiting[:1]:
            path, hashes = self.path / name, {}
            if name == links.get("latest"):  # older ones are pruned on the strength of this one
                hashes = {file: one["xxh3"] for file, one in manifest.read(path)["files"].items()}
            added[name] = self._uploaded.get(name) or shipment.add_checkpoint(
                path, self._files_in(name), hashes, self._entry_of(path, OUTPOST_FILE)
            )
        if len(waiting) >= self._next_backlog_warning:
            self._next_backlog_warning *= 10
            self._say(f"Warning: {len(waiting)} checkpoints wait in {self.path} to be uploaded.")
        return added

    def _index_with(self, added: dict[str, Entry]) -> Index:
        old, links = self.mirror.index, self._links()
        local = {name: entry for name, entry in (self._entries() | added).items() if entry}
        waiting = [name for name in self._waiting() if name not in added]
        was_latest = old["links"].get("latest")
        previous = old["previous"] if was_latest == links.get("latest") else was_latest
        spared = set()
        if links.get("best") in waiting and "best" in old["links"]:
            links["best"] = old["links"]["best"]  # until the better one has arrived
            spared.add(links["best"])
        # A drive may upload a head before its checkpoint, and then needs the one before.
        if self.mirror.store.is_mount and self.history.status != "finished":
            spared.add(str(previous))
        here = {entry["at"] for entry in local.values()}
        absent = {
            name: entry
            for name, entry in old["checkpoints"].items()
            if entry["at"] not in here and (entry["at"] not in self._pruned or name in spared)
        }
        checkpoints = absent | local
        links = {name: target for name, target in links.items() if target in checkpoints}
        return Index(
            checkpoints=checkpoints, logs={}, links=links, waiting=waiting, previous=previous
        )

    def _add_logs(self, shipment: Shipment, index: Index) -> bool:
        """Returns whether the run goes on."""
        is_running = self.history.status == "running"
        own = log_ends.paths(self.path)
        limits = {own[kind]: self._log_ends.get(kind, {}).get("size", 0) for kind in own}
        old = self.mirror.index["logs"]
        # An event file is replaced by one of another name. Any other log that is absent stays.
        index["logs"] = {
            name: log
            for name, log in old.items()
            if not (name.startswith("tensorboard/") and own["events"].exists())
        }
        patterns = ("*", "tensorboard/*", "aside/*/*", "aside/*/tensorboard/*")
        for path in (one for pattern in patterns for one in self.path.glob(pattern)):
            name = str(path.relative_to(self.path))
            is_final = name.startswith("aside/") and name in old
            if LOG_PATH.fullmatch(name) and not is_final:
                with suppress(FileNotFoundError):
                    shipment.add_log(
                        name, path, limits.get(path, math.inf) if is_running else math.inf
                    )
        return is_running

    def _note_sent(self, count: int, index: Index, added: dict[str, Entry]) -> None:
        assert self._uploader is not None
        self._uploader.count_bytes(count)
        if self._is_hurried and (
            len(added) > 1 or index["links"].get("latest") != self._links().get("latest")
        ):
            raise GiveUp  # the newest one must not wait for another

    def _note_commit(self, added: dict[str, Entry]) -> bool:
        """Drop the files that the store now has. Returns whether one was pruned on its way."""
        self._uploaded, pruned = {}, len(self._pruned)
        for name, entry in added.items():
            if (self.path / name).is_dir():
                note_entry(self.path / name, entry)
            else:
                self._pruned.add(entry["at"])
        links = self._links()
        for name, own_entry in self._entries().items():
            if own_entry and name not in (links.get("latest"), links.get("best")):
                for file in set(os.listdir(self.path / name)) - {*_SMALL_FILES, ENTRY_FILE}:
                    files.remove(self.path / name / file)
        return len(self._pruned) > pruned

    # Ending.

    def check(self) -> None:
        if self._uploader:
            self._uploader.check()

    def flush(self, is_hurried: bool = False) -> None:
        if self._uploader is None or self._has_given_up:
            return
        self._is_hurried, self._has_given_up = is_hurried, True
        with super().changing():
            paths = [self.path / n / file for n in self._waiting() for file in self._files_in(n)]
            size = sum(path.stat().st_size for path in paths)
        if problem := self._uploader.wait(size):
            raise SaveError(
                f"cannot write to {self.label} ({problem}), so not all of the run is there. The "
                f"rest is in {self.path}. Run the same command again on this machine to upload it."
            )
        self._is_flushed, self._is_hurried, self._has_given_up = True, False, False

    def _close(self) -> None:
        if self._uploader:
            self._uploader.stop()
        if self._is_fresh or (self._is_flushed and self.history.status == "finished"):
            with suppress(OSError):
                has_made_parent = (self.path / MADE_PARENT).exists()
                files.remove(self.path)
                if has_made_parent:
                    self.path.parent.rmdir()
