"""What may change at a resume."""

import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler as lrs
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from tests.support import Augmented, Recording, build, build_full, network, rows, sample, tree
from trainloop import ResumeError, SeededLoader, Trainer
from trainloop.checkpoint import manifest
from trainloop.checkpoint.folder import RunFolder
from trainloop.schedules import warmup_linear


def adamw(**options):
    return partial(torch.optim.AdamW, **{"lr": 0.01} | options)


def narrow():
    model = network()
    model[4] = nn.Linear(8, 5)
    return model


REFUSED = {
    "train.seed": {"seed": 1},
    "train.precision": {"precision": "bf16"},
    "train.clip_grad_norm": {"clip_grad_norm": 0.5},
    "train.batches_per_step": {"batches_per_step": 2},
    "train.monitor": {"monitor": "loss", "eval_loader": SeededLoader(Augmented(3), 3)},
    "loader.batch_size": {"loader": SeededLoader(Augmented(), 6)},
    "loader.shuffle": {"loader": SeededLoader(Augmented(), 4, shuffle=False)},
    "data.length": {"loader": SeededLoader(Augmented(20), 4)},
    "data.fingerprint": {"loader": SeededLoader(Augmented(shift=1), 4)},
    "model.3.p": {"model": partial(network, dropout=0.1)},
    "model.4.weight.shape": {"model": narrow},
    "loss_fn.label_smoothing": {"loss_fn": partial(F.cross_entropy, label_smoothing=0.1)},
    "optimizer.lr": {"optimizer": adamw(lr=0.02)},
    "optimizer.betas": {"optimizer": adamw(betas=(0.8, 0.9))},
    "optimizer.params": {"optimizer": lambda model: adamw()(model[0].parameters())},
    "optimizer ": {"optimizer": partial(torch.optim.SGD, lr=0.01)},
    "scheduler": {"scheduler": warmup_linear},
    "trainer ": {"kind": Recording},
}


@pytest.mark.parametrize("key", REFUSED)
def test_a_change_is_refused_by_name_and_then_allowed_and_recorded(key):
    unchanged = build(checkpoint_dir=None).fit().digest
    build(stop_at_step=7).fit()
    before = tree()
    with pytest.raises(ResumeError, match=f"(?s)other settings.*saved +now.*\n  {key}"):
        build(**REFUSED[key]).fit()
    assert tree() == before
    state = build(**REFUSED[key]).fit(allow_change=[key.strip().split(".")[0]])
    assert state.finished
    assert (state.digest == unchanged) == (key in ("train.monitor", "trainer "))
    assert key.strip() in RunFolder(Path("ckpt")).history.events()[-2]["changes"]


def test_the_refusal_lists_all_differences_with_both_values():
    build(stop_at_step=2).fit()
    with pytest.raises(ResumeError) as refusal:
        build(optimizer=adamw(lr=0.5), seed=3).fit(allow_change="seed")
    assert "optimizer.lr   0.01    0.5" in str(refusal.value)
    assert "seed" not in str(refusal.value)


def test_cadence_workers_and_limits_may_change():
    reference = build_full(checkpoint_dir=None).fit().digest
    build_full(stop_at_step=4).fit()
    other = {"save_every_steps": 1, "log_every_steps": 3, "eval_every_steps": 2, "keep_last": 9}
    state = build_full(workers=1, eval_loader=SeededLoader(Augmented(4), 2), **other).fit()
    assert state.digest == reference
    assert Path("ckpt/step_5").is_dir()


SCHEDULES = {
    "none": None,
    "ours": partial(warmup_linear, warmup_steps=3),
    "recursive": partial(lrs.StepLR, step_size=2, gamma=0.5),
    "chained": lambda o: lrs.ChainedScheduler([lrs.LinearLR(o), lrs.ExponentialLR(o, 0.9)]),
    "sequential": lambda o: lrs.SequentialLR(o, [lrs.LinearLR(o), lrs.StepLR(o, 2)], [3]),
    "plateau": partial(lrs.ReduceLROnPlateau, patience=99),
}


def rates(folder="ckpt"):
    return [row["lr"] for row in rows(folder) if "lr" in row]


