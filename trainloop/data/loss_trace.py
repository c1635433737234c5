"""Follows a batch through one call of a loss, to the means and sums that the loss is made of."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from trainloop.data.batches import Path
from trainloop.data.weighing import IGNORED_LABEL, TESTS, Cut

# torch's functions, by their names without underscores at the ends.
_OF_CLASSES = ("cross_entropy", "nll_loss")
_FILLING = ("masked_fill", "where", "setitem")
_SELECTING = ("getitem", "masked_select")
_DIVIDING = ("div", "idiv", "truediv", "itruediv", "divide", "true_divide")
_MULTIPLYING = ("mul", "rmul", "imul")
_SPLITTING = ("unbind", "split", "chunk", "select")
# These take only a shape, a type or a device from their other tensors.
_CONVERTING = ("to", "type_as", "expand_as", "view_as", "reshape_as")
# Terms are followed through a stack of losses, and not through a layer's activations.
_MAX_TERMS = 64


class Origin(NamedTuple):
    """How a tensor was computed from the batch alone."""

    paths: frozenset[Path] = frozenset()
    # Comparisons with a number, as `(path, test, number)`.
    tests: frozenset[tuple[Path, str, int]] = frozenset()
    cuts: frozenset[Cut] = frozenset()
    # Each mask that was applied, with the values that it filled in. A selection fills in None.
    masks: frozenset[tuple["Origin", frozenset[float] | None]] = frozenset()
    # Whether it is of one sample or one place alone, as inside a loop.
    is_part: bool = False


class Term(NamedTuple):
    """One reduction to a single number."""

    # "classes" is the mean of torch's cross-entropy, and "counted" one by a number from the batch.
    # "shaped" is a mean by a tensor's size. "sum" is that of one of torch's losses.
    kind: str
    divisor: float = 0
    # Where the labels or the divisor came from.
    origin: Origin | None = None
    ignored: int | None = None
    class_weights: tuple[float, ...] | None = None


class _Output(NamedTuple):
    """A tensor in which the model has met the batch."""

    terms: frozenset[Term] = frozenset()
    # The mask that has selected its rows, and their number.
    selection: tuple[Origin, int] | None = None


class LossTrace(TorchFunctionMode):
    """Sees each call of torch's. What owes nothing to the batch, as an L2 term, gets no note."""

    def __init__(self, tensors: dict[Path, Tensor], samples: int) -> None:
        super().__init__()
        self._samples = samples
        self._notes: Any = WeakIdKeyDictionary()
        # The numbers that were read from tensors of the batch's.
        self._numbers: dict[float, Origin] = {}
        for path, tensor in tensors.items():
            self._notes[tensor] = Origin(frozenset([path]))

    def terms_of(self, loss: Tensor) -> frozenset[Term]:
        return getattr(self._notes.get(loss), "terms", frozenset())

    def _origin_of(self, value: Any) -> Origin | None:
        note = self._notes.get(value) if isinstance(value, Tensor) else None
        return note if isinstance(note, Origin) else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "").strip("_")
        values = tree_leaves([args[:1]] if name in _CONVERTING else [args, kwargs])
        tensors = [one for one in values if isinstance(one, Tensor)]
        notes = [self._notes.get(one) for one in tensors]
        if not any(note is not None for note in notes):
            return result
        if name in ("item", "int", "float") and not isinstance(result, Tensor):
            if isinstance(notes[0], Origin):
                self._numbers[result] = notes[0]
            return result
        has_weights = any(
            isinstance(note, _Output) or (note is None and one.is_floating_point() and one.ndim)
            for one, note in zip(tensors, notes, strict=True)
        )
        for output in [args[0]] if name == "setitem" else tree_leaves(result):
            if not isinstance(output, Tensor):
                continue
            if has_weights:
                self._notes[output] = self._output(name, args, kwargs, tensors, output)
            else:
                self._notes[output] = self._origin(name, args, values, tensors)
        return result

    # Labels and masks.

    def _origin(self, name: str, args: Any, values: list[Any], tensors: list[Tensor]) -> Origin:
        origin = _joined(filter(None, map(self._origin_of, tensors)))
        if name in TESTS and type(values[-1]) is int:
            origin = _joined([origin, _tested(origin, name, values[-1])])
        elif name == "bool" and not origin.tests:
            origin = _joined([origin, _tested(origin, "ne", 0)])
        if (mask := self._mask_in(name, args, tensors)) is not None:
            fills = None
            if name in _FILLING:
                constants = (one for one in tensors if one.numel() and one.min() == one.max())
                numbers = [one for one in values if type(one) is int]
                fills = frozenset([*numbers, *(one.min().item() for one in constants)])
            origin = origin._replace(masks=origin.masks | {(mask, fills)})
        if name == "getitem":
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            origin = origin._replace(cuts=origin.cuts | _cuts_in(index, args[0].ndim))
            return origin._replace(is_part=origin.is_part or int in map(type, index))
        return origin._replace(is_part=True) if name in _SPLITTING else origin

    def _mask_in(self, name: str, args: Any, tensors: list[Tensor]) -> Origin | None:
        """The origin of the mask that this call applies. It is empty if that is not the batch."""
        if name == "pack_padded_sequence":
            return self._origin_of(args[1]) or Origin()
        others = tensors if name == "where" else tensors[1:]
        masks = [one for one in others if one.dtype is torch.bool]
        if masks and name in (*_FILLING, *_SELECTING):
            return self._origin_of(masks[0]) or Origin()
        return None

    # The model's outputs, on their way to the loss.

    def _output(
        self, name: str, args: Any, options: dict[str, Any], tensors: list[Tensor], output: Tensor
    ) -> _Output:
        inputs = [note for one in tensors if isinstance(note := self._notes.get(one), _Output)]
        terms = frozenset[Term]().union(*(one.terms for one in inputs))
        selection = next((one.selection for one in inputs if one.selection), None)
        if options.get("reduction", "none") != "none" and len(tensors) > 1:
            return _Output(frozenset([self._loss_term(name, tensors[1], options, selection)]))
        own = self._own_term(name, args, selection, terms) if output.ndim == 0 else None
        # A second division is a mere factor, unless it is the first by a number from the batch.
        replaced = {"sum", "shaped"} if own and own.kind == "counted" else {"sum"}
        if own and all(term.kind in replaced for term in terms):
            return _Output(frozenset([own]))
        if name not in _FILLING and (mask := self._mask_in(name, args, tensors)) is not None:
            selection = mask, len(output)
        elif selection and output.shape[:1] != (selection[1],):
            selection = None
        return _Output(terms if output.numel() <= _MAX_TERMS else frozenset(), selection)

    def _loss_term(
        self, name: str, target: Tensor, options: dict[str, Any], selection: Any
    ) -> Term:
        """For one of torch's losses, which are the functions that take a `reduction`."""
        origin = self._origin_of(target)
        if options["reduction"] == "sum":
            return Term("sum")
        if name == "ctc_loss":  # its mean is over the samples, whatever their lengths
            return Term("shaped", self._samples)
        if name in _OF_CLASSES and not target.is_floating_point():
            ignored, weights = options.get("ignore_index", IGNORED_LABEL), options.get("weight")
            listed = None if weights is None else tuple(weights.tolist())
            return Term("classes", int((target != ignored).sum()), origin, ignored, listed)
        if selection:
            return Term("counted", selection[1], selection[0])
        return Term("shaped", len(target) if target.ndim else 1, origin)

    def _own_term(self, name: str, args: Any, selection: Any, terms: Any) -> Term | None:
        """For a mean that the user's code takes of a tensor, or of a sum."""
        if name == "mean" and args and args[0].ndim:
            if selection:
                return Term("counted", selection[1], selection[0])
            return Term("shaped", args[0].numel())
        if len(args) != 2:
            return None
        if name in _MULTIPLYING and terms and type(args[1]) is float and args[1] > 0:
            divisor = round(1 / args[1], 6)  # `total * (1 / len(batch))`, as opposed to a factor
            is_size = divisor == self._samples or (divisor > 2 and divisor % self._samples == 0)
            return Term("shaped", divisor) if is_size else None
        if name not in _DIVIDING:
            return None
        is_number = not isinstance(args[1], Tensor)
        origin = self._numbers.get(args[1]) if is_number else self._origin_of(args[1])
        return Term("counted" if origin else "shaped", float(args[1]), origin)


def _joined(origins: Iterable[Origin]) -> Origin:
    *sets, are_parts = zip(*origins, strict=True)
    paths, tests, cuts, masks = (frozenset().union(*one) for one in sets)
    return Origin(paths, tests, cuts, masks, any(are_parts))


def _tested(origin: Origin, test: str, number: int) -> Origin:
    return Origin(tests=frozenset((path, test, number) for path in origin.paths))


def _cuts_in(index: tuple[Any, ...], dimensions: int) -> set[Cut]:
    """The slices that drop entries at an end, as `[:, 1:]` does."""
    cuts = set()
    for place, part in enumerate(index):
        is_after_ellipsis = any(one is Ellipsis for one in index[:place])
        axis = place - (len(index) if is_after_ellipsis else dimensions)
        if isinstance(part, slice) and part.step is None:
            start = part.start if type(part.start) is int else 0
            stop = part.stop if type(part.stop) is int and part.stop < 0 else None
            if start or stop:
                cuts.add((axis, start, stop))
    return cuts
