"""Each feature on a case and on one ten times its size. Time should grow no more than tenfold.

python tests/benchmarks/scaling.py [CASE ...]
torchrun --nproc-per-node 2 tests/benchmarks/scaling.py evaluation stream "two steps" resume
"""

import resource
import sys
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from harness import scratch, timed
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from trainloop import SeededLoader, TrainConfig, Trainer, seed_everything
from trainloop.cli.main import main
from trainloop.parallel import processes
from trainloop.reporting.console import say
from trainloop.testing import assert_resumes_exactly


def samples(count):
    return [(torch.ones(2), torch.ones(2))] * count


class Stream(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(samples(self.count))


def make(loader=None, tensors=2, **config):
    seed_everything(0)
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(tensors // 2)))
    folder = processes.gather(Path.cwd() / "ckpt")[0]
    config = TrainConfig(**{"epochs": 1, "device": "cpu", "checkpoint_dir": folder} | config)
    loader = SeededLoader(samples(8 * processes.size()), 4) if loader is None else loader
    return Trainer(model, torch.optim.AdamW, loader, config, loss_fn=F.mse_loss)


def command(name, tensors):
    make(tensors=tensors, save_every_steps=1).fit()
    arguments = {"inspect": [], "export": ["out"], "diff": ["ckpt/step_2"]}[name]
    return partial(main, [name, "ckpt/step_1", *arguments])


def resume(tensors):
    make(tensors=tensors, stop_at_step=1).fit()
    return make(tensors=tensors).fit


def verify(tensors):
    return partial(assert_resumes_exactly, partial(make, tensors=tensors), fresh_processes=False)


CASES = {
    "evaluation, samples": (
        20_000,
        lambda n: partial(make().evaluate, SeededLoader(samples(n), 32)),
    ),
    "two workers, samples": (
        20_000,
        lambda n: make(SeededLoader(samples(n), 32, num_workers=2)).fit,
    ),
    "stream, samples": (20_000, lambda n: make(DataLoader(Stream(n), 32)).fit),
    "saved epochs of two steps": (1000, lambda n: make(epochs=n).fit),
    "two steps and a save, tensors": (2000, lambda n: make(tensors=n).fit),
    "resume, a step and a save, tensors": (2000, resume),
    "inspect, tensors": (2000, partial(command, "inspect")),
    "export, tensors": (2000, partial(command, "export")),
    "diff, tensors": (2000, partial(command, "diff")),
    "verify, tensors": (200, verify),
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    processes.join()
    with scratch():
        make().fit()
    for name, (size, prepare) in CASES.items():
        if name.startswith(tuple(sys.argv[1:]) or ""):
            seconds = []
            for count in (size, 10 * size):
                with scratch():
                    seconds.append(timed(prepare(count)))
            small, large = seconds
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
            say(
                f"{name:<36}{size:>7}: {small:6.2f} s {10 * size:>7}: {large:6.2f} s"
                f"  {large / small:4.1f}x  peak so far {peak:.2f} GB",
            )
