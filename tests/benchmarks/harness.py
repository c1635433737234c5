"""What the benchmarks share. Each includes a control, so that drift in the harness shows."""

import contextlib
import io
import logging
import os
import statistics
import tempfile
import time
import warnings
from pathlib import Path

ROOT = Path(__file__).parents[2]


@contextlib.contextmanager
def scratch():
    """A quiet, empty working folder. It lies under TMPDIR, which should be a real disk."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        with contextlib.redirect_stdout(io.StringIO()):
            yield
        os.sync()


def timed(function, *args, **kwargs):
    start = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - start


def interleave(contenders, rounds):
    """Each round runs every contender once, starting with another one each time."""
    names, results = list(contenders), {name: [] for name in contenders}
    for number in range(rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            with scratch():
                results[name].append(contenders[name]())
    return results


def report(title, results, unit="s", scale=1):
    """Prints medians with their range, and returns the medians."""
    print(f"\n{title}")
    medians = {name: statistics.median(values) for name, values in results.items()}
    for name, values in results.items():
        low, middle, high = (scale * value for value in (min(values), medians[name], max(values)))
        print(f"  {name:<36}{middle:>10.4g} {unit}  ({low:.4g} to {high:.4g})", flush=True)
    return medians
