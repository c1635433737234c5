"""What a resume compares of the objects that a baseline has found."""

import inspect
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim.lr_scheduler import LRScheduler

from trainloop import sharded
from trainloop.hashing import content_hash
from trainloop.tracking import code, kinds, optimizers, own_values, settings
from trainloop.tracking.baseline import Baseline
from trainloop.tracking.captured import ATTRIBUTE, Slot
from trainloop.tracking.kinds import LONG, Kind
from trainloop.tracking.nodes import Node, Zone
from trainloop.tracking.walk import is_object

_NO_SETTINGS = {"training", "defaults", kinds.BUFFER_NAMES, *kinds.HOOKS}
_COMPARED_ZONES = (Zone.TRAINER, Zone.INNER, Zone.STATE_DICT)


class StartingValues:
    """The Trainer's settings by path: its plain values, its classes and its weights' shapes."""

    def __init__(self, baseline: Baseline) -> None:
        self._baseline = baseline
        # The values as they are, and where those that stand alone are held.
        self.raw: dict[str, Any] = {}
        self.places: dict[str, tuple[Node, Slot]] = {}
        pending = [baseline.nodes["trainer"]]
        while pending:
            pending += reversed(list(self._add(pending.pop())))
        self.shown = {
            key: settings.show(key, value)
            for key, value in self.raw.items()
            if not baseline.is_left_out(key)
        }

    def _add(self, node: Node) -> Iterator[Node]:
        """Note the node's settings, and give those of its children that have more."""
        if not self._add_own(node):
            return
        for slot, value in node.members():
            if not is_object(value) and _is_setting(node, slot):
                path = self._baseline.path_of(slot)
                self.raw[path], self.places[path] = _without_version(value, node), (node, slot)
        for slot, child in node.children.items():
            is_part_of_module = child.is_layer or child.zone is Zone.WEIGHTS
            is_compared = child.zone in _COMPARED_ZONES and _is_setting(node, slot)
            if child.parent is node and (is_part_of_module or is_compared):
                yield child

    def _add_own(self, node: Node) -> bool:
        """Returns whether its members are settings too."""
        name, value, kind, raw = node.name, kinds.unwrapped(node.value), node.kind, self.raw
        if kind in (Kind.IGNORED, Kind.TABLE) or node.parent is None:
            return node.parent is None
        if isinstance(value, Tensor | np.ndarray):
            self._add_array(node, value)
            return False
        if isinstance(value, LRScheduler):
            raw |= optimizers.scheduler_settings(value, name)
            return False
        if kind in (Kind.OPAQUE, Kind.BINDING):
            is_inner_function = isinstance(value, FunctionType) and node.zone is Zone.INNER
            raw |= settings.describe(name, inspect.unwrap(value) if is_inner_function else value)
            return False
        if kind in (Kind.CONTAINER, Kind.TUPLE) and _is_shown_whole(node):
            clocks = type(value) is list and len(value) <= LONG
            raw[name] = [_without_clock(one) for one in value] if clocks else value
            return False
        raw[name] = type(value).__name__
        if name in self._baseline.long_lists:
            raw[name] += f" of {len(value)}"
            return False
        if kind is Kind.MODULE and not node.is_layer:
            self._add_modes(node)
        elif kind is Kind.OPTIMIZER:
            raw |= optimizers.settings_of(value, name, self._name_of_parameter)
        return True

    def _add_array(self, node: Node, value: Any) -> None:
        assert node.parent is not None
        name, is_in_layer = node.name, node.parent.kind is Kind.MODULE
        if is_lazy(value):
            return
        if is_in_layer and isinstance(value, nn.Parameter):
            dtype = str(value.dtype).removeprefix("torch.")
            self.raw[f"{name}.shape"] = f"{dtype}{list(value.shape)}"
        elif is_in_layer and name.startswith("loss_fn.") and isinstance(value, Tensor):
            self.raw[name] = value.flatten().tolist()  # such as class weights
        elif node.zone is Zone.TRAINER:
            self.raw[name] = type(sharded.own_part(value)).__name__
        # No checkpoint holds this one for as long as it stays as it is.
        if node.zone in (Zone.TRAINER, Zone.INNER) and node.mark and not node.is_always_saved:
            self.raw[f"{name}.content"] = node.mark.hash

    def _add_modes(self, root: Node) -> None:
        members = list(_layers_and_weights(root))
        self.raw[f"{root.name}.frozen"] = sorted(
            node.name
            for node in members
            if isinstance(one := node.value, nn.Parameter)
            and not (one.requires_grad or is_lazy(one))
        )
        self.raw[f"{root.name}.in_eval_mode"] = sorted(
            node.name
            for node in members
            if node.kind is Kind.MODULE and not kinds.unwrapped(node.value).training
        )

    def _name_of_parameter(self, parameter: Tensor) -> str:
        node = self._baseline.node_of(parameter)
        return node.name if node and node.is_direct and node.zone is not Zone.UPDATES else ""


