"""Starting values that differ at each start of an unedited job: clock readings and ids."""

import os
import re
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime
from functools import wraps
from pathlib import Path
from typing import Any
from uuid import UUID

from torch import nn
from torch.utils.data import DataLoader, Dataset

from trainloop.tracking import code
from trainloop.tracking.nodes import Zone
from trainloop.tracking.walk import Scope, Walk

# The Trainer's attribute with the texts that its `__init__` has made and that look like ids.
MADE_IDS = "_Trainer__made_ids"
# A word of up to seven letters is more likely a choice, such as "cosine".
_ID = re.compile(r"(?=.*\d|.{8})\S{4,60}")
_MAX_FILE_BYTES = 2**20
_IMPORTED_AT = time.monotonic()
# A process may have read its clock this long before it imported trainloop.
_SECONDS_BEFORE_IMPORT = 120


def is_clock(value: Any) -> bool:
    """Whether this is the time at some moment since the process started."""
    age = time.monotonic() - _IMPORTED_AT + _SECONDS_BEFORE_IMPORT
    if isinstance(value, str) and ":" in value:
        with suppress(ValueError):
            value = datetime.fromisoformat(value)
    if isinstance(value, datetime):
        # It may be in UTC without saying so.
        return abs(time.time() - value.timestamp()) < age + 86_400
    if isinstance(value, date):
        return abs((date.today() - value).days) <= 1
    if type(value) not in (int, float):
        return False
    if any(0 <= time.time() - value / scale <= age for scale in (1, 1e3, 1e6, 1e9)):
        return True
    # Soon after a boot these clocks read like ordinary numbers, but with many more digits.
    seconds = value / 1e9 if type(value) is int else value
    has_many_digits = seconds != round(seconds, 5)
    clocks = time.monotonic(), time.perf_counter()
    return has_many_digits and any(max(now - age, now / 2) <= seconds <= now for now in clocks)


def is_process_id(key: str, value: Any) -> bool:
    # A small one could be an ordinary number by chance.
    return type(value) is int and value == os.getpid() and (value > 999 or "pid" in key.lower())


def is_given(text: str, subclass: type) -> bool:
    """Whether the command line, the environment or the user's code holds this text."""
    is_outside = any(text in one for one in (*sys.argv, *os.environ.values()))
    return is_outside or code.is_written_out(text, subclass)


def looks_like_id(value: Any) -> bool:
    return isinstance(value, UUID) or (type(value) is str and _ID.fullmatch(value) is not None)


def noting_ids(initialise: Callable[..., None]) -> Callable[..., None]:
    """Wraps an `__init__`, so that the ids which it makes can be told from those it is given."""

    @wraps(initialise)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        given = _values_in([*args, *kwargs.values(), *code.values_named_by(initialise)])
        initialise(self, *args, **kwargs)
        own = [value for name, value in vars(self).items() if not name.startswith("_Trainer__")]
        made = set(filter(looks_like_id, _values_in(own) - given))
        # It may have read a text from a file of settings.
        files = [Path(one) for one in given if isinstance(one, str | Path)] if made else []
        for file in [file for file in files if os.path.isfile(file)]:
            with suppress(OSError), file.open("rb") as opened:
                content = opened.read(_MAX_FILE_BYTES)
                made = {one for one in made if str(one).encode() not in content}
        vars(self)[MADE_IDS] = made

    return __init__


def _values_in(objects: list[Any]) -> set[Any]:
    """The texts, paths and UUIDs that these hold, outside modules, data and long collections."""
    scope = Scope(stops_at=lambda value: isinstance(value, nn.Module | Dataset | DataLoader))
    walk = Walk(scope, max_cells=0, is_for_saving=False)
    walk.add_root("values", objects, Zone.TRAINER)
    nodes = [node for node in walk.nodes.values() if node.name not in walk.long_lists]
    members = [*objects, *(value for node in nodes for _, value in node.members())]
    return {value for value in members if type(value) is str or isinstance(value, Path | UUID)}


def read_back(shown: Any, like: Any) -> Any:
    """The value that a manifest shows in this way, or None if it is not of the same class."""
    with suppress(TypeError, ValueError, AttributeError):
        if isinstance(like, date):
            return type(like).fromisoformat(shown)
        if isinstance(like, UUID):
            return UUID(shown)
    return shown if type(shown) is type(like) else None
