"""Finds out what a loss divides by, by following a batch's tensors through one call of it.

No class's name tells that: BartForCausalLM shifts no labels, Llava does, and Segformer ignores 255.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from trainloop.data import weighing
from trainloop.data.batches import Path, count_samples, tensors_in
from trainloop.data.weighing import IGNORED_LABEL, Labels, Weighing

# torch's functions, by their names without underscores at the ends.
_OF_CLASSES = ("cross_entropy", "nll_loss")
_MASKING = ("masked_fill", "where", "setitem", "getitem", "masked_select")
_DIVIDING = ("div", "truediv", "divide", "true_divide")
_KEEPING_A_SUM = ("add", "radd", "iadd", "sub", "float", "to", "clone", "squeeze")


class Finding(NamedTuple):
    """What one batch has shown."""

    weighing: Weighing
    # The loss counts some of the batch's tokens, and nothing that the batch holds says which.
    is_unexplained: bool = False


class _Origin(NamedTuple):
    """How a tensor came from the batch, without the model."""

    paths: frozenset[Path] = frozenset()
    # Comparisons with a number, as `(path, number, is_equality)`.
    tests: frozenset[tuple[Path, int, bool]] = frozenset()
    # Comparisons that have masked it, as `(path, number, fill)`. A selection's fill is None.
    masks: frozenset[tuple[Path, int, int | None]] = frozenset()


class _LossCall(NamedTuple):
    """A call of one of torch's losses, which are the functions that take a `reduction`."""

    name: str
    target: Tensor
    reduction: str
    ignored: int
    class_weights: Tensor | None


def has_tokens(batch: Any) -> bool:
    """Whether it has whole numbers by the sample and the place, as tokens and pixels' classes."""
    return any(map(_is_of_tokens, tensors_in(batch).values()))


def _is_of_tokens(tensor: Tensor) -> bool:
    return tensor.ndim > 1 and not tensor.is_floating_point()


def measure(compute_loss: Callable[[Any], Tensor], batch: Any, loss_fn: Any) -> Finding | None:
    """None if the batch has no label that counts, and so shows nothing. It may be changed."""
    trace = _Trace(batch)
    with torch.compiler.set_stance("force_eager"), trace:
        loss = compute_loss(batch)
    if trace.is_sum(loss):
        return Finding(Weighing(is_sum=True))

    of_classes = [call for call in trace.losses if _takes_class_numbers(call)]
    means = [call for call in of_classes if call.reduction == "mean"]
    # Where there are several terms, no weight fits all. The one with the most labels decides.
    main = max(means or of_classes, key=lambda call: call.target.numel(), default=None)
    if main and not weighing.count(main.target, main.ignored, False, None):
        return None
    found = None if means else _from_division(trace, loss, main)
    if found is None and main:
        return _from_classes(trace, main, loss_fn)
    return Finding(found or _from_other_losses(trace) or Weighing(is_sum=False))


def _takes_class_numbers(call: _LossCall) -> bool:
    return call.name in _OF_CLASSES and not call.target.is_floating_point()


def _from_classes(trace: "_Trace", call: _LossCall, loss_fn: Any) -> Finding:
    target, origin = call.target, trace.origin_of(call.target)
    is_counted = target != call.ignored
    labels = trace.find_labels(int(is_counted.sum()), _suspects(origin, call.ignored), is_counted)
    if labels is None:
        is_even = bool(is_counted.all()) and target.numel() % trace.samples == 0
        is_of_tokens = any(_is_of_tokens(trace.tensors[path]) for path in origin.paths)
        is_unexplained = call.reduction == "mean" and is_of_tokens and not is_even
        return Finding(Weighing(counts_samples=is_even), is_unexplained)
    if call.class_weights is not None and call.reduction == "mean":
        labels["class_weights"] = call.class_weights.tolist()
    # The usual rule reads the options of `loss_fn` at each step, and so follows changes to them.
    ignored, weights = weighing.options_of(loss_fn)
    usual = Labels(
        path=list(trace.usual_path or ()),
        ignored=ignored,
        skips_first=False,
        class_weights=None if weights is None else weights.tolist(),
    )
    is_usual = trace.usual_path is not None and labels == usual
    return Finding(Weighing(is_sum=False) if is_usual else Weighing(labels=labels))


def _suspects(origin: _Origin, ignored: int | None) -> list[tuple[Path, int | None]]:
    """The masks come first, since in this batch they may happen to hide nothing."""
    masks = {(path, number) for path, number, fill in origin.masks if fill in (None, ignored)}
    return [*sorted(masks, key=str), *((path, ignored) for path in sorted(origin.paths, key=str))]


def _from_division(trace: "_Trace", loss: Tensor, main: _LossCall | None) -> Weighing | None:
    """For a loss that takes its own mean, as `(losses * mask).sum() / mask.sum()` does."""
    divisors = [divisor for quotient, divisor in trace.divisions if quotient.item() == loss.item()]
    if not divisors:
        return None
    divisor, origin = float(divisors[0]), trace.origin_of(divisors[0])
    unequal = {(path, number) for path, number, is_equality in origin.tests if not is_equality}
    suspects: list[Any] = sorted(unequal, key=str) + [(p, 0) for p in sorted(origin.paths, key=str)]
    if not suspects and divisor == trace.samples:
        return Weighing(counts_samples=True)
    if not suspects and main:
        suspects = _suspects(trace.origin_of(main.target), main.ignored)
    # A divisor may have had a tiny number added, against a division by zero.
    is_counted = main.target != main.ignored if main else None
    if labels := trace.find_labels(round(divisor), suspects, is_counted):
        return Weighing(labels=labels)
    return Weighing(counts_samples=True) if divisor % trace.samples == 0 else None


