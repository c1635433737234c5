"""A run in a store: how it is committed, and how its newest start fences off all earlier ones.

    heads/STAMP                    an index with a checksum. The highest whole one is the run.
    checkpoints/step_500.STAMP/    an ordinary checkpoint
    files/metrics.jsonl.STAMP      a piece of a log

A stamp is GENERATION-WRITER-COUNT, so no key is written twice. Data goes first, and then a head.

The fence has two halves. A starter puts a claim of a higher generation, and then reads the newest
index. A writer puts its head, and then looks for a higher generation. Whichever way these
interleave, either the starter reads the writer's head, or the writer sees the claim, and then it
deletes nothing and acknowledges nothing.
"""

import itertools
import json
import re
import secrets
from collections.abc import Callable, Container, Iterable
from typing import Any, TypedDict

import xxhash

from trainloop.checkpoint import transfers
from trainloop.checkpoint.manifest import CHECKPOINT_NAME, FILE_NAME, OWN_FILE
from trainloop.checkpoint.store import Span, Store, StoreError, side_by_side
from trainloop.errors import ResumeError, SaveError

HEADS = "heads"
LOG_PATH = re.compile(
    r"(aside/\d+/)?(metrics\.jsonl|history\.jsonl|status|tensorboard/events\.out\.[\w.]+\.trainloop)"
)
CHECKPOINT_PATH = re.compile(rf"(aside/\d+/)?{CHECKPOINT_NAME.pattern}")
_STAMP = re.compile(r"((\d{6}-[0-9a-f]{8})-\d{8})(/[^/]+)?$")
_DATA_KEY = re.compile(
    rf"checkpoints/{CHECKPOINT_NAME.pattern}\.[\w-]+/({OWN_FILE.pattern})|"
    rf"files/{LOG_PATH.pattern}\.[\w-]+"
)
_LAYOUT_VERSION = 1
_CLAIM = b"This start has taken over the run. It is no index.\n"
# The older ones are for a drive that has not uploaded the newest yet.
_HEADS_KEPT = 3


class Entry(TypedDict):
    """Where a checkpoint's files are, and their sizes by name."""

    at: str
    files: dict[str, int]


class Log(TypedDict):
    """The keys that make up a file, and the hash of the whole."""

    pieces: transfers.Pieces
    xxh3: str


class Index(TypedDict):
    """The run's folder as of one commit, by the paths that it would have on a local disk."""

    checkpoints: dict[str, Entry]
    logs: dict[str, Log]
    links: dict[str, str]
    # The checkpoints that were saved on the writer's disk, and not yet uploaded.
    waiting: list[str]
    # The one that was the latest before the present one.
    previous: str | None


class Superseded(SaveError):
    """Another start has taken over the run. Its exit status asks for no further start."""


def empty_index() -> Index:
    return Index(checkpoints={}, logs={}, links={}, waiting=[], previous=None)


def writer_of(key: str) -> str | None:
    """Writers sort by their generation. None for a key that trainloop did not write."""
    return match[2] if (match := _STAMP.search(key)) else None


def stamp_of(key: str) -> str:
    return match[1] if (match := _STAMP.search(key)) else ""


def keys_of(index: Index) -> set[str]:
    entries, logs = index["checkpoints"].values(), index["logs"].values()
    in_checkpoints = {f"{entry['at']}/{name}" for entry in entries for name in entry["files"]}
    return in_checkpoints | {key for log in logs for key, _ in log["pieces"]}


