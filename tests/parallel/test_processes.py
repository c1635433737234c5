"""Several processes under a real torchrun."""

import json
import math
import os
import re
import signal
import socket
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch

from tests.checkpoint.servers import free_port
from tests.parallel.forks import on
from tests.support import ENVIRONMENT, ROOT, build, checkpoints, python, rows, subclass
from trainloop.parallel.processes import rank

pytestmark = pytest.mark.xdist_group("torchrun")
CASES = [
    *("exact", "fp16", "gan", "own_state", "each_sample_once", "an_update_equals_one_large_batch"),
    *("evaluation", "refusals", "a_wrapped_model_has_plain_keys", "a_signal_to_one_process"),
    *("a_slow_writer", "compiled", "found_state", "skipping", "libraries", "evaluating_a_part"),
]
LAUNCHES = {
    3: [*CASES, "save_for_another_size"],
    2: [*CASES, "continue_on_another_size", "a_released_run_continues"],
    1: ["continue_on_another_size"],
    4: ["continue_on_another_size", "evaluation"],
}


def torchrun(processes, *arguments, port=None, gpus=2, **options):
    """On GPUs if there are so many of them, and else on the CPU."""
    address = ["--master-addr=127.0.0.1", f"--master-port={port or free_port()}"]
    command = ["-m", "torch.distributed.run", f"--nproc-per-node={processes}", *address, *arguments]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | options
    environment = os.environ | ENVIRONMENT | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    if torch.cuda.device_count() < gpus:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    return subprocess.Popen([sys.executable, *map(str, command)], env=environment, **options)


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    folder, outputs = tmp_path_factory.mktemp("cases"), {}

    def look_up(processes, case):
        for count in dict.fromkeys([3, processes]):
            if count not in outputs:
                arguments = "-m", "tests.parallel.cases", *LAUNCHES[count]
                job = torchrun(count, *arguments, cwd=folder, gpus=math.inf)
                outputs[count] = job.communicate(timeout=500)[0]
        path = folder / f"{processes}/{case}.json"
        failures = [one.read_text() for one in folder.glob(f"{processes}/*/failure.*")]
        assert path.exists(), "\n".join(failures) or outputs[processes][-3000:]
        return json.loads(path.read_text()), outputs[processes]

    return look_up


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("processes", [3, 2])
def test_case(result, processes, case):
    result(processes, case)


def test_a_released_run_of_two_processes_continues(result):
    output = result(2, "a_released_run_continues")[1]
    assert re.search("rounding may now differ.*sums by the backend -> in batch order", output)


def test_metrics_do_not_depend_on_the_number_of_processes(result):
    assert result(2, "evaluation")[0] == result(3, "evaluation")[0] == result(4, "evaluation")[0]
    assert result(2, "evaluating_a_part")[0] == result(3, "evaluating_a_part")[0]


@pytest.mark.parametrize("processes", [1, 2, 4])
def test_saved_on_three_and_continued_on_another_number(result, processes):
    reference, _ = result(3, "save_for_another_size")
    assert result(processes, "continue_on_another_size")[0] == reference


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="fewer than two GPUs")
def test_on_two_gpus():
    cases = ("recipes", "exact", "fp16", "gan", "own_state", "skipping", "libraries")
    finish(torchrun(2, "-m", "tests.parallel.cases", *cases), seconds=500)


JOB = """
import errno, os, pathlib, signal, sys, time
from tests.support import *
from trainloop.checkpoint import files
from trainloop.parallel.processes import rank

def full_disk(path, chunks, write=files.write):
    if "epoch_1" in str(path):
        raise OSError(errno.ENOSPC, "No space left on device")
    write(path, chunks)

class Troubled(Trainer):
    def compute_loss(self, batch):
        if (self.state.step, rank()) == (7, 1) and not pathlib.Path("happened").exists():
            pathlib.Path("happened").touch()
            if trouble == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if trouble == "error":
                raise ValueError("a bad batch")
            while trouble == "wait" and not pathlib.Path("sent").exists():
                time.sleep(0.01)
            time.sleep(0.5 * (trouble == "wait"))
        return super().compute_loss(batch)

trouble, folder = sys.argv[1:]
if trouble == "error":  # NCCL's would wait for the other process
    torch.distributed.destroy_process_group = pathlib.Path("teardown").touch
if trouble == "disk":
    files.write = full_disk
loader = SeededLoader(Augmented(40), 4, num_workers=1)
trainer = build(Troubled, loader=loader, checkpoint_dir=folder, save_every_steps=2)
try:
    trainer.fit(restart=trouble == "kill")
except Exception as error:
    pathlib.Path(f"error.{rank()}").write_text(str(error))
    raise
"""


