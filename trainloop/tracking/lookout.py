"""A check for writes that is cheap enough for every step: identities, lengths and versions."""

from collections.abc import Iterator
from itertools import chain, islice, repeat
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor

from trainloop.tracking import kinds
from trainloop.tracking.captured import ATTRIBUTE, ENTRY, WHOLE, Slot
from trainloop.tracking.kinds import ABSENT, LONG, Kind, View
from trainloop.tracking.nodes import Change, Node
from trainloop.tracking.tables import are_identical
from trainloop.tracking.walk import Walk


class _Glance(NamedTuple):
    """For each holder its length and its first values, and for each tensor its version."""

    lengths: list[int]
    values: list[tuple[Any, ...]]
    versions: list[int]


class Lookout:
    """Tells what was written to a walk's objects, apart from the times when it looks away."""

    def __init__(self, walk: Walk) -> None:
        self._walk = walk
        nodes = [node for node in walk.nodes.values() if node.kind is not Kind.IGNORED]
        nodes += [row for node in nodes if node.kind is Kind.TABLE for row in _first_rows(node)]
        self._tensors = [
            n for n in nodes if isinstance(n.value, Tensor) and not n.value.is_inference()
        ]
        self._live_tensors = [node.value for node in self._tensors]
        # Each is a dict or a sequence that is the object's own, so it shows every later write.
        self._holders = [(n, ENTRY, n.value) for n in nodes if n.kind is Kind.CONTAINER]
        objects = [node for node in nodes if node.kind in (Kind.OBJECT, Kind.MODULE)]
        # What these hold must be read anew each time.
        self._views = [n for n in objects if n.attributes and _has_no_dict(n.value)]
        self._holders += [
            (n, ATTRIBUTE, vars(n.value)) for n in objects if not _has_no_dict(n.value)
        ]
        self._values = [_values_of(holder) for _, _, holder in self._holders]
        self._seen = self._glance()
        # The first value of each slot that was written to.
        self._writes: dict[Slot, Change] = {}

    def _glance(self) -> _Glance:
        values = self._values
        if self._views:
            values = values + [kinds.attributes_of(node.value).values() for node in self._views]
        return _Glance(
            list(map(len, values)),
            list(map(tuple, map(islice, values, repeat(LONG)))),
            list(map(attrgetter("_version"), self._live_tensors)),
        )

    def look_again(self) -> None:
        """Whatever has happened since `note` does not count."""
        self._seen = self._glance()

    def note(self) -> None:
        before, now = self._seen, self._glance()
        self._seen = now
        is_alike = before.lengths == now.lengths and before.versions == now.versions
        if is_alike and are_identical(chain(*before.values), chain(*now.values)):
            return
        for change in self._differences(before, now):
            first = self._writes.get(change.slot, change)
            self._writes[change.slot] = change._replace(start=first.start)

    def take(self) -> list[Change]:
        """The writes since the last call, without those that were taken back."""
        self.note()
        if not self._writes:
            return []
        writes, self._writes = self._writes.values(), {}
        return [
            change
            for change in writes
            if not kinds.is_same(change.start, change.now)
            and not self._walk.is_left_out(self._walk.path_of(change.slot))
        ]

    def _differences(self, before: _Glance, now: _Glance) -> Iterator[Change]:
        for node, *versions in zip(self._tensors, before.versions, now.versions, strict=True):
            if versions[0] != versions[1]:
                yield Change(node, Slot(node.name, WHOLE), *versions)
        views = [(node, ATTRIBUTE, kinds.attributes_of(node.value)) for node in self._views]
        for number, (node, part, holder) in enumerate(self._holders + views):
            old, new = ((one.lengths[number], one.values[number]) for one in (before, now))
            if kinds.is_same(old, new):
                continue
            if not isinstance(holder, dict) or new[0] < old[0]:
                yield Change(node, Slot(node.name, WHOLE), old, new)
                continue
            starts = chain(old[1], repeat(None, old[0] - len(old[1])), repeat(ABSENT))
            for place, ((key, value), start) in enumerate(
                zip(holder.items(), starts, strict=False)
            ):
                if (place < LONG or start is ABSENT) and not kinds.is_same(start, value):
                    yield Change(node, Slot(node.name, part, key), start, value)


def _first_rows(table: Node) -> Iterator[Node]:
    for number, row in enumerate(table.value.rows[:LONG] if table.value else ()):
        kind = kinds.kind_of_class(type(row))
        yield Node(f"{table.name}#{number}", kind, table.zone, table, held=row)


def _has_no_dict(value: Any) -> bool:
    return (
        isinstance(value, View)
        or bool(kinds.slots_of(type(value)))
        or not type(value).__dictoffset__
    )


def _values_of(holder: Any) -> Any:
    return dict.values(holder) if isinstance(holder, dict) else holder
