"""What the Trainer's code does to the data. What loading does, such as filling a cache, is not."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import filterfalse
from typing import Any

import torch

from trainloop import secrets
from trainloop.tracking import code, kinds, set_up, settings
from trainloop.tracking.baseline import Baseline, Effort, is_variable_data
from trainloop.tracking.capture import GLOBALS, OWN, Capture, Gap
from trainloop.tracking.captured import ATTRIBUTE, ENTRY, WHOLE, Slot, Unsaveable
from trainloop.tracking.kinds import ABSENT, Kind
from trainloop.tracking.lookout import Lookout
from trainloop.tracking.nodes import Change, Node, Zone
from trainloop.tracking.restore import Restore
from trainloop.tracking.walk import Scope

HASHED_BYTES = 2 * 2**30
_COPIED_BYTES = 256 * 2**20
QUICK = Effort(cells=100_000, hashed_bytes=256 * 2**20)
THOROUGH = Effort(cells=math.inf, hashed_bytes=HASHED_BYTES, is_thorough=True)
# Where nothing is going to change the data, the baseline serves only to recognise it.
_ONLY_TO_RECOGNISE = Effort(cells=5_000_000, hashed_bytes=HASHED_BYTES, is_for_saving=True)
# In `claims`: a key for all of an object's slots, and an owner for the rows of all tables.
_ALL, _ROWS = "*", "<rows>"


class Curriculum:
    """Claims each slot under one loader that is written to while it watches, and saves those.

    `saved` is a copy of what they held after the last such write.

    Args:
        root: Shows the loader.
        scope: Where the data ends.
        device: The run's.
        may_change: Whether any of the user's code runs between the epochs.
    """

    def __init__(
        self, root: kinds.View, scope: Scope, device: torch.device, may_change: bool
    ) -> None:
        effort = Effort(math.inf, HASHED_BYTES, _COPIED_BYTES, is_for_saving=True)
        self.baseline = Baseline(
            [("trainer", root, Zone.DATA)],
            scope,
            effort if may_change else _ONLY_TO_RECOGNISE,
            variables=is_variable_data,
        )
        self.saved: dict[str, Any] = {}
        # The objects in `saved` by name, which the Trainer may hold too.
        self.made: dict[str, Any] = {}
        self.gaps: dict[str, Unsaveable] = {}
        # The Trainer's own baseline, once there is one.
        self.trainer: Baseline | None = None
        self.is_stream = False
        # Whether the Trainer's code has a way to the data. If not, no lookout is needed.
        self._is_within_reach = False
        # What identifies the data, once that has been worked out.
        self.values: dict[str, Any] | None = None
        self._scope, self._device = replace(scope, peers=list(scope.peers)), device
        # By the name of each owner, the labels of its claimed keys.
        self._claims: dict[str, set[str]] = {}
        self._writes: list[Change] = []
        self._before: Baseline | None = None
        self._lookout: Lookout | None = None

    def belong_to(self, trainer: Baseline) -> None:
        """From now on the data may be given the Trainer's objects."""
        self.trainer = trainer
        self.baseline.scope.peers.append(trainer)
        self._is_within_reach = (
            trainer.has_met_peers
            or not trainer.code.names.isdisjoint(["loader", "eval_loader"])
            or any(map(trainer.has_variable, self.baseline.code.variables.values()))
        )

    # Seeing writes.

    @contextmanager
    def watching(self, effort: Effort) -> Iterator[None]:
        """Look closely at what the code in here does. Afterwards a lookout keeps watch."""
        self._before = self.baseline.again(effort, self._scope)
        self._ask_lookout()
        try:
            yield
            self._writes += self._before.changes()
            self._lookout = Lookout(self._before) if self._is_within_reach else None
        finally:
            self._before = None

    @contextmanager
    def pausing(self) -> Iterator[None]:
        """For an evaluation inside `watching`, since it loads."""
        if self._before:
            self._writes += self._before.changes()
        yield
        if self._before:
            self._before = self.baseline.again(self._before.effort, self._scope)

    def before_loading(self) -> None:
        if self._lookout:
            self._lookout.note()

    def after_loading(self) -> None:
        if self._lookout:
            self._lookout.look_again()

    def _ask_lookout(self) -> None:
        if self._lookout:
            self._writes += filterfalse(self._is_by_reading, self._lookout.take())

    def _take_writes(self) -> list[Change]:
        self._ask_lookout()
        writes, self._writes = self._writes, []
        # A generator is seeded for each batch, or else saved with its sampler or its stream.
        writes = [change for change in writes if change.node.kind is not Kind.GENERATOR]
        # A stream may be reading ahead on a thread of its own.
        return list(filter(self._can_trainer_reach, writes)) if self.is_stream else writes

    def _can_trainer_reach(self, change: Change) -> bool:
        """Whether the Trainer holds it, or names an attribute or a method on the way there."""
        if self.trainer is None or self._is_trainers(change):
            return True
        line = change.node.line()
        slots = [slot for slot in (change.slot, *(node.slot for node in line)) if slot]
        names = {slot.key for slot in slots if slot.part == ATTRIBUTE}
        # A library's stream has so many methods that the Trainer may name one by chance.
        counts = code.is_users if self.is_stream else lambda cls: not code.is_standard(cls)
        classes = {base for node in line[:-1] for base in type(node.value).__mro__}
        names.update(name for cls in filter(counts, classes) for name in vars(cls))
        named = (self.trainer.code.names & names) - {"loader", "dataset"}
        return self._is_within_reach and any(not name.startswith("__") for name in named)

    # Judging them.

    def accept_writes(self, is_redone: bool = False) -> bool:
        """Save what was written, and say whether anything was.

        With `is_redone` a resume makes these writes again, so none of them is refused.
        """
        if not (writes := self._take_writes()):
            return False
        fresh = {pair for change in writes for pair in self._claims_for(change)}
        earlier = {(owner, key) for owner, keys in self._claims.items() for key in keys}
        gaps = self._freeze(earlier | fresh)
        if lazy := [gap for gap in gaps if is_redone or self._is_opened_by_loading(gap)]:
            slots = {(gap.change.node.name, _key_of(gap.change)) for gap in lazy}
            owners = {owner for owner, _ in slots}
            flags = {p for c in writes if type(c.now) is bool for p in self._claims_for(c)}
            gaps = self._freeze(earlier | (fresh - slots - {p for p in flags if p[0] in owners}))
        self.gaps |= {} if is_redone else {gap.error.path: gap.error for gap in gaps}
        self._lookout = self._lookout and Lookout(self.baseline.again(QUICK, self._scope))
        return True

    def refuse_writes(self, loads_on_demand: bool) -> None:
        """For writes inside an epoch. A resume would not give the loader the same values."""
        for change in self._take_writes():
            if self._is_by_reading(change):
                continue
            key = change.slot.key
            is_read = not settings.is_record(change.node.value) or key in self.baseline.code.reads
            if not (self._is_trainers(change) and (loads_on_demand or not is_read)):
                path = self.baseline.path_of(change.slot)
                problem = "it was written to inside an epoch, and the loader may have read ahead"
                remedy = "Collect the values on the Trainer, and write them in on_epoch_end"
                self.gaps[path] = Unsaveable(path, problem, remedy)

    def _is_by_reading(self, change: Change) -> bool:
        """Whether the data did this itself, as when a look at a sample fills its cache."""
        node, slot, start, _ = change
        if slot.part == ATTRIBUTE:
            if isinstance(getattr(type(node.value), slot.key, None), cached_property):
                return True
        elif slot.part != ENTRY or not (start is ABSENT or start is None):
            return False
        return self._is_within_reach and not self._can_trainer_reach(change)

    def _is_trainers(self, change: Change) -> bool:
        """Whether the Trainer holds this too, and so saves it as it is at each checkpoint."""
        if self.trainer is None:
            return False
        if change.node.name == "globals":
            return self.trainer.has_variable(self.baseline.code.variables[change.slot.key])
        nodes = [self.trainer.node_of(node.value) for node in change.node.line()]
        if any(node and node.kind is Kind.STATEFUL for node in nodes):
            return True
        for own, node in zip(change.node.line(), nodes, strict=True):
            if node or self.baseline.node_of(own.value):
                return node is not None and node.kind is not Kind.IGNORED
        return False

    def _is_opened_by_loading(self, gap: Gap) -> bool:
        is_named = self.trainer is not None and gap.change.slot.key in self.trainer.code.names
        return set_up.is_opened(gap) and not is_named

    def _claims_for(self, change: Change) -> Iterator[tuple[str, str]]:
        """The nearest slot that the baseline has, since all below it is saved with it."""
        if self._is_trainers(change):
            return
        node, key = change.node, _key_of(change)
        if node.kind is Kind.TABLE:
            for row, edit in change.now.items():
                keys = map(str, edit) if isinstance(edit, dict) else [_ALL]
                own = self.baseline.node_of(node.value.rows[row])
                yield from ((own.name if own else _ROWS, key) for key in keys)
        for one in node.line():
            if own := self.baseline.node_of(one.value):
                yield own.name, key if own.items is None or isinstance(own.items, dict) else _ALL
                return
            if self.baseline.rows.name_of(one.value):
                yield _ROWS, key
                return
            key = _ALL if one.slot is None or one.slot.part == WHOLE else str(one.slot.key)

    def _claimed_changes(self, node: Node) -> list[Change]:
        keys = self._claims.get(_ROWS if node.kind is Kind.TABLE else node.name)
        if not keys:
            return []
        changes = self.baseline.member_changes(node, node.value)
        if node.kind is Kind.TABLE:
            rows = {
                row: _only(keys, edit) for change in changes for row, edit in change.now.items()
            }
            rows = {row: edit for row, edit in rows.items() if edit is not None}
            return [changes[0]._replace(now=rows)] if rows else []
        is_hidden = node.kind in (Kind.OPAQUE, Kind.TOOL)
        if is_hidden or self.baseline.has_new_content(node, node.value):
            changes.append(Change(node, Slot(node.name, WHOLE), node.copy, node.value))
        return [c for c in changes if _ALL in keys or c.slot.part == WHOLE or _key_of(c) in keys]

    def _freeze(self, claims: set[tuple[str, str]]) -> list[Gap]:
        self._claims = {}
        for owner, key in claims:
            self._claims.setdefault(owner, set()).add(key)
        capture = Capture(self.baseline, copies=True, choose=self._claimed_changes)
        edits = capture.edits(OWN) | capture.edits(GLOBALS)
        # A claim ends once its slot is as it started, as a cache is that has been emptied.
        owners = {_ROWS if s.owner in self.baseline.rows.lists else s.owner for s in edits}
        self._claims = {owner: keys for owner, keys in self._claims.items() if owner in owners}
        listed = {owner: sorted(self._claims[owner]) for owner in sorted(self._claims)}
        self.saved = {"claims": listed, "edits": edits} if edits else {}
        self.made = dict(capture.packer.made.values())
        return capture.gaps

    def restore(self, saved: dict[str, Any]) -> list[str]:
        """Take on an earlier value of `saved`. Returns the paths of arrays that cannot go back."""
        self.gaps, self._writes, self._lookout = {}, [], None
        if saved is self.saved or not (saved or self.saved):
            return []
        edits = saved.get("edits", {})
        restore = Restore(self.baseline, self._device)
        nodes = self.baseline.nodes.values()
        lost = restore.go_back([c for node in nodes for c in self._claimed_changes(node)], edits)
        restore.apply(edits)
        self._claims = {owner: set(keys) for owner, keys in saved.get("claims", {}).items()}
        self.saved, self.made = saved, restore.unpacker.made
        return lost


def _key_of(change: Change) -> str:
    is_keyed = change.slot.part == ATTRIBUTE or isinstance(change.node.value, dict)
    return secrets.hide(str(change.slot.key)) if is_keyed and change.slot.part != WHOLE else _ALL


def _only(keys: set[str], edit: Any) -> Any:
    """The claimed part of a row's change, or None."""
    if not isinstance(edit, dict):
        return edit if _ALL in keys else None
    return {key: value for key, value in edit.items() if _ALL in keys or str(key) in keys} or None
