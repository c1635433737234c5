"""What cannot work on several processes or with shards, each with what to do instead."""

import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trainloop.errors import UsageError, suggest
from trainloop.parallel.choosing import class_names_of

_SHARDED_KINDS = {"DTensor", "FullyShardedDataParallel", "ShardedTensor"}

_READ_INSIDE = (
    "A block's weights are whole only inside its own forward, so read them there, or name larger "
    "units in train.shard. For a penalty on all weights, use the optimizer's weight_decay."
)


def refuse_sharded(name: str, module: nn.Module) -> None:
    kinds = {type(part).__name__ for part in (*module.modules(), *module.parameters())}
    if found := kinds & _SHARDED_KINDS:
        raise UsageError(
            f"{name} is sharded already ({found.pop()}), and a checkpoint would hold only a part "
            "of it. Build it whole and set train.shard=true. To go on from an earlier sharded run, "
            "fill a new model with load_weights."
        )


def refuse_wrapped(name: str, module: nn.Module) -> None:
    for path, layer in module.named_modules(prefix=name):
        if isinstance(layer, nn.parallel.DistributedDataParallel):
            raise UsageError(
                f"{path} is in DistributedDataParallel, which would exchange its gradients a "
                "second time. Leave the wrapper out: trainloop does its work."
            )


def refuse_lazy(parameters: Iterable[Tensor]) -> None:
    if any(map(is_lazy, parameters)):
        raise UsageError("run a lazy module once before fit, so that all processes share it")


def check_class_names(names: tuple[str, ...], modules: Iterable[nn.Module]) -> None:
    known = {n for module in modules for layer in module.modules() for n in class_names_of(layer)}
    if missing := [name for name in names if name not in known]:
        choices = sorted(known - {"Module", "object"})
        raise UsageError(
            f"train.shard names {missing[0]}, and no layer is one. {suggest(missing[0], choices)}"
        )


def check_weights(name: str, module: nn.Module) -> None:
    refuse_lazy(module.parameters())
    for path, weight in module.named_parameters(prefix=name):
        if weight._post_accumulate_grad_hooks:
            raise UsageError(
                f"{path} has a hook for its accumulated gradient, which no process has whole under "
                "train.shard. Do its work in optimizer_step, or use register_hook."
            )
    for path, layer in module.named_modules(prefix=name):
        if getattr(layer, "max_norm", None) and isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            refuse_edit(f"{path}.weight")


def refuse_gradient(path: str, *_: object) -> NoReturn:
    """Each process would add only its own batch's share to its own rows."""
    raise UsageError(f"the loss is computed from the shard of {path}. {_READ_INSIDE}")


def refuse_edit(path: str) -> NoReturn:
    raise UsageError(
        f"{path} is changed during a forward pass, or after a call of a single layer, and under "
        "train.shard that changes only a copy. Change it just after the optimizer's step."
    )


def refuse_copy(name: str) -> NoReturn:
    raise UsageError(
        f"{name} is sharded, and cannot be copied or pickled. Copy it in __init__ and fill the "
        "copy with load_state_dict, or take its weights from a checkpoint with load_weights."
    )


@contextmanager
def explaining_errors() -> Iterator[None]:
    """Name the line at which torch could not compute with a sharded tensor."""
    try:
        yield
    except (RuntimeError, AssertionError) as error:
        frames = traceback.extract_tb(error.__traceback__)
        is_of_shards = "DTensor" in str(error) or "/distributed/tensor/" in frames[-1].filename
        if not is_of_shards:
            raise
        outside = [one for one in frames if not _is_plumbing(one.filename)] or frames
        place = f"{outside[-1].filename}, line {outside[-1].lineno}"
        if any(one.filename.endswith("run/closures.py") for one in frames):
            remedy = "Use an optimizer that works element by element, such as AdamW."
        else:
            remedy = f"{_READ_INSIDE} In a hook, `weight.full_tensor()` gives a whole copy."
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise UsageError(
            f"under train.shard, {place} cannot compute with a sharded tensor ({cause}). {remedy}"
        ) from error


def _is_plumbing(path: str) -> bool:
    return "/trainloop/parallel/" in path or ("/torch/" in path and "/torch/optim/" not in path)
