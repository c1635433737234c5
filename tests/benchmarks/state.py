"""Large state: a replay buffer against `torch.save` and `torch.load`, and a dataset of dicts.

    python -m tests.benchmarks.state [buffer] [evaluation] [dicts]

Each figure is the median of three rounds, each in a new process.
"""

import contextlib
import io
import multiprocessing
import os
import statistics
import sys
import tempfile
import threading
import time
from collections import deque, namedtuple
from pathlib import Path

import torch

from trainloop import SeededLoader, TrainConfig, Trainer

Move = namedtuple("Move", "state action reward following")
BYTES_PER_MOVE = 2 * 64 * 4 + 8 + 4


def moves(count):
    columns = torch.rand(count, 64), torch.arange(count), torch.rand(count), torch.rand(count, 64)
    return deque(map(Move, *map(torch.unbind_copy, columns)))


class Acting(Trainer):
    """Gets its buffer in the first step."""

    transient = ("source",)

    def compute_loss(self, batch):
        self.buffer = self.source
        return super().compute_loss(batch)


def trainer_of(kind, data=None, eval_loader=None, **config):
    torch.manual_seed(0)
    loader = data or [(torch.ones(1), torch.ones(1))] * 5
    config = TrainConfig(**{"max_steps": 5} | config)
    options = {"loss_fn": torch.nn.MSELoss(), "eval_loader": eval_loader}
    return kind(torch.nn.Linear(1, 1), torch.optim.SGD, loader, config, **options)


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def save(count):
    """A whole `fit` of one step, until its checkpoint is on disk, and its peak of extra memory."""
    trainer = trainer_of(Acting, stop_at_step=1)
    trainer.source = moves(count)
    samples, done = [resident()], threading.Event()

    def sample():
        while not done.wait(0.01):
            samples.append(resident())

    threading.Thread(target=sample).start()
    spent = seconds(trainer.fit)
    done.set()
    return spent, (max(samples) - samples[0]) / (count * BYTES_PER_MOVE)


def restore(count):
    trainer = trainer_of(Acting, stop_at_step=1)
    spent = seconds(trainer.fit)
    assert len(trainer.buffer) == count
    return spent


def torch_save(count):
    buffer = moves(count)
    return seconds(lambda: torch.save(buffer, "buffer.pt"))


def torch_load(count):
    return seconds(lambda: torch.load("buffer.pt", weights_only=False))


def evaluations(count):
    """The time for one evaluation of one batch, and for one loop over the buffer's fields."""
    times = []

    class Timed(Acting):
        transient = ("globals.times",)

        def on_log(self, values):
            times.append(time.perf_counter())

    options = {"eval_every_steps": 1, "log_every_steps": 1, "checkpoint_dir": None}
    trainer = trainer_of(Timed, eval_loader=[(torch.ones(1), torch.ones(1))], **options)
    trainer.source = moves(count)
    trainer.fit()
    one_pass = seconds(lambda: [field for move in trainer.buffer for field in move])
    return times[6] - times[4], one_pass


class Rows(torch.utils.data.Dataset):
    def __init__(self, count):
        self.rows = [{"text": f"row {n}", "x": n / count, "label": n % 2} for n in range(count)]

    def __len__(self):
        return 5

    def __getitem__(self, index):
        return torch.tensor([self.rows[index]["x"]]), torch.ones(1)


def dicts(count):
    """The time until the first step is over, and that of an epoch, with an `on_epoch_end`."""
    times = []

    class Timed(Trainer):
        transient = ("globals.times",)

        def compute_loss(self, batch):
            times.append(time.perf_counter())
            return super().compute_loss(batch)

        def on_epoch_end(self):
            self.log(rows=len(self.loader.dataset.rows))

    data = SeededLoader(Rows(count), 1)
    start = time.perf_counter()
    trainer_of(Timed, data, max_steps=15).fit()
    return times[1] - start, times[11] - times[6]


def alone(function, count):
    with contextlib.redirect_stdout(io.StringIO()):
        trainer_of(Trainer, checkpoint_dir=None).fit()  # which imports all that a run needs
        return function(count)


def rounds(functions, count):
    results = []
    for _ in range(int(os.getenv("ROUNDS", 3))):
        with tempfile.TemporaryDirectory(dir=".") as folder, contextlib.chdir(folder):
            row = []
            for function in functions:
                with multiprocessing.get_context("fork").Pool(1) as pool:
                    result = pool.apply(alone, (function, count))
                row += result if isinstance(result, tuple) else [result]
        results.append(row)
    return [statistics.median(column) for column in zip(*results, strict=True)]


def main(cases):
    import torch._dynamo  # noqa: F401

    if "buffer" in cases:
        saving, memory, restoring, *peers = rounds([save, restore, torch_save, torch_load], 10**5)
        print(f"100,000: saved in {saving:.2f} s, torch.save {peers[0]:.1f} s")
        print(f"  restore {restoring:.2f} s, torch.load {peers[1]:.1f} s")
        print(f"  extra memory {memory:.2f}x their bytes")
        large = rounds([save, restore], 10**6)
        print(
            f"1,000,000: save {large[0]:.1f} s ({large[0] / saving:.1f}x), memory {large[1]:.2f}x"
        )
        print(f"  restore {large[2]:.1f} s ({large[2] / restoring:.1f}x)")
    if "evaluation" in cases:
        (empty, _), (full, one_pass) = (rounds([evaluations], count) for count in (1, 10**5))
        print(
            f"an evaluation: {1e3 * (full - empty):.1f} ms more, one pass {1e3 * one_pass:.1f} ms"
        )
    if "dicts" in cases:
        small, large = (rounds([dicts], count) for count in (5, 10**6))
        print(f"dicts: start +{large[0] - small[0]:.2f} s, epoch +{large[1] - small[1]:.2f} s")


if __name__ == "__main__":
    main(sys.argv[1:] or ["buffer", "evaluation", "dicts"])
