"""The first walk over the user's objects, which notes what they start with."""

import copy
import dataclasses
import inspect
import io
import re
import sys
import weakref
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Collection, Iterator
from enum import Enum, auto
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import Dataset

from trainloop import bulk, rng
from trainloop.hashing import content_hash
from trainloop.tracking import modules, optimizers, settings
from trainloop.tracking.captured import SECTIONS, Unsaveable, join

_MODULE_INTERNALS = {*vars(nn.Module()), "_compiled_call_impl", "_is_torch_compile"}
_OPTIMIZER_INTERNALS = re.compile("defaults|state|param_groups|step|_(opt|zero_grad|warned).*")


class Kind(Enum):
    """How a value is saved and restored."""

    IGNORED = auto()
    SCALAR = auto()
    # A tensor, an array or a generator.
    DATA = auto()
    MODULE = auto()
    OPTIMIZER = auto()
    # Any other object with `state_dict` and `load_state_dict`.
    STATEFUL = auto()
    # It can be refilled in place, which a tuple cannot.
    CONTAINER = auto()
    TUPLE = auto()
    # A dataclass or a namespace, saved by its attributes.
    RECORD = auto()
    # It cannot be saved, which is fine for as long as it does not change.
    OPAQUE = auto()


def items_of(container: Any) -> Any:
    return container.items() if isinstance(container, dict) else enumerate(container)


def has_attributes(value: Any) -> bool:
    """Whether a container or an optimizer is of a class that may keep state beside its items."""
    is_standard = type(value).__module__.startswith(("torch.optim.", "collections"))
    return not is_standard and getattr(value, "__dict__", value) is not value


def _class_values(root: object) -> dict[str, Any]:
    """`noise = 1.0` in a class's body is a starting value like any other."""
    bases = reversed(list(filter(settings.is_users, type(root).__mro__)))
    found = {key: value for base in bases for key, value in vars(base).items() if key[:2] != "__"}
    return {k: v for k, v in found.items() if settings.is_plain(v) or isinstance(v, Tensor)}


