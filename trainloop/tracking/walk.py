"""The one walk over the user's objects. It gives each a node, and visits each once."""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from itertools import compress, repeat
from operator import attrgetter, is_
from pathlib import PurePath
from types import FunctionType, MethodType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import Dataset

from trainloop import secrets
from trainloop.tracking import kinds, settings
from trainloop.tracking.captured import ATTRIBUTE, ENTRY, WHOLE, Slot, join
from trainloop.tracking.kinds import LONG, Kind, View
from trainloop.tracking.nodes import Node, Zone
from trainloop.tracking.tables import ArrayTable, Index, Table, are_distinct, ids_of, picked

# Up to this many tensors in a collection keep a node each, as a model's weights should.
MANY = 1024
_ROW_KINDS = (Kind.CONTAINER, Kind.TUPLE, Kind.OBJECT)
_LEAF_KINDS = (Kind.GENERATOR, Kind.OPAQUE, Kind.TOOL, Kind.IGNORED)
_DATA_KINDS = (Kind.ARRAY, Kind.GENERATOR, Kind.CONTAINER, Kind.TUPLE)
_MAX_RECURSION = 40
MAX_NAME_LENGTH = 300


@dataclass(frozen=True)
class Scope:
    """Where a walk stops."""

    left_out: Collection[str] = ()
    stops_at: Callable[[Any], bool] = lambda value: False
    attributes_of: Callable[[Any], dict[str, Any]] = kinds.attributes_of
    # Other walks, whose objects this one refers to by their names there.
    peers: list["Walk"] = field(default_factory=list)


