"""Map-style datasets. A resume skips indices, and loads no sample that it skips."""

import copy
import operator
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from itertools import islice, tee
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data

from trainloop import distributed, rng
from trainloop.data import workers
from trainloop.data.held import HeldState, Reseeder, set_epoch
from trainloop.data.loader import SeededLoader
from trainloop.data.order import index_batches, permutation
from trainloop.data.source import PROBE_SEED, Position, Source, Window
from trainloop.hashing import content_hash

_PROBED_SAMPLES = 4
# A sampler is always drawn in whole chunks, so its draws do not depend on who asks for them.
_SAMPLER_CHUNK = 32


class Task(NamedTuple):
    """One batch to load. A probe's task asks for the hash of the samples or of the batch."""

    position: Position
    number: int
    keys: list[Any]
    probe: str | None = None


class BatchMaker(data.Dataset):
    """Loads and collates a batch under that batch's own seeds, in whichever process."""

    def __init__(self, loader: Any, is_batched: bool, seed: int, name: str) -> None:
        self.dataset, self._is_batched = loader.dataset, is_batched
        default = data.default_collate if is_batched else data.default_convert
        self._collate = loader.collate_fn or default
        self.roots = {"dataset": self.dataset, "collate_fn": self._collate}
        self._stream, self._tells_epoch = rng.Stream(seed, name), name == "data"
        self._epoch: int | None = None
        self._reseeder = Reseeder(self._stream, self.roots)
        self._can_gather = self._collate is data.default_collate and _is_in_memory(self.dataset)

    def start_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        self._reseeder = Reseeder(self._stream, self.roots)
        # Evaluation data may wrap the training data, whose epoch it must not disturb.
        if self._tells_epoch:
            set_epoch({"dataset": self.dataset}, epoch)

    def __getitem__(self, task: Task) -> Any:
        if self._can_gather and not task.probe:
            return _gather(self.dataset, task.keys)
        if task.position.epoch != self._epoch:
            self.start_epoch(task.position.epoch)
        with workers.one_thread():
            if task.probe:
                load = self._samples if task.probe == "samples" else self._batch
                reseeder = Reseeder(rng.Stream(PROBE_SEED), self.roots)
                return content_hash(reseeder.run(0, lambda: load(task)))
            return self._reseeder.run(task.number, lambda: self._batch(task))

    def _batch(self, task: Task) -> Any:
        samples = self._samples(task)
        return self._collate(samples if self._is_batched else samples[0])

    def _samples(self, task: Task) -> Any:
        key: Any = task.keys
        try:
            if self._is_batched and getattr(self.dataset, "__getitems__", None):
                return self.dataset.__getitems__(task.keys)
            samples = []
            for key in task.keys:
                samples.append(self.dataset[key])
            return samples
        except Exception as error:
            batch = task.number - task.position.first_number
            place = f"in batch {batch} of epoch {task.position.epoch}"
            if task.probe == "samples":
                place = "in the check of the data before batch 0 of epoch 0"
            error.add_note(f"while loading sample {key} {place}")
            raise


def _is_in_memory(dataset: Any) -> bool:
    if type(dataset) is data.Subset:
        return _is_in_memory(dataset.dataset)
    return type(dataset) is data.TensorDataset


def _gather(dataset: Any, keys: Any) -> list[torch.Tensor]:
    """What the default collate function makes of these rows, in one operation a tensor."""
    if type(dataset) is data.Subset:
        return _gather(dataset.dataset, [dataset.indices[key] for key in keys])
    rows = torch.from_numpy(np.array(keys, dtype=np.int64))
    return [tensor[rows] for tensor in dataset.tensors]


class _Feed:
    """A DataLoader's sampler whose tasks are replaced for each epoch."""

    tasks: Iterator[Task]

    def __iter__(self) -> Iterator[Task]:
        return self.tasks


