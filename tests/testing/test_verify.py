"""`verify` finds and explains planted faults."""

import itertools
import os
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.support import ROOT, Augmented, build, python, sample
from trainloop import SeededLoader, Trainer
from trainloop.testing import assert_resumes_exactly

CALLS = itertools.count(1)


class Scaled(Trainer):
    def compute_loss(self, batch):
        return super().compute_loss(batch) * self.factor()


class CountingGlobally(Scaled):
    def factor(self):
        return next(CALLS)


class CountingInClosure(Scaled):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        numbers = itertools.count(1)
        self.factor = lambda: next(numbers)


class Transient(Scaled):
    transient = ("calls",)

    def factor(self):
        self.calls = getattr(self, "calls", 0) + 1
        return self.calls


class Forgetful:
    def __init__(self):
        self.kept = self.forgotten = 0

    def state_dict(self):
        return {"kept": self.kept}

    def load_state_dict(self, state):
        self.kept = state["kept"]


class Omitting(Scaled):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.counter = Forgetful()

    def factor(self):
        self.counter.kept += 1
        self.counter.forgotten += 1
        return self.counter.forgotten


class Clocked(Augmented):
    def __getitem__(self, index):
        return sample(index, time.perf_counter() % 1)


def unseeded():
    torch.seed()
    return torch.nn.Linear(4, 3)


LOST = "Lost at the resume: continued from step 2.*at step 3, first in"


@pytest.mark.parametrize(
    ("options", "explanation"),
    [
        ({"kind": CountingGlobally}, f"{LOST}.*variable CALLS.*no plain data"),
        ({"kind": CountingInClosure}, f"{LOST}.*variable numbers"),
        ({"kind": Transient}, f"{LOST}.*self.calls.*`transient`"),
        ({"kind": Omitting}, f"{LOST}.*self.counter.forgotten.*state_dict"),
        (
            {"loader": SeededLoader(Clocked(), 4)},
            "Not repeatable.*step 1, first in the batch.*clock",
        ),
        ({"model": unseeded}, "Not repeatable.*step 0, first in model.weight.*seed_everything"),
    ],
)
def test_a_planted_fault_is_found_and_explained(options, explanation):
    needs_fresh_process = options.get("kind") is CountingGlobally
    with pytest.raises(AssertionError, match=f"(?s){explanation}"):
        assert_resumes_exactly(partial(build, **options), fresh_processes=needs_fresh_process)


def tangle():
    nodes = [SimpleNamespace() for _ in range(40)]
    for node in nodes:
        node.others = list(nodes)
    return nodes[0]


UNHASHABLE = np.ma.masked


class Tangled(Trainer):
    transient = ("graph",)

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.graph, self.kept = tangle(), tangle()

    def on_epoch_end(self):
        self.kept.others[7].seen = UNHASHABLE is None


def test_cycles_and_globals_without_a_hash_are_no_obstacle():
    table = assert_resumes_exactly(partial(build, Tangled), fresh_processes=False)
    assert table.count("exact") == 3


def test_it_does_not_advise_seeding_a_run_that_is_seeded():
    def make():
        trainer = build()
        trainer.noise = torch.tensor(list(os.urandom(8)))
        return trainer

    with pytest.raises(
        AssertionError, match="(?s)step 0, first in trainer.noise.*own seed"
    ) as error:
        assert_resumes_exactly(make, fresh_processes=False)
    assert "Call seed_everything" not in str(error.value)


def test_it_crosses_the_end_of_an_epoch_however_long():
    def make():
        return build(loader=SeededLoader(Augmented(10**9), 4), epochs=1, batches_per_step=2)

    table = assert_resumes_exactly(make, fresh_processes=False)
    places = [line.split()[:3] for line in table.splitlines()[1:-1]]
    assert places == [["2", "0", "4"], ["3", "1", "0"], ["4", "1", "2"]]


def test_a_build_that_a_fresh_process_cannot_import_is_named():
    with pytest.raises(TypeError, match="top level"):
        assert_resumes_exactly(lambda: build())


def test_the_command_passes_the_embedded_default_and_touches_no_run_folder():
    result = python("-m", "trainloop", "verify", ROOT / "recipes/pretrain_gpt.yaml")
    assert (result.returncode, result.stdout.count("exact")) == (0, 3), result.stderr
    assert not any(Path().iterdir())
