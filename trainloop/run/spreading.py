"""Puts the Trainer's modules on the devices, and each shard wherever its whole weight was held."""

import gc
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainloop import sharded
from trainloop.errors import UsageError
from trainloop.parallel.single import Parallel
from trainloop.run import placement
from trainloop.tracking import kinds
from trainloop.tracking.baseline import Baseline, Effort, is_variable_data
from trainloop.tracking.kinds import Kind
from trainloop.tracking.nodes import Zone
from trainloop.tracking.optimizers import is_optimizer, parameters_of
from trainloop.tracking.parts import Parts
from trainloop.tracking.tracker import SHALLOW_CELLS, Roots
from trainloop.tracking.walk import Scope

# By the old one's id, each tensor and what takes its place.
Replaced = dict[int, tuple[Tensor, Tensor]]


def prepare(roots: Roots, parallel: Parallel, device: torch.device) -> Parts:
    """Make the processes agree on the weights, and move them."""
    parts = roots.parts()
    if not parallel.is_sharded:
        placement.move_parts(parts, device)
    parallel.prepare(parts.modules, parts.parameters)
    if parallel.is_sharded:
        spread(roots, parts, parallel, device)
        placement.move_parts(parts := roots.parts(), device)
        gc.collect()  # the whole weights are freed only with the walks, which have cycles
    return parts


def spread(roots: Roots, parts: Parts, parallel: Parallel, device: torch.device) -> None:
    """Shard the weights and what follows them: the optimizers' state, and lists of their copies.

    Call it again after a restore, which may have brought whole ones.
    """
    if not parallel.is_sharded:
        return
    modules, optimizers = placement.modules_to_move(parts), _with_inner(parts.all_optimizers)
    starts = [("trainer", roots, Zone.TRAINER)]
    starts += [(f"optimizer {n}", vars(one), Zone.UPDATES) for n, one in enumerate(optimizers)]
    scope, effort = Scope(stops_at=roots.is_ignored), Effort(SHALLOW_CELLS, hashed_bytes=0)
    walk = Baseline(starts, scope, effort, roots.leaves(), is_variable_data)
    holders = [
        node.value
        for node in walk.nodes.values()
        if node.kind is not Kind.ARRAY and (node.attributes or node.items)
    ]
    holders += [row for rows in walk.rows.lists.values() for row in rows[:SHALLOW_CELLS]]
    holders = [one for one in holders if not _is_long(one)]

    followers = [*_copies_of_weights(holders, modules), *_states_of(optimizers)]
    replaced = parallel.shard(modules, device)
    for tensor, weight in followers:
        shard = replaced.get(id(weight), (weight, weight))[1]
        if type(tensor) is Tensor and sharded.is_sharded(shard) and tensor.shape == shard.shape:
            is_alias = shard is not weight and tensor.data_ptr() == weight.data_ptr()
            new = shard.detach() if is_alias else sharded.spread(tensor, device)
            replaced.setdefault(id(tensor), (tensor, new))
    for holder in holders if replaced else ():
        _replace_in(holder, replaced)
    for optimizer in optimizers:
        if any(id(weight) in replaced for weight in parameters_of(optimizer)):
            raise UsageError(
                f"a {type(optimizer).__name__} keeps its weights where train.shard cannot put "
                "their shards, and would train nothing. Use another optimizer."
            )


def _with_inner(optimizers: list[Any]) -> list[Any]:
    found = list(optimizers)
    for optimizer in found:  # which grows on the way
        inner = filter(is_optimizer, vars(optimizer).values())
        found += [one for one in inner if not any(one is other for other in found)]
    return found


def _is_long(holder: Any) -> bool:
    return kinds.kind_of_class(type(holder)) is Kind.CONTAINER and len(holder) > SHALLOW_CELLS


def _copies_of_weights(
    holders: list[Any], modules: Mapping[str, nn.Module]
) -> Iterator[tuple[Tensor, Tensor]]:
    """A list or a dict with a tensor for each of a module's weights, in their shapes and order."""
    by_shapes: dict[tuple[torch.Size, ...], Sequence[Tensor]] = {}
    for module in modules.values():
        weights = list(module.parameters())
        saved = [w for w in module.state_dict(keep_vars=True).values() if isinstance(w, Tensor)]
        trained = [one for one in weights if one.requires_grad]
        for choice in (weights, trained, saved, [w for w in saved if w.is_floating_point()]):
            by_shapes.setdefault(tuple(one.shape for one in choice), choice)
    for holder in holders:
        if isinstance(holder, dict | list | tuple) and len(holder) > 1:
            items = list(holder.values() if isinstance(holder, dict) else holder)
            if all(isinstance(one, Tensor) for one in items):
                yield from zip(
                    items, by_shapes.get(tuple(t.shape for t in items), ()), strict=False
                )


def _states_of(optimizers: list[Any]) -> Iterator[tuple[Any, Tensor]]:
    for optimizer in optimizers:
        for weight, state in vars(optimizer).get("state", {}).items():
            if isinstance(weight, Tensor) and isinstance(state, dict):
                yield from ((value, weight) for value in state.values())


def _replace_in(holder: Any, replaced: Replaced) -> None:
    def new(value: Any) -> Any:
        if type(value) is tuple:
            items = tuple(map(new, value))
            return value if kinds.is_same(items, value) else items
        if type(value) is weakref.ref and id(value()) in replaced:
            return weakref.ref(new(value()))
        return replaced[id(value)][1] if id(value) in replaced else value

    kind = kinds.kind_of_class(type(holder))
    if kind is Kind.CONTAINER:
        items = kinds.items_of(holder)
        old = list(items.items() if isinstance(items, dict) else items)
        if not kinds.is_same(now := new(tuple(old)), tuple(old)):
            kinds.refill(holder, dict(now) if isinstance(items, dict) else now)
    elif kind not in (Kind.TUPLE, Kind.BINDING, Kind.ARRAY):
        for key, value in kinds.attributes_of(holder).items():
            if (other := new(value)) is not value:
                kinds.set_attribute(holder, key, other)
