"""Saving to MinIO and restoring from it, over 30 ms of latency and 25 MB/s for each connection.

python -m tests.benchmarks.bucket [--rounds 3] [500MB] [BERT]

Each contender trains in a fresh process on one thread, saves once to warm up, and is then measured.
The server and the link share the machine's cores with it.
"""

import argparse
import contextlib
import io
import itertools
import multiprocessing
import os
import shutil
import statistics
import threading
import time
import uuid
import warnings
from collections import defaultdict
from functools import partial
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from tests.benchmarks.harness import report, scratch, timed
from tests.checkpoint import servers
from trainloop import SeededLoader, TrainConfig, Trainer, seed_everything

CONTENDERS = ("trainloop", "trainloop, local", "lightning", "dcp, fsspec", "dcp, s3torchconnector")
# A turn outlasts any save. The first has none, the second warms up, and the third is measured.
STEPS_PER_TURN = {"500MB": 48, "BERT": 36}


class Layers(nn.Sequential):
    def forward(self, input_ids, labels):
        return {"loss": super().forward(input_ids.float().repeat(1, 32)).square().mean()}


def make(size, kind=Trainer, **config):
    torch.set_num_threads(1)
    seed_everything(0)
    if size == "BERT":
        from transformers import BertConfig, BertForSequenceClassification

        model = BertForSequenceClassification(BertConfig(vocab_size=28996))
    else:
        model = Layers(*(nn.Linear(1024, 1024) for _ in range(40)))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)
    loader = SeededLoader([{"input_ids": torch.arange(32), "labels": 0}] * 4000, 2)
    options = {"epochs": 1, "device": "cpu", "log_every_steps": 1, "work_dir": "disk"}
    return kind(model, optimizer, loader, TrainConfig(**options | config))


def state_of(trainer):
    model, optimizer = get_state_dict(trainer.model, trainer.optimizer)
    return {"model": model, "optimizer": optimizer}


def s3torch(kind, url, **options):
    from s3torchconnector import S3ClientConfig
    from s3torchconnector import dcp as connector

    # Its writers and readers take no endpoint, but its client does.
    files = connector.s3_file_system
    files.S3Client = partial(files.S3Client, endpoint=os.environ["AWS_ENDPOINT_URL"])
    config = S3ClientConfig(force_path_style=True)
    return getattr(connector, kind)("us-east-1", url, s3client_config=config, **options)


def peer_save(name, trainer, url):
    """Returns a function that waits until the checkpoint is durable."""
    if name == "lightning":
        from lightning.fabric.plugins import TorchCheckpointIO

        TorchCheckpointIO().save_checkpoint(state_of(trainer), f"{url}/last.ckpt")
        return lambda: None
    if name == "dcp, fsspec":
        writer = FsspecWriter(url, thread_count=8, sync_files=False)
    else:
        writer = s3torch("S3StorageWriter", url, thread_count=8)
    return dcp.async_save(state_of(trainer), storage_writer=writer).result


def resident_megabytes():
    return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) / 1000


class Measuring(Trainer):
    transient = ("plan", "times", "result", "waiting")

    def compute_loss(self, batch):
        if self.state.step == 2 * self.plan["turn"] and self.model.training:
            self.result["pause"] = time.perf_counter() - self.times[-1]
        return super().compute_loss(batch)

    def on_log(self, values):
        if self.state.step % self.plan["turn"] or "lr" not in values:
            return
        self.times.append(time.perf_counter())
        if self.waiting:
            self.waiting.join()
        if self.state.step == self.plan["turn"]:
            self.result["base"] = self.result["peak"]
        self.times.append(time.perf_counter())
        if self.state.step in (self.plan["turn"], 2 * self.plan["turn"]):
            self.start_save()

    def start_save(self):
        name, url, step, started = (
            self.plan["name"],
            self.plan["url"],
            self.state.step,
            self.times[-1],
        )
        folder = self._Trainer__attempt._folder

        def is_durable():
            if not folder.is_mirrored:
                return (folder.path / f"step_{step}").exists()
            return f"step_{step}" in folder.mirror.index["checkpoints"]

        def poll():
            while not is_durable():
                time.sleep(0.01)

        def watch():
            wait()
            self.result["durable"] = time.perf_counter() - started

        wait = poll if name.startswith("trainloop") else peer_save(name, self, f"{url}/{step}")
        self.waiting = threading.Thread(target=watch)
        self.waiting.start()


