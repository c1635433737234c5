"""Reading the text files that users write."""

from pathlib import Path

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
