"""Plain objects are saved wherever they sit, and what cannot come back is refused by its path."""

import copy
import dataclasses
import datetime
import enum
import gc
import itertools
import logging
import os
import pickle
import queue
import random
import threading
from collections import OrderedDict, defaultdict, deque, namedtuple
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader
from tqdm import tqdm

from tests.checkpoint.test_damage import forge
from tests.support import (
    DEVICES,
    Augmented,
    assert_same_end,
    build,
    checkpoints,
    in_fork,
    network,
    setting,
    subclass,
    weights,
)
from trainloop import ResumeError, SeededLoader, Trainer, UsageError
from trainloop.checkpoint import manifest

Pair = namedtuple("Pair", "first second")
Phase = enum.Enum("Phase", "WARM COLD")


class Meter:
    def __init__(self, total=0.0):
        self.total = total

    def add(self, value=0.1):
        self.total += value
        return self.total


class Slotted:
    __slots__ = ("total", "__hidden")

    def __init__(self):
        self.total = self.__hidden = 0.0

    def add(self):
        self.total, self.__hidden = self.__hidden + 0.1, self.total + 0.2
        return self.total


@dataclasses.dataclass(frozen=True)
class Frozen:
    total: float


def grow_ring(self):
    link = SimpleNamespace(value=self.state.step / 9, owner=self, next=self.ring.next)
    link.previous, self.ring.next.previous, self.ring.next = self.ring, link, link
    return 1 + self.ring.next.next.value + self.ring.previous.value


def ring():
    first = SimpleNamespace(value=0.0)
    first.next = first.previous = first
    return first


def grow_chain(self):
    for _ in range(400):
        self.chain = SimpleNamespace(rest=self.chain, depth=getattr(self.chain, "depth", 0) + 1)
    return self.chain.rest.rest.depth / 1000


def average_by(key):
    def step(self):
        for parameter in self.model.parameters():
            self.averages.setdefault(key(parameter), parameter.detach() * 0).add_(
                parameter.detach()
            )
        return 1 + self.averages[key(self.model[0].bias)].sum().abs() / 50

    return step


def replace_all(self):
    self.old, self.meter = self.meter, Meter(self.meter.total + 0.1)
    self.record = Frozen(self.old.total), Pair(Phase.COLD, {Phase.WARM}), self.meter.add
    self.when = datetime.date(2020, 1, 1) + datetime.timedelta(self.state.step), Path("a")
    self.by_name = defaultdict(Meter, a=self.meter)
    return self.by_name["b"].add() + self.record[2]()


def draw_from(self):
    features, _ = next(iter(self.other))
    return 1 + features[0, 0] / 20


def other_loader():
    return DataLoader(Augmented(), 4, shuffle=True, generator=torch.Generator().manual_seed(3))


def double_large(self):
    if self.state.step == 6:
        self.large = self.large * 2
        gc.collect()
    return self.large[0]


class Keyed:
    def __init__(self, number, owner):
        self.owner, self.number = owner, number

    def __hash__(self):
        return self.number


def add_key(self):
    table = self.table = {}
    table[Keyed(self.state.step, table)] = np.dtype("float32")


