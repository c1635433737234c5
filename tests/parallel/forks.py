"""Several processes as forks of this one, which spares each the import of torch."""

import faulthandler
import gc
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
import traceback
from contextlib import redirect_stdout
from functools import cache
from multiprocessing.connection import wait

import pytest
import torch.distributed as dist

from tests.checkpoint.servers import free_port
from tests.support import DEVICE, build
from trainloop.parallel import processes


def on(count, job, seconds=60, may_fail=False, timeout=None):
    """What `job` returns on each of so many processes. The first error is raised.

    With `may_fail`, a process gives its error instead, or None if it was killed.
    """
    if DEVICE == "cuda":
        pytest.skip("CUDA does not survive a fork")
    assert not dist.is_initialized(), "a sharded run must be in a fork, even on one process"
    _warm_up()
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": count}
    shared["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    children, outcomes = {}, {}
    for rank in range(count):
        ours, theirs = multiprocessing.Pipe()
        child = multiprocessing.Process(
            target=_run, args=(job, shared | {"RANK": rank}, theirs, timeout)
        )
        child.start()
        theirs.close()
        children[ours] = rank, child
    try:
        while waiting := [pipe for pipe in children if children[pipe][0] not in outcomes]:
            if not (ready := wait(waiting, seconds)):
                for pipe in waiting:
                    os.kill(children[pipe][1].pid, signal.SIGUSR2)
                    time.sleep(0.1)
                pytest.fail("the processes hang where their stacks show")
            try:
                outcome = ready[0].recv()
            except EOFError:
                assert may_fail, "a process has died"
                outcome = None
            if isinstance(outcome, BaseException) and not may_fail:
                raise outcome
            outcomes[children[ready[0]][0]] = outcome
    finally:
        for _, child in children.values():
            child.kill()
            child.join()
    return [outcomes[rank] for rank in range(count)]


@cache
def _warm_up():
    """Import here what each fork would."""
    import trainloop.parallel.shards  # noqa: F401

    with tempfile.TemporaryDirectory() as folder, redirect_stdout(None):
        build(checkpoint_dir=folder, max_steps=1).fit()


def _run(job, environment, pipe, timeout):
    os.environ.update({name: str(value) for name, value in environment.items()})
    gc.freeze()  # or each collection would copy all that the tests have imported
    faulthandler.register(signal.SIGUSR2, sys.__stderr__)
    try:
        if timeout:
            dist.init_process_group("gloo", timeout=timeout)
        processes.join()
        outcome = job()
        processes.gather(None)
    except BaseException as error:
        outcome = error
        error.add_note("".join(traceback.format_tb(error.__traceback__)[-6:]))
    sys.stdout.flush()
    pipe.send(outcome)
