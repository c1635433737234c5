"""Finds all that has changed since the baseline, and packs it for a checkpoint."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from trainloop.tracking import kinds
from trainloop.tracking.baseline import Baseline
from trainloop.tracking.captured import ATTRIBUTE, ENTRY, WHOLE, Edits, Slot, Unsaveable
from trainloop.tracking.columns import ColumnPacker
from trainloop.tracking.kinds import ABSENT, Kind
from trainloop.tracking.nodes import Change, Node, Zone
from trainloop.tracking.packing import BEFORE_FIT
from trainloop.tracking.settings import is_scalar
from trainloop.tracking.tables import ArrayTable

# The sections of a capture, in their order. A later one may refer to what an earlier one holds.
OWN, OPTIMIZERS, GLOBALS = range(3)
_SECTIONS = {Zone.UPDATES: OPTIMIZERS, Zone.GLOBALS: GLOBALS}


class Gap(NamedTuple):
    """A change that no checkpoint can hold."""

    change: Change
    error: Unsaveable


class Capture:
    """Follows the roots to each node that is still in use, and notes each slot that has changed.

    Its result depends on what the objects hold now, and not on how they came to hold it. So a run
    that was restored gives the same bytes as one that was not.

    Args:
        baseline: What to measure against.
        copies: Otherwise the edits hold the live tensors.
        max_bytes: A slot that holds more is a gap.
        choose: Gives those of a node's changes that count. By default all do.
    """

    def __init__(
        self,
        baseline: Baseline,
        copies: bool = False,
        max_bytes: float = math.inf,
        choose: Callable[[Node], list[Change]] | None = None,
    ) -> None:
        self._baseline, self._choose = baseline, choose
        self.packer = ColumnPacker(baseline, self._reach, copies, max_bytes)
        self.gaps: list[Gap] = []
        # The object that each node stands for now: its own, or one that has taken its place.
        self.holders: dict[Node, Any] = {}
        self._queues: list[deque[Node]] = [deque(), deque(), deque()]
        self._section = OWN
        for root in baseline.roots:
            self._reach(root, root.value)

    def edits(self, section: int) -> Edits:
        self._section, queue = section, self._queues[section]
        edits: Edits = {}
        while queue:
            node = queue.popleft()
            for change in self._visit(node, self.holders[node]):
                try:
                    with self.packer.whole_or_not_at_all():
                        self._add(change, edits)
                except Unsaveable as error:
                    self.gaps.append(Gap(change, error.at(self._baseline.path_of(change.slot))))
        return edits

    def _reach(self, node: Node, value: Any) -> bool:
        """False if another object holds the node's place already."""
        if node in self.holders:
            return self.holders[node] is value
        self.holders[node] = value
        self._queues[max(self._section, _SECTIONS.get(node.zone, OWN))].append(node)
        return True

    def _visit(self, node: Node, value: Any) -> list[Change]:
        baseline = self._baseline
        if node.kind is Kind.STATEFUL:
            return [
                *self._stale_parts(node, value),
                Change(node, Slot(node.name, WHOLE), None, value.state_dict()),
            ]
        if self._choose:
            changes = self._choose(node)
        elif node.kind is Kind.TABLE and node.is_always_saved:
            changes = [Change(node, Slot(node.name, WHOLE), None, dict(enumerate(value.rows)))]
        else:
            changes = baseline.member_changes(node, value) + self._content(node, value)
        if node.zone is Zone.GLOBALS:
            changes = list({c.slot: c for c in (*baseline.pinned_changes(node), *changes)}.values())

        stand_ins = {c.slot: c.now for c in changes if self._stands_in(c, value is not node.value)}
        changes = [change for change in changes if change.slot not in stand_ins]
        gone = {change.slot for change in changes}
        is_refilled = bool(gone) and Slot(node.name, WHOLE) in gone
        for slot, child in node.children.items():
            if gone and (slot in gone or (is_refilled and slot.part == ENTRY)):
                continue
            held = stand_ins.get(slot, child.value) if stand_ins else child.value
            # Where both the old object and its stand-in are in use, the later one counts as new.
            if not self._reach(child, held) and slot.part in (ATTRIBUTE, ENTRY):
                self.packer.stand_ins.pop(id(held), None)
                changes.append(Change(node, slot, child.value, held))
        return sorted(changes, key=_order_of)

    def _stale_parts(self, node: Node, value: Any) -> Iterator[Change]:
        """Its attributes that are modules or optimizers which have been replaced."""
        for key, member in kinds.stored_attributes(value).items():
            is_part = kinds.kind_of_class(type(member)) in (Kind.MODULE, Kind.OPTIMIZER)
            part = self._baseline.node_of(member) if is_part else None
            if part and self.holders.get(part, part.value) is not part.value:
                yield Change(node, Slot(node.name, ATTRIBUTE, key), member, member)

    def _content(self, node: Node, value: Any) -> list[Change]:
        """What an array, a generator or an opaque object holds, if a checkpoint needs that."""
        if node.zone is Zone.WEIGHTS:
            is_parameter = isinstance(value, nn.Parameter) and node.form is not None
            is_needed = is_parameter and (value.shape, value.dtype) != node.form[:2]
        else:
            is_needed = node.is_always_saved or self._baseline.has_new_content(node, value)
        if is_needed and node.kind is Kind.CONTAINER:
            value = kinds.items_of(value)
        return [Change(node, Slot(node.name, WHOLE), None, value)] if is_needed else []

    def _stands_in(self, change: Change, is_in_stand_in: bool) -> bool:
        """Whether the new object takes the old one's place, so that a restore fills the old one.

        That is for what cannot be rebuilt, such as a module that is replaced by a copy, and for
        all that is inside such a copy.
        """
        owner, slot, start, now = change
        is_alike = type(kinds.unwrapped(start)) is type(kinds.unwrapped(now))
        node = self._baseline.node_of(start) if is_alike and slot.part != WHOLE else None
        if node is None or node.zone in (Zone.DATA, Zone.GLOBALS):
            return False
        if node in self.holders:
            return self.holders[node] is now
        if self._baseline.node_of(now) or id(now) in self.packer.stand_ins:
            return False
        is_copy = is_in_stand_in and node.parent is owner
        if isinstance(now, FunctionType):
            may_stand_in = is_copy and now.__code__ is start.__code__
        elif node.kind in (Kind.OPAQUE, Kind.TOOL):
            may_stand_in = not self._baseline.has_new_content(node, now)
        else:
            is_built_once = node.kind in (Kind.MODULE, Kind.OPTIMIZER) or (
                node.kind is Kind.STATEFUL and _has_same_options(start, now)
            )
            is_weight = node.zone is Zone.WEIGHTS and now.dtype == start.dtype
            may_stand_in = is_copy or is_built_once or is_weight
        if may_stand_in and not isinstance(now, LRScheduler):
            self.packer.stand_ins[id(now)] = node
            return True
        return False

    def _add(self, change: Change, edits: Edits) -> None:
        node, slot, _, now = change
        packer, path = self.packer, self._baseline.path_of(slot)
        if kinds.kind_of_class(type(now)) is Kind.IGNORED and not packer.name_of(now):
            if node.zone is Zone.GLOBALS:  # so that its flag is left out too
                raise Unsaveable(path, "it is not state")
            return
        _check(change, path)
        packer.is_in_state_dict = node.kind is Kind.STATEFUL
        packer.is_in_layer = node.kind is Kind.MODULE or node.zone is Zone.INNER
        if slot.part == ENTRY:
            slot = slot._replace(key=packer.pack_key(slot.key, node.name))
            path = str(slot)  # by the key's own name, even if the key is a stand-in
        if slot.part != WHOLE or node.kind in (Kind.CONTAINER, Kind.STATEFUL):
            edits[slot] = packer.with_deep_parts(packer.pack(now, path))
        elif node.kind is not Kind.TABLE:
            edits[slot] = packer.content_of(now, path)
        else:
            rows = list(now.values())
            # New views, or the arrays would be packed as references to themselves.
            if isinstance(node.value, ArrayTable):
                rows = list(map(_view_of, rows))
            edits[slot] = np.array(list(now)), packer.with_deep_parts(packer.pack_many(rows, path))


