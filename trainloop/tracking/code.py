"""The user's own code: which it is, what it names, and whether it has been edited."""

import dis
import inspect
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from functools import cache, lru_cache, partial
from itertools import pairwise
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from trainloop.hashing import closure_of, content_hash
from trainloop.tracking import settings

_trainer_packages: set[str] = set()


def package_of(definition: Any) -> str:
    """The top-level package of a class, a function or a module."""
    is_module = isinstance(definition, ModuleType)
    name = definition.__name__ if is_module else getattr(definition, "__module__", None)
    return name.partition(".")[0] if isinstance(name, str) else "builtins"


def count_as_users(subclass: type) -> None:
    """The package of a Trainer's subclass is the user's, wherever it is installed."""
    _trainer_packages.add(package_of(subclass))


def is_users(definition: Any) -> bool:
    return is_users_package(package_of(definition))


def is_users_package(package: str) -> bool:
    return package in _trainer_packages or not _is_installed(package)


def is_standard(definition: Any) -> bool:
    return package_of(definition) in sys.stdlib_module_names and not is_users(definition)


def is_library(definition: Any) -> bool:
    return not (is_users(definition) or is_standard(definition))


@cache
def _is_installed(package: str) -> bool:
    module = sys.modules.get(package)
    file = getattr(module, "__file__", None)
    places = list(getattr(module, "__path__", [file] if file else []))
    if package == "trainloop" or not places:
        return package != "__main__" and (module is not None or package in sys.stdlib_module_names)
    folder = Path(places[0]).parent
    if package in sys.stdlib_module_names and folder.is_relative_to(sys.base_prefix):
        return True
    return package != "__main__" and _holds_distributions(folder)


@cache
def _holds_distributions(folder: Path) -> bool:
    # A project that is installed for editing has an egg-info too, so that counts only in a site.
    pattern = "*-info" if folder.name.endswith("-packages") else "*.dist-info"
    return any(folder.glob(pattern))


def version_of(package: str) -> str | None:
    version = getattr(sys.modules.get(package), "__dict__", {}).get("__version__")
    return str(version) if version else None


class Variable(NamedTuple):
    """A global, a closure's cell, or an attribute of a class or of a global object."""

    holder: Any
    attribute: str

    @property
    def place(self) -> tuple[int, str]:
        """The same for a global, whether a function names it or its module."""
        holder = self.holder
        is_namespace = isinstance(holder, _Namespace | ModuleType)
        return id(vars(holder) if is_namespace else holder), self.attribute

    def read(self) -> Any:
        """None once it is deleted."""
        if isinstance(self.holder, CellType):
            return self.holder.cell_contents
        return vars(self.holder).get(self.attribute)


