"""Which layers of a module become units, each of which is gathered as one."""

from collections import Counter
from collections.abc import Callable, Iterator

from torch import Tensor, nn


def choose_blocks(module: nn.Module, class_names: tuple[str, ...]) -> list[nn.Module]:
    """The outermost layers of these classes, or without any names the items of its lists."""
    if class_names:
        found = list(_outermost(module, lambda layer: bool(class_names_of(layer) & {*class_names})))
    else:
        found = _items_of(module, nn.ModuleList) or _items_of(module, nn.Sequential)
    blocks = list({id(one): one for one in found if list(one.parameters())}.values())
    # A weight can be in one unit only. So a block that shares one stays with the module's rest.
    holders = Counter(id(weight) for block in blocks for weight in block.parameters())
    holders.update(map(id, _weights_outside(module, set(map(id, blocks)))))
    return [one for one in blocks if all(holders[id(weight)] == 1 for weight in one.parameters())]


def class_names_of(layer: nn.Module) -> set[str]:
    return {base.__name__ for base in type(layer).__mro__}


def _outermost(module: nn.Module, fits: Callable[[nn.Module], bool]) -> Iterator[nn.Module]:
    for child in module.children():
        if fits(child) and type(child).forward is not nn.Module.forward:
            yield child
        else:
            yield from _outermost(child, fits)


def _items_of(module: nn.Module, kind: type) -> list[nn.Module]:
    """An item that cannot be called, such as a further list, counts by its own items."""
    if isinstance(module, kind):
        return list(_outermost(module, lambda layer: True))
    return [item for child in module.children() for item in _items_of(child, kind)]


def layers_outside(module: nn.Module, block_ids: set[int]) -> Iterator[nn.Module]:
    yield module
    for child in module.children():
        if id(child) not in block_ids:
            yield from layers_outside(child, block_ids)


def _weights_outside(module: nn.Module, block_ids: set[int]) -> Iterator[Tensor]:
    for layer in layers_outside(module, block_ids):
        yield from layer.parameters(recurse=False)


def left_whole(module: nn.Module) -> set[nn.Parameter]:
    """What FSDP2 cannot take: a single number, a quantised weight, and a second trained type."""
    weights = list(module.parameters())
    sizes: Counter[object] = Counter()
    for weight in weights:
        sizes[weight.dtype] += weight.numel() if weight.requires_grad else 0
    usual = max(sizes, key=sizes.__getitem__)
    return {
        one
        for one in weights
        if type(one) is not nn.Parameter
        or one.is_sparse
        or one.is_complex()
        or one.ndim == 0
        or one.numel() == 0
        or (one.requires_grad and one.dtype != usual)
    }
