"""The modules, parameters and optimizers among an object's attributes."""

from collections.abc import Container, Iterable, Iterator
from functools import cached_property
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from trainloop.tracking.optimizers import parameters_of

# The search enters dicts, lists and tuples, but not far: they may hold a million samples.
_SEARCHED_LEVELS = 2
_SEARCHED_ITEMS = 256


class Parts:
    """What the loop moves to the device, puts in eval mode and clears of gradients.

    They are listed once, so a module that is put on the root later is not among them.
    """

    def __init__(self, root: object, left_out: Container[str]) -> None:
        found: dict[str, Any] = {}
        for name, value in vars(root).items():
            if name not in left_out:
                found.update(_search(name, value, _SEARCHED_LEVELS))
        self.modules = {name: one for name, one in found.items() if isinstance(one, nn.Module)}
        self.optimizers = _distinct(one for one in found.values() if isinstance(one, Optimizer))
        self._loose_parameters = [one for one in found.values() if isinstance(one, nn.Parameter)]

    @cached_property
    def parameters(self) -> list[Tensor]:
        in_modules = [one for module in self.modules.values() for one in module.parameters()]
        return _distinct([*in_modules, *self._loose_parameters, *self._optimized()])

    def _optimized(self) -> list[Tensor]:
        return [one for optimizer in self.optimizers for one in parameters_of(optimizer)]

    def trained_tensors(self) -> list[Tensor]:
        """Those that must be finite. Any other may hold -inf on purpose, as a mask does."""
        tensors: list[Any] = [one for one in self._optimized() if one.requires_grad]
        for module in self.modules.values():
            for layer in module.modules():
                tensors += [layer._buffers.get("running_mean"), layer._buffers.get("running_var")]
        tensors = [one for one in tensors if one is not None and not is_lazy(one)]
        return [one._values() if one.is_sparse else one for one in tensors]

    def move_to(self, device: torch.device) -> None:
        for module in self.modules.values():
            module.to(device)
        for parameter in self._loose_parameters:
            parameter.data = parameter.data.to(device)
        # Adagrad makes its state when it is built. A step count has no dimension, and stays.
        for optimizer in self.optimizers:
            for parameter, state in optimizer.state.items():
                moving = {k: v for k, v in state.items() if isinstance(v, Tensor) and v.ndim}
                state.update({key: value.to(parameter.device) for key, value in moving.items()})


def _search(name: str, value: Any, levels: int) -> Iterator[tuple[str, Any]]:
    if levels and isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, item in islice(items, _SEARCHED_ITEMS):
            yield from _search(f"{name}.{key}", item, levels - 1)
    else:
        yield name, value


def _distinct(objects: Iterable[Any]) -> list[Any]:
    return list({id(one): one for one in objects}.values())
