"""Reading the text files that users write or edit, and telling where text is written to."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainloop.errors import UsageError


def read_text(path: str | Path) -> str:
    """UTF-8, with or without a byte-order mark, with any line endings."""
    path = Path(path).expanduser()
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: this is not UTF-8. Save it as UTF-8.") from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def parse_json_lines(data: bytes) -> list[dict[str, Any]]:
    """The objects in a log. Any other line is passed over: a kill may have cut it off."""
    found = []
    for line in data.splitlines():
        with suppress(ValueError):
            found.append(json.loads(line))
    return [value for value in found if isinstance(value, dict)]


def is_terminal(stream: Any) -> bool:
    """A standard stream is None if the process was started with it closed."""
    return stream is not None and not getattr(stream, "closed", False) and stream.isatty()
