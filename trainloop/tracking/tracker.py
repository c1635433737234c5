"""What the rest of trainloop asks about the state in the user's objects."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from trainloop.config import TrainConfig
from trainloop.rng import RngStreams
from trainloop.state import RunState
from trainloop.tracking.baseline import Baseline
from trainloop.tracking.capture import Capture
from trainloop.tracking.captured import Captured, join
from trainloop.tracking.restore import Restore

_UNTRACKED_TYPES = (TrainConfig, RunState, RngStreams, logging.Logger)
# Each call notes its padding and truncation on these, but no later call depends on that.
_TOKENIZERS = {"PreTrainedTokenizerBase", "ProcessorMixin"}


class Tracker:
    """Knows what the attributes of one object, its root, held at the start.

    The user's code builds the same objects in every process. So a checkpoint builds none: it names
    each by its path from the root, such as `trainer.ema.module`, and holds what to put into it.
    `capture` gives the weights, the optimizers' state, and any other attribute that has changed
    since the start. It refuses by its path a change that could not come back. `restore` fills the
    objects in place, so that all references between them stay as they are.

    Args:
        root: The Trainer, seen only as attributes. Those in its `transient` are passed over.
        generators: The run's named generators, which are saved too.
        device: Where restored tensors go that were on a device.
        left_out: The names of more attributes to pass over.
        is_ignored: True for an object to pass over, wherever it is.
    """

    def __init__(
        self,
        root: object,
        generators: dict[str, torch.Generator],
        device: torch.device,
        left_out: Collection[str],
        is_ignored: Callable[[Any], bool],
    ) -> None:
        self.device = device
        self.transient = _transient_names(root)
        paths = [_path_of(name) for name in (*left_out, *self.transient)]
        self.baseline = Baseline(
            root, generators, paths, lambda value: _is_untracked(value) or is_ignored(value)
        )

    @property
    def settings(self) -> dict[str, Any]:
        """The starting values and classes that a resume compares, by path."""
        return self.baseline.settings

    @property
    def origin(self) -> dict[str, str]:
        """Hashes of the user's code and of the initial weights."""
        return self.baseline.origin

    def is_left_out(self, path: str) -> bool:
        return self.baseline.is_left_out(path)

    def capture(
        self,
        *,
        strict: bool,
        save_frozen: bool = True,
        with_weights: bool = True,
        copy_attributes: bool = False,
    ) -> Captured:
        """This process's state. It refers to the live tensors, so copy it before training goes on.

        Args:
            strict: Refuse what cannot be saved. Otherwise it is passed over.
            save_frozen: False gives only the hash of a frozen weight that is as it started.
            with_weights: False leaves out weights and optimizers, which all processes share.
            copy_attributes: Copy everything except weights and optimizers to the host.
        """
        capture = Capture(self.baseline, strict=strict, copies=copy_attributes)
        captured = Captured(processes=[capture.own])
        if with_weights:
            captured.weights = capture.weights(save_frozen=save_frozen)
            captured.optimizers = capture.optimizers()
        return captured

    def restore(self, captured: Captured, own: dict[str, Any], changed: Mapping[str, Any]) -> None:
        """Put back a captured state, with `own` as this process's entry.

        `changed` has the old values of the settings that were allowed to change. Those keep the
        values that they have now.
        """
        Restore(self.baseline, self.device, changed).apply(captured, own)

    def bookmark(self) -> Callable[[], None]:
        """A function that puts the attributes back as they are now, but no weight or optimizer."""
        own = Capture(self.baseline, strict=False, copies=True).own
        return lambda: self.restore(Captured(), own, changed={})

    @contextmanager
    def swapped_in(
        self, other: Captured, own: dict[str, Any], changed: Mapping[str, Any]
    ) -> Iterator[None]:
        """Take on other weights and attributes for a while. Optimizers and schedulers stay."""
        capture = Capture(self.baseline, strict=False, copies=True)
        present = Captured(weights=capture.weights(copies=True))
        try:
            Restore(self.baseline, self.device, changed, to_train=False).apply(other, own)
            yield
        finally:
            Restore(self.baseline, self.device, to_train=False).apply(present, capture.own)


def _transient_names(root: object) -> set[str]:
    """A subclass's `transient` adds to those of its bases."""
    names: set[str] = set()
    for owner in (root, *type(root).__mro__):
        listed = vars(owner).get("transient", ())
        names.update([listed] if isinstance(listed, str) else listed)
    return names


def _path_of(dotted_name: str) -> str:
    attribute, dot, rest = dotted_name.partition(".")
    return join("trainer", attribute) + dot + rest


def _is_untracked(value: Any) -> bool:
    is_tokenizer = any(kind.__name__ in _TOKENIZERS for kind in type(value).__mro__)
    return is_tokenizer or isinstance(value, _UNTRACKED_TYPES)
