"""The reference experiment: BERT-base on 256 MRPC pairs, straight through and resumed twice.

OMP_NUM_THREADS=1 MRPC_DIR=... python tests/benchmarks/reference.py [--processes 2] [key=value ...]
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from harness import ROOT, scratch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--processes", type=int, default=1)
parser.add_argument("changes", nargs="*")
options = parser.parse_args()
middle = 12
launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={options.processes}"]
command = [sys.executable, *(launcher if options.processes > 1 else []), "-m", "trainloop"]
command += [ROOT / "recipes/mrpc_bert.yaml", "data.train_size=256", "data.eval_size=64"]
command += ["train.batches_per_step=2", "train.log_every_steps=1"]
command += [f"train.save_every_steps={middle}", *options.changes]

results = {}
with scratch():
    for start in (None, "ckpt/epoch_0", f"ckpt/step_{middle}"):
        subprocess.run([*command, *(["--resume-from", start] if start else [])], check=True)
        rows = [json.loads(line) for line in Path("ckpt/metrics.jsonl").read_text().splitlines()]
        losses = [
            [row["loss"] for row in rows if "lr" in row and row["epoch"] == e] for e in (1, 2)
        ]
        saved = json.loads(Path("ckpt/latest/manifest.json").read_text())
        results[start or "uninterrupted"] = losses, saved["digest"]
for name, (losses, digest) in results.items():
    print(f"| {name} | {sum(losses[0])!r} | {sum(losses[1])!r} | {digest} |")
sys.exit(any(result != results["uninterrupted"] for result in results.values()))
