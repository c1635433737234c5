"""The migration from checkpoint format 1, whose paths make sense only beside the live objects."""

import copy
import dataclasses
from collections import deque
from collections.abc import Mapping
from enum import Enum
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainloop import rng, secrets
from trainloop.data import batches as batch_shapes
from trainloop.data import weighing
from trainloop.data.indexed import IndexedSource
from trainloop.data.pipeline_state import PipelineState
from trainloop.data.search import members_of
from trainloop.data.source import Source
from trainloop.errors import ResumeError
from trainloop.reporting.console import say
from trainloop.state import RunState
from trainloop.tracking import arrays, kinds, settings
from trainloop.tracking.captured import (
    ATTRIBUTE,
    DELETED,
    ENTRY,
    SECTIONS,
    WHOLE,
    Captured,
    Edits,
    Filled,
    Placeholder,
    Reference,
    Slot,
    join,
)
from trainloop.tracking.curriculum import THOROUGH
from trainloop.tracking.kinds import ABSENT, Kind
from trainloop.tracking.nodes import Node
from trainloop.tracking.optimizers import parameters_of
from trainloop.tracking.tracker import Tracker


def upgrade_settings(saved: dict[str, Any], tracker: Tracker) -> dict[str, Any]:
    """Format 1 showed a dict as one value, and nothing inside a plain object."""
    now, upgraded = tracker.settings, dict(saved)
    for key, old in saved.items():
        if now.get(key) == old or (value := _follow(tracker.roots, key)) is ABSENT:
            continue
        inner = [shown for own, shown in now.items() if settings.is_under(own, [key])]
        is_equal = settings.show(key, value) == old or secrets.HIDDEN in inner
        if is_equal or key not in now or old == type(value).__name__:
            upgraded[key] = now.get(key, settings.ABSENT)
    # Only for these is it certain that both formats record the same keys.
    for key in now.keys() ^ saved.keys():
        is_top_level = key.rpartition(".")[0] in ("trainer", "optimizer", "scheduler", "loss_fn")
        is_recorded = key.endswith(".shape") or (is_top_level and key not in tracker.baseline.nodes)
        if not is_recorded and settings.is_under(key, ["trainer", *SECTIONS]):
            upgraded[key] = now.get(key, settings.ABSENT)
    return upgraded


def _follow(roots: Any, path: str) -> Any:
    value = roots
    for key in path.removeprefix("trainer.").split("."):
        members: dict[Any, Any] = kinds.attributes_of(value)
        if kinds.kind_of_class(type(value)) is Kind.STATEFUL and isinstance(
            value.state_dict(), dict
        ):
            members = value.state_dict()
        elif isinstance(value, dict | list | tuple | deque):
            members |= value if isinstance(value, dict) else dict(enumerate(value))
        if (value := {str(own): one for own, one in members.items()}.get(key, ABSENT)) is ABSENT:
            break
    return value


class OldWeights:
    """Says once if the batches of a run from format 1 now have other weights than they had."""

    def __init__(self, state: RunState) -> None:
        self._state, self._has_spoken = state, False

    def compare(
        self, batches: list[Any], weights: list[float], model: Any, loss_fn: Any, is_scored: bool
    ) -> None:
        """`is_scored` says whether evaluations give this loss."""
        if self._has_spoken:
            return
        old = (_old_weight(batch, model, loss_fn) for batch in batches)
        changed = [pair for pair in zip(old, weights, strict=True) if pair[0] != pair[1]]
        if weighing.kind_of(self._state.weighing) == "sum":
            change = "its loss is a sum, so batches now add up"
            if is_scored:
                change += ", and the best score so far is forgotten"
                self._state.forget_scores()
        elif changed:
            change = "a batch that had the weight {:g} now has {:g}".format(*changed[0])
        else:
            return
        self._has_spoken = True
        say(
            f"Note: this run's batches now have other weights: {change}. That changes updates of "
            "several batches, and evaluation losses. To choose the weights, override loss_weight."
        )


