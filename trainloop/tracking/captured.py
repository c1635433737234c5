"""The form in which state passes between the user's objects and a checkpoint."""

from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from trainloop.errors import UsageError

# These attributes go by their own names, as in a recipe. Any other is under "trainer.".
SECTIONS = ("model", "optimizer", "scheduler", "loss_fn")
PLAIN_MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}

# The names of the placeholders. Their brackets keep them apart from every path.
DELETED = "<deleted>"  # an attribute that the run has removed
LEFT_ALONE = "<left alone>"  # an object that is not state, such as a logger
ON_DEVICE = "<device>"  # with a tensor that belongs on the run's device
FROZEN = "<frozen>"  # with the hash of a frozen weight that is not stored
PLACEHOLDER_NAMES = (DELETED, LEFT_ALONE, ON_DEVICE, FROZEN)


@dataclass
class Captured:
    """A run's state as plain values, tensors, references and placeholders."""

    # Equal on all processes, so only the main one's are saved. Both are keyed by the owner's path.
    weights: dict[str, dict[str, Any]] = field(default_factory=dict)
    optimizers: dict[str, dict[str, Any]] = field(default_factory=dict)
    # Everything else: one entry if the processes agree on it, or else one for each.
    processes: list[dict[str, Any]] = field(default_factory=list)
    # Whether the tensors in `optimizers` are copies that an optimizer may keep.
    owns_optimizers: bool = False

    def of_process(self, rank: int) -> dict[str, Any]:
        return self.processes[rank % len(self.processes)]


@dataclass
class Reference:
    """Something that exists without the checkpoint, by its name, and what to put into it.

    That is an object that the user's code builds, or one that stands earlier in the same state.
    If the name is that of a dataclass or a named tuple, the content fills a new instance.
    """

    name: str
    content: Any = None


@dataclass
class Placeholder:
    """Stands where a value is not stored as it is. Its name says why."""

    name: str
    content: Any = None


class Unsaveable(UsageError):
    """The value at this path has changed, and no checkpoint could bring it back."""

    def __init__(self, path: str, problem: str, remedy: str = "") -> None:
        self._arguments = path, problem, remedy
        remedy = remedy or "Give it state_dict and load_state_dict methods"
        if path.startswith("trainer."):
            attribute = path.split(".")[1]
            remedy += f", or add {attribute!r} to `transient` if training does not depend on it"
        super().__init__(f"{path} cannot be saved: {problem}. {remedy}.")

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle would pass the message as the only argument. A sweep's workers send their errors.
        return type(self), self._arguments, vars(self)


def join(path: str, key: object) -> str:
    """The path of an attribute or an item."""
    if path == "trainer" and key in SECTIONS:
        return str(key)
    return f"{path}.{key}" if key != "" else path


def flatten(captured: Captured) -> dict[str, Any]:
    """Every leaf by its dotted name, for comparing two states."""
    leaves: dict[str, Any] = {}

    def visit(value: Any, path: str) -> None:
        if isinstance(value, Reference | Placeholder):
            visit(value.name if value.content is None else value.content, path)
        elif isinstance(value, dict) and value:
            for key, item in value.items():
                visit(item, join(path, key).lstrip("."))
        elif isinstance(value, list | tuple) and any(
            isinstance(item, Reference | Placeholder | dict | Tensor) for item in value
        ):
            visit(dict(enumerate(value)), path)
        else:
            leaves[path] = value

    for rank, own in enumerate(captured.processes):
        visit(own, f"process{rank}" if rank else "")
    visit(captured.weights, "")
    visit(captured.optimizers, "")
    leaves.pop("", None)
    return leaves
