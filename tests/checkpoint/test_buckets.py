"""A run in a bucket or on a mount. Each start is on an empty disk unless it names its own."""

import errno
import fcntl
import itertools
import json
import os
import re
import shutil
import signal
import sys
import threading
import time
import uuid
from functools import partial
from pathlib import Path

import fsspec
import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from tests.checkpoint import servers
from tests.checkpoint.test_folder import BestAtThree
from tests.support import Crashing, build, build_full, checkpoints, crash, network, rows, weights
from trainloop import Interrupted, ResumeError, SaveError, Trainer, UsageError, load_weights
from trainloop.checkpoint import places, store, uploader
from trainloop.checkpoint.mirror import Mirror
from trainloop.cli.main import main

DISKS = itertools.count()


@pytest.fixture(scope="module")
def minio_port(tmp_path_factory):
    pytest.importorskip("s3fs")
    if not servers.MINIO:
        pytest.skip(servers.HOW_TO_GET_MINIO)
    with servers.minio(tmp_path_factory.mktemp("minio")) as port:
        yield port


@pytest.fixture
def proxy(minio_port, monkeypatch):
    with servers.Proxy(minio_port) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{proxy.port}")
        yield proxy


@pytest.fixture
def s3(proxy):
    return f"s3://bucket/{uuid.uuid4().hex}/run"


@pytest.fixture
def memory():
    return f"memory://{uuid.uuid4().hex}/run"


@pytest.fixture(params=["memory", "mount", "s3"])
def url(request):
    is_mount = request.param == "mount"
    return f"file://{Path('run').resolve()}" if is_mount else request.getfixturevalue(request.param)


def make(url, kind=Trainer, builder=build_full, **options):
    return builder(kind, **{"checkpoint_dir": url, "work_dir": f"disk{next(DISKS)}"} | options)


def mirror_of(url):
    (found := Mirror(store.open_store(url.removeprefix("file://"), url))).read()
    return found


def kept(url):
    return set(mirror_of(url).index["checkpoints"])


def logged(url, folder=""):
    with places.viewing(url) as (view, path):
        view.fetch_logs(path / folder)
        return rows(path / folder)


def contents(url):
    fs, root = fsspec.core.url_to_fs(url, skip_instance_cache=True)
    return fs, sorted(fs.find(root))


