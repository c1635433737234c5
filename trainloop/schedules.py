"""Learning-rate schedules, for `Trainer(scheduler=...)` with or without `functools.partial`."""

import math
from dataclasses import dataclass

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR


@dataclass
class _WarmupThenDecay:
    """A class and not a closure, so that a refused resume can name the field that changed."""

    cosine: bool
    total_steps: int
    warmup_steps: int
    final_ratio: float

    def __call__(self, step: int) -> float:
        if step < self.warmup_steps:
            return step / self.warmup_steps
        done = min(1.0, (step - self.warmup_steps) / max(1, self.total_steps - self.warmup_steps))
        left = (1 + math.cos(math.pi * done)) / 2 if self.cosine else 1 - done
        return self.final_ratio + (1 - self.final_ratio) * left


def warmup_linear(
    optimizer: Optimizer, total_steps: int, warmup_steps: int = 0, final_ratio: float = 0.0
) -> LambdaLR:
    """Rise from 0 to the optimizer's rate, then fall in a line to `final_ratio` of it."""
    return LambdaLR(optimizer, _WarmupThenDecay(False, total_steps, warmup_steps, final_ratio))


def warmup_cosine(
    optimizer: Optimizer, total_steps: int, warmup_steps: int = 0, final_ratio: float = 0.0
) -> LambdaLR:
    """Rise from 0 to the optimizer's rate, then fall along a cosine to `final_ratio` of it."""
    return LambdaLR(optimizer, _WarmupThenDecay(True, total_steps, warmup_steps, final_ratio))
