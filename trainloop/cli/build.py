"""Turns a recipe into a Trainer. Every target and argument is checked before any is called."""

import inspect
import operator
import sys
from collections.abc import Callable
from functools import partial, reduce
from importlib import import_module
from typing import TYPE_CHECKING, Any

from trainloop.cli.recipe import SECTIONS, TARGET, Recipe
from trainloop.config import conform
from trainloop.errors import UsageError, suggest

if TYPE_CHECKING:
    from trainloop.trainer import Trainer

# How many leading arguments the Trainer passes to a section's callable.
_PASSED_BY_TRAINER = {"optimizer": 1, "scheduler": 1, "trainer": 4}
_SIMPLE_TYPES = {"bool": bool, "int": int, "float": float, "str": str, "None": type(None)}
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def build_trainer(recipe: Recipe) -> "Trainer":
    folder = str(recipe.path.resolve().parent)
    if folder not in sys.path:
        sys.path.insert(0, folder)
    values = {"trainer": {TARGET: "trainloop.Trainer"}}
    values |= {k: v for k, v in recipe.values.items() if k in SECTIONS and v is not None}
    values.pop("train", None)
    makers = {name: _prepare_section(recipe, name, node) for name, node in values.items()}

    from trainloop.parallel import processes
    from trainloop.rng import seed_everything
    from trainloop.run import placement

    config = recipe.config
    placement.pick_device(config)
    processes.join()  # before a DistributedSampler is built
    parts = {}
    for name in sorted(makers, key=SECTIONS.index):
        # For each section, so that the initial weights do not depend on the others.
        seed_everything(config.seed + SECTIONS.index(name) * 1_000_003)
        parts[name] = makers[name]()
    make, *core = (parts.pop(name) for name in ("trainer", "model", "optimizer", "loader"))
    return make(*core, config, **parts)


def _prepare_section(recipe: Recipe, name: str, node: Any) -> Callable[[], Any]:
    is_several = name == "eval_loader" and isinstance(node, dict) and TARGET not in node
    for part in node.values() if is_several else [node]:
        if not isinstance(part, dict) or TARGET not in part:
            raise recipe.error(name, f"{name} needs `{TARGET}:`, the name of a class or function")
    return _prepare(recipe, name, node)


def _prepare(recipe: Recipe, key: str, node: Any) -> Callable[[], Any]:
    """A function that builds `node`, once all of it has been checked."""
    if isinstance(node, list):
        items = [_prepare(recipe, f"{key}.{number}", item) for number, item in enumerate(node)]
        return lambda: [item() for item in items]
    if not isinstance(node, dict):
        return lambda: node
    arguments = dict(node)
    if TARGET not in arguments:
        entries = {name: _prepare(recipe, f"{key}.{name}", item) for name, item in node.items()}
        return lambda: {name: entry() for name, entry in entries.items()}
    target = _locate(recipe, f"{key}.{TARGET}", str(arguments.pop(TARGET)))
    if not isinstance(positional := arguments.pop("_args_", []), list):
        raise recipe.error(f"{key}._args_", f"{key}._args_ must be a list")
    is_partial = arguments.pop("_partial_", False) or key in _PASSED_BY_TRAINER
    is_partial = _check(recipe, key, target, len(positional), arguments, is_partial)
    args, kwargs = _prepare(recipe, f"{key}._args_", positional), _prepare(recipe, key, arguments)
    if is_partial:
        return lambda: partial(target, *args(), **kwargs())
    return lambda: target(*args(), **kwargs())


def _locate(recipe: Recipe, key: str, name: str) -> Any:
    first, *rest = name.split(".")
    found = _import(first) if first.isidentifier() else None
    if found is None:
        beside = [path.stem for path in recipe.path.parent.glob("*.py")]
        hint = suggest(first, [*beside, "torch", "trainloop"])
        raise recipe.error(key, f"{key}: there is no module {first}. {hint}")
    for depth, part in enumerate(rest, 1):
        owner = ".".join([first, *rest[: depth - 1]])
        child = getattr(found, part, None)
        if not child and inspect.ismodule(found):
            child = _import(f"{owner}.{part}")
        if not child:
            names = getattr(found, "__all__", None) or [n for n in dir(found) if n[0] != "_"]
            raise recipe.error(key, f"{key}: {owner} has no {part}. {suggest(part, names)}")
        found = child
    if not callable(found):
        raise recipe.error(key, f"{key}: {name} is not a class or function")
    return found


def _import(name: str) -> Any:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:  # an error inside the user's code keeps its traceback
            raise
        return None


def _parameters(target: Any) -> list[inspect.Parameter] | None:
    """None if it has no signature. A Trainer with `*args, **kwargs` also takes its base's."""
    from trainloop.trainer import Trainer

    try:
        signature = inspect.signature(target)
    except (TypeError, ValueError):
        return None
    parameters = list(signature.parameters.values())
    is_open = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    if is_open and isinstance(target, type) and issubclass(target, Trainer):
        inherited = _parameters(target.__mro__[1])
        own = [parameter for parameter in parameters if parameter.kind not in _VARIADIC]
        if inherited is not None and parameters[0].kind in _VARIADIC:
            return [p for p in inherited if p.name not in signature.parameters] + own
    return parameters


def _check(
    recipe: Recipe, key: str, target: Any, given: int, arguments: dict[str, Any], is_partial: bool
) -> bool:
    """Check and convert `arguments`. Returns whether the target is to be called later."""
    parameters = _parameters(target)
    if parameters is None:
        return is_partial or key == "loss_fn"
    named = [parameter for parameter in parameters if parameter.kind not in _VARIADIC]
    leading = [p for p in named if p.kind is not p.KEYWORD_ONLY]
    passed = {p.name for p in leading[: given + _PASSED_BY_TRAINER.get(key, 0)]}
    free = {parameter.name: parameter for parameter in named if parameter.name not in passed}
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    for name, value in arguments.items():
        own_key = f"{key}.{name}"
        if name not in free and not takes_any:
            problem = f"{own_key} is not an argument of {getattr(target, '__name__', target)}."
            raise recipe.error(own_key, f"{problem} {suggest(str(name), free)}")
        if name in free and not isinstance(value, dict | list | None):
            try:
                arguments[name] = conform(own_key, value, _annotation(free[name], value))
            except UsageError as error:
                raise recipe.error(own_key, str(error)) from None
    missing = [n for n, p in free.items() if p.default is p.empty and n not in arguments]
    if key == "loss_fn" and inspect.isfunction(target) and len(missing) == 2:
        return True  # the loss itself, not something that builds one
    if key == "scheduler":
        from trainloop.run.factories import LENGTH_NAME

        missing = [name for name in missing if not LENGTH_NAME.search(name)]
    if key == "trainer":
        missing = [name for name in missing if name not in recipe.values]
    if missing and (not is_partial or key in _PASSED_BY_TRAINER):
        raise recipe.error(key, f"{key}.{missing[0]} is missing")
    return is_partial


def _annotation(parameter: inspect.Parameter, value: Any) -> Any:
    """The type that `value` must have. Text is also refused for a bool or float default."""
    annotation, default = parameter.annotation, parameter.default
    if isinstance(annotation, str):  # from __future__ import annotations
        names = [name.strip() for name in annotation.split("|")]
        if all(name in _SIMPLE_TYPES for name in names):
            annotation = reduce(operator.or_, map(_SIMPLE_TYPES.get, names))
    if isinstance(value, str) and type(default) in (bool, float) and "str" not in str(annotation):
        return type(default)
    return annotation