def inspect(url, capsys):
    capsys.readouterr()
    assert main(["inspect", url, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_it_continues_on_an_empty_disk_as_a_local_run_does(url, capsys):
    options = {"kind": BestAtThree, "monitor": "loss", "save_every_steps": 2, "keep_last": 2}
    expected = make("ckpt", **options).fit().digest
    for stop in (1, 3, 4, 8):
        make(url, stop_at_step=stop, **options).fit()
        assert f"Saved in {url}/" in capsys.readouterr().out
    assert make(url, work_dir="last", **options).fit().digest == expected
    assert f"Continuing from {url}/step_8 at" in capsys.readouterr().out
    assert (logged(url), kept(url)) == (rows(), checkpoints())
    assert mirror_of(url).index["links"].items() > {("latest", "epoch_2"), ("best", "epoch_0")}
    assert not mirror_of(url).unused_keys() and not Path("last").exists()

    before = contents(url)[1]
    assert make(url, work_dir="again", **options).fit().digest == expected
    assert contents(url)[1] == before and not Path("again").exists()
    assert inspect(url, capsys)["status"] == "finished"


def test_going_back_and_restarting_move_no_tensor(url, capsys):
    first = make(url).fit().digest
    tensors = [key for key in contents(url)[1] if key.endswith(".safetensors")]
    make(url, stop_at_step=3).fit(f"{url}/epoch_0")
    assert f"kept in {url}/aside/1" in capsys.readouterr().out
    assert kept(url) == {"epoch_0", "aside/1/epoch_1", "aside/1/epoch_2"}
    assert make(url).fit(f"{url}/aside/1/epoch_2").digest == first
    assert logged(url) == logged(url, "aside/1")
    assert [key for key in contents(url)[1] if key.endswith(".safetensors")] == tensors
    assert make(url, seed=1, epochs=1).fit(restart=True).step == 3
    assert {"epoch_0", "aside/3/epoch_2"} < kept(url)
    assert not mirror_of(url).unused_keys()


def test_a_run_moves_between_a_folder_and_stores(url, memory):
    options = {"kind": BestAtThree, "monitor": "loss"}
    expected = make("reference", **options).fit().digest
    make("first", stop_at_step=4, **options).fit()
    make(url, stop_at_step=5, **options).fit("first")
    make(f"{memory}2", stop_at_step=7, **options).fit(url)
    assert make("ckpt", **options).fit(f"{memory}2/latest").digest == expected
    assert (rows(), os.readlink("ckpt/best")) == (rows("reference"), "epoch_0")


def test_the_tools_take_a_url(url, capsys):
    (trainer := make(url, BestAtThree, monitor="loss")).fit()
    (local := make("ckpt", BestAtThree, monitor="loss")).fit()
    assert weights(local) == weights(trainer)
    assert load_weights(network(), url)[0].weight.equal(trainer.model[0].weight.cpu())
    scores = [build_full().evaluate(checkpoint=f"{run}/best") for run in (url, "ckpt")]
    assert scores[0] == scores[1]
    assert main(["export", f"{url}/epoch_1", "out"]) == 0
    exported, saved = (load_file(f"{one}/model.safetensors") for one in ("out", "ckpt/epoch_1"))
    assert exported["0.weight"].equal(saved["0.weight"])
    assert (main(["diff", url, "ckpt"]), main(["diff", f"{url}/best", "ckpt"])) == (0, 1)
    plain = inspect(url, capsys)["urls"]["epoch_1"]
    assert inspect(plain, capsys)["digest"] == inspect("ckpt/epoch_1", capsys)["digest"]
    assert main(["inspect", f"{url}/epoch_7"]) == main(["inspect", f"{url}s"]) == 2
    assert f"no checkpoint at {url}/epoch_7. Did you mean" in capsys.readouterr().err
    assert not list(Path("cache").rglob("*/*/*"))


def test_a_checkpoint_and_the_curves_are_plain_files_in_the_store(url, capsys):
    make(url, stop_at_step=4).fit()
    make(url).fit()
    fs, _ = contents(url)
    fs.get(inspect(url, capsys)["urls"]["epoch_2"], "plain", recursive=True)
    assert main(["inspect", "plain"]) == 0
    fs.get(f"{url}/files/tensorboard", "curves", recursive=True)
    steps = [one.step for one in EventAccumulator("curves").Reload().Scalars("loss")]
    assert steps == [row["step"] for row in logged(url) if "loss" in row]


@pytest.mark.parametrize("harm", ["flipped", "cut", "deleted"])
def test_damage_is_named_and_set_aside(url, harm, capsys):
    expected = make(url).fit().digest
    fs, keys = contents(url)
    (key,) = [key for key in keys if "epoch_2" in key and key.endswith("model.safetensors")]
    data = fs.cat_file(key)
    fs.rm_file(key)
    if harm != "deleted":
        fs.pipe_file(key, data[:-1] + bytes([data[-1] ^ 1]) if harm == "flipped" else b"")
    with pytest.raises(ResumeError, match=f"{url}/epoch_2/model.safetensors is"):
        make(url).fit(f"{url}/epoch_2")
    assert make(url).fit().digest == expected
    assert f"Passing over a checkpoint: {url}/epoch_2/model" in capsys.readouterr().out
    assert "aside/1/epoch_2" in kept(url)


def test_a_store_that_has_lost_its_index_or_holds_a_plain_run_is_left_alone(memory):
    make(memory).fit()
    fs, _ = contents(memory)
    fs.rm(f"{memory}/heads", recursive=True)
    with pytest.raises(ResumeError, match="index in heads/ is gone"):
        make(memory).fit(restart=True)
    build().fit()
    with pytest.raises(UsageError, match="as a plain folder"):
        make(f"file://{Path('ckpt').resolve()}").fit()


def during(step, act):
    """A Trainer that does something outside itself before this step."""

    class Interleaved(Trainer):
        transient = ("act",)

        def train_step(self, batches):
            if self.state.step + 1 == step:
                self.act()
            return super().train_step(batches)

    Interleaved.act = lambda self: act(self)
    return Interleaved


def settle(trainer):
    trainer._Trainer__attempt.wait_for_save()


@pytest.mark.parametrize("successor", ["continues", "is new"])
def test_a_frozen_writer_that_wakes_changes_nothing(url, successor):
    seen = []

    def take_over(frozen):
        settle(frozen)
        if successor == "is new":
            contents(url)[0].rm(url, recursive=True)
        make(url, during(0, None), keep_last=1, stop_at_step=8).fit(allow_change="trainer")
        seen.append(contents(url)[1])

    make(url, during(0, None), stop_at_step=1).fit()
    with pytest.raises(SaveError, match="another start has taken over") as stop:
        make(url, during(5, take_over), keep_last=1).fit()
    assert stop.value.exit_status == 1 and contents(url)[1] == seen[-1]


def test_a_start_with_wrong_settings_does_not_stop_the_running_one(memory):
    def intrude(trainer):
        settle(trainer)
        with pytest.raises(ResumeError, match="train.seed"):
            make(memory, seed=1).fit()

    assert make(memory, during(5, intrude)).fit().finished


def test_a_start_goes_on_from_what_was_committed_while_it_began(memory, monkeypatch, capsys):
    make(memory, stop_at_step=2, keep_last=1).fit()
    claim = Mirror.claim

    def late(self):
        monkeypatch.setattr(Mirror, "claim", claim)
        make(memory, stop_at_step=7, keep_last=1).fit()
        return claim(self)

    monkeypatch.setattr(Mirror, "claim", late)
    assert make(memory).fit().digest == make(None).fit().digest
    assert f"Continuing from {memory}/step_7" in capsys.readouterr().out
    assert not any("aside" in name for name in kept(memory))


class Outage:
    """While it is on, each write to any store fails. `keys` has those that were written."""

    def __init__(self, monkeypatch):
        self.is_on, self.keys, put = False, [], store.Store.put

        def failing(own, key, *rest):
            if self.is_on:
                raise store.StoreError("no route", "no route")
            put(own, key, *rest)
            self.keys.append(key)

        monkeypatch.setattr(store.Store, "put", failing)
        monkeypatch.setattr(uploader, "PATIENCE_SECONDS", 0.5)

    def begin(self, trainer):
        settle(trainer)
        self.is_on = True


def test_an_outage_stops_no_step_and_the_same_command_uploads_later(memory, monkeypatch, capsys):
    outage = Outage(monkeypatch)
    start = partial(make, memory, during(2, outage.begin), save_every_steps=1, work_dir="disk")
    trainer = start()
    with pytest.raises(SaveError, match="no route.*rest is in .*disk/run-.*same command"):
        trainer.fit()
    output = capsys.readouterr().out
    assert trainer.state.step == 9 and "Its last commit is 0 seconds old" in output
    assert "Saved in" not in output and kept(memory) == {"step_1"}
    assert next(Path("disk").iterdir()).stat().st_mode & 0o077 == 0

    outage.is_on, outage.keys = False, []
    assert start().fit().finished
    assert next(key for key in outage.keys if "checkpoints" in key).startswith(
        "checkpoints/epoch_2"
    )
    assert len(kept(memory)) == 9 and inspect(memory, capsys)["status"] == "finished"
    assert not Path("disk").exists() and not mirror_of(memory).unused_keys()


def test_what_never_arrived_is_named_or_rescued(memory, monkeypatch, capsys):
    outage = Outage(monkeypatch)
    start = partial(make, memory, during(2, outage.begin), save_every_steps=1)
    with pytest.raises(SaveError):
        start(work_dir="first", stop_at_step=5).fit()
    outage.is_on = False
    start(stop_at_step=1).fit()  # another machine takes over, and gets no further
    with pytest.raises(ResumeError, match="seed"):
        start(work_dir="first", seed=1).fit()
    start(stop_at_step=1).fit()
    start(work_dir="first", stop_at_step=1).fit()
    output = capsys.readouterr().out
    assert "step_2, step_4, epoch_0 never arrived" in output
    assert f"step_5 had not been uploaded, and goes to {memory}/aside/1" in output
    assert start().fit(f"{memory}/aside/1/step_5").digest == make(None).fit().digest


def test_a_backlog_that_dies_with_its_machine_is_named(memory, monkeypatch, capsys):
    outage = Outage(monkeypatch)
    start = partial(make, memory, during(2, outage.begin), save_every_steps=1, stop_at_step=5)
    with pytest.raises(SaveError):
        start(work_dir="disk").fit()
    commit = Mirror.commit

    def only_once(self, index):
        commit(self, index)
        outage.is_on = True

    with monkeypatch.context() as patch, pytest.raises(SaveError):
        patch.setattr(Mirror, "commit", only_once)
        outage.is_on = False
        start(work_dir="disk").fit()
    outage.is_on = False
    assert start().fit().step == 5
    assert "step_2, step_4, epoch_0 never arrived" in capsys.readouterr().out


def test_a_backlog_is_kept_if_the_store_seems_empty(memory, monkeypatch):
    outage = Outage(monkeypatch)
    start = partial(make, memory, during(2, outage.begin), work_dir="disk")
    with pytest.raises(SaveError):
        start().fit()
    contents(memory)[0].rm(memory, recursive=True)
    with pytest.raises(ResumeError, match="has epoch_2, which never arrived"):
        start().fit()
    assert list(Path("disk").glob("*/epoch_2/model.safetensors"))


def test_a_signal_sends_the_newest_checkpoint_first(memory, monkeypatch):
    put, order, is_saved = store.Store.put, [], threading.Event()

    def slowly(own, key, data, on_bytes=None):
        while "step_1" in key and not is_saved.is_set():
            time.sleep(0.01)
            on_bytes(0)
        put(own, key, data)
        if key.endswith("manifest.json"):
            order.append(key.split("/")[1].partition(".")[0])
            is_saved.set()

    def preempt(trainer):
        time.sleep(0.2)
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(store.Store, "put", slowly)
    with pytest.raises(Interrupted):
        make(memory, during(4, preempt), builder=build, save_every_steps=1).fit()
    assert order == ["step_4", "step_3", "step_2", "step_1"]


def test_an_error_waits_for_the_newest_checkpoint(memory, capsys):
    crash(make(memory, Crashing), 7)
    report = inspect(memory, capsys)
    assert (report["status"], report["latest"]) == ("failed", "epoch_1")


def test_the_working_folder_holds_the_newest_and_the_best_and_losing_one_loses_nothing(memory):
    def look(trainer):
        settle(trainer)
        held = {path.parent.name for path in Path("disk").glob("*/*_*/model.safetensors")}
        assert held == {"epoch_0", "step_3", "step_8"}
        shutil.rmtree(next(Path("disk").glob("*/step_2")))

    kind = type("Both", (during(9, look), BestAtThree), {})
    make(memory, kind, monitor="loss", save_every_steps=1, work_dir="disk").fit()
    assert "step_2" in kept(memory)


def test_a_mount_prunes_one_checkpoint_late():
    url = f"file://{Path('run').resolve()}"
    for stop in (3, 6):
        make(url, keep_last=1, stop_at_step=stop).fit()
    assert kept(url) == {"epoch_0", "epoch_1"}
    shutil.rmtree(next(Path("run/checkpoints").glob("epoch_1.*")))  # the drive had not sent it yet
    assert make(url, keep_last=1).fit().digest == make(None).fit().digest
    assert kept(url) == {"epoch_2", "aside/1/epoch_1"}


@pytest.mark.parametrize("lacking", ["links", "locks", "folder renames"])
def test_a_mount_is_recognised_and_keeps_its_layout(lacking, monkeypatch):
    owner, name, place = {
        "links": (os, "symlink", lambda target, link, *_: link),
        "locks": (fcntl, "flock", lambda file, _: getattr(file, "name", "")),
        "folder renames": (os, "replace", lambda old, new: new if os.path.isdir(old) else ""),
    }[lacking]
    real = getattr(owner, name)

    def failing(*args, **kwargs):
        if "drive" in Path(place(*args)).parts:
            raise OSError(errno.EOPNOTSUPP, os.strerror(errno.EOPNOTSUPP))
        return real(*args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, failing)
        make("drive/run", stop_at_step=4).fit()
    assert make("drive/run").fit().digest == make(None).fit().digest
    assert sorted(os.listdir("drive/run")) == ["checkpoints", "files", "heads"]
    assert main(["inspect", "drive/run/latest"]) == 0


def wide():
    """20 MB, so that its file goes in parts."""
    return nn.Sequential(nn.Linear(4, 2200), nn.Linear(2200, 2200), nn.Linear(2200, 3))


def test_large_files_over_an_unreliable_connection(s3, proxy):
    start = partial(make, builder=build, model=wide, optimizer=torch.optim.SGD, max_steps=3)
    proxy.faults = 0.15
    for stop in (1, 2):
        start(s3, stop_at_step=stop).fit()
    assert start(s3).fit().digest == start(None).fit().digest
    assert proxy.injected > 10
    proxy.faults = 0
    assert not mirror_of(s3).unused_keys()


def test_each_tool_fetches_only_what_it_needs(s3, proxy, capsys):
    make(s3, builder=build, model=wide, max_steps=1).fit()

    def megabytes(*arguments):
        before = proxy.received
        assert main(list(arguments)) == 0
        return (proxy.received - before) // 10**6

    assert megabytes("inspect", s3) == megabytes("diff", s3, f"{s3}/step_1") == 0
    assert megabytes("export", s3, "out") == 19
    fs, keys = contents(s3)
    assert not any(servers.KEY.encode() in fs.cat_file(key) for key in keys)


@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        ("bucket", "bucket does not exist. Create the bucket"),
        ("key", "Check the credentials"),
        ("no key", "credentials. Check the credentials"),
        ("endpoint", "Check the address"),
    ],
)
def test_a_store_that_cannot_be_used_is_one_line_before_the_first_step(
    s3, trouble, message, monkeypatch
):
    monkeypatch.setattr(store, "_SECONDS_BEFORE_RETRIES", (0,))
    if trouble == "key":
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another-key")
    if trouble == "no key":
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    if trouble == "endpoint":
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{servers.free_port()}")
    trainer = make("s3://bucked/run" if trouble == "bucket" else s3, work_dir="disk")
    with pytest.raises(SaveError, match=message) as refusal:
        trainer.fit()
    assert "\n" not in str(refusal.value) and trainer.state.step == 0
    assert not Path("disk").exists()


