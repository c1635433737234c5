"""Saving and restoring BERT-base with AdamW (1.3 GB), with one training thread and one core spare.

python tests/benchmarks/checkpoint.py [save] [restore] [frozen] [memory]
python tests/benchmarks/checkpoint.py --gpu
"""

import contextlib
import copy
import gc
import io
import multiprocessing
import os
import shutil
import sys
import time
from collections import defaultdict
from functools import cache, partial
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator
from harness import report, scratch, timed
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from transformers import BertConfig, BertForSequenceClassification

from trainloop import SeededLoader, TrainConfig, Trainer, bulk, seed_everything

ROUNDS = 5
ON_GPU = "--gpu" in sys.argv


@cache
def _bert():
    seed_everything(0)
    return BertForSequenceClassification(BertConfig(vocab_size=28996))


def bert():
    return copy.deepcopy(_bert())


def make(kind=Trainer, model=None, **config):
    torch.set_num_threads(1)
    device = "cuda" if ON_GPU else "cpu"
    model = (model or bert()).to(device)
    samples = [{"input_ids": torch.arange(32), "labels": 0}] * 4000
    optimizer = torch.optim.AdamW(
        [p for p in model.parameters() if p.requires_grad], 1e-6, fused=True
    )
    options = {"epochs": 1, "device": device, "save_every_minutes": None, "log_every_steps": 1}
    return kind(model, optimizer, SeededLoader(samples, 2), TrainConfig(**options | config))


def dcp_state(trainer):
    return dict(
        zip(("model", "optimizer"), get_state_dict(trainer.model, trainer.optimizer), strict=True)
    )


def accelerator_for(trainer):
    accelerator = Accelerator(cpu=not ON_GPU)
    accelerator.prepare(trainer.model, trainer.optimizer)
    return accelerator


class Rotating(Trainer):
    """One training loop, in which the contenders take turns to save.

    The pause lasts until the next forward pass. The time lost is what the steps of a turn take
    beyond the control's, and a turn is long enough for every save to be written. trainloop's turn
    is the last of each round, where `save_every_steps` makes it save.
    """

    transient = ("savers", "turn", "pending", "started", "pauses", "turns")
    steps_per_turn = 4

    def compute_loss(self, batch):
        if self.state.step and self.state.step % self.steps_per_turn == 0:
            self.pauses[self.turn].append(time.perf_counter() - self.started)
        return super().compute_loss(batch)

    def on_log(self, values):
        number, rest = divmod(self.state.step, self.steps_per_turn)
        if rest or "lr" not in values:
            return
        if number > 1:
            if self.pending is not None:
                self.pending.result()
            self._Trainer__attempt.wait_for_save()
            self.turns[self.turn].append(time.perf_counter() - self.started)
        shutil.rmtree("peer", ignore_errors=True)
        os.sync()
        self.turn = list(self.savers)[(number - 1) % len(self.savers)]
        self.started = time.perf_counter()
        self.pending = self.savers[self.turn]()


def rotate(trainer, rounds=ROUNDS, **peers):
    control = {"control (no save)": lambda: None, "control (again)": lambda: None}
    trainer.savers = {**control, **peers, "trainloop": lambda: None}
    trainer.pauses, trainer.turns = defaultdict(list), defaultdict(list)
    steps_per_round = len(trainer.savers) * trainer.steps_per_turn
    changes = {"save_every_steps": steps_per_round, "keep_last": 2}
    changes["stop_at_step"] = (rounds + 1) * steps_per_round + trainer.steps_per_turn
    trainer.config = TrainConfig(**vars(trainer.config) | changes)
    with scratch():
        trainer.fit()
        size = sum(path.stat().st_size for path in Path("ckpt/latest").iterdir())
    # The first round allocates everyone's buffers.
    turns = {name: times[1:] for name, times in trainer.turns.items()}
    lost = {
        n: [a - b for a, b in zip(t, turns["control (no save)"], strict=True)]
        for n, t in turns.items()
    }
    del lost["control (no save)"]
    first = {name: f"{times[0]:.2f} s" for name, times in trainer.pauses.items()}
    return {name: times[1:] for name, times in trainer.pauses.items()}, lost, size, first


