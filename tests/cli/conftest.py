import sys
from pathlib import Path

import pytest

from trainloop.cli.main import main

RECIPE = """\
data:
  size: 18

model:
  _target_: tests.support.network
  dropout: 0.3

optimizer:
  _target_: torch.optim.AdamW
  lr: 0.01

scheduler:
  _target_: trainloop.schedules.warmup_linear

loss_fn:
  _target_: torch.nn.functional.cross_entropy

loader:
  _target_: trainloop.SeededLoader
  dataset:
    _target_: tests.support.Augmented
    size: ${data.size}
  batch_size: 4

eval_loader: ${loader}

train:
  epochs: 2
  device: cpu
"""


@pytest.fixture
def recipe_file():
    Path("r.yaml").write_text(RECIPE)
    return Path("r.yaml")


@pytest.fixture
def cli(capsys, monkeypatch, recipe_file):
    """Runs the command line in this process. Returns the exit status and all that was printed."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return status, "".join(capsys.readouterr())

    return run
