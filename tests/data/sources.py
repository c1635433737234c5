"""Every kind of loader that people have. Each gives the ids 0 to 13 once an epoch, unless noted."""

import itertools
import random
import threading
from collections import deque
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader

from tests.support import Augmented, noise, sample
from trainloop import SeededLoader

SIZE = 14


def plain(dataset=None, batch_size=4, **options):
    return DataLoader(Augmented(SIZE) if dataset is None else dataset, batch_size, **options)


def seeded_generator():
    return torch.Generator().manual_seed(1)


class LazySampler:
    """Draws from the global generators while it is being read, and has no length."""

    def __iter__(self):
        left = list(range(SIZE))
        while left:
            yield left.pop(int(noise() * 1000) % len(left))


class EpochSampler:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return SIZE

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(range(SIZE), SIZE))


class CountingSampler(EpochSampler):
    set_epoch = None

    def __iter__(self):
        yield from super().__iter__()
        self.epoch += 1


class InPlaceSampler:
    def __init__(self, indices):
        self.indices, self.generator = indices, np.random.default_rng(0)

    def __iter__(self):
        self.generator.shuffle(self.indices)
        return (int(index) for index in self.indices)


class StatefulSampler:
    """Its state is where only its `state_dict` can see it."""

    __slots__ = ("passes",)

    def __init__(self):
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(random.Random(self.passes).sample(range(SIZE), SIZE))

    def state_dict(self):
        return {"passes": self.passes}

    def load_state_dict(self, state):
        self.passes = state["passes"]


class UnevenBatches:
    def __iter__(self):
        batch = []
        for index in torch.randperm(SIZE).tolist():
            batch.append(index)
            if len(batch) == 5 or random.random() < 0.3:
                yield batch
                batch.clear()
        if batch:
            yield batch


class Prebatched(Augmented):
    def __len__(self):
        return SIZE // 2

    def __getitem__(self, index):
        return data.default_collate([sample(2 * index + i, noise()) for i in range(2)])


class EpochDataset(Augmented):
    def set_epoch(self, epoch):
        self.shift = 100 * epoch


class Fetching(Augmented):
    def __getitem__(self, index):
        raise AssertionError("__getitems__ was bypassed")

    def __getitems__(self, indices):
        return [sample(index, noise()) for index in indices]


def prepare_worker(worker):
    dataset = data.get_worker_info().dataset
    dataset.shift, dataset.generator = 5, np.random.default_rng(worker)


class NeedsInit(Augmented):
    def __getitem__(self, index):
        return sample(index, self.shift + self.generator.random())


class Jitter:
    def __init__(self):
        self.generators = [np.random.default_rng(), random.Random(), torch.Generator()]

    def __call__(self):
        first, second, third = self.generators
        return first.random() + second.random() + torch.rand((), generator=third).item()


class Transformed(Augmented):
    def __init__(self, transform):
        super().__init__(SIZE)
        self.transform = transform

    def __getitem__(self, index):
        return sample(index, self.transform())


class LazyCollate:
    generator = None

    def __call__(self, samples):
        self.generator = self.generator or np.random.default_rng(1)
        features, labels = data.default_collate(samples)
        features[:, 3] = self.generator.random() + noise()
        return features, labels


def own_share(items):
    info = data.get_worker_info()
    return items[info.id :: info.num_workers] if info else items


class Stream(data.IterableDataset):
    """Unevenly sized files, shuffled with one seed and dealt to the workers, then a buffer."""

    def __init__(self):
        self.files = [range(0, 9), range(9, 11), range(11, SIZE)]
        self.generator = random.Random(0)

    def __iter__(self):
        self.generator.shuffle(self.files)
        buffer = []
        for index in itertools.chain(*own_share(self.files)):
            buffer.append(sample(index, noise()))
            if len(buffer) == 4:
                yield buffer.pop(random.randrange(4))
        yield from buffer


class SizedStream(Stream):
    def __len__(self):
        return SIZE


class Packing(Stream):
    """Yields whole batches, and holds samples over from one to the next."""

    def __iter__(self):
        held = []
        for item in super().__iter__():
            held.append(item)
            if len(held) == 5:
                yield data.default_collate(held[:3])
                del held[:3]
        yield data.default_collate(held)


class Endless(data.IterableDataset):
    def __iter__(self):
        return (sample(index, noise()) for index in itertools.count())


class Seeking(data.IterableDataset):
    exact_state_dict = True

    def __init__(self):
        self.done = self.start = 0

    def __iter__(self):
        self.done, self.start = self.start, 0
        for index in own_share(list(range(SIZE)))[self.done :]:
            self.done += 1
            yield self.load(index)

    def load(self, index):
        return sample(index, noise())

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.start = state["done"]


class SelfIterating(data.IterableDataset):
    def __iter__(self):
        self.left = random.sample(range(SIZE), SIZE)
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        return sample(self.left.pop(), noise())


