"""Puts captured edits back into the objects that the user's code has built."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainloop import sharded
from trainloop.errors import ResumeError
from trainloop.tracking.baseline import Baseline
from trainloop.tracking.captured import ENTRY, WHOLE, Edits, Slot
from trainloop.tracking.kinds import Kind
from trainloop.tracking.nodes import Change, Node
from trainloop.tracking.unpacking import Missing, Unpacker


class Restore:
    """Fills the baseline's objects in place, so that the references between them stay.

    Args:
        baseline: The objects.
        device: Where the tensors go that were on a device.
        reusable: Objects to fill, by name, where a new one would be made.
        is_lenient: Whether to pass over a value that refers to something that is missing.
    """

    def __init__(
        self,
        baseline: Baseline,
        device: torch.device,
        reusable: Mapping[str, Any] | None = None,
        is_lenient: bool = False,
    ) -> None:
        self._baseline, self._is_lenient = baseline, is_lenient
        self.unpacker = Unpacker(baseline, device, reusable or {})
        # The paths of what the checkpoint holds and this program has no place for.
        self.unused: list[str] = []
        self._revived: list[Any] = []

    def go_back(self, changes: Iterable[Change], edits: Edits) -> list[str]:
        """Undo what the checkpoint had not seen yet. Returns the paths where it cannot.

        `changes` is read only once the tensors that training has freed are there again.
        """
        for slot, content in edits.items():
            node = self._baseline.nodes.get(slot.owner)
            if slot.part == WHOLE and node and node.kind is Kind.ARRAY and node.value is None:
                is_tensor = isinstance(content, Tensor)
                if sharded.was_saved_sharded(content):
                    array: Any = sharded.spread(content, node.form[2])
                else:
                    array = content.to(node.form[2], copy=True) if is_tensor else np.array(content)
                self._revived.append(array)  # the node holds it only weakly
                self._baseline.revive(node, array)
        lost = []
        for change in list(changes):
            is_filled = change.slot.part == WHOLE and change.slot in edits
            if not self._baseline.undo(change) and not is_filled:
                lost.append(change.node.name)
        return lost

    def _is_spared(self, slot: Slot) -> bool:
        """Whether the slot keeps what it has."""
        return False

    def _adjust(self, slot: Slot, value: Any) -> None:
        """Sees each value before it is put into its slot."""

    @torch.no_grad()
    def apply(
        self, edits: Edits, may_keep_tensors: bool = False, is_from_cpu: bool = False
    ) -> None:
        """`may_keep_tensors` says that those in `edits` are copies which nothing else uses.

        After a run on the CPU, a tensor goes to the device unless its slot starts with a CPU one.
        """
        baseline, unpacker = self._baseline, self.unpacker
        unpacker.may_keep_tensors = may_keep_tensors
        for slot, saved in edits.items():
            node = baseline.nodes.get(slot.owner)
            is_spared = self._is_spared(slot) or baseline.is_left_out(str(slot))
            is_rows = slot.part == WHOLE and slot.owner in baseline.rows.lists
            unpacker.moves_host_tensors = is_from_cpu and _may_be_on_device(node, slot)
            try:  # even for a slot that is spared, since a later one may refer to its value
                key = unpacker.unpack(slot.key) if slot.part == ENTRY else slot.key
                unpacker.sharded_weight = key if sharded.is_sharded(key) else None
                if is_rows:
                    value = dict(
                        zip(saved[0].tolist(), unpacker.unpack_many(saved[1]), strict=True)
                    )
                else:
                    value = unpacker.unpack(saved)
                unpacker.fill_by_hash()
            except Missing as error:
                if is_spared or node is None or self._is_lenient:
                    continue
                raise ResumeError(
                    f"cannot restore {slot}: {error}. Put that back, or add "
                    f"{str(slot).removeprefix('trainer.')!r} to `transient`."
                ) from None
            if is_spared:
                continue
            if node is None or node.kind is Kind.IGNORED or not baseline.has_part(node, slot.part):
                self.unused.append(str(slot))
            else:
                self._adjust(slot, value)
                baseline.put(node, slot._replace(key=key), value)


def _may_be_on_device(node: Node | None, slot: Slot) -> bool:
    start = node.children.get(slot) if node else None
    return not (start and isinstance(start.value, Tensor) and start.value.is_cpu)


def cannot_go_back(paths: list[str]) -> ResumeError:
    return ResumeError(
        f"{paths[0]} was changed in place after this checkpoint, and no copy was kept. Build a new "
        "Trainer, with new data, to go back."
    )