def _is_setting(owner: Node, slot: Slot) -> bool:
    """A library's private attributes are not."""
    if slot.part != ATTRIBUTE or owner.parent is None:
        return True
    if owner.kind in (Kind.MODULE, Kind.OPTIMIZER) and slot.key in _NO_SETTINGS:
        return False
    return not slot.key.startswith("_") or code.is_users(type(kinds.unwrapped(owner.value)))


def _layers_and_weights(module: Node) -> Iterator[Node]:
    """Those that have their names from this module."""
    yield module
    for child in module.children.values():
        if child.parent is module and child.kind is Kind.MODULE and child.is_layer:
            yield from _layers_and_weights(child)
        elif child.parent is module and isinstance(child.value, Tensor):
            yield child


def _is_shown_whole(node: Node) -> bool:
    """A short dict's entries are settings of their own, unless all of them are paths."""
    value = node.value
    is_by_entry = (
        type(value) is dict and 0 < len(value) <= LONG and not settings.is_path(node.name, "")
    )
    return not is_by_entry and settings.is_plain(value)


def _without_clock(value: Any) -> Any:
    return "(a clock)" if own_values.is_clock(value) else value


def _without_version(value: Any, owner: Node) -> Any:
    """A library may note its own version on its objects."""
    version = code.version_of(code.package_of(type(owner.value))) if type(value) is str else None
    return "(a version)" if version and value.startswith(version) else value


def starts_empty(node: Node) -> bool:
    """Whether it holds nothing yet, or is a metric, which counts whatever its options are."""
    value = node.value
    if node.kind is Kind.ARRAY:
        return not isinstance(value, nn.Parameter) and not value.any()
    if isinstance(value, set | frozenset):
        return not value
    if node.has_weights or node.kind in (Kind.OPAQUE, Kind.BINDING, Kind.OPTIMIZER, Kind.GENERATOR):
        return False
    if hasattr(type(value), "update") and hasattr(type(value), "reset"):
        return True
    values = [one for slot, one in node.members() if slot.key not in _NO_SETTINGS]
    children = [child for child in node.children.values() if child.parent is node]
    is_bare_function = node.kind is Kind.MODULE and not (values or children)
    is_blank = not any(one for one in values if not is_object(one))
    return is_blank and not is_bare_function and all(map(starts_empty, children))


def origin_of(baseline: Baseline) -> dict[str, Any]:
    """Hashes of the initial weights, in all and for each module."""
    arrays_by_name = {
        node.name: node.mark.hash
        for node in baseline.nodes.values()
        if node.kind is Kind.ARRAY
        and node.mark
        and node.is_direct
        and node.zone is not Zone.UPDATES
    }
    origin = {"initial_weights": content_hash([arrays_by_name[n] for n in sorted(arrays_by_name)])}
    for node in baseline.nodes.values():
        if node.has_weights:
            marks = [
                one.mark.hash
                for one in _layers_and_weights(node)
                if one.kind is Kind.ARRAY and one.mark
            ]
            origin[f"initial_weights.{node.name.removeprefix('trainer.')}"] = content_hash(marks)
    return origin
