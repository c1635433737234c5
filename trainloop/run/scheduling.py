"""When each kind of scheduler is stepped, and with what."""

from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from trainloop.config import TrainConfig
from trainloop.run import scores
from trainloop.state import RunState


def advance(scheduler: Any, interval: str, config: TrainConfig, state: RunState) -> None:
    """Call it at the end of each "step" and each "epoch", before `state` has counted that."""
    if scheduler is None or isinstance(scheduler, ReduceLROnPlateau):
        return
    if not _is_timms(scheduler):
        if interval == config.scheduler_interval:
            if isinstance(scheduler, LRScheduler):
                # After a skipped first step, torch would warn that the scheduler comes first.
                scheduler.optimizer._opt_called = True  # type: ignore[attr-defined]
            scheduler.step()
    # timm's are told of both, with their numbers, and each heeds the one that it counts in.
    elif interval == "step":
        scheduler.step_update(state.step + 1)
    elif config.monitor and state.metrics:
        scheduler.step(state.epoch + 1, scores.monitored(state.metrics, config.monitor))
    else:
        scheduler.step(state.epoch + 1)


def plateau_in(scheduler: Any) -> ReduceLROnPlateau | None:
    """The scheduler that follows a metric: this one, or the one that timm's has wrapped."""
    inner = getattr(scheduler, "lr_scheduler", None) if _is_timms(scheduler) else scheduler
    return inner if isinstance(inner, ReduceLROnPlateau) else None


def _is_timms(scheduler: Any) -> bool:
    return hasattr(scheduler, "step_update") and hasattr(scheduler, "t_in_epochs")
