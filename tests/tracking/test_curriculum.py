"""What the Trainer's code does to the data is saved, or refused."""

import copy
import multiprocessing
import threading
from collections import deque
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import data

from tests.support import (
    Augmented,
    assert_same_end,
    build,
    in_fork,
    sample,
    setting,
    subclass,
    tree,
    weights,
)
from trainloop import SeededLoader, Trainer, UsageError


class Shift:
    def __init__(self, by):
        self.by = by

    def __call__(self, value):
        return value + self.by


def double(value, times=2):
    return value * times


def shifting_collate(samples):
    features, labels = data.default_collate(samples)
    return features + 1, labels


class Pictures(data.Dataset):
    def __init__(self, root="/old"):
        self.root, self.transform, self.steps = root, Shift(0), [Shift(0)]
        self.size, self.options, self.labels = (1, 1), {"p": 1, "cache_dir": root}, torch.zeros(18)
        self.rows = [{"path": f"{root}/{n}.png", "shift": n / 99} for n in range(300)]
        self.pairs = [(row["path"], 0.0) for row in self.rows]
        self.soft, self.shared = np.zeros((18, 5000)), multiprocessing.Value("d", 0)
        self.teacher = nn.Linear(1, 1).requires_grad_(False)

    def __len__(self):
        return 18

    def __getitem__(self, index):
        row, (path, label) = self.rows[index], self.pairs[index]
        assert all(
            one.startswith(self.root) for one in (row["path"], path, self.options["cache_dir"])
        )
        value = self.transform(self.size[0] * self.options["p"] + self.shared.value)
        for step in self.steps:
            value = step(value)
        value += row["shift"] + row.get("extra", 0) + label + self.soft[index, 0]
        return sample(index, float(value + self.labels[index] + self.teacher.bias))


EDITS = {
    "new transform": lambda own: setattr(own, "transform", Shift(own.transform.by + 2)),
    "appended transform": lambda own: own.steps.append(Shift(2)),
    "function": lambda own: setattr(own, "transform", double),
    "partial": lambda own: setattr(own, "transform", partial(double, times=3)),
    "module": lambda own: setattr(own, "transform", Squash()),
    "tuple": lambda own: setattr(own, "size", (2, 2)),
    "entry": lambda own: own.options.update(p=2),
    "new dict": lambda own: setattr(own, "options", own.options | {"p": 3}),
    "new labels": lambda own: setattr(own, "labels", own.labels + 1),
    "labels in place": lambda own: own.labels.data.add_(1),
    "array": lambda own: own.soft.fill(own.soft[0, 0] + 1),
    "rows relabelled": lambda own: [row.update(shift=row["shift"] + 1) for row in own.rows],
    "rows with a new key": lambda own: [row.update(extra=1.0) for row in own.rows[::2]],
    "rows filtered": lambda own: setattr(own, "rows", own.rows[1::2]),
    "rows reversed, then edited": lambda own: (own.rows.reverse(), own.rows[3].update(shift=5)),
    "new pairs": lambda own: setattr(own, "pairs", [(path, n + 1) for path, n in own.pairs]),
    "shared value": lambda own: setattr(own.shared, "value", own.shared.value + 1),
    "teacher": lambda own: own.teacher.bias.add_(1),
}


class Squash(nn.Module):
    def forward(self, value):
        return value / 2


def edited(edit, root="/old", loader=data.DataLoader, **config):
    torch.manual_seed(0)
    kind = subclass(epoch_end=lambda self: edit(self.loader.dataset))
    return build(kind, loader=loader(Pictures(root), 4), **config)


@pytest.mark.parametrize("name", EDITS)
def test_it_is_saved_and_leaves_the_paths_to_the_next_start(name):
    roots = iter(["/a", "/b", "/c", "/d", "/e", "/f"])
    end = assert_same_end(lambda **config: edited(EDITS[name], next(roots), **config))
    (unedited := edited(lambda own: None, checkpoint_dir=None)).fit()
    assert end != weights(unedited)


@pytest.mark.parametrize("name", ["new transform", "rows relabelled", "array"])
def test_it_reaches_persistent_workers_and_can_be_gone_back_on(name):
    loader = partial(data.DataLoader, num_workers=1, persistent_workers=True)
    trainer = edited(EDITS[name], loader=loader, save_every_steps=3)
    digest = trainer.fit().digest
    assert digest == edited(EDITS[name], checkpoint_dir=None).fit().digest
    assert digest == trainer.fit("ckpt/step_3").digest