def _old_weight(batch: Any, model: Any, loss_fn: Any) -> float:
    is_mapping = isinstance(batch, Mapping)
    labels = weighing.usual_labels(batch) if is_mapping or batch_shapes.is_pair(batch) else None
    if labels is None:
        return _first_length(batch) or batch_shapes.count_items(batch)
    base = kinds.unwrapped(model.get_base_model() if hasattr(model, "get_base_model") else model)
    is_causal = any(c.__name__.endswith(("ForCausalLM", "LMHeadModel")) for c in type(base).__mro__)
    if is_causal and is_mapping and labels.ndim > 1:
        labels = labels[..., 1:]
    return weighing.weight_of({"labels": labels}, None, loss_fn)


def _first_length(value: Any) -> int | None:
    if getattr(value, "ndim", 0):
        return len(value)
    is_entered = isinstance(value, list | tuple | Mapping) or dataclasses.is_dataclass(value)
    members = batch_shapes.members_of(value).values() if is_entered else ()
    return next(filter(None, map(_first_length, members)), None)


def per_process_view(own: dict[str, Any]) -> Edits:
    """Enough of the new form to tell on which attributes the processes disagreed."""
    edits: Edits = {Slot("trainer", ATTRIBUTE, key): one for key, one in own["trainer"].items()}
    return edits | (
        {Slot("rng", WHOLE): own["rng"]} if getattr(own["rng"], "content", None) else {}
    )


