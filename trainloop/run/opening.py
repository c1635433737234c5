"""What `fit` does before it looks at the model: it takes the folder, and chooses a checkpoint."""

import os
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from trainloop.checkpoint import files, format
from trainloop.checkpoint.folder import Checkpoint, RunFolder, open_checkpoint
from trainloop.checkpoint.history import is_restarted_job
from trainloop.config import TrainConfig
from trainloop.errors import ResumeError, UsageError
from trainloop.parallel import processes
from trainloop.reporting.console import say
from trainloop.run import runtime
from trainloop.run.signals import Signals

# A network file system shows a new file to the other nodes with some delay.
_SECONDS_TO_SEE_FOLDER = 10


class Request(NamedTuple):
    """The arguments of `fit`."""

    resume_from: str | Path | None
    restart: bool
    allowed: list[str]

    @classmethod
    def of(cls, resume_from: str | Path | None, restart: bool, allowed: Iterable[str]) -> "Request":
        if restart and resume_from is not None:
            raise UsageError("give either --resume-from or --restart, not both")
        return cls(resume_from, restart, [allowed] if isinstance(allowed, str) else list(allowed))

    def summary(self) -> dict[str, Any]:
        """For the history, so that a requeued job can see that it has already gone back once."""
        job = os.getenv("SLURM_JOB_ID") or os.getenv("TORCHELASTIC_RUN_ID")
        if self.restart:
            return {"job": job, "request": "restart"}
        return {"job": job, "request": Path(self.resume_from).name if self.resume_from else None}


class Opening(NamedTuple):
    """What an attempt starts from. The folder is locked, and the checkpoint is verified."""

    config: TrainConfig
    request: Request
    signals: Signals
    folder: RunFolder | None
    checkpoint: Checkpoint | None
    # Whether an earlier call of `fit` has trained or restored the objects in memory.
    has_trained: bool


@contextmanager
def open_run(
    config: TrainConfig, device: torch.device, request: Request, has_trained: bool, is_torn: bool
) -> Iterator[Opening]:
    """Afterwards the folder is free, and the process's handlers and switches are as they were."""
    if request.restart and has_trained:
        raise ResumeError("this Trainer has already trained: build a new one to restart")
    signals = Signals(config)
    folder = RunFolder(config.folder) if config.folder else None
    with ExitStack() as stack:
        stack.enter_context(processes.sharing_failure())
        stack.enter_context(signals.listening())
        stack.enter_context(runtime.exact_arithmetic(config, device))
        if folder:
            processes.on_main(lambda: stack.enter_context(files.locked(folder.path)))
            _check_folder(folder.path)
        checkpoint = processes.on_main(lambda: _choose_checkpoint(folder, request))
        if checkpoint:
            runtime.adopt_thread_count(checkpoint.manifest["environment"]["threads"])
        elif is_torn:
            raise ResumeError("this Trainer failed half-way with no checkpoint: build a new one")
        yield Opening(config, request, signals, folder, checkpoint, has_trained)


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
            "Put train.checkpoint_dir on a file system that all nodes share."
        )


def _choose_checkpoint(folder: RunFolder | None, request: Request) -> Checkpoint | None:
    """The one that was asked for, or else the folder's newest intact one."""
    goes_back = request.restart or request.resume_from is not None
    if goes_back and folder and is_restarted_job() and folder.history.has(request.summary()):
        say("This job has been restarted, so it continues from its newest checkpoint.")
    elif request.restart:
        return None
    elif request.resume_from is not None:
        return open_checkpoint(request.resume_from)
    if folder is None:
        return None
    checkpoint, problems = folder.newest_intact(format.read)
    for problem in problems:
        say(f"Passing over a checkpoint: {problem}.")
    return checkpoint
