"""What a resume compares of the values inside the data, and of the globals that the code names."""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import compress
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from trainloop.hashing import content_hash
from trainloop.tracking import arrays, code, own_values, settings
from trainloop.tracking.baseline import Baseline
from trainloop.tracking.captured import ATTRIBUTE, ENTRY, Slot
from trainloop.tracking.kinds import Kind
from trainloop.tracking.nodes import Node, Zone
from trainloop.tracking.tables import ArrayTable
from trainloop.tracking.walk import is_loader, is_object

# A loader's other attributes are settings already, or free to change.
_LOADERS_DATA = ("dataset", "collate_fn", "sampler", "batch_sampler")
_NUMBER_TYPES = {int, float, bool}
# A longer tuple of numbers is data, and a shorter one an option, such as a size.
_MAX_OPTION_LENGTH = 8
_MAX_HASHED_NUMBERS = 2_000_000
_MAX_HASHED_ROWS = 50_000
# Many digits, a stretch of hexadecimal, or eight characters with a digit before a letter.
_RANDOM_TEXT = re.compile(r"(\D*\d){6}|.*[0-9a-f]{8}|(?=\w{8}$)\w*\d[a-z]")


def of_data(baseline: Baseline, with_arrays: bool, with_lists: bool) -> dict[str, Any]:
    """By path: the numbers that the data's code reads, and for each attribute a hash of the rest.

    That covers the classes in it, and as asked its arrays and its lists of numbers. Texts are left
    out, since they may say where the data is.
    """
    options: dict[str, Any] = {}
    contents: dict[str, list[str]] = defaultdict(list)
    for node, attribute in _nodes_that_are_read(baseline):
        if node.name != attribute and node.kind in (Kind.OBJECT, Kind.MODULE):
            contents[attribute].append(type(node.value).__name__)
        if with_arrays:
            contents[attribute] += _hashes_of_arrays(node)
        if node.name in baseline.long_lists:
            contents[attribute] += (
                [_hash_of_numbers(baseline.long_lists[node.name])] if with_lists else []
            )
            continue
        for slot, value in node.members() if node.kind is not Kind.ARRAY else ():
            path = baseline.path_of(slot)
            if is_object(value) or not _is_read(node, slot, baseline) or _varies(path, value):
                continue
            if isinstance(slot.key, str) and _is_option(value):
                options[path] = settings.show(path, value)
            elif with_lists and (_is_option(value) or isinstance(value, tuple)):
                numbers = value if isinstance(value, tuple) else [value]
                contents[path if slot.part == ATTRIBUTE else attribute].append(
                    _hash_of_numbers(numbers)
                )
    return options | {path: content_hash(parts) for path, parts in contents.items() if parts}


def _nodes_that_are_read(baseline: Baseline) -> Iterator[tuple[Node, str]]:
    """Each with the path of the attribute that it is in."""
    attributes: dict[Node, str] = {}
    for node in baseline.nodes.values():
        parent, slot = node.parent, node.slot
        if node.zone is not Zone.DATA or node.kind is Kind.IGNORED or not (parent and slot):
            continue
        if slot.part != ATTRIBUTE and parent in attributes:
            attributes[node] = attributes[parent]
        elif parent.parent is None or (parent in attributes and _is_read(parent, slot, baseline)):
            attributes[node] = node.name
        if node in attributes:
            yield node, attributes[node]


def _is_read(owner: Node, slot: Slot, baseline: Baseline) -> bool:
    """Whether the user's code reads this, or it is a public option of a library's object."""
    if is_loader(owner.value):
        return slot.key in _LOADERS_DATA
    if not isinstance(slot.key, str) or slot.key in baseline.code.reads:
        return True
    if slot.part == ENTRY:
        return owner.parent is not None and owner.parent.kind is Kind.BINDING
    # A library's stream also shows its position.
    if (
        isinstance(owner.value, IterableDataset)
        or slot.key.startswith("_")
        or slot.key == "training"
    ):
        return False
    cls = type(owner.value)
    if not code.is_users(cls):
        return owner.kind is Kind.BINDING or code.is_library(cls)
    starts = (vars(base).get("__init__") for base in cls.__mro__ if code.is_library(base))
    return any(slot.key in code.names_in(start) for start in starts)


def _is_option(value: Any) -> bool:
    if type(value) is tuple:
        return 0 < len(value) <= _MAX_OPTION_LENGTH and all(map(_is_option, value))
    return type(value) in _NUMBER_TYPES or isinstance(value, np.number)


def _varies(path: str, value: Any) -> bool:
    return own_values.is_clock(value) or own_values.is_process_id(path, value)


def _hashes_of_arrays(node: Node) -> list[str]:
    if isinstance(node.value, ArrayTable):
        return list(map(arrays.hash_of, node.value.rows[:_MAX_HASHED_ROWS]))
    return [node.mark.hash] if node.kind is Kind.ARRAY and node.mark else []


def _hash_of_numbers(values: Sequence[Any]) -> str:
    values = values[:_MAX_HASHED_NUMBERS]
    is_number = {*_NUMBER_TYPES, np.int64, np.float64, np.float32}.__contains__
    with suppress(OverflowError):
        return content_hash(np.fromiter(compress(values, map(is_number, map(type, values))), float))
    return ""


def of_globals(baseline: Baseline, subclass: type) -> dict[str, Any]:
    """Each global as a short value. Clocks and ids are left out."""
    found: dict[str, list[Any]] = defaultdict(list)
    for node in baseline.nodes.values():
        if node.zone is not Zone.GLOBALS:
            continue
        members = list(node.members()) if node.name not in baseline.long_lists else []
        if node.parent:
            own = found[node.line()[-2].name]
            own += _hashes_of_arrays(node)
            own += [_hash_of_numbers(one)] if (one := baseline.long_lists.get(node.name)) else []
            # Of a dict of options, only those that the code names.
            named = [pair for pair in members if pair[0].key in baseline.code.names]
            members = named if named and node.kind is Kind.CONTAINER else members
        for slot, value in members:
            path = baseline.path_of(slot)
            if not (is_object(value) or _varies(path, value) or _is_made_up(value, subclass)):
                (own if node.parent else found[path]).append(settings.show(path, value))
    return {
        name: settings.show("", one[0] if len(one) == 1 else one) for name, one in found.items()
    }


def of_configs(baseline: Baseline) -> dict[str, Any]:
    """The options that the code names in OmegaConf's objects, whose attributes are all private."""
    library: Any = sys.modules.get("omegaconf")
    held = {name: node.value for name, node in baseline.nodes.items() if node.kind is Kind.OBJECT}
    held |= {f"globals.{name}": one.read() for name, one in baseline.code.variables.items()}
    found: dict[str, Any] = {}
    for name, value in held.items() if library else ():
        if isinstance(value, library.DictConfig) and "._" not in name:
            options = library.OmegaConf.to_container(value)
            named = {key: options[key] for key in options if key in baseline.code.names}
            found |= {f"{name}.{key}": settings.show(key, one) for key, one in named.items()}
    return found


def _is_made_up(value: Any, subclass: type) -> bool:
    """Whether a global is an id. It must look random, since it may be from a file of settings."""
    if not (own_values.looks_like_id(value) and _RANDOM_TEXT.match(str(value))):
        return False
    return not own_values.is_given(str(value), subclass)
