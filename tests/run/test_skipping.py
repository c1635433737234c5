"""Getting past a bad batch."""

import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from tests.support import assert_exact, build, build_full, rows, weights
from trainloop import Diverged, ResumeError, Trainer, UsageError
from trainloop.hashing import content_hash
from trainloop.schedules import warmup_linear


class Poisoned(Trainer):
    """The inputs of some steps are infinite, which spoils BatchNorm's statistics too."""

    bad_steps = (1, 5, 6)

    def compute_loss(self, batch):
        is_bad = self.model.training and self.state.step + 1 in self.bad_steps
        return super().compute_loss([batch[0] * (math.inf if is_bad else 1), batch[1]])


def everything(trainer):
    """The weights, buffers, optimizers and schedule after the run."""
    trainer.fit()
    parts = [one for one in vars(trainer).values() if hasattr(one, "state_dict")]
    return content_hash([dict(part.state_dict()) for part in parts])


def test_a_diverged_run_goes_on_with_either_setting(capsys):
    kind = type("Late", (Poisoned,), {"bad_steps": (5, 6)})
    make = partial(build_full, kind, save_every_steps=1)
    with pytest.raises(Diverged, match="(?s)step 5.*skip_nonfinite.*skip_steps"):
        make().fit()
    with pytest.raises(Diverged, match="step 6"):
        make(skip_nonfinite=1).fit()
    assert "Changed: train.skip_nonfinite" in capsys.readouterr().out
    by_steps = make(skip_steps=[[5, 6]], checkpoint_dir="steps")
    assert everything(make(skip_nonfinite=2)) == everything(by_steps)
    assert rows() == rows("steps")
    assert by_steps.scheduler.last_epoch == by_steps.state.step == 9
    assert [row.get("skipped_steps") for row in rows() if "lr" in row or row["step"] == 6][2] == 2
    assert [row.get("epoch/skipped_steps") for row in rows() if "epoch/loss" in row] == [
        None,
        2,
        None,
    ]


@pytest.mark.parametrize("config", [{"skip_nonfinite": 2}, {"skip_steps": [1, [5, 6]]}])
@pytest.mark.filterwarnings("error:Detected call of")
def test_skipping_resumes_exactly(config):
    assert_exact(lambda: build_full(Poisoned, **config))


def test_a_skipped_step_changes_nothing():
    trainer = build(Poisoned, skip_nonfinite=1, max_steps=1)
    before = weights(trainer)
    trainer.fit()
    assert (weights(trainer), dict(trainer.optimizer.state)) == (before, {})


def test_a_loss_that_is_infinite_with_a_finite_gradient_is_skipped():
    class Infinite(Trainer):
        def compute_loss(self, batch):
            return super().compute_loss(batch) + (math.inf if self.state.step == 2 else 0)

    make = partial(build, Infinite, checkpoint_dir=None)
    assert everything(make(skip_nonfinite=1)) == everything(make(skip_steps=3))


class Adversarial(Trainer):
    """At step 4 the second update of the step is bad, and an average follows it."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.critic = nn.Linear(3, 1)
        self.critics = torch.optim.Adam(self.critic.parameters())
        self.average = AveragedModel(self.model)

    def train_step(self, batches):
        output = self.model(batches[0][0])
        self.backward(self.critic(output.detach()).mean())
        self.optimizer_step(self.critics)
        self.backward(self.critic(output).mean() * (math.nan if self.state.step == 3 else 1))
        self.optimizer_step()
        self.average.update_parameters(self.model)


def test_all_of_a_custom_step_is_taken_back():
    make = partial(build, Adversarial, scheduler=warmup_linear, checkpoint_dir=None)
    assert everything(make(skip_nonfinite=1)) == everything(make(skip_steps=[4]))


def test_only_steps_to_come_may_be_added():
    build(stop_at_step=6, skip_steps=[2]).fit()
    for steps in ([2, 6], []):
        with pytest.raises(ResumeError, match="train.skip_steps"):
            build(skip_steps=steps).fit()
    expected = build(skip_steps=[2, 7], checkpoint_dir=None).fit().digest
    assert build(skip_steps=[2, 7]).fit().digest == expected
    assert build(skip_steps=[2, 7, 99], skip_nonfinite=3).fit().digest == expected


def test_an_overflow_in_fp16s_forward_pass_holds_the_schedule():
    make = partial(build, Poisoned, precision="fp16", scheduler=warmup_linear)
    trainer = make()
    trainer.scaler.scale = 64.0
    trainer.fit()
    assert (trainer.scheduler.last_epoch, trainer.scaler.scale) == (12, 8)
    assert trainer.model[1].num_batches_tracked == 12
    assert_exact(make)


def test_fp16_diverges_once_its_scale_is_used_up():
    kind = type("Hopeless", (Poisoned,), {"bad_steps": range(99)})
    with pytest.raises(Diverged, match="step 17"):
        build(kind, precision="fp16", epochs=9).fit()
    with pytest.raises(Diverged, match="step 3"):
        build(kind, precision="fp16", skip_nonfinite=2, checkpoint_dir=None).fit()


@pytest.mark.parametrize("steps", [[0], [[5, 3]], [[1, 2, 3]], ["5-9"], [1.5]])
def test_bad_steps_are_named(steps):
    with pytest.raises(UsageError, match="train.skip_steps"):
        build(skip_steps=steps)


def test_equal_sets_of_steps_are_equal_settings():
    assert build(skip_steps=[9, 3, [4, 6], 5]).config.skip_steps == ((3, 6), (9, 9))
