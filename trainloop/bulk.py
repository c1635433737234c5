"""Hashes and copies many tensors, the large ones on cores that training is not using."""

import mmap
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from trainloop.hashing import content_hash
from trainloop.runtime import count_cores

# Below this, handing a tensor to a thread costs more than it saves.
_LARGE_BYTES = 2 * 2**20
# A few threads use up the memory's bandwidth.
_MAX_THREADS = 4


def allocate(size: int) -> mmap.mmap:
    """On huge pages, where the system has them: faulting in small ones is most of a first copy."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def view_into(memory: mmap.mmap, start: int, like: Tensor) -> Tensor:
    if not (count := like.numel()):  # which frombuffer refuses
        return torch.empty(like.shape, dtype=like.dtype)
    return torch.frombuffer(memory, dtype=like.dtype, count=count, offset=start).view(like.shape)


def empty_like(tensor: Tensor) -> Tensor:
    """For a contiguous tensor on the host."""
    if tensor.nbytes < _LARGE_BYTES:
        return torch.empty_like(tensor)
    return view_into(allocate(tensor.nbytes), 0, like=tensor)


def hashes(tensors: Iterable[Tensor]) -> list[str]:
    return _map(content_hash, count_cores(), [(tensor.detach(),) for tensor in tensors])


def copy(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Fill each first tensor from the second. Detach them: `no_grad` holds for one thread only."""
    _map(Tensor.copy_, count_cores() // torch.get_num_threads(), list(pairs))


def _map(
    function: Callable[..., Any], threads: int, rows: Sequence[tuple[Tensor, ...]]
) -> list[Any]:
    with ThreadPoolExecutor(min(max(threads, 1), _MAX_THREADS)) as pool:
        started = {
            number: pool.submit(function, *row)
            for number, row in enumerate(rows)
            if threads > 1 and all(map(_is_large_on_host, row))
        }
        small = {n: function(*row) for n, row in enumerate(rows) if n not in started}
        return [started[n].result() if n in started else small[n] for n in range(len(rows))]


def _is_large_on_host(tensor: Tensor) -> bool:
    # Another thread has another current device and stream.
    return tensor.numel() * tensor.itemsize >= _LARGE_BYTES and tensor.is_cpu