def save():
    trainer = make(Rotating)
    accelerator = accelerator_for(trainer)
    stager = DefaultStager(StagingOptions(ON_GPU, ON_GPU, False, ON_GPU))

    def with_dcp():
        started = dcp.async_save(dcp_state(trainer), checkpoint_id="peer", async_stager=stager)
        return getattr(started, "upload_completion", started)

    copies = []

    def copy_only():
        """The least that any pause can take: the same bytes, to memory that is ready."""
        state = [one for own in trainer.optimizer.state.values() for one in own.values()]
        live = [one.detach() for one in (*trainer.model.parameters(), *state)]
        copies[:] = copies or [
            torch.empty_like(one, device="cpu", pin_memory=ON_GPU) for one in live
        ]
        bulk.copy(zip(copies, live, strict=True))
        bulk.wait_for(live)

    pauses, lost, size, first = rotate(
        trainer,
        3 * ROUNDS,
        copy_only=copy_only,
        dcp=with_dcp,
        accelerate=lambda: accelerator.save_state("peer") and None,
    )
    pause = report(f"Pause for a checkpoint of {size / 1e9:.2f} GB", pauses)
    print(
        "  against dcp {:.2f}x, accelerate {:.2f}x".format(
            *(pause["trainloop"] / pause[n] for n in ("dcp", "accelerate"))
        )
    )
    print(f"  the first pause of a run: {first}")
    total = report("Training time lost", lost)
    print(f"  against dcp {total['trainloop'] / total['dcp']:.2f}x")


def frozen():
    from peft import LoraConfig, get_peft_model

    cases = ((768, 8, True), (768, 8, False), (192, 32, False), (768, 80, False))
    for width, rank, save_frozen in cases:
        shape = BertConfig(vocab_size=28996, hidden_size=width, intermediate_size=4 * width)
        base = BertForSequenceClassification(shape)
        title = f"{base.num_parameters() * 4e-6:.0f} MB frozen, rank {rank}, {save_frozen=}"
        model = get_peft_model(base, LoraConfig(r=rank, target_modules=["query", "value"]))
        pauses, _, size, _ = rotate(make(Rotating, model, save_frozen=save_frozen))
        report(f"Pause with LoRA, {title}: {size / 1e6:.1f} MB saved", pauses, "ms", 1e3)


def load_with_dcp(trainer):
    state = dcp_state(trainer)
    dcp.load(state, checkpoint_id="dcp")
    set_state_dict(
        trainer.model,
        trainer.optimizer,
        model_state_dict=state["model"],
        optim_state_dict=state["optimizer"],
    )


LOADERS = {
    "trainloop (all of fit)": lambda trainer: trainer.fit,
    "accelerate": lambda trainer: partial(accelerator_for(trainer).load_state, "accelerate"),
    "dcp": lambda trainer: partial(load_with_dcp, trainer),
    "control (nothing)": lambda trainer: lambda: None,
}


def time_restore(name):
    load = LOADERS[name](make(stop_at_step=1))
    gc.collect()
    with contextlib.redirect_stdout(io.StringIO()):
        return timed(load)


def restore():
    """Into a model that is built and has not trained, from a warm page cache.

    A real resume is a new process, which must get its memory from the kernel. One that has
    restored before reuses what it freed.
    """
    with scratch(), fresh_processes() as pool:
        (trained := make(stop_at_step=1)).fit()
        accelerator_for(trained).save_state("accelerate")
        dcp.save(dcp_state(trained), checkpoint_id="dcp")
        del trained
        new, used = defaultdict(list), defaultdict(list)
        for name in [*LOADERS] * (ROUNDS + 1):
            used[name].append(time_restore(name))
        for name in [*LOADERS] * ROUNDS:
            new[name].append(pool.apply(time_restore, [name]))
    used = {name: times[1:] for name, times in used.items()}
    for title, results in (("in a new process", new), ("in a used process", used)):
        median = report(f"Restore {title}", results)
        ratios = (median["trainloop (all of fit)"] / median[name] for name in ("accelerate", "dcp"))
        print("  against accelerate {:.2f}x, dcp {:.2f}x".format(*ratios))


def fresh_processes():
    return multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1)


def peak(config):
    with contextlib.redirect_stdout(io.StringIO()):
        make(save_every_steps=2, **config).fit()
    # Not getrusage, whose peak a child inherits.
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e9


def memory():
    runs = {"control (no folder)": {"checkpoint_dir": None, "stop_at_step": 4}}
    for mode, background in (("background", True), ("blocking", False)):
        common = {"checkpoint_dir": mode, "save_in_background": background}
        runs |= {
            f"{mode}, fresh": common | {"stop_at_step": 4},
            f"{mode}, resumed": common | {"stop_at_step": 8},
        }
    with scratch(), fresh_processes() as pool:
        peaks = {name: [pool.apply(peak, [config])] for name, config in runs.items()}
    report("Peak resident memory", peaks, "GB")


if __name__ == "__main__":
    for name in ["save"] if ON_GPU else sys.argv[1:] or ("save", "restore", "frozen", "memory"):
        globals()[name]()
