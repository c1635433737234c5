"""Chooses the source for a loader."""

from collections.abc import Iterable
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset

from trainloop.data.indexed import IndexedSource
from trainloop.data.loader import SeededLoader
from trainloop.data.source import Source
from trainloop.data.streams import BatchStream, DatasetStream
from trainloop.errors import UsageError


def open_source(loader: Any, seed: int, name: str) -> Source:
    """`name` is "data" for training, and "eval" for evaluation."""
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
    """Whether the loader's options say all that there is to say about its batches."""
    kind = type(loader)
    if isinstance(loader, DataLoader):
        own_methods = ("__iter__", "_get_iterator")
        return all(getattr(kind, name) is getattr(DataLoader, name) for name in own_methods)
    return isinstance(loader, SeededLoader) and kind.__iter__ is SeededLoader.__iter__
