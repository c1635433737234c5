"""Puts a captured state back into the objects that the user's code has built."""

import copy
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from trainloop import rng
from trainloop.errors import ResumeError
from trainloop.hashing import content_hash
from trainloop.tracking import modules, optimizers
from trainloop.tracking.baseline import Baseline, Kind, has_attributes, items_of
from trainloop.tracking.captured import DELETED, ON_DEVICE, Captured, Placeholder, Reference, join
from trainloop.tracking.settings import is_plain, is_scalar


class _Missing(ResumeError):
    """The checkpoint refers to an object that this run has not built."""


class Restore:
    """Fills the baseline's objects in place, so that the references between them stay.

    `changed` has the old values of the settings that were allowed to change. Those keep their new
    starting values. Without `to_train`, as for an evaluation, optimizers and schedulers are left
    alone and every weight must fit.
    """

    def __init__(
        self,
        baseline: Baseline,
        device: torch.device,
        changed: Mapping[str, Any] | None = None,
        to_train: bool = True,
    ) -> None:
        self._baseline, self._device, self._changed = baseline, device, changed or {}
        self._to_train = to_train
        # The values that this restore has made, by path, for later references to them.
        self._built: dict[str, Any] = {}
        # A scheduler whose settings have changed is not loaded, but stepped as often as it was.
        self._scheduler_steps: dict[str, int] = {}
        self._replayed = {
            path
            for path, scheduler in baseline.schedulers.items()
            if not to_train or self._is_touched(path) or self._has_new_rate(scheduler.optimizer)
        }

    def _is_touched(self, path: str) -> bool:
        return any(f"{key}.".startswith(f"{path}.") for key in self._changed)

    def _has_new_rate(self, optimizer: Any) -> bool:
        path = self._baseline.name_of(optimizer)
        return not self._changed.keys().isdisjoint((path, f"{path}.lr", f"{path}.params"))

    @torch.no_grad()
    def apply(self, captured: Captured, own: dict[str, Any]) -> None:
        baseline = self._baseline
        fresh_groups = {
            path: [dict(group) for group in baseline.schedulers[path].optimizer.param_groups]
            for path in self._replayed
        }
        for path, saved in captured.weights.items():
            if isinstance(module := baseline.get(path), nn.Module):
                modules.restore(module, saved, path, self._to_train and self._is_touched(path))
        if "rng" not in self._changed:
            self._value(own["rng"], "rng")
        self._attributes(baseline.root, own["trainer"], "trainer")
        if not self._to_train:
            return
        changed = self._changed
        if "scheduler" in changed:  # the saved rate is the old scheduler's, so use the new one
            changed = {**changed, "optimizer.lr": None}
        for path in filter(captured.optimizers.__contains__, baseline.optimizers):
            saved = captured.optimizers[path]
            optimizer, copies = baseline.optimizers[path], not captured.owns_optimizers
            optimizers.restore(optimizer, saved, path, baseline.parameters(), changed, copies)
        for path, groups in fresh_groups.items():
            scheduler = baseline.schedulers[path]
            if isinstance(scheduler, ReduceLROnPlateau):
                continue  # it only multiplies the current rate, so there is nothing to replay
            steps = self._scheduler_steps.get(path, 0) - getattr(scheduler, "last_epoch", 0)
            optimizers.replay(scheduler, steps, groups)

    def _attributes(self, owner: Any, saved: dict[str, Any], path: str) -> None:
        baseline, live = self._baseline, self._baseline.attributes(owner, path)
        for key in dict.fromkeys((*live, *saved, *baseline.keys.get(path, ()))):
            own_path = join(path, key)
            if baseline.is_left_out(own_path):
                continue
            if key not in saved:
                self._reset(
                    owner, key, own_path, live, is_original=key in baseline.keys.get(path, ())
                )
            elif isinstance(saved[key], Placeholder) and saved[key].name == DELETED:
                vars(owner).pop(key, None)
            else:
                try:
                    _set(owner, key, self._value(saved[key], own_path))
                except _Missing:
                    if owner is baseline.root and not self._is_touched(own_path):
                        raise

    def _reset(
        self, owner: Any, key: str, path: str, live: dict[str, Any], is_original: bool
    ) -> None:
        """The checkpoint saw this attribute as it started. Undo what training has done since."""
        if path in self._baseline.plain:
            start, original = self._baseline.plain[path], self._baseline.get(path)
            if original is not None and content_hash(original) != content_hash(start):
                _refill(original, copy.deepcopy(start))
            _set(owner, key, start if original is None else original)
        elif key in live and callable(original := self._baseline.get(path)):
            _set(owner, key, original)
            if isinstance(original, nn.Module):
                self._module(original, {}, path)
        elif not is_original and (is_plain(live[key]) or isinstance(live[key], Tensor)):
            vars(owner).pop(key)

    def _value(self, saved: Any, path: str) -> Any:
        if path in self._changed and path not in self._baseline.schedulers:
            start = self._baseline.get(path)
            if path in self._baseline.plain:
                return self._baseline.plain[path] if start is None else start
            if not (isinstance(start, nn.Module) and isinstance(saved, Reference)):
                if start is None:
                    raise _Missing(f"{path} is gone")
                return start
        if isinstance(saved, Placeholder):
            return self._placeholder(saved, path)
        if isinstance(saved, Reference):
            return self._reference(saved, path)
        if path in self._baseline.schedulers and path in self._changed:
            return self._baseline.schedulers[path]
        value = self._built[path] = self._fresh(saved, path)
        return value

    def _fresh(self, saved: Any, path: str) -> Any:
        if isinstance(saved, Tensor):
            return saved.clone()  # a mapped tensor's alignment can change the bits of a product
        if is_scalar(saved) or not isinstance(saved, dict | list | deque | tuple):
            return saved
        is_quick = not self._changed
        items = {
            key: item if is_quick and is_scalar(item) else self._value(item, join(path, key))
            for key, item in items_of(saved)
        }
        if isinstance(saved, tuple):
            return type(saved)(items.values())
        return _refill(copy.copy(saved), items if isinstance(saved, dict) else list(items.values()))

    def _placeholder(self, saved: Placeholder, path: str) -> Any:
        if saved.name == ON_DEVICE:
            value = self._built[path] = saved.content.to(self._device, copy=True)
            return value
        return self._baseline.ignored.get(path)

    def _reference(self, saved: Reference, path: str) -> Any:
        name, content = saved.name, saved.content
        if content is None and name in self._built:
            return self._built[name]
        target = self._baseline.get(name)
        if target is None and isinstance(content, Tensor | np.ndarray):  # replaced and freed
            return self._fresh(content, path)
        if target is None:
            raise _Missing(f"the checkpoint holds {name}, which this Trainer does not have")
        if content is None:
            return target
        if isinstance(target, type):
            value = self._built[path] = _instantiate(target, self._fresh(content, path))
            return value
        kind = self._baseline.kind_of(target)
        if kind is Kind.MODULE:
            self._module(target, content, name)
        elif kind is Kind.STATEFUL:
            self._stateful(target, content[""], name)
        elif kind in (Kind.RECORD, Kind.OPTIMIZER):
            self._attributes(target, content, name)
        elif kind is Kind.CONTAINER:
            if has_attributes(target):
                content, attributes = content
                self._attributes(target, attributes, name)
            _refill(target, self._fresh(content, name))
        else:
            return _overwrite(target, content)
        return target

    def _stateful(self, target: Any, state: Any, path: str) -> None:
        if path in self._replayed and not (
            self._to_train and isinstance(target, ReduceLROnPlateau)
        ):
            # ChainedScheduler keeps no count of its own.
            counting = state if "last_epoch" in state else state.get("_schedulers", [{}])[0]
            self._scheduler_steps[path] = counting.get("last_epoch", 0)
        elif path not in self._changed:
            target.load_state_dict(self._fresh(state, path))

    def _module(self, module: nn.Module, saved: dict[str, Any], path: str) -> None:
        if "<weights>" in saved:
            keep = [key.removeprefix(f"{path}.") for key in self._changed]
            modules.restore(module, saved["<weights>"], path, self._is_touched(path), keep)
        for name, layer in modules.layers_of(module).items():
            own_path = join(path, name)
            if own_path not in self._baseline.keys:  # another module's layer
                continue
            own = dict(saved.get(name, {}))
            is_training = own.pop("training", True)
            if f"{path}.in_eval_mode" not in self._changed:
                layer.training = is_training
            frozen = own.pop("<frozen>", ())
            for key, parameter in layer._parameters.items():
                if parameter is not None and f"{path}.frozen" not in self._changed:
                    parameter.requires_grad = key not in frozen
            for key in own.keys() & layer._buffers.keys():
                buffer = own.pop(key)
                if not self._is_touched(own_path):  # else it may be made from the old setting
                    layer._buffers[key] = self._value(buffer, join(own_path, key))
            self._attributes(layer, own, own_path)


