"""Kills a command-line run with workers at random moments, then compares it with a calm one.

python tests/benchmarks/soak.py --kills 200
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

RECIPE = Path(__file__).parents[2] / "recipes/pretrain_gpt.yaml"
STEPS_PER_KILL = 30
SMALL = [
    *("model.layers=1", "model.width=32", "data.context=32", "loader.num_workers=2"),
    *("loader.batch_size=64", "train.save_every_steps=7", "train.keep_last=2"),
    *("train.log_every_steps=1", "train.eval_every_steps=100"),
]


def launch(folder, steps):
    settings = [*SMALL, f"train.max_steps={steps}", f"train.checkpoint_dir={folder}"]
    return subprocess.Popen(
        [sys.executable, "-m", "trainloop", RECIPE, *settings],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def finish(folder, steps):
    job = launch(folder, steps)
    job.communicate()
    assert job.returncode == 0
    digest = json.loads((folder / "latest/manifest.json").read_text())["digest"]
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return digest, [{k: v for k, v in row.items() if not k.startswith("time/")} for row in rows]


def soak(scratch, kills, seed=0):
    """Returns the results of both runs, and the step from which each launch continued."""
    chooser, steps = random.Random(seed), STEPS_PER_KILL * kills + 100
    reference = finish(scratch / "reference", steps)
    rows = map(json.loads, (scratch / "reference/metrics.jsonl").read_text().splitlines())
    speeds = sorted(row["time/steps_per_second"] for row in rows if "lr" in row)
    window = STEPS_PER_KILL / speeds[len(speeds) // 2]
    outcomes, starts = Counter(), []
    for _ in range(kills):
        job = launch(scratch / "killed", steps)
        # Timed from the opening line, or nearly every kill would land in `import torch`.
        words = job.stdout.readline().split()
        assert words[0] in ("Starting", "Continuing"), words
        starts.append(int(words[5]) if words[0] == "Continuing" else 0)
        time.sleep(chooser.uniform(0, window))
        number = chooser.choice([signal.SIGKILL, signal.SIGTERM])
        os.killpg(job.pid, number)
        job.communicate()
        assert job.returncode == (75 if number == signal.SIGTERM else -number), job.returncode
        outcomes[number.name] += 1
    print(f"{steps} steps, killed {dict(outcomes)}, the last time after step {starts[-1]}")
    return reference, finish(scratch / "killed", steps), starts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    with tempfile.TemporaryDirectory() as scratch:
        reference, killed, _ = soak(Path(scratch), parser.parse_args().kills)
    print(f"digests {reference[0]} and {killed[0]}, equal logs: {reference[1] == killed[1]}")
    sys.exit(reference != killed)
