"""A module's weights under plain names, whatever wraps or compiles it."""

from collections import OrderedDict
from collections.abc import Container, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trainloop import bulk
from trainloop.checkpoint import contents
from trainloop.checkpoint.encoding import Known
from trainloop.checkpoint.folder import open_checkpoint
from trainloop.errors import ResumeError, suggest
from trainloop.hashing import content_hash

# A weight that is left out stands as Known(FROZEN, its hash), or as Known(path of its twin).
FROZEN = "<frozen>"


def plain(name: str) -> str:
    return name.replace("_orig_mod.", "") if "_orig_mod" in name else name


def layers_of(module: nn.Module) -> dict[str, nn.Module]:
    """A compiled wrapper gives way to the layer that it wraps."""
    return {plain(f"{name}.")[:-1]: layer for name, layer in module.named_modules()}


def parameters_in(layers: dict[str, nn.Module]) -> dict[str, Tensor]:
    """A tied weight goes by its first name."""
    found: dict[int, tuple[str, Tensor]] = {}
    for name, layer in layers.items():
        for key, parameter in layer._parameters.items():
            if parameter is not None:
                found.setdefault(id(parameter), (f"{name}.{key}" if name else key, parameter))
    return dict(found.values())


def layout_of(layers: dict[str, nn.Module], parameters: Iterable[str]) -> set[str]:
    """The names of a module's parameters, and of its layers with their classes."""
    kinds = {name: getattr(one, "cls_to_become", None) or type(one) for name, one in layers.items()}
    return {*parameters, *(f"{name} ({kind.__name__})" for name, kind in kinds.items())}


def weights_of(module: nn.Module) -> dict[str, Any]:
    return {plain(name): value for name, value in module.state_dict(keep_vars=True).items()}


@torch.no_grad()
def restore(
    module: nn.Module,
    saved: dict[str, Any],
    path: str,
    partly: bool = False,
    keep: Container[str] = (),
) -> None:
    """Those in `keep` stay as they are. With `partly`, so do those without a match."""
    live = module.state_dict(keep_vars=True)
    buffers = {
        f"{prefix}.{name}".lstrip("."): (layer, name)
        for prefix, layer in layers_of(module).items()
        for name in layer._buffers
    }
    own = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
    current = {plain(name): value for name, value in live.items()}
    # By the target's id, so that no two threads write to a tied weight.
    to_copy: dict[int, tuple[Tensor, Tensor]] = {}
    to_load = {}
    for name, value in saved.items():
        if name in keep:
            continue
        target: Any = current.get(name)
        if isinstance(value, Known):
            if (
                value.name == FROZEN
                and name in current
                and content_hash(target.detach()) != value.content
            ):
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
    # Only for what a plain copy cannot do: it takes quadratic time in the number of layers.
    if to_load:
        wrapped: Any = OrderedDict((n, to_load[plain(n)]) for n in live if plain(n) in to_load)
        wrapped._metadata = getattr(live, "_metadata", None)
        module.load_state_dict(wrapped, strict=False)


def _is_alike(target: Any, value: Any) -> bool:
    both_tensors = isinstance(target, Tensor) and isinstance(value, Tensor) and not is_lazy(target)
    return both_tensors and target.shape == value.shape


def _shape(value: Any) -> str:
    return str(list(value.shape)) if isinstance(value, Tensor) else type(value).__name__


def read_weights(checkpoint: str | Path, module: str = "model") -> dict[str, Any]:
    """The weights of `model`, or of another module on the Trainer, such as `ema.module`."""
    found = contents.read(open_checkpoint(checkpoint), optimizers=None).weights
    by_name = {path.removeprefix("trainer."): weights for path, weights in found.items()}
    owner = next((name for name in by_name if f"{module}.".startswith(f"{name}.")), "")
    prefix = f"{module}.".removeprefix(f"{owner}.")
    chosen = {
        n.removeprefix(prefix): w for n, w in by_name.get(owner, {}).items() if n.startswith(prefix)
    }
    if not chosen:
        raise ResumeError(f"{checkpoint} holds no module {module}. {suggest(module, by_name)}")
    everything = {f"{path}.{name}": w for path in found for name, w in found[path].items()}
    return {
        name: everything.get(value.name, value) if isinstance(value, Known) else value
        for name, value in chosen.items()
    }


def load_weights(model: nn.Module, checkpoint: str | Path, module: str = "model") -> nn.Module:
    """Load only the weights from a checkpoint, to start a new run from them or to use them."""
    restore(model, read_weights(checkpoint, module), module)
    return model
