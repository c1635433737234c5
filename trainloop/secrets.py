"""Tells secrets from other text, so that none is written or shown. Needs no torch."""

import os
import re
import sys
from itertools import pairwise

HIDDEN = "(a secret)"
_WORDS = r"(?:token|secret|password|passwd|authorization|(?:api|access|secret|private)[ _-]?key)"
# The name may be followed by a place in a list.
_NAME = re.compile(rf"{_WORDS}(\.\d+)*$", re.I)
# In a URL: a password before the host, or a secret in the query.
_IN_URL = re.compile(rf"(://[^/\s:@]*:)[^/\s]+(?=@)|([?&][\w-]*{_WORDS}=)[^&\s]+", re.I)
# A shorter text could be part of another by chance.
_MIN_LENGTH = 6
_known: set[str] = set()


def is_secret(name: str, text: str) -> bool:
    """By its name, as a URL that holds one, or because it was met under such a name."""
    if text in _known or _is_in_url(text):
        return True
    # One in brackets is a tokenizer's, such as a `mask_token`.
    is_special_token = text[:1] + text[-1:] in ("[]", "<>")
    return bool(text) and not is_special_token and _NAME.search(name) is not None


def _is_in_url(text: str) -> bool:
    return "://" in text and _IN_URL.search(text) is not None


def remember(name: str, text: str) -> None:
    """If this is a secret, know it from now on wherever it turns up."""
    if len(text) >= _MIN_LENGTH and is_secret(name, text):
        _known.add(text)


def remember_environment() -> None:
    """Its variables, and the options on the command line."""
    words = [word for argument in sys.argv for word in argument.split("=", 1)]
    for name, text in (*os.environ.items(), *pairwise(words)):
        remember(name, text)


def hide(text: str) -> str:
    """The text without the secrets in its URLs, and without any that is known."""
    for secret in _known:
        text = text.replace(secret, HIDDEN)
    return _IN_URL.sub(rf"\1\2{HIDDEN}", text)


def holds_secret(text: str) -> bool:
    return any(secret in text for secret in _known) or _is_in_url(text)


def hide_in(name: str, shown: object) -> object:
    """A recorded setting without its secrets. A dict is recorded as a list of "key: value"."""
    if isinstance(shown, list):
        return [hide_in(name, item) for item in shown]
    if not isinstance(shown, str):
        return shown
    key, _, rest = shown.partition(": ")
    if is_secret(key, rest):
        return f"{key}: {HIDDEN}"
    return HIDDEN if is_secret(name, shown) else shown