class Mirror:
    """Anyone may read it. After `claim`, a `commit` that returns is never lost to another start."""

    def __init__(self, store: Store) -> None:
        self.store = store
        # The newest whole head that this has read or written, and what it holds.
        self.head: str | None = None
        self.index = empty_index()
        # Whether a higher one is torn or damaged, so that the index may lack checkpoints.
        self.has_bad_head = False
        self.writer: str | None = None
        self._count = itertools.count(1)
        self._own_head = ""
        # Keys that may be in the store, and that the index may not need.
        self._loose: set[str] = set()
        # Those that a head has named, even if its put seemed to fail.
        self._offered: set[str] = set()

    # Reading.

    def read(self) -> bool:
        """Take on the newest whole head. Returns whether that is another than before."""
        head, index = self._newest_whole()
        if head is None and self._own_keys("checkpoints"):
            head, index = self._newest_whole()  # a first start may have come in between
            if head is None:
                raise ResumeError(
                    f"{self.store.label} has checkpoints, but its index in {HEADS}/ is gone or "
                    f"damaged. Go on in another train.checkpoint_dir, with --resume-from and one "
                    f"of the folders in {self.store.label}/checkpoints."
                )
        is_new, self.head, self.index = head != self.head, head, index
        return is_new

    def _heads(self) -> dict[str, int]:
        """Their sizes, from the lowest to the highest."""
        return {key: size for key, size in sorted(self.store.list(HEADS).items()) if writer_of(key)}

    def _newest_whole(self) -> tuple[str | None, Index]:
        gone: set[str] = set()
        while True:
            for key, size in reversed(self._heads().items()):
                if key in gone or key.endswith("-00000000") or not size:
                    continue
                try:
                    index = self._parse(self.store.read(key, 0, size))
                except FileNotFoundError:  # its writer has moved on
                    gone.add(key)
                    break
                if index is not None:
                    return key, index
                self.has_bad_head = True
            else:
                return None, empty_index()

    def _parse(self, data: bytes) -> Index | None:
        """None for a head that a kill has torn."""
        checksum, _, text = data.partition(b"\n")
        if checksum != xxhash.xxh3_64_hexdigest(text).encode():
            return None
        index = json.loads(text)
        if index.pop("layout") > _LAYOUT_VERSION:
            raise ResumeError(f"{self.store.label} needs a newer trainloop. Upgrade to open it.")
        if not _has_safe_paths(index):
            raise ResumeError(f"the index of {self.store.label} names files outside the run")
        return index

    def _own_keys(self, folder: str) -> dict[str, int]:
        """Not a file that someone has added, nor another run that lies below this one."""
        found = self.store.list(folder, is_deep=True)
        return {k: size for k, size in found.items() if _DATA_KEY.fullmatch(k) and writer_of(k)}

    def unused_keys(self) -> dict[str, int]:
        """The sizes of all that trainloop has written and the index does not need, heads aside."""
        in_checkpoints, in_logs = side_by_side(self._own_keys, ["checkpoints", "files"])
        needed = keys_of(self.index)
        return {key: size for key, size in (in_checkpoints | in_logs).items() if key not in needed}

    # Writing.

    def claim(self) -> bool:
        """Fence off all earlier writers. Returns whether one has committed since `read`."""
        generation = max((int(str(writer_of(key))[:6]) for key in self._heads()), default=0) + 1
        self.writer = f"{generation:06d}-{secrets.token_hex(4)}"
        self._own_head = f"{HEADS}/{self.writer}-{0:08d}"
        self.store.put(self._own_head, _CLAIM)
        has_moved = self.read()
        if self.head is None:  # from now on, checkpoints without an index mean damage
            self.commit(self.index)
        else:
            self.check()
        return has_moved

    def new_stamp(self) -> str:
        return f"{self.writer}-{next(self._count):08d}"

    def put(self, key: str, data: Span, on_bytes: Callable[[int], None]) -> None:
        self._loose.add(key)
        self.store.put(key, data, on_bytes)

    def commit(self, index: Index) -> None:
        """Make this the run, once all its data has been put. `clean` can then delete the rest."""
        self.check()  # the fence is below. This only spares the store a head that would lose.
        text = json.dumps({"layout": _LAYOUT_VERSION, **index}).encode()
        head = f"{HEADS}/{self.new_stamp()}"
        self._offered |= keys_of(index)
        self.store.put(head, xxhash.xxh3_64_hexdigest(text).encode() + b"\n" + text)
        heads = self.check(just_put=head)
        self._loose |= {*keys_of(self.index), *heads[:-_HEADS_KEPT]}
        self.head = self._own_head = head
        self.index, self._offered = index, keys_of(index)

    def check(self, just_put: str | None = None) -> list[str]:
        """Raises unless the run is still this writer's. Returns the heads."""
        heads = list(self._heads())
        if not heads:  # as when a drive is no longer mounted
            raise StoreError(f"the run is gone from {self.store.label}.", "the run is gone from it")
        is_overtaken = str(writer_of(heads[-1])) > str(self.writer)
        if not is_overtaken and self._own_head in heads:
            return heads
        self._withdraw(heads[-1], just_put, is_overtaken)
        raise Superseded(
            f"another start has taken over {self.store.label}, so this one stops. What it had not "
            "uploaded yet is not saved."
        )

    def check_writer(self, writer: str) -> None:
        """For another node of that writer's, which may have another store under the same name."""
        if max(map(str, map(writer_of, self._heads())), default=None) != writer:
            raise Superseded(f"{self.store.label} is not this run's.")

    def _withdraw(self, highest: str, just_put: str | None, is_overtaken: bool) -> None:
        """Delete what this writer has added in vain, as far as no successor can have adopted it."""
        own = {key for key in self._loose if writer_of(key) == self.writer}
        heads = [just_put] if just_put else []
        if not is_overtaken:  # the run was deleted, and the one that is there now began anew
            self._delete(heads)
        head, index = self._newest_whole()
        if not is_overtaken or head == highest:
            self._delete([*heads, *own - keys_of(index)])
        else:
            self._delete(key for key in own - self._offered if not key.startswith(HEADS))

    def clean(self, is_thorough: bool, outposts: Callable[[], Container[str]] = set) -> None:
        """After a commit, delete what it no longer needs. A thorough one finds what kills left.

        `outposts` gives the folders that other nodes are filling, or that wait for their commit.
        """
        if is_thorough:
            self._loose |= {k for k in self.unused_keys() if str(writer_of(k)) <= str(self.writer)}
        spared = outposts()  # only after the listing, which may show a new one
        unused = self._loose - keys_of(self.index)
        self._delete(key for key in unused if key.rpartition("/")[0] not in spared)
        self._loose.clear()

    def _delete(self, keys: Iterable[str]) -> None:
        side_by_side(self.store.delete, sorted(keys))


def _has_safe_paths(index: Any) -> bool:
    entries, links = index["checkpoints"], index["links"]
    names = [*(name for entry in entries.values() for name in entry["files"]), *links]
    return (
        all(map(CHECKPOINT_PATH.fullmatch, [*entries, *links.values()]))
        and all(map(LOG_PATH.fullmatch, index["logs"]))
        and all(map(FILE_NAME.fullmatch, names))
        and not any(".." in key.split("/") for key in keys_of(index))
    )
