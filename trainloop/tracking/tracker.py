"""What the rest of trainloop asks about the state in the user's objects."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainloop import bulk
from trainloop.tracking import (
    code,
    data_values,
    kinds,
    modules,
    own_values,
    set_up,
    settings,
    starting_values,
)
from trainloop.tracking.baseline import Baseline, Effort, is_variable_data
from trainloop.tracking.capture import GLOBALS, OPTIMIZERS, OWN, Capture
from trainloop.tracking.captured import SECTIONS, Captured, Edits, Slot, Unsaveable, join
from trainloop.tracking.curriculum import HASHED_BYTES, Curriculum
from trainloop.tracking.nodes import Change, Zone
from trainloop.tracking.parts import Parts
from trainloop.tracking.restore import cannot_go_back
from trainloop.tracking.resumption import Resumption
from trainloop.tracking.settings import Changes
from trainloop.tracking.walk import Scope, Walk

_FOR_SAVING = Effort(math.inf, HASHED_BYTES, is_for_saving=True, is_thorough=True)
# One shallow pass: a replay buffer's items are listed, and not entered.
SHALLOW_CELLS = 20_000
TO_UNDO = Effort(SHALLOW_CELLS, hashed_bytes=256 * 2**20, copied_bytes=256 * 2**20)
_TO_UNDO_ALL = Effort(math.inf, math.inf, math.inf, is_thorough=True)


class Roots(kinds.View):
    """The Trainer, seen only as attributes, and where a walk from it stops.

    Args:
        trainer: Those of its attributes that are in its `transient` are passed over.
        left_out: The names of more attributes to pass over.
        is_ignored: True for an object to pass over, wherever it is.
    """

    def __init__(
        self, trainer: Any, left_out: Collection[str], is_ignored: Callable[[Any], bool]
    ) -> None:
        self.trainer, self._left_out, self.is_ignored = trainer, left_out, is_ignored
        classes = [base for base in reversed(type(trainer).__mro__) if code.is_users(base)]
        # `noise = 1.0` in a class's body is a starting value like any other.
        self._class_values = {
            key: value
            for base in classes
            for key, value in vars(base).items()
            if key[:2] != "__" and (settings.is_plain(value) or isinstance(value, Tensor))
        }
        # A subclass's `transient` adds to those of its bases.
        listed = [vars(owner).get("transient", ()) for owner in (trainer, *type(trainer).__mro__)]
        self.transient = {
            name for one in listed for name in ([one] if isinstance(one, str) else one)
        }
        self.transient_paths = [_path_of(name) for name in self.transient]
        self.transient_paths += [
            f"globals.{c.__name__}.{n}" for c in classes for n in self.transient
        ]

    def read(self) -> dict[str, Any]:
        own = vars(self.trainer)
        found = {key: own[key] for key in SECTIONS} | self._class_values | own
        return {key: value for key, value in found.items() if key not in self._left_out}

    def write(self, key: str, value: Any) -> None:
        kinds.set_entry(vars(self.trainer), key, value)

    def scope(self, peers: Sequence[Walk] = ()) -> Scope:
        return Scope(self.transient_paths, self.is_ignored, peers=list(peers))

    def parts(self, max_cells: float = math.inf) -> Parts:
        walk = Walk(self.scope(), max_cells, is_for_saving=False)
        walk.add_leaf("self", self.trainer)
        walk.add_root("trainer", self, Zone.TRAINER)
        return Parts(walk)

    def leaves(self) -> dict[str, Any]:
        return {"self": self.trainer, "state": self.trainer.state, "config": self.trainer.config}

    def bookmark(self) -> Baseline:
        """The attributes and globals as they are now, with those that are `transient`."""
        roots, scope = [("trainer", self, Zone.TRAINER)], Scope(stops_at=self.is_ignored)
        return Baseline(roots, scope, TO_UNDO, self.leaves(), is_variable_data)


def _path_of(dotted_name: str) -> str:
    attribute, dot, rest = dotted_name.partition(".")
    return (
        dotted_name if attribute == "globals" and rest else join("trainer", attribute) + dot + rest
    )


class Found(NamedTuple):
    """A capture, and by path what it lacks."""

    captured: Captured
    gaps: dict[str, Unsaveable]


class Tracker:
    """Knows what the Trainer, and the globals that its code names, held at the start.

    The user's code builds the same objects in every process. So a checkpoint names each by its
    path, such as `trainer.ema.module`, and holds only the weights and each slot that has changed.
    `restore` fills the objects in place, so that all references between them stay as they are.
    What no checkpoint could bring back is a gap, for the caller to refuse.

    Args:
        roots: The Trainer.
        device: Where restored tensors go that were on a device.
        curricula: Those of the training and the evaluation data, which save their own objects.
    """

    def __init__(self, roots: Roots, device: torch.device, curricula: Sequence[Curriculum]) -> None:
        self.roots, self.device, self.curricula = roots, device, curricula
        trainer = roots.trainer
        self.baseline = baseline = Baseline(
            [("trainer", roots, Zone.TRAINER), ("rng", trainer.state.rng.generators, Zone.TRAINER)],
            roots.scope([curriculum.baseline for curriculum in curricula]),
            _FOR_SAVING,
            leaves=roots.leaves(),
            variables=is_variable_data,
        )
        for curriculum in curricula:
            curriculum.belong_to(baseline)
        _refuse_iterators(baseline)
        self._trainers_names = code.Code([type(trainer)]).names
        # The globals that this run has changed, as opposed to the user between two calls of `fit`.
        self._written_globals: set[str] = set()
        self._values = starting_values.StartingValues(baseline)
        self.settings = {"trainer": type(trainer).__name__} | self._values.shown
        """The starting values and classes that a resume compares, by path."""
        self._baselines = [*(curriculum.baseline for curriculum in curricula), baseline]
        self.origin = self._find_origin()
        """The user's code, the globals that it names and the initial weights, in short forms."""

    def _find_origin(self) -> dict[str, Any]:
        direct = [one for one, is_direct in self.baseline.definitions.items() if is_direct]
        named = [one for baseline in self._baselines for one in baseline.code.definitions]
        origin = {"source": code.hash_of(direct), "source.helpers": code.hash_of(named, True)}
        for baseline in self._baselines:
            origin |= data_values.of_globals(baseline, type(self.roots.trainer))
            origin |= data_values.of_configs(baseline)
        return origin | starting_values.origin_of(self.baseline)

    def changed_variables(self) -> set[str]:
        """The keys of `origin` for the globals that the run has changed, which are no code."""
        return {name for baseline in self._baselines for name in baseline.changed_variables()}

    # Comparing with a checkpoint.

    def is_free_to_differ(self, key: str, old: Any, new: Any, upgraded: Collection[str]) -> bool:
        """Whether this change to a setting needs no permission. `upgraded` holds libraries."""
        baseline = self.baseline
        if baseline.is_left_out(key) or own_values.is_process_id(key, new):
            return True
        if settings.ABSENT not in (old, new):
            return False
        *path, name = key.split(".")
        owners = [baseline.nodes.get(".".join(path[:end])) for end in range(len(path), 0, -1)]
        owner = next(filter(None, owners), None)
        # A new version of a library has other attributes.
        bases = type(owner.value).__mro__ if owner and owner.parent else ()
        is_upgraded = any(code.package_of(base) in upgraded for base in bases)
        if is_upgraded and name != "shape" and name not in baseline.code.names:
            return True
        if old != settings.ABSENT or not key.startswith("trainer."):
            return False
        attribute = baseline.nodes.get(".".join(key.split(".")[:2]))
        return starting_values.starts_empty(attribute) if attribute else not self._values.raw[key]

    def own_values(self, changes: Changes, is_same_code: bool) -> dict[str, Any]:
        """The first values of the clock readings and the ids among these settings."""
        trainer, found = self.roots.trainer, {}
        made_ids = vars(trainer).get(own_values.MADE_IDS, ()) if is_same_code else ()
        for key in changes.keys() & self._values.places.keys():
            now = self._values.raw[key]
            is_id = own_values.looks_like_id(now) and now in made_ids
            if own_values.is_clock(now) or (
                is_id and not own_values.is_given(str(now), type(trainer))
            ):
                first = own_values.read_back(changes[key][0], now)
                if first is not None and first != settings.ABSENT:
                    found[key] = first
        return found

    def keep(self, first_values: Mapping[str, Any]) -> None:
        """Make these the starting values, in place of those that this start has made."""
        for key, value in first_values.items():
            # The main process may be the only one that has it.
            if key in self._values.places and type(self._values.raw[key]) is type(value):
                self.baseline.set_start(*self._values.places[key], value)
                self.settings[key] = settings.show(key, value)

    # Saving and restoring.

    @bulk.collector_paused()
    def capture(
        self,
        *,
        save_frozen: bool = True,
        with_weights: bool = True,
        copies: bool = False,
        scored: Mapping[int, Tensor] | None = None,
    ) -> Found:
        """This process's state. It refers to the live tensors, so copy it before training goes on.

        Args:
            save_frozen: False gives only the hash of a frozen weight that is as it started.
            with_weights: False leaves out weights and optimizers, which all processes share.
            copies: Copy everything except weights and optimizers to the host.
            scored: By a parameter's id, the weight to use, where training has another.
        """
        capture = Capture(self.baseline, copies)
        packer, captured = capture.packer, Captured()
        edits = capture.edits(OWN)
        # An object that the run has made and given to the data too must come back as one.
        in_data = {id(one): name for c in self.curricula for name, one in c.made.items()}
        twins = {name: in_data[key] for key, (name, _) in packer.made.items() if key in in_data}
        captured.processes = [
            {"trainer": edits, "twins": twins, "eval_data": self.curricula[1].saved}
        ]
        if with_weights:
            with packer.for_optimizers(self.device):
                captured.optimizers = capture.edits(OPTIMIZERS)
            captured.weights, captured.training_weights = modules.capture(
                capture.holders, save_frozen, scored or {}
            )
        captured.globals = [capture.edits(GLOBALS)]
        set_up.pass_over_globals(capture.gaps, captured.globals[0], self.baseline.code.set_together)
        self._written_globals.update(map(str, captured.globals[0]))
        self._pass_over_set_up(capture, edits)
        gaps = {gap.error.path: gap.error for gap in capture.gaps}
        return Found(captured, gaps | {k: v for c in self.curricula for k, v in c.gaps.items()})

    def _pass_over_set_up(self, capture: Capture, edits: Edits) -> set[Slot]:
        return set_up.pass_over(capture.gaps, edits, self.baseline.code.names, self._trainers_names)

    @bulk.collector_paused()
    def restore(
        self, captured: Captured, own: dict[str, Any], variables: Edits, changed: Mapping[str, Any]
    ) -> list[str]:
        """Put back a captured state, with this process's entries, after the data has its own.

        `changed` has the old values of the settings that were allowed to change. Those keep the
        values that they have now. Returns the paths of saved state that has no place any more.
        """
        resumption = self._resumption(own, changed, to_train=True)
        if lost := resumption.go_back(
            self._undoable_changes(), own["trainer"] | captured.optimizers | variables
        ):
            raise cannot_go_back(lost)
        resumption.run(captured, own["trainer"], variables)
        self.baseline.pin(variables)
        return resumption.unused

    def _resumption(
        self, own: dict[str, Any], changed: Mapping[str, Any], to_train: bool
    ) -> Resumption:
        in_data = {name: one for c in self.curricula for name, one in c.made.items()}
        twins = {name: in_data[other] for name, other in own["twins"].items() if other in in_data}
        return Resumption(self.baseline, self.device, twins, changed, self._values.raw, to_train)

    def _undoable_changes(self, to_train: bool = True) -> Iterator[Change]:
        """All but set-up, and globals that the run has not written."""
        changes = list(self.baseline.changes(() if to_train else (Zone.GLOBALS, Zone.UPDATES)))
        if not changes:
            return
        capture = Capture(self.baseline)
        passed = self._pass_over_set_up(capture, capture.edits(OWN))
        for change in changes:
            is_users = (
                change.node.zone is Zone.GLOBALS and str(change.slot) not in self._written_globals
            )
            if change.slot not in passed and not is_users:
                yield change

    # Taking changes back.

    def bookmark(self, effort: Effort = TO_UNDO) -> Baseline:
        """The attributes as they are now, without the weights and the optimizers."""
        return self.baseline.again(effort)

    @contextmanager
    def swapped_in(
        self, other: Captured, own: dict[str, Any], changed: Mapping[str, Any]
    ) -> Iterator[None]:
        """Take on other weights and attributes for a while. Optimizers and schedulers stay."""
        present = self.bookmark(_TO_UNDO_ALL)
        try:
            resumption = self._resumption(own | {"twins": {}}, changed, to_train=False)
            resumption.go_back(self._undoable_changes(to_train=False), own["trainer"])
            resumption.run(other, own["trainer"], {})
            yield
        finally:
            present.undo_all()


def _refuse_iterators(baseline: Baseline) -> None:
    for node in baseline.nodes.values():
        is_iterator = node.kind is kinds.Kind.OPAQUE and isinstance(node.value, Iterator)
        if is_iterator and node.zone is Zone.TRAINER and node.is_direct:
            remedy = "Keep a count, and derive the next item from it"
            raise Unsaveable(node.name, "an iterator's position is hidden", remedy)