class Baseline:
    """What the root held at the start. `Capture` and `Restore` both measure against this.

    Each object is named by the first path that leads to it, and `get` and `name_of` go from the one
    to the other. The public tables are all keyed by such paths, and never change after the walk.
    """

    def __init__(
        self,
        root: object,
        generators: dict[str, Any],
        left_out: Collection[str],
        is_ignored: Callable[[Any], bool],
    ) -> None:
        """`left_out` holds paths, and `is_ignored` tells the objects that are not state."""
        self.root, self.generators = root, generators
        self._left_out = tuple(f"{path}." for path in left_out)
        self._is_ignored = lambda value: value is root or is_ignored(value)
        # What a resume compares: plain starting values, classes and shapes, in their short forms.
        self.settings: dict[str, Any] = {"trainer": type(root).__name__}
        # A whole copy of each plain value. One that still equals its copy is not saved.
        self.plain: dict[str, Any] = {}
        # The attribute names of each object that was entered, to tell which come and go.
        self.keys: dict[str, list[str]] = {}
        # The layers and parameters of each module, which must stay the same.
        self.layouts: dict[str, set[str]] = {}
        # The hash of each tensor and array, and of each opaque object, which must not change.
        self.hashes: dict[str, str] = {}
        # The ignored objects, to put back into a container that a restore refills.
        self.ignored: dict[str, Any] = {}
        # These two are restored last, and together.
        self.optimizers: dict[str, Optimizer] = {}
        self.schedulers: dict[str, LRScheduler] = {}
        # Each object by its name, and each name by its object's id.
        self._objects: dict[str, Any] = {}
        self._names: dict[int, str] = {}
        # The classes and functions that were met, as an ordered set.
        self._definitions: dict[Any, None] = {type(root): None}
        # Opaque objects are hashed after the walk, when all that they may refer to has a name.
        self._opaque: list[str] = []

        self._register(generators, "rng")
        for name, generator in generators.items():
            self._register(generator, f"rng.{name}")
        self._register_record_classes()
        self._visit_attributes(root, "trainer", strict=True)
        for path, optimizer in self.optimizers.items():
            self.settings |= optimizers.settings_of(optimizer, path, self._names)
        self.settings = {key: settings.show(key, value) for key, value in self.settings.items()}
        tensors = [self.hashes[name] for name in sorted(self.hashes)]
        self.origin = {
            "source": settings.code_hash(self._definitions),
            "initial_weights": content_hash(tensors),
        }
        self.hashes |= {name: self.hash_opaque(self.get(name)) for name in self._opaque}

    def kind_of(self, value: Any) -> Kind:
        if settings.is_scalar(value):
            return Kind.SCALAR
        if isinstance(value, Tensor | np.ndarray) or rng.is_generator(value):
            return Kind.DATA
        if isinstance(value, nn.Module):
            return Kind.MODULE
        if isinstance(value, Optimizer):
            return Kind.OPTIMIZER
        if hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict"):
            return Kind.STATEFUL
        if self._is_ignored(value):
            return Kind.IGNORED
        if isinstance(value, dict | list | deque | set):
            return Kind.CONTAINER
        if isinstance(value, tuple | frozenset):
            return Kind.TUPLE
        is_record = dataclasses.is_dataclass(type(value))
        return (
            Kind.RECORD if is_record or type(value) in (SimpleNamespace, Namespace) else Kind.OPAQUE
        )

    def attributes(self, owner: Any, path: str) -> dict[str, Any]:
        if not hasattr(owner, "__dict__"):
            found = {field.name: getattr(owner, field.name) for field in dataclasses.fields(owner)}
        elif owner is self.root:
            found = {key: vars(owner)[key] for key in SECTIONS} | _class_values(owner) | vars(owner)
        elif isinstance(owner, Optimizer):
            found = {k: v for k, v in vars(owner).items() if not _OPTIMIZER_INTERNALS.fullmatch(k)}
        else:
            internal = _MODULE_INTERNALS if isinstance(owner, nn.Module) else ()
            found = {key: value for key, value in vars(owner).items() if key not in internal}
        return {key: value for key, value in found.items() if not self.is_left_out(join(path, key))}

    def is_left_out(self, path: str) -> bool:
        return f"{path}.".startswith(self._left_out)

    def get(self, name: str) -> Any:
        found = self._objects.get(name)
        return found() if isinstance(found, _Weak) else found

    def name_of(self, value: Any) -> str | None:
        name = self._names.get(id(value))
        return name if name is not None and self.get(name) is value else None

    def parameters(self) -> dict[str, Tensor]:
        found = {name: self.get(name) for name in self._objects}
        return {name: value for name, value in found.items() if isinstance(value, Tensor)}

    def hash_opaque(self, value: Any) -> str:
        def is_tracked_elsewhere(part: Any) -> bool:
            return part is not value and (self._is_ignored(part) or self.name_of(part) is not None)

        if isinstance(value, Dataset):  # too large to hash, so only its sizes and counters count
            sizes = [
                len(part) if isinstance(part, list | deque) else part
                for part in vars(value).values()
            ]
            return content_hash([size for size in sizes if isinstance(size, int)])
        return content_hash(value, is_tracked_elsewhere)

    def _register_record_classes(self) -> None:
        """Name those beside the root's classes, so that a restore can make instances."""
        for base in filter(settings.is_users, type(self.root).__mro__):
            for kind in vars(sys.modules[base.__module__]).values():
                is_class = isinstance(kind, type)
                if is_class and (dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")):
                    self._register(kind, f"<{kind.__qualname__}>")

    def _register(self, value: Any, name: str) -> None:
        # Weakly, or a tensor that training replaces, such as an average, would never be freed.
        self._objects[name] = _Weak(value) if isinstance(value, Tensor | np.ndarray) else value
        self._names[id(value)] = name

    def _visit_attributes(self, owner: Any, path: str, strict: bool) -> None:
        attributes = self.attributes(owner, path)
        self.keys[path] = list(attributes)
        for key, value in attributes.items():
            self._visit(value, join(path, key), strict)
            if key.startswith("_") and not settings.is_users(type(owner)):
                self.settings.pop(join(path, key), None)  # a library's own bookkeeping

    def _visit(self, value: Any, path: str, strict: bool, is_copy: bool = False) -> None:
        """Without `strict`, as inside a module, what cannot be saved is passed over.

        `is_copy` is true inside a `state_dict`, whose containers and tensors are temporary.
        """
        kind = self.kind_of(value)
        if kind is Kind.IGNORED:
            self.ignored[path] = value
        if kind is Kind.IGNORED or self.name_of(value):
            return
        if settings.is_plain(value):
            self.plain[path] = value if kind is Kind.SCALAR else copy.deepcopy(value)
            self.settings[path] = self.plain[path]
            if not is_copy:
                self._register_containers(value, path)
            return
        is_temporary = is_copy and kind in (Kind.DATA, Kind.CONTAINER)
        if kind is not Kind.TUPLE and not is_temporary:
            self._register(value, path)
        if kind in (Kind.RECORD, Kind.TUPLE) and type(value) not in (tuple, frozenset):
            self._register(type(value), f"<{type(value).__qualname__}>")
        if strict or kind is Kind.MODULE:
            self.settings[path] = type(value).__name__
        self._definitions[value if isinstance(value, FunctionType) else type(value)] = None

        if kind in (Kind.CONTAINER, Kind.TUPLE) and not isinstance(value, set | frozenset):
            for key, item in items_of(value):
                self._visit(item, join(path, key), strict, is_copy)
            if has_attributes(value) and not is_copy:
                self._visit_attributes(value, path, strict)
        elif kind is Kind.DATA and not rng.is_generator(value):
            self.hashes[path] = content_hash(value.detach() if isinstance(value, Tensor) else value)
        elif kind is Kind.RECORD:
            self._visit_attributes(value, path, strict)
        elif kind is Kind.MODULE:
            self._visit_module(value, path)
        elif kind is Kind.OPTIMIZER:
            self.optimizers[path] = value
            if has_attributes(value):
                self._visit_attributes(value, path, strict=False)
        elif kind is Kind.STATEFUL:
            self._visit_stateful(value, path)
        elif kind is Kind.OPAQUE:
            self._visit_opaque(value, path, strict)

    def _register_containers(self, value: Any, path: str) -> None:
        if isinstance(value, dict | list | set):
            self._register(value, path)
        if isinstance(value, dict | list | tuple):
            for key, item in items_of(value):
                if isinstance(item, dict | list | set | tuple):
                    self._register_containers(item, join(path, key))

    def _visit_module(self, module: nn.Module, path: str) -> None:
        whole = modules.layers_of(module)
        self.layouts[path] = modules.layout_of(whole, modules.parameters_in(module))
        layers = {
            join(path, name): layer
            for name, layer in whole.items()
            if layer is module or not self.name_of(layer)
        }
        frozen, tensors = [], {}
        for name, layer in layers.items():
            if name != path:
                self._register(layer, name)
            self._definitions[type(layer)] = None
            self.settings[name] = type(layer).__name__
            for key, tensor in (layer._parameters | layer._buffers).items():
                if tensor is None or self.name_of(tensor):
                    continue
                self._register(tensor, own := join(name, key))
                if not is_lazy(tensor):
                    tensors[own] = tensor
                    if path == "loss_fn" and key in layer._buffers:  # such as class weights
                        self.settings[own] = tensor.flatten().tolist()
                if key in layer._parameters and not is_lazy(tensor):
                    dtype = str(tensor.dtype).removeprefix("torch.")
                    self.settings[f"{own}.shape"] = f"{dtype}{list(tensor.shape)}"
                    if not tensor.requires_grad:
                        frozen.append(own)
        self.hashes |= zip(tensors, bulk.hashes(tensors.values()), strict=True)
        self.settings[f"{path}.frozen"] = sorted(frozen)
        self.settings[f"{path}.in_eval_mode"] = sorted(n for n in layers if not layers[n].training)
        for name, layer in layers.items():
            self._visit_attributes(layer, name, strict=False)

    def _visit_stateful(self, value: Any, path: str) -> None:
        state = value.state_dict()
        if isinstance(value, LRScheduler):
            self.schedulers[path] = value
            self._visit_scheduler(value, path)
        if not isinstance(state, dict):
            self._visit(state, f"{path}.state", strict=True, is_copy=True)
            return
        derived = optimizers.SCHEDULER_PROGRESS | {"_schedulers", "lr_lambdas"}
        for key, item in state.items():
            if not (path in self.schedulers and key in derived):
                self._visit(item, join(path, key), strict=True, is_copy=True)

    def _visit_scheduler(self, scheduler: Any, path: str) -> None:
        """The parts of a schedule that its `state_dict` leaves out or nests."""
        lambdas = {id(function): function for function in getattr(scheduler, "lr_lambdas", ())}
        for number, own in enumerate(lambdas.values()):
            name = join(path, number or "")
            if dataclasses.is_dataclass(own):
                self.settings |= {f"{name}.{key}": item for key, item in vars(own).items()}
            else:
                self.settings[f"{name}.values"] = optimizers.sample_schedule(own)
        for number, inner in enumerate(getattr(scheduler, "_schedulers", ())):
            self.settings[f"{path}._schedulers.{number}"] = type(inner).__name__
            self._visit_stateful(inner, f"{path}._schedulers.{number}")
            del self.schedulers[f"{path}._schedulers.{number}"]

    def _visit_opaque(self, value: Any, path: str, strict: bool) -> None:
        if isinstance(value, Enum):
            self._objects.pop(path)
            for member in type(value):
                self._register(member, f"<{member}>")
            self.settings[path] = value
        elif strict and isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            remedy = "Keep a count, and derive the next item from it"
            raise Unsaveable(path, "an iterator's position is hidden", remedy)
        elif strict:
            self._opaque.append(path)
            self.settings |= settings.describe(path, value)
        elif isinstance(value, FunctionType):
            self.settings |= settings.describe(path, inspect.unwrap(value))


class _Weak(weakref.ref):
    """The baseline's own weak reference, as opposed to one that the user holds."""
