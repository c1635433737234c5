"""The programs behind the stopped runs in `tests/fixtures`, and the script that writes those runs.

    python -m tests.checkpoint.released_runs tests/fixtures/format_N

A release runs this once. The programs use only the public interface, and must stay as they are.
"""

import contextlib
import copy
import dataclasses
import enum
import hashlib
import json
import os
import random
import signal
import subprocess
import sys
import tarfile
import tempfile
from collections import deque
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from torch import nn

from tests.data.sources import SOURCES
from tests.support import ENVIRONMENT, Augmented, build, build_full, network, noise
from tests.tracking.test_tracker import Hoarding, Meddling, Noisy
from trainloop import Interrupted, SeededLoader, Trainer, seed_everything

TWO_PROCESSES = "two processes"
# Where a library makes the batches, they are the same only under the same version of it.
LIBRARIES = {
    "albumentations": "albumentations",
    "masking": "transformers",
    "datasets": "datasets",
    "torchdata": "torchdata",
    "litdata": "litdata",
}


def in_plain_terms(value):
    """Every bit of a value, without the help of the code under test."""
    if isinstance(value, torch.Tensor):
        return str(value.dtype), list(value.shape), value.tolist()
    if isinstance(value, np.ndarray | np.generic):
        return str(value.dtype), value.tolist()
    if isinstance(value, torch.Generator):
        return value.get_state().tolist()
    if isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
        twin = copy.deepcopy(value)
        return [twin.random() for _ in range(3)]
    if isinstance(value, nn.Module):
        layers = [(layer.training, getattr(layer, "p", None)) for layer in value.modules()]
        trained = [parameter.requires_grad for parameter in value.parameters()]
        return in_plain_terms([dict(value.state_dict()), list(value.buffers()), layers, trained])
    if isinstance(value, torch.optim.Optimizer):
        groups = [(group["lr"], len(group["params"])) for group in value.param_groups]
        return in_plain_terms([value.state_dict()["state"], groups])
    if isinstance(value, torch.optim.lr_scheduler.LRScheduler):
        return value.last_epoch, value.get_last_lr()
    if hasattr(value, "state_dict"):
        return in_plain_terms(value.state_dict())
    if dataclasses.is_dataclass(value):
        return type(value).__name__, in_plain_terms(vars(value))
    if isinstance(value, dict):
        return type(value).__name__, {str(key): in_plain_terms(one) for key, one in value.items()}
    if isinstance(value, list | tuple | set | deque):
        return type(value).__name__, [in_plain_terms(item) for item in value]
    if value is None or isinstance(value, int | float | str | enum.Enum):
        return str(value)
    return type(value).__name__


def short_hash(value):
    text = json.dumps(in_plain_terms(value), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:8]


class Noting(Trainer):
    """Notes what is the same on every machine: samples, augmentations and random draws."""

    transient = ("notes", "inherited")

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.inherited = set(vars(self)) - {"model", "optimizer", "scheduler", "scaler"}
        self.notes = []

    def note(self, what, value):
        self.notes.append(f"{self.state.step} {what} {short_hash(value)}")

    def compute_loss(self, batch):
        features, labels = batch
        # nn.Dropout draws from the same generator, but by a method that depends on the processor.
        mask = torch.rand(features.shape) > 0.3
        ids = ",".join(map(str, features[:, 0].int().tolist()))
        self.note(f"{'batch' if self.model.training else 'eval'} {ids}", list(batch))
        self.note("dropout", [mask, noise()])
        self.log(drawn=noise())
        return super().compute_loss((features * mask, labels))

    def on_epoch_end(self):
        super().on_epoch_end()
        self.note("epoch end", noise())

    def on_log(self, values):
        self.note("means", {name: value for name, value in values.items() if "drawn" in name})

    def values(self):
        """All that a resume has to put back."""
        names = vars(self).keys() - self.inherited - {"notes", "inherited"}
        found = {name: getattr(self, name) for name in names}
        for name in ("step", "epoch", "batch", "metrics", "best"):
            found[f"state.{name}"] = getattr(self.state, name)
        found["state.rng"] = self.state.rng.generator("own")
        return {name: short_hash(value) for name, value in sorted(found.items())}


