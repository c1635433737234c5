"""A checkpoint holds the state of its step, however slowly it is written."""

import threading
import time
from functools import partial
from pathlib import Path

import pytest
import torch

from tests.support import build, checkpoints
from trainloop import Trainer
from trainloop.checkpoint import files, manifest


class Editing(Trainer):
    """Changes weights, buffers and optimizer state as soon as it may."""

    def compute_loss(self, batch):
        with torch.no_grad():
            self.model[0].weight.mul_(0.99)
            self.model[1].running_mean.add_(1)
            for state in self.optimizer.state.values():
                state["exp_avg"].mul_(0.5)
        return super().compute_loss(batch)


class Sneaking(Trainer):
    """Changes optimizer state through a reference from before the save, and unseen by torch."""

    transient = ("held",)
    held = None

    def compute_loss(self, batch):
        if self.held is not None:
            self.held *= 0.5
        return super().compute_loss(batch)

    def on_log(self, values):
        average = self.optimizer.state[self.model[0].weight]["exp_avg"]
        self.held = average.numpy() if average.is_cpu else average.data


@pytest.mark.parametrize("kind", [Trainer, Editing, Sneaking])
def test_a_slow_background_save_equals_a_blocking_one(monkeypatch, kind):
    make = partial(build, kind, save_every_steps=3)
    make(checkpoint_dir="blocking", save_in_background=False).fit()
    write, threads = files.write, set()

    def slowly(path, chunks):
        if path.suffix == ".safetensors":
            threads.add(threading.current_thread())
            assert not Path("ckpt", path.parent.name.removeprefix(files.SCRATCH_PREFIX)).exists()
            time.sleep(0.03)
        write(path, chunks)

    monkeypatch.setattr(files, "write", slowly)
    make().fit()
    assert threading.main_thread() not in threads
    assert checkpoints() == checkpoints("blocking")
    for path in Path("blocking").glob("*_*/*.safetensors"):
        assert Path("ckpt", *path.parts[1:]).read_bytes() == path.read_bytes()


def test_files_larger_than_a_chunk(monkeypatch):
    make = partial(build, model=lambda: torch.nn.Linear(4, 2_200_000), epochs=None, max_steps=1)
    digest = make(optimizer=torch.optim.SGD).fit().digest
    assert Path("ckpt/latest/model.safetensors").stat().st_size > files.CHUNK_BYTES
    assert manifest.verify(Path("ckpt/step_1"))["digest"] == digest
    assert make(optimizer=torch.optim.SGD, checkpoint_dir=None).fit().digest == digest
