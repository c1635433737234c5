"""Runs a Trainer for a stretch, and notes a hash of everything after each step."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import torch

from trainloop.config import TrainConfig
from trainloop.hashing import content_hash
from trainloop.parallel import processes
from trainloop.rng import seed_everything
from trainloop.run.observer import Observer
from trainloop.testing.differences import SHORT_EPOCH_STEPS, Trace
from trainloop.tracking import code, kinds, settings
from trainloop.tracking.baseline import is_variable_data
from trainloop.tracking.captured import flatten
from trainloop.tracking.kinds import Kind
from trainloop.tracking.tracker import Tracker
from trainloop.trainer import Trainer

_SHORT_EVALUATION_BATCHES = 3


def run_stretch(
    build: Callable[[], Trainer], folder: Path, stop_at_step: int | None, shorten: bool
) -> Trace:
    torch.manual_seed(unseeded := int.from_bytes(os.urandom(4)))
    trainer = build()
    was_seeded = torch.initial_seed() != unseeded
    seed_everything(int.from_bytes(os.urandom(4)))  # the run must not depend on these
    tracer = _Tracer(trainer, folder, stop_at_step, shorten)
    tracer.trace.was_seeded = was_seeded
    Trainer._observe(trainer, tracer)
    tracer.trace.digest = trainer.fit().digest
    return tracer.trace


class _Tracer(Observer):
    """Sends the run to a scratch folder, and fills `trace` without changing a bit of the run."""

    def __init__(
        self, trainer: Trainer, folder: Path, stop_at_step: int | None, shorten: bool
    ) -> None:
        self.trace = Trace()
        self._trainer, self._folder = trainer, folder
        self._stop_at_step, self._shorten = stop_at_step, shorten
        if shorten:
            self.steps_per_epoch = SHORT_EPOCH_STEPS

    def adjust(self, config: TrainConfig) -> TrainConfig:
        config = dataclasses.replace(
            config,
            checkpoint_dir=self._folder,
            stop_at_step=self._stop_at_step,
            stop_after_minutes=None,
        )
        if not self._shorten:
            return config
        return dataclasses.replace(
            config,
            epochs=max(2, config.epochs) if config.epochs else None,
            log_every_steps=1,
            eval_every_steps=None,
            eval_batches=_SHORT_EVALUATION_BATCHES,
            patience=None,
            save_every_steps=None,
            save_every_epochs=None,
            keep_last=1,
        )

    def see_batches(self, batches: list[Any]) -> None:
        self.trace.batches[self._trainer.state.step + 1] = content_hash(batches)

    def see_state(self, tracker: Tracker) -> None:
        state, trace = self._trainer.state, self.trace
        if state.step in trace.states:  # an override of `fit` may call it twice
            return
        leaves = flatten(tracker.capture().captured)
        leaves["position"] = state.epoch, state.batch, state.best["value"] if state.best else None
        where = f" on process {processes.rank()}" if processes.size() > 1 else ""
        trace.states[state.step] = {name + where: _note(value) for name, value in leaves.items()}
        trace.unsaved[state.step] = {
            key: tracker.baseline.hash_opaque(value)
            for key, value in _unsaved(self._trainer, tracker)
        }
        trace.places[state.step] = state.epoch, state.batch


def _note(value: Any) -> str:
    return repr(value) if settings.is_scalar(value) else f"#{content_hash(value)}"


def _unsaved(trainer: Trainer, tracker: Tracker) -> Iterator[tuple[tuple[str, str], Any]]:
    """The places where state hides from a checkpoint, as ((kind, name), value)."""
    roots, baseline = tracker.roots, tracker.baseline
    for name in roots.transient & vars(trainer).keys():
        yield ("transient", f"self.{name}"), vars(trainer)[name]
    for node in baseline.nodes.values():
        if node.kind is Kind.STATEFUL and code.is_users(type(node.value)):
            for field, inner in kinds.stored_attributes(node.value).items():
                yield ("field", f"self.{node.name.removeprefix('trainer.')}.{field}"), inner
    for name, variable in baseline.code.variables.items():
        value = variable.read()
        if baseline.is_left_out(f"globals.{name}"):
            yield ("transient", f"globals.{name}"), value
        elif not (is_variable_data(value) or isinstance(value, FunctionType | ModuleType | type)):
            yield ("global", name), value
