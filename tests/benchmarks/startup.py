"""How long a run takes to get going: at a launch, deep in an epoch, and in a crowded folder.

python tests/benchmarks/startup.py [launch] [position] [crowded]
"""

import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import torch
from harness import ROOT, interleave, report, scratch, timed
from torch.utils.data import DataLoader, IterableDataset

from trainloop import SeededLoader, TrainConfig, Trainer
from trainloop.checkpoint import manifest

FIRST_STEP = """
import os, sys, torch
from torch.optim.optimizer import register_optimizer_step_post_hook
register_optimizer_step_post_hook(lambda *_: os._exit(0))
from trainloop.cli.main import main
main(sys.argv[1:])
"""
FLOOR = "import os, torch; torch.optim.AdamW([torch.zeros(1, requires_grad=True)]); os._exit(0)"


def python(*arguments):
    return timed(subprocess.run, [sys.executable, *arguments], check=True, capture_output=True)


def launch():
    contenders = {
        "import torch, build an optimizer": partial(python, "-c", FLOOR),
        "control (the same again)": partial(python, "-c", FLOOR),
        "the default recipe's first step": partial(
            python, "-c", FIRST_STEP, ROOT / "recipes/pretrain_gpt.yaml"
        ),
        "--help": partial(python, "-m", "trainloop", "--help"),
    }
    report("Launch", interleave(contenders, 7))


class Numbers(torch.utils.data.Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return torch.tensor([index % 7.0]), torch.zeros(1)


class Stream(IterableDataset):
    def __init__(self, size, exact_state_dict):
        self.numbers, self.exact_state_dict, self.done = Numbers(size), exact_state_dict, 0

    def __iter__(self):
        while self.done < len(self.numbers):
            self.done += 1
            yield self.numbers[self.done]

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class Timed(Trainer):
    transient = ("first_step_at",)
    first_step_at = None

    def compute_loss(self, batch):
        self.first_step_at = self.first_step_at or time.perf_counter()
        return self.model.weight.sum() * 0


def make(loader, **config):
    config = TrainConfig(**{"epochs": 1, "device": "cpu", "log_every_steps": 1000} | config)
    torch.manual_seed(0)
    return Timed(torch.nn.Linear(1, 1), torch.optim.SGD, loader, config)


def time_to_first_step(loader, step, **config):
    trainer = make(loader, stop_at_step=step + 1, checkpoint_dir=None, **config)
    start = time.perf_counter()
    trainer.fit(f"ckpt/step_{step}")
    return trainer.first_step_at - start


def position():
    import datasets

    size = 320_000
    table = datasets.Dataset.from_dict({"x": range(size)})
    loaders = {
        "SeededLoader": lambda: SeededLoader(Numbers(size), 32),
        "DataLoader, shuffled": lambda: DataLoader(Numbers(size), 32, shuffle=True),
        "DataLoader, own generator": lambda: DataLoader(
            Numbers(size), 32, True, generator=torch.Generator()
        ),
        "stream that seeks": lambda: DataLoader(Stream(size, True), 32),
        "datasets stream, 100 shards": lambda: DataLoader(table.to_iterable_dataset(100), 32),
        "stream that is replayed": lambda: DataLoader(Stream(size, False), 32),
    }
    results = {}
    for name, loader in loaders.items():
        with scratch():
            for percent in (1, 99):
                make(loader(), stop_at_step=100 * percent).fit()
            for percent in (1, 99) * 3:
                seconds = time_to_first_step(loader(), 100 * percent)
                results.setdefault(f"{name}, {percent}%", []).append(seconds)
    for percent in (1, 99):
        with scratch():
            trainer = make(SeededLoader(Numbers(10**9), 32), stop_at_step=1)
            trainer.state.batch = trainer.state.total_batches = percent * 10**9 // 3200
            trainer.fit()
            times = [time_to_first_step(SeededLoader(Numbers(10**9), 32), 1) for _ in range(3)]
        results[f"10^9 samples, {percent}%"] = times
    report(
        "From fit() to the first resumed step, in an epoch of 10,000 batches", results, "ms", 1e3
    )


def crowded():
    """One real checkpoint and its log rows are multiplied, since training them takes an hour."""
    loader, steps = partial(SeededLoader, Numbers(10**8), 1), 10**6
    with scratch():
        make(loader(), stop_at_step=100, log_every_steps=1).fit()
        saved = manifest.read(Path("ckpt/step_100"))
        for step in range(200, steps, 100):
            os.mkdir(folder := Path(f"ckpt/step_{step}"))
            for name in saved["files"]:
                os.link(f"ckpt/step_100/{name}", folder / name)
            copy = saved | {"names": [folder.name], "state": saved["state"] | {"step": step}}
            (folder / "manifest.json").write_bytes(manifest.serialize(copy))
        trainer = make(loader(), stop_at_step=steps, log_every_steps=1)
        logs = [Path("ckpt/metrics.jsonl"), *Path("ckpt/tensorboard").iterdir()]

        def grow_logs(values):
            for path in logs if values["step"] == steps else ():
                path.write_bytes(path.read_bytes() * (steps // 200))

        trainer.transient, trainer.on_log = ("on_log",), grow_logs
        trainer.fit()
        results = {"after a crash": [], "inspect": []}
        for more in (1, 2, 3):
            for path in (logs[0], *Path("ckpt/tensorboard").iterdir()):
                with path.open("ab") as file:
                    file.write(b"half a row")
            results["after a crash"].append(timed(make(loader(), stop_at_step=steps + more).fit))
            results["inspect"].append(python("-m", "trainloop", "inspect", "ckpt"))
        rows = logs[0].read_bytes().count(b"\n")
    report(f"One more step and its save, beside 10,000 checkpoints and {rows} log rows", results)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in sys.argv[1:] or ("launch", "position", "crowded"):
        globals()[name]()
