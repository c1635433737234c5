"""Finds the first thing that differs between two runs, and says what to do about it."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

SHORT_EPOCH_STEPS = 3
_REMEDIES = {
    "transient": "{} changes during training and is listed in `transient`. Take it off that list.",
    "field": "{} changes during training and is not restored. Add it to that object's state_dict.",
    "global": "The global {} changes during training. Keep it on the Trainer (self.name) instead.",
    "closure": "The closure variable {} changes during training. Keep it on the Trainer, or use "
    "self.state.rng.generator(name) for random numbers.",
}


@dataclass
class Trace:
    """One process's notes, by step."""

    batches: dict[int, str] = field(default_factory=dict)
    states: dict[int, dict[str, str]] = field(default_factory=dict)
    unsaved: dict[int, dict[tuple[str, str], str]] = field(default_factory=dict)
    places: dict[int, tuple[int, int]] = field(default_factory=dict)
    # What metrics.jsonl holds by the end, apart from clock readings.
    rows: list[dict[str, Any]] = field(default_factory=list)
    digest: str | None = None


class Difference(NamedTuple):
    step: int
    what: str


def first_difference(reference: list[Trace], other: list[Trace]) -> Difference | None:
    """`other` may cover only a stretch of the reference's steps."""
    pairs = list(zip(reference, other, strict=True))
    for step in other[0].states:
        if step not in reference[0].states:
            return Difference(step, "the run's length")
        if any(b.batches.get(step, a.batches.get(step)) != a.batches.get(step) for a, b in pairs):
            return Difference(step, "the batch")
        rows = [[row for row in one.rows if row["step"] == step] for one in pairs[0]]
        logged = [{name: value for row in own for name, value in row.items()} for own in rows]
        compared = [*([logged] if step in other[0].batches else [])]
        compared += [[a.states[step], b.states[step]] for a, b in pairs]
        for expected, found in compared:
            for name in expected | found:
                if (old := expected.get(name)) != (new := found.get(name)):
                    values = "" if str(old).startswith("#") else f" ({old}, then {new})"
                    what = {"lr": "the learning rate", "loss": "the loss"}.get(name, name)
                    return Difference(step, what + values)
    return None


def explain_unrepeatable(difference: Difference) -> str:
    cause = "Look for the clock, OS entropy, an unseeded generator or the order of a set"
    if difference.step == 0:
        remedy = "Call seed_everything before building the model."
    elif difference.what == "the batch":
        remedy = f"{cause} in the dataset, sampler or collate function."
    else:
        remedy = f"{cause} in the model or the step, and keep train.deterministic on."
    return (
        "Not repeatable even without a resume: two uninterrupted runs differ at step "
        f"{difference.step}, first in {difference.what}.\n{remedy}"
    )


def explain_lost(
    difference: Difference, reference: list[Trace], stretches: list[list[Trace]]
) -> str:
    starts = [min(stretch[0].states) for stretch in stretches]
    suspects = {
        key: None
        for start, stretch in zip(starts, stretches, strict=True)
        for expected, resumed in zip(reference, stretch, strict=True)
        for key, value in expected.unsaved.get(start, {}).items()
        if value not in (expected.unsaved[0].get(key), resumed.unsaved[start].get(key))
    }
    remedies = [_REMEDIES[kind].format(name) for kind, name in suspects][:5]
    if not remedies and difference.what == "the batch":
        remedies = ["The data depends on something that is not saved. Set it in on_epoch_end."]
    elif not remedies:
        remedies = ["Something changes outside the Trainer. Keep it on the Trainer (self.name)."]
    headline = (
        f"Lost at the resume: continued from step {starts[-1]}, the run differs from an "
        f"uninterrupted one at step {difference.step}, first in {difference.what}."
    )
    return "\n".join([headline, *remedies])
