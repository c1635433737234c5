"""Settings as a checkpoint records them, and the refusal when they have changed."""

import functools
import inspect
import math
import os
import re
import sys
import sysconfig
import types
from collections.abc import Collection, Iterable
from enum import Enum
from typing import Any

import numpy as np
import torch

from trainloop.errors import ResumeError
from trainloop.hashing import SCALAR_TYPES, closure_of, content_hash

# The old and the new value of each setting that differs.
Changes = dict[str, tuple[Any, Any]]

_PLAIN_SCALARS = (*SCALAR_TYPES, range, torch.dtype, torch.device)
_PLAIN_CONTAINERS = (list, tuple, set, frozenset, torch.Size)
_PATH_KEY = re.compile(r"(^|[._])(path|dir|directory|folder|root|file|filename)s?$")
_OWN_AND_STANDARD = sysconfig.get_path("stdlib"), os.path.dirname(os.path.dirname(__file__)) + "/"
_ROWS_SHOWN = 30
_ABSENT = "(absent)"


def is_scalar(value: Any) -> bool:
    return isinstance(value, _PLAIN_SCALARS) and not isinstance(value, Enum)


def is_plain(value: Any) -> bool:
    """Whether this is scalars all the way down."""
    try:
        if type(value) is dict:
            return all(map(is_plain, value)) and all(map(is_plain, value.values()))
        return is_scalar(value) or (type(value) in _PLAIN_CONTAINERS and all(map(is_plain, value)))
    except RecursionError:  # it contains itself
        return False


def show(key: str, value: Any) -> Any:
    """A short JSON value that differs whenever the setting does. Paths and devices may change."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str) and (_PATH_KEY.search(key) or _is_absolute_path(value)):
        return "(a path)"
    if isinstance(value, torch.device):
        return "(a device)"
    if value is None or type(value) in (bool, int):
        return value
    if type(value) is float and math.isfinite(value):
        return value
    if isinstance(value, dict):
        value = sorted(f"{name}: {show(str(name), item)}" for name, item in value.items())
    elif isinstance(value, set | frozenset):
        value = sorted(value, key=repr)
    if isinstance(value, list | tuple):
        shown = [show(key, item) for item in value]
        if len(shown) <= 8:
            return shown
        return f"[{', '.join(map(str, shown[:3]))[:40]}, ...] ({content_hash(shown)[:8]})"
    is_printable = isinstance(value, (*_PLAIN_SCALARS, Enum))
    text = str(value) if is_printable else getattr(value, "__name__", type(value).__name__)
    return text if len(text) <= 60 else f"{text[:40]}... ({content_hash(text)[:8]})"


def _is_absolute_path(text: str) -> bool:
    return text.startswith("/") and text != "/"  # a slash alone is more often a separator


def describe(key: str, value: Any) -> dict[str, Any]:
    """The settings of a function or an object: its name, and the scalars that it is bound to."""
    if isinstance(value, functools.partial):
        bound: dict[Any, Any] = {**dict(enumerate(value.args)), **value.keywords}
        return describe(key, value.func) | _plain_settings(key, bound)
    bound = {}
    if isinstance(value, types.FunctionType):
        bound = closure_of(value)
    elif not isinstance(value, type | types.ModuleType | Enum):
        bound = {k: v for k, v in getattr(value, "__dict__", {}).items() if not k.startswith("_")}
    return {key: show(key, value)} | _plain_settings(key, bound)


def _plain_settings(key: str, values: dict[Any, Any]) -> dict[str, Any]:
    return {
        f"{key}.{name}": show(str(name), value)
        for name, value in values.items()
        if is_scalar(value) or (type(value) is tuple and is_plain(value))
    }


def code_hash(definitions: Iterable[Any]) -> str:
    """The hash of the user's classes and functions, by bytecode: a notebook has no source file."""
    parts: dict[str, Any] = {}
    for definition in definitions:
        for own in filter(is_users, getattr(definition, "__mro__", [definition])):
            members = vars(own) if isinstance(own, type) else {"": own}
            for name, member in members.items():
                function = getattr(member, "__func__", None) or getattr(member, "fget", member)
                if isinstance(function, types.FunctionType):
                    code = getattr(inspect.unwrap(function), "__code__", None)
                    parts[f"{own.__qualname__}.{name}"] = _code_parts(code)
                elif is_scalar(member) and not name.startswith("_"):
                    parts[f"{own.__qualname__}.{name}"] = show(name, member)
    return content_hash(sorted(parts.items()))


def is_users(definition: Any) -> bool:
    return is_users_module(getattr(definition, "__module__", None) or "builtins")


def is_users_module(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    is_installed = file.startswith(_OWN_AND_STANDARD) or "-packages/" in file
    return not is_installed and name not in sys.builtin_module_names


def _code_parts(code: Any) -> Any:
    if not isinstance(code, types.CodeType):
        return code
    return code.co_code, code.co_names, [_code_parts(constant) for constant in code.co_consts]


def differences(saved: dict[str, Any], now: dict[str, Any]) -> Changes:
    pairs = {key: (saved.get(key, _ABSENT), now.get(key, _ABSENT)) for key in saved | now}
    return {key: (old, new) for key, (old, new) in pairs.items() if old != new}


def is_new_or_gone(key: str, old: Any, new: Any) -> bool:
    """Whether an inner attribute has only come or gone, as it may when a library is upgraded."""
    is_inner = key.removeprefix("trainer.").count(".") > 0 and not key.endswith(".shape")
    return is_inner and _ABSENT in (old, new) and not key.startswith(("data.", "loader."))


def is_allowed(key: str, allowed: Collection[str]) -> bool:
    """A name allows itself and all below it. `train.` and `trainer.` may be left off."""
    spellings = key, key.removeprefix("train."), key.removeprefix("trainer.")
    return any(f"{one}.".startswith(f"{name}.") for one in spellings for name in allowed)


def as_flags(keys: Iterable[str]) -> str:
    return " ".join(f"--allow-change {key}" for key in keys)


def refusal(checkpoint: object, changes: Changes) -> ResumeError:
    rows = [("", "saved", "now")]
    rows += [(key, str(old), str(new)) for key, (old, new) in changes.items()][:_ROWS_SHOWN]
    key_width, old_width = (max(len(row[column]) for row in rows) + 3 for column in (0, 1))
    lines = [f"  {key:<{key_width}}{old:<{old_width}}{new}" for key, old, new in rows]
    if len(changes) > _ROWS_SHOWN:
        lines.append(f"  ... and {len(changes) - _ROWS_SHOWN} more")
    keys = list(changes) if len(changes) < 3 else dict.fromkeys(k.split(".")[0] for k in changes)
    remedy = f"Restore them, accept them with {as_flags(keys)}, or start over with --restart."
    if any(key.startswith("trainer.") for key in changes):
        remedy += "\nAn attribute that training does not depend on belongs in `transient`."
    table = "\n".join(lines)
    return ResumeError(f"{checkpoint} was saved with other settings\n\n{table}\n\n{remedy}")