@pytest.mark.parametrize(
    ("scheme", "library", "extra"),
    [("s3", "s3fs", "s3"), ("gs", "gcsfs", "gcs"), ("az", "adlfs", "azure")],
)
def test_a_missing_library_gets_its_install_command(scheme, library, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, scheme, raising=False)
    with pytest.raises(UsageError, match=rf'pip install "\.\[{extra}\]"'):
        make(f"{scheme}://bucket/run").fit()


def test_a_password_in_a_url_is_neither_shown_nor_written(capsys):
    url = f"memory://me:hunter2@{uuid.uuid4().hex}"
    make(url, stop_at_step=2, work_dir="disk").fit()
    make(url, stop_at_step=4, work_dir="disk").fit(url)
    assert main(["inspect", url]) == 0
    fs, keys = contents(url)
    written = [fs.cat_file(key) for key in keys]
    written += [one.read_bytes() for one in Path().rglob("*") if one.is_file()]
    assert "hunter2" not in f"{capsys.readouterr()}{written}{list(Path().rglob('*'))}"


def test_the_best_arrives_although_saves_come_faster_than_uploads(memory, monkeypatch):
    commit, best_seen = Mirror.commit, []

    def slowly(self, index):
        step = trainer.state.step
        while index["checkpoints"] and trainer.state.step == step < 15:
            time.sleep(0.001)
        time.sleep(0.06)
        commit(self, index)
        best_seen.append((trainer.state.step, index["links"].get("best")))

    class Steady(BestAtThree):
        def on_log(self, values):
            time.sleep(0.02)

    monkeypatch.setattr(Mirror, "commit", slowly)
    options = {"save_every_steps": 1, "eval_every_steps": 1, "keep_last": 2, "batches_per_step": 1}
    (trainer := make(memory, Steady, monitor="loss", **options)).fit()
    assert any(step < 14 and best == "step_3" for step, best in best_seen)


