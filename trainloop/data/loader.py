"""The loaders that a Trainer takes, `SeededLoader` among them, and the source for each."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from trainloop.data.indexed import IndexedSource
from trainloop.data.search import places
from trainloop.data.source import Source
from trainloop.data.streams import BatchStream, DatasetStream
from trainloop.errors import UsageError


@dataclass(eq=False)
class SeededLoader:
    """A loader whose order is a function of the run's seed and the epoch.

    It takes `DataLoader`'s arguments. Its shuffle needs no memory that grows with the dataset.
    """

    dataset: Any = field(repr=False)
    """A map-style dataset, or an `IterableDataset`, which keeps its own order."""
    batch_size: int | None
    """None takes each sample for a whole batch."""
    _: KW_ONLY
    shuffle: bool = True
    """Whether each epoch has another order."""
    lengths: Sequence[int] | None = field(default=None, repr=False)
    """One number for each sample. Batches then hold samples of similar length."""
    collate_fn: Callable[[Any], Any] | None = None
    """Makes a batch from a list of samples."""
    drop_last: bool = False
    """Drop an epoch's short last batch, and also its short last update."""
    num_workers: int = 0
    """Processes that load batches. A map-style dataset gives the same batches with any number."""
    persistent_workers: bool = False
    """Keep the workers from one epoch to the next."""
    prefetch_factor: int | None = None
    """How many batches each worker loads ahead."""
    pin_memory: bool = False
    """Put the batches in pinned memory, from which a GPU copies them while it works."""
    timeout: float = 0
    """Seconds to wait for a worker's batch. 0 waits for ever."""
    worker_init_fn: Callable[[int], None] | None = None
    """Is called in each new worker, with its number."""
    multiprocessing_context: Any = None
    """How workers are started, such as "fork" or "spawn"."""

    def __post_init__(self) -> None:
        if self.batch_size is not None and self.batch_size < 1:
            raise UsageError(f"batch_size must be 1 or more, not {self.batch_size}")
        if self.num_workers < 0:
            raise UsageError(f"num_workers must be 0 or more, not {self.num_workers}")
        is_stream = isinstance(self.dataset, IterableDataset)
        if not is_stream and not hasattr(self.dataset, "__len__"):
            raise UsageError(
                f"a {type(self.dataset).__name__} has no length. Give SeededLoader a map-style "
                "dataset or an IterableDataset, or give the Trainer an iterable of batches."
            )
        if self.lengths is not None and (is_stream or len(self.lengths) != len(self.dataset)):
            raise UsageError("lengths needs a map-style dataset, and one number for each sample")

    def __len__(self) -> int:
        full, rest = divmod(len(self.dataset), self.batch_size or 1)
        return full + 1 if rest and not self.drop_last else full

    def __iter__(self) -> Iterator[Any]:
        """The first epoch under seed 0, for a look at the batches outside a Trainer."""
        with closing(open_source(self, seed=0, name="data")) as source:
            yield from source.preview()


def open_source(loader: Any, seed: int, name: str) -> Source:
    """The source that reads this kind of loader. `name` is "data" or "eval"."""
    if _is_standard(loader):
        kind = DatasetStream if isinstance(loader.dataset, IterableDataset) else IndexedSource
        return kind(loader, seed, name)
    if not isinstance(loader, Iterable) or isinstance(loader, str):
        remedy = "wrap it in SeededLoader(dataset, batch_size)"
        if not isinstance(loader, Dataset):
            remedy = "pass a SeededLoader, a DataLoader or an iterable of batches"
        raise UsageError(f"a {type(loader).__name__} is not a loader: {remedy}")
    return BatchStream(loader, seed, name)


def _is_standard(loader: Any) -> bool:
    """Whether the loader has no iteration of its own, so that its options say everything."""
    kind = type(loader)
    if isinstance(loader, DataLoader):
        own_methods = ("__iter__", "_get_iterator")
        return all(getattr(kind, name) is getattr(DataLoader, name) for name in own_methods)
    return isinstance(loader, SeededLoader) and kind.__iter__ is SeededLoader.__iter__


def is_data_of(loader: Any, eval_loader: Any) -> Callable[[Any], bool]:
    """A function that is true for these loaders, their samplers and collators, and their datasets.

    The Trainer may hold those too, but a module in them is not the Trainer's to move or to save.
    """
    found = places({"train": loader, "eval": eval_loader})
    ids = {
        id(value)
        for _, key, value in found
        if isinstance(value, Dataset | DataLoader | SeededLoader)
        or (key in ("dataset", "sampler", "collate_fn") and not isinstance(value, list | nn.Module))
    }
    return lambda value: id(value) in ids
