"""A small run whose every shape and count divides badly among two, three or four processes."""

from functools import partial

from torch import nn

from tests.support import Augmented, build
from trainloop import SeededLoader
from trainloop.schedules import warmup_cosine


class Block(nn.Module):
    def __init__(self, width=6):
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(width), nn.Dropout(0.2)
        self.up, self.down = nn.Linear(width, 2 * width + 1), nn.Linear(2 * width + 1, width)

    def forward(self, x):
        return x + self.down(self.drop(self.up(self.norm(x)).tanh()))


class Stack(nn.Module):
    def __init__(self, depth=2, width=6):
        super().__init__()
        self.first = nn.Linear(4, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.head = nn.Linear(width, 3)

    def forward(self, x):
        h = self.first(x / 30)
        for block in self.blocks:
            h = block(h)
        return self.head(h)


def loader(drop_last=False):
    """With five batches in a step, an epoch's third and last step has one batch, a short one."""
    return SeededLoader(Augmented(32), 3, drop_last=drop_last)


def make(loader=loader, drop_last=False, **options):
    defaults = {
        "model": Stack,
        "loader": loader(drop_last=True) if drop_last else loader(),
        "eval_loader": SeededLoader(Augmented(13), 3),
        "scheduler": partial(warmup_cosine, warmup_steps=1),
        "batches_per_step": 5,
        "epochs": 2,
        "log_every_steps": 1,
    }
    return build(**defaults | options)
