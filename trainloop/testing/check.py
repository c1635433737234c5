"""Trains straight through, trains again with stops, and compares the two."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from trainloop.errors import ResumeError
from trainloop.testing import differences, launcher
from trainloop.testing.differences import SHORT_EPOCH_STEPS, Difference, Trace

if TYPE_CHECKING:
    from trainloop.trainer import Trainer


class Inexact(AssertionError):
    """A run differs from an uninterrupted one. The message says where, and what to do."""


def assert_resumes_exactly(
    build: Callable[[], "Trainer"],
    *,
    stops: Sequence[int] | Literal["every"] | None = None,
    shorten: bool = True,
    fresh_processes: bool = True,
    processes: int = 1,
) -> str:
    """Raise an AssertionError that names the first difference, or return a table of the resumes.

    Args:
        build: Returns a new Trainer, which then trains in a scratch folder.
        stops: The steps to stop after. By default these are inside the first epoch, at its end
            and inside the second.
        shorten: Cut the run to two epochs of three steps. False runs the whole configuration.
        fresh_processes: Resume in a new process each time, which must be able to import `build`.
            False is much quicker, and blind to state in globals.
        processes: How many processes train together, as under torchrun. With several, the run
            is also stopped and continued on other numbers of them.
    """
    count = processes if fresh_processes or processes > 1 else None
    end = 2 * SHORT_EPOCH_STEPS if shorten else None
    with tempfile.TemporaryDirectory(prefix="trainloop-verify-") as scratch:

        def train(name: str, stop: int | None, count: int | None = count) -> list[Trace]:
            return launcher.run(build, Path(scratch, name), stop, shorten, count)

        reference = train("reference", end)
        places = reference[0].places
        steps = _steps_to_stop_at(stops, places)
        stretches: list[list[Trace]] = []
        for stop in (*steps, end):
            stretches.append(stretch := train("resumed", stop))
            difference = differences.first_difference(reference, stretch)
            if stop == end and difference is None:
                difference = _compare_ends(reference[0], stretch[0])
            if difference is None:
                continue
            again = differences.first_difference(reference, train("again", end))
            if again or len(stretches) == 1:
                raise Inexact(
                    differences.explain_unrepeatable(again or difference, reference[0].was_seeded)
                )
            raise Inexact(differences.explain_lost(difference, reference, stretches))
        moves = [_move(train, reference[0], steps, end, processes)] if processes > 1 else []

    lines = ["resumed at step   epoch   batch   ran to step   result"]
    for step, until in zip(steps, [*steps[1:], max(places)], strict=True):
        lines.append(f"{step:>15}{places[step][0]:>8}{places[step][1]:>8}{until:>14}   exact")
    return "\n".join([*lines, f"Both runs end on digest {reference[0].digest}.", *moves])


def _move(
    train: Callable[..., list[Trace]],
    reference: Trace,
    steps: list[int],
    end: int | None,
    count: int,
) -> str:
    """Begin on `count` processes, go on with one, and end on one fewer than at first."""
    stretches = [(steps[0], count), (end, 1)]
    if count > 2 and len(steps) > 1:
        stretches[1:] = [(steps[-1], 1), (end, count - 1)]
    route = " to ".join(str(one) for _, one in stretches)
    difference = None
    try:
        last = [train("moved", stop, one)[0] for stop, one in stretches][-1]
        difference = differences.first_logged_difference(reference, last)
        if (difference := difference or _compare_ends(reference, last)) is None:
            return f"Moved from {route} processes, the run ends on that digest too."
    except ResumeError:  # each process had state of its own
        if not reference.limits:
            raise
    if difference and not reference.limits:
        raise Inexact(differences.explain_moved(difference, route))
    return "\n".join([f"Moved from {route} processes, it does not, as it says:", *reference.limits])


def _steps_to_stop_at(
    stops: Sequence[int] | Literal["every"] | None, places: dict[int, tuple[int, int]]
) -> list[int]:
    last = max(places)
    if stops is None:
        epoch_ends = [step for step, (_, batch) in places.items() if step > 0 and batch == 0]
        middle = epoch_ends[0] if epoch_ends else last // 2
        stops = middle - 1, middle, middle + 1
    elif stops == "every":
        stops = range(last)
    elif late := [step for step in stops if int(step) >= last]:
        raise ValueError(f"cannot stop at step {late[0]} in a run of {last} steps")
    if steps := sorted(set(stops) & set(range(1, last))):
        return steps
    raise ValueError(f"there is no step to stop at in a run of {last} steps")


def _compare_ends(reference: Trace, resumed: Trace) -> Difference | None:
    for what, expected, found in (
        ("the run's length", max(reference.states), max(resumed.states)),
        ("metrics.jsonl", reference.rows, resumed.rows),
        ("the digest", reference.digest, resumed.digest),
    ):
        if expected != found:
            return Difference(max(resumed.states), what)
    return None
