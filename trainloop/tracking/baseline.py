"""What the user's objects held at one moment: it tells what has changed since, and undoes it."""

import sys
from collections.abc import Callable, Container, Iterable, Iterator
from functools import cached_property
from types import CellType, FunctionType, GeneratorType
from typing import Any, NamedTuple

from torch import nn
from torch.nn.parameter import is_lazy

from trainloop import bulk, sharded
from trainloop.hashing import content_hash
from trainloop.tracking import arrays, code, kinds
from trainloop.tracking.captured import ATTRIBUTE, ENTRY, WHOLE, Slot
from trainloop.tracking.code import Code, Variable
from trainloop.tracking.kinds import ABSENT, Kind, View
from trainloop.tracking.nodes import Change, Node, Weak, Zone, attribute_changes, item_changes
from trainloop.tracking.tables import ArrayTable, Index, ids_of
from trainloop.tracking.walk import Scope, Walk

# A tensor up to this size is always saved, wherever it sits on the Trainer.
_SMALL_BYTES = 2**20
_MAX_ARROW_BYTES = 16 * 2**20


class Effort(NamedTuple):
    """How closely a baseline looks. Each limit is a total, spent in the order of the walk."""

    # Values inside the items of long collections.
    cells: float
    # Past this, an array is known by its version and a sample.
    hashed_bytes: float
    # Past this, a change in place cannot be undone.
    copied_bytes: float = 0
    # Whether a checkpoint is made against it. See `Walk`.
    is_for_saving: bool = False
    # Whether objects in C are hashed, and parameters are treated as other tensors.
    is_thorough: bool = False


class Mark(NamedTuple):
    """Differs once an array has changed. One that is hashed whole needs no version."""

    hash: str
    version: int | None = None


