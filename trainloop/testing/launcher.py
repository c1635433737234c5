"""Runs a stretch of training in this process or in fresh ones."""

import contextlib
import io
import json
import multiprocessing
import os
import pickle
import socket
import traceback
from collections.abc import Callable
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from trainloop.errors import TrainloopError
from trainloop.testing.differences import Trace


def run(
    build: Callable[[], Any], folder: Path, stop: int | None, shorten: bool, processes: int | None
) -> list[Trace]:
    """One trace for each of so many fresh processes. None runs the stretch in this process."""
    job = build, folder, stop, shorten
    traces = [_quietly(*job)] if processes is None else _spawn(job, folder, processes)
    for line in (folder / "metrics.jsonl").read_text(encoding="utf-8").splitlines():
        row = json.loads(line)
        traces[0].rows.append({key: row[key] for key in row if not key.startswith("time/")})
    return traces


def _quietly(*job: Any) -> Trace:
    # Late, since these import torch.
    from trainloop.run.limits import LIMIT_NOTE
    from trainloop.testing.trace import run_stretch

    with contextlib.redirect_stdout(io.StringIO()) as output:
        trace = run_stretch(*job)
    trace.limits = [line for line in output.getvalue().splitlines() if line.startswith(LIMIT_NOTE)]
    return trace


def _child(job: tuple, result: Path, environment: dict[str, str], start_method: str | None) -> None:
    os.environ.update(environment)
    multiprocessing.set_start_method(start_method, force=True)  # for the loader's workers
    try:
        outcome: Any = _quietly(*job)
    except TrainloopError as error:
        outcome = error
    except Exception:
        outcome = TrainloopError(f"the run failed:\n{traceback.format_exc()}")
    result.write_bytes(pickle.dumps(outcome))


def _spawn(job: tuple, folder: Path, count: int) -> list[Trace]:
    try:
        pickle.dumps(job)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(
            "a fresh process must be able to import `build`: define it at the top level of a "
            "module, or pass fresh_processes=False"
        ) from error
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": count}
    if count > 1:  # as torchrun does
        shared["OMP_NUM_THREADS"] = os.getenv("OMP_NUM_THREADS", 1)
    results = [folder.with_name(f"{folder.name}.{rank}.trace") for rank in range(count)]
    start_method = multiprocessing.get_start_method(allow_none=True)
    running: dict[Any, Any] = {}
    try:
        for rank, result in enumerate(results):
            result.unlink(missing_ok=True)
            own = shared | {"RANK": rank, "LOCAL_RANK": rank} if count > 1 else {}
            arguments = job, result, {name: str(value) for name, value in own.items()}, start_method
            child = multiprocessing.get_context("spawn").Process(target=_child, args=arguments)
            child.start()
            running[child.sentinel] = child, result
        while running:
            child, result = running.pop(wait(running)[0])
            child.join()
            if not result.exists():
                raise TrainloopError(f"a process ended with exit status {child.exitcode}")
            if isinstance(outcome := pickle.loads(result.read_bytes()), Exception):
                raise outcome
    finally:
        for child, _ in running.values():
            child.kill()
            child.join()
    return [pickle.loads(result.read_bytes()) for result in results]
