"""Builds the optimizer and the scheduler where the user has given a callable for them."""

import inspect
import re
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from trainloop.config import TrainConfig
from trainloop.data.source import Source
from trainloop.errors import UsageError
from trainloop.parallel import processes
from trainloop.run.plan import run_length
from trainloop.tracking import code
from trainloop.tracking.optimizers import is_optimizer, set_groups

# What torch, transformers, timm and others call a schedule's length.
LENGTH_NAME = re.compile(
    r"total|training_steps|length|^(num_|n_|max_)?(step|iter|epoch|update)s?$|^T_max$|^t_initial$"
)
# A user's own callable may call it anything else too, but not one of these.
_OTHER_NAME = re.compile(r"(.*_)?(gamma|factor|rate|ratio|lr|decay|step_size|milestones)|.*warm.*")


def build_optimizer(optimizer: Any, model: nn.Module) -> Optimizer:
    if is_optimizer(optimizer):
        return optimizer
    if "model" in inspect.signature(optimizer).parameters:
        return optimizer(model=model)
    return optimizer(model.parameters())


class SchedulerFactory:
    """Gives a scheduler whose length is the run's. One that is already built is passed through.

    A subclass expects its scheduler in `__init__`, when the run's length is only a guess: the
    checkpoint may have another `batches_per_step`, or each process a shard of its own. So the
    scheduler is built then, and built again if the plan shows that the guess was wrong.
    """

    def __init__(self, given: Any, optimizer: Optimizer) -> None:
        self._given, self._optimizer = given, optimizer
        self._is_callable = isinstance(given, type) or (
            callable(given) and not hasattr(given, "step")
        )
        self._length_argument = _find_length_argument(given) if self._is_callable else None
        # Building a scheduler changes the groups: a warm-up sets their rates to 0.
        groups = optimizer.param_groups if self._length_argument else []
        self._untouched_groups = [dict(group) for group in groups]
        self._built: Any = None
        self._length: int | None = None

    def build(self, config: TrainConfig, data: Source) -> Any:
        if not self._is_callable:
            return self._given
        if self._length_argument is None:
            return self._given(self._optimizer)
        batches_per_step = config.batches_per_step or processes.size()
        return self._build_for(self._length_of(config, data, batches_per_step))

    def fit_to(
        self, config: TrainConfig, data: Source, batches_per_step: int, scheduler: Any
    ) -> Any:
        """The scheduler to use in place of this one. One that the user has put there stays."""
        if self._built is None or scheduler is not self._built:
            return scheduler
        if (length := self._length_of(config, data, batches_per_step)) == self._length:
            return scheduler
        added = self._optimizer.param_groups[len(self._untouched_groups) :]
        set_groups(self._optimizer, [dict(group) for group in (*self._untouched_groups, *added)])
        return self._build_for(length)

    def _length_of(self, config: TrainConfig, data: Source, batches_per_step: int) -> int | None:
        unit = config.scheduler_interval
        if in_epochs := inspect.signature(self._given).parameters.get("t_in_epochs"):  # timm's
            unit = "epoch" if in_epochs.default else "step"
        return run_length(config, data, batches_per_step, unit)

    def _build_for(self, length: int | None) -> Any:
        assert self._length_argument is not None
        if length is None:
            raise UsageError(
                "the scheduler needs the run's length, which cannot be known because the loader "
                "has no length. Set train.max_steps."
            )
        self._built = self._given(self._optimizer, **{self._length_argument: length})
        self._length = length
        return self._built


def _find_length_argument(build: Callable[..., Any]) -> str | None:
    """The first argument after the optimizer that has no value yet."""
    for parameter in list(inspect.signature(build).parameters.values())[1:]:
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if parameter.default is parameter.empty and not is_variadic:
            _check_is_length(build, parameter.name)
            return parameter.name
        if parameter.name == "total_steps" and parameter.default is None:  # as in OneCycleLR
            return parameter.name
    return None


def _check_is_length(build: Any, name: str) -> None:
    build = getattr(build, "func", build)
    if LENGTH_NAME.search(name) or (code.is_users(build) and not _OTHER_NAME.fullmatch(name)):
        return
    own = getattr(build, "__name__", type(build).__name__)
    raise UsageError(
        f"the scheduler {own} needs `{name}`, and trainloop supplies only the run's length. Give "
        f"it a value, as in functools.partial({own}, {name}=...), or pass a function of "
        "(optimizer, total_steps) that builds the scheduler."
    )
