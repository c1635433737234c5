"""Streams. A resume replays the epoch from its starting state, unless the stream can seek."""

import copy
import itertools
from abc import abstractmethod
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from io import IOBase
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils import data

from trainloop import rng
from trainloop.data import libraries, workers
from trainloop.data.batches import map_tensors
from trainloop.data.pipeline_state import PipelineState
from trainloop.data.reseeder import Reseeder
from trainloop.data.search import places, set_epoch
from trainloop.data.source import ANY_ITEM, Position, Source, Window
from trainloop.errors import ResumeError, UsageError
from trainloop.hashing import content_hash
from trainloop.parallel import processes
from trainloop.tracking.captured import Edits

_END = object()


class Item(NamedTuple):
    """A batch, and where the stream was just after it if it can seek."""

    batch: Any
    cursor: Any


class StreamSource(Source):
    """Data that can only be read in order. An item is a batch that is already loaded."""

    def __init__(self, loader: Any, seed: int, name: str) -> None:
        super().__init__(loader, seed, name)
        self._may_seek = True

    @abstractmethod
    def _read(self, position: Position, cursor: Any, seed: object) -> Generator[Item]:
        """The epoch's batches, from its start or from after `cursor`."""

    def _items(self, position: Position, skip: int, seed: object) -> Generator[Item]:
        if self.is_training:
            own = rng.PrivateGlobals(rng.SeedStream(seed, "set_epoch"), position.epoch)
            own.run(set_epoch, self.roots(), position.epoch)
        cursor = self._place().get("cursor") if skip and self._may_seek else None
        with closing(self._read(position, copy.deepcopy(cursor), seed)) as items:
            if cursor is None:
                for done, _ in enumerate(itertools.islice(items, skip), 1):
                    if self._on_skip:
                        self._on_skip(done)
            yield from items

    def _reopen(self, position: Position) -> Generator[Any]:
        self._may_seek = True
        try:
            return super()._reopen(position)
        except ResumeError:
            if self._place()["cursor"] is None:
                raise
        self._may_seek = False  # the stream's own state led elsewhere; a replay may still get there
        return super()._reopen(position)

    @property
    def replays(self) -> bool:
        return not (libraries.can_seek(self.dataset) or libraries.can_seek(self.loader))

    def keep_place(self, state: dict[str, Any]) -> bool:
        """A stream of the user's is handed its old state. A library's would only skip new data."""
        cursor = state["place"].get("cursor")
        if cursor is None or self.replays or not libraries.is_declared_exact(self.loader):
            return False
        self.abandon_epoch()
        self._epoch_start, self._taken = self._pipeline_state(), state["taken"]
        self._saved_place = {"next": ANY_ITEM, "cursor": cursor}
        return True

    def _load(self, windows: Iterator[Window], position: Position) -> Generator[Window]:
        for window in windows:
            yield window._replace(batches=[item.batch for item in window.batches])

    def _hash_of(self, item: Item | None) -> str:
        return content_hash(item.batch if item else None)

    def _place(self) -> dict[str, Any]:
        if self._newest is None:
            return self._saved_place
        last = self._newest.last_item
        return super()._place() | {"cursor": last.cursor if last else None}

    def _probe(self, is_first_start: bool) -> dict[str, Any]:
        settings = {"loader.num_workers": getattr(self.loader, "num_workers", None)}
        declared = getattr(self.dataset, "shards_itself", None)
        iterators = [one.value for one in places(self.roots()) if isinstance(one.value, Iterator)]
        # A dataset that is its own iterator does not count: its iter() may start it anew.
        self.holds_iterator = any(not isinstance(one, data.Dataset | IOBase) for one in iterators)
        if iterators:  # a look at one would use up its first batches
            if declared is None and processes.size() > 1:
                raise UsageError(
                    "an iterator can be read only once, so trainloop cannot see whether each "
                    "process gets other batches from it. Wrap it in an IterableDataset with "
                    "`shards_itself = True` or `False`."
                )
            differs = False
        else:
            first, again = self._hash_of(self._first_item()), self._hash_of(self._first_item())
            self.repeats, differs = first == again, processes.differs(first)
            settings["data.fingerprint"] = first if self.repeats else None
        self.shards_itself = processes.size() > 1 and (differs if declared is None else declared)
        return settings | {"data.length": self.length}


class _Batch(NamedTuple):
    """From a worker: a batch, and if the stream can seek, the worker's place just after it."""

    worker: int
    batch: Any
    cursor: Any


class _Done(NamedTuple):
    """A worker's last message, with the state that it carries over to the next epoch."""

    worker: int
    carried: Edits | None


