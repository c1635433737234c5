"""What the processes of a run say to each other. With one process, all of it is a no-op.

These small messages go through a gloo group on the host, so they never wait for a device.
"""

import atexit
import gc
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from trainloop.errors import Interrupted, ProcessFailed, TrainloopError

T = TypeVar("T")
# Each block of `sharing_failure` has a key of its own in the store.
_failure_keys = itertools.count()
_host_group: Any = None
# Set by `join`, since each step asks for it several times.
_size = 0
# Whether the processes have left their last `sharing_failure` together, and with no error.
_are_in_step = False
# See `meet_with`.
_meeting: Callable[[bool], None] | None = None


def rank() -> int:
    if size() == 1:
        return 0
    return dist.get_rank() if dist.is_initialized() else int(os.getenv("RANK", 0))


def size() -> int:
    return _size or _count_processes()


def _count_processes() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.getenv("WORLD_SIZE", 1))


def is_main() -> bool:
    """Whether this is the process that prints and writes."""
    return rank() == 0


def join() -> None:
    """Connect to the other processes that torchrun started."""
    global _host_group, _size
    _size = _count_processes()
    if _size == 1 or (_host_group is not None and dist.is_initialized()):
        return
    if not dist.is_initialized():
        store, own_rank, processes = next(dist.rendezvous("env://"))
        # On one node, torchrun's store outlives a restart and still holds the addresses of the dead
        # processes. So each restart gets keys of its own.
        if os.getenv("LOCAL_WORLD_SIZE") == str(processes):
            store = dist.PrefixStore(os.getenv("TORCHELASTIC_RESTART_COUNT", "0"), store)
        _start_group(store, own_rank, processes)
    _host_group = new_host_group()


def join_alone() -> None:
    """FSDP2 needs a group, even of one process."""
    if not dist.is_initialized():
        _start_group(dist.HashStore(), 0, 1)


def _start_group(store: dist.Store, own_rank: int, count: int) -> None:
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, store=store, rank=own_rank, world_size=count)
    atexit.register(_leave)


def new_host_group() -> Any:
    """Each thread needs its own, or their messages would mix."""
    meet()
    return dist.new_group(backend="gloo", timeout=_users_timeout())


def _users_timeout() -> timedelta | None:
    """That of `init_process_group`, which a new group does not inherit."""
    world: Any = dist.group.WORLD
    options = (getattr(world._get_backend(one), "options", None) for one in world._device_types)
    return max((one._timeout for one in options if one), default=None)


def _leave() -> None:
    global _host_group
    is_clean = _are_in_step and not hasattr(sys, "last_value")  # which an uncaught error sets
    if is_clean and dist.is_initialized():
        with suppress(RuntimeError, TrainloopError):  # another process may have failed since
            meet()
    _host_group = None
    gc.collect()  # a group that is still referenced at exit can abort the process
    if not dist.is_initialized():
        return
    # NCCL's teardown waits for the other processes, which may be waiting for this one.
    if is_clean or size() == 1:
        dist.destroy_process_group()
    else:
        dist.distributed_c10d._abort_process_group()


def meet_with(wait: Callable[[bool], None] | None) -> None:
    """Call `wait` before each message. A sharded process may need this one's rows to get there."""
    global _meeting
    _meeting = wait


def meet(is_in_users_code: bool = False) -> None:
    if _meeting:
        _meeting(is_in_users_code)


def exchange(values: Sequence[float]) -> Sequence[Sequence[float]]:
    """Every process's numbers, in rank order. All must give equally many."""
    return start_exchange(values)()


def start_exchange(values: Sequence[float]) -> Callable[[], Sequence[Sequence[float]]]:
    """Like `exchange`, but it returns at once, with a function that waits for the result."""
    if size() == 1:
        return lambda: [values]
    meet()
    return start_exchange_now(values)


def start_exchange_now(values: Sequence[float]) -> Callable[[], list[list[float]]]:
    """Without a meeting first."""
    # An all-to-all takes one trip over the network. gloo's all-reduce takes several.
    own = torch.from_numpy(np.tile(np.array(values, np.float64), (size(), 1)))
    rows = torch.empty_like(own)
    work = dist.all_to_all_single(rows, own, group=_host_group, async_op=True)

    def wait() -> list[list[float]]:
        work.wait()
        return rows.tolist()

    return wait


def total(counts: Sequence[float]) -> Sequence[float]:
    """Element-wise sums over all processes."""
    return counts if size() == 1 else list(map(sum, zip(*exchange(counts), strict=True)))


def start_sharing_rows(rows: Tensor) -> list[Any]:
    """Each process has filled its own row, and gets the others. Returns the works to wait for."""
    if rows.is_cpu:  # gloo's all-gather goes through a further buffer, and takes twice as long
        return [dist.broadcast(row, source, async_op=True) for source, row in enumerate(rows)]
    gather_into = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return [gather_into(rows.view(-1), rows[rank()], async_op=True)]


def start_dealing_back(
    own: Mapping[int, Tensor], rounds: int, device: torch.device
) -> Callable[[], Tensor]:
    """Each process's number for each round, or else 0, in the order that batches are dealt in.

    They stay on the device, in float64, and the host does not wait for that.
    """
    sent = torch.zeros(size(), rounds, dtype=torch.float64, device=device)
    for index, number in own.items():
        sent[:, index] = number.reshape(())
    if size() == 1:
        return sent.flatten
    meet()
    received = torch.empty_like(sent)
    work = dist.all_to_all_single(received, sent, async_op=True)

    def wait() -> Tensor:
        work.wait()
        return received.T.flatten()

    return wait


def broadcast(tensor: Tensor) -> None:
    """Fill it with the main process's."""
    meet()
    dist.broadcast(tensor, 0, group=_host_group if tensor.is_cpu else None)


def gather(value: T) -> list[T]:
    """Every process's value, in rank order."""
    if size() == 1:
        return [value]
    meet()
    return gather_in(_host_group, value)


def gather_in(group: Any, value: T) -> list[T]:
    values: list[Any] = [None] * size()
    dist.all_gather_object(values, value, group=group)
    return values


def differs(value: Any) -> bool:
    """Whether any process has another value."""
    return any(other != value for other in gather(value))


def on_main(function: Callable[[], T]) -> T:
    """Run `function` on the main process, and give all processes its result or refusal."""
    if size() == 1:
        return function()
    try:
        outcome = function() if is_main() else None
    except TrainloopError as error:
        gather(error)
        raise
    outcome = gather(outcome)[0]
    if isinstance(outcome, TrainloopError):
        raise outcome
    return outcome  # type: ignore[return-value]


@contextmanager
def sharing_failure() -> Iterator[None]:
    """When one process fails, the others see only a lost connection. Give them its error."""
    global _are_in_step
    if size() == 1:
        yield
        return
    store = dist.distributed_c10d._get_default_store()
    key = f"trainloop/failure/{next(_failure_keys)}"
    _are_in_step = False
    try:
        yield
        _are_in_step = True
    except Interrupted:
        raise
    except BaseException as error:
        first = own = f"process {rank()} failed: {type(error).__name__}: {error}"
        with suppress(dist.DistError):  # the store may have gone with the failed process
            first = store.compare_set(key, "", own).decode()
        if first != own and isinstance(error, RuntimeError):
            raise ProcessFailed(first) from None
        raise