class Code:
    """The user's classes and functions among `definitions`, and all that these name in turn."""

    def __init__(self, definitions: Iterable[Any]) -> None:
        self.definitions: dict[Any, None] = {}
        # Each attribute and each text in the code, and those of them that it reads.
        self.names: set[str] = set()
        self.reads: set[str] = set()
        self.variables: dict[str, Variable] = {}
        self.libraries: set[str] = set()
        # For each function, the globals and cells that it sets to something other than a sum.
        self.set_together: list[set[str]] = []
        self._places: set[tuple[int, str]] = set()
        # Modules and objects whose attributes count once the code names them, with their prefixes.
        self._holders: dict[int, tuple[Any, str]] = {}
        # These have instances already, so what their `__init__` does shows in starting values.
        self._built = {base for one in definitions for base in getattr(one, "__mro__", ())}

        self._pending = list(definitions)
        while self._pending:
            while self._pending:
                self._add(self._pending.pop(0))
            for holder, prefix in list(self._holders.values()):
                for name in sorted(self.names & vars(holder).keys()):
                    self._add_variable(prefix + name, Variable(holder, name))

    def _add(self, definition: Any) -> None:
        if not is_users(definition):
            self.libraries.add(package_of(definition))
        elif definition not in self.definitions:
            self.definitions[definition] = None
            if isinstance(definition, type):
                self._pending += definition.__bases__
            self._holders[id(definition)] = definition, f"{definition.__name__}."
            for name, function in _functions_of(definition, with_wrappers=True):
                is_built = name == "__init__" and definition in self._built
                if not is_built and is_users_package(
                    function.__globals__.get("__name__", "").partition(".")[0]
                ):
                    self._scan(function)

    def _scan(self, function: FunctionType) -> None:
        found = _names_in(function.__code__)
        self.names |= found.all
        self.reads |= found.reads
        self.set_together.append(found.assigns)
        namespace = _Namespace.of(function.__globals__)
        for name in sorted(found.globals & function.__globals__.keys() | found.stores):
            self._add_variable(name, Variable(namespace, name))
        for default in function.__defaults__ or ():
            if type(default) in (list, dict, set):  # which lives on from call to call
                holder = _Namespace.of({"default": default})
                self._add_variable(f"{function.__name__}.default", Variable(holder, "default"))
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for name in closure_of(function):
            self._add_variable(name, Variable(cells[name], "cell_contents"))

    def _add_variable(self, name: str, variable: Variable) -> None:
        holder, attribute = variable
        if variable.place in self._places or attribute.startswith("__"):
            return
        self._places.add(variable.place)
        value = variable.read()
        if isinstance(holder, type) and hasattr(type(value), "__get__"):
            return  # a method or a property, which is scanned with its class
        while name in self.variables:
            name += "'"
        self.variables[name] = variable
        if definitions := _definitions_in(value):
            self._pending += definitions
        elif isinstance(value, ModuleType) and not is_users(value):
            self.libraries.add(package_of(value))
        elif isinstance(value, ModuleType):
            self._holders[id(value)] = value, ""
        elif settings.is_record(value) or _is_users_helper(value):
            self._pending.append(type(value))
            if hasattr(value, "__dict__"):
                self._holders.setdefault(id(value), (value, f"{name}."))


_CACHED = type(cache(print))
_MAX_REGISTRY_SIZE = 256


def _definitions_in(value: Any) -> list[Any]:
    """The value if it is a class or a function, or those in a partial, a cache or a registry."""
    members = [value]
    if type(value) in (dict, list, tuple) and len(value) <= _MAX_REGISTRY_SIZE:
        members = list(value.values() if type(value) is dict else value)
    members = [one.func if type(one) is partial else one for one in members]
    members = [one.__wrapped__ if type(one) is _CACHED else one for one in members]
    return [one for one in members if isinstance(one, type | FunctionType)]


def _is_users_helper(value: Any) -> bool:
    """An object of a class that is wholly the user's, so no model, dataset or Trainer."""
    return type(value) is not object and all(map(is_users, type(value).__mro__[:-1]))


class _Namespace:
    """A function's globals as attributes. A notebook's or an `exec`'s are in no module."""

    @classmethod
    def of(cls, names: dict[str, Any]) -> "_Namespace":
        namespace = cls()
        namespace.__dict__ = names
        return namespace


class _Names(NamedTuple):
    """What one function mentions, in its inner functions too."""

    all: set[str]
    reads: set[str]
    globals: set[str]
    stores: set[str]
    assigns: set[str]


@lru_cache(4096)
def _names_in(code: CodeType) -> _Names:
    texts = {one for one in _constants(code.co_consts) if isinstance(one, str)}
    found = _Names({*code.co_names, *texts}, texts, set(), set(), set())
    for before, instruction in pairwise(dis.get_instructions(code)):
        if instruction.opname in ("STORE_GLOBAL", "STORE_DEREF") and before.opname != "BINARY_OP":
            found.assigns.add(instruction.argval)
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            found.reads.add(instruction.argval)
        elif instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            found.globals.add(instruction.argval)
        elif instruction.opname == "STORE_GLOBAL":
            found.stores.add(instruction.argval)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            for own, more in zip(found, _names_in(inner), strict=True):
                own.update(more)
    return found


