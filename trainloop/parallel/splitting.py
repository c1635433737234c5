"""Turns one of the user's modules into units."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from trainloop.parallel import choosing, refusals
from trainloop.parallel.unit import Unit


class Split(NamedTuple):
    """A sharded module."""

    root: Unit
    blocks: list[Unit]
    # The layers whose call needs the root's weights.
    root_layers: list[nn.Module]
    # By its path, each weight that is sharded: as it was, and as it is.
    weights: dict[str, tuple[Tensor, Tensor]]


def split(
    name: str, module: nn.Module, class_names: tuple[str, ...], device: torch.device
) -> Split:
    """It goes to the device one unit at a time, and only this process's rows stay there."""
    refusals.check_weights(name, module)
    module = getattr(module, "_orig_mod", module)
    before, whole = dict(module.named_parameters(prefix=name)), choosing.left_whole(module)
    paths = {id(layer): path for path, layer in module.named_modules(prefix=name)}
    blocks = choosing.choose_blocks(module, class_names)
    if type(module).forward is nn.Module.forward:  # such as a ModuleDict, which FSDP2 refuses
        module = nn.Sequential(module)

    def unit_of(layer: nn.Module) -> Unit:
        weights = [one for one in layer.parameters() if type(one) is nn.Parameter]
        on_host = [(one, one.data) for one in weights if one not in whole]
        for weight, data in on_host:
            weight.data = data.contiguous()
        unit = Unit(paths.get(id(layer), name), layer, device, whole, is_root=layer is module)
        # FSDP2 has moved the whole weights to the device, and the optimizer still holds them.
        for weight, data in on_host:
            weight.data = data
        return unit

    *units, root = map(unit_of, [*blocks, module])
    for unit in (root, *units):
        unit.finish()
    outside = choosing.layers_outside(module, set(map(id, blocks)))
    pairs = zip(before.items(), module.parameters(), strict=True)
    return Split(
        root,
        units,
        [layer for layer in outside if layer is module or layer._parameters],
        {path: (old, new) for (path, old), new in pairs if new is not old},
    )