class Carrying(data.IterableDataset):
    """Mixes each sample with the ones before it, those of the last epoch too."""

    def __init__(self):
        self.recent, self.tensors, self.is_open = deque([0.0], 3), [], False

    def __iter__(self):
        if not self.is_open:
            self.is_open, self.handle = True, threading.Lock()
        with self.handle:
            self.tensors.append(torch.rand(()))
        for index in range(SIZE):
            self.recent.append(noise())
            yield sample(index, sum(self.recent) + sum(self.tensors).item())


def seed_workers_alike(worker):
    random.seed(data.get_worker_info().seed - worker)


class SharedShuffle(data.IterableDataset):
    def __iter__(self):
        return map(sample, own_share(random.sample(range(SIZE), SIZE)))


class Resampling(Augmented):
    def __init__(self):
        super().__init__(SIZE)
        self.order = list(range(SIZE))

    def set_epoch(self, epoch):
        random.shuffle(self.order)

    def __getitem__(self, index):
        return sample(self.order[index])


class PerClassSampler:
    def __init__(self):
        self.classes = [list(range(SIZE))] + [[] for _ in range(70)]

    def __iter__(self):
        random.shuffle(self.classes)
        for indices in self.classes:
            random.shuffle(indices)
            yield from indices


class LateGenerator(Augmented):
    generator = None

    def __getitem__(self, index):
        if index < 6:
            return sample(index, noise())
        self.generator = self.generator or np.random.default_rng(0)
        return sample(index, self.generator.random())


class Mapper:
    def __init__(self):
        self.generator = random.Random(0)

    def __call__(self, row):
        return {"id": row["id"] + self.generator.random() / 2}


class Refilling:
    def __iter__(self):
        features, labels = torch.zeros(2, 4), torch.zeros(2, dtype=torch.int64)
        for index in range(0, SIZE, 2):
            features[:] = torch.stack([sample(index + i, noise())[0] for i in range(2)])
            yield features, labels


class Doubling(DataLoader):
    def __iter__(self):
        for features, labels in super().__iter__():
            features[:, 3] = 2
            yield features, labels


def albumented(**options):
    albumentations = pytest.importorskip("albumentations")
    transform = albumentations.Compose([albumentations.RandomBrightnessContrast(p=1)], seed=3)
    return plain(Transformed(partial(brightness, transform)), shuffle=True, **options)


def brightness(transform):
    return float(transform(image=np.full((4, 4, 3), 0.5, np.float32))["image"].mean())


class Masking:
    def __init__(self):
        transformers = pytest.importorskip("transformers")
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefgh"]
        tokenizer = transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)})
        self.collator = transformers.DataCollatorForLanguageModeling(tokenizer, seed=1)

    def __call__(self, samples):
        features, labels = data.default_collate(samples)
        masked = self.collator([list(range(5, 13)) * 8] * len(samples))["input_ids"]
        features[:, 3] = (masked * torch.arange(64)).sum(1) / 1e4
        return features, labels


def collate_rows(rows):
    return data.default_collate([sample(int(row["id"]), noise() + row["id"] % 1) for row in rows])


def table():
    return pytest.importorskip("datasets").Dataset.from_dict({"id": list(range(SIZE))})


def hub_stream(edit=lambda stream: stream, **options):
    return plain(
        edit(table().to_iterable_dataset(num_shards=3)), collate_fn=collate_rows, **options
    )


def stateful(dataset=None, **options):
    module = pytest.importorskip("torchdata.stateful_dataloader")
    return module.StatefulDataLoader(Augmented(SIZE) if dataset is None else dataset, 4, **options)


def add_noise(item):
    return item[0] + torch.tensor([0, noise(), 0, 0]), item[1]


def lit(transform=None, **options):
    litdata = pytest.importorskip("litdata")
    if not Path("lit").exists():
        cache = litdata.streaming.Cache("lit", chunk_size=3)
        for index in range(SIZE):
            cache[index] = sample(index)
        cache.done()
        cache.merge()
    dataset = litdata.StreamingDataset("lit", shuffle=True, transform=transform)
    return litdata.StreamingDataLoader(dataset, batch_size=2, **options)


