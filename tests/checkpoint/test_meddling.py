"""What people and file systems do to a run's folder."""

import codecs
import errno
import fcntl
import os
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.checkpoint.test_buckets import during, settle
from tests.support import ENVIRONMENT, ROOT, Crashing, build, checkpoints, crash, python, rows, tree
from trainloop import Interrupted, ResumeError, SaveError
from trainloop.checkpoint import files
from trainloop.checkpoint.folder import RunFolder
from trainloop.cli.main import main

LOG = Path("ckpt/metrics.jsonl")
make = partial(build, log_every_steps=1)


def at_step_8(act):
    return during(8, lambda trainer: (settle(trainer), act()))


def logged_steps():
    return [row["step"] for row in rows() if "loss" in row]


def charted_steps():
    return [one.step for one in EventAccumulator("ckpt/tensorboard").Reload().Scalars("loss")]


@pytest.mark.parametrize("log_every_steps", [1, 99])
@pytest.mark.parametrize(
    "remove", [partial(shutil.rmtree, "ckpt"), partial(os.rename, "ckpt", "old"), "lock"]
)
def test_an_old_job_leaves_a_new_run_at_its_path_alone(remove, log_every_steps):
    seen = []

    def replace_the_run():
        os.remove("ckpt/.lock") if remove == "lock" else remove()
        build(seed=1, epochs=1).fit(restart=True)
        seen.append(tree())

    with pytest.raises(SaveError, match="removed or replaced"):
        build(at_step_8(replace_the_run), keep_last=1, log_every_steps=log_every_steps).fit()
    ours = [name for name in tree() if remove != "lock" or "epoch_" in name or "history" in name]
    assert {name: tree()[name] for name in ours} == {name: seen[-1].get(name) for name in ours}


def test_a_deleted_log_costs_no_checkpoint_and_no_later_row():
    make(at_step_8(lambda: (LOG.unlink(), shutil.rmtree("ckpt/tensorboard")))).fit()
    assert "epoch_2" in checkpoints()
    assert logged_steps() == charted_steps() == list(range(8, 16))


def test_an_editor_that_saves_an_older_copy_costs_no_row():
    def save():
        first, _, *others = LOG.read_text().splitlines()[:4]
        Path("copy").write_bytes("\r\n".join([first, *others]).encode())
        os.replace("copy", LOG)

    make(at_step_8(save)).fit()
    assert logged_steps() == [1, *range(3, 16)]


def test_a_log_that_is_edited_between_two_starts_keeps_its_other_rows():
    crash(make(Crashing), 8)
    lines = LOG.read_text().splitlines()
    LOG.write_bytes(codecs.BOM_UTF8 + "\r\n\r\n".join(lines[:1] + lines[2:]).encode())
    events = next(Path("ckpt/tensorboard").iterdir())
    os.truncate(events, events.stat().st_size // 3)
    early = charted_steps()
    make(Crashing).fit()
    assert logged_steps() == [1, *range(3, 16)]
    assert early and charted_steps() == [*early, *range(6, 16)]


def test_a_folder_whose_checkpoints_are_gone_is_not_a_new_run():
    crash(make(Crashing), 7)
    history = Path("ckpt/history.jsonl")
    history.write_text(history.read_text().splitlines()[0])  # as after a kill
    shutil.rmtree("ckpt/epoch_0")
    os.remove("ckpt/latest")
    with pytest.raises(ResumeError, match="once had a checkpoint.*--restart"):
        make(Crashing).fit()
    restarted = make(Crashing)
    restarted.fit = partial(restarted.fit, restart=True)
    crash(restarted, 2)
    assert make(Crashing).fit().finished


def test_a_checkpoint_made_of_links_opens():
    expected = make().fit().digest
    Path("links").mkdir()
    for file in Path("ckpt/epoch_0").iterdir():
        Path("links", file.name).symlink_to(file.resolve())
    assert make(checkpoint_dir="new").fit("links").digest == expected


def test_a_hang_up_saves_and_a_copy_without_empty_files_resumes():
    kind = at_step_8(lambda: signal.raise_signal(signal.SIGHUP))
    with pytest.raises(Interrupted):
        make(kind).fit()
    for file in [one for one in Path("ckpt").rglob("*") if not one.stat().st_size]:
        file.unlink()
    assert make(kind, stop_at_step=1).fit().step == 8
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert make(kind, checkpoint_dir=None).fit().finished
    finally:
        signal.signal(signal.SIGHUP, previous)


@pytest.mark.parametrize("call", ["unlink", "replace"])
def test_a_prune_that_fails_is_tried_again(call, monkeypatch):
    real, failures = getattr(os, call), []

    def busy(path, *args, **kwargs):
        if str(path).endswith(("model.safetensors", "epoch_0")) and not failures:
            failures.append(path)
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))
        real(path, *args, **kwargs)

    monkeypatch.setattr(os, call, busy)
    make(keep_last=1).fit()
    assert failures and [path.name for path in Path("ckpt").glob("*epoch_*")] == ["epoch_2"]


def test_a_run_by_steps_is_warned_of_its_epochs_checkpoints(monkeypatch, capsys):
    usage = shutil.disk_usage(".")._replace(free=40_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    make(epochs=None, max_steps=500, stop_at_step=1).fit()
    assert "the 100 planned checkpoints need" in capsys.readouterr().out


def test_a_full_disk_is_recorded(monkeypatch):
    write, capacity = files.write, []

    def used():
        return sum(map(len, tree().values()))

    def limited(path, chunks):
        data = b"".join(map(bytes, chunks))
        if capacity and used() + len(data) > capacity[0]:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(path, [data])

    monkeypatch.setattr(files, "write", limited)
    with pytest.raises(SaveError):
        make(at_step_8(lambda: capacity.append(used()))).fit()
    history = RunFolder(Path("ckpt")).history
    assert history.status == "failed" and "No space left" in history.events()[-1]["error"]


def test_a_history_that_is_cut(capsys):
    make(stop_at_step=2).fit()
    os.truncate("ckpt/history.jsonl", os.path.getsize("ckpt/history.jsonl") - 9)
    make().fit()
    assert main(["inspect", "ckpt"]) == 0
    assert "continued from step_2" in capsys.readouterr().out


def test_a_run_that_was_copied_to_a_file_system_without_flock(monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    make(stop_at_step=2).fit()
    Path("ckpt/status").write_text("running")
    monkeypatch.setattr(fcntl, "flock", unsupported)
    assert main(["inspect", "ckpt"]) == 0
    with pytest.raises(SaveError, match="cannot lock ckpt"):
        make().fit()


@pytest.mark.parametrize("redirection", ["| true", ">&-"])
def test_a_closed_stdout(redirection):
    command = f"'{sys.executable}' -m trainloop"
    train = f"{command} '{ROOT}/recipes/gan.yaml' train.max_steps=2 train.checkpoint_dir=ckpt"
    script = f"{train} {redirection}; {command} inspect ckpt --json {redirection}"
    result = subprocess.run(script, shell=True, env=os.environ | ENVIRONMENT, capture_output=True)
    assert (result.stderr, Path("ckpt/status").read_text()) == (b"", "finished\n")


def test_windows_gets_one_sentence():
    code = "import sys; sys.platform, sys.argv = 'win32', ['trainloop.exe']; import trainloop"
    assert python("-c", code).stderr.splitlines() == [
        "trainloop needs Linux or macOS, so on Windows run it under WSL."
    ]


def test_macos_gets_a_full_flush(monkeypatch):
    calls = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda descriptor, command: calls.append(command))
    files.replace(Path("file"), [b"content"])
    assert calls == [51, 51]
