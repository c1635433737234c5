"""What an object holds, and how to put something else there. Every walk asks this file."""

import ctypes
import functools
import io
import logging
import mmap
import re
import socket
import threading
from _multiprocessing import SemLock
from abc import ABC, abstractmethod
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import date, timedelta
from decimal import Decimal
from enum import Enum, auto
from fractions import Fraction
from itertools import filterfalse, islice
from multiprocessing.sharedctypes import SynchronizedBase
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    SimpleNamespace,
)
from typing import Any, TypeVar
from uuid import UUID

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Sampler
from torch.utils.hooks import RemovableHandle
from tqdm import tqdm

from trainloop import rng, sharded
from trainloop.config import TrainConfig
from trainloop.hashing import closure_of, is_wrapper
from trainloop.state import RunState
from trainloop.tracking import code, settings

T = TypeVar("T")

# Stands for an attribute or an entry that does not exist.
ABSENT = object()
# A longer collection is handled in bulk, and not item by item.
LONG = 64

MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
HOOKS = {*MODULE_HOOKS, *TENSOR_HOOKS}
# A module's made-up attribute, which lists its buffers and whether each is persistent.
BUFFER_NAMES = "<buffers>"
_MODULE_INTERNALS = {*vars(nn.Module()), "_compiled_call_impl", "_is_torch_compile"} - {"training"}
# Where the hooks come from that sharding puts on a module.
_SHARDING_HOMES = ("torch.distributed.fsdp._fully_shard", "trainloop.parallel")
_OPTIMIZER_INTERNALS = re.compile(r"step|_optimizer_\w+_hooks|_(opt_called|zero_grad|warned).*")

_VALUES = (
    *settings.PLAIN_SCALARS,
    Enum,
    np.dtype,
    PurePath,
    date,
    timedelta,
    Decimal,
    Fraction,
    UUID,
)
_CONTAINERS = (dict, list, deque, set)
_SHARED_MEMORY = (SynchronizedBase, ctypes._SimpleCData, ctypes.Array)
_LOCKS = (type(threading.Lock()), type(threading.RLock()), SemLock)
_HANDLES = (
    *_LOCKS,
    io.IOBase,
    threading.Thread,
    socket.socket,
    mmap.mmap,
    np.memmap,
    RemovableHandle,
)
_NOT_STATE = (TrainConfig, RunState, rng.RngStreams, logging.Logger, tqdm)
# Each call notes its padding and truncation on these, but no later call depends on that.
_TOKENIZERS = {"PreTrainedTokenizerBase", "ProcessorMixin"}
# These are written in C, but hold nothing that their items and attributes do not show.
_TRANSPARENT = {object, tuple, frozenset, OrderedDict, defaultdict, SimpleNamespace, *_CONTAINERS}
_OBJECTS_SEARCHED_FOR_HANDLES = 2000


def _for_each_class(function: Callable[[Any], T]) -> Callable[[Any], T]:
    return functools.lru_cache(4096)(function)


class Kind(Enum):
    """How a value is saved and restored."""

    # It cannot change, and which object it is does not matter: a number, a text, a date.
    VALUE = auto()
    # A tensor or a NumPy array.
    ARRAY = auto()
    GENERATOR = auto()
    # It can be refilled in place, which a tuple cannot.
    CONTAINER = auto()
    TUPLE = auto()
    # A bound method or a partial.
    BINDING = auto()
    MODULE = auto()
    OPTIMIZER = auto()
    # Any other object with `state_dict` and `load_state_dict`.
    STATEFUL = auto()
    # All that it holds is in its attributes. A tensor that wraps other tensors is one too.
    OBJECT = auto()
    # No walk can see inside, so it must not change: a function, an iterator, an object in C.
    OPAQUE = auto()
    # A thread, lock, socket or file, or a library's object that leads to one.
    TOOL = auto()
    # Not state, such as a logger.
    IGNORED = auto()
    # The rows of a long collection. See `tables.py`.
    TABLE = auto()


class View(ABC):
    """Shows values that live elsewhere, such as globals, as the attributes of one object."""

    @abstractmethod
    def read(self) -> dict[str, Any]: ...

    @abstractmethod
    def write(self, key: str, value: Any) -> None: ...


