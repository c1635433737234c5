"""Work on all of a model's tensors at once. Large ones go to cores that training is not using."""

import ctypes
import gc
import mmap
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from trainloop.hashing import content_hash
from trainloop.runtime import count_cores

# A huge page. Below this, handing a tensor to a thread also costs more than it saves.
_LARGE_BYTES = 2 * 2**20
# A few threads use up the memory's bandwidth.
_MAX_THREADS = 4


@contextmanager
def collector_paused() -> Iterator[None]:
    """Describing each tensor makes objects enough to set off full collections, but no cycles."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def prefer_huge_pages(tensor: Tensor) -> Tensor:
    """For a new tensor on the host: faulting in small pages is most of the first copy into it."""
    if sys.platform == "linux" and tensor.nbytes >= _LARGE_BYTES:
        page, offset = divmod(tensor.data_ptr(), mmap.PAGESIZE)
        start, size = ctypes.c_void_p(page * mmap.PAGESIZE), ctypes.c_size_t(offset + tensor.nbytes)
        ctypes.CDLL(None).madvise(start, size, mmap.MADV_HUGEPAGE)
    return tensor


def hashes(tensors: Iterable[Tensor]) -> list[str]:
    return _map(content_hash, count_cores(), [(tensor.detach(),) for tensor in tensors])


@torch.no_grad()
def copy(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Fill the first tensor of each pair from the second."""
    _map(Tensor.copy_, count_cores() // torch.get_num_threads(), list(pairs))


def _map(
    function: Callable[..., Any], threads: int, rows: Sequence[tuple[Tensor, ...]]
) -> list[Any]:
    pool_size = min(max(threads, 1), _MAX_THREADS)
    with ThreadPoolExecutor(pool_size, initializer=lambda: torch.set_grad_enabled(False)) as pool:
        started = {
            number: pool.submit(function, *row)
            for number, row in enumerate(rows)
            if threads > 1 and all(map(_suits_a_thread, row))
        }
        small = {n: function(*row) for n, row in enumerate(rows) if n not in started}
        return [started[n].result() if n in started else small[n] for n in range(len(rows))]


def _suits_a_thread(tensor: Tensor) -> bool:
    """Large, and free of what torch keeps for each thread: a stream, or inference mode."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    is_large = is_plain and tensor.nbytes >= _LARGE_BYTES
    return is_large and tensor.is_cpu and not tensor.is_inference()
