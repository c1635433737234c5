"""Loads one batch of a map-style dataset, in a worker or in the training process."""

import os
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data
from torch.utils.data._utils.collate import default_collate_fn_map

from trainloop import rng
from trainloop.data import workers
from trainloop.data.reseeder import Reseeder
from trainloop.data.search import epoch_listeners, set_epoch
from trainloop.data.source import PROBE_SEED, Position
from trainloop.hashing import content_hash


class Task(NamedTuple):
    """One batch to load. A probe's task asks for the hash of the samples or of the batch."""

    position: Position
    number: int
    keys: list[Any]
    probe: str | None = None


class BatchMaker(data.Dataset):
    """Loads and collates a batch under that batch's own seeds, in whichever process."""

    def __init__(self, loader: Any, is_batched: bool, seed: int, name: str) -> None:
        self._is_batched, self._is_training = is_batched, name == "data"
        self._roots: dict[str, Any] = {}
        self.follow(loader)
        self._stream = rng.SeedStream(seed, name)
        self._reseeder = Reseeder(self._roots)
        self._epoch: int | None = None
        self._process: int | None = None

    def follow(self, loader: Any) -> None:
        """Take the loader's dataset and collate function, which a curriculum may have replaced."""
        default = data.default_collate if self._is_batched else data.default_convert
        self.dataset, self._collate = loader.dataset, loader.collate_fn or default
        self._roots.update(dataset=self.dataset, collate_fn=self._collate)
        # Evaluation data may wrap the training data, whose epoch it must not disturb.
        self.tells_epoch = self._is_training and bool(epoch_listeners({"dataset": self.dataset}))

    def start_epoch(self, epoch: int, seed: object) -> None:
        self._epoch, self._seed, self._process = epoch, seed, None
        self._is_stock = _is_stock_collate(self._collate)
        if self.tells_epoch:
            self._reseeder.seed(rng.SeedStream(seed, "set_epoch"), epoch)
            set_epoch({"dataset": self.dataset}, epoch)

    def __getitem__(self, task: Task) -> Any:
        if self._is_stock and not task.probe:  # where no user's code runs, nothing needs seeding
            if type(self.dataset) is list:
                return self._batch(task)
            if _is_in_memory(self.dataset):
                return _gather(self.dataset, task.keys)
        if task.position.epoch != self._epoch:  # in a persistent worker
            self.start_epoch(task.position.epoch, self._seed)
        if self._process != os.getpid():  # set_epoch or worker_init_fn may have made generators
            self._process = os.getpid()
            self._reseeder.search()
        load = partial(self._samples if task.probe == "samples" else self._batch, task)
        stream = rng.SeedStream(PROBE_SEED) if task.probe else self._stream
        loaded = workers.on_one_thread(self._reseeder.run, stream, task.number, load)
        return content_hash(loaded) if task.probe else loaded

    def _batch(self, task: Task) -> Any:
        samples = self._samples(task)
        return self._collate(samples if self._is_batched else samples[0])

    def _samples(self, task: Task) -> Any:
        dataset = self.dataset
        key: Any = task.keys  # for the note on an error
        try:
            if self._is_batched and getattr(dataset, "__getitems__", None):
                return dataset.__getitems__(task.keys)
            samples = []
            for key in task.keys:
                samples.append(dataset[key])
            return samples
        except Exception as error:
            batch = task.number - task.position.first_number
            place = f"in batch {batch} of epoch {task.position.epoch}"
            if task.probe == "samples":
                place = "in the check of the data before batch 0 of epoch 0"
            error.add_note(f"while loading sample {key} {place}")
            raise


def _is_stock_collate(function: Any) -> bool:
    """Whether this is `default_collate`, and nobody has extended it through its map of types."""
    homes = {getattr(one, "__module__", None) for one in default_collate_fn_map.values()}
    return function is data.default_collate and homes == {data.default_collate.__module__}


def _is_in_memory(dataset: Any) -> bool:
    if type(dataset) is data.Subset:
        return _is_in_memory(dataset.dataset)
    return type(dataset) is data.TensorDataset


def _gather(dataset: Any, keys: Any) -> list[torch.Tensor]:
    """What the default collate function makes of these rows, in one operation a tensor."""
    if type(dataset) is data.Subset:
        return _gather(dataset.dataset, [dataset.indices[key] for key in keys])
    rows = np.array(keys, dtype=np.int64)
    rows[rows < 0] += len(dataset)
    index = torch.from_numpy(rows)
    return [
        tensor.index_select(0, index.to(tensor.device, non_blocking=tensor.is_cuda))
        for tensor in dataset.tensors
    ]
