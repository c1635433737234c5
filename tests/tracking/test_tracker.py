"""State on a subclass is found, with no registration."""

import copy
import dataclasses
import enum
import random
import threading
import time
from collections import Counter, defaultdict, deque, namedtuple
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from tests.support import Augmented, assert_exact, build, checkpoints, network
from trainloop import ResumeError, SeededLoader, Trainer, UsageError

Pair = namedtuple("Pair", "step loss")
Phase = enum.Enum("Phase", "WARM COLD")


@dataclasses.dataclass
class Totals:
    count: int = 0
    losses: list = dataclasses.field(default_factory=list)


class Tally:
    def __init__(self):
        self.value, self.rule = 0.0, abs

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class Hoarding(Trainer):
    """The format fixtures were written by this class, so its attributes must stay as they are."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self._count, self.text, self.later, self.doomed = 0, "", None, 1
        self.tensor, self.array = torch.zeros(2), np.zeros(2)
        self.history = {"loss": []}
        self.alias, self.reset = self.history["loss"], []
        self.recent, self.counts, self.groups = deque(maxlen=3), Counter(), defaultdict(list)
        self.generators = [torch.Generator(), np.random.default_rng(0), random.Random(0)]
        self.legacy = np.random.RandomState(0)
        self.tallies, self.totals, self.pairs = {"a": Tally()}, Totals(), [Pair(0, 0.0)]
        self.phase, self.lock, self.activation = Phase.WARM, threading.Lock(), torch.tanh
        self.snapshot, self.temperature = copy.deepcopy(self.model), nn.Parameter(torch.ones(()))
        self.optimizer.add_param_group({"params": [self.temperature]})
        self.head = self.model[4]

    def compute_loss(self, batch):
        loss = super().compute_loss(batch) * self.temperature
        value = loss.item() + self.generators[1].random() + self.generators[2].random()
        value += torch.rand((), generator=self.generators[0]).item() + self.legacy.randn()
        self._count += 1
        self.text += "é"
        self.tensor += value
        self.array += value
        self.later = (loss.detach(), np.float32(value), {self._count})
        for collection in (self.alias, self.recent, self.reset, self.groups[self._count % 2]):
            collection.append(value)
        self.counts[self._count % 3] += 1
        self.tallies["a"].value += value
        self.totals.count += 1
        self.pairs.append(Pair(self._count, value))
        return loss

    def on_epoch_end(self):
        self.phase, self.reset, self.totals = Phase.COLD, [], Totals(losses=[self.totals.count])
        self.snapshot, self.born_late = (
            copy.deepcopy(self.model),
            np.random.default_rng(self._count),
        )
        vars(self).pop("doomed", None)


def test_everything_on_self_comes_back():
    assert_exact(lambda: build(Hoarding))
    (reference := build(Hoarding, checkpoint_dir=None)).fit()
    build(Hoarding, stop_at_step=7).fit()
    (resumed := build(Hoarding)).fit()
    names = "_count text history recent counts groups totals pairs phase reset"
    for name in names.split():
        assert getattr(resumed, name) == getattr(reference, name)
        assert type(getattr(resumed, name)) is type(getattr(reference, name))
    assert resumed.tensor.equal(reference.tensor) and (resumed.array == reference.array).all()
    assert resumed.tallies["a"].value == reference.tallies["a"].value
    assert resumed.alias is resumed.history["loss"] and resumed.head is resumed.model[4]
    assert not hasattr(resumed, "doomed")


def test_going_back_on_the_same_trainer_forgets_what_came_later():
    trainer = build(Hoarding, save_every_steps=1)
    digest = trainer.fit().digest
    assert trainer.fit(resume_from="ckpt/step_1").digest == digest


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator, self.hidden = torch.Generator().manual_seed(0), None
        self.register_buffer("drift", torch.zeros(3), persistent=False)
        self.register_buffer("log", torch.zeros(0))

    def forward(self, x):
        self.drift = self.drift + torch.rand(3, generator=self.generator).to(x.device)
        self.log = torch.cat([self.log, x.detach().mean()[None]])
        carried, self.hidden = self.hidden, x.detach().mean()
        return x + self.drift * self.log.sum() * (1 if carried is None else carried)


class Meddling(Trainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.model[0].requires_grad_(False)

    def train_step(self, batches):
        if self.state.step == 5:
            self.model[0].requires_grad_(True)
            self.optimizer.add_param_group({"params": self.model[0].parameters(), "lr": 0.1})
            self.model[1].eval()
        return super().train_step(batches)

    def on_epoch_end(self):
        self.model[3].p += 0.2
        self.loader.dataset.shift += 1


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_what_training_changes_outside_a_state_dict(workers):
    def make(**config):
        return build(
            Meddling,
            model=lambda: network().append(Noisy()),
            optimizer=lambda model: torch.optim.AdamW(model[1:].parameters()),
            loader=SeededLoader(Augmented(), 4, **workers),
            **config,
        )

    assert_exact(make)
    make(stop_at_step=8).fit()
    (resumed := make(stop_at_step=9)).fit()
    assert resumed.model[0].weight.requires_grad and len(resumed.optimizer.param_groups) == 2
    assert (resumed.model[3].p, resumed.loader.dataset.shift) == (0.5, 1)


def test_a_saved_attribute_that_is_gone_is_refused():
    class Keeping(Trainer):
        def __init__(self, *args, keep, **kwargs):
            super().__init__(*args, **kwargs)
            if keep:
                self.tally = Tally()

    build(Keeping, arguments={"keep": True}, stop_at_step=2).fit()
    with pytest.raises(ResumeError, match="trainer.tally"):
        build(Keeping, arguments={"keep": False}).fit()
    assert build(Keeping, arguments={"keep": False}).fit(allow_change="tally").finished


def half_frozen(offset=0.0):
    model = network()
    model[0].requires_grad_(False).weight.add_(offset)
    return model


def test_frozen_weights_can_be_left_out_and_are_checked():
    make = partial(build, model=half_frozen, save_frozen=False)
    assert_exact(make)
    make(stop_at_step=2).fit()
    assert {"0.weight", "4.weight"} & load_file("ckpt/latest/model.safetensors").keys() == {
        "4.weight"
    }
    with pytest.raises(ResumeError, match="frozen weight model.0.weight"):
        make(model=partial(half_frozen, 1e-3)).fit()


@pytest.mark.parametrize(
    "edit",
    [lambda w: w[3, 1].add_(1), lambda w: w.data.mul_(0.5), lambda w: w.data[0, 1].add_(1)],
    ids=["one element", "through .data", "one element through .data"],
)
def test_a_frozen_weight_that_is_edited_in_place_is_saved(edit):
    class Editing(Trainer):
        def on_epoch_end(self):
            edit(self.model[0].weight)

    def model():
        return nn.Sequential(nn.Linear(4, 300).requires_grad_(False), nn.Linear(300, 3))

    make = partial(build, Editing, model=model, save_frozen=False)
    assert_exact(make)
    make().fit()
    assert checkpoints() == {"epoch_0", "epoch_1", "epoch_2"}
    assert all("0.weight" in load_file(f"ckpt/{name}/model.safetensors") for name in checkpoints())


class Wrapping(torch.optim.Optimizer):
    """As SAM and Lookahead are written: the state is in an inner optimizer and in attributes."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.inner, self.calls = torch.optim.SGD(self.param_groups, 0.1, momentum=0.9), 0
        self.param_groups = self.inner.param_groups
        self.first_group = self.param_groups[0]

    def step(self):
        self.calls += 1
        self.first_group["lr"] = 0.1 / self.calls
        self.inner.step()