class Drawing(Noting):
    """Draws in the update too, and from a generator that each process has for itself."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.draws = [torch.rand((), generator=self.state.rng.generator("own")).item()]

    def optimizer_step(self, optimizer=None):
        self.draws.append(torch.rand((), generator=self.state.rng.generator("own")).item())
        self.note("update", [noise(), self.draws])
        super().optimizer_step(optimizer)


class Collecting(Hoarding, Drawing):
    def on_epoch_end(self):
        Hoarding.on_epoch_end(self)
        Drawing.on_epoch_end(self)


class Unfreezing(Noting, Meddling):
    pass


class BestAtThree(Noting):
    def eval_metrics(self, outputs):
        return {"loss": abs(self.state.step - 3)}


class Preempted(Noting):
    transient = ("signal_at",)
    signal_at = None

    def eval_step(self, batch):
        if self.state.step == self.signal_at:
            signal.raise_signal(signal.SIGTERM)
        return super().eval_step(batch)


def half_frozen():
    model = network()
    # Exact values, since a resume checks them by hash on any machine.
    model[0].requires_grad_(False).weight.copy_(torch.arange(32).view(8, 4) / 64)
    model[0].bias.zero_()
    return model


def on_source(name, **config):
    seed_everything(0)
    options = {"epochs": None, "max_steps": 9} if name == "endless" else {}
    options |= {"save_every_epochs": None, "log_every_steps": 4}
    model = partial(nn.Linear, 4, 3)
    return build(Noting, model=model, loader=SOURCES[name](), **options | config)


PROGRAMS = {
    **{name: partial(on_source, name) for name in SOURCES},
    "found state": partial(build_full, Collecting, scheduler=None),
    "curriculum": lambda **config: build(
        Unfreezing,
        model=lambda: network().append(Noisy()),
        optimizer=lambda model: torch.optim.AdamW(model[1:].parameters()),
        **config,
    ),
    "frozen": partial(build_full, Noting, model=half_frozen, save_frozen=False),
    "fp16": partial(build_full, Noting, precision="fp16"),
    "best": partial(build_full, BestAtThree, monitor="loss", patience=9, keep_last=1),
    "aside": partial(build_full, Noting),
    "cut evaluation": partial(build_full, Preempted),
    TWO_PROCESSES: lambda **config: build_full(
        Drawing, loader=SeededLoader(Augmented(30), 4), batches_per_step=3, **config
    ),
}


def library_version(name):
    library = LIBRARIES.get(name.replace(",", " ").split()[0])
    return library and f"{library} {version(library)}"


def write_run(name):
    """Stop the program two steps into its second epoch, in `ckpt`. Returns what to expect of it."""
    make = PROGRAMS[name]
    (reference := make(checkpoint_dir=None)).fit()
    epoch_ends = [int(note.split()[0]) for note in reference.notes if "epoch end" in note]
    step = epoch_ends[0] + 2 if epoch_ends else 3
    if name == "cut evaluation":
        step = epoch_ends[1]
    stopped = make(stop_at_step=step)
    if name == "cut evaluation":
        stopped.signal_at = step
    with contextlib.suppress(Interrupted):
        stopped.fit()
    if name == "aside":
        make(stop_at_step=step - 1).fit("ckpt/epoch_0")
    # The abandoned evaluation had noted its first batch, and a resume does that again.
    done = len(stopped.notes) - (2 if name == "cut evaluation" else 0)
    return {
        "library": library_version(name),
        "step": step,
        "values": stopped.values(),
        "following": reference.notes[done:],
    }


def write_on_this_process():
    expected = write_run(TWO_PROCESSES)
    Path(f"expected.{os.environ['RANK']}").write_text(json.dumps(expected))


def write_on_two_processes():
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [sys.executable, *launcher, "--nproc-per-node=2", "-m", __spec__.name]
    subprocess.run(command, env=os.environ | ENVIRONMENT, check=True)
    return [json.loads(Path(f"expected.{rank}").read_text()) for rank in (0, 1)]


def write_all(target):
    """`runs.tar.xz` gets a run's folder for each program, and `expected.json` what follows."""
    expected = {}
    with tarfile.open(target / "runs.tar.xz", "x:xz") as archive:
        for name in PROGRAMS:
            with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
                is_alone = name != TWO_PROCESSES
                expected[name] = write_run(name) if is_alone else write_on_two_processes()
                archive.add("ckpt", name)
    lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in expected.items()]
    (target / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    torch.set_num_threads(1)
    if "RANK" in os.environ:
        write_on_this_process()
    else:
        write_all(Path(sys.argv[1]).resolve())