class Shown(View):
    """A view through two functions."""

    def __init__(
        self,
        read: Callable[[], dict[str, Any]],
        write: Callable[[str, Any], None] = lambda key, value: None,
    ) -> None:
        self._read, self._write = read, write

    def read(self) -> dict[str, Any]:
        return self._read()

    def write(self, key: str, value: Any) -> None:
        self._write(key, value)


@_for_each_class
def kind_of_class(cls: Any) -> Kind:
    """The kind of this class's instances, as far as the class tells. See also `kind_of`."""
    if issubclass(cls, _VALUES):
        return Kind.VALUE
    if issubclass(cls, _HANDLES):
        return Kind.TOOL
    if issubclass(cls, Tensor):
        return Kind.OBJECT if is_wrapper(cls) else Kind.ARRAY
    if issubclass(cls, np.ndarray):
        return Kind.OPAQUE if issubclass(cls, np.ma.MaskedArray) else Kind.ARRAY
    if issubclass(cls, rng.GENERATOR_TYPES):
        return Kind.IGNORED if cls.__name__ == "SystemRandom" else Kind.GENERATOR
    if issubclass(cls, nn.Module):
        return Kind.MODULE
    if issubclass(cls, Optimizer):
        return Kind.OPTIMIZER
    if hasattr(cls, "state_dict") and hasattr(cls, "load_state_dict"):
        return Kind.STATEFUL
    if code.package_of(cls) == "pandas":  # whose objects fill caches in C as they are read
        return Kind.OPAQUE
    if (
        code.package_of(cls) == "loguru"
        or issubclass(cls, _NOT_STATE)
        or any(base.__name__ in _TOKENIZERS for base in cls.__mro__)
    ):
        return Kind.IGNORED
    return plain_kind_of_class(cls)


@_for_each_class
def plain_kind_of_class(cls: Any) -> Kind:
    """The kind that instances would have without a `state_dict`."""
    if issubclass(cls, _CONTAINERS):
        return Kind.CONTAINER
    if issubclass(cls, tuple | frozenset):
        return Kind.TUPLE
    if cls in (MethodType, functools.partial):
        return Kind.BINDING
    is_in_c = any(_is_made_in_c(base) for base in cls.__mro__ if base not in _TRANSPARENT)
    is_shown = hasattr(cls, "__slots__") or cls.__dictoffset__ != 0
    if issubclass(cls, _SHARED_MEMORY) or (is_shown and not is_in_c):
        return Kind.OBJECT
    return Kind.OPAQUE


def kind_of(value: Any) -> Kind:
    """What a library's object holds may make it a tool, or opaque."""
    kind = kind_of_class(type(value))
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return Kind.OPAQUE
    if kind is Kind.OBJECT and _may_be_tool(value):
        if _leads_to_handle(value):
            return Kind.TOOL
        # Such as an image. It is hashed by its `__getstate__`, which leaves out its caches.
        has_own_state = type(value).__getstate__ is not object.__getstate__
        if has_own_state and any(map(_is_data_in_c, attributes_of(value).values())):
            return Kind.OPAQUE
    return kind


def _may_be_tool(value: Any) -> bool:
    never = (Tensor, Dataset, DataLoader, Sampler, View, SimpleNamespace, *_SHARED_MEMORY)
    is_ours = code.package_of(type(value)) in ("trainloop", "argparse")
    return not (isinstance(value, never) or is_ours or code.is_users(type(value)))


def _is_data_in_c(value: Any) -> bool:
    return kind_of_class(type(value)) is Kind.OPAQUE and not callable(value)


def _leads_to_handle(value: Any) -> bool:
    found, seen = [value], {id(value)}
    for one in islice(found, _OBJECTS_SEARCHED_FOR_HANDLES):  # the list grows on the way
        kind = kind_of_class(type(one))
        if kind is Kind.TOOL:
            return True
        members: list[Any] = []
        if kind in (Kind.CONTAINER, Kind.TUPLE):
            members += islice(one.values() if isinstance(one, dict) else one, LONG)
        elif kind is Kind.OBJECT and _may_be_tool(one):
            members += attributes_of(one).values()
        found += [member for member in members if id(member) not in seen]
        seen.update(map(id, members))
    return False


