"""Kills runs in a store at random moments, and starts each again on an empty disk.

python -m tests.benchmarks.bucket_soak [--kills 100] [--rclone]

The store is MinIO behind a proxy that fails one request in twenty, or an rclone mount of it.
"""

import argparse
import contextlib
import io
import multiprocessing
import os
import random
import shutil
import subprocess
import time
from collections import Counter
from pathlib import Path

import torch._dynamo  # each start is forked, and need not import it again
from torch import nn

from tests.benchmarks.harness import scratch
from tests.checkpoint import servers
from tests.support import Augmented, build_full, in_fork, rows
from trainloop import SeededLoader, Trainer
from trainloop.checkpoint import places
from trainloop.checkpoint.mirror import keys_of


class Slow(Trainer):
    def on_log(self, values):
        time.sleep(0.1)


def train(location):
    """40 steps, with a file that is large enough to go in parts."""

    def model():
        return nn.Sequential(
            nn.Linear(4, 1500), nn.Dropout(), nn.Linear(1500, 1500), nn.Linear(1500, 3)
        )

    options = {"save_every_steps": 2, "keep_last": 2, "monitor": "loss", "work_dir": "disk"}
    options |= {"model": model, "optimizer": torch.optim.SGD, "device": "cpu", "epochs": 4}
    loader = SeededLoader(Augmented(80), 4)
    with contextlib.redirect_stdout(io.StringIO()):
        return build_full(Slow, loader=loader, checkpoint_dir=location, **options).fit().digest


def look_at(location):
    """The step of its latest checkpoint, its rows, and the keys that its index does not name."""
    with places.viewing(location) as (view, path):
        view.fetch_logs(path)
        mirror = view.mirror
        keys = {key for key in mirror.store.list("", is_deep=True) if not key.startswith("heads/")}
        step = view.read(path / mirror.index["links"]["latest"]).save_point[0]
        return step, rows(path), keys ^ keys_of(mirror.index)


def step_of(location):
    with contextlib.suppress(Exception):
        return look_at(location)[0]
    return 0


def serve_proxy(upstream, connection):
    with servers.Proxy(upstream, faults=0.05) as proxy:
        connection.send(proxy.port)
        connection.recv()
        connection.send(proxy.injected)


@contextlib.contextmanager
def mounted(port):
    remote = f":s3,provider=Minio,env_auth=true,endpoint='http://127.0.0.1:{port}':bucket"
    Path("mount").mkdir()
    rclone = subprocess.Popen(["rclone", "mount", "--quiet", "--config=", remote, "mount"])
    try:
        while not os.path.ismount("mount"):
            assert rclone.poll() is None
            time.sleep(0.1)
        yield
    finally:
        rclone.terminate()
        rclone.wait()


def soak(kills, prefix):
    chooser, places_of_kills, runs = random.Random(0), Counter(), 0
    expected = in_fork(lambda: train("calm"))
    while places_of_kills.total() < kills:
        location, runs = f"{prefix}/run{runs}", runs + 1
        while True:
            shutil.rmtree("disk", ignore_errors=True)
            (start := multiprocessing.Process(target=train, args=[location])).start()
            start.join(chooser.uniform(0, 3) if places_of_kills.total() < kills else None)
            if start.exitcode is not None:
                break
            start.kill()
            start.join()
            places_of_kills[in_fork(lambda at=location: step_of(at)) // 10 * 10] += 1
        assert start.exitcode == 0
        _, logged, orphans = in_fork(lambda at=location: look_at(at))
        assert (in_fork(lambda at=location: train(at)), logged) == (expected, rows("calm"))
        assert not orphans, orphans
    by_step = dict(sorted(places_of_kills.items()))
    return f"{kills} kills in {runs} runs, by the step that the store had then: {by_step}."


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--rclone", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with scratch(), servers.minio(Path.cwd()) as port:
        os.environ.update(servers.environment(port), XDG_CACHE_HOME=str(Path.cwd()))
        if options.rclone:
            with mounted(port):
                result = soak(options.kills, "mount")
        else:
            ours, theirs = multiprocessing.Pipe()
            multiprocessing.Process(target=serve_proxy, args=[port, theirs], daemon=True).start()
            os.environ.update(servers.environment(ours.recv()))
            result = soak(options.kills, "s3://bucket")
            ours.send(None)
            result += f" {ours.recv()} requests failed."
    print(result, "Each run has the digest and the logs of a calm local one, and no orphaned key.")


if __name__ == "__main__":
    main()
