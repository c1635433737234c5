"""A step on several processes, against a hand-written DistributedDataParallel loop.

torchrun --nproc-per-node 2 tests/benchmarks/processes.py
"""

import sys
from functools import partial
from pathlib import Path

import loops
import torch
import torch.nn.functional as F
from harness import ROOT, interleave, report
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from trainloop import SeededLoader, TrainConfig, Trainer
from trainloop.parallel import processes

sys.path.insert(0, str(ROOT / "recipes"))
from pretrain_gpt import GPT, Corpus, Passages

STEPS = 20
corpus = Corpus(None, 64)
dataset = Passages(corpus, "train")


def loss_fn(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def by_hand(model, batch_size):
    wrapped, optimizer = DistributedDataParallel(model), torch.optim.AdamW(model.parameters())
    loader = DataLoader(dataset, batch_size, sampler=DistributedSampler(dataset))
    for _, (inputs, targets) in zip(range(STEPS), loader, strict=False):
        loss_fn(wrapped(inputs), targets).backward()
        optimizer.step()
        optimizer.zero_grad()


def ours(model, batch_size):
    folder = processes.gather(Path.cwd() / "ckpt")[0]
    config = TrainConfig(max_steps=STEPS, device="cpu", checkpoint_dir=folder)
    Trainer(
        model, torch.optim.AdamW, SeededLoader(dataset, batch_size), config, loss_fn=loss_fn
    ).fit()


def measure(loop, layers, width, batch_size):
    model = GPT(corpus, layers, 4, width, 0.0)
    return loops.pace(model, partial(loop, batch_size=batch_size), skip=3)


processes.join()
for shape in ((2, 64, 32), (4, 256, 8)):
    names = {"DDP by hand": by_hand, "control (the same again)": by_hand, "trainloop": ours}
    results = interleave({name: partial(measure, loop, *shape) for name, loop in names.items()}, 5)
    if processes.is_main():
        median = report("A GPT of {} layers, width {}, batch {}".format(*shape), results, "ms", 1e3)
        print(f"  trainloop takes {median['trainloop'] / median['DDP by hand']:.3f}x as long")