def is_handle(value: Any) -> bool:
    """A tool, or an object in C that cannot even be pickled, as a database's connection."""
    if (
        (kind := kind_of(value)) is not Kind.OPAQUE
        or callable(value)
        or isinstance(value, Iterator)
    ):
        return kind is Kind.TOOL
    try:
        value.__reduce_ex__(4)
    except Exception:
        return True
    return False


def unwrapped(value: Any) -> Any:
    """The module that `torch.compile` has wrapped, a gathered weight's shard, or else the value."""
    if type(value) is nn.Parameter:
        return sharded.shard_of(value)
    if kind_of_class(type(value)) is Kind.MODULE and "_orig_mod" in value._modules:
        return value._modules["_orig_mod"]
    return value


def attributes_of(value: Any) -> dict[str, Any]:
    """A new dict. It leaves out torch's bookkeeping, and adds hooks as tuples."""
    if isinstance(value, nn.Module):
        return _module_attributes(unwrapped(value))
    if isinstance(value, Tensor):
        found = dict(vars(value))
        if found and not is_wrapper(type(value)):  # libraries note their own affairs on tensors
            found = {key: member for key, member in found.items() if not key.startswith("_")}
        if isinstance(value, nn.Parameter):
            found["requires_grad"] = value.requires_grad
        return found | _hooks_of(value, TENSOR_HOOKS)
    if isinstance(value, Optimizer):
        return {k: v for k, v in vars(value).items() if not _OPTIMIZER_INTERNALS.fullmatch(k)}
    if isinstance(value, View):
        return value.read()
    if isinstance(value, MethodType):
        return {"__func__": value.__func__, "__self__": value.__self__}
    if type(value) is functools.partial:
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, _SHARED_MEMORY):
        shared: Any = value
        return {"value": tuple(shared) if hasattr(shared, "__len__") else shared.value}
    return stored_attributes(value)


def stored_attributes(value: Any) -> dict[str, Any]:
    """`__dict__` and `__slots__`, as a new dict."""
    own = getattr(value, "__dict__", None) if type(value).__dictoffset__ else None
    found = dict(own) if isinstance(own, dict) and own is not value else {}
    for name, descriptor in slots_of(type(value)).items():
        with suppress(AttributeError):  # not assigned yet
            found[name] = descriptor.__get__(value)
    return found


@_for_each_class
def slots_of(cls: type) -> dict[str, Any]:
    return {
        name: member
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType)
    }


def _module_attributes(module: nn.Module) -> dict[str, Any]:
    found = {key: value for key, value in vars(module).items() if key not in _MODULE_INTERNALS}
    if buffers := dict(module._buffers.items()):
        fleeting = module._non_persistent_buffers_set
        found[BUFFER_NAMES] = tuple((name, name not in fleeting) for name in buffers)
        found.update(buffers)
    found.update(module._parameters.items())
    found.update(module._modules.items())
    found["training"] = module.training
    found.update(_hooks_of(module, MODULE_HOOKS))
    return found


def _hooks_of(owner: Any, names: tuple[str, ...]) -> dict[str, Any]:
    found = {name: hooks.values() for name in names if (hooks := getattr(owner, name))}
    users = {name: tuple(filterfalse(_is_for_sharding, hooks)) for name, hooks in found.items()}
    return {name: hooks for name, hooks in users.items() if hooks}


def _is_for_sharding(hook: Any) -> bool:
    return type(getattr(hook, "__self__", hook)).__module__.startswith(_SHARDING_HOMES)


def set_attribute(owner: Any, key: str, value: Any) -> None:
    """The reverse of `attributes_of`. It runs none of the owner's code. ABSENT deletes."""
    owner = unwrapped(owner)
    if isinstance(owner, View):
        owner.write(key, value)
    elif isinstance(owner, nn.Module | Tensor) and key in HOOKS:
        _set_hooks(getattr(owner, key), () if value is ABSENT else value)
    elif isinstance(owner, Tensor) and key == "requires_grad":
        owner.requires_grad = value
    elif isinstance(owner, nn.Module):
        _set_on_module(owner, key, value)
    elif isinstance(owner, _SHARED_MEMORY):
        shared: Any = owner
        if isinstance(value, tuple):
            shared[:] = value
        else:
            shared.value = value
    elif descriptor := slots_of(type(owner)).get(key):
        if value is not ABSENT:
            descriptor.__set__(owner, value)
        elif key in stored_attributes(owner):
            descriptor.__delete__(owner)
    else:
        set_entry(vars(owner), key, value)