class Migration:
    """Turns the nested state of format 1 into edits, whose values are objects already."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker, self._baseline = tracker, tracker.baseline
        self._edits: Edits = {}
        self._built: dict[str, Any] = {}

    def upgrade(self, captured: Captured, own: dict[str, Any]) -> tuple[Captured, dict[str, Any]]:
        self._value(own["rng"], "rng")
        self._attributes("trainer", own["trainer"])
        own = {"trainer": self._edits, "twins": {}, "eval_data": {}, "data": own["data"]}
        self._edits = {}
        for path, saved in captured.optimizers.items():
            if node := self._baseline.nodes.get(path):
                self._optimizer(node, saved, copies=not captured.owns_optimizers)
        return Captured(
            captured.weights, optimizers=self._edits, processes=[own], globals=[{}]
        ), own

    def _attributes(self, owner: str, saved: dict[str, Any]) -> None:
        for key, content in saved.items():
            slot, path = Slot(owner, ATTRIBUTE, key), join(owner, key)
            if isinstance(content, Placeholder) and content.name == DELETED:
                self._edits[slot] = content
            elif isinstance(content, Filled) and content.name == path:
                self._value(content, path)
            elif (value := self._value(content, path)) is not ABSENT:
                self._edits[slot] = value

    def _value(self, saved: Any, path: str) -> Any:
        if isinstance(saved, Placeholder):
            if saved.content is None:  # an object that is not state
                return getattr(self._baseline.nodes.get(path), "value", None)
            value = saved.content.to(self._tracker.device, copy=True)
        elif isinstance(saved, Reference):
            return self._find(saved.name)
        elif isinstance(saved, Filled):
            value = self._filled(saved, path)
        elif isinstance(saved, dict | list | deque):
            value = copy.copy(saved)
            for key in list(saved) if isinstance(saved, dict) else range(len(saved)):
                value[key] = self._value(saved[key], join(path, key))
        elif type(saved) is tuple:
            value = tuple(self._value(item, join(path, n)) for n, item in enumerate(saved))
        elif isinstance(
            saved, str
        ):  # format 1 also held the paths and secrets that had not changed
            return (
                self._baseline.volatile_texts.get(path, saved)
                if secrets.is_secret(path, saved)
                else saved
            )
        else:
            value = saved.clone() if isinstance(saved, Tensor) else saved
        self._built[path] = value
        return value

    def _find(self, name: str) -> Any:
        if name in self._built:
            return self._built[name]
        if node := self._baseline.nodes.get(name):
            return node.value
        for one in self._baseline.definitions if name.startswith("<") else ():
            members = one if isinstance(one, type) and issubclass(one, Enum) else ()
            if found := [member for member in members if f"<{member}>" == name]:
                return found[0]
        return _follow(self._tracker.roots, name)

    def _filled(self, saved: Filled, path: str) -> Any:
        name, content = saved.name, saved.content
        if name.startswith("<"):
            known = [*self._baseline.named_definitions.values(), *self._baseline.definitions]
            cls = next((one for one in known if f"<{one.__qualname__}>" == name), None)
            if cls is None:
                raise ResumeError(f"the checkpoint holds a {name}, which this program lacks")
            if issubclass(cls, tuple):
                return kinds.maker_of(cls).__new__(cls, self._value(content, path))
            return self._record(kinds.maker_of(cls).__new__(cls), content, path)
        node = self._baseline.node_of(target := self._find(name))
        if node is None:  # gone, or now a row of a long list
            is_record = settings.is_record(target)
            return (
                self._record(copy.copy(target), content, name)
                if is_record
                else self._value(content, name)
            )
        if node.kind is Kind.MODULE:
            self._module(node, content)
        elif node.kind in (Kind.OBJECT, Kind.OPTIMIZER):
            self._attributes(node.name, content)
        elif node.kind is Kind.STATEFUL:
            self._edits[Slot(node.name, WHOLE)] = self._value(content[""], name)
        elif node.kind is Kind.CONTAINER:
            items, attributes = content if isinstance(content, tuple) else (content, {})
            self._attributes(node.name, attributes)
            self._edits[Slot(node.name, WHOLE)] = self._value(items, name)
        else:
            self._edits[Slot(node.name, WHOLE)] = content
        self._built[name] = target
        return target

    def _record(self, record: Any, fields: dict[str, Any], path: str) -> Any:
        for key, content in fields.items():
            kinds.set_attribute(record, key, self._value(content, join(path, key)))
        return record

    def _module(self, root: Node, saved: dict[str, Any]) -> None:
        for name, content in saved.get("<weights>", {}).items():
            layer, _, key = name.rpartition(".")
            self._attributes(join(root.name, layer), {key: content})
        for name in _layer_names(root.value):
            if (node := self._baseline.nodes.get(join(root.name, name))) is None:
                continue
            own = {"training": True} | saved.get(name, {})
            frozen = own.pop("<frozen>", ())
            # Format 1 saved a library's note that it had added its hooks, but not the hooks.
            known = {*(node.attributes or ()), *self._baseline.code.names}
            notes = [key for key in own if own[key] is True and key[0] == "_" and key not in known]
            own = {key: content for key, content in own.items() if key not in notes}
            for key, parameter in kinds.unwrapped(node.value)._parameters.items():
                if held := self._baseline.node_of(parameter):
                    self._edits[Slot(held.name, ATTRIBUTE, "requires_grad")] = key not in frozen
            self._attributes(node.name, own)

    def _optimizer(self, node: Node, saved: dict[str, Any], copies: bool) -> None:
        optimizer, baseline, edits = node.value, self._baseline, self._edits
        unnamed = {
            f"{node.name}.params.{group_number}.{number}": parameter
            for group_number, group in enumerate(optimizer.param_groups)
            for number, parameter in enumerate(group["params"])
        }

        def parameter(name: str) -> Any:
            return unnamed[name] if name in unnamed else self._find(name)

        def name_of(value: Any) -> str:
            return getattr(baseline.node_of(value), "name", "")

        for name in saved["unnamed"].keys() & unnamed.keys():
            edits[Slot(name_of(unnamed[name]), WHOLE)] = saved["unnamed"][name]
        groups = [
            group | {"params": list(map(parameter, group["params"]))} for group in saved["groups"]
        ]
        for live, group in zip(optimizer.param_groups, groups, strict=False):
            for key, value in group.items():
                if key == "params" or isinstance(live.get(key), Tensor):
                    edits[Slot(name_of(live[key]), WHOLE)] = value
                else:
                    edits[Slot(name_of(live), ENTRY, key)] = self._value(value, "")
        if added := groups[len(optimizer.param_groups) :]:
            edits[Slot(name_of(optimizer.param_groups), WHOLE)] = optimizer.param_groups + added

        state = name_of(optimizer.state)
        for name, values in saved["state"].items():
            if (own := parameter(name)) is not ABSENT:
                on_host = {*saved["on_host"], "step"}
                edits[Slot(state, ENTRY, Reference(name_of(own)))] = {
                    key: _placed(value, "cpu" if key in on_host else own.device, copies)
                    for key, value in values.items()
                }


def finish(tracker: Tracker, optimizers: dict[str, Any], changed: dict[str, Any]) -> None:
    """Format 1 asked an optimizer with a `load_state_dict` of its own for its state."""
    for path, saved in optimizers.items():
        optimizer = getattr(tracker.baseline.nodes.get(path), "value", None)
        if optimizer is None or path in changed:
            continue
        if type(optimizer).load_state_dict is not Optimizer.load_state_dict:
            live = enumerate(parameters_of(optimizer))
            state = {number: optimizer.state[one] for number, one in live if one in optimizer.state}
            groups = optimizer.state_dict()["param_groups"]
            other_state, other = _placed((saved["other_state"], saved["other"]), "cpu", True)
            optimizer.load_state_dict(
                {"state": state | other_state, "param_groups": groups, **other}
            )


def _layer_names(module: Any) -> list[str]:
    names = (f"{name}.".replace("_orig_mod.", "")[:-1] for name, _ in module.named_modules())
    return list(dict.fromkeys(names))


def _placed(value: Any, device: torch.device | str, copies: bool) -> Any:
    if isinstance(value, Tensor):
        return value.to(device, copy=copies)
    if type(value) in (list, tuple):
        return type(value)(_placed(item, device, copies) for item in value)
    if type(value) is dict:
        return {key: _placed(item, device, copies) for key, item in value.items()}
    return value


def upgrade_data(saved: dict[str, Any], data: Source) -> dict[str, Any]:
    """Write the old values into the pipeline, and let it say in the new form what has changed."""
    start, loader = dict(saved["start"]), data.loader
    assert data.curriculum is not None
    data.curriculum.restore({})
    data.pipeline.restore({})
    carried = {}
    for worker, values in start.get("carried", {}).items():
        own = PipelineState(lambda: {"dataset": data.dataset})
        before = own.changes()
        _write({"dataset": data.dataset}, values)
        carried[worker] = own.changes()
        own.restore(before)
    with data.curriculum.watching(THOROUGH):
        roots = {"dataset": data.dataset, "collate_fn": getattr(loader, "collate_fn", None)}
        _write(roots, start.get("curriculum", {}))
    data.curriculum.accept_writes(is_redone=True)
    if isinstance(data, IndexedSource) and start["sampler"] is not None:
        data.stateful_sampler().load_state_dict(copy.deepcopy(start["sampler"]))
    _write(data.roots(), start["held"])
    start |= {"held": data.pipeline.changes(), "curriculum": data.curriculum.saved}
    return saved | {"start": start | ({"carried": carried} if carried else {})}


def _write(roots: dict[str, Any], values: dict[str, Any]) -> None:
    """Every place is looked up first, since a list's items are named by where they started."""
    places = [(_locate(roots, path), saved) for path, saved in values.items()]
    for (owner, key, live), saved in places:
        if isinstance(saved, dict):
            saved = [live[place] for place in saved["order"]]
        is_alike = type(live) is type(saved)
        if is_alike and isinstance(live, list | deque | set):
            kinds.refill(live, saved)
        elif is_alike and (
            rng.is_generator(live) or getattr(live, "shape", ()) == getattr(saved, "shape", 0) != ()
        ):
            arrays.overwrite(live, saved)
        elif owner is not None:
            owner[key] = saved


def _locate(roots: dict[str, Any], path: str) -> tuple[Any, Any, Any]:
    """The dict that holds the value at this path, if any, its key there, and the value."""
    owner, members = None, roots
    while True:
        keys = [key for key in members if settings.is_under(path, [str(key)])]
        if not keys:
            return (None if "." in path else owner), path, None
        key = max(keys, key=lambda one: len(str(one)))
        if not (path := path[len(str(key)) + 1 :]):
            return owner, key, members[key]
        owner, pairs = members_of(members[key])
        members = dict(pairs)
