"""Set-ups that cannot work, named before they cost any training."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from trainloop.config import TrainConfig
from trainloop.data.source import Source
from trainloop.errors import UsageError
from trainloop.parallel import processes
from trainloop.reporting.console import say
from trainloop.run.plan import Plan
from trainloop.run.scheduling import plateau_in
from trainloop.run.update import LossScaler
from trainloop.tracking import code
from trainloop.tracking.optimizers import keeps_sample_gradients, parameters_of
from trainloop.tracking.parts import Parts

# The hooks of Lightning and of transformers' Trainer, under what takes their place.
_FOREIGN_HOOKS = {
    "compute_loss, or train_step": ("training_step",),
    "eval_step": ("validation_step", "prediction_step"),
    "eval_metrics": ("on_validation_epoch_end", "validation_epoch_end", "compute_metrics"),
    "on_epoch_end": ("on_train_epoch_end", "on_train_epoch_start", "training_epoch_end"),
    "train_step": ("on_train_batch_start", "on_train_batch_end", "on_step_begin", "on_step_end"),
    "optimizer_step": ("on_before_optimizer_step", "on_after_backward"),
    "evaluate": ("on_validation_epoch_start", "on_validation_start", "on_validation_end"),
    "fit": ("on_fit_start", "on_fit_end", "on_train_start", "on_train_begin", "on_train_end"),
    "attributes of self, which are saved": ("on_save_checkpoint", "on_load_checkpoint"),
    "the constructor's arguments": (
        *("configure_optimizers", "create_optimizer", "create_scheduler"),
        *("train_dataloader", "val_dataloader", "get_train_dataloader", "get_eval_dataloader"),
    ),
}
# These flatten, factor or index their weights. Any other that fails is named in its first step.
_UNSHARDABLE = {"Adafactor", "LBFGS", "SparseAdam"}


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


def check_config(config: Any, built_with: TrainConfig) -> None:
    """It may be replaced between two calls of `fit`, but for what the constructor has acted on."""
    if not isinstance(config, TrainConfig):
        raise UsageError(
            f"self.config is the run's TrainConfig, and has been replaced by a "
            f"{type(config).__name__}. Keep yours under another name, such as self.options."
        )
    for name in ("seed", "device", "precision", "shard", "ordered_sums"):
        if getattr(config, name) != getattr(built_with, name):
            raise UsageError(
                f"self.config has been replaced by one with another {name}, which the Trainer has "
                "already applied. Give the new config to the constructor."
            )


def check_setup(config: TrainConfig, scaler: Any, scheduler: Any, eval_loader: Any) -> None:
    if not isinstance(scaler, LossScaler | None):
        raise UsageError('self.scaler is trainloop\'s own: remove yours, and set precision="fp16"')
    if config.monitor and eval_loader is None:
        raise UsageError("train.monitor needs an eval_loader")
    if plateau := plateau_in(scheduler):
        name = type(scheduler).__name__
        if not config.monitor:
            raise UsageError(f"{name} needs train.monitor, the metric to follow")
        if plateau.mode != config.best_mode:
            raise UsageError(
                f"{name}'s mode is {plateau.mode!r} and train.monitor_mode is "
                f"{config.best_mode!r}. Give both the same value."
            )


def check_optimizers(config: TrainConfig, parts: Parts, batches_per_step: int) -> None:
    for name, optimizer in parts.optimizers.items():
        trained = [one for one in parameters_of(optimizer) if one.requires_grad]
        if config.precision == "fp16" and any(one.dtype is torch.float16 for one in trained):
            raise UsageError(
                f"self.{name} has float16 weights, in which unscaled gradients round to nothing. "
                'precision="fp16" needs them in float32: leave out .half(), or call .float().'
            )
        kinds = {base.__name__ for base in type(optimizer).__mro__}
        if config.shard and (kinds & _UNSHARDABLE or keeps_sample_gradients(optimizer)):
            raise UsageError(
                f"self.{name} is a {type(optimizer).__name__}, which cannot work on the shards of "
                "train.shard. Use an optimizer that works element by element, such as AdamW."
            )
        has_duties = batches_per_step > 1 or config.precision == "fp16" or config.clip_grad_norm
        if has_duties and keeps_sample_gradients(optimizer):
            raise UsageError(
                f"self.{name} works on the gradients of single samples, which trainloop cannot "
                "weight, sum, unscale or clip. Use one process and one batch a step, without fp16 "
                "or train.clip_grad_norm."
            )


def check_hooks(trainer_class: type, is_read: Callable[[str], bool]) -> None:
    defined = {name for cls in trainer_class.__mro__ if code.is_users(cls) for name in vars(cls)}
    for replacement, names in _FOREIGN_HOOKS.items():
        if unused := [name for name in names if name in defined and not is_read(name)]:
            raise UsageError(
                f"nothing calls {trainer_class.__name__}.{unused[0]}, which is another framework's "
                f"hook. In trainloop, use {replacement}."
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
