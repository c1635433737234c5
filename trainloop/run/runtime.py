"""The device, and the process-wide switches that decide the bits of a result."""

import os
import platform
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from trainloop.bulk import count_cores
from trainloop.config import TrainConfig
from trainloop.errors import UsageError
from trainloop.parallel import processes
from trainloop.rng import keep_globals
from trainloop.tracking import code

_MAX_COMPILED_SHAPES = 256


def pick_device(name: str) -> torch.device:
    present = {
        "cuda": torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available() and processes.size() == 1,
        "cpu": True,
    }
    choices = [kind for kind in present if present[kind]]
    kind, _, index = (choices[0] if name == "auto" else name.lower()).partition(":")
    if kind not in choices or (index and not index.isdigit()):
        raise UsageError(f"train.device is {name!r}, but this machine has {', '.join(choices)}")
    if kind != "cuda":
        return torch.device(kind)
    # cuBLAS reads this once, at its first call.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    number = int(index or os.getenv("LOCAL_RANK") or torch.cuda.current_device())
    if number >= (count := torch.cuda.device_count()):
        raise UsageError(f"train.device asks for GPU {number}, but this machine has {count}")
    torch.cuda.set_device(number)
    return torch.device("cuda", number)


def describe(config: TrainConfig, device: torch.device, libraries: Iterable[str]) -> dict:
    """Everything outside the settings that can change rounding."""
    hardware = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    versions = {name: code.version_of(name) for name in libraries}
    return {
        "processes": processes.size(),
        "threads": torch.get_num_threads(),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "cpu": hardware,
        "compile": config.compile,
        "deterministic": config.deterministic,
        "tf32": torch.backends.cuda.matmul.fp32_precision == "tf32",
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        **{name: version for name, version in sorted(versions.items()) if version},
    }


def adopt_thread_count(saved: int) -> None:
    """The thread count changes the bits of sums, so use the saved one where the cores allow."""
    if saved <= max(count_cores(), torch.get_num_threads()):
        torch.set_num_threads(saved)


@contextmanager
def exact_arithmetic(config: TrainConfig) -> Iterator[None]:
    """Set the switches for a run, and leave the process as it was found."""
    with ExitStack() as stack:

        def switch(owner: Any, name: str, value: Any) -> None:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        stack.enter_context(keep_globals())
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        if config.deterministic:
            stack.callback(
                torch.use_deterministic_algorithms,
                torch.are_deterministic_algorithms_enabled(),
                warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
            )
            torch.use_deterministic_algorithms(True)
            # Filling new tensors only shows bugs, and costs a pass over each.
            switch(torch.utils.deterministic, "fill_uninitialized_memory", False)
            switch(torch.backends.cudnn, "benchmark", False)
            # A kernel must depend on its shapes alone, not on the shapes that came before it.
            dynamo = torch._dynamo.config
            switch(dynamo, "automatic_dynamic_shapes", False)
            switch(dynamo, "recompile_limit", _MAX_COMPILED_SHAPES)
            switch(dynamo, "accumulated_recompile_limit", 16 * _MAX_COMPILED_SHAPES)
            switch(dynamo, "fail_on_recompile_limit_hit", True)
        try:
            yield
        except torch._dynamo.exc.FailOnRecompileLimitHit as error:
            raise UsageError(
                f"the compiled model met more than {_MAX_COMPILED_SHAPES} shapes. Pad batches to "
                "a few sizes, or set train.deterministic=false to let shapes share a kernel."
            ) from error
        except RuntimeError as error:
            if "use_deterministic_algorithms" not in str(error):
                raise
            raise UsageError(
                f"{str(error).split()[0]} has no deterministic kernel. Use another operation, or "
                "set train.deterministic=false and accept that rounding differs between runs."
            ) from error