def _set(owner: Any, key: str, value: Any) -> None:
    if hasattr(owner, "__dict__"):
        vars(owner)[key] = value
    else:
        object.__setattr__(owner, key, value)


def _instantiate(kind: Any, content: Any) -> Any:
    if issubclass(kind, tuple):
        return kind(*content) if hasattr(kind, "_fields") else kind(content)
    record = kind.__new__(kind)
    for key, value in content.items():
        _set(record, key, value)
    return record


def _refill(container: Any, content: Any) -> Any:
    container.clear()
    if isinstance(container, dict):
        for key, item in content.items():  # not `update`, with which a Counter adds
            container[key] = item
    elif isinstance(container, set):
        container.update(content)
    else:
        container.extend(content)
    return container


def _overwrite(target: Any, saved: Any) -> Any:
    """In place, since optimizers and other attributes may refer to the same object."""
    if rng.is_generator(target):
        rng.set_state(target, rng.get_state(saved))
    elif isinstance(target, Tensor) and (target.shape, target.dtype) != (saved.shape, saved.dtype):
        target.data = saved.to(target.device, copy=True)
    elif target.shape != saved.shape:
        return saved
    # A constant may be read-only or expanded, and must not be written to.
    elif isinstance(target, Tensor) and content_hash(target.detach()) != content_hash(saved):
        target.copy_(saved)
    elif isinstance(target, np.ndarray) and target.flags.writeable:
        target[...] = saved
    return target