class Walk:
    """Finds all that its roots lead to, in an order that depends on those objects alone.

    So the same program gives the same names in every process. Containers, records and modules come
    first, and what is inside other objects later, which gives each object its plainest name.

    Args:
        scope: Where to stop.
        max_cells: How many values to note inside the items of long collections.
        is_for_saving: Otherwise optimizers are not entered, and no `state_dict` is asked for.
    """

    def __init__(self, scope: Scope, max_cells: float, is_for_saving: bool) -> None:
        self.scope, self.is_for_saving = scope, is_for_saving
        self.nodes: dict[str, Node] = {}
        self.roots: list[Node] = []
        # The rows of long collections, which have no nodes of their own.
        self.rows = Index()
        # The classes and functions that were met, and whether the first way to each was direct.
        self.definitions: dict[Any, bool] = {}
        # Paths and secrets may differ at the next start, so a checkpoint refers to them by name.
        # These two go from the text to the name, and back.
        self.volatile: dict[str, str] = {}
        self.volatile_texts: dict[str, str] = {}
        # The values of each long collection, by its name.
        self.long_lists: dict[str, Sequence[Any]] = {}
        self.has_met_peers = False

        if is_for_saving:
            secrets.remember_environment()
        self._by_id: dict[int, Node] = {}
        self._cells_left = max_cells
        self._later: deque[Node] = deque()
        self._last: deque[Node] = deque()
        self._left_out: dict[str, set[str]] = defaultdict(set)
        for path in scope.left_out:
            owner, dot, key = path.rpartition(".")
            self._left_out[owner if dot else "trainer"].add(key)

    @property
    def with_peers(self) -> list["Walk"]:
        return [self, *self.scope.peers]

    def add_root(self, name: str, value: Any, zone: Zone) -> None:
        kind = kinds.kind_of_class(type(value))
        node = Node(name, kind, zone, is_direct=zone is Zone.TRAINER)
        self.roots.append(self._register(node, value))
        self._enter(node, depth=0)
        while self._later or self._last:
            self._enter((self._later or self._last).popleft(), depth=0)

    def add_leaf(self, name: str, value: Any) -> None:
        """Name an object that others may refer to, but that is not this walk's to enter."""
        self._register(Node(name, Kind.IGNORED, Zone.TRAINER), value)

    def node_of(self, value: Any) -> Node | None:
        value = kinds.unwrapped(value)
        node = self._by_id.get(id(value))
        return node if node is not None and kinds.unwrapped(node.value) is value else None

    def name_of_id(self, number: int) -> str | None:
        node = self._by_id.get(number)
        return node.name if node and node.value is not None else None

    def known_ids(self) -> np.ndarray:
        return np.fromiter(self._by_id, np.int64, len(self._by_id))

    def path_of(self, slot: Slot) -> str:
        return slot.owner if slot.part == WHOLE else join(slot.owner, self.label_of(slot.key))

    def is_left_out(self, path: str) -> bool:
        return settings.is_under(path, self.scope.left_out)

    def attributes_of(self, value: Any, path: str) -> dict[str, Any]:
        return self._without_left_out(self.scope.attributes_of(value), path)

    def items_of(self, container: Any, path: str) -> Any:
        items = kinds.items_of(container)
        return self._without_left_out(items, path) if isinstance(items, dict) else items

    def _without_left_out(self, members: dict[Any, Any], path: str) -> dict[Any, Any]:
        for key in self._left_out.get(path, ()):
            members.pop(key, None)
        return members

    def _register(self, node: Node, value: Any) -> Node:
        if len(node.name) > MAX_NAME_LENGTH:  # down a linked list
            node.name = f"{node.name[: MAX_NAME_LENGTH // 2]}...{len(self.nodes)}"
        while node.name in self.nodes:
            node.name += "'"
        node.held, self.nodes[node.name] = value, node
        if node.zone is not Zone.STATE_DICT:
            self._by_id[id(kinds.unwrapped(value))] = node
        if node.kind not in (Kind.IGNORED, Kind.TABLE) and not isinstance(value, View):
            is_definition = isinstance(value, FunctionType | type)
            definition = value if is_definition else type(kinds.unwrapped(value))
            self.definitions.setdefault(definition, node.is_direct)
        return node

    def _enter(self, node: Node, depth: int) -> None:
        value, kind = node.value, node.kind
        if kind is Kind.STATEFUL:
            state = value.state_dict()
            node.items = state if isinstance(state, dict) else {"state": state}
            self._add_members(node, ENTRY, node.items.items(), depth)
            return
        if kind in (Kind.CONTAINER, Kind.TUPLE):
            node.items = items = self.items_of(value, node.name)
            self._add_items(node, items, depth)
            if type(value).__module__ in ("builtins", "collections"):
                return
        if not isinstance(value, np.ndarray):
            node.attributes = attributes = self.attributes_of(value, node.name)
            # The groups come first, since they share their values with `defaults`.
            if kind is Kind.OPTIMIZER and "param_groups" in attributes:
                self._add_members(node, ATTRIBUTE, [("param_groups", value.param_groups)], depth)
            self._add_members(node, ATTRIBUTE, attributes.items(), depth)

    def _add_items(self, node: Node, items: Any, depth: int) -> None:
        is_mapping = isinstance(items, dict)
        values = items if type(items) is list else list(items.values() if is_mapping else items)
        is_of_rows = len(values) > LONG and kinds.kind_of_class(type(values[0])) in _ROW_KINDS
        if isinstance(items, set):  # its order differs between processes, so it cannot give names
            return
        if (is_of_rows or len(values) > MANY) and node.zone is not Zone.UPDATES:
            if node.zone is not Zone.STATE_DICT:
                self._add_in_bulk(node, values, depth)
        elif is_mapping:
            for number, key in enumerate(filter(is_object, items)):
                self._add(key, Slot(node.name, "key", number), node, f"key{number}", depth)
            self._add_members(node, ENTRY, items.items(), depth)
        else:
            self._add_members(node, ENTRY, enumerate(values), depth)

    def _add_members(self, node: Node, part: str, members: Any, depth: int) -> None:
        for key, value in members:
            if type(value) not in (int, float, bool, type(None)):
                self._add(value, Slot(node.name, part, key), node, self.label_of(key), depth)

    def label_of(self, key: Any) -> Any:
        """How a key reads in a path. An object's own text may hold its address."""
        if type(key) is str:
            return secrets.hide(key) if secrets.holds_secret(key) else key
        if not is_object(key):
            return (type(key) is int and self.name_of_id(key)) or key
        node = self.node_of(key)
        return node.name if node else type(key).__name__

    def _add(self, value: Any, slot: Slot, parent: Node, label: Any, depth: int) -> None:
        name = join(parent.name, label)
        if not is_object(value):
            self._note_texts(value, name, is_state=parent.kind is Kind.STATEFUL)
        elif node := self.node_of(value) or self._new_node(value, name, slot, parent):
            is_new = node.slot is slot
            parent.children[slot] = node
            if is_new:
                self._schedule(node, depth + 1)

    def _note_texts(self, value: Any, name: str, is_state: bool = False) -> None:
        if isinstance(value, str | PurePath) and not isinstance(value, Enum):
            text = str(value)
            # Not one in a `state_dict`, such as a `page_token`, whose next value may contain it.
            if self.is_for_saving and not is_state:
                secrets.remember(name, text)
            is_secret = secrets.is_secret(name, text) or secrets.holds_secret(text)
            if is_secret or settings.is_path(name, text):
                self.volatile.setdefault(text, name)
                self.volatile_texts[name] = text
        elif isinstance(value, tuple):
            if len(value) > MANY:
                self.long_lists[name] = value
            for number, item in enumerate(value if len(value) <= MANY else ()):
                self._note_texts(item, f"{name}.{number}")
        if type(value).__module__ != "builtins":  # an Enum or a named tuple, of which more may come
            self.definitions.setdefault(type(value), True)

    def _new_node(self, value: Any, name: str, slot: Slot, parent: Node) -> Node | None:
        """None for an object that is left to a peer."""
        kind = kinds.kind_of(value)
        zone = _zone_of(value, kind, slot, parent)
        is_direct = zone is not Zone.LOADER and _is_direct_member(parent, slot)
        is_passed_over = zone is Zone.GLOBALS and not _is_saved_global(value, kind, parent)
        if kind is Kind.STATEFUL and (not self.is_for_saving or zone in (Zone.DATA, Zone.GLOBALS)):
            kind = kinds.plain_kind_of_class(type(value))
        # The Trainer saves its containers and records itself, even where the data holds them too.
        is_plain_object = kind is Kind.OBJECT and not settings.is_record(value)
        may_be_shared = is_direct and not is_plain_object and not _is_loader_or_dataset(value)
        found = (peer.node_of(value) for peer in self.scope.peers)
        if any(node and node.kind is not Kind.IGNORED for node in found):
            self.has_met_peers = True
            if not (may_be_shared or (zone is Zone.GLOBALS and kind is Kind.CONTAINER)):
                return None
        if self.scope.stops_at(value) or is_passed_over:
            kind = Kind.IGNORED
        return self._register(Node(name, kind, zone, parent, slot, is_direct), value)

    def _schedule(self, node: Node, depth: int) -> None:
        value, kind = node.value, node.kind
        if kind in _LEAF_KINDS or (kind is Kind.OPTIMIZER and not self.is_for_saving):
            return
        assert node.slot is not None
        holds_parameters = node.zone is Zone.UPDATES and node.slot.key in ("params", "state")
        if kind is Kind.MODULE:
            self._enter_module(node, depth)
        # These refer to objects that a later attribute may give a better name.
        elif holds_parameters or (isinstance(value, dict) and is_object(next(iter(value), 0))):
            self._last.append(node)
        elif depth > _MAX_RECURSION or not (kind is Kind.ARRAY or _is_direct_through(node)):
            self._later.append(node)
        else:
            self._enter(node, depth)

    def _enter_module(self, root: Node, depth: int) -> None:
        """Layers and weights get their usual names before any attribute can give them others."""
        is_saved_here = root.zone not in (Zone.DATA, Zone.LOADER, Zone.GLOBALS)
        root.has_weights = is_saved_here and next(root.value.parameters(), None) is not None
        for node in list(self._layers_and_weights(root, root.has_weights)):
            self._enter(node, depth)

    def _layers_and_weights(self, layer: Node, has_weights: bool) -> Iterator[Node]:
        yield layer
        module = kinds.unwrapped(layer.value)
        left_out = self._left_out.get(layer.name, ())
        for members in (module._parameters, module._buffers, module._modules):
            for key, value in members.items():
                if value is None or self.node_of(value):
                    continue
                slot = Slot(layer.name, ATTRIBUTE, key)
                node = self._new_node(value, join(layer.name, key), slot, layer)
                if node and key in left_out:  # an optimizer may still refer to it by this name
                    node.kind = Kind.IGNORED
                if node is None or node.kind is Kind.IGNORED:
                    continue
                if node.kind is Kind.MODULE:
                    yield from self._layers_and_weights(node, has_weights)
                    continue
                if has_weights and key not in module._non_persistent_buffers_set:
                    node.zone = Zone.WEIGHTS
                yield node

    def _add_in_bulk(self, parent: Node, values: list[Any], depth: int) -> None:
        """A table for each class that many of these values have, and a node for any other."""
        self.long_lists[parent.name] = values
        if len(values) > max(self._cells_left, MANY) and not self.is_for_saving:
            return
        classes = set(map(type, values))
        for cls in sorted(classes, key=attrgetter("__qualname__")):
            kind = kinds.kind_of_class(cls)
            if kind is Kind.VALUE:
                continue
            group = values
            if len(classes) > 1:
                group = list(compress(values, map(is_, map(type, values), repeat(cls))))
            is_row = kind in _ROW_KINDS and not issubclass(cls, Dataset | Tensor | set | frozenset)
            is_tabled = is_row or (kind is Kind.ARRAY and cls is not nn.Parameter)
            group, ids = self._unseen(group)
            name = join(parent.name, cls.__name__ if len(classes) > 1 else "rows")
            if is_tabled and len(group) > (LONG if is_row else MANY):
                self._add_table(Node(name, Kind.TABLE, parent.zone, parent), group, ids, depth)
            elif kind not in (Kind.OPAQUE, Kind.TOOL) or len(group) <= MANY:
                for number, value in enumerate(group):
                    slot = Slot(parent.name, WHOLE, (cls.__name__, number))
                    self._add(value, slot, parent, f"{cls.__name__}{number}", depth)

    def _unseen(self, values: list[Any]) -> tuple[list[Any], np.ndarray]:
        """Each value once, without those that are rows already."""
        ids = ids_of(values)
        firsts = np.arange(len(ids))
        if not are_distinct(ids):
            firsts = np.sort(np.unique(ids, return_index=True)[1])
        firsts = firsts[self.rows.locate(ids[firsts])[0] < 0]
        return (values, ids) if len(firsts) == len(ids) else (picked(values, firsts), ids[firsts])

    def _add_table(self, node: Node, rows: list[Any], ids: np.ndarray, depth: int) -> None:
        parent, first = node.parent, rows[0]
        assert parent is not None
        kind = kinds.kind_of(first)
        is_data = kind in _DATA_KINDS or (kind is Kind.OBJECT and node.zone is not Zone.GLOBALS)
        is_peers = any(peer.rows.name_of(first) for peer in self.scope.peers)
        is_direct = _is_direct_through(parent)
        if not is_data or (is_peers and not is_direct) or depth > 2 * _MAX_RECURSION:
            return
        node.slot, node.is_direct = Slot(parent.name, WHOLE, node.name), is_direct
        parent.children[node.slot] = self._register(node, rows)
        self.rows.add(node.name, rows, ids)
        self.definitions.setdefault(type(first), False)
        is_sized = kind in (Kind.CONTAINER, Kind.TUPLE) and self._cells_left < float("inf")
        if (sum(map(len, rows)) if is_sized else len(rows)) > self._cells_left:
            node.held = None  # the rows have names, but nothing is known of what they held
        elif kind is Kind.ARRAY:
            node.held = ArrayTable(rows)
        else:
            node.held = table = Table(rows)
            self._add_in_bulk(node, table.cells, depth + 1)
            self._cells_left -= len(table.cells)


