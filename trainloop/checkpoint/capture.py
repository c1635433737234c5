"""Finds everything that training has changed on a Trainer."""

import copy
from collections import defaultdict, deque
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim.lr_scheduler import LRScheduler

from trainloop.checkpoint import optimizers, weights
from trainloop.checkpoint.contents import Contents, join
from trainloop.checkpoint.deferring import FrozenWeights
from trainloop.checkpoint.encoding import PLAIN_MAPPINGS, Known, Unsaveable
from trainloop.checkpoint.origin import Kind, Origin, has_attributes, items_of
from trainloop.checkpoint.settings import is_scalar
from trainloop.hashing import content_hash

# Names that no path has.
DELETED = "<deleted>"
ON_DEVICE = "<device>"
LEFT_ALONE = "<left alone>"


class Capture:
    """One walk over the Trainer. Its result aliases the live tensors, unless `copies`.

    Without `strict`, what cannot be saved is passed over, for a state that is never written.
    With `frozen`, frozen weights that are as they started are left out.
    """

    def __init__(
        self,
        origin: Origin,
        *,
        strict: bool = True,
        copies: bool = False,
        frozen: FrozenWeights | None = None,
    ) -> None:
        self._origin, self._copies, self._frozen = origin, copies, frozen
        self._is_written = strict
        # What has been described already, and under which name. Holding it keeps its id unique.
        self._done: dict[int, tuple[str, Any]] = {}
        self._claimed: set[str] = set()
        self._modules: dict[str, nn.Module] = {}
        self._optimizers: dict[str, Any] = {}
        self.own = {"rng": self._value(origin.generators, "rng", strict)}
        self.own["trainer"] = self._attributes(origin.trainer, "trainer", strict)

    def contents(self, copies: bool = False) -> Contents:
        """With the weights and optimizers. With `copies`, with copies of the weights alone."""
        self._copies = copies
        names = {key: name for key, (name, _) in self._done.items()}
        stored: dict[int, str] = {}
        found = Contents(processes=[self.own])
        for path, module in self._modules.items():
            live = weights.weights_of(module)
            found.weights[path] = {
                name: Known(stored[id(value)]) if id(value) in stored else self._weight(value)
                for name, value in live.items()
                if not is_lazy(value)
            }
            # Tied weights within a module are stored under each name, so its file stands alone.
            stored |= {id(w): f"{path}.{n}" for n, w in live.items() if isinstance(w, nn.Parameter)}
        for path, optimizer in () if copies else self._optimizers.items():
            found.optimizers[path] = optimizers.capture(optimizer, path, names)
        return found

    def _weight(self, value: Any) -> Any:
        if self._frozen and isinstance(value, nn.Parameter) and not value.requires_grad:
            start = self._origin.hashes.get(self._origin.name_of(value) or "")
            if start and self._frozen.is_unchanged(value, start):
                return Known(weights.FROZEN, start)
        return self._data(value)

    def _data(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.detach().to("cpu", copy=True) if self._copies else value.detach()
        return copy.deepcopy(value) if self._copies else value

    def _attributes(self, owner: Any, path: str, strict: bool) -> dict[str, Any]:
        attributes = self._origin.attributes(owner, path)
        gone = [key for key in self._origin.keys.get(path, ()) if key not in attributes]
        found = {k: Known(DELETED) for k in gone if strict or join(path, k) in self._origin.plain}
        for key, value in attributes.items():
            own_path = join(path, key)
            if self._is_as_it_started(value, own_path):
                continue
            try:
                content = self._value(value, own_path, strict)
            except Unsaveable:
                is_swap = callable(value) and callable(self._origin.get(own_path))
                if strict or is_swap and self._is_written:
                    raise
            else:
                is_bare = isinstance(content, Known) and (
                    content.content is None or isinstance(value, nn.Module) and not content.content
                )
                if not (is_bare and content.name in (own_path, LEFT_ALONE)):
                    found[key] = content
        # Sorted, since a resumed run may have set its attributes in another order.
        return dict(sorted(found.items()))

    def _is_as_it_started(self, value: Any, path: str) -> bool:
        start = self._origin.plain.get(path, ...)
        if value is start or start is ...:
            return value is start
        is_same_object = self._origin.name_of(value) == path
        if not (is_same_object or is_scalar(value) or isinstance(value, tuple)):
            return False
        return _is_untouched(value, start) or content_hash(value) == content_hash(start)

    def _value(self, value: Any, path: str, strict: bool, is_copy: bool = False) -> Any:
        kind = self._origin.kind_of(value)
        if kind is Kind.SCALAR:
            return value
        if kind is Kind.IGNORED:
            return Known(LEFT_ALONE)
        if id(value) in self._done:
            return Known(self._done[id(value)][0])
        name = self._origin.name_of(value)
        if kind is Kind.OPAQUE:
            return self._opaque(value, name, path, strict)
        if kind in (Kind.MODULE, Kind.OPTIMIZER, Kind.STATEFUL):
            name = self._claim(value, name, path)
        if name or not (is_copy or kind is Kind.TUPLE):
            self._done[id(value)] = name or path, value
        content = self._content(value, kind, name, name or path, strict, is_copy and not name)
        return content if name is None else Known(name, content)

    def _claim(self, value: Any, name: str | None, path: str) -> str:
        """A replacement stands in for what was there at the start, if it is of the same class."""
        is_stand_in = type(self._origin.get(path)) is type(value)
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
            return has_attributes(value) and self._attributes(value, path, strict=False) or None
        if kind is Kind.STATEFUL:
            return {"": self._value(value.state_dict(), path, strict, is_copy=True)}
        if kind is Kind.RECORD:
            if name:
                return self._attributes(value, path, strict)
            fields = self._origin.attributes(value, path)
            return self._instance(value, self._container(fields, None, path, strict, is_copy), path)
        if kind is not Kind.DATA:
            items = self._container(value, name, path, strict, is_copy)
            if name and has_attributes(value):
                return items, self._attributes(value, path, strict)
            return items
        if name or not isinstance(value, Tensor):
            return self._data(value)
        if value.requires_grad and value.is_leaf and strict and not is_copy:
            raise Unsaveable(path, "this parameter was made during the run", "Make it in __init__")
        return self._data(value) if value.is_cpu else Known(ON_DEVICE, self._data(value))

    def _container(
        self, value: Any, name: str | None, path: str, strict: bool, is_copy: bool
    ) -> Any:
        if isinstance(value, set | frozenset | torch.Size):
            return copy.copy(value)
        items = {
            key: item if is_scalar(item) else self._value(item, join(path, key), strict, is_copy)
            for key, item in items_of(value)
        }
        if name:  # the object is there to be refilled, whatever its class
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

    def _instance(self, value: Any, content: Any, path: str) -> Known:
        """A dataclass or named tuple can be rebuilt if its class was known at the start."""
        if (class_name := self._origin.name_of(type(value))) is None:
            problem = f"a resume could not rebuild this {type(value).__name__}"
            raise Unsaveable(
                path,
                problem,
                "Use a dict, list or tuple, or define its class in the Trainer's module",
            )
        return Known(class_name, content)

    def _opaque(self, value: Any, name: str | None, path: str, strict: bool) -> Known:
        start = self._origin.hashes.get(name or path)
        if name and not (strict and start) or start and start == self._origin.hash_opaque(value):
            return Known(name or path)
        problem = f"this {type(value).__name__} has changed since the start, and is not saveable"
        raise Unsaveable(path, problem)

    def _module(self, module: nn.Module, path: str) -> dict[str, Any]:
        whole = weights.layers_of(module)
        parameters = weights.parameters_in(whole)
        if self._is_written and path in self._origin.layouts:
            for part in sorted(weights.layout_of(whole, parameters) ^ self._origin.layouts[path]):
                problem = f"{part} was added, removed or replaced during the run"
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
        elif state := weights.weights_of(module):  # a metric, say, which differs between processes
            found["<weights>"] = {name: self._data(value) for name, value in state.items()}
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


def _is_untouched(value: Any, start: Any) -> bool:
    """A quick yes for most plain values: a copy shares its scalars with the original."""
    if type(value) is not type(start) or not isinstance(value, dict | list | set | tuple):
        return value is start
    if isinstance(value, dict):
        value, start = [*value, *value.values()], [*start, *start.values()]
    return len(value) == len(start) and all(map(_is_untouched, value, start))
