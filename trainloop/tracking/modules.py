"""A module's weights under plain names, whatever wraps or compiles it."""

from collections import OrderedDict
from collections.abc import Container, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trainloop import bulk
from trainloop.errors import ResumeError
from trainloop.hashing import content_hash
from trainloop.tracking.captured import Placeholder, Reference


def _plain(name: str) -> str:
    """Without what `torch.compile` puts before the names in the module that it wraps."""
    return name.replace("_orig_mod.", "")


def layers_of(module: nn.Module) -> dict[str, nn.Module]:
    """By name. A compiled wrapper has the same name as what it wraps, and is replaced by it."""
    return {_plain(f"{name}.")[:-1]: layer for name, layer in module.named_modules()}


def parameters_in(module: nn.Module) -> dict[str, Tensor]:
    # Not the module's own method, which may rename or hide some, as checkpoint_wrapper's does.
    return {_plain(name): one for name, one in nn.Module.named_parameters(module)}


def layout_of(layers: dict[str, nn.Module], parameters: Iterable[str]) -> set[str]:
    """The names of a module's parameters, and of its layers with their classes."""
    # A lazy layer takes on its final class at its first call.
    kinds = {name: getattr(one, "cls_to_become", None) or type(one) for name, one in layers.items()}
    return {*parameters, *(f"{name} ({kind.__name__})" for name, kind in kinds.items())}


def weights_of(module: nn.Module) -> dict[str, Any]:
    return {_plain(name): value for name, value in module.state_dict(keep_vars=True).items()}


@torch.no_grad()
def restore(
    module: nn.Module,
    saved: dict[str, Any],
    path: str,
    partly: bool = False,
    keep: Container[str] = (),
) -> None:
    """Load the saved weights in place, and refuse any that do not match by name and shape.

    Those in `keep` stay as they are. With `partly`, so do those without a match.
    """
    live = module.state_dict(keep_vars=True)
    buffers = {
        f"{prefix}.{name}".lstrip("."): (layer, name)
        for prefix, layer in layers_of(module).items()
        for name in layer._buffers
    }
    own = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
    current = {_plain(name): value for name, value in live.items()}
    # By the target's id, so that no two threads write to a tied weight.
    to_copy: dict[int, tuple[Tensor, Tensor]] = {}
    to_load = {}
    for name, value in saved.items():
        if name in keep:
            continue
        target: Any = current.get(name)
        if isinstance(value, Reference):  # another module has this weight too, and restores it
            continue
        if isinstance(value, Placeholder):  # frozen, so only its hash was saved
            if name in current and content_hash(target.detach()) != value.content:
                raise ResumeError(
                    f"the frozen weight {path}.{name} is not the one that this run trained with, "
                    "and train.save_frozen=false left it out. Build the model from the same base, "
                    "in the same dtype and under the same seed."
                )
        elif name in buffers and not _is_alike(target, value):  # it has grown, or was None
            layer, key = buffers[name]
            beside = target if target is not None else next(module.parameters(), value)
            layer._buffers[key] = value.to(beside.device, copy=True)
        elif id(target) in own and _is_alike(target, value):
            to_copy[id(target)] = target, value
        elif name in current and (id(target) not in own or is_lazy(target)):
            to_load[name] = value
        elif not partly:
            now = f"is {_shape(target)} here" if name in current else "is not in this model"
            raise ResumeError(f"{path}.{name} was saved as {_shape(value)}, and {now}")
    if not partly and (missing := sorted(current.keys() - saved.keys() - buffers.keys())):
        raise ResumeError(f"the checkpoint has no {path}.{missing[0]}")
    bulk.copy(to_copy.values())
    # load_state_dict takes quadratic time in the layers, so it gets only what no copy can do.
    if to_load:
        wrapped: Any = OrderedDict((n, to_load[_plain(n)]) for n in live if _plain(n) in to_load)
        wrapped._metadata = getattr(live, "_metadata", None)
        module.load_state_dict(wrapped, strict=False)


def _is_alike(target: Any, value: Any) -> bool:
    both_tensors = isinstance(target, Tensor) and isinstance(value, Tensor) and not is_lazy(target)
    return both_tensors and target.shape == value.shape


def _shape(value: Any) -> str:
    return str(list(value.shape)) if isinstance(value, Tensor) else type(value).__name__
