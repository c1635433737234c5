import itertools
import os
import random
import time
from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from tests.data import sources
from tests.data.sources import SIZE, SOURCES, plain
from tests.support import Augmented, Recording, build, network, sample
from trainloop import ResumeError, SeededLoader, UsageError, seed_everything
from trainloop.data import libraries
from trainloop.schedules import warmup_linear

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:Length of")
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"


def make(source, **config):
    seed_everything(0)
    model = partial(network, batch_norm=False)
    return build(Recording, model=model, loader=source(), **config)


@pytest.mark.parametrize("name", SOURCES)
def test_every_source_resumes_from_every_step(name, capsys):
    length = {"epochs": None, "max_steps": 7} if name == "endless" else {}
    reference = make(SOURCES[name], checkpoint_dir=None, **length)
    end = reference.fit()
    seen = []
    for step in range(1, end.step + 1):
        resumed = make(SOURCES[name], stop_at_step=step, **length)
        state = resumed.fit()
        seen += resumed.seen
        assert seen == reference.seen[:step]
    assert (state.to_json(), state.digest) == (end.to_json(), end.digest)
    assert "Warning" not in capsys.readouterr().out
    if name == "endless":
        assert reference.ids(0) == list(range(28))
        return
    assert all(sorted(reference.ids(epoch)) == list(range(SIZE)) for epoch in range(3))
    epochs = {tuple(batch for own, _, batch in seen if own == epoch) for epoch in range(3)}
    assert len(epochs) == (1 if name in sources.STATIC else 3)


@pytest.mark.parametrize("name", ["lazy sampler", "stream, persistent", "seeking", "litdata"])
def test_with_accumulation_and_on_the_same_trainer(name):
    trainer = make(SOURCES[name], batches_per_step=3, save_every_steps=1)
    digest = trainer.fit().digest
    for step in (3, 2, 1):
        assert trainer.fit(f"ckpt/step_{step}").digest == digest


def test_a_peek_at_the_loader_before_the_resume_changes_nothing():
    reference = make(SOURCES["litdata"], checkpoint_dir=None).fit().digest
    make(SOURCES["litdata"], stop_at_step=9).fit()
    trainer = make(SOURCES["litdata"])
    assert len(trainer.loader) and next(iter(trainer.loader))
    assert trainer.fit().digest == reference


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.parametrize("dataset", [Augmented, sources.Seeking])
def test_workers_under_every_start_method(method, dataset):
    def source(method):
        options = {"collate_fn": sources.LazyCollate(), "multiprocessing_context": method}
        return lambda: plain(dataset(), num_workers=1, **options)

    reference = make(source("fork"), checkpoint_dir=None, epochs=1).fit().digest
    make(source("fork"), stop_at_step=1, epochs=1).fit()
    assert make(source(method), epochs=1).fit().digest == reference


class Reshuffling(IterableDataset):
    def __init__(self):
        self.generator = random.Random(0)

    def __iter__(self):
        return map(sample, sources.own_share(self.generator.sample(range(SIZE), SIZE)))


@pytest.mark.parametrize(
    "source",
    [
        SOURCES["shuffled, generator"],
        SOURCES["counting sampler"],
        lambda: plain(Reshuffling()),
        lambda: plain(Reshuffling(), **sources.PERSISTENT),
    ],
)
def test_a_loader_with_randomness_of_its_own_keeps_its_order(source):
    loader = source()
    expected = [[i for batch in loader for i in batch[0][:, 0].int().tolist()] for _ in range(3)]
    (trainer := make(source)).fit()
    assert [trainer.ids(epoch) for epoch in range(3)] == expected


