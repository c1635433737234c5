"""Worker processes that survive the signal meant for the whole job, and never outlive it."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info
from torch.utils.data._utils.pin_memory import pin_memory

from trainloop.errors import STOP_SIGNALS


@dataclass
class WorkerInit:
    """Makes a new worker ignore the stop signals and end with its parent. Then runs `own_init`."""

    own_init: Callable[[int], None] | None
    # Worker 0 acts as this one, so that a resumed stream goes on with the worker whose turn it is.
    first_worker: int | None = None

    def __call__(self, worker: int) -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        threading.Thread(target=_exit_with_parent, daemon=True).start()
        if self.first_worker is not None:
            # User code expects its own dataset here, not trainloop's wrapper. The info is frozen.
            info: Any = get_worker_info()
            acting = (worker + self.first_worker) % info.num_workers
            object.__setattr__(info, "dataset", info.dataset.dataset)
            object.__setattr__(info, "seed", info.seed - worker + acting)
            object.__setattr__(info, "id", acting)
            worker = acting
        if self.own_init:
            self.own_init(worker)


def _exit_with_parent() -> None:
    # torch watches the parent's pid, but under a fork server the parent is that server.
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


@contextmanager
def signals_held() -> Iterator[None]:
    """A worker started in here cannot be killed before it has had time to ignore the signals."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def on_one_thread(function: Callable[..., Any], *args: Any) -> Any:
    """Load as a worker would: the thread count changes the bits of a large sum."""
    if (threads := torch.get_num_threads()) == 1:
        return function(*args)
    torch.set_num_threads(1)
    try:
        return function(*args)
    finally:
        torch.set_num_threads(threads)


def pinned(batch: Any, options: Any) -> Any:
    """What `pin_memory` asks for, where there is no worker whose `DataLoader` would do it."""
    is_due = options.pin_memory and not options.num_workers and torch.cuda.is_available()
    return pin_memory(batch) if is_due else batch


def _unchanged(item: Any) -> Any:
    return item


def worker_loader(
    options: Any,
    wrapper: Any,
    *,
    seed: int,
    tasks: Iterable[Any] | None = None,
    first_worker: int = 0,
    **overrides: Any,
) -> DataLoader:
    """Workers set up as the user's loader `options` asks, running a `wrapper` of its dataset."""
    names = ("num_workers", "prefetch_factor", "pin_memory", "timeout", "multiprocessing_context")
    return DataLoader(
        wrapper,
        batch_size=None,
        sampler=tasks,
        collate_fn=_unchanged,
        worker_init_fn=WorkerInit(options.worker_init_fn, first_worker),
        generator=torch.Generator().manual_seed(seed),
        **{name: getattr(options, name) for name in names} | overrides,
    )


def start(loader: Iterable[Any]) -> Iterator[Any]:
    with signals_held():
        return iter(loader)


def stop(iterator: Any) -> None:
    """End a DataLoader iterator's workers, which ignore the SIGTERM that torch would send."""
    if processes := getattr(iterator, "_workers", None):
        iterator._shutdown_workers()
        for process in processes:
            process.kill()
            process.join()


@contextmanager
def adopting(loaders: list[DataLoader], until: ExitStack) -> Iterator[None]:
    """Treat the workers that these loaders start in here as trainloop's own."""
    loaders = [loader for loader in loaders if loader.num_workers]
    own_inits = [loader.worker_init_fn for loader in loaders]
    for loader in loaders:
        _drop_persistent_workers(loader)
        until.callback(_drop_persistent_workers, loader)
        loader.worker_init_fn = WorkerInit(loader.worker_init_fn)
    try:
        with signals_held() if loaders else nullcontext():
            yield
    finally:
        for loader, own_init in zip(loaders, own_inits, strict=True):
            loader.worker_init_fn = own_init


def _drop_persistent_workers(loader: DataLoader) -> None:
    # They are never reseeded, so a replayed epoch would depend on the epochs before it.
    stop(loader._iterator)
    loader._iterator = None
