"""Names, retention, going back and locking."""

import os
import shutil
from functools import partial
from pathlib import Path

import pytest

from tests.support import build, build_full, checkpoints, rows, tree
from trainloop import ResumeError, SaveError, Trainer
from trainloop.checkpoint import manifest


class BestAtThree(Trainer):
    def eval_metrics(self, outputs):
        return {"loss": abs(self.state.step - 3)}


def test_a_step_due_under_two_names_is_written_once():
    build(save_every_steps=10).fit()
    assert checkpoints() == {"epoch_0", "epoch_1", "epoch_2", "step_10"}
    assert [os.readlink(f"ckpt/{name}") for name in ("step_10", "latest")] == ["epoch_1", "epoch_2"]
    assert build(stop_at_step=11).fit("ckpt/step_10").step == 11


def test_keep_last_spares_the_newest_the_best_and_what_is_not_ours():
    make = partial(
        build_full, BestAtThree, epochs=4, monitor="loss", save_every_steps=1, keep_last=2
    )
    make(stop_at_step=2).fit()
    shutil.copytree("ckpt/step_1", "ckpt/step_1_backup")
    Path("ckpt/step_2/notes.txt").write_text("mine")
    make(stop_at_step=10).fit()
    ours = {"step_1_backup", "step_2", "epoch_0", "step_3"}
    assert checkpoints() == ours | {"epoch_2", "step_9", "step_10"}
    make(stop_at_step=5).fit("ckpt/best")
    assert checkpoints() == ours | {"step_4", "step_5"}
    before = tree()
    make(checkpoint_dir="new").fit("ckpt/step_5")
    assert tree() == before
    assert checkpoints("new") == {"epoch_0", "step_11", "epoch_3", "step_12"}
    assert os.readlink("new/best") == "epoch_0"


def test_a_run_folder_can_be_moved(tmp_path):
    make = partial(build_full, BestAtThree, monitor="loss")
    make(checkpoint_dir=tmp_path / "old", stop_at_step=4).fit()
    assert not any(str(tmp_path).encode() in data for data in tree("old").values())
    os.rename("old", "ckpt")
    assert make().fit().digest == make(checkpoint_dir="reference").fit().digest
    assert [os.readlink(f"ckpt/{name}") for name in ("best", "latest")] == ["epoch_0", "epoch_2"]
    assert rows() == rows("reference")


def test_going_back_says_that_it_reproduced_the_run_and_keeps_both(capsys):
    build_full().fit()
    reference = rows()
    build_full().fit("ckpt/epoch_0")
    assert capsys.readouterr().out.count("reproduced the earlier run bit for bit") == 2
    assert rows() == rows("ckpt/aside/1") == reference
    assert checkpoints("ckpt/aside/1") == {"epoch_1", "epoch_2"}
    build_full(clip_grad_norm=0.1).fit("ckpt/epoch_0", allow_change="clip_grad_norm")
    assert "reproduced" not in capsys.readouterr().out


def test_going_back_or_restarting_loses_nothing():
    first = build_full().fit().digest
    second = (
        build_full(clip_grad_norm=0.1).fit("ckpt/epoch_0", allow_change="clip_grad_norm").digest
    )
    build_full(seed=5).fit(restart=True)
    assert manifest.verify(Path("ckpt/aside/1/epoch_2"))["digest"] == first
    assert manifest.verify(Path("ckpt/aside/2/epoch_2"))["digest"] == second != first
    assert build_full().fit("ckpt/aside/1/epoch_1").digest == first
    assert rows() == rows("ckpt/aside/1")


def test_logs_that_are_not_ours_are_set_aside():
    Path("ckpt").mkdir()
    Path("ckpt/metrics.jsonl").write_text('{"theirs": 1}\n')
    build().fit()
    assert rows("ckpt/aside/1") == [{"theirs": 1}]
    assert rows()[0]["step"] == 2


@pytest.mark.parametrize("scheduler", ["SLURM", "TORCHELASTIC"])
@pytest.mark.parametrize("request_", [{"restart": True}, {"resume_from": "ckpt/epoch_0"}])
def test_a_requeued_job_never_rewinds(monkeypatch, capsys, scheduler, request_):
    build().fit()
    monkeypatch.setenv("SLURM_JOB_ID" if scheduler == "SLURM" else "TORCHELASTIC_RUN_ID", "7")
    monkeypatch.setenv(f"{scheduler}_RESTART_COUNT", "1")
    assert build(stop_at_step=8).fit(**request_).step == 8  # not yet applied by this job
    build(stop_at_step=9).fit(**request_)
    assert "Continuing from ckpt/step_8" in capsys.readouterr().out


def test_a_second_run_on_the_folder_is_refused():
    class Intruded(Trainer):
        def on_epoch_end(self):
            with pytest.raises(ResumeError, match="another run is using ckpt"):
                build().fit()

    assert build(Intruded, epochs=1).fit().finished


def test_an_unwritable_folder_is_found_before_the_first_step():
    Path("file").touch()
    trainer = build(checkpoint_dir="file/ckpt")
    with pytest.raises(SaveError, match="cannot write to file"):
        trainer.fit()
    assert trainer.state.step == 0


def test_the_system_temporary_folder_is_not_needed(monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", "/nonexistent")
    assert build().fit().finished


def test_it_says_when_the_planned_checkpoints_will_not_fit(monkeypatch, capsys):
    usage = shutil.disk_usage(".")._replace(free=20_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    build(save_every_steps=1).fit()
    assert "planned checkpoints need" in capsys.readouterr().out
    build(save_every_steps=1, keep_last=1, checkpoint_dir="small").fit()
    assert "planned checkpoints" not in capsys.readouterr().out


def test_a_resume_keeps_nothing_of_the_checkpoint_mapped():
    class Looking(Trainer):
        def on_epoch_end(self):
            assert os.getcwd() not in Path("/proc/self/maps").read_text()

    if not Path("/proc/self/maps").exists():
        pytest.skip("needs Linux")
    build(Looking, stop_at_step=2).fit()
    assert build(Looking).fit().finished


def test_a_copy_that_followed_the_links_goes_on():
    reference = build(checkpoint_dir="reference").fit().digest
    build(checkpoint_dir="original", stop_at_step=5).fit()
    shutil.copytree("original", "ckpt")
    shutil.copytree("original/epoch_0", "ckpt/epoch_9")
    assert build().fit().digest == reference
    assert os.readlink("ckpt/latest") == "epoch_2"


def test_undoing_a_step_back_keeps_the_best():
    make = partial(build_full, BestAtThree, monitor="loss")
    make().fit()
    make(stop_at_step=4).fit("ckpt/epoch_0")
    make().fit("ckpt/aside/1/epoch_2")
    assert os.readlink("ckpt/best") == "epoch_0"


def test_a_hook_may_write_into_the_epochs_folder():
    class Drawing(Trainer):
        def on_epoch_end(self):
            Path(f"ckpt/epoch_{self.state.epoch}").mkdir()
            Path(f"ckpt/epoch_{self.state.epoch}/sample.txt").touch()

    build(Drawing, keep_last=1).fit()
    assert manifest.verify(Path("ckpt/epoch_0")) and Path("ckpt/epoch_0/sample.txt").exists()