def test_set_epoch_reaches_a_dataset_in_persistent_workers():
    class Checking(Recording):
        def compute_loss(self, batch):
            assert (batch[0][:, 1] // 100 == self.state.epoch).all()
            return super().compute_loss(batch)

    assert build(Checking, loader=SOURCES["persistent, set_epoch"]()).fit().finished


def test_a_subclass_with_its_own_iter_is_not_bypassed():
    class Checking(Recording):
        def compute_loss(self, batch):
            assert (batch[0][:, 3] == 2).all()
            return super().compute_loss(batch)

    assert build(Checking, loader=SOURCES["own __iter__"]()).fit().finished


class Summing(Augmented):
    def __getitem__(self, index):
        return sample(index, torch.rand(300_000).sum().item() % 1)


@pytest.mark.parametrize(
    "source",
    [
        lambda **options: plain(sources.Transformed(sources.Jitter()), **options),
        lambda **options: plain(collate_fn=sources.LazyCollate(), **options),
        lambda **options: plain(collate_fn=sources.Masking(), **options),
        lambda **options: plain(sampler=sources.LazySampler(), **options),
        lambda **options: plain(Summing(SIZE), **options),
        sources.albumented,
    ],
)
def test_map_style_batches_do_not_depend_on_the_worker_count(source):
    torch.set_num_threads(2)
    try:
        runs = [make(partial(source, num_workers=n), checkpoint_dir=None) for n in (0, 2)]
        assert runs[0].fit().digest == runs[1].fit().digest
    finally:
        torch.set_num_threads(1)


LOADS = []


class Counted(Augmented):
    def __getitem__(self, index):
        LOADS.append(index)
        return sample(index)


@pytest.mark.parametrize("loader", [SeededLoader, partial(DataLoader, sampler=range(30_000))])
def test_no_skipped_sample_is_loaded(loader):
    def make_long(**config):
        return build(loader=loader(Counted(30_000), 2), **config)

    trainer = make_long(stop_at_step=1)
    trainer.state.batch = trainer.state.total_batches = 10_000  # as if it had trained this far
    trainer.fit()
    LOADS.clear()
    assert make_long(stop_at_step=2).fit().batch == 10_002
    assert len(LOADS) <= 8 + 2


@pytest.mark.parametrize(
    "name",
    ["seeking", "datasets stream", "datasets stream, workers", "litdata", "litdata, workers"],
)
def test_an_exact_state_dict_replaces_the_replay(name, monkeypatch):
    make(SOURCES[name], stop_at_step=1).fit()
    monkeypatch.setattr(
        "trainloop.run.resume.Progress.move_to", lambda self, done: moves.append(self._unit)
    )
    for stop in range(2, 12):
        moves = []
        make(SOURCES[name], stop_at_step=stop).fit()
        assert moves == ["step"]


def test_a_lossy_state_dict_is_not_trusted():
    assert not libraries.can_seek(SOURCES["datasets stream, shuffled"]().dataset)
    assert not libraries.can_seek(SOURCES["litdata, random transform"]())


def test_a_state_dict_that_leads_elsewhere_falls_back_to_the_replay():
    class Wrong(sources.Seeking):
        def load_state_dict(self, state):
            self.start = state["done"] + 1

    reference = make(lambda: plain(Wrong()), checkpoint_dir=None).fit().digest
    make(lambda: plain(Wrong()), stop_at_step=2).fit()
    assert make(lambda: plain(Wrong())).fit().digest == reference


def test_a_replay_shows_its_progress(monkeypatch, capsys):
    make(SOURCES["stream"], stop_at_step=3).fit()
    monkeypatch.setattr("trainloop.reporting.console._SECONDS_BETWEEN_LINES", 0)
    make(SOURCES["stream"]).fit()
    assert "skipped batch 2/3" in capsys.readouterr().out


def test_another_worker_count_is_refused_where_it_decides_the_order():
    make(SOURCES["stream, workers"], stop_at_step=3).fit()
    with pytest.raises(ResumeError, match="loader.num_workers +2 +1"):
        make(lambda: plain(sources.SizedStream(), num_workers=1)).fit()


class Listed(IterableDataset):
    def __init__(self, ids):
        self.ids = tuple(ids)

    def __iter__(self):
        return map(sample, self.ids)


@pytest.mark.parametrize("ids", [[*range(4), *range(5, 20)], range(6)])
def test_a_stream_that_is_not_where_it_was_is_refused(ids):
    make(lambda: plain(Listed(range(20))), stop_at_step=2).fit()
    with pytest.raises(ResumeError, match="batch 2 of epoch 0 is not the one"):
        make(lambda: plain(Listed(ids))).fit()
    (trainer := make(lambda: plain(Listed(ids)))).fit(allow_change=["data"])
    assert trainer.ids(0) == list(ids)


class OneShot(IterableDataset):
    def __init__(self):
        self.samples = map(sample, range(SIZE))

    def __iter__(self):
        return self.samples


def test_a_one_shot_iterator_loses_nothing_and_has_one_epoch():
    (trainer := make(lambda: plain(OneShot()), stop_at_step=2)).fit()
    resumed = make(lambda: plain(OneShot()))
    with pytest.raises(UsageError, match="no batch in epoch 1.*only once"):
        resumed.fit()
    assert trainer.ids(0) + resumed.ids(0) == list(range(SIZE))


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (lambda: SeededLoader([], 4), {}, "its data is empty"),
        (lambda: plain(Listed([])), {}, "its data is empty"),
        (lambda: SeededLoader(Augmented(3), 4, drop_last=True), {}, "drop_last"),
        (lambda: plain(Listed(range(3)), drop_last=True), {}, "drop_last"),
        (
            lambda: SeededLoader(Augmented(), 4, drop_last=True),
            {"batches_per_step": 5},
            "drop_last",
        ),
        (lambda: (batch for batch in plain()), {}, "only once"),
        (SOURCES["stream"], {"scheduler": warmup_linear}, "Set train.max_steps"),
        (Augmented, {}, "wrap it in SeededLoader"),
    ],
)
def test_bad_input_is_named(source, options, message):
    with pytest.raises(UsageError, match=message):
        make(source, **options).fit()


