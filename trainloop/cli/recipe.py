"""A recipe, its overlays and its overrides, merged and checked. Needs no torch."""

import re
from argparse import ArgumentParser
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from trainloop.cli import init, yaml_text
from trainloop.config import TrainConfig
from trainloop.errors import UsageError, suggest

REQUIRED_SECTIONS = ("model", "optimizer", "loader")
SECTIONS = (*REQUIRED_SECTIONS, "scheduler", "eval_loader", "loss_fn", "trainer", "train")
TARGET = "_target_"
_REFERENCE = re.compile(r"\$\{(?:oc\.select:)?\s*(\w[\w.-]*)\s*[},\[]")


@dataclass
class Recipe:
    """A recipe's values. An error about one of them names the file that set it."""

    path: Path
    values: dict[str, Any]
    # Where each dotted key was last set: a file, or the command line.
    set_in: dict[str, str]

    def error(self, key: str, problem: str) -> UsageError:
        while key not in self.set_in and "." in key:
            key = key.rpartition(".")[0]
        return UsageError(f"{self.set_in.get(key, self.path)}: {problem}")

    @property
    def config(self) -> TrainConfig:
        values = self.values.get("train") or {}
        names = [field.name for field in fields(TrainConfig)]
        if not isinstance(values, dict):
            raise self.error("train", "train must be a section of `key: value` lines")
        if unknown := [str(key) for key in values if key not in names]:
            key = unknown[0]
            raise self.error(f"train.{key}", f"train.{key} is not a setting. {suggest(key, names)}")
        try:
            return TrainConfig(**values)
        except UsageError as error:
            key = str(error).split()[0]  # a message about one setting starts with its name
            raise self.error(key, str(error)) from None


def add_arguments(parser: ArgumentParser, *between: str) -> None:
    parser.add_argument("recipe", metavar="RECIPE.yaml")
    for name in between:
        parser.add_argument(name, metavar="PATH")
    parser.add_argument(
        "changes",
        nargs="*",
        default=[],
        metavar="OVERLAY.yaml | key=value",
        help="applied to the recipe from left to right",
    )


def load(path: str, changes: list[str]) -> Recipe:
    recipe = Recipe(Path(path).expanduser(), {}, {})
    _merge(recipe, recipe.values, _read(path), str(recipe.path))
    own_keys, once_used = set(recipe.set_in), _references(recipe)
    for change in changes:
        key, is_override, text = change.partition("=")
        if is_override and re.fullmatch(r"[\w.-]+", key):
            _override(recipe, key, text)
        elif Path(change).suffix.lower() in (".yaml", ".yml"):
            _merge(recipe, recipe.values, _read(change), change)
        else:
            raise UsageError(
                f"{change} is neither an overlay (NAME.yaml) nor an override (key=value)"
            )
    _check_references(recipe, own_keys, once_used)
    _resolve(recipe)
    for section in REQUIRED_SECTIONS:
        if recipe.values.get(section) is None:
            raise recipe.error(section, f"the section {section} is missing")
    recipe.config  # noqa: B018 - checked here, before torch is imported
    return recipe


def _read(name: str) -> dict[Any, Any]:
    path = Path(name).expanduser()
    if path.is_dir():
        raise UsageError(f"{name} is a folder. The recipe, a YAML file, comes first.")
    if not path.is_file():
        if not path.suffix and not path.with_suffix(".yaml").exists():
            raise UsageError(f"{name} is neither a recipe nor a command. See trainloop --help.")
        if any(path.name == shipped.name for shipped in init.shipped_files()):
            raise UsageError(
                f"{name} does not exist. `trainloop init` copies the shipped one here."
            )
        beside = [str(other) for other in sorted(path.parent.glob("*.y*ml"))]
        hint = suggest(name, beside) if beside else "`trainloop init` copies some recipes here."
        raise UsageError(f"{name} does not exist. {hint}")
    return yaml_text.read(path)