class _Reader(data.IterableDataset):
    """Batches one worker's part of an `IterableDataset`."""

    def __init__(
        self, source: "DatasetStream", position: Position, cursor: Any, seed: object
    ) -> None:
        loader = source.loader
        self.dataset, self._position, self._key = source.dataset, position, (seed, source.name)
        self._batch_size, self._drop_last = loader.batch_size, loader.drop_last
        default = data.default_convert if loader.batch_size is None else data.default_collate
        self._collate = loader.collate_fn or default
        self._collating = source.collating
        self._shard = processes.rank() if source.shards_itself else 0
        self._can_seek = libraries.can_seek(self.dataset)
        self._cursors = cursor["workers"] if cursor else {}
        self._carried = source.carried if loader.persistent_workers else None

    def __iter__(self) -> Iterator[_Batch | _Done]:
        """Each message names its worker, since a resumed stream may start with any of them."""
        info = data.get_worker_info()
        worker, count = (info.id, info.num_workers) if info else (0, 1)
        pipeline = None
        if info and self._carried is not None:
            pipeline = PipelineState(lambda: {"dataset": self.dataset})
            pipeline.restore(self._carried.get(worker, {}))
        done, state = self._cursors.get(worker, (0, None))
        dataset = self.dataset if state is None else libraries.seek(self.dataset, state)
        seeds = rng.SeedStream(*self._key, "stream", worker)
        own = rng.PrivateGlobals(seeds, self._position.first_number)
        if info and not self._can_seek:  # worker_init_fn may have seeded the workers to agree
            own.adopt_current()
        collate_seeds = rng.SeedStream(*self._key, "collate", self._shard)
        self._collating.search()
        # Through `map`, since islice calls iter() again, which restarts some datasets.
        iterator, is_first = own.run(map, lambda sample: sample, dataset), True
        while True:
            number = self._position.first_number + done * count + worker
            if self._can_seek:  # seeking skips the earlier draws, so no batch may depend on them
                own.run(seeds.use, number)
            part = itertools.islice(iterator, self._batch_size or 1)
            samples = workers.on_one_thread(own.run, list, part)
            if len(samples) < (self._batch_size if self._drop_last else 1):
                break
            collate, is_first = partial(self._make_batch, samples, is_first), False
            batch = workers.on_one_thread(self._collating.run, collate_seeds, number, collate)
            done += 1
            cursor = (done, copy.deepcopy(dataset.state_dict())) if self._can_seek else None
            yield _Batch(worker, batch, cursor)
        yield _Done(worker, pipeline.changes() if pipeline else None)

    def _make_batch(self, samples: list[Any], is_first: bool) -> Any:
        # The first batch is collated twice if that makes a generator. Collating may edit samples.
        if is_first:
            samples = copy.deepcopy(samples)
        if self._batch_size is None:  # the stream may reuse its buffers
            return self._collate(map_tensors(samples[0], Tensor.clone))
        return self._collate(samples)


class DatasetStream(StreamSource):
    """A `SeededLoader` or a plain `DataLoader` over an `IterableDataset`."""

    def __init__(self, loader: Any, seed: int, name: str) -> None:
        super().__init__(loader, seed, name)
        self.collating = Reseeder({"collate_fn": loader.collate_fn}, skip=loader.dataset)
        # Workers start anew for each epoch. As persistent ones, each gets its old state back.
        self.carried: dict[int, Any] = {}

    def roots(self) -> dict[str, Any]:
        return {"dataset": self.loader.dataset, "collate_fn": self.loader.collate_fn}

    def _pipeline_state(self) -> dict[str, Any]:
        return super()._pipeline_state() | {"carried": dict(sorted(self.carried.items()))}

    def _rewind(self, state: dict[str, Any]) -> None:
        super()._rewind(state)
        self.carried = dict(state["carried"])

    def _read(self, position: Position, cursor: Any, seed: object) -> Generator[Item]:
        self.collating.roots["collate_fn"] = self.loader.collate_fn  # a curriculum may replace it
        reader: Any = _Reader(self, position, cursor, seed)
        cursors = cursor["workers"] if cursor else {}
        if self.loader.num_workers:
            reader = workers.worker_loader(
                self.loader,
                reader,
                seed=rng.derive(seed, self.name, position.epoch),
                first_worker=cursor["last_worker"] + 1 if cursor else 0,
            )
        iterator = workers.start(reader)
        try:
            for message in iterator:
                if isinstance(message, _Done):
                    if message.carried:
                        self.carried[message.worker] = message.carried
                    continue
                batch = workers.pinned(message.batch, self.loader)
                if message.cursor is None:
                    yield Item(batch, None)
                else:
                    cursors = cursors | {message.worker: message.cursor}
                    yield Item(batch, {"last_worker": message.worker, "workers": cursors})
        finally:
            workers.stop(iterator)


class BatchStream(StreamSource):
    """Any other iterable of batches, such as a `DataLoader` with an `__iter__` of its own."""

    def roots(self) -> dict[str, Any]:
        return {} if type(self.loader) is list else {"loader": self.loader}

    def _read(self, position: Position, cursor: Any, seed: object) -> Generator[Item]:
        seeds = rng.SeedStream(seed, self.name, "stream")
        own = rng.PrivateGlobals(seeds, position.first_number)
        can_seek = libraries.can_seek(self.loader)
        libraries.start_epoch(self.loader, position.epoch)
        done, state = cursor or (0, None)
        loader = self.loader if state is None else libraries.seek(self.loader, state)
        # Other iterables may refill a batch's tensors while it waits for its turn.
        is_safe_to_keep = isinstance(loader, Sequence | data.DataLoader)

        def advance() -> Any:
            if can_seek:
                seeds.use(position.first_number + done)
            return next(iterator, _END)

        with ExitStack() as stack:
            inner = [s.value for s in places(self.roots()) if isinstance(s.value, data.DataLoader)]
            with workers.adopting(inner, stack):  # a generator starts its workers on first use
                iterator = own.run(iter, loader)
                stack.callback(workers.stop, iterator)
                batch = own.run(advance)
            while batch is not _END:
                done += 1
                yield Item(
                    batch if is_safe_to_keep else map_tensors(batch, Tensor.clone),
                    (done, libraries.cursor_of(loader)) if can_seek else None,
                )
                batch = own.run(advance)
