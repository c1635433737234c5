"""What `fit` does before it looks at the model: it takes the folder, and chooses a checkpoint."""

import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import torch

from trainloop import secrets
from trainloop.checkpoint import files, format, places
from trainloop.checkpoint.folder import Checkpoint, RunFolder
from trainloop.checkpoint.working_folder import WorkingFolder
from trainloop.config import TrainConfig
from trainloop.errors import ResumeError, UsageError
from trainloop.parallel import processes
from trainloop.reporting.console import say
from trainloop.run import runtime
from trainloop.run.jobs import Job
from trainloop.run.signals import Signals

# A network file system shows a new file to the other nodes with some delay.
_SECONDS_TO_SEE_FOLDER = 10


class Request(NamedTuple):
    """The arguments of `fit`."""

    resume_from: str | Path | None
    restart: bool
    allowed: list[str]
    job: Job

    @classmethod
    def of(cls, resume_from: str | Path | None, restart: bool, allowed: Iterable[str]) -> "Request":
        if restart and resume_from is not None:
            raise UsageError("give either --resume-from or --restart, not both")
        keys = [allowed] if isinstance(allowed, str) else list(allowed)
        return cls(resume_from, restart, keys, Job.now())

    @property
    def summary(self) -> str | None:
        """For the history, so that a restarted job can see that it has already gone back once."""
        if self.restart:
            return "restart"
        return Path(secrets.hide(str(self.resume_from))).name if self.resume_from else None


class Opening(NamedTuple):
    """What an attempt starts from. The folder is locked, and the checkpoint is verified.

    In a store, an earlier start may still be writing. So until `taken_over`, only the checkpoint's
    manifest is there, which is enough to refuse wrong settings without disturbing that start.
    """

    config: TrainConfig
    request: Request
    signals: Signals
    folder: RunFolder | None
    checkpoint: Checkpoint | None
    # Whether an earlier call of `fit` has trained or restored the objects in memory.
    has_trained: bool

    def taken_over(self, is_finished: bool) -> "Opening":
        """For a mirrored run: the opening once all earlier starts are fenced off."""
        folder, request = self.folder, self.request

        def choose() -> Checkpoint | None:
            assert folder is not None
            folder.take_over(may_train=not is_finished)
            if self.checkpoint and not self.checkpoint.path.is_relative_to(folder.path):
                return self.checkpoint
            found = _choose_own(self.config, folder, request, is_final=True)
            if is_finished and (found != self.checkpoint or request.resume_from is not None):
                folder.take_over(may_train=True)
                return _choose_own(self.config, folder, request, is_final=True)
            return found

        return self._replace(checkpoint=processes.on_main(choose))


@contextmanager
def open_run(
    config: TrainConfig, device: torch.device, request: Request, has_trained: bool, is_torn: bool
) -> Iterator[Opening]:
    """Afterwards the folder is free, and the process's handlers and switches are as they were."""
    if request.restart and has_trained:
        raise ResumeError("this Trainer has already trained: build a new one to restart")
    signals = Signals(config)
    with ExitStack() as stack:
        stack.enter_context(processes.sharing_failure())
        stack.enter_context(signals.listening())
        stack.enter_context(runtime.exact_arithmetic(config, device))
        folder = None if config.checkpoint_dir is None else _open_folder(config, stack)
        checkpoint = processes.on_main(lambda: _choose_checkpoint(config, folder, request, stack))
        if folder and config.stop_after_minutes:  # or each restart would get the whole time anew
            signals.count_as_used(
                processes.on_main(lambda: request.job.seconds_used(folder.history))
            )
        if checkpoint:
            runtime.adopt_thread_count(checkpoint.manifest["environment"]["threads"])
        elif is_torn:
            raise ResumeError("this Trainer failed half-way with no checkpoint: build a new one")
        yield Opening(config, request, signals, folder, checkpoint, has_trained)


def _open_folder(config: TrainConfig, stack: ExitStack) -> RunFolder:
    """Only the main process uses its files. The others get a folder that knows its names."""
    own: list[RunFolder] = []

    def lock() -> tuple[Path, str, bool]:
        own.append(folder := places.run_folder(config, say))
        stack.enter_context(folder.locked())
        return folder.path, folder.label, folder.is_mirrored

    path, label, is_mirrored = processes.on_main(lock)
    if not is_mirrored:
        _check_folder(path)
    folder = own[0] if own else RunFolder(path, label)
    folder.is_mirrored = is_mirrored
    return folder


def _check_folder(path: Path) -> None:
    """See that a file and a link can be written there, and that every process sees them."""

    def write_test_file() -> str:
        test_file = files.scratch_for(path / uuid.uuid4().hex)
        with files.explaining_failure(path):
            files.write(test_file, [b"trainloop"])
            files.point(test_file.with_suffix(".link"), test_file.name)
        return test_file.name

    test_file = path / processes.on_main(write_test_file)
    deadline = time.monotonic() + _SECONDS_TO_SEE_FOLDER
    while not test_file.exists() and time.monotonic() < deadline:
        time.sleep(0.1)
    sightings = processes.gather(test_file.exists())
    if processes.is_main():
        with files.explaining_failure(path):
            files.clear_scratch(path)
    if not all(sightings):
        raise UsageError(
            f"process {sightings.index(False)} cannot see {path} as the main process does. "
            "Put train.checkpoint_dir on a file system that all nodes share, or in a bucket."
        )


def _choose_checkpoint(
    config: TrainConfig, folder: RunFolder | None, request: Request, stack: ExitStack
) -> Checkpoint | None:
    """The one that was asked for, or else the folder's newest intact one."""
    location = request.resume_from
    if _has_gone_back(folder, request):
        say("This job has been restarted, so it continues from its newest checkpoint.")
    elif location is not None and not (folder and places.path_within(config, folder, location)):
        opened = places.opened(location, work_dir=config.work_dir, with_its_run=bool(folder))
        return stack.enter_context(opened)
    return _choose_own(config, folder, request, not folder.is_mirrored) if folder else None


def _has_gone_back(folder: RunFolder | None, request: Request) -> bool:
    """Whether this very job has applied its `--restart` or `--resume-from` before."""
    summary = request.summary
    return bool(folder and summary is not None and request.job.has_made(summary, folder.history))


def _choose_own(
    config: TrainConfig, folder: RunFolder, request: Request, is_final: bool
) -> Checkpoint | None:
    def choose() -> Checkpoint | None:
        if not _has_gone_back(folder, request):
            if request.restart:
                return None
            if request.resume_from is not None:
                path = folder.path / str(places.path_within(config, folder, request.resume_from))
                return folder.open(path, lambda manifest: None if is_final else ())
        checkpoint, problems = folder.newest_intact(format.read if is_final else None)
        for problem in problems if is_final else ():
            say(f"Passing over a checkpoint: {problem}.")
        return checkpoint

    return folder.following(choose) if isinstance(folder, WorkingFolder) else choose()
