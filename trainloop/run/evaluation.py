"""What surrounds an evaluation, so that it leaves no trace in training."""

import sys
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainloop.checkpoint import format, log_ends, places
from trainloop.checkpoint.folder import RunFolder
from trainloop.checkpoint.manifest import Manifest, parts_of
from trainloop.config import TrainConfig
from trainloop.data.loader import open_source
from trainloop.data.search import unsharded
from trainloop.data.source import Source
from trainloop.errors import UsageError
from trainloop.parallel import processes
from trainloop.reporting.meter import Meter
from trainloop.run import format_1, sharing
from trainloop.run.signals import TIME_LIMIT, Signals
from trainloop.state import RunState
from trainloop.tracking import settings
from trainloop.tracking.tracker import Tracker

_DIFFERENCES_SHOWN = 5


@contextmanager
def eval_mode(modules: Iterable[nn.Module]) -> Iterator[None]:
    """No gradients in here. Afterwards each layer has its own mode back, whatever its parent's."""
    modules = list(modules)
    modes = [(layer, layer.training) for module in modules for layer in module.modules()]
    for module in modules:
        module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        # Through `train`, which a layer may override. It sets the children too, so they come later.
        for layer, training in modes:
            if layer.training != training:
                layer.train(training)


def switch_modes(modules: Iterable[nn.Module]) -> None:
    """To eval mode and back."""
    with eval_mode(modules):
        pass


class EvalSources:
    """A source for each evaluation loader. It can stay open, and keep its persistent workers."""

    def __init__(self) -> None:
        # By the loader's id and name.
        self._sources: dict[tuple[int, str], Source] = {}

    @contextmanager
    def open(self, loaders: Any, seed: int, keep_open: bool) -> Iterator[dict[str, Source]]:
        """The sources of one loader or a dict of them, by the prefix of their metrics."""
        if loaders is None:
            raise UsageError("there is nothing to evaluate on: pass a loader or an eval_loader")
        named = loaders if isinstance(loaders, Mapping) else {"": loaders}
        were_open = set(self._sources)
        try:
            with unsharded(loaders) if processes.size() > 1 else nullcontext():
                yield {
                    f"{name}/" if name else "": self._source_for(loader, name, seed)
                    for name, loader in named.items()
                }
        finally:
            if not keep_open:
                self.close(spare=were_open)

    def _source_for(self, loader: Any, name: str, seed: int) -> Source:
        key = id(loader), name
        if key not in self._sources:
            source = open_source(loader, seed, "eval")
            if processes.size() > 1:  # to learn whether each process has data of its own
                source.identify(is_first_start=False)
            self._sources[key] = source
        return self._sources[key]

    def identify(self, loaders: Any, seed: int) -> dict[str, Any]:
        """The settings that tell this evaluation data from any other."""
        found: dict[str, Any] = {}
        if loaders is None:
            return found
        with unsharded(loaders), self.open(loaders, seed, keep_open=True) as sources:
            for prefix, source in sources.items():
                suffix = f".{prefix.removesuffix('/')}" if prefix else ""
                for key, value in source.identify(is_first_start=False).items():
                    if key.startswith("data."):
                        found[f"eval_{key}{suffix}"] = value
        return found

    def close(self, spare: Container[tuple[int, str]] = ()) -> None:
        for key in [key for key in self._sources if key not in spare]:
            self._sources.pop(key).close()


@contextmanager
def borrowing_checkpoint(
    location: str | Path, config: TrainConfig, tracker: Tracker, state: RunState
) -> Iterator[None]:
    """Take on a checkpoint's weights, attributes and position for a while."""

    def left_out(saved: Manifest) -> list[str]:
        return parts_of(saved, format.OPTIMIZER_FILE)

    work_dir = config.work_dir
    with ExitStack() as stack:
        opened = places.opened(location, lambda one: one["files"].keys() - left_out(one), work_dir)
        checkpoint = processes.on_main(lambda: stack.enter_context(opened))
        with sharing.on_every_process(checkpoint, work_dir, left_out(checkpoint.manifest)) as copy:
            saved = format.read(copy, optimizers=None, for_shards=bool(config.shard))
    old, own = checkpoint.manifest["settings"], saved.of_process(processes.rank())
    if checkpoint.manifest["format"] == 1:
        old = format_1.upgrade_settings(old, tracker)
        saved, own = format_1.Migration(tracker).upgrade(saved, own)
    changes = settings.differences(old, tracker.settings)
    _note_other_model(changes)
    position = state.to_json()
    try:
        with tracker.swapped_in(saved, own, changes):
            state.load_json(checkpoint.manifest["state"])
            yield
    finally:
        state.load_json(position)


def _note_other_model(changes: settings.Changes) -> None:
    """On stderr, since `trainloop eval` prints its JSON on stdout."""
    if not processes.is_main():
        return
    keys = [key for key in changes if key.startswith("model.")]
    for key in keys[:_DIFFERENCES_SHOWN]:
        old, new = changes[key]
        print(f"Note: {key} was {old} in training, and is {new} here.", file=sys.stderr)
    if more := keys[_DIFFERENCES_SHOWN:]:
        print(f"Note: {len(more)} more of the model's settings differ.", file=sys.stderr)


class EvaluationGuard:
    """Lets a signal cut the loop's evaluation short, so that the run is saved in time.

    All that the evaluation did to attributes, means and logs is then taken back, and the resume
    runs it again from its start.
    """

    def __init__(
        self,
        signals: Signals,
        folder: RunFolder | None,
        tracker: Tracker,
        state: RunState,
        meter: Meter,
    ) -> None:
        self._signals, self._folder, self._tracker = signals, folder, tracker
        self._state, self._meter = state, meter
        self._may_cut = False
        self.was_cut = False
        # Where the logs ended before the newest evaluation.
        self.log_ends_before: log_ends.LogEnds = {}

    @contextmanager
    def cuttable(self) -> Iterator[None]:
        self._meter.settle()
        attributes, restore_means = self._tracker.bookmark(), self._meter.bookmark()
        stop_requested = self._signals.stop_requested
        if self._folder and processes.is_main():
            self.log_ends_before = log_ends.measure(self._folder.path)
        self._may_cut, self.was_cut = True, False
        try:
            yield
        finally:
            self._may_cut = False
        if self.was_cut:
            attributes.undo_all()
            restore_means()
            self._signals.stop_requested = stop_requested

    def should_cut(self) -> bool:
        """The same answer on every process. Outside `cuttable`, it is always no."""
        if not self._may_cut:
            return False
        self._signals.agree()
        reason = self._signals.reason
        # Under a time limit shorter than the evaluation, the second try must be let through.
        is_second_try = self._state.evaluation_cut and reason == TIME_LIMIT
        self.was_cut = reason is not None and not is_second_try
        return self.was_cut
