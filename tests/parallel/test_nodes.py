"""Sharded nodes that share a store and no disk, and jobs that torchrun starts again."""

import os
import signal
import time
from pathlib import Path

import pytest

from tests.checkpoint.test_buckets import kept, logged, minio_port, mirror_of, proxy, s3  # noqa: F401
from tests.parallel.forks import on
from tests.parallel.models import make
from tests.support import build, rows
from trainloop import Interrupted
from trainloop.checkpoint import format, shared_writer, store
from trainloop.checkpoint.store import StoreError
from trainloop.parallel.processes import rank
from trainloop.run import jobs, sharing, signals


@pytest.fixture(params=["mount", "s3"])
def url(request):
    return (
        f"file://{Path('run').resolve()}"
        if request.param == "mount"
        else request.getfixturevalue("s3")
    )


@pytest.fixture
def mount():
    return f"file://{Path('run').resolve()}"


@pytest.fixture(autouse=True)
def _with_disks_of_their_own(monkeypatch):
    can_see = sharing._can_see
    monkeypatch.setattr(sharing, "_can_see", lambda *given: rank() == 0 and can_see(*given))
    monkeypatch.setattr(shared_writer, "_can_see", lambda staging: rank() == 0)
    monkeypatch.setattr(format, "PART_BYTES", 1500)


def on_nodes(count, url, disk, before_put=lambda key: None, may_fail=False, **options):
    """Each node's digest, with the tensor files that it has uploaded."""

    def job():
        put, sent = store.Store.put, set()

        def noting(self, key, *data):
            before_put(key)
            put(self, key, *data)
            sent.update([Path(key).name] if key.endswith(".safetensors") else [])

        store.Store.put = noting
        trainer = make(shard=True, checkpoint_dir=url, work_dir=f"{disk}.{rank()}", **options)
        return trainer.fit().digest, sent

    return on(count, job, may_fail=may_fail)


def straight():
    return on(1, lambda: make(shard=True).fit().digest)[0]


def test_each_node_uploads_its_files_and_the_run_goes_on_elsewhere(url):
    options = {"save_every_steps": 1, "keep_last": 1}
    (_, first), (_, second) = on_nodes(2, url, "a", stop_at_step=4, **options)
    assert first and second and first.isdisjoint(second)
    assert on_nodes(3, url, "b", **options)[2][0] == straight()
    assert (logged(url), kept(url)) == (rows(), {"epoch_1"})
    assert not mirror_of(url).unused_keys()


def test_a_node_that_cannot_reach_the_store_hands_its_files_over(mount):
    def failing(key):
        if rank():
            raise StoreError("no route")

    (_, first), (_, second) = on_nodes(2, mount, "a", failing, stop_at_step=4)
    assert len(first) > 3 and not second
    assert on_nodes(1, mount, "b")[0][0] == straight()


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("disk", ["a", "new"])
def test_a_node_is_lost_during_an_upload(mount, victim, disk):
    def dying(key):
        if rank() == victim and "epoch_1" in key and "optimizer" in key:
            os.kill(os.getpid(), signal.SIGKILL)

    on_nodes(2, mount, "a", dying, may_fail=True)
    assert "epoch_1" not in kept(mount)
    assert on_nodes(1, mount, disk)[0][0] == straight()
    assert kept(mount) == {"epoch_0", "epoch_1"} and not mirror_of(mount).unused_keys()
    assert make(checkpoint_dir=None).fit(f"{mount}/epoch_1").finished


def test_a_sweep_spares_the_files_of_a_checkpoint_that_is_waiting(mount):
    def slow_and_then_failing(key):
        """Each failure is followed by a sweep, while later checkpoints have files up already."""
        if rank() == 0 and "model" in key:
            time.sleep(0.1)
            if not (mark := Path(Path(key).parent.name.partition(".")[0])).exists():
                mark.touch()
                raise StoreError("not now")

    on_nodes(2, mount, "a", slow_and_then_failing, save_every_steps=1)
    for name in kept(mount):
        assert make(checkpoint_dir=None).fit(f"{mount}/{name}").finished
    assert len(kept(mount)) == 6


def start_under(monkeypatch, launcher):
    """As a new process under this torchrun, which counts no change of membership as a restart."""
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "0")
    monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", f"/tmp/{launcher}/attempt_0/0/error.json")
    monkeypatch.setattr(jobs, "_THIS_PROCESS", os.urandom(4).hex())


def test_a_change_of_membership_does_not_go_back_again(monkeypatch, capsys):
    def starts_anew(stop):
        build(stop_at_step=stop).fit(restart=True)
        return "Starting a new run" in capsys.readouterr().out

    start_under(monkeypatch, "first")
    assert starts_anew(2) and starts_anew(3)  # the same script means it twice
    start_under(monkeypatch, "first")
    assert not starts_anew(4)
    start_under(monkeypatch, "typed again")
    assert starts_anew(5)


def test_a_restart_does_not_get_the_time_limit_anew(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(signals, "clock", lambda: now[0])
    monkeypatch.setattr(jobs.time, "time", lambda: 1e9 + now[0])

    def steps_after(launcher):
        start_under(monkeypatch, launcher)
        trainer = build(stop_after_minutes=1)
        trainer.model.register_forward_hook(lambda *_: now.append(now.pop() + 25))
        with pytest.raises(Interrupted):
            trainer.fit()
        return trainer.state.step

    assert [steps_after(one) for one in ("first", "first", "typed again")] == [3, 3, 6]
    assert Path("ckpt/status").read_text() == "paused\n"
