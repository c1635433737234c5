"""Copying and hashing many tensors at once, on all cores, while training waits."""

import gc
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from trainloop import sharded
from trainloop.hashing import content_hash

# Below this, handing a tensor to a thread costs more than it saves.
_LARGE_BYTES = 2 * 2**20


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


@contextmanager
def collector_paused() -> Iterator[None]:
    """For code that makes an object for each tensor, which sets off useless full collections."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def hashes(arrays: Iterable[Any], of_whole: bool = False) -> list[str]:
    """Of tensors or NumPy arrays. With `of_whole`, all processes gather each sharded one."""
    rows = [(one.detach() if isinstance(one, Tensor) else one,) for one in arrays]
    function = (lambda one: content_hash(sharded.whole(one))) if of_whole else content_hash
    return _map(function, count_cores(), rows)


@torch.no_grad()
def copy(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Fill the first tensor of each pair from the second. From a GPU, see `wait_for`."""
    own = [sharded.fitted(*pair) if sharded.is_sharded(pair[0]) else pair for pair in pairs]
    # Each copy already uses torch's own threads.
    _map(_copy_one, count_cores() // torch.get_num_threads(), own)


def _copy_one(target: Tensor, source: Tensor) -> None:
    target.copy_(source, non_blocking=source.is_cuda)


def wait_for(sources: Iterable[Tensor]) -> None:
    """Until the copies from these tensors are complete. It waits once for each GPU."""
    for device in {tensor.device for tensor in sources if tensor.is_cuda}:
        torch.cuda.synchronize(device)


def _map(
    function: Callable[..., Any], threads: int, rows: Sequence[tuple[Tensor, ...]]
) -> list[Any]:
    """Call `function` with each row. Large tensors go to threads, and the rest stay on this one."""
    if threads <= 1:
        return [function(*row) for row in rows]
    with ThreadPoolExecutor(threads, initializer=lambda: torch.set_grad_enabled(False)) as pool:
        started = {
            number: pool.submit(function, *row)
            for number, row in enumerate(rows)
            if all(map(_suits_a_thread, row))
        }
        small = {n: function(*row) for n, row in enumerate(rows) if n not in started}
        return [started[n].result() if n in started else small[n] for n in range(len(rows))]


def _suits_a_thread(tensor: Tensor) -> bool:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout is not torch.strided:
        return False
    # Another thread would lack this one's CUDA stream and inference mode.
    is_portable = tensor.is_cpu and not tensor.is_inference()
    return is_portable and tensor.nbytes >= _LARGE_BYTES