WORKERS = {"num_workers": 2}
PERSISTENT = {"num_workers": 2, "persistent_workers": True}
SOURCES = {
    "seeded, by length": lambda: SeededLoader(Augmented(SIZE), 4, lengths=[1, 2] * 7),
    "sequential": plain,
    "shuffled": lambda: plain(shuffle=True),
    "shuffled, workers": lambda: plain(shuffle=True, prefetch_factor=8, **WORKERS),
    "shuffled, generator": lambda: plain(shuffle=True, generator=seeded_generator()),
    "weighted": lambda: plain(sampler=data.WeightedRandomSampler([1, 2] * 7, SIZE, False)),
    "subset sampler": lambda: plain(Augmented(20), sampler=data.SubsetRandomSampler(range(SIZE))),
    "distributed sampler": lambda: plain(sampler=data.DistributedSampler(range(SIZE), 1, 0)),
    "lazy sampler": lambda: plain(sampler=LazySampler()),
    "lazy sampler, workers": lambda: plain(sampler=LazySampler(), **WORKERS),
    "sampler with set_epoch": lambda: plain(sampler=EpochSampler()),
    "counting sampler": lambda: plain(sampler=CountingSampler()),
    "sampler shuffling a list": lambda: plain(sampler=InPlaceSampler(list(range(SIZE)))),
    "sampler shuffling an array": lambda: plain(sampler=InPlaceSampler(np.arange(SIZE))),
    "sampler with state_dict": lambda: plain(sampler=StatefulSampler()),
    "batch sampler": lambda: plain(batch_size=1, batch_sampler=UnevenBatches()),
    "batch sampler over set_epoch": lambda: plain(
        batch_size=1, batch_sampler=data.BatchSampler(EpochSampler(), 4, False)
    ),
    "no batch size": lambda: plain(Prebatched(), batch_size=None, shuffle=True),
    "worker_init_fn": lambda: plain(NeedsInit(SIZE), worker_init_fn=prepare_worker, **WORKERS),
    "persistent, set_epoch": lambda: plain(EpochDataset(SIZE), shuffle=True, **PERSISTENT),
    "__getitems__": lambda: plain(Fetching(SIZE), shuffle=True),
    "subset of concatenation": lambda: plain(
        data.Subset(data.ConcatDataset([EpochDataset(SIZE), Augmented()]), range(SIZE)),
        shuffle=True,
    ),
    "held generators": lambda: plain(Transformed(Jitter()), shuffle=True),
    "held generators, workers": lambda: plain(Transformed(Jitter()), **PERSISTENT),
    "lazy generator in collate": lambda: plain(collate_fn=LazyCollate()),
    "albumentations": albumented,
    "albumentations, workers": lambda: albumented(**WORKERS),
    "masking collator": lambda: plain(collate_fn=Masking()),
    "masking collator, workers": lambda: plain(collate_fn=Masking(), **WORKERS),
    "stream": lambda: plain(Stream()),
    "stream, SeededLoader": lambda: SeededLoader(SizedStream(), 4, collate_fn=LazyCollate()),
    "stream, workers": lambda: plain(SizedStream(), **WORKERS),
    "stream, persistent": lambda: plain(Stream(), **PERSISTENT),
    "packing": lambda: plain(Packing(), batch_size=None),
    "bare stream": Packing,
    "endless": lambda: plain(Endless()),
    "seeking": lambda: plain(Seeking()),
    "seeking, workers": lambda: plain(Seeking(), batch_size=2, num_workers=3),
    "its own iterator": lambda: plain(SelfIterating()),
    "buffers across epochs": lambda: plain(Carrying()),
    "workers seeded alike": lambda: plain(
        SharedShuffle(), worker_init_fn=seed_workers_alike, **WORKERS
    ),
    "set_epoch that shuffles": lambda: plain(Resampling()),
    "set_epoch that shuffles, persistent": lambda: plain(Resampling(), **PERSISTENT),
    "many lists in a sampler": lambda: plain(sampler=PerClassSampler()),
    "generator made late": lambda: plain(LateGenerator(SIZE), num_workers=1),
    "datasets stream, held generator": lambda: hub_stream(lambda s: s.map(Mapper())),
    "list": lambda: list(plain()),
    "refilling iterable": Refilling,
    "own __iter__": lambda: Doubling(Augmented(SIZE), 4, shuffle=True),
    "own __iter__, persistent": lambda: Doubling(Augmented(SIZE), 4, shuffle=True, **PERSISTENT),
    "datasets": lambda: plain(table(), shuffle=True, collate_fn=collate_rows),
    "datasets stream": hub_stream,
    "datasets stream, mapped": lambda: hub_stream(lambda s: s.map(dict).with_format("torch")),
    "datasets stream, workers": lambda: hub_stream(batch_size=2, **WORKERS),
    "datasets stream, shuffled": lambda: hub_stream(lambda s: s.shuffle(1, buffer_size=5)),
    "datasets stream, shuffled, workers": lambda: hub_stream(
        lambda s: s.shuffle(1, buffer_size=5), **WORKERS
    ),
    "torchdata": lambda: stateful(shuffle=True),
    "torchdata, workers": lambda: stateful(shuffle=True, **WORKERS),
    "torchdata stream": lambda: stateful(Stream()),
    "litdata": lit,
    "litdata, workers": lambda: lit(**WORKERS),
    "litdata, random transform": lambda: lit(add_noise, **WORKERS),
}
# These give the same batches in every epoch, as they would in a plain loop.
STATIC = {"list"}