def _from_other_losses(trace: "_Trace") -> Weighing | None:
    for call in trace.losses:
        if call.name == "ctc_loss":  # its mean is over the samples, whatever their lengths
            return Weighing(counts_samples=True)
        rows = len(call.target) if call.target.ndim else 1
        if call.reduction == "mean" and rows != trace.samples:  # such as the nodes of graphs
            suspects = _suspects(trace.origin_of(call.target), ignored=None)
            if labels := trace.find_labels(rows, suspects, None):
                return Weighing(labels=labels)
    # A fused loss shows nothing. But labels that repeat the inputs are worth predicting only ahead.
    labels_path, inputs = ("labels",), trace.tensors.get(("input_ids",))
    if trace.usual_path == labels_path and inputs is not None and _is_of_tokens(inputs):
        given = trace.tensors[labels_path]
        if given.shape == inputs.shape and ((given == inputs) | (given == IGNORED_LABEL)).all():
            return Weighing(labels=_labels(labels_path, IGNORED_LABEL, skips_first=True))
    return None


def _labels(path: Path, ignored: int | None, skips_first: bool) -> Labels:
    return Labels(path=list(path), ignored=ignored, skips_first=skips_first, class_weights=None)


class _Trace(TorchFunctionMode):
    """Notes the calls of torch's losses, the divisions, and which tensors come from the batch."""

    def __init__(self, batch: Any) -> None:
        super().__init__()
        found, usual = tensors_in(batch), weighing.usual_labels(batch)
        self.samples = max(1, count_samples(batch))
        self.usual_path = next((p for p in reversed(found) if found[p] is usual), None)
        # Copies, since the loss may edit its labels in place.
        self.tensors = {path: tensor.clone() for path, tensor in found.items()}
        self.losses: list[_LossCall] = []
        self.divisions: list[tuple[Tensor, Tensor | float]] = []
        self._sums: Any = WeakIdKeyDictionary()
        self._origins: Any = WeakIdKeyDictionary()
        for path, tensor in found.items():
            tests = [(path, 0, False)] if tensor.dtype is torch.bool else []
            self._origins[tensor] = _Origin(frozenset([path]), frozenset(tests))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "").strip("_")
        output = args[0] if name == "setitem" else result
        values = tree_leaves([args, kwargs])
        tensors = [one for one in values if isinstance(one, Tensor)]
        if "reduction" in kwargs and len(tensors) > 1:
            self._note_loss(name, tensors[1], kwargs, result)
        elif isinstance(output, Tensor) and output.numel() == 1 and tensors:
            self._note_number(name, args, output)
        self._follow(name, values, tensors, tree_leaves(output))
        return result

    def _note_loss(self, name: str, target: Tensor, options: dict[str, Any], result: Any) -> None:
        ignored, weights = options.get("ignore_index", IGNORED_LABEL), options.get("weight")
        self.losses.append(_LossCall(name, target, options["reduction"], ignored, weights))
        if options["reduction"] == "sum":
            self._sums[result] = True

    def _note_number(self, name: str, args: Any, result: Tensor) -> None:
        if name in _KEEPING_A_SUM and any(isinstance(a, Tensor) and a in self._sums for a in args):
            self._sums[result] = True
            return
        self._sums.pop(result, None)  # it may have been divided in place
        if name == "mean" and args:
            self.divisions.append((result, args[0].numel()))
        elif name.removeprefix("i") in _DIVIDING and len(args) == 2:
            self.divisions.append((result, args[1]))

    def _follow(self, name: str, values: list[Any], tensors: list[Tensor], outputs: Any) -> None:
        origins = [self._origins[one] for one in tensors if one in self._origins]
        # Whatever a weight has entered is the model's, and says nothing about the labels.
        if not origins or any(t.is_floating_point() and t not in self._origins for t in tensors):
            return
        paths, tests, masks = (frozenset().union(*parts) for parts in zip(*origins, strict=True))
        number = values[-1] if type(values[-1]) is int else None
        if name in ("eq", "ne") and number is not None:
            tests = frozenset((path, number, name == "eq") for path in paths)
        elif name == "bool" and not tests:
            tests = frozenset((path, 0, False) for path in paths)
        elif name in _MASKING and any(one.dtype is torch.bool for one in tensors):
            fills = [one for one in values if type(one) is int]
            fill = fills[-1] if fills and name != "getitem" else None
            masks |= {(path, tested, fill) for path, tested, _ in tests}
        for output in outputs:
            if isinstance(output, Tensor):
                self._origins[output] = _Origin(paths, tests, masks)

    def origin_of(self, value: Any) -> _Origin:
        return self._origins.get(value, _Origin()) if isinstance(value, Tensor) else _Origin()

    def is_sum(self, loss: Tensor) -> bool:
        return loss in self._sums and all(call.reduction == "sum" for call in self.losses)

    def find_labels(
        self, total: int, suspects: Iterable[tuple[Path, int | None]], is_counted: Tensor | None
    ) -> Labels | None:
        """The first suspect of which `total` entries count, with or without each first one."""
        for path, ignored in suspects:
            tensor = self.tensors[path]
            for skips_first in _shifts(tensor, ignored, is_counted):
                if tensor.ndim and weighing.count(tensor, ignored, skips_first, None) == total:
                    return _labels(path, ignored, skips_first)
        return None


def _shifts(labels: Tensor, ignored: int | None, is_counted: Tensor | None) -> tuple[bool, ...]:
    """The likelier first. Both give one count where each first label is ignored, as a prompt is."""
    if labels.ndim < 2 or ignored is None:
        return (False,)
    own = (labels != ignored).flatten().cpu()
    is_in_place = is_counted is None or own.equal(is_counted.flatten().cpu())
    return (False, True) if is_in_place else (True, False)
