"""The one interface through which the Trainer sees every kind of loader."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

from trainloop import rng
from trainloop.data.pipeline_state import PipelineState
from trainloop.errors import ResumeError, UsageError
from trainloop.hashing import content_hash
from trainloop.parallel import processes
from trainloop.state import RunState
from trainloop.tracking import own_values, settings
from trainloop.tracking.curriculum import Curriculum
from trainloop.tracking.restore import cannot_go_back

# Data is identified under this fixed seed, so that another run seed does not look like other data.
PROBE_SEED = "probe"
# In place of the next item's hash, where the data has changed and only has to go on.
ANY_ITEM = "any"


class Position(NamedTuple):
    """`batch` batches of `epoch` are consumed, and the run had `first_number` before that epoch."""

    epoch: int = 0
    batch: int = 0
    first_number: int = 0

    @classmethod
    def of(cls, state: RunState) -> "Position":
        return cls(state.epoch, state.batch, state.total_batches - state.batch)


class Window(NamedTuple):
    """The batches of one update."""

    # This process's share, and each batch's number in the whole run.
    batches: list[Any]
    numbers: list[int]
    # The number of batches over all processes, and whether they end the epoch.
    size: int
    is_last: bool
    # The items on either side of the window's end, from which a checkpoint notes the place.
    last_item: Any = None
    next_item: Any = None


class Source(ABC):
    """Cuts an epoch into windows, deals them to the processes, and keeps its place.

    It guarantees that the windows after `load_state_dict` are those that followed `state_dict`.
    For that it saves the pipeline's state as of the epoch's start, and how far the epoch has got.
    The pipeline is whatever makes the batches: dataset, sampler, transforms and collate function.

    A subclass gives the epoch as items, which stand for batches: their indices, or for a stream the
    batches themselves. It implements the abstract methods, and `open_source` chooses it.
    """

    def __init__(self, loader: Any, seed: int, name: str) -> None:
        """`name` is "data" for training and "eval" for evaluation. It is part of each seed."""
        self.loader, self.seed, self.name = loader, seed, name
        self.is_training = name == "data"
        self.drop_last = bool(getattr(loader, "drop_last", False))
        # Whether each process gets other batches from the loader, so that they are not dealt.
        self.shards_itself = False
        self.shard_lengths: list[Any] = []
        # Whether the same seed gives the same batches.
        self.repeats = True
        self.holds_iterator = False
        # Cuts epochs short, for `verify`.
        self.step_limit: int | None = None
        self._on_skip: Callable[[int], None] | None = None
        # What loading has done to the pipeline, and what the Trainer's code has.
        self.pipeline = self._watch_pipeline()
        self.curriculum: Curriculum | None = None
        # Where the look at the first batch has changed the pipeline. Those values are no settings.
        self.moved_paths: set[str] = set()
        self._settings: dict[str, Any] | None = None

        # The epoch under way: the pipeline's state at its start, or None between epochs, and how
        # many items are consumed. `_windows` is None until the epoch is opened at that place.
        self._epoch_start: dict[str, Any] | None = None
        self._taken = 0
        self._windows: Generator[Window] | None = None
        # `_place` comes from the newest window, or before there is one, from the checkpoint.
        self._newest: Window | None = None
        self._saved_place: dict[str, Any] = {}

    # Whether `set_epoch` may change the dataset, and whether no batch is loaded before it is due.
    tells_epoch = False
    loads_on_demand = False

    @property
    def replays(self) -> bool:
        """Whether a resume has to load the epoch so far."""
        return False

    @property
    def dataset(self) -> Any:
        return getattr(self.loader, "dataset", self.loader)

    @abstractmethod
    def roots(self) -> dict[str, Any]:
        """The objects that reading an epoch may change, by name."""

    @abstractmethod
    def _items(self, position: Position, skip: int, seed: object) -> Generator[Any]:
        """The epoch's items after the first `skip`."""

    @abstractmethod
    def _load(self, windows: Iterator[Window], position: Position) -> Generator[Window]:
        """Turn windows of items into windows of batches."""

    @abstractmethod
    def _probe(self, is_first_start: bool) -> dict[str, Any]:
        """Set `repeats` and `shards_itself`, and return the settings that identify the data."""

    def _watch_pipeline(self) -> PipelineState:
        return PipelineState(self.roots)

    def _pipeline_state(self) -> dict[str, Any]:
        curriculum = self.curriculum.saved if self.curriculum else {}
        return {"held": self.pipeline.changes(), "curriculum": curriculum}

    def _rewind(self, state: dict[str, Any]) -> None:
        if self.curriculum:
            self.curriculum.restore(state["curriculum"])
        self.pipeline.restore(state["held"])

    def _hash_of(self, item: Any) -> str | None:
        """What a resume compares, to see that the source is where it was."""
        return content_hash(item)

    def _place(self) -> dict[str, Any]:
        """What a resume needs besides the count, to find its place in the epoch and check it."""
        if self._newest is None:
            return self._saved_place
        return {"next": self._hash_of(self._newest.next_item) if self.repeats else None}

    def keep_place(self, state: dict[str, Any]) -> bool:
        """After a change to the data, go on from this `state_dict`'s place, if it can."""
        return False

    def convert_position(self, batch: int, old_batch_size: int) -> int:
        """Where to go on in this epoch after a change of batch size. 0 starts it anew."""
        return 0

    @property
    def length(self) -> int | None:
        """Batches per epoch over all processes, as far as the loader knows."""
        if self.shards_itself:
            if None in self.shard_lengths:
                return None
            rounds = min(self.shard_lengths) if self.drop_last else max(self.shard_lengths)
            return processes.size() * rounds
        try:
            return len(self.loader)
        except Exception:  # Lightning's CombinedLoader has a length only once it has begun
            return None

    def steps_per_epoch(self, batches_per_step: int) -> int | None:
        if (length := self.length) is None:
            return None
        full, rest = divmod(length, batches_per_step)
        steps = full + 1 if rest and not self.drop_last else full
        return min(steps, self.step_limit or steps)

    def identify(self, is_first_start: bool) -> dict[str, Any]:
        """Look at the data, and return the settings that a resume compares.

        It looks only once, since a second look would lose the place in the epoch.
        """
        if self._settings is not None:
            return self._settings
        collate = settings.describe("loader.collate_fn", getattr(self.loader, "collate_fn", None))
        collate = {key: value for key, value in collate.items() if not own_values.is_clock(value)}
        self.shards_itself = False
        self.shard_lengths = processes.gather(self.length)
        with rng.keep_globals():
            found = self._probe(is_first_start)
        found["loader.batch_size"] = getattr(self.loader, "batch_size", None)
        found["loader.drop_last"] = self.drop_last
        if isinstance(declared := getattr(self.dataset, "fingerprint", None), str):
            found["data.fingerprint"] = declared
        if self.shards_itself:
            found["loader.processes"] = processes.size()
        elif processes.size() > 1:  # all must follow one order, even if the OS seeded a generator
            self._rewind(processes.gather(self._pipeline_state())[0])
        self._settings = {key: settings.show(key, value) for key, value in found.items()} | collate
        return self._settings

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Whatever is read in here leaves the pipeline as it was."""
        before = self._pipeline_state()
        try:
            yield
        finally:
            self.abandon_epoch()
            self._rewind(before)

    def _first_item(self) -> Any:
        """How an epoch would start under a fixed seed. None for a process with an empty shard."""
        with self.undone():
            self.pipeline.reseed_generators()
            with closing(self._items(Position(), 0, PROBE_SEED)) as items:
                first = next(items, None)
                self.moved_paths.update(self.pipeline.changed_paths())
                return first

    def take(self, position: Position, batches_per_step: int) -> Window:
        """The next update's batches."""
        self._open_epoch(position, batches_per_step)
        assert self._windows is not None
        window = self._newest = next(self._windows, None) or Window([], [], 0, True)
        self._taken += window.size
        if self.shards_itself:
            window = self._joined_with_other_shards(window)
        if window.size == 0:
            raise UsageError(self.why_empty(batches_per_step, position.epoch))
        if window.is_last:
            self.abandon_epoch()
        return window

    def _joined_with_other_shards(self, own: Window) -> Window:
        """The epoch ends with the longest shard, or under `drop_last` with the shortest."""
        size, ended, idle = processes.total([own.size, own.is_last, own.size == 0])
        if self.drop_last:
            return own._replace(size=0 if idle else int(size), is_last=ended > 0)
        return own._replace(size=int(size), is_last=ended == processes.size())

    def seek(
        self, position: Position, batches_per_step: int, on_skip: Callable[[int], None]
    ) -> None:
        """Go to the saved place now. If that takes a replay, `on_skip` hears of each batch."""
        self._on_skip = on_skip
        try:
            self._open_epoch(position, batches_per_step)
        finally:
            self._on_skip = None

    def _open_epoch(self, position: Position, batches_per_step: int) -> None:
        if self._windows is not None:
            return
        if self._epoch_start is None:
            self._epoch_start = self._pipeline_state()
            self._taken = 0 if self.shards_itself else position.batch
            items = self._items(position, self._taken, self.seed)
        else:
            items = self._reopen(position)
        self._windows = self._run_epoch(items, position, batches_per_step)

    def _reopen(self, position: Position) -> Generator[Any]:
        """The rest of an epoch that was begun, if its next item is the one that was due."""
        assert self._epoch_start is not None
        expected = self._place()["next"]
        self._rewind(self._epoch_start)
        items = self._items(position, self._taken, self.seed)
        first = next(items, None)
        is_due = first is not None if expected == ANY_ITEM else expected == self._hash_of(first)
        if expected is not None and not is_due:
            items.close()
            self._rewind(self._epoch_start)  # from where the epoch may be started anew
            raise ResumeError(
                f"batch {position.batch} of epoch {position.epoch} is not the one that the saved "
                "run had next: the data has changed, or its order depends on something outside "
                "the loader. Restore the data, or start this epoch anew with --allow-change data."
            )

        def joined() -> Generator[Any]:
            with closing(items):
                yield from itertools.chain(() if first is None else [first], items)

        return joined()

    def _run_epoch(self, items: Generator[Any], position: Position, size: int) -> Generator[Window]:
        if self.shards_itself:
            size //= processes.size()
        with closing(items):
            limit = self.step_limit * size - self._taken if self.step_limit else None
            yield from self._load(
                self._into_windows(itertools.islice(items, limit), position, size), position
            )

    def _into_windows(
        self, items: Iterator[Any], position: Position, size: int
    ) -> Iterator[Window]:
        """Windows of items. It looks ahead, so an epoch's last step is known to be the last."""
        rank, count, taken = processes.rank(), processes.size(), self._taken
        # With drop_last, only a full window counts as more to come.
        ahead = size if self.drop_last else 1
        buffer = list(itertools.islice(items, size + ahead))
        while len(buffer) >= ahead:
            window, buffer = buffer[:size], buffer[size:]
            places = range(taken, taken + len(window))
            taken += len(window)
            if self.shards_itself:  # numbered as if the shards had been dealt from one order
                own, offsets = window, [place * count + rank for place in places]
            else:
                own, offsets = window[rank::count], list(places[rank::count])
            numbers = [position.first_number + offset for offset in offsets]
            following = buffer[0] if len(buffer) >= ahead else None
            yield Window(own, numbers, len(window), following is None, window[-1], following)
            buffer += itertools.islice(items, size + ahead - len(buffer))

    def why_empty(self, batches_per_step: int, epoch: int = 0) -> str:
        if epoch:
            return (
                f"the loader gave no batch in epoch {epoch}. An iterator can be read only "
                "once: pass something that starts anew on each iter(), or train for one epoch."
            )
        problem = f"the {'training' if self.is_training else 'evaluation'} loader has no batch"
        if self.drop_last:
            where = " on some process" if self.shards_itself else ""
            return (
                f"{problem} left{where} once drop_last has dropped what does not fill an update of "
                f"{batches_per_step} batches. Use more data, smaller batches or drop_last=False."
            )
        return f"{problem}: its data is empty."

    def one_pass(self, max_batches: int | None = None) -> Generator[Window]:
        """The same pass every time, as for an evaluation: the whole epoch, or its first batches."""
        # Keep a last window that has too few batches. The loader may still drop a short batch.
        self.drop_last, limit = False, max_batches or math.inf
        with self.undone():
            for taken in itertools.count(processes.size(), processes.size()):
                window = self.take(Position(), processes.size())
                if taken >= limit:  # each process has at most one batch in a window
                    wanted = sum(number < limit for number in window.numbers)
                    own, numbers = window.batches[:wanted], window.numbers[:wanted]
                    window = window._replace(batches=own, numbers=numbers, is_last=True)
                yield window
                if window.is_last:
                    return

    def starts_anew(self) -> bool:
        """Whether a second pass begins as the first did. An iterator is used up by the test."""
        first, again = self._first_item(), self._first_item()
        return self._hash_of(first) == self._hash_of(again)

    def preview(self) -> Generator[Any]:
        """The first epoch's batches, all on this process, sparing the caller's generators."""
        own = rng.PrivateGlobals(rng.SeedStream(self.seed, "preview"), 0)
        with closing(self._items(Position(), 0, self.seed)) as items:
            singles = (Window([item], [number], 1, False) for number, item in enumerate(items))
            with closing(self._load(singles, Position())) as windows:
                while window := own.run(next, windows, None):
                    yield window.batches[0]

    def abandon_epoch(self) -> None:
        """Forget the place. The next window comes from the position that `take` is given."""
        self._pause()
        self._epoch_start, self._taken, self._newest, self._saved_place = None, 0, None, {}

    def _pause(self) -> None:
        if self._windows is not None:
            self._windows.close()
            self._windows = None

    def close(self) -> None:
        """End the workers. The place is kept."""
        self._pause()

    def state_dict(self) -> dict[str, Any]:
        if self._epoch_start is None:
            return {"start": self._pipeline_state(), "taken": None, "place": {}}
        return {"start": self._epoch_start, "taken": self._taken, "place": self._place()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.abandon_epoch()
        if self.curriculum and (lost := self.curriculum.restore(state["start"]["curriculum"])):
            raise cannot_go_back(lost)
        self._rewind(state["start"])
        if state["taken"] is not None:
            self._epoch_start, self._taken = state["start"], state["taken"]
            self._saved_place = state["place"]
