"""Restores a Trainer, where the settings that were allowed to change keep their new values."""

from collections.abc import Mapping
from functools import reduce
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from trainloop.tracking import kinds, modules, optimizers, settings
from trainloop.tracking.baseline import Baseline
from trainloop.tracking.captured import ATTRIBUTE, WHOLE, Captured, Edits, Reference, Slot
from trainloop.tracking.kinds import ABSENT, BUFFER_NAMES, Kind
from trainloop.tracking.nodes import Zone
from trainloop.tracking.restore import Restore


class Resumption(Restore):
    """`changed` has the old values of those settings, and `now` the new values of all.

    Without `to_train`, as for an evaluation, schedulers are left alone and every weight must fit.
    """

    def __init__(
        self,
        baseline: Baseline,
        device: torch.device,
        reusable: Mapping[str, Any],
        changed: Mapping[str, Any],
        now: Mapping[str, Any],
        to_train: bool,
    ) -> None:
        super().__init__(baseline, device, reusable, is_lenient=not to_train)
        self._changed, self._now, self._to_train = changed, now, to_train
        schedulers = [
            n
            for n in baseline.nodes.values()
            if n.kind is Kind.STATEFUL and isinstance(n.value, LRScheduler)
        ]
        # One whose settings have changed is not loaded, but stepped as often as it was.
        self._replayed = {
            node.name: node.value
            for node in schedulers
            if not to_train or self._must_replay(node.name, node.value)
        }

    def _is_touched(self, path: str) -> bool:
        return any(settings.is_under(key, [path]) for key in self._changed)

    def _must_replay(self, path: str, scheduler: LRScheduler) -> bool:
        if isinstance(scheduler, ReduceLROnPlateau):
            return path in self._changed  # it only multiplies the current rate
        owner = getattr(self._baseline.node_of(scheduler.optimizer), "name", None)
        has_new_rate = not self._changed.keys().isdisjoint(
            [owner, f"{owner}.lr", f"{owner}.params"]
        )
        return has_new_rate or self._is_touched(path)

    def _is_spared(self, slot: Slot) -> bool:
        if slot.owner in self._replayed:
            return True
        if not self._changed:
            return False
        path, node = str(slot), self._baseline.nodes.get(slot.owner)
        if isinstance(slot.key, Reference) and f"{slot.key.name}.shape" in self._changed:
            return True
        if isinstance(slot.key, Reference) and slot.key.name not in self._baseline.nodes:
            return True  # the state of a parameter that is gone
        if node is None:
            return self._is_touched(slot.owner) or settings.is_under(path, self._changed)
        # A module of another class still gets what fits.
        keys = [one.name for one in node.line()[:-1] if one.kind is not Kind.MODULE]
        if path in self._changed or any(key in self._changed for key in keys):
            return True
        # A buffer that is not persistent may be made from its layer's old settings.
        layer, key = (
            (node, slot.key)
            if slot.part == ATTRIBUTE
            else (node.parent, node.slot and node.slot.key)
        )
        is_in_layer = layer is not None and layer.kind is Kind.MODULE
        if is_in_layer and (key == BUFFER_NAMES or key in layer.value._buffers):  # type: ignore[union-attr]
            return self._is_touched(layer.name)  # type: ignore[union-attr]
        is_update = node.zone is Zone.UPDATES
        return is_update and optimizers.keeps_new_value(path, self._changed, self._now)

    def _adjust(self, slot: Slot, value: Any) -> None:
        """A changed setting may be inside a value that was saved whole, such as a `state_dict`."""
        path = f"{slot}."
        for key in [key for key in self._changed if key.startswith(path) and key in self._now]:
            *way, last = key.removeprefix(path).split(".")
            owner = reduce(lambda one, name: _member(one, name)[1], way, value)
            own_key, old = _member(owner, last)
            is_class_name = key in self._baseline.nodes and isinstance(self._now[key], str)
            if is_class_name or isinstance(owner, tuple) or not settings.is_plain(old):
                continue
            is_item = isinstance(owner, dict | list)
            (kinds.set_entry if is_item else kinds.set_attribute)(owner, own_key, self._now[key])

    def run(self, captured: Captured, own: Edits, variables: Edits) -> None:
        baseline = self._baseline
        fresh_groups = {
            path: [dict(group) for group in scheduler.optimizer.param_groups]
            for path, scheduler in self._replayed.items()
        }
        self.apply(own, is_from_cpu=captured.is_from_cpu)
        for path, saved in captured.weights.items():
            if isinstance(module := getattr(baseline.nodes.get(path), "value", None), nn.Module):
                partly = self._to_train and self._is_touched(path)
                saved = saved | captured.training_weights.get(path, {})
                modules.restore(module, saved, path, partly, baseline.is_left_out)
        if not self._to_train:
            return

        self.apply(captured.optimizers, may_keep_tensors=captured.owns_optimizers)
        self.apply(variables)
        for node in baseline.nodes.values():
            if node.kind is Kind.OPTIMIZER:
                optimizers.place_step_counts(node.value)
                if f"{node.name}.params" in self._changed:
                    optimizers.drop_idle_state(node.value)
        for path, scheduler in self._replayed.items():
            if not isinstance(scheduler, ReduceLROnPlateau):
                steps = optimizers.count_steps(own.get(Slot(path, WHOLE)))
                optimizers.replay(scheduler, steps, fresh_groups[path])


def _member(owner: Any, name: str) -> tuple[Any, Any]:
    """The key that reads like this in a path, and its value."""
    members = owner if isinstance(owner, dict) else kinds.attributes_of(owner)
    pairs = enumerate(owner) if isinstance(owner, list | tuple) else members.items()
    return next(((key, one) for key, one in pairs if str(key) == name), (name, ABSENT))
