"""Which classes a checkpoint may name. Looking one up imports nothing."""

import argparse
import datetime
import inspect
import sys
import types
from collections import Counter, OrderedDict, defaultdict, deque
from decimal import Decimal
from fractions import Fraction
from functools import partial
from pathlib import PosixPath, PurePosixPath
from typing import Any
from uuid import UUID

from trainloop.tracking import code
from trainloop.tracking.baseline import Baseline

_STANDARD = {
    cls.__name__: cls
    for cls in (
        *(int, float, bool, str, bytes, list, tuple, set, frozenset, dict),
        *(OrderedDict, Counter, defaultdict, deque, types.SimpleNamespace, argparse.Namespace),
        *(partial, types.MethodType, PosixPath, PurePosixPath, Decimal, Fraction, UUID),
        *(datetime.datetime, datetime.date, datetime.timedelta),
    )
}


def name_of(definition: Any, baseline: Baseline) -> str | None:
    """The name under which `find` gives this class, or this function of the user's."""
    own, home = definition.__qualname__, definition.__module__
    for name in (f"std:{own}", own, f"{home}.{own}", f"{home}:{own}"):
        if find(name, baseline) is definition:
            return name
    return None


def find(name: str, baseline: Baseline) -> Any:
    """A standard record, a definition of the user's, or a class of a library that was met."""
    home, colon, own = name.rpartition(":")
    if home == "std":
        return _STANDARD.get(own)
    walks: list[Any] = baseline.with_peers
    found: Any = None
    if not colon:
        found = next(
            (w.named_definitions[name] for w in walks if name in w.named_definitions), None
        )
    elif baseline.was_imported(home) and any(home.partition(".")[0] in w.libraries for w in walks):
        found = sys.modules.get(home)
        for part in own.split("."):
            found = getattr(found, "__dict__", {}).get(part)
        if not isinstance(found, type) or found.__module__ != home or code.is_standard(found):
            return None
    return None if hasattr(found, "__del__") else found


def method_of(owner: Any, name: str, baseline: Baseline) -> Any:
    """The function behind a method of a library's object that could be rebuilt, or None."""
    function = inspect.getattr_static(type(owner), name, None)
    is_librarys = type(function) is types.FunctionType and code.is_library(function)
    return function if is_librarys and name_of(type(owner), baseline) else None