@pytest.mark.parametrize(
    "edit",
    [
        lambda loader: setattr(loader, "collate_fn", shifting_collate),
        lambda loader: setattr(loader, "dataset", data.Subset(loader.dataset, range(1, 15))),
    ],
)
def test_a_loaders_own_parts_may_be_replaced(edit):
    kind = subclass(epoch_end=lambda self: self.state.epoch or edit(self.loader))
    (unedited := build(checkpoint_dir=None)).fit()
    assert assert_same_end(partial(build, kind)) != weights(unedited)


def test_sampler_weights_set_between_epochs():
    def make(**config):
        kind = subclass(epoch_end=lambda self: self.loader.sampler.weights[:5].mul_(9))
        sampler = data.WeightedRandomSampler([1.0] * 18, 18)
        return build(kind, loader=data.DataLoader(Augmented(), 4, sampler=sampler), **config)

    assert_same_end(make)


class Streamed(data.IterableDataset):
    def __init__(self):
        self.transform, self.cursor = Shift(0), (0, 0)

    def __iter__(self):
        for index in range(18):
            self.cursor = self.cursor[0] + 1, index
            yield sample(index, self.transform(self.cursor[0] / 50))


@pytest.mark.parametrize("dataset", [Pictures, Streamed])
def test_a_new_object_that_the_trainer_and_the_data_share_stays_one(dataset):
    def epoch_end(self):
        if self.state.epoch == 0:
            self.shift = self.loader.dataset.transform = Shift(1)
        self.shift.by += 1

    def make(**config):
        torch.manual_seed(0)
        return build(subclass(epoch_end=epoch_end), loader=SeededLoader(dataset(), 4), **config)

    assert_same_end(make)


def test_the_data_may_be_given_the_trainers_objects():
    def epoch_end(self):
        self.strong.by += 1
        self.loader.dataset.transform = self.strong

    def make(**config):
        torch.manual_seed(0)
        kind = subclass(setting(strong=lambda: Shift(1)), epoch_end=epoch_end)
        return build(kind, loader=SeededLoader(Pictures(), 4), **config)

    assert_same_end(make)


def test_evaluation_data_and_what_eval_metrics_sets():
    class Adaptive(Trainer):
        def eval_metrics(self, outputs):
            self.loader.dataset.shift += 1
            self.eval_loader.dataset.shift += 2
            self.last = float(outputs["loss"])
            return outputs

    assert_same_end(lambda **c: build(Adaptive, eval_loader=SeededLoader(Augmented(7), 4), **c))


STRENGTH = 0


class ReadingGlobal(Augmented):
    def __getitem__(self, index):
        return sample(index, STRENGTH)


class Strengthening(Trainer):
    def on_epoch_end(self):
        global STRENGTH
        STRENGTH += 1


def test_a_global_that_the_dataset_reads():
    def make(workers, **config):
        options = {"num_workers": workers, "persistent_workers": workers > 0}
        return build(Strengthening, loader=SeededLoader(ReadingGlobal(), 4, **options), **config)

    ends = [assert_same_end(partial(make, workers), [7], in_fork) for workers in (0, 1)]
    assert ends[0] == ends[1]


class Caching(Augmented):
    def __init__(self):
        super().__init__()
        self.cache, self.is_open, self.is_hard = {}, False, False

    def __getitem__(self, index):
        if not self.is_open:
            self.is_open, self.lock = True, threading.Lock()
        with self.lock:
            self.cache.setdefault(index, torch.zeros(100_000))
        return sample(index, self.is_hard)


def test_what_loading_does_is_not_saved_even_beside_a_curriculum():
    def epoch_end(self):
        self.evaluate(self.loader)
        self.loader.dataset.is_hard = True

    kind = subclass(epoch_end=epoch_end)
    assert_same_end(lambda **config: build(kind, loader=SeededLoader(Caching(), 4), **config))
    assert max(map(len, tree(".").values())) < 100_000


def test_a_step_may_look_at_a_sample():
    kind = subclass(step=lambda self: self.loader.dataset[self.state.step] and None)
    assert_same_end(lambda **config: build(kind, loader=SeededLoader(Caching(), 4), **config))


