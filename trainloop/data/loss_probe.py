"""Finds out what a loss divides by, from a trace of one call of it.

No class's name tells that: BartForCausalLM shifts no labels, Llava does, and Segformer ignores 255.
The trace says which rules are possible, and the batch's own numbers only confirm one of them. So
the rule does not depend on whether this batch happens to have padding.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from trainloop.data import weighing
from trainloop.data.batches import Path, count_samples, tensors_in
from trainloop.data.loss_trace import LossTrace, Origin, Term
from trainloop.data.weighing import IGNORED_LABEL, SKIPPING_FIRST, Cut, Labels, Weighing

_OPPOSITES = {"eq": "ne", "ne": "eq", "gt": "le", "le": "gt", "lt": "ge", "ge": "lt"}
# A tensor of the batch, a test of its entries, and the number in that test.
_Suspect = tuple[Path, str, int]


class Finding(NamedTuple):
    """What one batch has shown."""

    weighing: Weighing
    # The loss counts some of the batch's tokens, and nothing that the batch holds says which.
    is_unexplained: bool = False


def has_tokens(batch: Any) -> bool:
    """Whether it has whole numbers by the sample and the place, as tokens and pixels' classes."""
    return any(map(_is_of_tokens, tensors_in(batch).values()))


def _is_of_tokens(tensor: Tensor) -> bool:
    return tensor.ndim > 1 and not tensor.is_floating_point()


def measure(compute_loss: Callable[[Any], Tensor], batch: Any, loss_fn: Any) -> Finding | None:
    """None if the batch has no label that counts, and so shows nothing. It may be changed."""
    seen, fallback = _Batch(batch, loss_fn), without_trace(batch)
    with LossTrace(tensors_in(batch), seen.samples) as trace:
        loss = compute_loss(batch)
    terms = sorted(trace.terms_of(loss), key=lambda term: (-term.divisor, term.kind))
    counted = [term for term in terms if term.kind in ("classes", "counted")]
    if counted:  # no weight fits several terms, so the one with the most labels decides
        return seen.explain(counted[0]) if round(counted[0].divisor, 3) else None
    if terms and all(term.kind == "sum" for term in terms):
        return Finding(Weighing(kind="sum"))
    if any(term.divisor == seen.samples for term in terms):
        return Finding(Weighing(kind="samples"))
    for term in terms:  # such as the nodes of graphs
        rows = [(path, "rows", 0) for path in _sorted(term.origin.paths if term.origin else ())]
        if labels := seen.confirm(term.divisor, rows, []):
            return Finding(Weighing(kind="labels", labels=labels))
    return Finding(fallback)


def without_trace(batch: Any) -> Weighing:
    """For a loss that shows nothing, as a fused one does.

    Labels that repeat the inputs would be trivial to predict in place, so they must be shifted.
    """
    found = tensors_in(batch)
    inputs, labels = found.get(("input_ids",)), found.get(("labels",))
    if inputs is None or labels is None or inputs.shape != labels.shape or inputs.ndim < 2:
        return Weighing(kind="usual")
    if not ((labels == inputs) | (labels == IGNORED_LABEL)).all():
        return Weighing(kind="usual")
    shifted = _labels((("labels",), "ne", IGNORED_LABEL), SKIPPING_FIRST)
    return Weighing(kind="labels", labels=shifted)


