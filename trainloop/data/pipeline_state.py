"""Saves and restores what loading does to a sampler or a stream: generators, counters, buffers."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.data import Dataset

from trainloop import rng
from trainloop.data.search import WAYS_THROUGH, is_trained, ways_through
from trainloop.tracking import kinds, set_up
from trainloop.tracking.baseline import Baseline, Effort
from trainloop.tracking.capture import GLOBALS, OWN, Capture
from trainloop.tracking.captured import Edits, Slot
from trainloop.tracking.kinds import Kind
from trainloop.tracking.nodes import Zone
from trainloop.tracking.restore import Restore
from trainloop.tracking.walk import Scope

# More than this is data, not state. A resume in mid-epoch still notices if it was changed.
_MAX_BYTES = 64 * 2**20
# A stream's long collections are taken for samples, and a sampler's for its order.
_STREAM = Effort(100_000, 4 * _MAX_BYTES, 4 * _MAX_BYTES, is_for_saving=True)
_SAMPLER = _STREAM._replace(cells=50_000_000)


class PipelineState:
    """Knows what has changed under its roots since it was built, and can put such changes back.

    What cannot be saved is passed over, since loading will open or build it again.

    Args:
        roots: Gives the objects by name.
        dataset: For a sampler, the dataset that it may hold, which is not entered.
    """

    def __init__(self, roots: Callable[[], dict[str, Any]], dataset: Any = None) -> None:
        outermost = set(map(id, roots().values()))

        def stops_at(value: Any) -> bool:
            is_iterator = isinstance(value, Iterator) and not isinstance(value, Dataset)
            is_foreign = value is dataset or isinstance(value, Optimizer) or is_trained(value)
            return is_foreign or (is_iterator and id(value) not in outermost)

        self._baseline = Baseline(
            [("loader", kinds.Shown(roots), Zone.DATA)],
            Scope(stops_at=stops_at, attributes_of=_attributes_of),
            _STREAM if dataset is None else _SAMPLER,
            variables=rng.is_generator,
        )
        # The walk sees only a few attributes of these libraries' objects, too few to rebuild one.
        self._baseline.libraries.difference_update(WAYS_THROUGH)

    def changes(self) -> Edits:
        """A copy of them. A generator always counts, since the OS may have seeded it."""
        return self._capture()[1]

    def changed_paths(self) -> list[str]:
        return [self._baseline.path_of(change.slot) for change in self._baseline.changes()]

    def _capture(self) -> tuple[Capture, Edits, set[Slot]]:
        capture = Capture(self._baseline, copies=True, max_bytes=_MAX_BYTES)
        edits = capture.edits(OWN) | capture.edits(GLOBALS)
        return capture, edits, set_up.pass_over(capture.gaps, edits)

    def restore(self, edits: Edits) -> None:
        """Apply what `changes` gave, and reset all else."""
        present, _, passed_over = self._capture()
        # What the Trainer has put there stays the same object, since the Trainer may hold it too.
        restore = Restore(self._baseline, torch.device("cpu"), dict(present.packer.made.values()))
        restore.go_back((c for c in self._baseline.changes() if c.slot not in passed_over), edits)
        restore.apply(edits)

    def reseed_generators(self) -> None:
        # One seed for all: generators that were seeded alike may have to agree.
        for node in self._baseline.again(Effort(_STREAM.cells, hashed_bytes=0)).nodes.values():
            if node.kind is Kind.GENERATOR:
                rng.reseed(node.value, 0)


def _attributes_of(value: Any) -> dict[str, Any]:
    found, ways = kinds.attributes_of(value), ways_through(value)
    return found if ways is None else {key: found[key] for key in ways if key in found}
