"""The process-wide switches that decide the bits of a result."""

import platform
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from trainloop.bulk import count_cores
from trainloop.config import TrainConfig
from trainloop.errors import UsageError
from trainloop.parallel import processes
from trainloop.reporting.console import say
from trainloop.rng import keep_globals
from trainloop.tracking import code

BY_BACKEND = "by the backend"
_MAX_COMPILED_SHAPES = 256
# How torch's errors and warnings name an operation that has no deterministic kernel.
_NOT_DETERMINISTIC = re.compile(
    r"(.+?) (does not have a deterministic|defaults to a non-deterministic)", re.DOTALL
)
_WAYS_ROUND = {
    "nll_loss2d": 'Compute the loss with reduction="none" and take its mean yourself',
    "adaptive_": "Pool with a fixed kernel, or leave out a pooling that keeps the size, as VGG's",
    "ctc_loss": "Compute the loss on the CPU, from log_probs.cpu()",
    "upsample_": 'Interpolate with mode="nearest"',
    "reflection_pad": "Pad with zeros",
}


def describe(config: TrainConfig, device: torch.device, libraries: Iterable[str]) -> dict:
    """Everything outside the settings that can change rounding."""
    hardware = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    versions = {name: code.version_of(name) for name in libraries}
    return {
        "processes": processes.size(),
        "sums": "in batch order" if config.ordered_sums or processes.size() == 1 else BY_BACKEND,
        "shard": bool(config.shard),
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
def exact_arithmetic(config: TrainConfig, device: torch.device) -> Iterator[None]:
    """Set the switches for a run, and leave the process as it was found."""
    with ExitStack() as stack:

        def switch(owner: Any, name: str, value: Any) -> None:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        if device.type == "cuda":  # each thread has a current GPU, and only that one is seeded
            stack.enter_context(torch.cuda.device(device))
        stack.enter_context(keep_globals())
        matmul = torch.backends.cuda.matmul
        if config.precision == "tf32" and matmul.fp32_precision != "tf32":
            stack.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
            # The older switch sets both, and torch refuses to go on where the two disagree.
            stack.callback(setattr, matmul, "allow_tf32", False)
            matmul.allow_tf32 = True
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        if config.deterministic:
            stack.callback(
                torch.use_deterministic_algorithms,
                torch.are_deterministic_algorithms_enabled(),
                warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
            )
            torch.use_deterministic_algorithms(True, warn_only=config.deterministic == "warn")
            switch(warnings, "showwarning", _noting_operations(warnings.showwarning))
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
            if not (match := _NOT_DETERMINISTIC.match(str(error))):
                raise
            raise UsageError(
                f"{match[1]} has no deterministic kernel. {_way_round(match[1])}, or set "
                "train.deterministic=warn and accept that its rounding differs between runs."
            ) from error


def _way_round(operation: str) -> str:
    found = (way for word, way in _WAYS_ROUND.items() if word in operation)
    return next(found, "Use another operation")


def _noting_operations(show_other: Callable[..., None]) -> Callable[..., None]:
    """A `showwarning` that names each operation without a deterministic kernel, once."""
    named = set()

    def show(message: Any, *args: Any, **kwargs: Any) -> None:
        if not (match := _NOT_DETERMINISTIC.match(str(message))):
            show_other(message, *args, **kwargs)
        elif match[1] not in named:
            named.add(match[1])
            say(f"Note: {match[1]} is not deterministic, so rounding may differ between runs.")

    return show