def measure_save(size, name, url):
    warnings.simplefilter("ignore")
    turn, is_ours = STEPS_PER_TURN[size], name.startswith("trainloop")
    folder = {"trainloop": url, "trainloop, local": "local"}.get(name)
    config = {"checkpoint_dir": folder, "save_every_steps": turn, "stop_at_step": 3 * turn}
    trainer = make(size, Measuring, **config)
    trainer.plan, trainer.times, trainer.waiting = (
        {"name": name, "url": url, "turn": turn},
        [],
        None,
    )
    result = trainer.result = {"peak": 0}
    steps = []

    def sample():
        while trainer.state.step < 3 * turn:
            result["peak"] = max(result["peak"], resident_megabytes())
            time.sleep(0.02)

    trainer.optimizer.register_step_post_hook(lambda *_: steps.append(time.perf_counter()))
    threading.Thread(target=sample, daemon=True).start()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        trainer.fit()
    pace = statistics.median(b - a for a, b in itertools.pairwise(steps[-8:]))  # after the save
    result["lost"] = trainer.times[4] - trainer.times[3] - turn * pace
    result["memory"] = result["peak"] - result["base"]
    return result, url if is_ours else f"{url}/{2 * turn}"


def measure_restore(size, name, url):
    warnings.simplefilter("ignore")
    trainer = make(size, Measuring, checkpoint_dir=url, stop_at_step=1)
    import s3fs  # noqa: F401 - no contender is charged for its imports

    def load():
        if name == "lightning":
            state = TorchCheckpointIO().load_checkpoint(f"{url}/last.ckpt")
        else:
            reader = FsspecReader(url) if name == "dcp, fsspec" else s3torch("S3StorageReader", url)
            dcp.load(state := state_of(trainer), storage_reader=reader)
        parts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(trainer.model, trainer.optimizer, **parts)

    if name == "lightning":
        from lightning.fabric.plugins import TorchCheckpointIO
    if name == "trainloop":  # up to where the first step would begin
        from trainloop.run.attempt import Attempt

        ends, conclude = [], Attempt.conclude
        Attempt.conclude = lambda self: (ends.append(time.perf_counter()), conclude(self))
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            started = time.perf_counter()
            trainer.fit()
        return ends[0] - started
    return timed(load)


def serve_link(upstream, connection):
    with servers.Proxy(upstream, latency=0.03, speed=25e6) as proxy:
        connection.send(proxy.port)
        connection.recv()


def in_fresh_process(function, *arguments):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def compare(size, rounds, names):
    results = defaultdict(lambda: defaultdict(list))
    with scratch(), servers.minio(Path.cwd()) as port:
        ours, theirs = multiprocessing.Pipe()
        multiprocessing.Process(target=serve_link, args=[port, theirs], daemon=True).start()
        os.environ.update(servers.environment(ours.recv()))
        for number in range(rounds):
            for name in names:
                prefix = uuid.uuid4().hex
                found, url = in_fresh_process(measure_save, size, name, f"s3://bucket/{prefix}")
                for folder in ("disk", "local"):
                    shutil.rmtree(folder, ignore_errors=True)
                # These two restore over one connection, which takes a minute and hardly varies.
                is_slow = name in ("lightning", "dcp, fsspec")
                if name != "trainloop, local" and not (is_slow and number):
                    found["restore"] = in_fresh_process(measure_restore, size, name, url)
                for key, value in found.items():
                    results[key][name].append(value)
                for folder in ("disk", f"data/bucket/{prefix}"):
                    shutil.rmtree(folder, ignore_errors=True)
                os.sync()
    titles = {"pause": "The pause", "lost": "Training time lost", "durable": "Until it is durable"}
    for key, title in (titles | {"restore": "Restoring on an empty disk"}).items():
        report(f"{size}: {title}", results[key])
    report(f"{size}: Memory beyond that of training, with any snapshot", results["memory"], "MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=list(STEPS_PER_TURN))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", action="append", choices=CONTENDERS)
    options = parser.parse_args()
    for size in options.sizes:
        compare(size, options.rounds, options.only or CONTENDERS)


if __name__ == "__main__":
    main()
