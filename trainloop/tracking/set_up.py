"""Set-up that a resumed run will do again by itself, so that no checkpoint needs to hold it."""

import weakref
from collections.abc import Container, Iterator
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from trainloop.tracking import code, kinds
from trainloop.tracking.capture import Gap
from trainloop.tracking.captured import ATTRIBUTE, WHOLE, Edits, Slot
from trainloop.tracking.kinds import ABSENT, Kind
from trainloop.tracking.nodes import Change, Node, Zone

_NEVER_FLAGS = ("training", "requires_grad")


def pass_over(
    gaps: list[Gap], edits: Edits, named: Container[str] = (), by_trainer: Container[str] = ()
) -> set[Slot]:
    """Take the set-up out of `gaps`, and its flags out of `edits`. Returns the slots of both.

    A flag such as `is_open` must be left out when its file is, or a resume would never open the
    file. `named` has the names in all the user's code, and `by_trainer` those in the Trainer's.
    """
    passed: set[Slot] = set()
    flags = [slot for slot, value in edits.items() if _is_flag(slot, value)] if gaps else []
    for gap in gaps:
        node, slot, _, _ = gap.change
        owner = next(one for one in node.line() if one.kind is not Kind.CONTAINER or not one.parent)
        is_inner = owner.zone is not Zone.TRAINER or owner.kind in (Kind.MODULE, Kind.OPTIMIZER)
        # The Trainer's code may set it only once, as at an epoch's end, so it is no set-up.
        is_by_trainer = slot.part == ATTRIBUTE and slot.key in by_trainer
        if owner.name == "globals":
            passed.add(slot)
        elif (
            node.zone in (Zone.DATA, Zone.GLOBALS)
            or (node.zone is Zone.LOADER and not is_by_trainer)
            or (is_inner and is_opened(gap))
        ):
            passed.update([slot], (flag for flag in flags if flag.owner == owner.name))
        elif is_inner and not is_by_trainer:
            # A library may note on the whole model that it has prepared the layers.
            around = {one.name for one in node.line() if one.kind is Kind.MODULE} | {owner.name}
            own = [
                one for one in flags if one.owner in around and edits[one] and one.key not in named
            ]
            if _is_librarys(gap, owner, is_noted=bool(own) or _keeps_handle(gaps, node)):
                passed.update([slot], own)
    gaps[:] = [gap for gap in gaps if gap.change.slot not in passed]
    for slot in passed:
        edits.pop(slot, None)
    return passed


def pass_over_globals(gaps: list[Gap], edits: Edits, set_together: list[set[str]]) -> None:
    """Where a global has become a file, say, leave out those that the same function has set."""
    lost = {gap.change.slot.key for gap in gaps if gap.change.slot.owner == "globals"}
    for name in {name for names in set_together if names & lost for name in names}:
        edits.pop(Slot("globals", ATTRIBUTE, name), None)
    pass_over([gap for gap in gaps if gap.change.node.zone is Zone.GLOBALS], edits)


def _is_flag(slot: Slot, value: Any) -> bool:
    return type(value) is bool and slot.part == ATTRIBUTE and slot.key not in _NEVER_FLAGS


def _was_vacant(change: Change) -> bool:
    if change.slot.part == WHOLE:
        return change.node.kind is Kind.CONTAINER
    return change.start is ABSENT or change.start is None or change.slot.key in kinds.HOOKS


def is_opened(gap: Gap) -> bool:
    """Whether it is a handle in a place that held nothing."""
    return _was_vacant(gap.change) and kinds.is_handle(gap.error.culprit)


def _keeps_handle(gaps: list[Gap], node: Node) -> bool:
    return any(is_opened(gap) and gap.change.node in node.line() for gap in gaps)


def _is_librarys(gap: Gap, owner: Node, is_noted: bool) -> bool:
    """Whether a library has given a module or an optimizer a function or an object in C."""
    change, culprit = gap.change, gap.error.culprit
    if isinstance(culprit, weakref.ref):  # as an LSTM has, to notice new weights
        return True
    if culprit is None or not _was_vacant(change):
        return False
    if change.slot.key in kinds.HOOKS:
        # Code that adds a hook on first use keeps a flag or a handle, or it would add it each time.
        return is_noted and _is_made_by_library(culprit)
    if isinstance(culprit, FunctionType | BuiltinFunctionType):
        return _is_made_by_library(culprit)
    is_in_c = kinds.kind_of(culprit) is Kind.OPAQUE and not isinstance(culprit, Iterator)
    return is_in_c and not code.is_users(type(owner.value))


def _is_made_by_library(function: Any) -> bool:
    """Of torch's only a wrapper counts, as from `torch.compile`. Any other is the user's doing."""
    while isinstance(function, partial | MethodType):
        function = function.func if isinstance(function, partial) else function.__func__
    if isinstance(function, BuiltinFunctionType):
        return False
    # By its globals, since a wrapper takes on the module's name of what it wraps.
    home = getattr(function, "__globals__", {}).get("__name__") or type(function).__module__
    if home.startswith("torch."):
        return isinstance(function, FunctionType) and "<locals>" in function.__code__.co_qualname
    return not code.is_users_package(home.partition(".")[0])
