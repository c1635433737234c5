"""Set-ups that cannot work, named before they cost any training."""

from typing import Any

from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from trainloop.config import TrainConfig
from trainloop.data.source import Source
from trainloop.errors import UsageError
from trainloop.parallel import processes
from trainloop.reporting.console import say
from trainloop.run.plan import Plan
from trainloop.run.update import LossScaler
from trainloop.tracking.parts import Parts


def check_model(model: Any) -> None:
    """It is about to be put in training mode, which may undo what its owner has set."""
    if not isinstance(model, nn.Module):
        raise UsageError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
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


def check_setup(config: TrainConfig, scaler: Any, scheduler: Any, eval_loader: Any) -> None:
    if not isinstance(scaler, LossScaler | None):
        raise UsageError('self.scaler is trainloop\'s own: remove yours, and set precision="fp16"')
    if config.monitor and eval_loader is None:
        raise UsageError("train.monitor needs an eval_loader")
    if isinstance(scheduler, ReduceLROnPlateau):
        if not config.monitor:
            raise UsageError("ReduceLROnPlateau needs train.monitor, the metric to follow")
        if scheduler.mode != config.monitor_mode:
            raise UsageError(
                f"ReduceLROnPlateau's mode is {scheduler.mode!r} and train.monitor_mode is "
                f"{config.monitor_mode!r}. Give both the same value."
            )


def check_batches_per_process(
    plan: Plan, data: Source, parts: Parts, has_custom_step: bool
) -> None:
    """See that the batches of every update can be dealt out to the processes."""
    count, size = processes.size(), plan.batches_per_step
    if count == 1:
        return
    problem = "train.batches_per_step counts over all processes, so it must be"
    if data.shards_itself and size % count:
        raise UsageError(f"{problem} a multiple of {count}, not {size}")
    # A run that has begun keeps its size on more processes, and leaves some of them idle.
    if size < count and plan.is_first_start:
        raise UsageError(f"{problem} at least {count}, not {size}")

    sizes = [size] if data.drop_last else [size, _size_of_last_update(data, size)]
    layers = (layer for module in parts.modules.values() for layer in module.modules())
    if any(isinstance(layer, nn.SyncBatchNorm) for layer in layers):
        # It waits for all processes in each forward pass, so each needs as many batches.
        culprit, is_uneven = "SyncBatchNorm", any(one % count for one in sizes)
    else:
        culprit = "a custom train_step"
        is_uneven = has_custom_step and any(0 < one < count for one in sizes)
    if is_uneven:
        raise UsageError(
            f"{culprit} needs each of the {count} processes to take part in every update, and some "
            "update would leave one out. Set drop_last=True on the loader, and "
            f"train.batches_per_step to a multiple of {count}."
        )


def _size_of_last_update(data: Source, size: int) -> int:
    """0 if an epoch's last update is a full one, and the worst case of 1 if nobody can tell."""
    has_equal_shards = len(set(data.shard_lengths)) == 1
    return data.length % size if data.length and has_equal_shards else 1
