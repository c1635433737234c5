"""The walk that finds everything that has changed since the baseline."""

import copy
from collections import defaultdict, deque
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim.lr_scheduler import LRScheduler

from trainloop import bulk
from trainloop.hashing import content_hash
from trainloop.tracking import modules, optimizers
from trainloop.tracking.baseline import Baseline, Kind, has_attributes, items_of
from trainloop.tracking.captured import (
    DELETED,
    FROZEN,
    LEFT_ALONE,
    ON_DEVICE,
    PLAIN_MAPPINGS,
    Placeholder,
    Reference,
    Unsaveable,
    join,
)
from trainloop.tracking.settings import is_scalar


class Capture:
    """One walk over the root. It makes `own`, and notes the modules and optimizers on its way.

    `own` has this process's named generators and changed attributes. It refers to the live
    tensors, unless `copies`. Without `strict`, what cannot be saved is passed over, which is only
    right for a state that is never written.
    """

    def __init__(self, baseline: Baseline, *, strict: bool, copies: bool) -> None:
        self._baseline, self._copies = baseline, copies
        # `strict` is relaxed inside a module, and this is not.
        self._is_written = strict
        # By id, what the walk has met, with its name. Holding the object keeps its id unique.
        self._done: dict[int, tuple[str, Any]] = {}
        self._claimed: set[str] = set()
        self._modules: dict[str, nn.Module] = {}
        self._optimizers: dict[str, Any] = {}
        self.own = {"rng": self._value(baseline.generators, "rng", strict)}
        self.own["trainer"] = self._attributes(baseline.root, "trainer", strict)

    def weights(self, *, save_frozen: bool = True, copies: bool = False) -> dict[str, Any]:
        """The `state_dict` of each module, by its path."""
        found: dict[str, Any] = {}
        stored: dict[int, str] = {}
        for path, module in self._modules.items():
            live = {n: w for n, w in modules.weights_of(module).items() if not is_lazy(w)}
            untouched = {} if save_frozen else self._untouched_frozen(live)
            own = found.setdefault(path, {})
            for name, value in live.items():
                if id(value) in stored:
                    own[name] = Reference(stored[id(value)])
                elif name in untouched:
                    own[name] = Placeholder(FROZEN, untouched[name])
                else:
                    own[name] = _detached(value, copies)
            # Only now, so that weights tied within one module are stored under each of their names.
            stored |= {id(w): f"{path}.{n}" for n, w in live.items() if isinstance(w, nn.Parameter)}
        return found

    def _untouched_frozen(self, live: dict[str, Any]) -> dict[str, str]:
        """The hashes of the frozen weights that are still as they started."""
        baseline = self._baseline
        frozen = {
            name: value
            for name, value in live.items()
            if isinstance(value, nn.Parameter) and not value.requires_grad
        }
        # By hash, since an edit through `.data` leaves no other sign on a tensor.
        now = dict(zip(frozen, bulk.hashes(frozen.values()), strict=True))
        start = {name: baseline.hashes.get(baseline.name_of(w) or "") for name, w in frozen.items()}
        return {name: now[name] for name in frozen if now[name] == start[name]}

    def optimizers(self) -> dict[str, Any]:
        """The groups and the state of each optimizer, by its path."""
        names = {key: name for key, (name, _) in self._done.items()}
        return {
            path: optimizers.capture(optimizer, path, names)
            for path, optimizer in self._optimizers.items()
        }

    def _attributes(self, owner: Any, path: str, strict: bool) -> dict[str, Any]:
        attributes = self._baseline.attributes(owner, path)
        found: dict[str, Any] = {}
        for key in self._baseline.keys.get(path, ()):
            if key not in attributes and (strict or join(path, key) in self._baseline.plain):
                found[key] = Placeholder(DELETED)
        for key, value in attributes.items():
            own_path = join(path, key)
            if self._is_as_it_started(value, own_path):
                continue
            try:
                content = self._value(value, own_path, strict)
            except Unsaveable:
                is_swap = callable(value) and callable(self._baseline.get(own_path))
                if strict or (is_swap and self._is_written):
                    raise
            else:
                if _has_news(value, content, own_path):
                    found[key] = content
        # Sorted, since a resumed run may have set its attributes in another order.
        return dict(sorted(found.items()))

    def _is_as_it_started(self, value: Any, path: str) -> bool:
        if path not in self._baseline.plain:
            return False
        start = self._baseline.plain[path]
        if value is start:
            return True
        is_same_object = self._baseline.name_of(value) == path
        if not (is_same_object or is_scalar(value) or isinstance(value, tuple)):
            return False
        return _is_untouched(value, start) or content_hash(value) == content_hash(start)

    def _value(self, value: Any, path: str, strict: bool, is_copy: bool = False) -> Any:
        kind = self._baseline.kind_of(value)
        if kind is Kind.SCALAR:
            return value
        if kind is Kind.IGNORED:
            return Placeholder(LEFT_ALONE)
        if id(value) in self._done:
            return Reference(self._done[id(value)][0])
        name = self._baseline.name_of(value)
        if kind is Kind.OPAQUE:
            return self._opaque(value, name, path, strict)
        if kind in (Kind.MODULE, Kind.OPTIMIZER, Kind.STATEFUL):
            name = self._claim(value, name, path)
        if name or not (is_copy or kind is Kind.TUPLE):
            self._done[id(value)] = name or path, value
        content = self._content(value, kind, name, name or path, strict, is_copy and not name)
        return content if name is None else Reference(name, content)

    def _claim(self, value: Any, name: str | None, path: str) -> str:
        """A replacement stands in for what was there at the start, if it is of the same class."""
        is_stand_in = type(self._baseline.get(path)) is type(value)
        if name is None and is_stand_in and not isinstance(value, LRScheduler):
            name = path
        if name is None or name in self._claimed:
            problem = f"this {type(value).__name__} was made during the run, so a resume lacks it"
            raise Unsaveable(path, problem, "Make it in __init__")
        self._claimed.add(name)
        return name

    def _content(
        self, value: Any, kind: Kind, name: str | None, path: str, strict: bool, is_copy: bool
    ) -> Any:
        if kind is Kind.MODULE:
            return self._module(value, path)
        if kind is Kind.OPTIMIZER:
            self._optimizers[path] = value
            if not has_attributes(value):
                return None
            return self._attributes(value, path, strict=False) or None
        if kind is Kind.STATEFUL:
            return {"": self._value(value.state_dict(), path, strict, is_copy=True)}
        if kind is Kind.RECORD:
            if name:
                return self._attributes(value, path, strict)
            fields = self._baseline.attributes(value, path)
            return self._instance(value, self._container(fields, None, path, strict, is_copy), path)
        if kind is not Kind.DATA:
            items = self._container(value, name, path, strict, is_copy)
            if name and has_attributes(value):
                return items, self._attributes(value, path, strict)
            return items
        if name or not isinstance(value, Tensor):
            return _detached(value, self._copies)
        if value.requires_grad and value.is_leaf and strict and not is_copy:
            raise Unsaveable(path, "this parameter was made during the run", "Make it in __init__")
        tensor = _detached(value, self._copies)
        return tensor if value.is_cpu else Placeholder(ON_DEVICE, tensor)

    def _container(
        self, value: Any, name: str | None, path: str, strict: bool, is_copy: bool
    ) -> Any:
        if isinstance(value, set | frozenset | torch.Size):
            return copy.copy(value)
        items = {
            key: item if is_scalar(item) else self._value(item, join(path, key), strict, is_copy)
            for key, item in items_of(value)
        }
        if name:  # a restore refills the object that exists, so its class does not matter
            return items if isinstance(value, dict) else list(items.values())
        if type(value) in PLAIN_MAPPINGS.values():
            return type(value)(items)
        if type(value) is defaultdict:
            return defaultdict(value.default_factory, items)
        if type(value) is deque:
            return deque(items.values(), value.maxlen)
        if type(value) in (list, tuple):
            return type(value)(items.values())
        return self._instance(value, list(items.values()), path)

    def _instance(self, value: Any, content: Any, path: str) -> Reference:
        """A dataclass or named tuple can be rebuilt if its class was known at the start."""
        if (class_name := self._baseline.name_of(type(value))) is None:
            problem = f"a resume could not rebuild this {type(value).__name__}"
            raise Unsaveable(
                path,
                problem,
                "Use a dict, list or tuple, or define its class in the Trainer's module",
            )
        return Reference(class_name, content)

    def _opaque(self, value: Any, name: str | None, path: str, strict: bool) -> Reference:
        start = self._baseline.hashes.get(name or path)
        is_unchecked = name is not None and not (strict and start)
        if is_unchecked or (start and start == self._baseline.hash_opaque(value)):
            return Reference(name or path)
        problem = f"this {type(value).__name__} has changed since the start, and is not saveable"
        raise Unsaveable(path, problem)

    def _module(self, module: nn.Module, path: str) -> dict[str, Any]:
        whole = modules.layers_of(module)
        parameters = modules.parameters_in(module)
        start = self._baseline.layouts.get(path) if self._is_written else None
        if start and (changed := modules.layout_of(whole, parameters) ^ start):
            problem = f"{min(changed)} was added, removed or replaced during the run"
            raise Unsaveable(path, problem, "Build all layers before fit, and switch by a flag")
        layers = {
            name: layer
            for name, layer in whole.items()
            if layer is module or id(layer) not in self._done
        }
        for name, member in (layers | parameters).items():
            self._done.setdefault(id(member), (join(path, name), member))
        found: dict[str, Any] = {}
        if parameters:
            self._modules[path] = module
        elif state := modules.weights_of(module):  # a metric, say, which differs between processes
            found["<weights>"] = {
                name: _detached(value, self._copies) for name, value in state.items()
            }
        for name, layer in layers.items():
            own_path = join(path, name)
            own = self._attributes(layer, own_path, strict=False)
            if not layer.training:
                own["training"] = False
            frozen = [
                k for k, p in layer._parameters.items() if p is not None and not p.requires_grad
            ]
            if frozen:
                own["<frozen>"] = frozen
            for key in sorted(layer._non_persistent_buffers_set & layer._buffers.keys()):
                buffer = layer._buffers[key]
                if buffer is not None and buffer.requires_grad:
                    buffer = buffer.detach()
                own[key] = self._value(buffer, join(own_path, key), strict=False)
            if own:
                found[name] = own
        return found


def _detached(value: Any, copies: bool) -> Any:
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True) if copies else value.detach()
    return copy.deepcopy(value) if copies else value


def _has_news(value: Any, content: Any, path: str) -> bool:
    """False if all that `content` says is that the attribute holds what it started with."""
    if isinstance(content, Placeholder):
        return content.name != LEFT_ALONE
    if not isinstance(content, Reference) or content.name != path:
        return True
    return bool(content.content) if isinstance(value, nn.Module) else content.content is not None


def _is_untouched(value: Any, start: Any) -> bool:
    """A quick test before hashing: a deep copy holds the very same scalars as its original."""
    if type(value) is not type(start) or not isinstance(value, dict | list | set | tuple):
        return value is start
    if isinstance(value, dict):
        value, start = [*value, *value.values()], [*start, *start.values()]
    return len(value) == len(start) and all(map(_is_untouched, value, start))
