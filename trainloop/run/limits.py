"""Says where a run's bits depend on its number of processes, which they otherwise do not."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from trainloop import sharded
from trainloop.checkpoint.folder import Checkpoint
from trainloop.config import TrainConfig
from trainloop.data.source import Source
from trainloop.parallel import processes
from trainloop.parallel.single import Parallel
from trainloop.reporting.console import say
from trainloop.run import resume
from trainloop.tracking import settings
from trainloop.tracking.nodes import Zone
from trainloop.tracking.optimizers import parameters_of
from trainloop.tracking.parts import Parts
from trainloop.tracking.side_effects import TO_NOTICE
from trainloop.tracking.tracker import Tracker

# The optimizers of torch's whose result for an element is known not to depend on the others.
_BY_ELEMENT = {
    *("Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "ASGD"),
    *("NAdam", "RAdam", "RMSprop", "Rprop", "SGD"),
}
LIMIT_NOTE = "Note: another number of processes gives other bits"
_NAMES_SHOWN = 3
_UNWATCHED = nullcontext()


class Limits:
    """Each is said once: in the opening lines, or else in the first steps, once it is measured.

    A run that has only ever had one process is told nothing.
    """

    def __init__(
        self,
        config: TrainConfig,
        parts: Parts,
        data: Source,
        parallel: Parallel,
        checkpoint: Checkpoint | None,
    ) -> None:
        self._config, self._parts, self._data, self._parallel = config, parts, data, parallel
        before = checkpoint.manifest["environment"]["processes"] if checkpoint else 1
        self._matter = max(before, processes.size()) > 1
        self._steps = 0
        self._said: set[str] = set()
        # The paths that a note has covered.
        self._named: set[str] = set()

    def _say(self, cause: str) -> None:
        if self._matter and cause not in self._said:
            self._said.add(cause)
            say(f"{LIMIT_NOTE}, since {cause}.")

    def say_known(self, has_custom_step: bool, saved: resume.Saved | None) -> None:
        for name in self._parallel.without_blocks:
            if name == "model":
                say(
                    "Note: the model has no list of blocks, so each pass gathers all its weights "
                    "at once. Name its blocks' classes in train.shard."
                )
        if not self._matter:
            return
        if not self._config.ordered_sums:
            self._say("train.ordered_sums is false")
        if layers := self._layers_with_statistics():
            self._named.update(layers)
            self._say(f"the running statistics of {_some(layers)} are the main process's")
        if has_custom_step:
            say(
                f"{LIMIT_NOTE} if train_step joins its batches, draws random numbers or calls "
                "backward itself."
            )
        if self._data.shards_itself:
            self._say("each process has its own shard of the data")
        for name in self._sensitive_optimizers():
            self._say(f"the arithmetic of {name} may depend on the size of a shard")
        if saved and saved.manifest["format"] > 1:
            self.note_own_state(saved.captured.processes)

    def _layers_with_statistics(self) -> list[str]:
        return [
            path
            for name, module in self._parts.modules.items()
            for path, layer in module.named_modules(prefix=name)
            if layer.training and getattr(layer, "track_running_stats", False)
        ]

    def _sensitive_optimizers(self) -> Iterator[str]:
        """A CPU kernel may round the last elements of a tensor otherwise than the rest."""
        for optimizer in self._parts.optimizers.values():
            cls, weights = type(optimizer), parameters_of(optimizer)
            shards = [one for one in weights if sharded.is_sharded(one) and one.requires_grad]
            on_cpu = [one for one in shards if one.is_cpu]
            if shards and not (cls.__name__ in _BY_ELEMENT and cls.__module__.startswith("torch.")):
                yield cls.__name__
            elif on_cpu and any(group.get("fused") for group in optimizer.param_groups):
                yield f"a fused {cls.__name__}"
            elif any(one.dtype is not torch.float32 for one in on_cpu):
                yield f"{cls.__name__} outside float32"

    def note_step(self) -> None:
        self._steps += 1
        if names := self._parallel.reached_twice:
            self._say(
                f"one batch gives {min(names)} several gradients, as reentrant checkpoints do"
            )
            names.clear()

    def watching_batch(self, tracker: Tracker) -> AbstractContextManager[None]:
        """Only in the second step, since libraries set themselves up in the first."""
        return self._watching(tracker) if self._matter and self._steps == 1 else _UNWATCHED

    @contextmanager
    def _watching(self, tracker: Tracker) -> Iterator[None]:
        self._parallel.release()
        before = tracker.bookmark(TO_NOTICE)
        yield
        self._parallel.release()
        # A weight that a hook computes anew for each pass, as pruning does, has a graph.
        changes = before.changes(spared=[Zone.GLOBALS])
        self._say_own(
            before.path_of(c.slot) for c in changes if not getattr(c.now, "grad_fn", None)
        )

    def note_own_state(self, entries: list[dict[str, Any]]) -> None:
        """`entries` are those of a checkpoint's processes."""
        self._say_own(resume.per_process_names([one["trainer"] for one in entries]))

    def _say_own(self, paths: Iterable[str]) -> None:
        new = [
            one for one in sorted(paths) if not any(settings.overlap(one, n) for n in self._named)
        ]
        if new:
            self._named.update(new)
            self._say(f"each process has its own {_some(new)}")


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more
