import pytest
import torch
from torch import nn

from trainloop.schedules import warmup_cosine, warmup_linear


def test_schedules_have_the_stated_shape():
    def rates(schedule, **options):
        optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr=1.0)
        return [schedule(optimizer, 6, 2, **options).lr_lambdas[0](step) for step in range(8)]

    assert rates(warmup_linear) == [0, 0.5, 1, 0.75, 0.5, 0.25, 0, 0]
    assert rates(warmup_cosine, final_ratio=0.2)[2::2] == pytest.approx([1, 0.6, 0.2])
