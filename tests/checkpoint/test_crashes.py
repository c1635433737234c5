"""Each file-system operation of a save, a prune and a set-aside fails in turn."""

import errno
import os
import shutil
import stat
import traceback
from functools import partial
from pathlib import Path

import pytest

from tests.support import Augmented, build, rows
from trainloop import SaveError, SeededLoader
from trainloop.checkpoint import format, manifest
from trainloop.checkpoint.folder import RunFolder

OPERATIONS = ("write", "fsync", "replace", "symlink", "mkdir", "unlink", "rmdir")


def make(**config):
    """Four steps, of which the second is saved under two names."""
    options = {"epochs": 2, "save_every_steps": 1, "keep_last": 2, "log_every_steps": 1}
    loader = SeededLoader(Augmented(8), 4)
    return build(loader=loader, save_in_background=False, **options | config)


def saving_and_pruning():
    make(stop_at_step=1).fit()
    return lambda: make().fit()


def setting_aside():
    make(keep_last=None).fit()
    return lambda: make(keep_last=None, stop_at_step=2).fit("ckpt/step_1")


def intercept(monkeypatch, before):
    def call(name, original, *args, **kwargs):
        before(name, args)
        return original(*args, **kwargs)

    for name in OPERATIONS:
        monkeypatch.setattr(os, name, partial(call, name, getattr(os, name)))


class Disk:
    """Knows what has been fsynced: a file's content, and a folder's entries."""

    def __init__(self):
        self.synced, self.pinned = {}, {}
        for path in (Path(), *Path().rglob("*")):
            if not path.is_symlink():
                self.note_sync(path)

    def look(self, path):
        if path.is_symlink():
            return os.readlink(path)
        status = path.stat()
        if status.st_ino not in self.pinned:  # held open, so that its number is not reused
            self.pinned[status.st_ino] = os.open(path, os.O_RDONLY)
        return status.st_ino

    def content(self, inode):
        descriptor = self.pinned[inode]
        path = Path(f"/proc/self/fd/{descriptor}")
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            return {name: self.look(path / name) for name in sorted(os.listdir(path))}
        return path.read_bytes()

    def note_sync(self, path):
        inode = self.look(path.resolve())
        self.synced[inode] = self.content(inode)

    def image(self, node, lost):
        """The tree after a crash that loses the unsynced content of the kinds in `lost`."""
        if isinstance(node, str):
            return node
        content = self.content(node)
        if isinstance(content, lost):
            content = self.synced.get(node, type(content)())
        if isinstance(content, dict):
            return tuple((name, self.image(child, lost)) for name, child in content.items())
        return content


def lay_out(image, path):
    if isinstance(image, str):
        path.symlink_to(image)
    elif isinstance(image, bytes):
        path.write_bytes(image)
    else:
        path.mkdir()
        for name, child in image:
            lay_out(child, path / name)


def intact_steps(folder):
    """Every checkpoint that has a name is whole, wherever it lies."""
    found = [path for path in Path(folder).rglob("[es]*_*") if not path.is_symlink()]
    found = [path for path in found if manifest.CHECKPOINT_NAME.fullmatch(path.name)]
    return {manifest.verify(path)["state"]["step"] for path in found}


def assert_recovers(folder, reference, scenario):
    steps = intact_steps(folder)
    if scenario is setting_aside:
        assert steps == {1, 2, 3, 4}
    else:
        assert len(steps) >= min(2, max(steps))
    assert make(checkpoint_dir=folder).fit().digest == reference
    assert rows(folder) == rows("reference")
    assert not list(Path(folder).glob(".tmp-*"))
    assert (os.readlink(f"{folder}/latest"), RunFolder(Path(folder)).history.status) == (
        "epoch_1",
        "finished",
    )


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="needs Linux")
@pytest.mark.parametrize("scenario", [saving_and_pruning, setting_aside])
def test_sudden_death_and_power_cuts(scenario, monkeypatch):
    run, disk, images = scenario(), Disk(), {}
    root = disk.look(Path("ckpt"))

    def crash(name, args):
        # A kill loses nothing. A power cut loses unsynced data, or unsynced names as well.
        images.update(dict.fromkeys(disk.image(root, lost) for lost in ((), bytes, (bytes, dict))))
        if name == "fsync":
            disk.note_sync(Path(f"/proc/self/fd/{args[0]}"))

    with monkeypatch.context() as patch:
        intercept(patch, crash)
        step = run().step
    lay_out(disk.image(root, (bytes, dict)), Path("returned"))
    assert (
        RunFolder(Path("returned")).newest_intact(format.read)[0].manifest["state"]["step"] == step
    )
    for descriptor in disk.pinned.values():
        os.close(descriptor)

    reference = make(checkpoint_dir="reference").fit().digest
    assert len(images) > 50
    for image in images:
        lay_out(image, Path("crashed"))
        assert_recovers("crashed", reference, scenario)
        shutil.rmtree("crashed")


@pytest.mark.parametrize("scenario", [saving_and_pruning, setting_aside])
def test_an_error_in_any_operation_stops_the_run_with_its_cause(scenario, monkeypatch):
    reference = make(checkpoint_dir="reference").fit().digest
    run = scenario()
    os.rename("ckpt", "start")

    may_fail = []

    def fail(number, calls, name, args):
        calls.append(name)
        if len(calls) == number:
            callers = {frame.name for frame in traceback.extract_stack()}
            may_fail[:] = [callers & {"_prune", "clear_scratch"}]
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    for number in range(1, 1000):
        shutil.copytree("start", "ckpt", symlinks=True)
        with monkeypatch.context() as patch:
            intercept(patch, partial(fail, number, calls := []))
            try:
                run()
            except SaveError as error:
                assert "No space left" in str(error)
            else:
                if len(calls) < number:
                    break
                # Only a prune and the clearing of leftovers may fail, and are tried again.
                assert may_fail[0], f"the error in {calls[number - 1]} was swallowed"
        assert_recovers("ckpt", reference, scenario)
        shutil.rmtree("ckpt")
    assert number > 50