def test_an_endless_stream_with_only_epochs_is_announced(capsys):
    class Claiming(sources.Endless):
        def __len__(self):
            return 4

    make(SOURCES["endless"], stop_at_step=1, checkpoint_dir=None).fit()
    assert "If it is endless" in capsys.readouterr().out
    make(lambda: plain(Claiming()), stop_at_step=4).fit()
    assert capsys.readouterr().out.count("If it is endless") == 1


class Broken(sources.EpochDataset):
    def __getitem__(self, index):
        if index == 9 and self.shift:
            raise KeyError("no such file")
        return sample(index)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_in_getitem_names_the_epoch_batch_and_sample(workers):
    with pytest.raises(KeyError, match="sample 9 in batch 2 of epoch 1"):
        make(lambda: plain(Broken(SIZE), num_workers=workers)).fit()


class Clocked(Augmented):
    def __getitem__(self, index):
        return sample(index, time.perf_counter() % 1)


class Entropic(IterableDataset):
    def __iter__(self):
        return (sample(index, int.from_bytes(os.urandom(3)) / 1e7) for index in range(SIZE))


class EntropicSampler:
    def __iter__(self):
        return iter(sorted(range(SIZE), key=lambda _: os.urandom(4)))


@pytest.mark.parametrize(
    "source",
    [
        lambda: plain(Clocked()),
        lambda: plain(Entropic()),
        lambda: plain(sampler=EntropicSampler(), batch_size=12),
    ],
)
def test_a_source_that_does_not_repeat_is_reported_at_the_start(source, capsys):
    make(source, stop_at_step=1).fit()
    assert capsys.readouterr().out.startswith("Warning: the loader gave other batches")
    assert make(source).fit().finished


def test_generators_that_were_seeded_alike_stay_alike():
    class Paired(Augmented):
        def __init__(self):
            super().__init__()
            self.image, self.mask, self.other = (random.Random(seed) for seed in (7, 7, 8))

        def __getitem__(self, index):
            assert self.image.random() == self.mask.random() != self.other.random()
            return sample(index)

    assert make(lambda: plain(Paired())).fit().finished


def test_an_iterator_that_outlives_the_epoch_is_reported(capsys):
    class Cycling:
        def __init__(self):
            self.batches = itertools.cycle(plain())

        def __iter__(self):
            return itertools.islice(self.batches, 3)

    make(Cycling).fit()
    assert "only the first epoch can resume exactly" in capsys.readouterr().out


class Endless(IterableDataset):
    def __iter__(self):
        return (sample(index) for index in itertools.count())


class Seeking(IterableDataset):
    exact_state_dict = True

    def __init__(self, shift=0, end=1000):
        self.position, self.shift, self.end = 0, shift, end

    def __iter__(self):
        while self.position < self.end:
            self.position += 1
            yield sample(self.position - 1, self.shift)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def test_only_a_stream_that_cannot_seek_says_that_it_will_be_replayed(capsys):
    build(loader=SeededLoader(Endless(), 2), max_steps=1).fit()
    assert "each resume replays" in capsys.readouterr().out
    build(loader=SeededLoader(Seeking(), 2), max_steps=1, checkpoint_dir="seeking").fit()
    assert "replays" not in capsys.readouterr().out


@pytest.mark.parametrize(("end", "ids"), [(1000, [6, 7, 8]), (5, [0, 1, 2])])
def test_an_allowed_change_keeps_the_place_of_a_stream_that_seeks(end, ids):
    build(loader=SeededLoader(Seeking(), 2), max_steps=4, stop_at_step=3).fit()
    trainer = build(loader=SeededLoader(Seeking(1, end), 3), max_steps=4)
    seen = []
    trainer.model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][:, 0].tolist()))
    trainer.fit(allow_change=["data", "loader.batch_size"])
    assert seen[-1] == ids