class IndexedSource(Source):
    """A `SeededLoader` or a plain `DataLoader` over a map-style dataset."""

    def __init__(self, loader: Any, seed: int, name: str) -> None:
        batch_sampler = getattr(loader, "batch_sampler", None)
        self._is_batched = loader.batch_size is not None or batch_sampler is not None
        self._shuffle = _plain_shuffle(loader, name)
        # None where trainloop computes the order itself.
        self._sampler = None
        if self._shuffle is None:
            self._sampler = batch_sampler if self._is_batched else loader.sampler
        self._sampler_roots = {"sampler": self._sampler}
        super().__init__(loader, seed, name, HeldState(self._sampler_roots, skip=loader.dataset))
        self.drop_last = self.drop_last or getattr(batch_sampler, "drop_last", False) is True
        self._maker = BatchMaker(loader, self._is_batched, seed, name)
        self._feed = _Feed()
        self._persistent: data.DataLoader | None = None
        self._dataset_state: HeldState | None = None
        self._curriculum: dict[str, Any] = {}
        self._curriculum_paths: set[str] = set()

    def _items(self, position: Position, skip: int, seed: object) -> Generator[list[Any]]:
        self._maker.start_epoch(position.epoch)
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
        set_epoch(self._sampler_roots, position.epoch, skip=self.dataset)
        if self.loader.generator is not None:  # as iter(DataLoader) does, so the order is the same
            torch.empty((), dtype=torch.int64).random_(generator=self.loader.generator)
        own = rng.PrivateGlobals(rng.Stream(seed, self.name, "sampler"), position.epoch)
        # Copied at once, since some batch samplers refill the list that they have yielded.
        batches = (list(k) if self._is_batched else [k] for k in own.run(iter, self._sampler))
        while chunk := own.run(list, islice(batches, _SAMPLER_CHUNK)):
            yield from chunk[skip:]
            skip = max(0, skip - len(chunk))

    def _mark(self, item: Any) -> str | None:
        return None if self._sampler is None else content_hash(item)

    def _load(self, plans: Iterator[Window], position: Position) -> Generator[Window]:
        plans, prefetched = tee(plans)
        tasks = (
            Task(position, number, keys)
            for plan in prefetched
            for number, keys in zip(plan.numbers, plan.batches, strict=True)
        )
        with closing(self._fetch(tasks)) as batches:
            for plan in plans:
                yield Window([next(batches) for _ in plan.batches], *plan[1:])

    def _fetch(self, tasks: Iterator[Task], **overrides: Any) -> Generator[Any]:
        if self.loader.num_workers == 0:
            yield from map(self._maker.__getitem__, tasks)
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

    def _probe(self, first_start: bool) -> dict[str, Any]:
        settings: dict[str, Any] = {"loader.shuffle": self._shuffle}
        first = self._first_item() or []
        keys: list[Any] = []
        if self._sampler is not None:
            self.repeats = content_hash(first) == content_hash(self._first_item() or [])
            self.shards_itself = len(set(distributed.gather(content_hash(first)))) > 1
            settings["loader.sampler"] = type(getattr(self._sampler, "sampler", self._sampler))
            keys = first[:1] if self.repeats else []
        elif (lengths := getattr(self.loader, "lengths", None)) is not None:
            settings["data.lengths"] = content_hash(np.asarray(lengths, dtype=np.int64))
        if hasattr(self.dataset, "__len__"):
            size = settings["data.length"] = len(self.dataset)
            if all(isinstance(key, int) for key in first):
                keys += permutation(size, 0, 0, min(size, _PROBED_SAMPLES - len(keys))).tolist()
        tasks = [Task(Position(), 0, keys, "samples")] * 2 * bool(keys)
        tasks += [Task(Position(), 0, first, "batch")] * 2 * bool(first_start and first)
        # In a worker, if the loader has any: a dataset may open files that must not be forked.
        hashes = list(self._fetch(iter(tasks), num_workers=1, persistent_workers=False))
        same = list(map(operator.eq, hashes[::2], hashes[1::2]))
        self.repeats = self.repeats and all(same)
        settings["data.fingerprint"] = hashes[0] if keys and same[0] else None
        return settings

    def convert_position(self, batch: int, old_batch_size: int) -> int:
        if self._sampler is not None or getattr(self.loader, "lengths", None) is not None:
            return 0
        return batch * (old_batch_size or 1) // (self.loader.batch_size or 1)

    def _stateful_sampler(self) -> Any:
        candidates = self._sampler, getattr(self._sampler, "sampler", None)
        return next((one for one in candidates if hasattr(one, "load_state_dict")), None)

    def _snapshot(self) -> dict[str, Any]:
        sampler = self._stateful_sampler()
        own_state = None if sampler is None else copy.deepcopy(sampler.state_dict())
        return super()._snapshot() | {"sampler": own_state}

    def _rewind(self, snapshot: dict[str, Any]) -> None:
        if snapshot["sampler"] is not None:
            self._stateful_sampler().load_state_dict(copy.deepcopy(snapshot["sampler"]))
        super()._rewind(snapshot)

    def _watch_dataset(self) -> HeldState:
        self._dataset_state = self._dataset_state or HeldState(self._maker.roots)
        return self._dataset_state

    @contextmanager
    def watching_curriculum(self) -> Iterator[None]:
        # Only what is set in here counts: what loading changes, such as a cache, must not be saved.
        before = self._watch_dataset().changes()
        yield
        after = self._watch_dataset().changes()
        for path in before.keys() | after.keys():
            value = after.get(path, ...)
            if rng.is_generator(value) or content_hash(value) == content_hash(
                before.get(path, ...)
            ):
                continue
            self._curriculum_paths.add(path)
            self.close()  # persistent workers hold the old values
        self._curriculum = {p: after[p] for p in sorted(self._curriculum_paths) if p in after}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"curriculum": self._curriculum}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._curriculum = state["curriculum"]
        self._curriculum_paths |= self._curriculum.keys()
        if self._curriculum_paths:
            self._watch_dataset().restore(self._curriculum, only=self._curriculum_paths)


def _plain_shuffle(loader: Any, name: str) -> bool | None:
    """Whether the order is a plain shuffle or plainly sequential. None if a sampler decides it."""
    if isinstance(loader, SeededLoader):
        return loader.shuffle
    sampler = loader.sampler
    if loader.batch_size is None and loader.batch_sampler is not None:
        return None
    if isinstance(sampler, data.DistributedSampler) and name != "data" and distributed.size() > 1:
        return False  # it repeats samples to even out the processes, and they would count twice
    if getattr(sampler, "data_source", None) is not loader.dataset:
        return None
    if type(sampler) is data.RandomSampler:
        is_plain = not sampler.replacement and sampler.num_samples == len(sampler.data_source)
        return True if is_plain and sampler.generator is None else None
    return False if type(sampler) is data.SequentialSampler else None
