import contextlib
import json
import os
import pty
import re
import socket
import subprocess
import sys
import time
import urllib.parse
import urllib.request
from functools import partial
from pathlib import Path

import pytest
import torch

from tests.support import DEVICES, ENVIRONMENT, Crashing, build, build_full, crash, rows
from trainloop import Trainer, UsageError


class Illustrated(Crashing):
    def train_step(self, batches):
        self.log(größe=self.state.step)
        return super().train_step(batches)

    def on_epoch_end(self):
        self.writer.add_text("note", f"epoch {self.state.epoch}")
        self.writer.add_image("picture", torch.rand(3, 4, 4))


def test_rows_hold_running_means_and_the_same_after_a_crash():
    make = partial(build, Illustrated, epochs=4, log_every_steps=4, save_every_epochs=2)
    make(checkpoint_dir="reference").fit()
    crash(make(), 17)
    make().fit()
    assert rows() == rows("reference")
    logged = [row for row in rows() if "lr" in row]
    assert [row["step"] for row in logged] == [4, 8, 12, 16, 20]
    assert logged[0]["größe"] == 1.5
    first = Path("ckpt/metrics.jsonl").read_text(encoding="utf-8").splitlines()[0]
    assert "größe" in first
    assert {"loss", "grad_norm", "epoch", "time/samples_per_second"} < json.loads(first).keys()


def test_rates_count_only_this_process(monkeypatch):
    build(stop_at_step=9, log_every_steps=10).fit()
    monkeypatch.setattr("time.perf_counter", iter(range(1000)).__next__)
    build(stop_at_step=10, log_every_steps=10).fit()
    row = json.loads(Path("ckpt/metrics.jsonl").read_text().splitlines()[1])
    assert (row["step"], row["time/steps_per_second"], row["time/samples_per_second"]) == (10, 1, 2)


def test_on_log_gets_every_row():
    class Listening(Trainer):
        def on_log(self, values):
            heard.append({k: v for k, v in values.items() if not k.startswith("time/")})

    heard = []
    build_full(Listening).fit()
    assert heard == rows()


def test_a_value_that_is_no_number_is_named():
    class Chatty(Trainer):
        def on_epoch_end(self):
            self.log(text="hello")

    with pytest.raises(UsageError, match="'text' cannot be logged"):
        build(Chatty).fit()


def test_no_value_is_read_between_log_steps(monkeypatch):
    reads = set()
    optimizer = partial(torch.optim.SGD, lr=0.1)
    trainer = build(
        Illustrated,
        optimizer=optimizer,
        log_every_steps=5,
        clip_grad_norm=1.0,
        save_in_background=False,
    )
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)  # on the host, a read costs nothing
    for name in ("item", "tolist", "__float__", "__bool__"):
        method = getattr(torch.Tensor, name)

        def reading(tensor, original=method):
            caller = sys._getframe(1).f_globals["__name__"]
            # Batches are read while they are still on the host.
            if caller.startswith("trainloop") and not caller.startswith("trainloop.data"):
                reads.add(trainer.state.step)
            return original(tensor)

        monkeypatch.setattr(torch.Tensor, name, reading)
    trainer.fit()
    assert reads == {5, 10, 15}


@pytest.mark.parametrize("device", DEVICES[1:2])
def test_no_device_sync_between_log_steps(device):
    class Strict(Trainer):
        def train_step(self, batches):
            torch.cuda.set_sync_debug_mode("error" if self.state.step else "default")
            try:
                return super().train_step(batches)
            finally:
                torch.cuda.set_sync_debug_mode("default")

    assert build(Strict, device=device, clip_grad_norm=1.0).fit().finished


def test_the_console_says_where_it_starts_each_epoch_and_the_digest(capsys):
    build_full(stop_at_step=4).fit()
    assert capsys.readouterr().out.startswith("Starting a new run in ckpt.\n9 updates of 8 samples")
    digest = build_full().fit().digest
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "Continuing from ckpt/step_4 at step 4 (epoch 1, batch 2)."
    assert re.fullmatch(r"epoch 1, step 6: loss [\d.]+, eval/loss [\d.]+", lines[2])
    assert lines[-1].endswith(f"Saved in ckpt/epoch_2, digest {digest}.")


def test_the_bar_resumes_at_the_right_place():
    build(stop_at_step=7).fit()
    reader, terminal = pty.openpty()
    subprocess.run(["stty", "cols", "100", "rows", "24"], stdin=terminal, check=True)
    command = [sys.executable, "-c", "from tests.support import build; build().fit()"]
    subprocess.run(command, stderr=terminal, env=os.environ | ENVIRONMENT, check=True)
    shown = os.read(reader, 10_000).decode()
    assert re.findall(r"\d+/15", shown)[0] == "7/15"


@contextlib.contextmanager
def tensorboard(*flags):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = [
        "--logdir=ckpt/tensorboard",
        "--host=127.0.0.1",
        f"--port={port}",
        "--reload_interval=1",
    ]
    server = subprocess.Popen([sys.executable, "-m", "tensorboard.main", *options, *flags])

    def steps(plugin, tag):
        query = urllib.parse.urlencode({"run": ".", "tag": tag})
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{port}/data/plugin/{plugin}?{query}") as response:
            return [p["step"] if isinstance(p, dict) else p[1] for p in json.load(response)]

    def expect(wanted):
        found, deadline = None, time.monotonic() + 60
        while found != wanted and time.monotonic() < deadline:
            time.sleep(0.2)
            with contextlib.suppress(OSError):
                found = {key: steps(*key) for key in wanted}
        assert found == wanted

    try:
        yield expect
    finally:
        server.terminate()
        server.wait()


def chart(last, evaluations, epoch_ends):
    return {
        ("scalars/scalars", "loss"): list(range(1, last + 1)),
        ("scalars/scalars", "eval/loss"): evaluations,
        ("text/text", "note/text_summary"): epoch_ends,
        ("images/images", "picture"): epoch_ends,
    }


def test_a_live_tensorboard_shows_one_clean_curve():
    make = partial(
        build_full, Illustrated, log_every_steps=1, eval_every_steps=2, save_every_epochs=None
    )
    make(stop_at_step=3).fit()
    crash(make(), 8)
    with tensorboard("--load_fast=true") as expect:
        expect(chart(8, [2, 4, 6, 8], [3, 6]))
        make(stop_at_step=5).fit()
        expect(chart(5, [2, 4], [3]))
        make().fit()
        expect(chart(9, [2, 4, 6, 8, 9], [3, 6, 9]))
    make(stop_at_step=7).fit("ckpt/step_3")
    with tensorboard("--load_fast=false") as expect:
        expect(chart(7, [2, 4, 6], [3, 6]))
