"""Small runs with every source of randomness in them."""

import json
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import traceback
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from trainloop import SeededLoader, TrainConfig, Trainer, seed_everything
from trainloop.hashing import content_hash
from trainloop.schedules import warmup_cosine
from trainloop.testing import assert_resumes_exactly

# Where the default is another, each worker imports torch anew. Some tests ask for that by name.
multiprocessing.set_start_method("fork", force=True)
ROOT = Path(__file__).parent.parent
_PATHS = [str(ROOT), *filter(None, [os.getenv("PYTHONPATH")])]
ENVIRONMENT = {"PYTHONPATH": os.pathsep.join(_PATHS), "OMP_NUM_THREADS": "1"}
# With a GPU, every run that does not name its device is on that.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
    pytest.param(
        "mps", marks=pytest.mark.skipif(not torch.backends.mps.is_available(), reason="no MPS")
    ),
]


def mock_hub_kernels(patch=setattr):
    """On CUDA, transformers binds kernels from its hub. These are the layers' own code instead."""
    layers = pytest.importorskip("kernels._internals.layer.layer")

    @cache
    def kernel_for(repository, layer):
        return type(layer.__name__, (nn.Module,), {"forward": layer.forward})

    patch(layers, "_get_layer_memoize", kernel_for)


def noise():
    return torch.rand(()).item() + np.random.rand() + random.random()


def sample(index, extra=0.0):
    """The id is the first feature, so a test can see which samples came."""
    return torch.tensor([index, index % 3 + extra, index % 5 - extra, 1.0]).float(), index % 3


class Augmented(torch.utils.data.Dataset):
    def __init__(self, size=18, shift=0):
        self.size, self.shift = size, shift

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return sample(index, noise() + self.shift)


def network(dropout=0.3, batch_norm=True):
    norm = nn.BatchNorm1d(8) if batch_norm else nn.Identity()
    return nn.Sequential(nn.Linear(4, 8), norm, nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 3))


def build(
    kind=Trainer,
    *,
    model=network,
    optimizer=None,
    loader=None,
    scheduler=None,
    eval_loader=None,
    loss_fn=F.cross_entropy,
    arguments=None,
    **config,
):
    """By default three epochs of five batches, the last of them short."""
    seed_everything(0)
    return kind(
        model(),
        optimizer or partial(torch.optim.AdamW, lr=0.01),
        SeededLoader(Augmented(), 4) if loader is None else loader,
        TrainConfig(**{"epochs": 3, "device": DEVICE, "log_every_steps": 2} | config),
        scheduler=scheduler,
        eval_loader=eval_loader,
        loss_fn=loss_fn,
        **arguments or {},
    )


def build_full(kind=Trainer, workers=0, **options):
    """With accumulation, a schedule, clipping and evaluation too."""
    defaults = {
        "loader": SeededLoader(Augmented(), 4, num_workers=workers),
        "scheduler": partial(warmup_cosine, warmup_steps=2),
        "eval_loader": SeededLoader(Augmented(7), 3),
        "batches_per_step": 2,
        "clip_grad_norm": 1.0,
    }
    return build(kind, **defaults | options)


def assert_exact(make, stops="every"):
    """Stop after every step and continue on a new Trainer."""
    assert_resumes_exactly(make, stops=stops, shorten=False, fresh_processes=False)


class Recording(Trainer):
    """Notes each batch's epoch, ids and content."""

    transient = ("seen",)

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.seen = []

    def compute_loss(self, batch):
        if self.model.training:
            self.seen.append((self.state.epoch, batch[0][:, 0].int().tolist(), content_hash(batch)))
        return super().compute_loss(batch)

    def ids(self, epoch):
        return [index for own, ids, _ in self.seen if own == epoch for index in ids]


class Crash(Exception):
    pass


class Crashing(Trainer):
    transient = ("crash_at",)
    crash_at = None

    def train_step(self, batches):
        if self.state.step == self.crash_at:
            raise Crash
        return super().train_step(batches)


def crash(trainer, step):
    trainer.crash_at = step
    with pytest.raises(Crash):
        trainer.fit()


def weights(trainer):
    return content_hash(dict(trainer.model.state_dict()))


def rows(folder="ckpt"):
    lines = (Path(folder) / "metrics.jsonl").read_text().splitlines()
    return [{k: v for k, v in json.loads(s).items() if not k.startswith("time/")} for s in lines]


def checkpoints(folder="ckpt"):
    return {path.name for path in Path(folder).glob("*_*")}


def tree(folder="ckpt"):
    return {str(path): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def python(*arguments, env=None, timeout=240):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | ENVIRONMENT | (env or {}),
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def in_fork(job):
    """What `job` returns or raises in a copy of this process, whose globals die with it."""
    if DEVICE == "cuda":
        pytest.skip("CUDA does not survive a fork")
    ours, theirs = multiprocessing.Pipe()

    def child():
        try:
            theirs.send((job(), None))
        except BaseException as error:
            traceback.print_exc()
            theirs.send((None, error))

    (process := multiprocessing.Process(target=child)).start()
    theirs.close()
    result, error = ours.recv()
    process.join()
    if error:
        raise error
    return result


def assert_same_end(make, stops=(3, 5, 7, 10), run=lambda job: job()):
    """One run that is stopped at each of these steps ends on the weights and the digest."""

    def end(**config):
        trainer = make(**config)
        return trainer.fit().digest, weights(trainer)

    folder = tempfile.mkdtemp(dir=".")
    expected = run(partial(end, checkpoint_dir=f"{folder}/straight"))
    for stop in stops:
        run(partial(end, checkpoint_dir=f"{folder}/resumed", stop_at_step=stop))
    assert run(partial(end, checkpoint_dir=f"{folder}/resumed")) == expected
    return expected[1]


def subclass(start=None, step=None, epoch_end=None, transient=()):
    """A Trainer from functions of `self`. What `step` returns scales the loss."""

    class Custom(Trainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            if start:
                start(self)

        def compute_loss(self, batch):
            factor = step(self) if step else None
            return super().compute_loss(batch) * (1 if factor is None else factor)

        def on_epoch_end(self):
            if epoch_end:
                epoch_end(self)

    Custom.transient = transient
    return Custom


def setting(**values):
    """For `subclass`: sets attributes to what these functions return."""
    return lambda self: vars(self).update({name: make() for name, make in values.items()})