def job(trouble, *flags, processes=2, folder="ckpt", **options):
    Path("job.py").write_text(JOB)
    return torchrun(processes, *flags, "job.py", trouble, folder, **options)


def digest(folder):
    return json.loads(Path(folder, "latest/manifest.json").read_text())["digest"]


def finish(*jobs, seconds=120):
    outputs = [one.communicate(timeout=seconds)[0] for one in jobs]
    assert [one.returncode for one in jobs] == [0] * len(jobs), outputs
    return "".join(outputs)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    (folder / "job.py").write_text(JOB)
    output = finish(torchrun(2, "job.py", "none", "ckpt", cwd=folder))
    assert output.count("Finished at step 15") == 1
    return digest(folder / "ckpt"), rows(folder / "ckpt")


def test_a_killed_process_is_restarted_and_does_not_rewind(reference):
    output = finish(job("kill", "--max-restarts=2"))
    assert "This job has been restarted" in output
    assert (digest("ckpt"), rows()) == reference


@pytest.mark.parametrize(
    ("trouble", "cause"), [("error", "a bad batch"), ("disk", "No space left")]
)
def test_an_error_on_one_process_ends_all_with_that_error(trouble, cause):
    failing = job(trouble)
    failing.communicate(timeout=120)
    assert failing.returncode == 1
    assert [cause in Path(f"error.{n}").read_text() for n in (0, 1)] == [True, True]
    assert "epoch_0" in checkpoints() and Path("ckpt/status").read_text() == "failed\n"
    assert not Path("teardown").exists()


def test_the_users_timeout_holds_for_trainloops_own_messages():
    slow = subclass(epoch_end=lambda self: time.sleep(100 * rank()))
    with pytest.raises(RuntimeError, match="3000ms"):
        on(2, lambda: build(slow).fit(), timeout=timedelta(seconds=3))


@pytest.mark.skipif(torch.cuda.device_count() > 1, reason="both nodes would take the first GPU")
def test_two_nodes_are_preempted_and_resume(reference):
    def nodes(trouble):
        port = free_port()
        return [
            job(trouble, "--nnodes=2", f"--node-rank={n}", processes=1, port=port) for n in (0, 1)
        ]

    running = nodes("wait")
    while not Path("happened").exists():
        assert all(node.poll() is None for node in running)
        time.sleep(0.02)
    for node in running:
        node.send_signal(signal.SIGTERM)
    Path("sent").touch()
    for node in running:
        node.communicate(timeout=120)
    assert (os.readlink("ckpt/latest"), Path("ckpt/status").read_text()) == ("step_8", "paused\n")
    finish(*nodes("none"))
    assert (digest("ckpt"), rows()) == reference


NODE = """
import os, sys
from tests.support import *
from trainloop.parallel.processes import rank
from trainloop.run import sharing

can_see = sharing._can_see  # the nodes are on one machine, and must not use that
sharing._can_see = lambda *arguments: rank() == 0 and can_see(*arguments)
url, options = sys.argv[1], {"loader": SeededLoader(Augmented(40), 4), "device": "cpu"}
expected = build_full(checkpoint_dir=None, **options).fit().digest
for number, stop in enumerate([3, 7, None]):
    disk = f"disk{number}.{rank()}"
    (trainer := build_full(checkpoint_dir=url, work_dir=disk, stop_at_step=stop, **options)).fit()
assert trainer.state.digest == expected
assert trainer.evaluate(checkpoint=url) == trainer.state.metrics
"""


def test_nodes_need_no_shared_disk_with_a_store():
    Path("node.py").write_text(NODE)
    # Only the main process can see a store in its memory.
    flags, port = ["--nnodes=2", "node.py", "memory://bucket/run"], free_port()
    nodes = [torchrun(1, f"--node-rank={n}", *flags, port=port, gpus=math.inf) for n in (0, 1)]
    assert "Continuing from memory://bucket/run/step_7" in finish(*nodes)
    assert not list(Path().glob("disk*.1/*"))


def test_verify_on_two_processes():
    verified = python("-m", "trainloop", "verify", ROOT / "recipes/gan.yaml", "--processes=2")
    assert (verified.returncode, verified.stdout.count("exact")) == (0, 3), verified.stderr
    assert "Moved from 2 to 1 processes, it does not" in verified.stdout