@pytest.mark.parametrize("name", SCHEDULES)
def test_an_allowed_learning_rate_is_really_used(name):
    make = partial(build_full, scheduler=SCHEDULES[name], monitor="loss", log_every_steps=1)
    make(optimizer=adamw(lr=0.04), checkpoint_dir="reference").fit()
    make(stop_at_step=4).fit()
    make(optimizer=adamw(lr=0.04), stop_at_step=6).fit(allow_change=["optimizer.lr"])
    make(optimizer=adamw(lr=0.04)).fit()
    assert rates()[4:] == rates("reference")[4:]


@pytest.mark.parametrize(
    "schedule",
    [warmup_linear, lambda o, total: lrs.LambdaLR(o, lambda step: max(0, 1 - step / total))],
)
def test_a_longer_run_under_a_schedule_that_depends_on_its_length(schedule):
    make = partial(build, scheduler=schedule, log_every_steps=1)
    make(epochs=4, checkpoint_dir="reference").fit()
    make(epochs=2).fit()
    with pytest.raises(ResumeError, match="scheduler"):
        make(epochs=4).fit()
    make(epochs=4).fit(allow_change=["scheduler"])
    assert rates()[10:] == rates("reference")[10:]


def test_a_new_starting_value_is_a_changed_setting():
    class Decaying(Trainer):
        def __init__(self, *args, decay, **kwargs):
            super().__init__(*args, **kwargs)
            self.decay, self.steps = decay, 0

        def on_epoch_end(self):
            self.decay, self.steps = self.decay / 2, self.steps + 1

    build(Decaying, arguments={"decay": 8.0}, stop_at_step=7).fit()
    with pytest.raises(ResumeError, match=r"trainer.decay +8.0 +16.0"):
        build(Decaying, arguments={"decay": 16.0}).fit()
    (trainer := build(Decaying, arguments={"decay": 16.0})).fit(allow_change=["decay"])
    assert (trainer.decay, trainer.steps) == (4.0, 3)


def test_a_sweep_that_forgets_the_folder_is_not_given_the_first_result():
    build().fit()
    for allowed in ([], ["model"]):
        with pytest.raises(ResumeError, match="model.3.p"):
            build(model=partial(network, dropout=0.1)).fit(allow_change=allowed)


def test_new_data_starts_from_its_beginning():
    build(Recording, stop_at_step=7).fit()
    (trainer := build(Recording, loader=SeededLoader(Augmented(12), 4))).fit(allow_change=["data"])
    assert sorted(trainer.ids(1)) == sorted(trainer.ids(2)) == list(range(12))


def test_a_new_batch_size_goes_on_with_the_rest_of_the_epoch():
    (first := build(Recording, stop_at_step=7)).fit()
    second = build(Recording, loader=SeededLoader(Augmented(), 2))
    second.fit(allow_change=["loader.batch_size"])
    assert sorted(first.ids(1) + second.ids(1)) == list(range(18))


class OnDisk:
    def __init__(self, path):
        self.path = path

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return sample(index, float(Path(self.path).read_text()))


def test_a_moved_dataset_passes_and_another_does_not():
    Path("a").write_text("1")
    Path("other").write_text("2")
    build(loader=SeededLoader(OnDisk("a"), 4), stop_at_step=1).fit()
    shutil.move("a", "b")
    with pytest.raises(ResumeError, match="data.fingerprint"):
        build(loader=SeededLoader(OnDisk("other"), 4)).fit()
    assert build(loader=SeededLoader(OnDisk("b"), 4)).fit().finished


def edited(factor):
    namespace = {"Trainer": Trainer, "__name__": __name__}
    source = f"class Mine(Trainer):\n def loss_weight(self, batch): return {factor}"
    exec(source, namespace)
    return namespace["Mine"]


def reinitialised():
    torch.manual_seed(9)
    return network()