def _merge(recipe: Recipe, into: dict, new: dict, file: str, prefix: str = "") -> None:
    for key, value in new.items():
        recipe.set_in[f"{prefix}{key}"] = file
        old = into.get(key)
        if isinstance(value, yaml_text.Empty):
            # In `train`, the key stays unset: a null there could mean "save nothing".
            if prefix != "train.":
                into[key] = old
            continue
        if isinstance(old, dict) and isinstance(value, str) and "${" not in value:
            raise UsageError(f"{file}: {prefix}{key} must be a section of `key: value` lines")
        if not isinstance(value, dict):
            into[key] = value
            continue
        # The old arguments would not fit another target.
        if not isinstance(old, dict) or value.get(TARGET, old.get(TARGET)) != old.get(TARGET):
            into[key] = {}
        _merge(recipe, into[key], value, file, f"{prefix}{key}.")


def _override(recipe: Recipe, key: str, text: str) -> None:
    value = text if "${" in text else yaml_text.parse(text, f"{key}={text}")
    is_structure = text.lstrip().startswith(("[", "{", '"', "'"))
    if (not isinstance(value, int | float | None) or "#" in text) and not is_structure:
        value = text  # `note=a: b` and `name=run #2` are text
    *parents, last = key.split(".")
    node: Any = recipe.values
    try:
        for depth, name in enumerate(parents):
            if isinstance(node, dict) and node.get(name) is None:
                node[name] = {}
                recipe.set_in[".".join(parents[: depth + 1])] = "the command line"
            node = node[int(name) if isinstance(node, list) else name]
        if last == TARGET and node.get(TARGET) != value:
            node.clear()  # as in an overlay
        node[int(last) if isinstance(node, list) else last] = value
    except (AttributeError, TypeError, ValueError, IndexError):
        raise UsageError(f"the command line: {'.'.join(parents)} has no entry {last}") from None
    recipe.set_in[key] = "the command line"


def _references(recipe: Recipe) -> set[str]:
    return set(_REFERENCE.findall(str(recipe.values)))


def _check_references(recipe: Recipe, own_keys: set[str], once_used: set[str]) -> None:
    """A section outside the Trainer's has no effect unless something refers to it."""
    used = _references(recipe)

    def is_used(key: str) -> bool:
        return any(f"{key}.".startswith(f"{n}.") or n.startswith(f"{key}.") for n in used)

    for section in (str(name) for name in recipe.values if name not in SECTIONS):
        if not is_used(section) and section not in {name.split(".")[0] for name in once_used}:
            names = [*SECTIONS, *(name for name in map(str, recipe.values) if is_used(name))]
            hint = suggest(section, names)
            if section in (field.name for field in fields(TrainConfig)):
                hint = f"Did you mean train.{section}?"
            elif inner := sorted(key for key in own_keys if key.endswith(f".{section}")):
                hint = f"Did you mean {inner[0]}?"
            raise recipe.error(section, f"nothing uses the section {section}. {hint}")
        for key in recipe.set_in.keys() - own_keys:
            if key.startswith(f"{section}.") and not is_used(key):
                hint = suggest(key, sorted(k for k in own_keys if k.startswith(f"{section}.")))
                raise recipe.error(key, f"nothing uses {key}. {hint}")


def _resolve(recipe: Recipe) -> None:
    from omegaconf import OmegaConf  # a tenth of a second that `--help` need not wait for
    from omegaconf.errors import OmegaConfBaseException

    try:
        tree = OmegaConf.create({**recipe.values, "recipe_dir": str(recipe.path.parent)})
        values: Any = OmegaConf.to_container(tree, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        key, problem = str(error.full_key), str(error).splitlines()[0]
        if missing := re.search(r"Interpolation key '(.+)' not found", problem):
            problem += f". {suggest(missing[1], recipe.set_in)}"
        raise recipe.error(key, f"{key}: {problem}") from None
    del values["recipe_dir"]
    recipe.values = values
