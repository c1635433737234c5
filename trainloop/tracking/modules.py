"""A module's weights under plain names, whatever wraps or compiles it."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trainloop import bulk
from trainloop.errors import ResumeError
from trainloop.hashing import is_wrapper
from trainloop.tracking.captured import FROZEN, Placeholder, Reference, Weights
from trainloop.tracking.nodes import Node, Zone


def _plain(name: str) -> str:
    """Without what `torch.compile` puts before the names in the module that it wraps."""
    return name.replace("_orig_mod.", "")


def _layers_of(module: nn.Module) -> dict[str, nn.Module]:
    """By name. A compiled wrapper has the same name as what it wraps, and is replaced by it."""
    return {_plain(f"{name}.")[:-1]: layer for name, layer in module.named_modules()}


def _with_inner_tensors(weights: dict[str, Any]) -> dict[str, Any]:
    """A tensor that wraps others, as a quantised weight does, is stored as those."""
    found: dict[str, Any] = {}
    for name, value in weights.items():
        if isinstance(value, Tensor) and is_wrapper(type(value)):
            inner = {f"{name}.{k}": v for k, v in vars(value).items() if isinstance(v, Tensor)}
            found |= _with_inner_tensors(inner)
        else:
            found[name] = value
    return found


def capture(
    holders: dict[Node, Any], save_frozen: bool, scored: Mapping[int, Tensor]
) -> tuple[Weights, Weights]:
    """The `state_dict` of each module among these, and the entries that `scored` has replaced."""
    found: Weights = {}
    replaced: Weights = {}
    stored: dict[int, str] = {}
    untouched = {} if save_frozen else _untouched_frozen(holders)
    for node, module in holders.items():
        if not node.has_weights:
            continue
        state = {
            _plain(n): w for n, w in module.state_dict(keep_vars=True).items() if not is_lazy(w)
        }
        own = found.setdefault(node.name, {})
        for name, value in _with_inner_tensors(state).items():
            if id(value) in stored:
                own[name] = Reference(stored[id(value)])
            elif id(value) in untouched:
                own[name] = Placeholder(FROZEN, untouched[id(value)])
            elif id(value) in scored:
                own[name] = scored[id(value)]
                replaced.setdefault(node.name, {})[name] = value.detach()
            else:
                own[name] = value.detach() if isinstance(value, Tensor) else value
        # Only now, so that weights tied within one module are stored under each of their names.
        stored |= {
            id(w): f"{node.name}.{n}" for n, w in state.items() if isinstance(w, nn.Parameter)
        }
    return found, replaced


def _untouched_frozen(holders: dict[Node, Any]) -> dict[int, str]:
    """By id, the hashes of the frozen weights that are still as they started."""

    def is_frozen(node: Node) -> bool:
        parameters = (holders[one] for one in node.line() if one.zone is Zone.WEIGHTS)
        return any(isinstance(one, nn.Parameter) and not one.requires_grad for one in parameters)

    nodes = [
        node for node in holders if node.zone is Zone.WEIGHTS and node.mark and is_frozen(node)
    ]
    # By hash, since an edit through `.data` leaves no other sign on a tensor.
    hashes = zip(nodes, bulk.hashes(map(holders.get, nodes), of_whole=True), strict=True)
    return {id(holders[node]): now for node, now in hashes if now == node.mark.hash}


@torch.no_grad()
def restore(
    module: nn.Module,
    saved: dict[str, Any],
    path: str,
    partly: bool = False,
    is_left_out: Callable[[str], bool] = lambda path: False,
) -> None:
    """Load the saved weights in place, and refuse any that do not match by name and shape.

    Those that are left out stay as they are. With `partly`, so do those without a match.
    """
    live = module.state_dict(keep_vars=True)
    buffers = {
        f"{prefix}.{name}".lstrip("."): (layer, name)
        for prefix, layer in _layers_of(module).items()
        for name, _ in layer._buffers.items()
    }
    own = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
    whole = {_plain(name): value for name, value in live.items()}
    current = _with_inner_tensors({name: one for name, one in whole.items() if name not in saved})
    own.update(id(value) for name, value in current.items() if name not in whole)
    current |= {name: value for name, value in whole.items() if name in saved}
    # By the target's id, so that no two threads write to a tied weight.
    to_copy: dict[int, tuple[Tensor, Tensor]] = {}
    to_load = {}
    for name, value in saved.items():
        if is_left_out(f"{path}.{name}"):
            continue
        target: Any = current.get(name)
        if isinstance(value, Reference):  # another module has this weight too, and restores it
            continue
        if isinstance(value, Placeholder):  # frozen, so only its hash was saved
            if name in current and bulk.hashes([target], of_whole=True) != [value.content]:
                raise ResumeError(
                    f"the frozen weight {path}.{name} is not the one that this run trained with, "
                    "and train.save_frozen=false left it out. Build the model from the same base, "
                    "in the same dtype and under the same seed."
                )
        elif name in buffers and not (is_lazy(target) or _is_alike(target, value)):  # it has grown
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
    missing = sorted(current.keys() - saved.keys() - buffers.keys())
    missing = [name for name in missing if not is_left_out(f"{path}.{name}")]
    if missing and not partly:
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