def test_an_optimizer_with_state_of_its_own():
    assert_exact(lambda: build(optimizer=Wrapping))


class Recurrent(nn.Linear):
    hidden = None

    def forward(self, x):
        carried = 0 if self.hidden is None else self.hidden.detach()
        output = super().forward(x) + carried
        self.hidden = output.mean()
        return output


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    "wrap", [lambda layer: layer, nn.utils.weight_norm, nn.utils.spectral_norm]
)
def test_a_tensor_that_a_layer_keeps_with_its_graph(wrap):
    assert_exact(lambda: build(model=lambda: wrap(Recurrent(4, 3))))


class Ring(list):
    def __init__(self):
        self.position = 0


def test_a_containers_attributes_and_new_named_tuples():
    class Replaying(Trainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.ring = Ring()

        def compute_loss(self, batch):
            self.ring.position += 1
            self.ring.append(Pair(self.ring.position, batch[0]))
            return super().compute_loss(batch) * self.ring[-1].step

    assert_exact(lambda: build(Replaying))


@pytest.mark.parametrize(
    "swap",
    [
        lambda model: model.__setitem__(2, nn.ReLU()),
        lambda model: setattr(model, "activation", torch.relu),
    ],
)
def test_a_swap_inside_the_model_is_named(swap):
    class Swapping(Trainer):
        def on_epoch_end(self):
            swap(self.model)

    trainer = build(Swapping)
    trainer.model.activation = torch.tanh
    with pytest.raises(UsageError, match="model.* cannot be saved"):
        trainer.fit()


def test_clocks_and_tokenizers_on_self_are_no_obstacle():
    transformers = pytest.importorskip("transformers")

    class Typical(Trainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.args = SimpleNamespace(started=time.time(), scale=2)
            self.tokenizer = transformers.BertTokenizer(vocab={"[PAD]": 0, "[UNK]": 1})
            self.dataset = self.loader.dataset

        def on_epoch_end(self):
            self.tokenizer(["a", "b c"], padding=True, truncation=True, max_length=9)
            self.dataset.shift += 1

    build(Typical, stop_at_step=6).fit()
    assert build(Typical).fit().finished
