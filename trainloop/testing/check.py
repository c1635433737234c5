"""Trains straight through, trains again with stops, and compares the two."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from trainloop.testing import compare, launch
from trainloop.testing.compare import SHORT_EPOCH_STEPS, Difference, Trace

if TYPE_CHECKING:
    from trainloop.trainer import Trainer


class Inexact(AssertionError):
    pass


def assert_resumes_exactly(
    build: Callable[[], "Trainer"],
    *,
    stops: Sequence[int] | Literal["every"] | None = None,
    shorten: bool = True,
    fresh_processes: bool = True,
    processes: int = 1,
) -> str:
    """Raise an AssertionError that names the first difference, or return a table of the resumes.

    `build` returns a new Trainer, which trains in a scratch folder. `shorten` cuts the run to two
    epochs of three steps. `stops` are the steps to stop after: by default inside the first
    epoch, at its end and inside the second. Without `fresh_processes` the check is much quicker,
    and blind to state in globals.
    """
    count = processes if fresh_processes or processes > 1 else None
    end = 2 * SHORT_EPOCH_STEPS if shorten else None
    with tempfile.TemporaryDirectory(prefix="trainloop-verify-") as scratch:

        def train(name: str, stop: int | None) -> list[Trace]:
            return launch.run(build, Path(scratch, name), stop, shorten, count)

        reference = train("reference", end)
        places = reference[0].places
        last = max(places)
        if stops not in (None, "every") and (late := [s for s in stops or () if int(s) >= last]):
            raise ValueError(f"cannot stop at step {late[0]} in a run of {last} steps")
        if stops is None:
            boundary = next((step for step in places if step and places[step][1] == 0), last // 2)
            stops = boundary - 1, boundary, boundary + 1
        steps = sorted(set(range(last) if stops == "every" else stops) & set(range(1, last)))
        if not steps:
            raise ValueError(f"there is no step to stop at in a run of {last} steps")

        stretches: list[list[Trace]] = []
        for stop in (*steps, end):
            stretches.append(stretch := train("resumed", stop))
            difference = compare.first_difference(reference, stretch)
            if stop == end and difference is None:
                difference = _compare_ends(reference[0], stretch[0])
            if difference is None:
                continue
            again = compare.first_difference(reference, train("again", end))
            if again or len(stretches) == 1:
                raise Inexact(compare.explain_unrepeatable(again or difference))
            raise Inexact(compare.explain_lost(difference, reference, stretches))

    lines = ["resumed at step   epoch   batch   ran to step   result"]
    for step, until in zip(steps, [*steps[1:], last], strict=True):
        lines.append(f"{step:>15}{places[step][0]:>8}{places[step][1]:>8}{until:>14}   exact")
    return "\n".join([*lines, f"Both runs end on digest {reference[0].digest}."])


def _compare_ends(reference: Trace, resumed: Trace) -> Difference | None:
    for what, expected, found in (
        ("the run's length", max(reference.states), max(resumed.states)),
        ("metrics.jsonl", reference.rows, resumed.rows),
        ("the digest", reference.digest, resumed.digest),
    ):
        if expected != found:
            return Difference(max(resumed.states), what)
    return None
