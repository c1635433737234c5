"""Runs a Trainer for a stretch, and notes a hash of everything after each step."""

import dataclasses
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from trainloop import distributed, seed_everything
from trainloop.checkpoint import contents, settings
from trainloop.checkpoint.capture import Capture
from trainloop.checkpoint.origin import Kind, Origin
from trainloop.hashing import closure_of, content_hash
from trainloop.run.holdings import transient_names
from trainloop.testing.compare import SHORT_EPOCH_STEPS, Trace
from trainloop.trainer import Trainer


def run_stretch(
    build: Callable[[], Trainer], folder: Path, stop_at_step: int | None, shorten: bool
) -> Trace:
    trainer = build()
    seed_everything(int.from_bytes(os.urandom(4)))  # the run must not depend on these
    config, run = trainer.config, trainer._run
    changes: dict[str, Any] = {"stop_at_step": stop_at_step, "stop_after_minutes": None}
    if shorten:
        changes |= {"log_every_steps": 1, "eval_every_steps": None, "patience": None}
        changes |= {"save_every_steps": None, "save_every_epochs": None, "keep_last": 1}
        changes |= {"epochs": config.epochs and max(2, config.epochs)}
        run.data.step_limit, run.evaluator.step_limit = SHORT_EPOCH_STEPS, 2
    trainer.config = dataclasses.replace(config, checkpoint_dir=folder, **changes)
    trace, should_stop, next_window = Trace(), run.should_stop, run.next_window
    own = f" on process {distributed.rank()}" if distributed.size() > 1 else ""

    def noting_state() -> bool:
        state, origin = trainer.state, run.origin
        assert origin is not None
        if state.step not in trace.states:
            leaves = contents.flatten(Capture(origin, strict=False).contents())
            leaves["position"] = state.epoch, state.batch, state.best and state.best["value"]
            trace.states[state.step] = {name + own: _note(value) for name, value in leaves.items()}
            hidden = _unsaved(trainer, origin)
            trace.unsaved[state.step] = {name: origin.hash_opaque(value) for name, value in hidden}
            trace.places[state.step] = state.epoch, state.batch
        return should_stop()

    def noting_batches() -> Any:
        window = next_window()
        trace.batches[trainer.state.step + 1] = content_hash(window.batches)
        return window

    run.should_stop, run.next_window = noting_state, noting_batches  # type: ignore[method-assign]
    trace.digest = trainer.fit().digest
    return trace


def _note(value: Any) -> str:
    return repr(value) if settings.is_scalar(value) else f"#{content_hash(value)}"


def _unsaved(trainer: Trainer, origin: Origin) -> Iterator[tuple[tuple[str, str], Any]]:
    """The places where state hides from a checkpoint, as ((kind, name), value)."""
    functions = []
    for name, value in vars(trainer).items():
        if name in transient_names(trainer):
            yield ("transient", f"self.{name}"), value
        elif origin.kind_of(value) is Kind.STATEFUL:
            for field, inner in getattr(value, "__dict__", {}).items():
                if settings.is_users(type(value)):
                    yield ("field", f"self.{name}.{field}"), inner
        functions.append(value)
    for module_name, module in list(sys.modules.items()):
        if not (getattr(module, "__file__", None) and settings.is_users_module(module_name)):
            continue
        members = dict(vars(module))
        for name, kind in vars(module).items():
            if isinstance(kind, type) and kind.__module__ == module_name:
                members |= {f"{name}.{key}": value for key, value in vars(kind).items()}
        for name, value in members.items():
            functions.append(value)
            if "__" not in name and not (callable(value) or isinstance(value, ModuleType)):
                yield ("global", f"{module_name}.{name}"), value
    for layer in trainer.model.modules():
        functions += [*vars(layer).values(), *layer._forward_hooks.values()]
    for function in (one for one in functions if isinstance(one, FunctionType)):
        for name, value in closure_of(function).items():
            if not callable(value):
                yield ("closure", f"{name} in {function.__qualname__}"), value
