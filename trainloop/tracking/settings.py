"""Settings as a checkpoint records them, and the refusal when they have changed."""

import dataclasses
import functools
import math
import re
import types
from argparse import Namespace
from collections.abc import Collection, Iterable
from datetime import date
from enum import Enum
from typing import Any
from uuid import UUID

import numpy as np
import torch

from trainloop import secrets
from trainloop.errors import ResumeError
from trainloop.hashing import SCALAR_TYPES, closure_of, content_hash

# The old and the new value of each setting that differs.
Changes = dict[str, tuple[Any, Any]]

ABSENT = "(absent)"
PLAIN_SCALARS = (*SCALAR_TYPES, range, torch.dtype, torch.device)
_PLAIN_CONTAINERS = (list, tuple, set, frozenset, torch.Size)
_PATH_KEY = re.compile(r"(^|[._])(path|dir|directory|folder|root|file|filename)s?(\.\d+)*$")
_ROWS_SHOWN = 30


def is_scalar(value: Any) -> bool:
    return isinstance(value, PLAIN_SCALARS) and not isinstance(value, Enum)


def is_plain(value: Any) -> bool:
    """Whether this is scalars all the way down."""
    try:
        if type(value) is dict:
            return all(map(is_plain, value)) and all(map(is_plain, value.values()))
        return is_scalar(value) or (type(value) in _PLAIN_CONTAINERS and all(map(is_plain, value)))
    except RecursionError:  # it contains itself
        return False


def is_record(value: Any) -> bool:
    """A dataclass or a namespace, such as `args`."""
    kind = type(value)
    return dataclasses.is_dataclass(kind) or kind in (types.SimpleNamespace, Namespace)


def is_path(key: str, text: str) -> bool:
    # A slash alone is more often a separator.
    return (text.startswith("/") and text != "/") or _PATH_KEY.search(key) is not None


def show(key: str, value: Any) -> Any:
    """A short JSON value that differs whenever the setting does.

    Paths, devices and secrets may change, so each of those is shown as its kind alone.
    """
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str | bytes):
        text = value if isinstance(value, str) else value.decode("latin-1")
        if text is value and is_path(key, text):
            return "(a path)"
        if secrets.is_secret(key, text) or secrets.holds_secret(text):
            return secrets.HIDDEN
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
    is_printable = isinstance(value, (*PLAIN_SCALARS, Enum, date, UUID))
    text = str(value) if is_printable else getattr(value, "__name__", type(value).__name__)
    return text if len(text) <= 60 else f"{text[:40]}... ({content_hash(text)[:8]})"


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


def differences(saved: dict[str, Any], now: dict[str, Any]) -> Changes:
    pairs = {key: (saved.get(key, ABSENT), now.get(key, ABSENT)) for key in saved | now}
    return {
        key: pair
        for key, pair in pairs.items()
        if pair[0] != pair[1] and secrets.HIDDEN not in pair
    }


def in_both(changes: Changes) -> Changes:
    """Without the keys that have only come or gone."""
    return {key: pair for key, pair in changes.items() if ABSENT not in pair}


def is_under(path: str, names: Iterable[str]) -> bool:
    """Whether the path is one of these, or leads through one."""
    return any(f"{path}.".startswith(f"{name}.") for name in names)


def overlap(path: str, other: str) -> bool:
    return is_under(path, [other]) or is_under(other, [path])


def is_allowed(key: str, allowed: Collection[str]) -> bool:
    """A name allows itself and all below it. `train.` and `trainer.` may be left off."""
    spellings = key, key.removeprefix("train."), key.removeprefix("trainer.")
    return any(is_under(spelling, allowed) for spelling in spellings)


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