def test_only_trainloops_own_keys_are_swept(memory, capsys):
    fs, _ = contents(memory)
    fs.pipe_file(f"{memory}/checkpoints/lightning.ckpt", b"theirs")
    make(f"{memory}/checkpoints/inner").fit()
    make(memory, stop_at_step=3).fit()
    plain = inspect(memory, capsys)["urls"]["epoch_0"]
    fs.pipe_file(f"{plain}/config.json", b"{}")
    fs.copy(plain, plain.replace("epoch_0", "KEEP_epoch_0"), recursive=True)
    theirs = {key for key in contents(memory)[1] if re.search("light|inner|config|KEEP", key)}
    for stop in (4, 5, None):
        make(f"{memory}//", keep_last=1, stop_at_step=stop).fit()
    assert theirs < set(contents(memory)[1]) and kept(memory) == {"epoch_2"}


def test_a_lost_piece_of_a_log_costs_no_other_row(memory):
    for stop in (3, 6):
        make(memory, stop_at_step=stop).fit()
    fs, keys = contents(memory)
    fs.rm_file(next(key for key in keys if "files/metrics" in key))
    make(memory).fit()
    make("ckpt").fit()
    assert logged(memory) == [row for row in rows() if row["step"] > 3]


def test_what_a_damaged_head_had_added_is_set_aside(memory):
    make(memory, stop_at_step=3).fit()
    fs, before = contents(memory)
    older = {key: fs.cat_file(key) for key in before if "/heads/" in key}
    make(memory, stop_at_step=4).fit()
    fs.pipe({key: b"damaged" for key in contents(memory)[1] if "/heads/" in key} | older)
    make(memory, stop_at_step=3).fit()
    assert "aside/1/step_4" in kept(memory)


def test_a_drive_that_is_gone_is_not_a_new_run():
    url = f"file://{Path('run').resolve()}"
    make(url, stop_at_step=3, work_dir="disk").fit()
    os.rename("run", "unmounted")
    with pytest.raises(ResumeError, match="holds no run.*Check the mount"):
        make(url, work_dir="disk").fit()
    shutil.rmtree("unmounted/heads")
    with pytest.raises(ResumeError, match="index in heads/ is gone"):
        make("unmounted").fit()


def test_going_back_by_a_plain_folders_url_reproduces_the_run(memory, capsys):
    Path("mine").mkdir()
    make(memory, work_dir="mine").fit()
    make(memory).fit(inspect(memory, capsys)["urls"]["epoch_0"])
    assert capsys.readouterr().out.count("reproduced the earlier run") == 2
    assert logged(memory) == logged(memory, "aside/1") and os.listdir("mine") == []