class _Batch:
    """The batch as it was before the loss, which may edit it."""

    def __init__(self, batch: Any, loss_fn: Any) -> None:
        found, usual = tensors_in(batch), weighing.usual_labels(batch)
        self.samples = max(1, count_samples(batch))
        self._tensors = {path: one.to("cpu", copy=True) for path, one in found.items()}
        self._usual_path = next((path for path in reversed(found) if found[path] is usual), None)
        self._ignored, self._class_weights = weighing.options_of(loss_fn)

    def explain(self, term: Term) -> Finding:
        origin = term.origin or Origin()
        if term.kind == "classes" and (origin.is_part or not origin.paths):
            is_by_sample = term.divisor == self.samples and not origin.is_part
            return Finding(Weighing(kind="samples" if is_by_sample else "usual"))

        suspects, cuts, is_masked = self._suspects(term, origin)
        labels = self.confirm(term.divisor, suspects, cuts)
        is_from_batch = all(mask.paths for mask, _ in origin.masks)  # and not drawn at random
        if labels is None and self._usual_path is not None and is_from_batch and origin.paths:
            usual = self._usual_path, "ne", self._ignored
            labels = self.confirm(term.divisor, [usual], [*cuts, SKIPPING_FIRST])
        of_tokens = [one for one in suspects if _is_of_tokens(self._tensors[one[0]])]
        if labels is None and not is_masked and of_tokens:  # labels that are resized, say
            labels = _labels(of_tokens[0], None)
        if labels is None:
            has_tokens = any(map(_is_of_tokens, self._tensors.values()))
            return Finding(Weighing(kind="usual"), is_unexplained=is_masked and has_tokens)

        if term.class_weights and not is_masked:
            labels["class_weights"] = list(term.class_weights)
        # The usual rule reads the options of `loss_fn` at each step, and so follows their changes.
        if labels == self._usual_rule():
            return Finding(Weighing(kind="usual"))
        return Finding(Weighing(kind="labels", labels=labels))

    def _usual_rule(self) -> Labels | None:
        if self._usual_path is None:
            return None
        rule = _labels((self._usual_path, "ne", self._ignored), None)
        if self._class_weights is not None:
            rule["class_weights"] = self._class_weights.tolist()
        return rule

    def _suspects(self, term: Term, origin: Origin) -> tuple[list[_Suspect], list[Cut], bool]:
        """What the term may count, how that may be cut, and whether a mask has had a say."""
        if term.kind == "counted":
            masks = [*_sorted(mask for mask, _ in origin.masks), origin]
        else:
            masks = [m for m, fills in origin.masks if fills is None or term.ignored in fills]
        suspects = [one for mask in masks for one in self._kept_by(mask)]
        if term.ignored is not None:
            # Beside a mask, the labels themselves count only if some of them are ignored.
            suspects += [
                (path, "ne", term.ignored)
                for path in _sorted(origin.paths)
                if not masks or (self._tensors[path] == term.ignored).any()
            ]
        return suspects, _sorted(origin.cuts), bool(masks)

    def _kept_by(self, mask: Origin) -> Iterator[_Suspect]:
        for path, test, number in _sorted(mask.tests):
            yield path, test, number
            yield path, _OPPOSITES[test], number
        for path in _sorted(mask.paths - {path for path, _, _ in mask.tests}):
            yield path, "sum", 0  # of a mask, of lengths or of the samples' own weights
            if not self._tensors[path].is_floating_point() and self._tensors[path].max() <= 1:
                yield path, "eq", 0

    def confirm(self, divisor: float, suspects: list[_Suspect], cuts: list[Cut]) -> Labels | None:
        """The first that gives the divisor, or else a part of it, as a mask that was expanded."""
        counts = []
        for suspect in suspects:
            tensor = self._tensors[suspect[0]]
            fitting = [cut for cut in cuts if -cut[0] <= tensor.ndim]
            for cut in [*fitting, None] if tensor.ndim else ():
                rule = _labels(suspect, cut)
                counts.append((rule, weighing.count(tensor, rule), tensor.ndim > 1))
        # A divisor may have had a tiny number added, against a division by zero.
        exact = (rule for rule, count, _ in counts if abs(count - divisor) < 1e-3)
        parts = (
            rule
            for rule, count, is_by_place in counts
            if is_by_place and rule["test"] != "rows" and count > 1 and round(divisor) % count == 0
        )
        return next(exact, None) or next(parts, None)


def _labels(suspect: _Suspect, cut: Cut | None) -> Labels:
    path, test, number = suspect
    listed = list(cut) if cut else None
    return Labels(path=list(path), test=test, number=number, cut=listed, class_weights=None)


def _sorted(values: Any) -> list[Any]:
    """A set's order differs between processes."""
    return sorted(values, key=str)
