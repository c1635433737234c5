"""Two nodes with no shared folder train sharded into MinIO. One is lost, and the other finishes.

unshare --net python -m tests.benchmarks.lost_node

It needs root, and makes its own network. Each node has a network namespace and a disk of its own.
"""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from tests.checkpoint import servers
from tests.support import ENVIRONMENT, ROOT

HUB = "10.77.0.1"
TRAIN = ["-m", "trainloop", str(ROOT / "recipes/pretrain_gpt.yaml"), "train.shard=true"]
TRAIN += ["optimizer={_target_: torch.optim.AdamW, lr: 0.003}", "loader.batch_size=4"]
TRAIN += ["train.max_steps=240", "train.batches_per_step=2", "train.save_every_steps=20"]
TRAIN += ["train.keep_last=2", "train.eval_batches=4", "train.device=cpu"]


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


def make_network(stack):
    for command in ("link set lo up", "link add hub type bridge", "link set hub up"):
        ip(command)
    ip(f"addr add {HUB}/24 dev hub")
    for node in (0, 1):
        ip(f"netns add {name_of(node)}")
        stack.callback(ip, f"netns delete {name_of(node)}")
        ip(f"link add to{node} type veth peer name eth0 netns {name_of(node)}")
        ip(f"link set to{node} master hub up")
        for command in (
            f"addr add 10.77.0.1{node}/24 dev eth0",
            "link set eth0 up",
            "link set lo up",
        ):
            ip(f"-n {name_of(node)} {command}")


def name_of(node):
    return f"trainloop-{os.getpid()}-{node}"


def start(stack, node, options, url, *flags):
    """The disk is a tmpfs that only this start can see."""
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        f"--local-addr=10.77.0.1{node}",
        *options,
    ]
    command += [*TRAIN, f"train.checkpoint_dir={url}", "train.work_dir=disk/work", *flags]
    inside = [
        "ip",
        "netns",
        "exec",
        name_of(node),
        "sh",
        "-c",
        'mount -t tmpfs disk disk && exec "$@"',
    ]
    log = stack.enter_context(open(f"{node}.log", "w"))  # noqa: SIM115
    job = subprocess.Popen([*inside, "sh", *command], stdout=log, stderr=log)
    stack.callback(kill, job)
    return job


def kill(job):
    if job.poll() is None:
        workers = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
        for pid in (job.pid, *map(int, workers)):
            os.kill(pid, signal.SIGKILL)
    job.wait()


def wait_for_step(step, url, job):
    def saved():
        found = subprocess.run(
            [sys.executable, "-m", "trainloop", "inspect", url], capture_output=True
        )
        return max(map(int, re.findall(rb"step_(\d+)", found.stdout)), default=0)

    while saved() < step:
        assert job.poll() is None, Path("0.log").read_text()
        time.sleep(0.5)


def ending(job, node):
    code, text = job.wait(600), Path(f"{node}.log").read_text()
    print(
        *re.findall(r"(?m)^(?:Starting|Continuing|This job|\d+ updates|Finished).*", text), sep="\n"
    )
    assert code == 0, text
    return re.findall(r"digest (\w+)", text)[-1]


def elastic(stack):
    """torchrun goes on by itself without the second node, and `--restart` is in its command."""
    url, meeting = (
        "s3://bucket/elastic",
        ["--rdzv-backend=c10d", "--rdzv-endpoint=10.77.0.10:29400"],
    )
    options = ["--nnodes=1:2", "--max-restarts=3", *meeting]
    settings = "--rdzv-conf=is_host={},last_call_timeout=10,keep_alive_interval=2"
    first, second = (
        start(stack, n, [*options, settings.format(1 - n)], url, "--restart") for n in (0, 1)
    )
    wait_for_step(60, url, first)
    kill(second)
    return ending(first, 0)


def without_the_main_node(stack):
    """Its cable is pulled, and the run is started anew on the other."""
    url, options = "s3://bucket/static", ["--nnodes=2", "--master-addr=10.77.0.10"]
    first, second = (start(stack, n, [*options, f"--node-rank={n}"], url) for n in (0, 1))
    wait_for_step(60, url, first)
    ip("link set to0 down")
    kill(first), kill(second)
    return ending(start(stack, 1, ["--master-addr=10.77.0.11"], url), 1)


with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
    os.chdir(folder)
    os.mkdir("disk")
    make_network(stack)
    port = stack.enter_context(servers.minio(folder, HUB))
    os.environ |= ENVIRONMENT | servers.environment(port) | {"GLOO_SOCKET_IFNAME": "eth0"}
    os.environ |= {"AWS_ENDPOINT_URL": f"http://{HUB}:{port}", "XDG_CACHE_HOME": f"{folder}/cache"}
    digests = [ending(start(stack, 0, ["--master-addr=10.77.0.10"], "s3://bucket/calm"), 0)]
    digests += [elastic(stack), without_the_main_node(stack)]
print(*digests)
sys.exit(len(set(digests)) > 1)