@pytest.mark.parametrize(
    ("edit", "what"), [({"kind": edited(2)}, "code"), ({"model": reinitialised}, "initial weights")]
)
def test_an_edited_experiment_continues_but_never_gets_the_old_result(edit, what, capsys):
    make = partial(build, kind=edited(1))
    make(stop_at_step=2).fit()
    assert make(**edit, stop_at_step=3).fit().step == 3
    assert what in capsys.readouterr().out
    make().fit()
    with pytest.raises(ResumeError, match=f"finished run.*{what}"):
        make(**edit).fit()


def test_the_saved_thread_count_is_used_again(monkeypatch):
    class Counting(Trainer):
        def on_epoch_end(self):
            counts.append(torch.get_num_threads())

    counts = []
    build(Counting, stop_at_step=2).fit()
    torch.set_num_threads(2)
    try:
        build(Counting).fit()
        assert (counts, torch.get_num_threads()) == ([1, 1, 1], 2)
    finally:
        torch.set_num_threads(1)


def test_another_environment_continues_with_a_note(capsys):
    build(stop_at_step=2).fit()
    assert build(deterministic=False).fit().finished
    assert "rounding may now differ (deterministic True -> False)" in capsys.readouterr().out


def test_new_class_weights_are_refused_and_then_used():
    def weighted(weights):
        return build(
            loss_fn=nn.CrossEntropyLoss(torch.tensor(weights)), stop_at_step=int(weights[1])
        )

    weighted([1.0, 2.0, 1.0]).fit()
    with pytest.raises(ResumeError, match="loss_fn.weight"):
        weighted([1.0, 5.0, 9.0]).fit()
    (trainer := weighted([1.0, 5.0, 9.0])).fit(allow_change="loss_fn")
    assert trainer.loss_fn.weight.tolist() == [1, 5, 9]


def test_class_attributes_modes_and_closures_are_settings():
    def make(noise=1.0, decay=0.9, training=True):
        trainer = build(
            type("Mine", (Trainer,), {"noise": noise, "__module__": __name__}), stop_at_step=2
        )
        trainer.ema = AveragedModel(trainer.model, multi_avg_fn=get_ema_multi_avg_fn(decay))
        trainer.model[1].train(training)
        return trainer

    make().fit()
    for change, key in (
        ("noise", "trainer.noise"),
        ("decay", "decay"),
        ("training", "in_eval_mode"),
    ):
        with pytest.raises(ResumeError, match=key):
            make(**{change: False}).fit()
    (pinned := make(training=False)).fit(allow_change="model")
    assert not pinned.model[1].training


def test_a_new_rate_for_one_group_leaves_the_others_alone():
    class Halving(Trainer):
        def on_epoch_end(self):
            self.optimizer.param_groups[1]["lr"] /= 2

    def make(lr, step):
        def optimizer(model):
            return adamw()(
                [{"params": model[0].parameters(), "lr": lr}, {"params": model[4].parameters()}]
            )

        return build(Halving, optimizer=optimizer, stop_at_step=step)

    make(0.1, 6).fit()
    (trainer := make(0.2, 7)).fit(allow_change="optimizer.lr")
    assert [group["lr"] for group in trainer.optimizer.param_groups] == [0.2, 0.005]


def test_a_run_shortened_to_where_it_is_gets_its_evaluation():
    build_full(scheduler=None, stop_at_step=2).fit()
    state = build_full(scheduler=None, max_steps=2).fit()
    assert state.finished and "loss" in state.metrics


def test_what_the_look_at_the_evaluation_data_fills_is_no_starting_value():
    class Cached(Augmented):
        def __getitem__(self, index):
            cache[index] = 1
            return sample(index)

    cache = {}
    trainer = build(eval_loader=SeededLoader(Cached(), 4), monitor="loss", stop_at_step=1)
    trainer.cache = cache
    trainer.fit()
    assert manifest.read(Path("ckpt/step_1"))["settings"]["trainer.cache"] == []


def test_a_loss_that_is_changed_is_measured_again(capsys):
    build_full(stop_at_step=4).fit()
    summing = build_full(loss_fn=torch.nn.CrossEntropyLoss(reduction="sum"))
    assert summing.fit(allow_change="loss_fn").weighing == {"kind": "sum"}
    assert "the batches have other weights" in capsys.readouterr().out
