"""Signals, clocks and kills."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest

from tests.support import ENVIRONMENT, ROOT, build, build_full, checkpoints, noise, python, rows
from trainloop import Interrupted, Trainer
from trainloop.checkpoint import files, manifest
from trainloop.checkpoint.lock import is_locked


class Signalled(Trainer):
    """Raises a signal on the nth call of one method, and counts its evaluated batches."""

    transient = ("plan",)

    def __init__(self, *args, plan=None, **kwargs):
        super().__init__(*args, **kwargs)
        self.plan, self.evaluated, self.epoch_ends = plan, 0, 0

    def reach(self, place):
        if self.plan and self.plan["place"] == place:
            self.plan["calls"] -= 1
            for number in self.plan["signals"] if self.plan["calls"] == 0 else ():
                signal.raise_signal(number)

    def compute_loss(self, batch):
        if self.model.training or self.state.step:  # the trials before the first step do not count
            self.reach("step" if self.model.training else "evaluation")
        return super().compute_loss(batch)

    def eval_step(self, batch):
        self.evaluated += 1
        self.log(drawn=noise())
        return super().eval_step(batch)

    def on_epoch_end(self):
        self.epoch_ends += 1
        self.drawn = noise()
        self.reach("epoch end")


def make(place=None, calls=1, signals=(signal.SIGTERM,), **config):
    plan = place and {"place": place, "calls": calls, "signals": signals}
    return build_full(Signalled, arguments={"plan": plan}, monitor="loss", patience=9, **config)


def status(folder="ckpt"):
    return Path(folder, "status").read_text().strip()


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGTERM, 75), (signal.SIGUSR1, 75), (signal.SIGINT, 130)]
)
def test_a_signal_finishes_the_step_saves_and_says_how_to_go_on(number, code, capsys):
    with pytest.raises(Interrupted) as stop:
        make("step", 3, [number]).fit()
    assert (stop.value.code, checkpoints(), status()) == (code, {"step_2"}, "paused")
    assert "run the same command again" in capsys.readouterr().out


@pytest.mark.parametrize("every", [None, 2])
@pytest.mark.parametrize(
    ("place", "calls"),
    [*(("evaluation", n) for n in range(1, 9)), ("step", 5), ("step", 15), ("epoch end", 2)],
)
def test_before_during_and_after_an_evaluation(place, calls, every):
    reference = make(checkpoint_dir="reference", eval_every_steps=every).fit()
    with pytest.raises(Interrupted):
        make(place, calls, eval_every_steps=every).fit()
    resumed = make(eval_every_steps=every).fit()
    assert (resumed.digest, resumed.best) == (reference.digest, reference.best)
    assert rows() == rows("reference")
    assert checkpoints() >= checkpoints("reference")


def test_a_long_evaluation_is_abandoned_at_once():
    trainer = make("evaluation")
    with pytest.raises(Interrupted):
        trainer.fit()
    assert checkpoints() == {"step_3_unevaluated"}
    assert (trainer.plan["calls"], trainer.epoch_ends) == (0, 0)


def test_a_signal_during_a_save(monkeypatch):
    write, sent = files.write, []

    def signalling(path, chunks):
        if path.name == "model.safetensors" and not sent:
            sent.append(os.kill(os.getpid(), signal.SIGTERM))
        write(path, chunks)

    reference = make(checkpoint_dir="reference").fit().digest
    monkeypatch.setattr(files, "write", signalling)
    with pytest.raises(Interrupted):
        make().fit()
    assert manifest.verify(Path("ckpt/epoch_0"))
    assert make().fit().digest == reference


def test_a_second_ctrl_c_leaves_at_once_and_harms_nothing():
    reference = make(checkpoint_dir="reference").fit().digest
    trainer = make("step", 8, [signal.SIGINT] * 2, save_in_background=False)
    with pytest.raises(KeyboardInterrupt):
        trainer.fit()
    assert (trainer.state.step, checkpoints()) == (4, {"epoch_0"})
    assert trainer.fit().digest == reference
    assert rows() == rows("reference")


class Ticking(Trainer):
    """Each batch takes a minute."""

    def compute_loss(self, batch):
        MINUTES.append(1)
        return super().compute_loss(batch)


MINUTES = []


@pytest.fixture
def _slow_clock(monkeypatch):
    monkeypatch.setattr("trainloop.run.signals.clock", lambda: 60 * len(MINUTES))


@pytest.mark.usefixtures("_slow_clock")
def test_safety_saves_follow_the_clock_and_two_are_kept():
    build(Ticking, save_every_minutes=3, save_every_epochs=None).fit()
    assert checkpoints() == {"step_9", "step_12", "epoch_2"}


@pytest.mark.usefixtures("_slow_clock")
def test_a_time_limit_shorter_than_an_evaluation_still_gets_there():
    limited = partial(build_full, Ticking, stop_after_minutes=1)
    stops = 0
    while stops < 30:
        try:
            state = limited().fit()
            break
        except Interrupted as stop:
            assert stop.code == 75
            stops += 1
    assert 9 <= stops < 30
    assert state.digest == build_full(Ticking, checkpoint_dir=None).fit().digest


def test_off_the_main_thread():
    digests = []
    thread = threading.Thread(target=lambda: digests.append(build_full(workers=1).fit().digest))
    thread.start()
    thread.join()
    assert digests == [build_full(checkpoint_dir=None).fit().digest]


def test_a_failure_shows_in_the_folder():
    with pytest.raises(ZeroDivisionError):
        build(loss_fn=lambda output, target: 1 / 0).fit()
    assert status() == "failed"


JOB = """
import os, pathlib, sys, time
from tests.support import *

class Waiting(Trainer):
    def compute_loss(self, batch):
        if self.state.step == 4 and sys.argv[1:]:
            pathlib.Path("ready").touch()
            while not pathlib.Path("sent").exists():
                time.sleep(0.01)
            time.sleep(0.1)
        return super().compute_loss(batch)

if __name__ == "__main__":
    options = {"num_workers": 2, "multiprocessing_context": sys.argv[1]}
    build(Waiting, loader=SeededLoader(Augmented(80), 4, **options)).fit()
"""


def start_job(method, **options):
    Path("job.py").write_text(JOB)
    command, environment = [sys.executable, "job.py", method], os.environ | ENVIRONMENT
    job = subprocess.Popen(command, env=environment, start_new_session=True, **options)
    while not Path("ready").exists():
        assert job.poll() is None
        time.sleep(0.02)
    return job


@pytest.mark.parametrize(
    ("method", "number"),
    [("fork", signal.SIGTERM), ("fork", signal.SIGINT), ("spawn", signal.SIGTERM)],
)
def test_the_whole_process_group_is_signalled_with_workers_running(method, number):
    job = start_job(method)
    os.killpg(job.pid, number)
    Path("sent").touch()
    assert job.wait(60) == (130 if number == signal.SIGINT else 75)
    assert checkpoints() == {"step_5"}


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_a_killed_run_leaves_no_lock_and_no_worker(method):
    job = start_job(method, stdout=subprocess.PIPE)
    try:
        assert is_locked(Path("ckpt"))
        os.killpg(job.pid, signal.SIGSTOP)  # so that the workers outlive it for a while
        job.kill()
        job.wait()
        assert not is_locked(Path("ckpt"))
        os.killpg(job.pid, signal.SIGCONT)
        job.communicate(timeout=20)  # the pipe ends with the last process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)


def test_a_short_soak():
    result = python(ROOT / "tests/benchmarks/soak.py", "--kills", 4)
    assert result.returncode == 0, result.stdout + result.stderr
