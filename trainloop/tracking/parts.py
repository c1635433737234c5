"""The modules, parameters and optimizers that an object leads to."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trainloop.tracking.kinds import Kind
from trainloop.tracking.nodes import Zone
from trainloop.tracking.optimizers import is_optimizer, parameters_of
from trainloop.tracking.walk import Walk


class Parts:
    """What the loop moves to the device, puts in eval mode and clears of gradients.

    They are listed once, so a module that is put on the Trainer later is not among them.
    """

    def __init__(self, walk: Walk) -> None:
        nodes = [node for node in walk.nodes.values() if node.zone is not Zone.LOADER]
        modules = [node for node in nodes if node.kind is Kind.MODULE and not node.is_layer]
        may_step = (Kind.OPTIMIZER, Kind.OBJECT)
        optimizers = [node for node in nodes if node.kind in may_step and is_optimizer(node.value)]
        loose = [
            node
            for node in nodes
            if isinstance(node.value, nn.Parameter) and node.zone is not Zone.WEIGHTS
        ]
        self.modules = {node.name.removeprefix("trainer."): node.value for node in modules}
        # One that a helper holds is that helper's to step.
        self.optimizers = {
            node.name.removeprefix("trainer."): node.value for node in optimizers if node.is_direct
        }
        self.all_optimizers = [node.value for node in optimizers]
        self.loose_parameters = [node.value for node in loose]
        # What is trained, and whatever leads to it. The data may hold these, but they are not data.
        trained = [node for node in nodes if node.zone is Zone.WEIGHTS] + optimizers + loose
        self.ids = {id(one.value) for node in trained for one in node.line()}

    @cached_property
    def parameters(self) -> list[Tensor]:
        in_modules = [one for module in self.modules.values() for one in module.parameters()]
        return _distinct([*in_modules, *self.loose_parameters, *self.optimized()])

    @cached_property
    def has_float64(self) -> bool:
        return any(one.dtype is torch.float64 for one in self.parameters)

    @cached_property
    def layers_with_buffers(self) -> list[nn.Module]:
        layers = _distinct(layer for module in self.modules.values() for layer in module.modules())
        return [layer for layer in layers if len(layer._buffers)]

    def optimized(self) -> list[Tensor]:
        return _distinct(p for optimizer in self.all_optimizers for p in parameters_of(optimizer))

    def trained_tensors(self) -> list[Tensor]:
        """Those that must be finite. Any other may hold -inf on purpose, as a mask does."""
        tensors: list[Any] = [one for one in self.optimized() if one.requires_grad]
        for module in self.modules.values():
            for layer in module.modules():
                buffers = dict(layer._buffers.items())
                tensors += [buffers.get("running_mean"), buffers.get("running_var")]
        tensors = [one for one in tensors if one is not None and not is_lazy(one)]
        return [one._values() if one.is_sparse else one for one in tensors]


def _distinct(objects: Iterable[Any]) -> list[Any]:
    return list({id(one): one for one in objects}.values())