class Baseline(Walk):
    """A walk that has also marked whatever changes in place.

    Args:
        roots: Each root by its name, with its zone.
        leaves: Objects by name that are not entered, wherever they turn up.
        variables: If given, the globals that the code names are entered too, where it is true for
            their values.
    """

    def __init__(
        self,
        roots: Iterable[tuple[str, Any, Zone]],
        scope: Scope,
        effort: Effort,
        leaves: dict[str, Any] | None = None,
        variables: Callable[[Any], bool] | None = None,
    ) -> None:
        super().__init__(scope, effort.cells, effort.is_for_saving)
        self.effort = effort
        self._leaves = leaves or {}
        self._pinned: dict[Node, dict[Slot, None]] = {}
        self._imported = set(sys.modules) if effort.is_for_saving else set()
        with bulk.collector_paused():
            for name, value in self._leaves.items():
                self.add_leaf(name, value)
                self.definitions.setdefault(type(value), True)
            for name, value, zone in roots:
                self.add_root(name, value, zone)
            self.code = Code(list(self.definitions) if variables else [])
            if variables:
                chosen = {k: v for k, v in self.code.variables.items() if variables(v.read())}
                self.add_root("globals", _Variables(chosen), Zone.GLOBALS)
            self._mark_all()

    def again(self, effort: Effort, scope: Scope | None = None) -> "Baseline":
        """A baseline of the same roots as they are now."""
        roots = [(root.name, root.value, root.zone) for root in self.roots]
        return Baseline(roots, scope or self.scope, effort, self._leaves)

    # What changes in place.

    def _mark_all(self) -> None:
        effort, hashed = self.effort, []
        hashed_left, copied_left = effort.hashed_bytes, effort.copied_bytes
        for node in self.nodes.values():
            value = node.value
            if node.kind is Kind.GENERATOR:
                node.copy, node.mark = arrays.copy_of(value), content_hash(value)
                node.is_always_saved = node.zone not in (Zone.GLOBALS, Zone.STATE_DICT)
            elif node.kind in (Kind.OPAQUE, Kind.TOOL):
                is_watched = node.kind is Kind.OPAQUE or node.zone is Zone.TRAINER
                if effort.is_thorough and is_watched and node.zone is not Zone.LOADER:
                    node.mark = self.hash_opaque(value)
            elif isinstance(value, set) and effort.is_thorough:
                # A set gives its objects no names, so all that can be known is whether they change.
                if any(kinds.kind_of_class(cls) is Kind.OBJECT for cls in set(map(type, value))):
                    node.mark = self.hash_opaque(value)
            elif isinstance(value, ArrayTable):
                node.is_always_saved = node.is_direct and effort.is_for_saving
                if copied_left and (size := sum(map(arrays.size_of, value.rows))) <= copied_left:
                    copied_left -= size
                    value.keep_copies()
            elif node.kind is Kind.ARRAY and not is_lazy(value):
                is_weight = isinstance(value, nn.Parameter) and node.zone is not Zone.DATA
                if is_weight and not effort.is_thorough:
                    continue
                size = arrays.size_of(value)
                if size <= copied_left:
                    copied_left -= size
                    node.copy = arrays.copy_of(value)
                # What a checkpoint holds must not depend on a process's own rows.
                if effort.is_for_saving and (node.is_direct or sharded.is_sharded(value)):
                    hashed.append(node)
                # A global teacher would otherwise be hashed whole in each pause.
                elif size <= hashed_left and not (is_weight and node.zone is Zone.GLOBALS):
                    hashed_left -= size
                    hashed.append(node)
                else:
                    node.mark = Mark(arrays.hash_of_sample(value), arrays.version_of(value))
        sources = [node.value if node.copy is None else node.copy for node in hashed]
        digests = bulk.hashes(sources, of_whole=effort.is_for_saving)
        for node, digest in zip(hashed, digests, strict=True):
            node.mark = Mark(digest)
            if effort.is_for_saving:
                self._choose_how_to_save(node)

    def _choose_how_to_save(self, node: Node) -> None:
        value = node.value
        node.form = value.shape, value.dtype, getattr(value, "device", None)
        # Saved even if unchanged, since the next start may have drawn other random numbers.
        is_small = arrays.size_of(value) <= _SMALL_BYTES
        is_ours = node.zone in (Zone.TRAINER, Zone.INNER, Zone.UPDATES)
        is_storable = arrays.why_unstorable(value) is None
        node.is_always_saved = is_ours and is_storable and (node.is_direct or is_small)
        if node.is_always_saved and not is_small:
            self._hold_weakly(node)

    def _hold_weakly(self, node: Node) -> None:
        parent, slot = node.parent, node.slot
        if parent and slot and slot.part in (ATTRIBUTE, ENTRY) and parent.kind is not Kind.TUPLE:
            (parent.attributes if slot.part == ATTRIBUTE else parent.items)[slot.key] = node  # type: ignore[index]
            parent.holds_nodes, node.held = True, Weak(node.value)

    def revive(self, node: Node, value: Any) -> None:
        """Let this tensor be the node's, whose own has been freed."""
        node.held, self._by_id[id(value)] = Weak(value), node

    def hash_opaque(self, value: Any) -> str:
        """A hash that leaves out the objects which have nodes. It holds only in this process."""

        def token_for(part: Any) -> Any:
            # Arrow's objects are immutable, and one may be a whole dataset, too large to hash.
            if code.package_of(type(part)) == "pyarrow":
                size = getattr(part, "nbytes", 0)
                return id(part) if part is value else size > _MAX_ARROW_BYTES and size
            is_known = any(walk.node_of(part) for walk in self.with_peers)
            return part is not value and (
                is_known or kinds.kind_of_class(type(part)) is Kind.IGNORED
            )

        if isinstance(value, GeneratorType) and value.gi_frame:
            return content_hash([value.gi_frame.f_lasti, dict(value.gi_frame.f_locals)], token_for)
        try:
            return content_hash(value, token_for)
        except Exception:  # it cannot be read, or is nested too deeply
            return type(value).__name__

    def has_new_content(self, node: Node, value: Any) -> bool:
        if node.mark is None:
            return False
        if node.kind is Kind.GENERATOR:
            return bool(content_hash(value) != node.mark)
        if node.kind is not Kind.ARRAY:
            return bool(self.hash_opaque(value) != node.mark)
        if node.mark.version is None:
            value = sharded.whole(value) if self.is_for_saving else value
            return bool(arrays.hash_of(value) != node.mark.hash)
        return bool(Mark(arrays.hash_of_sample(value), arrays.version_of(value)) != node.mark)

    # What has changed.

    def member_changes(self, node: Node, value: Any) -> list[Change]:
        """How `value`, which is the node's object or stands in for it, differs from the start."""
        if node.kind is Kind.TABLE:
            rows = value.changes() if value else None
            return [Change(node, Slot(node.name, WHOLE), None, rows)] if rows else []
        found = []
        if node.attributes is not None:
            found += attribute_changes(node, self.attributes_of(value, node.name))
        if node.items is not None and node.kind is not Kind.STATEFUL:
            found += item_changes(node, self.items_of(value, node.name))
        return found

    def changes(self, spared: Container[Zone] = (), with_tables: bool = True) -> Iterator[Change]:
        """All of them, except in weights and in what is saved whether it has changed or not."""
        for node in self.nodes.values():
            if node.zone is Zone.STATE_DICT or node.zone in spared or (value := node.value) is None:
                continue
            if node.kind is Kind.TABLE and not with_tables:
                continue
            if node.kind is not Kind.TUPLE or node.attributes is not None:
                yield from self.member_changes(node, value)
            is_saved_anyway = node.zone is Zone.WEIGHTS or node.is_always_saved
            is_skipped = is_saved_anyway and self.is_for_saving and node.kind is Kind.ARRAY
            if not is_skipped and self.has_new_content(node, value):
                yield Change(node, Slot(node.name, WHOLE), node.copy, value)

    def changed_variables(self) -> set[str]:
        others = [zone for zone in Zone if zone is not Zone.GLOBALS]
        pinned = [change for node in self._pinned for change in self.pinned_changes(node)]
        changes = [*self.changes(spared=others), *pinned]
        return {c.node.line()[-2].name if c.node.parent else str(c.slot) for c in changes}

    def has_variable(self, variable: Variable) -> bool:
        """Whether this is one of its globals, and of a kind that it saves."""
        places = {one.place for one in self.code.variables.values()}
        return variable.place in places and is_variable_data(variable.read())

    def set_start(self, node: Node, slot: Slot, value: Any) -> None:
        """Set a slot, as if it had held this value from the start."""
        if node.zone is not Zone.STATE_DICT and node.kind not in (Kind.STATEFUL, Kind.TUPLE):
            (node.attributes if slot.part == ATTRIBUTE else node.items)[slot.key] = value  # type: ignore[index]
            self.put(node, slot, value)

    def pin(self, edits: Iterable[Slot]) -> None:
        """Count these globals as changed from now on.

        An earlier run in this process may have set them already, and a new process would not have.
        """
        for slot in edits:
            if node := self.nodes.get(slot.owner):
                own = slot if slot.part == ATTRIBUTE else Slot(slot.owner, WHOLE)
                self._pinned.setdefault(node, {})[own] = None

    def pinned_changes(self, node: Node) -> Iterator[Change]:
        for slot in self._pinned.get(node, ()):
            if slot.part == ATTRIBUTE:
                yield Change(node, slot, None, kinds.attributes_of(node.value).get(slot.key))
            elif node.kind is not Kind.TABLE:
                is_container = node.kind is Kind.CONTAINER
                yield Change(
                    node, slot, None, kinds.items_of(node.value) if is_container else node.value
                )

    def undo_all(self) -> None:
        for change in list(self.changes()):
            self.undo(change)

    def undo(self, change: Change) -> bool:
        """Returns False if there is no copy to go back to."""
        node, slot, start, now = change
        if node.kind is Kind.TABLE:
            return bool(node.value.undo(now))
        if start is None and slot.part == WHOLE:
            return False
        self.put(node, slot, start)
        return True

    def has_part(self, node: Node, part: str) -> bool:
        """Whether the object is still of a kind that a checkpoint's slot fits."""
        if part == WHOLE:
            return node.kind in (*_PLAIN_KINDS, Kind.STATEFUL, Kind.TABLE)
        return (node.attributes if part == ATTRIBUTE else node.items) is not None

    def put(self, node: Node, slot: Slot, value: Any) -> None:
        """Set a slot of the node's own object."""
        owner = node.value
        if slot.part == ATTRIBUTE:
            kinds.set_attribute(owner, slot.key, value)
        elif slot.part == ENTRY:
            kinds.set_entry(owner, slot.key, value)
        elif node.kind is Kind.CONTAINER:
            kept = {k: owner[k] for k in self._left_out.get(node.name, ()) if k in owner}
            kinds.refill(owner, value | kept if kept else value)
        elif node.kind is Kind.TABLE:
            owner.apply(value)
        elif node.kind is Kind.STATEFUL:
            owner.load_state_dict(value)
        else:
            arrays.overwrite(owner, value)

    # What a checkpoint may refer to by name.

    @cached_property
    def texts(self) -> Index:
        """The long lists, in which a text may be found. Few runs ever need this."""
        index = Index()
        for name, values in self.long_lists.items():
            if len(values):
                index.add(f"{name}.<text>", values, ids_of(values))
        return index

    @cached_property
    def named_definitions(self) -> dict[str, Any]:
        """The classes and functions that were met, and the user's that stand beside them.

        They go by their own names, since a script's module has another name when it is imported.
        """
        found = [*self.definitions, *self.code.definitions]
        homes = {one.__module__: None for one in found if code.is_users(one)}
        for home in homes:
            members = getattr(sys.modules.get(home), "__dict__", {}).values()
            found += [one for one in members if isinstance(one, type) and code.is_users(one)]
        users = [one for one in found if isinstance(one, type) and code.is_users(one)]
        found += [one for cls in users for one in vars(cls).values() if type(one) is FunctionType]
        named: dict[str, Any] = {}
        for one in dict.fromkeys(found):
            if code.is_users(one) or (isinstance(one, type) and "<locals>" in one.__qualname__):
                name = one.__qualname__
                named[f"{one.__module__}.{name}" if name in named else name] = one
        return named

    @cached_property
    def libraries(self) -> set[str]:
        """The packages outside the standard library that the walk has met or the code names."""
        classes = (base for one in self.definitions for base in getattr(one, "__mro__", [one]))
        found = {code.package_of(one) for one in classes if not code.is_users(one)}
        return (found | self.code.libraries | {"torch", "numpy"}) - sys.stdlib_module_names

    def was_imported(self, module: str) -> bool:
        return module in self._imported


class _Variables(View):
    """Globals, closure cells and attributes of classes, by their names."""

    def __init__(self, variables: dict[str, Variable]) -> None:
        self.variables = variables

    def read(self) -> dict[str, Any]:
        return {name: variable.read() for name, variable in self.variables.items()}

    def write(self, key: str, value: Any) -> None:
        if key not in self.variables or value is ABSENT:
            return
        holder, attribute = self.variables[key]
        if isinstance(holder, type | CellType):
            setattr(holder, attribute, value)
        else:
            vars(holder)[attribute] = value


def is_variable_data(value: Any) -> bool:
    """Whether a global may hold state. A class, a function or a library's object does not."""
    made_for_training = Kind.MODULE, Kind.OPTIMIZER, Kind.STATEFUL, Kind.BINDING
    return kinds.kind_of_class(type(value)) in (*_PLAIN_KINDS, *made_for_training)


_PLAIN_KINDS = (Kind.VALUE, Kind.ARRAY, Kind.GENERATOR, Kind.CONTAINER, Kind.TUPLE)
