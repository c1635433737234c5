"""Evaluating never changes training."""

from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch import nn

from tests.support import Augmented, assert_same_end, build, setting, subclass, weights
from trainloop import SeededLoader, Trainer


@dataclass
class Heads:
    norm: nn.Module


def anneal(self):
    self.noise *= 0.9
    return self.noise


def anneal_rarely(self):
    return anneal(self) if self.state.step % 4 == 0 else self.noise


def normalise(self):
    self.heads.norm(torch.rand(4, 1, device=self.device))
    return 1 + self.heads.norm.running_mean.item()


class Drifting(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("drift", torch.zeros(4))

    def forward(self, x):
        return super().forward(x - self.drift.data.lerp_(x.mean(0), 0.1))


def turn(self):
    self.place = (self.place + 1) % 4
    return 1 + self.place


PROGRAMS = {
    "pointer into a ring": {"kind": subclass(setting(place=int), turn)},
    "number": {"kind": subclass(setting(noise=lambda: 1.0), anneal)},
    "on some steps": {"kind": subclass(setting(noise=lambda: 1.0), anneal_rarely)},
    "generator": {
        "kind": subclass(
            setting(own=torch.Generator), lambda self: torch.rand((), generator=self.own)
        )
    },
    "list": {
        "kind": subclass(setting(seen=list), lambda self: self.seen.append(1) or len(self.seen))
    },
    "module in a record": {
        "kind": subclass(setting(heads=lambda: Heads(nn.BatchNorm1d(1))), normalise)
    },
    "buffer": {"model": Drifting},
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_run_ends_alike_with_and_without_evaluation(name):
    (plain := build(**PROGRAMS[name], checkpoint_dir=None)).fit()
    scored = partial(
        build, **PROGRAMS[name], eval_loader=SeededLoader(Augmented(7), 4), eval_every_steps=4
    )
    assert assert_same_end(scored, stops=[2, 3, 7, 10]) == weights(plain)


def test_a_change_that_the_steps_take_back_counts_the_same_after_a_resume():
    def step(self):
        if self.state.batch in (1, 3) or not self.model.training:
            self.sign = -self.sign
        return 2 + self.sign

    kind = subclass(setting(sign=lambda: 1), step)
    assert_same_end(lambda **c: build(kind, eval_loader=SeededLoader(Augmented(4), 4), **c), [3])


def test_what_only_an_evaluation_collects_is_kept_and_so_is_what_eval_metrics_sets():
    class Collecting(Trainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.losses, self.batches, self.seen = [], 0, []

        def compute_loss(self, batch):
            self.batches += 1
            if not self.model.training:
                self.losses.append(1.0)
            return super().compute_loss(batch)

        def eval_metrics(self, outputs):
            self.seen.append(self.batches)
            self.batches = 0
            return outputs

    (trainer := build(Collecting, eval_loader=SeededLoader(Augmented(7), 4))).fit()
    assert (len(trainer.losses), trainer.seen) == (6, [7, 7, 7])
