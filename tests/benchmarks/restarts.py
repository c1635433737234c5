"""Twenty torchrun jobs in a row. In every other one, a process is killed at a random moment.

python tests/benchmarks/restarts.py
"""

import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

from harness import ROOT, scratch

RUNS = 20
COMMAND = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "-m", "trainloop"]
COMMAND += [ROOT / "recipes/gan.yaml", "loader.dataset.size=10_240", "train.epochs=3"]


def run(chooser, kill):
    # Without a kill no restart is allowed, so an abort at exit shows.
    command = [*COMMAND[:3], f"--max-restarts={int(kill)}", *COMMAND[3:]]
    job = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    if kill:
        job.stdout.readline()
        time.sleep(chooser.uniform(0, 0.5))
        children = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
        os.kill(int(chooser.choice(children)), signal.SIGKILL)
    job.communicate()
    return job.returncode, json.loads(Path("runs/gan/latest/manifest.json").read_text())["digest"]


if __name__ == "__main__":
    chooser, results = random.Random(0), []
    for number in range(RUNS):
        with scratch():
            results.append(run(chooser, kill=number % 2 == 1))
    print(f"{RUNS} runs ended with these exit statuses and digests: {set(results)}")
    sys.exit(set(results) != {(0, results[0][1])})