def test_a_file_that_a_look_at_a_sample_opens_is_opened_again():
    def make(**config):
        kind = subclass(epoch_end=lambda self: self.loader.dataset[0] and None)
        return build(kind, loader=SeededLoader(Caching(), 4, num_workers=1), **config)

    assert_same_end(make, [7])


@pytest.mark.parametrize(
    ("write", "path"),
    [
        (lambda self: self.loader.dataset.labels.add_(1), "loader.dataset.labels"),
        (
            lambda self: self.state.step == 7 and self.loader.dataset.rows[3].update(shift=9),
            "loader.dataset.rows",
        ),
        (lambda self: self.loader.dataset.soft.fill(1), "loader.dataset.soft"),
        (lambda self: self.loader.dataset.rows[200].update(shift=9), "loader.dataset.rows"),
        (
            lambda self: self.state.step == 7 and setattr(self.loader.dataset.transform, "by", 3),
            "loader.dataset.transform.by",
        ),
    ],
)
def test_a_write_inside_an_epoch_is_refused(write, path):
    def make(**options):
        torch.manual_seed(0)
        kind = subclass(step=lambda self: (write(self), None)[1], **options)
        return build(kind, loader=SeededLoader(Pictures(), 4))

    with pytest.raises(UsageError, match=f"{path}\\S* cannot be saved.*on_epoch_end"):
        make().fit()
    assert make(transient=[path]).fit().finished


class Replay(data.Dataset):
    def __init__(self, memory, options):
        self.memory, self.options = memory, options

    def __len__(self):
        return 18

    def __getitem__(self, index):
        return sample(index, self.memory[index % len(self.memory)] * self.options.scale)


def sharing(step, workers, **config):
    memory, options = deque([0.0], 5), SimpleNamespace(scale=1, steps=0)
    kind = subclass(setting(memory=lambda: memory, options=lambda: options), step)
    return build(
        kind, loader=SeededLoader(Replay(memory, options), 4, num_workers=workers), **config
    )


def test_what_the_trainer_holds_too_is_exact_where_nothing_reads_ahead():
    def remember(self):
        self.memory.append(self.state.step / 10)

    def count(self):
        self.options.steps += 1

    assert_same_end(partial(sharing, remember, 0))
    assert_same_end(partial(sharing, count, 1), [7])
    with pytest.raises(UsageError, match="loader.dataset.memory"):
        sharing(remember, 1).fit()


def test_a_write_that_is_taken_back_is_none():
    class Switching(Trainer):
        def evaluate(self):
            self.loader.dataset.shift = 5
            metrics = super().evaluate()
            self.loader.dataset.shift = 0
            return metrics

    options = {"eval_loader": SeededLoader(Augmented(4), 4), "eval_every_steps": 2}
    assert build(Switching, **options).fit().finished


def test_a_stream_may_read_ahead_on_a_thread():
    class Threaded(data.IterableDataset):
        def __init__(self):
            self.fetched = 0

        def __iter__(self):
            return map(sample, range(18))

        def _fetch(self):
            self.fetched += 1

    stream = Threaded()
    threads = [threading.Thread(target=stream._fetch) for _ in range(15)]

    def step(self):  # as if the stream's thread happened to run now
        (thread := threads.pop()).start()
        thread.join()

    assert build(subclass(step=step), loader=SeededLoader(stream, 4)).fit().finished


@pytest.mark.parametrize(
    "edit",
    [
        lambda own: setattr(own, "transform", lambda value: 2 * value),
        lambda own: own.frame.__setitem__("label", [1.0]),
    ],
)
def test_what_cannot_come_back_is_refused(edit):
    trainer = edited(edit)
    trainer.loader.dataset.frame = pytest.importorskip("pandas").DataFrame({"label": [0.0]})
    with pytest.raises(UsageError, match=r"loader.dataset.(transform|frame) cannot be saved"):
        trainer.fit()
    assert Path("ckpt/epoch_0").is_dir()


def test_a_collator_may_hold_the_model():
    class Collator:
        def __call__(self, samples):
            return data.default_collate(samples)

    def make(**config):
        kind = subclass(step=lambda self: None)
        trainer = build(kind, loader=SeededLoader(Augmented(), 4, collate_fn=Collator()), **config)
        trainer.loader.collate_fn.model, trainer.teacher = (
            trainer.model,
            copy.deepcopy(trainer.model),
        )
        return trainer

    assert_same_end(make)