def names_in_use(own: Code) -> Callable[[str], bool]:
    """Tells whether the user's code may read an attribute or a global of some name.

    That is `own` with its constructors, and whatever has called this function.
    """
    functions = [one for cls in own.definitions for _, one in _functions_of(cls, True)]
    found = own.reads.union(*(_loads_in(function.__code__) for function in functions))
    # A script may call a method itself, but its texts and globals are about other things.
    for frame, _ in traceback.walk_stack(None):
        if is_users_package(frame.f_globals.get("__name__", "").partition(".")[0]):
            found |= _loads_in(frame.f_code) - _names_in(frame.f_code).globals
    return found.__contains__


def calls_super(method: Any) -> bool:
    """Whether it may call the method that it overrides."""
    function = inspect.unwrap(getattr(method, "__func__", method))
    return not isinstance(function, FunctionType) or function.__name__ in _loads_in(
        function.__code__
    )


def _loads_in(code: CodeType) -> set[str]:
    loads = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "LOAD_GLOBAL", "LOAD_NAME")
    own = {one.argval for one in dis.get_instructions(code) if one.opname in loads}
    return own.union(*(_loads_in(one) for one in code.co_consts if isinstance(one, CodeType)))


def _constants(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        yield from _constants(value) if isinstance(value, tuple | frozenset) else [value]


def _functions_of(
    definition: Any, with_wrappers: bool = False
) -> Iterator[tuple[str, FunctionType]]:
    """A function itself, or a class's methods by name, from inside their decorators."""
    members = vars(definition) if isinstance(definition, type) else {"": definition}
    for name, member in members.items():
        function = getattr(member, "__func__", None) or getattr(member, "fget", member)
        if isinstance(function, FunctionType):
            inner = inspect.unwrap(function)
            if with_wrappers and inner is not function:
                yield name, function
            yield name, inner if isinstance(inner, FunctionType) else function


def hash_of(definitions: Iterable[Any], with_defaults: bool = False) -> str:
    """The hash of the user's classes and functions, by bytecode: a notebook has no source file."""
    parts: dict[str, Any] = {}
    for definition in definitions:
        for own in filter(is_users, getattr(definition, "__mro__", [definition])):
            for name, member in vars(own).items() if isinstance(own, type) else ():
                if settings.is_scalar(member) and not name.startswith("_") and not with_defaults:
                    parts[f"{own.__qualname__}.{name}"] = settings.show(name, member)
            for name, function in _functions_of(own):
                code = _code_parts(function.__code__)
                if with_defaults:
                    defaults = function.__defaults__, function.__kwdefaults__
                    code = parts.get(f"{own.__qualname__}.{name}"), code, _shown(defaults)
                parts[f"{own.__qualname__}.{name}"] = code
    return content_hash(sorted(parts.items()))


def _shown(defaults: Any) -> Any:
    return settings.show("", defaults) if settings.is_plain(defaults) else None


def _code_parts(code: Any) -> Any:
    if not isinstance(code, CodeType):
        return code
    return code.co_code, code.co_names, [_code_parts(constant) for constant in code.co_consts]


def names_in(function: Any) -> set[str]:
    return _names_in(function.__code__).all if isinstance(function, FunctionType) else set()


def values_named_by(function: Any) -> list[Any]:
    """The texts in a function's code, and the globals that it reads."""
    if not isinstance(function := inspect.unwrap(function), FunctionType):
        return []
    found, namespace = _names_in(function.__code__), function.__globals__
    return [*found.reads, *(namespace[name] for name in found.globals & namespace.keys())]


def is_written_out(text: str, subclass: type) -> bool:
    """Whether this text stands in a file of the user's, or in a method of this class."""
    methods = [function for base in subclass.__mro__ for _, function in _functions_of(base)]
    if any(text in _names_in(function.__code__).all for function in methods):
        return True
    modules = [one for one in list(sys.modules.values()) if type(one) is ModuleType]
    files = [Path(vars(one).get("__file__") or "") for one in filter(is_users, modules)]
    return any(file.is_file() and text.encode() in file.read_bytes() for file in files)
