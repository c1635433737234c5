"""Long lists come back with every bit, type and shared object."""

import json
import random
from collections import deque, namedtuple
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.checkpoint.test_damage import forge
from tests.checkpoint.test_encoding import bits
from tests.support import DEVICES, assert_same_end, build, network, setting, subclass
from trainloop import UsageError, load_weights
from trainloop.checkpoint import format

Move = namedtuple("Move", "state action reward following done")


@dataclass(slots=True)
class Slotted:
    state: object


class Plain:
    def __init__(self, state):
        self.state = state


def picture(number):
    return torch.full((2, 3, 4), float(number)).permute(2, 0, 1)


ROWS = [
    lambda n: Move(torch.full((3,), n / 7), n, n / 3, None if n % 9 else torch.ones(3), n % 2 == 0),
    lambda n: (np.full(2, n, "f4"), np.int64(n), str(n), np.array(n)),
    lambda n: {"ids": list(range(n % 5)), "score": float("nan") if n % 7 else -0.0},
    lambda n: {f"key {n % 3}": 2**70 + n},
    lambda n: [torch.zeros(n % 4, dtype=torch.bfloat16), picture(n), torch.tensor(n)],
    lambda n: deque([n], 2),
    lambda n: n / 9,
]


def restored(make):
    def step(self):
        self.buffer = make(self)

    build(subclass(step=step), stop_at_step=1).fit(restart=True)
    (trainer := build(subclass(step=step), stop_at_step=1)).fit()
    return trainer.buffer


@pytest.mark.parametrize("seed", range(12))
def test_any_mixture_of_rows_round_trips(seed):
    def rows(self):
        chooser = random.Random(seed)
        kinds = chooser.sample(ROWS, chooser.randrange(1, 4))
        return [chooser.choice(kinds)(number) for number in range(chooser.choice([70, 900]))]

    assert bits(restored(rows)) == bits(rows(None))


@pytest.mark.parametrize("cls", [Slotted, Plain])
def test_objects_and_long_dicts(cls):
    buffer = restored(lambda self: {number: cls(torch.tensor([number])) for number in range(200)})
    assert [(key, type(row), row.state.item()) for key, row in buffer.items()] == [
        (number, cls, number) for number in range(200)
    ]


def test_a_tensor_that_rows_share_stays_one():
    def rows(self):
        states = [torch.tensor([float(number)]) for number in range(201)]
        moves = [Move(states[n], 0, 0.0, states[n + 1], False) for n in range(200)]
        return {"last": states[-1], "moves": moves + moves[:80], "middle": states[100]}

    buffer = restored(rows)
    moves = buffer["moves"]
    assert all(moves[n].following is moves[n + 1].state for n in range(199))
    assert buffer["last"] is moves[199].following and buffer["middle"] is moves[100].state
    assert moves[205].state is moves[5].state and moves[5].state.untyped_storage().nbytes() == 4


@pytest.mark.parametrize("device", DEVICES[:2])
def test_a_buffer_that_starts_filled(device):
    def filled():
        return deque((Move(torch.rand(3), 0, 0.0, {"uses": 0}, False) for _ in range(1500)), 1600)

    def step(self):
        self.buffer.extend(
            Move(torch.rand(3, device=device), 1, 0.0, {"uses": 0}, False) for _ in range(90)
        )
        moves = random.sample(self.buffer, 50)
        for move in moves:
            move.following["uses"] += 1
            move.state.mul_(0.9)
        assert self.buffer[-100].state.device.type == device or self.state.step == 0
        return sum(move.state.sum().item() + move.following["uses"] for move in moves) / 50

    assert_same_end(
        lambda **config: build(subclass(setting(buffer=filled), step), device=device, **config)
    )


def test_many_tensors_are_stacked():
    assert len(restored(lambda self: list(map(Move, *[torch.rand(9000, 2)] * 5)))) == 9000
    files = json.loads(Path("ckpt/step_1/manifest.json").read_text())["files"]
    assert len(files["columns.safetensors"]["tensors"]) == 5


def test_a_state_that_could_not_be_read_is_not_written(monkeypatch):
    monkeypatch.setattr(format, "_MAX_HEADER_BYTES", 20_000)
    with pytest.raises(UsageError, match="separate tensors, such as trainer.buffer"):
        restored(lambda self: [torch.zeros(size) for size in range(300)])
    assert not Path("ckpt/step_1").exists()


def test_a_checkpoint_that_cannot_be_opened_is_passed_over(capsys):
    digest = build(checkpoint_dir=None).fit().digest
    build(stop_at_step=7).fit()
    forge("ckpt/step_7", lambda text: text[:-9])
    load_weights(network(), "ckpt/step_7")
    assert build().fit().digest == digest
    assert "Passing over a checkpoint: ckpt/step_7 cannot be read" in capsys.readouterr().out