def _has_same_options(start: Any, now: Any) -> bool:
    """Whether the plain attributes that their `state_dict` leaves out are equal."""
    old, new = kinds.stored_attributes(start), kinds.stored_attributes(now)
    state = now.state_dict()
    keys = new.keys() - (state.keys() if isinstance(state, dict) else ())
    return all(kinds.is_same(old.get(key), new[key]) for key in keys if is_scalar(new[key]))


def _view_of(array: Any) -> Any:
    return array.detach() if isinstance(array, Tensor) else array.view()


def _order_of(change: Change) -> tuple[bool, str]:
    """Attributes by name, since a resumed run may have set them in another order."""
    is_by_name = change.slot.part == ATTRIBUTE and not isinstance(change.now, nn.Module)
    return is_by_name, change.slot.key if is_by_name else ""


def _check(change: Change, path: str) -> None:
    """Raises for a change that no value could put back."""
    node, slot, start, now = change
    if node.kind in (Kind.OPAQUE, Kind.TOOL, Kind.TUPLE, Kind.BINDING) and node.attributes is None:
        problem = f"this {type(node.value).__name__} has changed, and trainloop cannot see inside"
        raise Unsaveable(path, problem, "Keep what changes in plain values or tensors")
    if node.kind is Kind.BINDING or (node.kind is Kind.TUPLE and slot.part != ATTRIBUTE):
        raise Unsaveable(path, "it was replaced by one that holds something else", BEFORE_FIT)
    if node.zone is Zone.WEIGHTS and slot.part == WHOLE:
        shape, dtype, _ = node.form
        problem = f"it was {dtype}{list(shape)} at the start, and is {now.dtype}{list(now.shape)}"
        raise Unsaveable(path, problem, "Give it its final shape and type before fit")
    if slot.part != ATTRIBUTE or not isinstance(node.value, nn.Module | Tensor):
        return
    if slot.key in kinds.HOOKS:
        old, new = ([] if hooks is ABSENT else list(hooks) for hooks in (start, now))
        if len(new) > len(old):
            added = next((hook for hook in new if id(hook) not in map(id, old)), new[-1])
            raise Unsaveable(path, "a hook was added during the run", BEFORE_FIT, culprit=added)
    elif node.kind is Kind.MODULE and node.zone not in (Zone.DATA, Zone.LOADER):
        layers = kinds.unwrapped(node.value)._modules
        is_layer = isinstance(start, nn.Module) or slot.key in layers
        if is_layer or isinstance(start, nn.Parameter):
            problem = "a layer or a parameter was added, removed or replaced during the run"
            raise Unsaveable(path, problem, "Build all layers before fit, and switch by a flag")
