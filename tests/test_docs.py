"""The examples in the docs run as they are written."""

import os
import re
import signal
import subprocess
import sys
import time
from dataclasses import fields
from pathlib import Path

import pytest

from tests.support import ENVIRONMENT, ROOT
from trainloop import TrainConfig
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


def test_the_example_recipe_and_the_slurm_script():
    Path("mine.yaml").write_text(blocks(ROOT / "docs/recipes.md", "yaml")[0])
    Path("job.sh").write_text(blocks(ROOT / "docs/clusters.md", "bash")[0])
    for name, command in (
        ("scontrol", 'echo "$@" > requeued'),
        (
            "torchrun",
            f'exec "{sys.executable}" -m torch.distributed.run --local-addr=127.0.0.1 "$@"',
        ),
    ):
        Path(name).write_text(f"#!/bin/sh\n{command}\n")
        Path(name).chmod(0o755)
    environment = (
        os.environ | ENVIRONMENT | {"PATH": f".:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    )

    job = subprocess.Popen(["bash", "job.sh", "mine.yaml", "train.epochs=1e6"], env=environment)
    while not Path("ckpt/epoch_0").exists():
        assert job.poll() is None
        time.sleep(0.02)
    job.send_signal(signal.SIGUSR1)
    assert job.wait(60) == 0
    assert Path("requeued").read_text() == "requeue 7\n"
    assert Path("ckpt/status").read_text() == "paused\n"
    assert main(["mine.yaml"]) == 0
    assert Path("ckpt/status").read_text() == "finished\n"
