"""Map-style datasets. A resume skips indices, and loads no sample that it skips."""

import copy
import operator
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import islice, tee
from typing import Any

import numpy as np
import torch
from torch.utils import data

from trainloop import rng
from trainloop.data import workers
from trainloop.data.batch_maker import BatchMaker, Task
from trainloop.data.order import index_batches, permutation
from trainloop.data.pipeline_state import PipelineState
from trainloop.data.search import set_epoch
from trainloop.data.source import PROBE_SEED, Position, Source, Window
from trainloop.hashing import content_hash
from trainloop.parallel import processes
from trainloop.tracking.curriculum import QUICK

_PROBED_SAMPLES = 4
# A sampler is always drawn in whole chunks, so its draws do not depend on who asks for them.
_SAMPLER_CHUNK = 32


class _Feed:
    """A DataLoader's sampler whose tasks are replaced for each epoch."""

    tasks: Iterator[Task]

    def __iter__(self) -> Iterator[Task]:
        return self.tasks


class IndexedSource(Source):
    """A `SeededLoader` or a plain `DataLoader` over a map-style dataset. An item is a list of keys.

    A batch depends on its keys and its number alone, so any number of workers gives the same bits.
    """

    def __init__(self, loader: Any, seed: int, name: str) -> None:
        batch_sampler = getattr(loader, "batch_sampler", None)
        self._is_batched = loader.batch_size is not None or batch_sampler is not None
        self._shuffle = _plain_shuffle(loader)
        # None where trainloop computes the order itself.
        self._sampler = None
        if self._shuffle is None:
            self._sampler = batch_sampler if self._is_batched else loader.sampler
        super().__init__(loader, seed, name)
        self.drop_last = self.drop_last or getattr(batch_sampler, "drop_last", False) is True
        self._maker = BatchMaker(loader, self._is_batched, seed, name)
        self._feed = _Feed()
        self._persistent: data.DataLoader | None = None
        self.tells_epoch = self._maker.tells_epoch
        self.loads_on_demand = loader.num_workers == 0

    def roots(self) -> dict[str, Any]:
        return {"sampler": self._sampler}

    def _watch_pipeline(self) -> PipelineState:
        return PipelineState(self.roots, self.dataset)

    def _start_epoch(self, epoch: int, seed: object) -> None:
        self._maker.follow(self.loader)
        if not (self._maker.tells_epoch and self.curriculum):
            self._maker.start_epoch(epoch, seed)
            return
        with self.curriculum.watching(QUICK):
            self._maker.start_epoch(epoch, seed)
        self.curriculum.accept_writes(is_redone=True)

    def _items(self, position: Position, skip: int, seed: object) -> Generator[list[Any]]:
        self._start_epoch(position.epoch, seed)
        if self._sampler is None:
            yield from index_batches(
                len(self.dataset),
                self.loader.batch_size or 1,
                key=rng.derive(seed, self.name, "order", position.epoch) if self._shuffle else None,
                first=skip,
                drop_last=self.loader.drop_last,
                lengths=getattr(self.loader, "lengths", None),
            )
            return
        own = rng.PrivateGlobals(rng.SeedStream(seed, self.name, "sampler"), position.epoch)
        own.run(set_epoch, self.roots(), position.epoch, self.dataset)
        # iter(DataLoader) draws once from its generator. So do we, to give the order that it would.
        if self.loader.generator is not None:
            torch.empty((), dtype=torch.int64).random_(generator=self.loader.generator)
        # Copied at once, since some batch samplers refill the list that they have yielded.
        batches = own.run(map, list if self._is_batched else lambda key: [key], self._sampler)
        while chunk := own.run(list, islice(batches, _SAMPLER_CHUNK)):
            yield from chunk[skip:]
            skip = max(0, skip - len(chunk))

    def _hash_of(self, item: Any) -> str | None:
        return None if self._sampler is None else content_hash(item)

    def _load(self, windows: Iterator[Window], position: Position) -> Generator[Window]:
        windows, prefetched = tee(windows)
        tasks = (
            Task(position, number, keys)
            for window in prefetched
            for number, keys in zip(window.numbers, window.batches, strict=True)
        )
        with closing(self._fetch(tasks)) as batches:
            for window in windows:
                yield window._replace(batches=[next(batches) for _ in window.batches])

    def _fetch(self, tasks: Iterator[Task], **overrides: Any) -> Generator[Any]:
        """The tasks' batches in order. `overrides` replace options of the user's loader."""
        if self.loader.num_workers == 0:
            for task in tasks:
                yield workers.pinned(self._maker[task], self.loader)
            return
        self._feed.tasks = tasks
        options = {"persistent_workers": self.loader.persistent_workers, **overrides}
        if (loader := self._persistent) is None:
            loader = workers.worker_loader(
                self.loader, self._maker, tasks=self._feed, seed=self.seed, **options
            )
        if loader.persistent_workers:
            self._persistent = loader
        iterator = workers.start(loader)
        try:
            yield from iterator
        finally:
            if not loader.persistent_workers:
                workers.stop(iterator)

    def close(self) -> None:
        super().close()
        if self._persistent is not None:
            workers.stop(self._persistent._iterator)
            self._persistent = None

    def _probe(self, is_first_start: bool) -> dict[str, Any]:
        settings: dict[str, Any] = {"loader.shuffle": self._shuffle}
        first = self._first_item() or []
        keys: list[Any] = []
        if self._sampler is not None:
            self.repeats = content_hash(first) == content_hash(self._first_item() or [])
            self.shards_itself = processes.differs(content_hash(first))
            settings["loader.sampler"] = type(getattr(self._sampler, "sampler", self._sampler))
            keys = first[:1] if self.repeats else []
        elif (lengths := getattr(self.loader, "lengths", None)) is not None:
            settings["data.lengths"] = content_hash(np.asarray(lengths, dtype=np.int64))
        if hasattr(self.dataset, "__len__"):
            size = settings["data.length"] = len(self.dataset)
            if all(isinstance(key, int) for key in first):
                keys += permutation(size, 0, 0, min(size, _PROBED_SAMPLES - len(keys))).tolist()
        # Each is loaded twice, to see whether it repeats.
        tasks = []
        if keys:
            tasks += 2 * [Task(Position(), 0, keys, "samples")]
        if is_first_start and first:
            tasks += 2 * [Task(Position(), 0, first, "batch")]
        # In a worker, if the loader has any: a dataset may open files that must not be forked.
        with self.undone():
            self._start_epoch(0, PROBE_SEED)
            hashes = list(self._fetch(iter(tasks), num_workers=1, persistent_workers=False))
        same = list(map(operator.eq, hashes[::2], hashes[1::2]))
        self.repeats = self.repeats and all(same)
        settings["data.fingerprint"] = hashes[0] if keys and same[0] else None
        # Each process may have been given its own part of the data.
        declared = getattr(self.dataset, "fingerprint", None)
        own_data = settings.get("data.length"), settings["data.fingerprint"], str(declared)
        self.shards_itself |= processes.differs(own_data)
        return settings

    def convert_position(self, batch: int, old_batch_size: int) -> int:
        if self._sampler is not None or getattr(self.loader, "lengths", None) is not None:
            return 0
        return batch * (old_batch_size or 1) // (self.loader.batch_size or 1)

    def stateful_sampler(self) -> Any:
        candidates = self._sampler, getattr(self._sampler, "sampler", None)
        return next((one for one in candidates if hasattr(one, "load_state_dict")), None)

    def _pipeline_state(self) -> dict[str, Any]:
        sampler = self.stateful_sampler()
        own_state = None if sampler is None else copy.deepcopy(sampler.state_dict())
        return super()._pipeline_state() | {"sampler": own_state}

    def _rewind(self, state: dict[str, Any]) -> None:
        if state["sampler"] is not None:
            self.stateful_sampler().load_state_dict(copy.deepcopy(state["sampler"]))
        super()._rewind(state)


def _plain_shuffle(loader: Any) -> bool | None:
    """Whether the order is a plain shuffle or plainly sequential. None if a sampler decides it."""
    if not isinstance(loader, data.DataLoader):  # a SeededLoader
        return loader.shuffle
    sampler = loader.sampler
    if loader.batch_size is None and loader.batch_sampler is not None:
        return None
    if getattr(sampler, "data_source", None) is not loader.dataset:
        return None
    if type(sampler) is data.RandomSampler:
        is_plain = not sampler.replacement and sampler.num_samples == len(sampler.data_source)
        return True if is_plain and sampler.generator is None else None
    return False if type(sampler) is data.SequentialSampler else None
