"""Reads YAML as people mean it. OmegaConf would read `010` as 8 and `12:30` as 750."""

import re
from pathlib import Path
from typing import Any

import yaml

from trainloop.errors import UsageError
from trainloop.text import read_text

_INT = re.compile(r"[-+]?[0-9][0-9_]*$")
_FLOAT = re.compile(
    r"[-+]?(([0-9][0-9_]*\.?[0-9_]*|\.[0-9][0-9_]*)([eE][-+]?[0-9]+)?|\.(inf|Inf|INF))$"
)
_TAG = "tag:yaml.org,2002:"


class Empty(dict):
    """A key with nothing after it, as when all below it is commented out."""


class _Loader(yaml.SafeLoader):
    """Only decimal numbers are numbers, dates stay text, and a key may not appear twice."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        tag = super().resolve(kind, value, implicit)
        if kind is not yaml.ScalarNode or not implicit[0]:
            return tag
        if value == "":
            return "!empty"
        if value == "None":  # as Python users type it
            return f"{_TAG}null"
        for name, pattern in (("int", _INT), ("float", _FLOAT)):
            if pattern.match(value):
                return _TAG + name
        is_other = tag.removeprefix(_TAG) in ("int", "float", "timestamp", "value")
        return f"{_TAG}str" if is_other else tag

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                problem = f"the key {key.value} appears twice; remove one"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


_Loader.add_constructor("!empty", lambda *_: Empty())
_Loader.add_constructor(f"{_TAG}int", lambda _, node: int(node.value.replace("_", "")))


def parse(text: str, source: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = error.problem or ""
        if "'\\t'" in problem:
            problem = "YAML does not allow a tab here; indent with spaces"
        raise UsageError(f"{source}{line}: {problem}") from None
    except yaml.YAMLError as error:
        raise UsageError(f"{source}: {str(error).splitlines()[0]}; save it as UTF-8") from None


def read(path: Path) -> dict[Any, Any]:
    content = parse(read_text(path), str(path))
    if not isinstance(content, dict):
        raise UsageError(
            f"{path} must hold sections such as `train:`, each with `key: value` lines"
        )
    return content