PROGRAMS = {
    "large tensor that is freed": subclass(
        setting(large=lambda: torch.ones(400_000)), double_large
    ),
    "keys with a hash of their own": subclass(step=add_key),
    "meter": subclass(setting(meter=Meter), lambda self: self.meter.add()),
    "slots": subclass(setting(meter=Slotted), lambda self: self.meter.add()),
    "in a module": subclass(
        lambda self: setattr(self.model[0], "meter", Meter()),
        lambda self: self.model[0].meter.add(),
    ),
    "input that a layer keeps": subclass(
        step=lambda self: setattr(self.model[0], "last", torch.ones(2, requires_grad=True))
    ),
    "made late": subclass(step=lambda self: vars(self).setdefault("meter", Meter()).add()),
    "replaced": subclass(setting(meter=Meter), replace_all),
    "cycle": subclass(setting(ring=ring), grow_ring),
    "linked list": subclass(setting(chain=lambda: None), grow_chain),
    "keyed by parameters": subclass(setting(averages=dict), average_by(lambda one: one)),
    "keyed by their ids": subclass(setting(averages=dict), average_by(id)),
    "second loader": subclass(setting(other=other_loader), draw_from),
    "order of a dict": subclass(
        setting(recent=lambda: OrderedDict(a=1.0, b=2.0, c=3.0)),
        lambda self: self.recent.move_to_end(next(iter(self.recent))) or [*self.recent.values()][0],
    ),
    "attribute of a weight": subclass(
        step=lambda self: vars(self.model[0].bias).setdefault("meter", Meter()).add()
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_is_saved(name):
    assert_same_end(partial(build, PROGRAMS[name]))
    trainer = build(PROGRAMS[name], save_every_steps=4)
    assert trainer.fit().digest == trainer.fit("ckpt/step_4").digest


def test_an_unchanged_part_is_neither_stored_nor_put_back():
    def make(root, **config):
        def options():
            return {"log_dir": root, "steps": 0, "table": Meter(np.ones(500_000))}

        def step(self):
            self.options["steps"] += 1
            self.copied = self.options | {"more": 1}

        return build(subclass(setting(options=options), step), **config)

    make("/first", stop_at_step=3).fit()
    assert b"/first" not in Path("ckpt/step_3/state.json").read_bytes()
    assert sum(file.stat().st_size for file in Path("ckpt/step_3").iterdir()) < 100_000
    (resumed := make("/second", stop_at_step=3)).fit()
    assert resumed.options["log_dir"] == resumed.copied["log_dir"] == "/second"
    assert resumed.options["steps"] == 3 and resumed.copied["table"] is resumed.options["table"]


def test_a_hook_may_be_removed():
    def start(self):
        self.handles = [self.model.register_forward_hook(lambda layer, inputs, out: 2 * out)]

    kind = subclass(start, epoch_end=lambda self: self.handles[0].remove(), transient=["handles"])
    assert_same_end(partial(build, kind))


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


def test_a_reparametrised_lstm():
    def model():
        return nn.utils.parametrizations.weight_norm(Recurrent(4, 3), "weight_hh_l0")

    assert_same_end(partial(build, model=model))


def test_pruning_again_and_again():
    def cut(self):
        prune.l1_unstructured(self.model[0], "weight", 0.2)

    assert_same_end(partial(build, subclass(cut, epoch_end=cut)))


def test_a_module_with_helpers_may_be_replaced_by_a_copy():
    def start(self):
        self.model.meter, self.model.recurrent = Meter(), nn.LSTM(1, 1)
        self.teacher = copy.deepcopy(self.model)

    def step(self):
        return self.model.meter.add() + self.teacher.meter.total + self.teacher[0].bias[0].item()

    def model():
        return Headless(*network())

    kind = subclass(start, step, lambda self: setattr(self, "teacher", copy.deepcopy(self.model)))
    assert_same_end(partial(build, kind, model=model))


class Headless(nn.Sequential):
    def forward(self, x):
        for layer in list(self)[:5]:
            x = layer(x)
        return x


def grow(self):
    self.model[4].bias.data = torch.zeros(1)


REFUSED = {
    "model._forward_hooks": lambda self: self.model.register_forward_hook(lambda *_: None),
    "model.0.weight._backward_hooks": lambda self: self.model[0].weight.register_hook(torch.relu),
    "trainer.rule": lambda self: setattr(self, "rule", lambda: 1),
    "model.0.rule": lambda self: setattr(self.model[0], "rule", lambda: 1),
    "model.0.activation": lambda self: setattr(self.model[0], "activation", torch.relu),
    "trainer.ticket": lambda self: setattr(self, "ticket", iter(range(9))),
    "trainer.meter.total": lambda self: setattr(self.meter, "total", threading.Lock()),
    "trainer.meter.numbers": lambda self: next(self.meter.numbers),
    "trainer.jobs": lambda self: self.jobs.put(1),
    "trainer.head": lambda self: setattr(self, "head", nn.Linear(1, 1)),
    "model.5": lambda self: self.model.append(nn.Identity()),
    "model.4.bias": grow,
    "trainer.teacher": lambda self: setattr(self, "teacher", copy.deepcopy(self.model)),
    "trainer.action": lambda self: setattr(self, "action", Path("marker").touch),
    "trainer.watched": lambda self: next(iter(self.watched)).add(),
}


def refused(path, **options):
    def start(self):
        self.meter, self.jobs = Meter(), queue.Queue()
        self.meter.numbers, self.teacher, self.watched = itertools.count(), self.model, {Meter()}

    return subclass(
        start, epoch_end=lambda self: self.state.epoch == 1 and REFUSED[path](self), **options
    )


@pytest.mark.parametrize("path", REFUSED)
def test_a_refusal_names_the_path_and_costs_no_step(path):
    options = {"save_every_steps": 4, "save_every_epochs": None, "keep_last": 1}
    with pytest.raises(UsageError, match=f"^{path} cannot be saved.*only if training") as refusal:
        build(refused(path), **options).fit()
    assert str(pickle.loads(pickle.dumps(refusal.value))) == str(refusal.value)
    assert checkpoints() == {"step_8", "step_10"}
    assert manifest.read(Path("ckpt/step_10"))["lacks"] == [path]

    with pytest.raises(ResumeError, match=f"step_10 lacks {path}.*transient"):
        build(refused(path), **options).fit()
    excused = refused(path, transient=[path.removeprefix("trainer.")])
    assert build(excused, stop_at_step=1).fit().step == 10


@pytest.mark.parametrize(
    "replace",
    [
        lambda self: self.model.__setitem__(4, nn.Linear(8, 3)),
        lambda self: setattr(self, "optimizer", torch.optim.AdamW(self.model.parameters())),
    ],
)
def test_a_replacement_is_refused_while_the_old_one_is_in_use(replace):
    scheduler = partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.9)
    with pytest.raises(UsageError, match="something still refers to the old one"):
        build(subclass(epoch_end=replace), scheduler=scheduler).fit()


class Average:
    def __init__(self, decay):
        self.decay, self.updates = decay, 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def test_an_allowed_change_inside_a_state_dict_takes_effect():
    def make(decay, **config):
        def step(self):
            self.average.updates += 1

        return build(subclass(setting(average=partial(Average, decay)), step), **config)

    make(0.9, stop_at_step=3).fit()
    (resumed := make(0.5)).fit(allow_change="average.decay")
    assert vars(resumed.average) == {"decay": 0.5, "updates": 15}


def test_a_checkpoint_that_lacks_something_prunes_nothing():
    with pytest.raises(UsageError):
        build(refused("trainer.rule"), keep_last=1).fit()
    assert checkpoints() == {"epoch_0", "epoch_1"}


def test_the_first_step_shows_what_cannot_be_saved():
    trainer = build(subclass(step=lambda self: setattr(self, "rule", lambda: 1)))
    with pytest.raises(UsageError, match="trainer.rule"):
        trainer.fit()
    assert checkpoints() == {"step_1"}


def test_an_iterator_on_the_trainer_is_refused_at_the_start():
    with pytest.raises(UsageError, match="trainer.numbers cannot be saved.*position"):
        build(subclass(setting(numbers=itertools.count))).fit()


def test_a_class_with_a_finalizer_is_not_rebuilt():
    class Closing:
        def __del__(self):
            pass

    with pytest.raises(UsageError, match="could not rebuild this Closing"):
        build(subclass(step=lambda self: setattr(self, "thing", Closing()))).fit()


@pytest.mark.parametrize("name", ["subprocess:Popen", "os:system", "torch:load", "std:eval"])
def test_a_checkpoint_cannot_name_a_class_of_its_own_choice(name):
    build(PROGRAMS["made late"], stop_at_step=2).fit()
    forge("ckpt/step_2", lambda text: text.replace('"Meter"', f'"{name}"'))
    with pytest.raises(ResumeError, match="does not define"):
        build(PROGRAMS["made late"]).fit()


def test_tools_are_left_alone():
    def start(self):
        self.helper = Meter()
        self.helper.logger, self.helper.bar = logging.getLogger("mine"), tqdm(disable=True)
        self.helper.file = open(os.devnull, "w")  # noqa: SIM115

    def step(self):
        self.helper.bar.update()
        self.helper.file.write("step")
        return self.helper.add()

    assert_same_end(partial(build, subclass(start, step)))


class Opening(nn.Linear):
    is_open = False

    def forward(self, x):
        if not self.is_open:
            self.is_open, self.lock = True, threading.Lock()
        with self.lock:
            return super().forward(x)


def test_a_handle_that_a_layer_opens_is_opened_again():
    assert_same_end(partial(build, model=lambda: Opening(4, 3)))


# Random nests.


class Box:
    pass


@dataclasses.dataclass(eq=False)
class Record:
    inner: object = None
    other: object = None


def boxed(value, cls=Box):
    box = cls()
    box.inner = value
    return box


WRAPPERS = [
    lambda value: [0, value],
    lambda value: (value, "a"),
    lambda value: {"inner": value, 3: None},
    lambda value: OrderedDict(inner=value),
    lambda value: deque([value], 9),
    lambda value: Pair(value, 1.5),
    lambda value: [*({"n": n} for n in range(70)), {"inner": value}],
    boxed,
    Record,
    lambda value: SimpleNamespace(inner=value),
]


def nest(value, chooser):
    for _ in range(chooser.randrange(4)):
        value = chooser.choice(WRAPPERS)(value)
    return value


def contents(value, seen):
    """Everything inside, in a fixed order. Written apart from the package's own walk."""
    if id(value) in seen or isinstance(value, str | int | float | None):
        return
    seen[id(value)] = value
    yield value
    if isinstance(value, Box | Record | SimpleNamespace):
        value = dict(sorted(vars(value).items()))
    if isinstance(value, dict | list | tuple | deque):
        for item in value.values() if isinstance(value, dict) else value:
            yield from contents(item, seen)


def disturb(self, chooser):
    everything = list(contents(self.nest, {}))
    target = chooser.choice(everything)
    news = [1.5, "text", chooser.choice(everything), torch.ones(2), torch.Generator(), [], Box()]
    new = nest(chooser.choice(news), chooser) if chooser.random() < 0.98 else lambda: 0
    if isinstance(target, dict):
        target[chooser.choice(["a", "n", 3])] = new
    elif isinstance(target, list | deque):
        target.insert(0, new) if len(target) < 9 else target.reverse()
    elif isinstance(target, Box | Record | SimpleNamespace):
        target.other = new


class Nesting(Trainer):
    def __init__(self, *args, seed, **kwargs):
        super().__init__(*args, **kwargs)
        chooser = random.Random(seed)
        parts = nn.BatchNorm1d(1), torch.Generator().manual_seed(1), torch.zeros(2)
        self.seed, self.nest = seed, nest([nest(part, chooser) for part in parts], chooser)

    def compute_loss(self, batch):
        disturb(self, random.Random(f"{self.seed} {self.state.step}"))
        factor = 1.0
        for place, one in enumerate(contents(self.nest, {})):
            if isinstance(one, nn.Module):
                assert one.weight.device == batch[0].device
                one(batch[0][:, :1])
                factor += one.running_mean.item() / 99
            elif isinstance(one, torch.Generator):
                factor += torch.rand((), generator=one).item() / (place + 1)
            elif isinstance(one, torch.Tensor):
                factor += one.add_(0.01).sum().item() / (place + 1)
        return super().compute_loss(batch) * factor

    def eval_step(self, batch):
        modules = [one for one in contents(self.nest, {}) if isinstance(one, nn.Module)]
        assert not any(module.training for module in modules)
        return {"modules": len(modules)}


@pytest.mark.parametrize("device", DEVICES[:2])
def test_random_nests_resume_exactly_or_are_refused(device):
    refusals = 0
    for seed in range(60):
        options = {"arguments": {"seed": seed}, "device": device, "epochs": 2}
        make = partial(build, Nesting, eval_loader=SeededLoader(Augmented(4), 4), **options)
        try:
            assert_same_end(make, stops=random.Random(seed).sample(range(1, 10), 1))
        except UsageError as error:
            assert "did not start with this function" in str(error)
            refusals += 1
    assert 0 < refusals < 20


# Globals.

CALLS, HISTORY, MIXUP, OPTIONS = 0, {"losses": []}, np.random.default_rng(0), Meter()


def count():
    global CALLS
    CALLS += 1
    return CALLS


COUNTERS = {"count": partial(count)}


class Shared:
    total = 0


def with_closure():
    total, generator = 0, torch.Generator().manual_seed(0)

    def step(self):
        nonlocal total
        total += 1
        return total + torch.rand((), generator=generator)

    return subclass(step=step)


TEACHER, IS_READY, LOG, IS_OPEN = nn.Linear(1, 1), False, None, False
TANGLED = np.array([ring() for _ in range(3)])


def ask_teacher(self):
    global IS_READY
    if not IS_READY:
        TEACHER.load_state_dict({"weight": torch.ones(1, 1), "bias": torch.ones(1)})
        IS_READY = True
    return TEACHER(torch.ones(1)).item() + len(TANGLED)


def write_log(self):
    global LOG, IS_OPEN, CALLS
    if not IS_OPEN:
        LOG, IS_OPEN = open(os.devnull, "w"), True  # noqa: SIM115
    CALLS += LOG.write("step")
    return CALLS


GLOBALS = {
    "module behind a flag": lambda: subclass(step=ask_teacher),
    "file behind a flag": lambda: subclass(step=write_log),
    "counter in a helper": lambda: subclass(step=lambda self: count()),
    "generator": lambda: subclass(step=lambda self: MIXUP.beta(0.4, 0.4)),
    "container": lambda: subclass(
        step=lambda self: HISTORY["losses"].append(1) or len(HISTORY["losses"])
    ),
    "helper's field": lambda: subclass(step=lambda self: OPTIONS.add()),
    "class attribute": lambda: subclass(
        step=lambda self: setattr(Shared, "total", Shared.total + 1) or Shared.total
    ),
    "closure": with_closure,
    "default argument": lambda: subclass(step=lambda self, seen=[]: seen.append(1) or len(seen)),
    "through a registry": lambda: subclass(step=lambda self: COUNTERS["count"]()),
}


@pytest.mark.parametrize("name", GLOBALS)
def test_plain_data_that_the_code_names_is_saved(name):
    assert_same_end(lambda **config: build(GLOBALS[name](), **config), run=in_fork)


def test_a_global_stays_saved_after_a_resume_in_the_process_that_set_it():
    def epoch_end(self):
        Shared.total = 5

    make = partial(
        build,
        subclass(
            step=lambda self: Shared.total + 1,
            epoch_end=lambda self: self.state.epoch or epoch_end(self),
        ),
    )

    def end(**config):
        (trainer := make(**config)).fit()
        return weights(trainer)

    in_fork(lambda: [end(stop_at_step=6), end(stop_at_step=7)])
    assert in_fork(end) == in_fork(partial(end, checkpoint_dir=None))


def test_going_back_on_the_same_trainer_undoes_later_globals():
    def digests():
        kind = subclass(
            step=lambda self: 1 + CALLS, epoch_end=lambda self: self.state.epoch and count()
        )
        trainer = build(kind)
        return trainer.fit().digest, trainer.fit("ckpt/epoch_0").digest

    assert len(set(in_fork(digests))) == 1


def test_a_transient_global_is_left_alone():
    kind = subclass(step=lambda self: count(), transient=["globals.CALLS"])
    in_fork(lambda: build(kind, stop_at_step=7).fit().step)
    assert in_fork(lambda: build(kind).fit().step and CALLS) == 8


class Mixing(Augmented):
    def __getitem__(self, index):
        return super().__getitem__(index + 0 * MIXUP.random())[0] * MIXUP.random(), index % 3


def test_a_global_generator_in_the_dataset_follows_the_batch(capsys):
    def make(workers, **config):
        return build(loader=SeededLoader(Mixing(), 4, num_workers=workers), **config)

    assert assert_same_end(partial(make, 0), [7]) == assert_same_end(partial(make, 1), [7])
    assert "Warning" not in capsys.readouterr().out


def test_an_installed_subclass_is_the_users_code(monkeypatch):
    (site := Path("site-packages").resolve()).joinpath("mine-1.dist-info").mkdir(parents=True)
    source = "import trainloop\nN = [0]\nclass Mine(trainloop.Trainer):\n def compute_loss(s, b):\n"
    (site / "mine.py").write_text(source + "  N[0] += 1\n  return super().compute_loss(b) * N[0]")
    monkeypatch.syspath_prepend(site)
    assert_same_end(lambda **config: build(__import__("mine").Mine, **config), run=in_fork)