def _set_hooks(hooks: dict[int, Any], wanted: tuple[Any, ...]) -> None:
    # Those that stay keep their numbers, by which their options and their handles find them.
    numbers = {id(hook): number for number, hook in hooks.items()}
    for number in [number for number, hook in hooks.items() if not _is_for_sharding(hook)]:
        del hooks[number]
    for hook in wanted:
        hooks[numbers.pop(id(hook)) if id(hook) in numbers else RemovableHandle(hooks).id] = hook


def _set_on_module(module: nn.Module, key: str, value: Any) -> None:
    if key == BUFFER_NAMES:
        persistence = {} if value is ABSENT else dict(value)
        buffers = {
            name: module._buffers.get(name, vars(module).pop(name, None)) for name in persistence
        }
        refill(module._buffers, buffers)
        refill(module._non_persistent_buffers_set, [n for n in buffers if not persistence[n]])
    elif key == "training":
        module.training = value
    elif key in module._parameters:
        set_entry(module._parameters, key, value)
    elif key in module._buffers:
        set_entry(module._buffers, key, value)
    elif key in module._modules or (isinstance(value, nn.Module) and key not in vars(module)):
        set_entry(module._modules, key, value)
    else:
        set_entry(vars(module), key, value)


def items_of(container: Any) -> Any:
    """A shallow copy: a dict, a set, or else a list."""
    if isinstance(container, dict):
        return dict(_base_of(container).items(container))
    return set(container) if isinstance(container, set | frozenset) else list(container)


@_for_each_class
def maker_of(cls: type) -> Any:
    """The nearest base that is written in C. Its `__new__` runs none of the class's own code."""
    return next(base for base in cls.__mro__ if _is_made_in_c(base))


def _is_made_in_c(cls: type) -> bool:
    return isinstance(vars(cls).get("__new__"), BuiltinFunctionType)


def _base_of(container: Any) -> Any:
    """The standard class whose methods fill this container. A subclass's may do anything."""
    return next(base for base in (OrderedDict, *_CONTAINERS) if isinstance(container, base))


def set_entry(container: Any, key: Any, value: Any) -> None:
    base = _base_of(container) if isinstance(container, _CONTAINERS) else type(container)
    if value is not ABSENT:
        base.__setitem__(container, key, value)
    elif key in container:
        base.__delitem__(container, key)


def refill(container: Any, items: Any) -> None:
    """In place, since others may refer to the container."""
    base = _base_of(container)
    base.clear(container)
    if base is OrderedDict:
        for key, item in items.items():
            base.__setitem__(container, key, item)
    elif base in (dict, set):
        base.update(container, items)
    else:
        base.extend(container, items)


def is_same(one: Any, other: Any) -> bool:
    """The same object, or an immutable one that is made of the same."""
    if one is other:
        return True
    cls = type(one)
    if cls is not type(other):
        return isinstance(one, Tensor) and unwrapped(one) is unwrapped(other)
    if kind_of_class(cls) is Kind.VALUE:
        return bool(one == other) and (not isinstance(one, float) or repr(one) == repr(other))
    if issubclass(cls, tuple):
        return len(one) == len(other) and all(map(is_same, one, other))
    if cls is functools.partial:
        parts = [(p.func, p.args, tuple(p.keywords.items())) for p in (one, other)]
        return is_same(*parts)
    if cls is FunctionType and one.__code__ is other.__code__:
        return is_same(_bound_to(one), _bound_to(other))
    return cls in (MethodType, BuiltinFunctionType, frozenset, torch.Size) and one == other


def _bound_to(function: FunctionType) -> tuple[Any, ...]:
    """Its defaults and its cells. Functions there count by their code, as they may form a cycle."""
    values = [*closure_of(function).values(), *(function.__kwdefaults__ or {}).values()]
    return function.__defaults__, *(getattr(one, "__code__", one) for one in values)
