"""Turns the Trainer's arguments into a model, an optimizer and a scheduler."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from trainloop.checkpoint.optimizers import set_groups
from trainloop.config import TrainConfig
from trainloop.errors import UsageError
from trainloop.replicas import refuse_sharded
from trainloop.reporting.console import say


def prepare_model(model: nn.Module, device: torch.device) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise UsageError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, nn.parallel.DistributedDataParallel):
        model = model.module  # the Trainer keeps the processes in step itself
    refuse_sharded("model", model)
    pinned = [
        name
        for name, layer in model.named_modules()
        if not layer.training and getattr(layer, "track_running_stats", False)
    ]
    if pinned:
        say(
            f"Note: model.train() lets {len(pinned)} normalisation layers ({pinned[0]}, ...) update"
            " their statistics again. To pin them, call .eval() on them after building the Trainer."
        )
    return model.to(device).train()


def build_optimizer(optimizer: Optimizer | Callable[..., Optimizer], model: nn.Module) -> Optimizer:
    if isinstance(optimizer, Optimizer):
        return optimizer
    if "model" in inspect.signature(optimizer).parameters:
        return optimizer(model=model)
    return optimizer(model.parameters())


class SchedulerFactory:
    """Builds a scheduler, and builds it anew if the run's length turns out to be another."""

    def __init__(self, build: Callable[..., Any], optimizer: Optimizer) -> None:
        self._build, self._optimizer = build, optimizer
        self._untouched_groups = [dict(group) for group in optimizer.param_groups]
        parameters = list(inspect.signature(build).parameters.values())[1:]
        variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
        self._length_argument = next(
            (
                p.name
                for p in parameters
                if (p.default is p.empty and p.kind not in variadic)
                or (p.name == "total_steps" and p.default is None)
            ),
            None,
        )
        self._built: Any = None
        self._length: int | None = None

    def is_stale(self, scheduler: Any, length: int | None) -> bool:
        return scheduler is self._built and length != self._length

    def __call__(self, length: int | None) -> Any:
        if self._built is not None:
            added = self._optimizer.param_groups[len(self._untouched_groups) :]
            set_groups(self._optimizer, [*map(dict, (*self._untouched_groups, *added))])
        if self._length_argument is None:
            return self._build(self._optimizer)
        if length is None:
            raise UsageError(
                "the scheduler needs the run's length, which cannot be known because the loader "
                "has no length. Set train.max_steps."
            )
        self._built = self._build(self._optimizer, **{self._length_argument: length})
        self._length = length
        return self._built


def check_scheduler(scheduler: Any, config: TrainConfig) -> None:
    if isinstance(scheduler, ReduceLROnPlateau):
        if not config.monitor:
            raise UsageError("ReduceLROnPlateau needs train.monitor, the metric to follow")
        if scheduler.mode != config.monitor_mode:
            raise UsageError(
                f"ReduceLROnPlateau's mode is {scheduler.mode!r} and train.monitor_mode is "
                f"{config.monitor_mode!r}. Give both the same value."
            )
