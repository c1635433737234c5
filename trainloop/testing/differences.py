"""Finds the first thing that differs between two runs, and says what to do about it."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

SHORT_EPOCH_STEPS = 3
_REMEDIES = {
    "transient": "{} changes during training and is listed in `transient`. Take it off that list.",
    "field": "{} changes during training and is not restored. Add it to that object's state_dict.",
    "global": "The variable {} changes during training, and is no plain data. Keep a "
    "number or a tensor in its place, or keep it on the Trainer (self.name).",
}


@dataclass
class Trace:
    """What one process saw, by step."""

    # The hash of the batches that led to the step.
    batches: dict[int, str] = field(default_factory=dict)
    # Each saved value by its path: a scalar as text, and any other as "#" and its hash.
    states: dict[int, dict[str, str]] = field(default_factory=dict)
    # The hash of each value that no checkpoint holds, by its kind and name.
    unsaved: dict[int, dict[tuple[str, str], str]] = field(default_factory=dict)
    # The epoch and the batch.
    places: dict[int, tuple[int, int]] = field(default_factory=dict)
    # What metrics.jsonl holds by the end, apart from clock readings.
    rows: list[dict[str, Any]] = field(default_factory=list)
    digest: str | None = None
    # Whether `build` has seeded torch.
    was_seeded: bool = False
    # The run's notes on why another number of processes gives other bits.
    limits: list[str] = field(default_factory=list)


class Difference(NamedTuple):
    """The first step at which two runs differ, and in what."""

    step: int
    what: str


def first_difference(reference: list[Trace], other: list[Trace]) -> Difference | None:
    """`other` may cover only a stretch of the reference's steps."""
    pairs = list(zip(reference, other, strict=True))
    for step in other[0].states:
        if step not in reference[0].states:
            return Difference(step, "the run's length")
        was_trained = step in other[0].batches  # a stretch's first step is only restored
        if was_trained and any(a.batches[step] != b.batches[step] for a, b in pairs):
            return Difference(step, "the batch")
        compared = [(a.states[step], b.states[step]) for a, b in pairs]
        if was_trained:
            compared.insert(0, (_logged_at(step, reference[0]), _logged_at(step, other[0])))
        for expected, found in compared:
            if what := _first_unequal(expected, found):
                return Difference(step, what)
    return None


def first_logged_difference(reference: Trace, other: Trace) -> Difference | None:
    for step in reference.states:
        if what := _first_unequal(_logged_at(step, reference), _logged_at(step, other)):
            return Difference(step, what)
    return None


def _logged_at(step: int, trace: Trace) -> dict[str, Any]:
    return {name: value for row in trace.rows if row["step"] == step for name, value in row.items()}


def _first_unequal(expected: dict[str, Any], found: dict[str, Any]) -> str | None:
    for name in expected | found:
        old, new = expected.get(name), found.get(name)
        if old != new:
            what = {"lr": "the learning rate", "loss": "the loss"}.get(name, name)
            is_hash = str(old).startswith("#")
            return what if is_hash else f"{what} ({old}, then {new})"
    return None


def explain_unrepeatable(difference: Difference, was_seeded: bool) -> str:
    cause = "Look for the clock, OS entropy, an unseeded generator or the order of a set"
    if difference.step == 0 and was_seeded:
        remedy = f"seed_everything was called. {cause}, or a library that takes its own seed."
    elif difference.step == 0:
        remedy = "Call seed_everything before building the model."
    elif difference.what == "the batch":
        remedy = f"{cause} in the dataset, sampler or collate function."
    else:
        remedy = f"{cause} in the model or the step, and keep train.deterministic on."
    return (
        "Not repeatable even without a resume: two uninterrupted runs differ at step "
        f"{difference.step}, first in {difference.what}.\n{remedy}"
    )


def explain_moved(difference: Difference, route: str) -> str:
    return (
        f"The run resumes exactly on the same number of processes. Moved from {route}, it differs "
        f"at step {difference.step}, first in {difference.what}.\n"
        "Look for code that reads the rank or the number of processes."
    )


def explain_lost(
    difference: Difference, reference: list[Trace], stretches: list[list[Trace]]
) -> str:
    starts = [min(stretch[0].states) for stretch in stretches]
    # A suspect is an unsaved value that training had changed by the stop, and the resume lacked.
    suspects = {
        key: None
        for start, stretch in zip(starts, stretches, strict=True)
        for expected, resumed in zip(reference, stretch, strict=True)
        for key, value in expected.unsaved.get(start, {}).items()
        if value not in (expected.unsaved[0].get(key), resumed.unsaved[start].get(key))
    }
    remedies = [_REMEDIES[kind].format(name) for kind, name in suspects][:5]
    if not remedies and difference.what == "the batch":
        remedies = ["The data depends on something that is not saved, such as a file or a cache."]
    elif not remedies:
        remedies = [
            "Something changes where trainloop cannot see it, as in a file or in a library."
        ]
    headline = (
        f"Lost at the resume: continued from step {starts[-1]}, the run differs from an "
        f"uninterrupted one at step {difference.step}, first in {difference.what}."
    )
    return "\n".join([headline, *remedies])
