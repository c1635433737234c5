"""A small PyTorch training loop that resumes bit for bit."""

import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if sys.platform == "win32":
    _is_command = os.path.basename(sys.argv[0]).startswith(("trainloop", "-m"))
    raise (SystemExit if _is_command else ImportError)(
        "trainloop needs Linux or macOS, so on Windows run it under WSL."
    )

from trainloop.config import TrainConfig
from trainloop.errors import Diverged, Interrupted, ResumeError, SaveError, UsageError

if TYPE_CHECKING:
    from trainloop import schedules
    from trainloop.checkpoint.weights import load_weights
    from trainloop.data.loader import SeededLoader
    from trainloop.parallel.processes import is_main
    from trainloop.rng import seed_everything
    from trainloop.state import RunState
    from trainloop.trainer import Trainer

__all__ = [
    "Diverged",
    "Interrupted",
    "ResumeError",
    "RunState",
    "SaveError",
    "SeededLoader",
    "TrainConfig",
    "Trainer",
    "UsageError",
    "is_main",
    "load_weights",
    "schedules",
    "seed_everything",
]

# Imported on first use, so that `--help` and `inspect` answer without waiting for torch.
_HOMES = {
    "RunState": "state",
    "SeededLoader": "data.loader",
    "Trainer": "trainer",
    "is_main": "parallel.processes",
    "load_weights": "checkpoint.weights",
    "seed_everything": "rng",
}


def __getattr__(name: str) -> Any:
    if name == "schedules":
        return import_module("trainloop.schedules")
    if name in _HOMES:
        return getattr(import_module(f"trainloop.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'trainloop' has no attribute {name!r}")
