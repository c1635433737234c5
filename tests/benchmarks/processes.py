"""Several processes, against hand-written loops with DistributedDataParallel and FSDP2.

torchrun --nproc-per-node 2 tests/benchmarks/processes.py [replicas] [shards] [checkpoint] [memory]
torchrun --nproc-per-node 3 tests/benchmarks/processes.py save_for_restore FOLDER
torchrun --nproc-per-node 2 tests/benchmarks/processes.py restore FOLDER
"""

import ctypes
import gc
import os
import re
import shutil
import sys
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import loops
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from harness import ROOT, interleave, report, scratch
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from trainloop import SeededLoader, TrainConfig, Trainer, seed_everything
from trainloop.parallel import processes
from trainloop.run import opening, resume

sys.path.insert(0, str(ROOT / "recipes"))
from pretrain_gpt import GPT, Corpus, Passages

STEPS, ROUNDS = 14, 5
# Layers, width and batch size. The large one has 38 million weights, and 453 MB of state.
SHAPES, LARGE = ((2, 64, 32), (4, 256, 8)), (12, 512, 1)
corpus = Corpus(None, 64)
dataset = Passages(corpus, "train")


def gpt(layers, width):
    seed_everything(0)
    return GPT(corpus, layers, 4, width, 0.0)


def loss_fn(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def sharded(model):
    for block in model.blocks:
        fully_shard(block)
    return fully_shard(model)


def by_hand(wrap, model, batch_size):
    wrapped = wrap(model)
    optimizer = torch.optim.AdamW(wrapped.parameters())
    loader = DataLoader(dataset, batch_size, sampler=DistributedSampler(dataset))
    for _, (inputs, targets) in zip(range(STEPS), loader, strict=False):
        loss_fn(wrapped(inputs), targets).backward()
        optimizer.step()
        optimizer.zero_grad()


def make(model, batch_size, kind=Trainer, **config):
    folder = processes.gather(Path.cwd() / "ckpt")[0]
    config = {"max_steps": STEPS, "device": "cpu", "checkpoint_dir": folder} | config
    loader = SeededLoader(dataset, batch_size)
    return kind(model, torch.optim.AdamW, loader, TrainConfig(**config), loss_fn=loss_fn)


def ours(model, batch_size, **config):
    make(model, batch_size, **config).fit()


def show(title, results, peer, unit="ms", scale=1e3):
    if processes.is_main():
        median = report(title, results, unit, scale)
        for name in (name for name in median if name.startswith("trainloop")):
            print(f"  {name}: {median[name] / median[peer]:.3f}x {peer}")


def compare_steps(peer, wrap, variants, shapes=SHAPES):
    def measure(loop, layers, width, batch_size):
        return loops.pace(gpt(layers, width), partial(loop, batch_size=batch_size), skip=3)

    contenders = (
        dict.fromkeys([peer, "control (the same again)"], partial(by_hand, wrap)) | variants
    )
    for shape in shapes:
        jobs = {name: partial(measure, loop, *shape) for name, loop in contenders.items()}
        show(
            "A GPT of {} layers, width {}, batch {}".format(*shape), interleave(jobs, ROUNDS), peer
        )


def replicas():
    variants = {"trainloop": ours, "trainloop, unordered": partial(ours, ordered_sums=False)}
    compare_steps("DDP by hand", DistributedDataParallel, variants)


def shards():
    compare_steps(
        "FSDP2 by hand", sharded, {"trainloop": partial(ours, shard=True)}, [*SHAPES, (4, 512, 8)]
    )


def memory():
    """The peak of resident memory in the steps, beyond what a tiny model's run leaves."""
    ctypes.CDLL(None).mallopt(-3, 2**16)  # so that each tensor goes back to the system when freed

    def resident(key):
        return 1024 * int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    def peak_of(loop, layers, width):
        gc.collect()
        model, before, peaks = gpt(layers, width), baseline[0], []

        def note(*_):
            peaks.append(resident("VmHWM"))
            Path("/proc/self/clear_refs").write_text("5")

        model.register_forward_pre_hook(note)
        with scratch():
            loop(model, 1)
        return max(processes.gather(max(peaks[3:]) - before))

    model, baseline = gpt(*LARGE[:2]), [0]
    unit, weights = (sum(p.nbytes for p in one.parameters()) for one in (model.blocks[0], model))
    share, lines = 4 * weights / processes.size(), []
    del model
    for name, loop in {
        "FSDP2 by hand": partial(by_hand, sharded),
        "trainloop": partial(ours, shard=True, checkpoint_dir=None),
    }.items():
        peak_of(loop, 1, 8)
        gc.collect()
        baseline[0] = resident("VmRSS")
        peak = peak_of(loop, *LARGE[:2])
        lines.append(
            f"  {name}: {peak / 1e6:.0f} MB, beside one unit {(peak - unit) / share:.3f}x 1/N"
        )
    if processes.is_main():
        print(
            f"\nPeak memory. 1/N is {share / 1e6:.0f} MB, and a unit {unit / 1e6:.0f} MB.",
            *lines,
            sep="\n",
        )


def dcp_state(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


class Rotating(Trainer):
    """The contenders take turns to save in one loop, with trainloop's turn the last of a round.

    A turn is long enough for any save to be written. What it takes beyond the control's is lost.
    """

    transient = ("savers", "pending", "started", "turns")
    steps_per_turn = 3

    def optimizer_step(self):
        super().optimizer_step()
        number, rest = divmod(self.state.step + 1, self.steps_per_turn)
        if rest:
            return
        names = list(self.savers)
        if number > 1:
            if self.pending is not None:
                self.pending.result()
            self._Trainer__attempt.wait_for_save()
            self.turns[names[(number - 2) % len(names)]].append(time.perf_counter() - self.started)
        if processes.is_main():
            shutil.rmtree(self.config.folder.with_name("peer"), ignore_errors=True)
            os.sync()
        dist.barrier()
        self.started = time.perf_counter()
        self.pending = self.savers[names[(number - 1) % len(names)]]()


def checkpoint():
    group = dist.new_group(backend="gloo")
    with scratch():
        turn = Rotating.steps_per_turn
        options = {"save_every_steps": 4 * turn, "max_steps": 4 * turn * (ROUNDS + 1) + turn}
        trainer = make(gpt(*LARGE[:2]), 1, Rotating, shard=True, keep_last=1, **options)
        state, peer = (
            partial(dcp_state, trainer.model, trainer.optimizer),
            trainer.config.folder.with_name("peer"),
        )
        trainer.savers = dict.fromkeys(["control (no save)", "control (again)"], lambda: None)
        trainer.savers["DCP async_save"] = lambda: dcp.async_save(
            state(), checkpoint_id=peer, process_group=group
        )
        trainer.savers["trainloop"] = lambda: None
        trainer.turns = defaultdict(list)
        trainer.fit()
    control = trainer.turns.pop("control (no save)")
    lost = {
        name: [a - b for a, b in zip(turns, control, strict=False)][1:]
        for name, turns in trainer.turns.items()
    }
    show("Training time lost to a save of 453 MB", lost, "DCP async_save", "s", 1)


def save_for_restore():
    folder = Path(sys.argv[2])
    trainer = make(
        gpt(*LARGE[:2]),
        1,
        shard=True,
        max_steps=2,
        stop_at_step=1,
        batches_per_step=4,
        checkpoint_dir=folder / "ckpt",
    )
    trainer.fit()
    dcp.save(dcp_state(trainer.model, trainer.optimizer), checkpoint_id=folder / "peer")


def restore():
    """Of what `save_for_restore FOLDER` has written on another number of processes."""
    folder = Path(sys.argv[2])

    def with_dcp():
        model = sharded(gpt(*LARGE[:2]))
        optimizer = torch.optim.AdamW(model.parameters())
        state = dcp_state(model, optimizer)  # which steps the optimizer, and is not counted
        dist.barrier()
        start = time.perf_counter()
        dcp.load(state, checkpoint_id=folder / "peer")
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        dist.barrier()
        return time.perf_counter() - start

    seconds = []

    def counted(owner, name):
        function = getattr(owner, name)

        def call(*args, **kwargs):
            start = time.perf_counter()
            result = function(*args, **kwargs)
            seconds.append(time.perf_counter() - start)
            return result

        setattr(owner, name, call)

    counted(opening, "_choose_checkpoint"), counted(resume, "read"), counted(resume, "restore")

    def with_trainloop():
        trainer = make(
            gpt(*LARGE[:2]),
            1,
            shard=True,
            max_steps=2,
            stop_at_step=1,
            checkpoint_dir=folder / "ckpt",
        )
        seconds.clear()
        trainer.fit()
        return max(processes.gather(sum(seconds)))

    contenders = {
        "dcp.load": with_dcp,
        "control (the same again)": with_dcp,
        "trainloop, verified": with_trainloop,
    }
    show("Restoring 453 MB", interleave(contenders, ROUNDS), "dcp.load", "s", 1)


processes.join()
names = sys.argv[1:] or ["replicas", "shards", "checkpoint", "memory"]
for name in names[:1] if "restore" in names[0] else names:
    globals()[name]()
