"""Watches the training and the evaluation data for what the Trainer's code does to them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from trainloop.data.source import Source
from trainloop.data.streams import StreamSource
from trainloop.tracking import data_values, kinds, settings
from trainloop.tracking.baseline import Effort
from trainloop.tracking.curriculum import Curriculum
from trainloop.tracking.parts import Parts
from trainloop.tracking.tracker import Roots
from trainloop.tracking.walk import Scope

_SAMPLERS = ("loader.sampler", "loader.batch_sampler")


class DataWatch:
    """Between epochs a write is saved. Inside an epoch, one to the training data is refused.

    Build it before any sample is loaded, so that it sees the data as every start does.

    Args:
        roots: The Trainer.
        parts: Its modules and optimizers, which are no data even where a collator holds them.
        data: The training source, which saves its curriculum with its place in the epoch.
        device: The run's.
        has_hooks: Whether the Trainer runs any code of the user's.
    """

    def __init__(
        self, roots: Roots, parts: Parts, data: Source, device: torch.device, has_hooks: bool
    ) -> None:
        self._roots, self._data, self._device, self.has_hooks = roots, data, device, has_hooks
        self._not_data = parts.ids | {id(roots.trainer)}
        self.curricula = [self._curriculum_of("loader", has_hooks or data.tells_epoch, peers=[])]
        self.curricula[0].is_stream = isinstance(data, StreamSource)
        self.curricula.append(self._evaluation_curriculum())

    def _evaluation_curriculum(self) -> Curriculum:
        self._eval_loader = self._roots.trainer.eval_loader
        return self._curriculum_of("eval_loader", self.has_hooks, [self.curricula[0].baseline])

    def _curriculum_of(self, name: str, may_change: bool, peers: list[Any]) -> Curriculum:
        own = vars(self._roots.trainer)
        root = kinds.Shown(lambda: {name: own[name]}, own.__setitem__)
        scope = Scope(
            self._roots.transient_paths, lambda one: id(one) in self._not_data, peers=peers
        )
        return Curriculum(root, scope, self._device, may_change)

    def renewed(self) -> "DataWatch":
        """Before a further `fit`, for which the user may have set another `eval_loader`."""
        old = self.curricula[1]
        is_replaced = self._roots.trainer.eval_loader is not self._eval_loader and not old.saved
        if is_replaced and old.trainer:
            self.curricula[1] = self._evaluation_curriculum()
            self.curricula[1].belong_to(old.trainer)
        return self

    # Recognising the data.

    def describe_training(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The values in the data that a resume compares, and those in its sampler."""
        moved = [path.replace("loader.loader", "loader") for path in self._data.moved_paths]
        found = self._values_in(self.curricula[0], self._data.dataset, moved)
        sampler = {k: found.pop(k) for k in list(found) if settings.is_under(k, _SAMPLERS)}
        return {_key_for(path): value for path, value in found.items()}, sampler

    def describe_evaluation(self) -> dict[str, Any]:
        dataset = getattr(self._eval_loader, "dataset", None)
        found = self._values_in(self.curricula[1], dataset, moved=[])
        return {
            k.replace("eval_loader", "eval_data.values", 1): found[k]
            for k in found
            if "sampler" not in k
        }

    def _values_in(self, curriculum: Curriculum, dataset: Any, moved: list[str]) -> dict[str, Any]:
        """Without what loading changes, as the look at the first samples has shown."""
        has_own_fingerprint = isinstance(getattr(dataset, "fingerprint", None), str)
        if curriculum.values is None:
            baseline = curriculum.baseline
            moved = moved + [baseline.path_of(c.slot) for c in baseline.changes(with_tables=False)]
            found = data_values.of_data(
                baseline,
                with_arrays=not has_own_fingerprint,
                with_lists=not (has_own_fingerprint or curriculum.is_stream),
            )
            curriculum.values = {
                path: value
                for path, value in found.items()
                if not any(settings.overlap(path, other) for other in moved)
            }
        return dict(curriculum.values)

    # Seeing writes.

    @contextmanager
    def watching(self, effort: Effort) -> Iterator[None]:
        with ExitStack() as stack:
            for curriculum in self.curricula if self.has_hooks else ():
                stack.enter_context(curriculum.watching(effort))
            yield

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """An evaluation loads, so inside one only the lookouts watch."""
        with self.curricula[0].pausing(), self.curricula[1].pausing():
            yield

    @contextmanager
    def loading(self) -> Iterator[None]:
        """What happens in here is no write."""
        for curriculum in self.curricula:
            curriculum.before_loading()
        yield
        for curriculum in self.curricula:
            curriculum.after_loading()

    def after_training_load(self) -> None:
        self.curricula[0].after_loading()

    def settle_training(self, is_inside_epoch: bool) -> bool:
        """After a step and all that follows it. Returns whether the data has changed."""
        if is_inside_epoch:
            self.curricula[0].refuse_writes(self._data.loads_on_demand)
            return False
        return self.curricula[0].accept_writes()

    def settle_evaluation(self) -> bool:
        """Before an evaluation or a save. Returns whether the data has changed."""
        return self.curricula[1].accept_writes()


def _key_for(path: str) -> str:
    """So that `--allow-change data` covers the dataset, and a collate function keeps its name."""
    return path if path.startswith("loader.collate_fn") else path.replace("loader", "data", 1)
