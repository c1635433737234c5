"""The form in which state passes between the user's objects and a checkpoint."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from trainloop.errors import UsageError

# These attributes go by their own names, as in a recipe. Any other is under "trainer.".
SECTIONS = ("model", "optimizer", "scheduler", "loss_fn")
_TOP_LEVEL = {*SECTIONS, "loader", "eval_loader"}

# The parts of an object that a slot can name.
ATTRIBUTE = "attribute"
ENTRY = "entry"
WHOLE = "whole"  # all of a container's items, an array's numbers, or a `state_dict`

# The names of the placeholders. Their brackets keep them apart from every path.
DELETED = "<deleted>"  # an attribute or an entry that the run has removed
FROZEN = "<frozen>"  # with the hash of a frozen weight that is not stored
ID_OF = "<id>"  # with a reference to the object whose `id` was used as a key
# The kind of a `Made` that is a dict of tensors, with the keys of those that stay on the host.
TENSORS = "<tensors>"


class Slot(NamedTuple):
    """A place in an object that exists at the start, which `owner` names by its path."""

    owner: str
    part: str
    key: Any = None

    def __str__(self) -> str:
        return self.owner if self.part == WHOLE else join(self.owner, label_of(self.key))


# What each slot that has changed holds now.
Edits = dict[Slot, Any]
# By a module's path, its `state_dict`.
Weights = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Reference:
    """An object that the user's code builds, or one that stands earlier in the same state."""

    name: str


@dataclass(eq=False)
class Made:
    """An object that the run has made. `kind` names its class, and `content` fills an instance."""

    name: str
    kind: str
    content: Any


@dataclass(eq=False)
class Column:
    """A long list of values, stored together. `form` says how. See `columns.py`."""

    name: str
    form: str
    content: Any


@dataclass(frozen=True)
class Placeholder:
    """Stands where a value is not stored as it is. Its name says why."""

    name: str
    content: Any = None


@dataclass(eq=False)
class Filled:
    """Only in format 1: an object that exists already, by its path, and what to put into it."""

    name: str
    content: Any


@dataclass
class Captured:
    """A run's state as plain values, tensors and the records above."""

    # Equal on all processes, so only the main one's are saved.
    weights: Weights = field(default_factory=dict)
    # Where a schedule-free optimizer trains other weights than those to use.
    training_weights: Weights = field(default_factory=dict)
    optimizers: dict[Any, Any] = field(default_factory=dict)
    # Everything else: one entry if the processes agree on it, or else one for each.
    processes: list[dict[str, Any]] = field(default_factory=list)
    # One entry for each process. They are no part of the digest, since scripts keep clocks there.
    globals: list[Edits] = field(default_factory=list)
    # Whether the tensors in `optimizers` are copies that an optimizer may keep.
    owns_optimizers: bool = False
    # Whether the run was on the CPU, where no tensor shows that it belongs on a device.
    is_from_cpu: bool = False

    def of_process(self, rank: int) -> dict[str, Any]:
        return self.processes[rank % len(self.processes)]


class Unsaveable(UsageError):
    """The value at this path has changed, and no checkpoint could bring it back."""

    def __init__(self, path: str, problem: str, remedy: str = "", culprit: Any = None) -> None:
        self.path, self.problem, self.culprit = path, problem, culprit
        self.remedy = remedy or "Make it before fit, or keep its values in plain containers"
        name = path.removeprefix("trainer.")
        super().__init__(
            f"{path} cannot be saved: {problem}. {self.remedy}. Or add {name!r} to `transient`, "
            "which is right only if training does not depend on it."
        )

    def at(self, path: str) -> "Unsaveable":
        """The same error for the slot that holds this value, which is what a checkpoint lacks."""
        problem = self.problem if path == self.path else f"at {self.path}, {self.problem}"
        return Unsaveable(path, problem, self.remedy, self.culprit)

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle would pass the message as the only argument. A sweep's workers send their errors.
        notes = {"__notes__": self.__notes__} if hasattr(self, "__notes__") else None
        return type(self), (self.path, self.problem, self.remedy), notes


def refusal_of(gaps: list[Unsaveable], saved: str) -> UsageError:
    """`saved` says where the rest of the state is."""
    others = ", ".join(repr(gap.path.removeprefix("trainer.")) for gap in gaps[1:6]) + (
        ", ..." if len(gaps) > 6 else ""
    )
    more = f"\nNor can these be saved: {others}." if others else ""
    return UsageError(f"{gaps[0]}{more}\n{saved}, marked with what it lacks.")


def join(path: str, key: object) -> str:
    """The path of an attribute or an item."""
    if path == "trainer" and key in _TOP_LEVEL:
        return str(key)
    return f"{path}.{key}" if key != "" else path


def label_of(key: Any) -> str:
    """How a captured key reads in a path."""
    if isinstance(key, Placeholder):
        return label_of(key.content)
    if isinstance(key, tuple):
        return ",".join(map(label_of, key))
    return key.name if isinstance(key, Reference | Made) else str(key)


def flatten(captured: Captured) -> dict[str, Any]:
    """Every leaf by its dotted name, for comparing two states."""
    leaves: dict[str, Any] = {}

    def visit(value: Any, path: str, prefix: str) -> None:
        if isinstance(value, Made) and isinstance(value.content, dict):
            parts = dict(value.content)
            keys, items = parts.pop("keys", None), parts.pop("items", [])
            if isinstance(keys, list) and isinstance(items, list):
                items, keys = dict(zip(map(label_of, keys), items, strict=True)), None
            members = parts.pop("attributes", {}) | parts | ({"keys": keys} if keys else {})
            if members:
                visit(members, path, prefix)
            if items or not members:
                visit(items, path, prefix)
        elif isinstance(value, Made) and value.kind == TENSORS:
            visit(value.content[0], path, prefix)
        elif isinstance(value, Made | Column | Filled):
            visit(value.content, path, prefix)
        elif isinstance(value, Reference | Placeholder):
            leaves[prefix + path] = getattr(value, "content", None) or value.name
        elif isinstance(value, dict) and value:
            for key, item in value.items():
                own = str(key) if isinstance(key, Slot) else join(path, label_of(key)).lstrip(".")
                visit(item, own, prefix)
        elif isinstance(value, list | tuple) and not all(map(_is_simple, value)):
            visit(dict(enumerate(value)), path, prefix)
        elif not (isinstance(value, dict) and "." not in path):
            leaves[prefix + path] = value

    for rank, own in enumerate(captured.processes):
        visit(own, "", f"process{rank}." if rank else "")
    visit(captured.weights, "", "")
    visit(captured.training_weights, "", "training.")
    visit(captured.optimizers, "", "")
    return leaves


def _is_simple(value: Any) -> bool:
    return value is None or isinstance(value, int | float | str)
