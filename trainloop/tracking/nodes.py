"""One object as a walk found it, and how it has changed since."""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import compress, count
from operator import is_not
from typing import Any, NamedTuple

from trainloop.tracking import kinds
from trainloop.tracking.captured import ATTRIBUTE, ENTRY, WHOLE, Slot
from trainloop.tracking.kinds import ABSENT, LONG, Kind
from trainloop.tracking.tables import are_identical


class Zone(Enum):
    """Where the walk first met an object. It decides who saves it, and how strictly."""

    TRAINER = auto()
    # Among the attributes of a module or an optimizer, where libraries set themselves up late.
    INNER = auto()
    # A parameter or a persistent buffer, which its module's `state_dict` saves.
    WEIGHTS = auto()
    # An optimizer's `state` and `param_groups`, which are equal on all processes.
    UPDATES = auto()
    # A container or a tensor in a `state_dict`. It is made anew for each call.
    STATE_DICT = auto()
    # Inside a further loader on the Trainer.
    LOADER = auto()
    GLOBALS = auto()
    DATA = auto()


@dataclass(eq=False, slots=True)
class Node:
    """An object, with a shallow copy of what it held. `name` is the first path that led to it."""

    name: str
    kind: Kind
    zone: Zone
    parent: "Node | None" = None
    slot: Slot | None = None
    # Whether the way here leads through no plain object other than a record.
    is_direct: bool = False
    # A large tensor is held weakly, or one that training replaces would never be freed. Its
    # parent's copy then holds this node in its place.
    held: Any = None
    holds_nodes: bool = False

    attributes: dict[str, Any] | None = None
    items: Any = None
    children: dict[Slot, "Node"] = field(default_factory=dict)

    # For what changes in place: a value that differs once it has, and perhaps a copy of it.
    mark: Any = None
    copy: Any = None
    # A tensor's shape, type and device.
    form: Any = None
    is_always_saved: bool = False
    # A module that is no layer of another, and has parameters.
    has_weights: bool = False

    @property
    def value(self) -> Any:
        return self.held() if type(self.held) is Weak else self.held

    def line(self) -> "list[Node]":
        """This node, its parent, and so on up to the root."""
        found = [self]
        while parent := found[-1].parent:
            found.append(parent)
        return found

    @property
    def is_layer(self) -> bool:
        """Whether it is a module that its parent has registered."""
        if not (self.parent and self.slot) or self.parent.kind is not Kind.MODULE:
            return False
        return self.slot.key in kinds.unwrapped(self.parent.value)._modules

    def members(self) -> Iterator[tuple[Slot, Any]]:
        """What it held, apart from a set's items."""
        for key, value in (self.start_of(ATTRIBUTE) or {}).items():
            yield Slot(self.name, ATTRIBUTE, key), value
        items = self.start_of(ENTRY) or ()
        if not isinstance(items, set):
            for key, value in items.items() if isinstance(items, dict) else enumerate(items):
                yield Slot(self.name, ENTRY, key), value

    def start_of(self, part: str) -> Any:
        start = self.attributes if part == ATTRIBUTE else self.items
        if not self.holds_nodes or start is None:
            return start
        if isinstance(start, dict):
            return {key: _held(one) for key, one in start.items()}
        return [_held(one) for one in start]


def _held(member: Any) -> Any:
    if type(member) is not Node:
        return member
    # The node stands for a tensor that has been freed, since nothing else is the same as that.
    return member if member.value is None else member.value


class Weak(weakref.ref):
    """The walk's own weak reference, as opposed to one that the user holds."""


class Change(NamedTuple):
    """A slot that holds something else now. Its key is the live one. Either value may be ABSENT."""

    node: Node
    slot: Slot
    start: Any
    now: Any


def attribute_changes(node: Node, now: dict[str, Any]) -> list[Change]:
    start = node.start_of(ATTRIBUTE)
    if _is_untouched(start, now):
        return []
    pairs = ((key, start.get(key, ABSENT), now.get(key, ABSENT)) for key in start | now)
    return [
        Change(node, Slot(node.name, ATTRIBUTE, key), old, new)
        for key, old, new in pairs
        if not kinds.is_same(old, new)
    ]


def item_changes(node: Node, now: Any) -> list[Change]:
    """Entry by entry where a few were set or added, and otherwise the container as a whole."""
    start = node.start_of(ENTRY)
    whole = [Change(node, Slot(node.name, WHOLE), start, now)]
    if isinstance(start, set):
        return [] if start == now else whole
    # An optimizer's entries stay apart, so that its tensors are stored under their own names.
    most = len(now) if node.zone is Zone.UPDATES else LONG
    if isinstance(start, dict):
        if _is_untouched(start, now):
            return []
        keys = list(now)
        is_in_order = len(now) >= len(start) and all(map(kinds.is_same, start, keys))
        if not is_in_order or len(now) - len(start) > most:
            return whole
        old, new = [*start.values(), *[ABSENT] * (len(now) - len(start))], list(now.values())
    elif len(start) == len(now):
        if are_identical(start, now):
            return []
        keys, old, new = range(len(now)), start, now  # type: ignore[assignment]
    else:
        return whole
    changes = []
    for place in compress(count(), map(is_not, old, new)):
        if not kinds.is_same(old[place], new[place]):
            changes.append(
                Change(node, Slot(node.name, ENTRY, keys[place]), old[place], new[place])
            )
            if len(changes) > most:
                return whole
    return changes


def _is_untouched(start: dict[Any, Any], now: dict[Any, Any]) -> bool:
    is_alike = len(start) == len(now) and are_identical(start, now)
    return is_alike and are_identical(start.values(), now.values())
