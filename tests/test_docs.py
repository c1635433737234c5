"""The examples in the docs run as they are written."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import fields
from pathlib import Path

import pytest
import yaml

from tests.support import ENVIRONMENT, ROOT
from trainloop import TrainConfig
from trainloop.checkpoint.lock import Lock
from trainloop.cli.main import main

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_examples(page, monkeypatch, tmp_path):
    code = "\n".join(blocks(page, "python"))
    if "peft" in code:
        pytest.importorskip("peft")
    monkeypatch.syspath_prepend(tmp_path)
    Path(f"example_{page.stem}.py").write_text(code, encoding="utf-8")
    example = __import__(f"example_{page.stem}")
    if hasattr(example, "test_resume"):
        example.test_resume()
    else:
        assert {path.read_text() for path in Path().glob("*/status")} == {"finished\n"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_setting_is_documented():
    page = (ROOT / "docs/recipes.md").read_text(encoding="utf-8")
    assert [field.name for field in fields(TrainConfig) if f"`{field.name}`" not in page] == []


# What srun does with two tasks: it passes signals on, and gives the highest exit status.
SRUN = """
import os, signal, subprocess, sys
own = lambda n: {"SLURM_NTASKS": "2", "SLURM_PROCID": n, "SLURM_LOCALID": "0", "SLURM_NODEID": n}
command = sys.argv[sys.argv.index("bash") :]
tasks = [subprocess.Popen(command, env=os.environ | own(n)) for n in "01"]
signal.signal(signal.SIGTERM, lambda number, _: [task.send_signal(number) for task in tasks])
open("srun.pid", "w").write(str(os.getpid()))
sys.exit(max(task.wait() for task in tasks))
"""


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_the_example_recipe_and_the_slurm_script(is_cancelled):
    Path("mine.yaml").write_text(blocks(ROOT / "docs/recipes.md", "yaml")[0])
    Path("job.sh").write_text(blocks(ROOT / "docs/clusters.md", "bash")[0])
    for name, text in (
        ("scontrol", '#!/bin/sh\n[ "$1" = show ] && echo 127.0.0.1 || echo "$@" > requeued'),
        ("python", f'#!/bin/sh\nexec "{sys.executable}" "$@"'),
        ("srun", f"#!{sys.executable}{SRUN}"),
    ):
        Path(name).write_text(text)
        Path(name).chmod(0o755)
    job_id = str(os.getpid())
    environment = (
        os.environ | ENVIRONMENT | {"PATH": f".:{os.environ['PATH']}", "SLURM_JOB_ID": job_id}
    )
    environment["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)

    changes = ["train.epochs=1e6", "train.device=cpu"]
    job = subprocess.Popen(["bash", "job.sh", "mine.yaml", *changes], env=environment)
    while not Path("ckpt/epoch_0").exists():
        assert job.poll() is None
        time.sleep(0.02)
    if is_cancelled:
        job.terminate()
    os.kill(int(Path("srun.pid").read_text()), signal.SIGTERM)  # a preemption's first signal
    assert job.wait(60) == (75 if is_cancelled else 0)
    requeued = [path.read_text() for path in Path().glob("requeued")]
    assert requeued == ([] if is_cancelled else [f"requeue {job_id}\n"])
    assert Path("ckpt/status").read_text() == "paused\n"
    assert main(["mine.yaml"]) == 0
    assert Path("ckpt/status").read_text() == "finished\n"


def test_the_kubernetes_job_outlasts_a_disruption_and_a_lock():
    rules = yaml.safe_load(blocks(ROOT / "docs/clusters.md", "yaml")[0])["spec"]["podFailurePolicy"]
    disruption, retried, _ = rules["rules"]
    assert disruption == {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}
    Path("mine.yaml").write_text(blocks(ROOT / "docs/recipes.md", "yaml")[0])
    with closing(Lock(Path("ckpt"), "ckpt")):
        assert [main(["mine.yaml"])] == retried["onExitCodes"]["values"]
    assert retried["action"] == "Ignore" and main(["mine.yaml"]) == 0
