"""The loader whose order is a function of the seed and the epoch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from torch.utils.data import IterableDataset

from trainloop.errors import UsageError


@dataclass(eq=False)
class SeededLoader:
    """Takes `DataLoader`'s arguments. A Trainer gives it the run's seed.

    `drop_last` also drops an epoch's short last update. With `lengths`, one per sample, batches
    hold samples of similar length. An `IterableDataset` keeps its own order.
    """

    dataset: Any = field(repr=False)
    batch_size: int | None
    _: KW_ONLY
    shuffle: bool = True
    lengths: Sequence[int] | None = field(default=None, repr=False)
    collate_fn: Callable[[Any], Any] | None = None
    drop_last: bool = False
    num_workers: int = 0
    persistent_workers: bool = False
    prefetch_factor: int | None = None
    pin_memory: bool = False
    timeout: float = 0
    worker_init_fn: Callable[[int], None] | None = None
    multiprocessing_context: Any = None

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
        return full + (rest > 0 and not self.drop_last)

    def __iter__(self) -> Iterator[Any]:
        """The first epoch under seed 0, for a look at the batches outside a Trainer."""
        from trainloop.data.opening import open_source  # which imports this module

        with closing(open_source(self, seed=0, name="data")) as source:
            yield from source.preview()
