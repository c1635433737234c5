"""A resume checks the steps that it trains again against their earlier rows."""

import os
import time
from functools import partial
from pathlib import Path

from tests.support import Crashing, build, crash
from trainloop.checkpoint.folder import RunFolder
from trainloop.cli.main import main


class Exposed(Crashing):
    """From step 7 on, its loss depends on a variable that no checkpoint holds."""

    def compute_loss(self, batch):
        self.log(clock=time.perf_counter())
        factor = float(os.getenv("LOSS_FACTOR", 1)) if self.state.step >= 6 else 1
        return super().compute_loss(batch) * factor


make = partial(build, Exposed, log_every_steps=1)


def verdicts(capsys):
    lines = capsys.readouterr().out.splitlines()
    return [line for line in lines if "trained again" in line or "Warning" in line]


def test_lost_steps_that_come_out_the_same_are_reported_once(capsys):
    crash(make(), 9)
    with Path("ckpt/metrics.jsonl").open("a") as log:
        log.write('{"step": 10, "epo')
    make().fit()
    assert verdicts(capsys) == [
        "The steps up to 9 were trained again, and reproduced what they had logged."
    ]


def test_the_first_step_that_differs_is_named_and_recorded(capsys, monkeypatch):
    crash(make(), 9)
    monkeypatch.setenv("LOSS_FACTOR", "2")
    assert make().fit().finished
    (warning,) = verdicts(capsys)
    assert "at step 7 the run differs from what it logged before (loss was" in warning
    events = RunFolder(Path("ckpt")).history.events()
    assert [event["step"] for event in events if "not_reproduced" in event] == [7]
    assert events[-1]["status"] == "finished"
    assert main(["inspect", "ckpt"]) == 0
    assert "differed from its earlier log (loss was" in capsys.readouterr().out


def test_a_clean_stop_loses_no_step(capsys):
    make(stop_at_step=7).fit()
    make().fit()
    assert verdicts(capsys) == []


def test_another_cadence_of_logging_is_no_difference(capsys):
    crash(make(), 9)
    make(log_every_steps=4).fit()
    assert verdicts(capsys) == []


def test_rows_are_compared_only_if_both_were_trained_with_the_same_settings(capsys):
    make().fit()
    make(clip_grad_norm=0.01).fit("ckpt/epoch_1", allow_change="clip_grad_norm")
    assert verdicts(capsys) == []
    for last_comparable in (10, 15):  # the first time, the changed run's rows are still there
        make().fit("ckpt/epoch_0")
        (verdict,) = verdicts(capsys)
        assert verdict.startswith(f"The steps up to {last_comparable} were trained again")


def test_another_runs_rows_are_not_compared(capsys):
    make(checkpoint_dir="other", log_every_steps=9, stop_at_step=2).fit()
    make(seed=1, log_every_steps=9).fit()
    make(log_every_steps=9).fit("other/step_2")
    assert verdicts(capsys) == []