def is_object(value: Any) -> bool:
    """As opposed to a value, or a tuple of values."""
    if isinstance(value, tuple):
        classes = set(map(type, value))
        if all(kinds.kind_of_class(cls) is Kind.VALUE for cls in classes):
            return False
        return len(value) > LONG or any(map(is_object, value))
    return kinds.kind_of_class(type(value)) is not Kind.VALUE


def is_loader(value: Any) -> bool:
    return hasattr(type(value), "__iter__") and "collate_fn" in kinds.stored_attributes(value)


def _is_loader_or_dataset(value: Any) -> bool:
    return isinstance(value, Dataset) or is_loader(value)


def _is_saved_global(value: Any, kind: Kind, parent: Node) -> bool:
    """Plain data is, and so is what is made for training, with the objects inside that."""
    if kind in _DATA_KINDS:
        return True
    if kind in (Kind.MODULE, Kind.OPTIMIZER, Kind.STATEFUL, Kind.BINDING):
        return not (_is_loader_or_dataset(value) or isinstance(value, MethodType))
    owners = [node.kind for node in parent.line()[:-1]]
    return kind is Kind.OBJECT and not set(owners) <= {*_DATA_KINDS, Kind.TABLE, Kind.BINDING}


def _is_direct_member(parent: Node, slot: Slot) -> bool:
    """A hook is not, nor is what an object with a `state_dict` keeps in its attributes."""
    is_hook = slot.part == ATTRIBUTE and slot.key in kinds.HOOKS
    is_in_stateful = parent.kind is Kind.OBJECT and hasattr(parent.value, "state_dict")
    return _is_direct_through(parent) and not (is_hook or is_in_stateful)


def _is_direct_through(node: Node) -> bool:
    if node.kind is Kind.TABLE:
        return node.is_direct and kinds.kind_of_class(type(node.value.rows[0])) is not Kind.OBJECT
    is_open = settings.is_record(node.value) or isinstance(node.value, View | Tensor)
    return node.is_direct and (is_open or node.kind not in (Kind.OBJECT, Kind.BINDING))


def _zone_of(value: Any, kind: Kind, slot: Slot, parent: Node) -> Zone:
    zone = parent.zone
    if zone in (Zone.DATA, Zone.GLOBALS, Zone.LOADER):
        return zone
    if parent.kind is Kind.STATEFUL or zone is Zone.STATE_DICT:
        return Zone.STATE_DICT if kind in _DATA_KINDS else Zone.TRAINER
    if parent.kind is Kind.OPTIMIZER:
        return Zone.UPDATES if slot.key in ("state", "param_groups") else Zone.INNER
    if parent.kind is Kind.MODULE or (zone is Zone.WEIGHTS and not isinstance(value, Tensor)):
        return Zone.INNER
    return Zone.LOADER if kind is Kind.OBJECT and is_loader(value) else zone
