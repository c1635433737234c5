"""The errors that trainloop raises, each with its exit status on the command line."""

import errno
import signal
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path

# On one of these a run finishes its step, saves, and raises `Interrupted`.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)


class TrainloopError(Exception):
    """An error whose message says it all, so the command line prints no traceback."""

    exit_status = 1


class UsageError(TrainloopError, ValueError):
    """A setting, recipe, loader or subclass that trainloop cannot work with."""

    exit_status = 2


class ResumeError(TrainloopError):
    """Any refusal to resume."""

    exit_status = 2


class DamagedCheckpoint(ResumeError):
    """A checkpoint that is not what was written. An automatic resume uses the one before."""


class FolderInUse(ResumeError):
    """Another process holds the run's lock. It may be a lost node's, which the server will drop."""

    exit_status = 75


class SaveError(TrainloopError):
    """The run's folder could not be written. Earlier checkpoints are intact."""

    @classmethod
    def of(cls, path: Path, cause: OSError) -> "SaveError":
        """The error for a failed write under `path`, with its remedy."""
        is_full = cause.errno in (errno.ENOSPC, errno.EDQUOT)
        remedy = "Free some space" if is_full else "Correct that or train.checkpoint_dir"
        return cls(
            f"cannot write to {cause.filename2 or cause.filename or path}: {cause.strerror}. "
            f"Earlier checkpoints are intact. {remedy}, then run the same command again."
        )


class Diverged(TrainloopError, FloatingPointError):
    """A loss, gradient or weight is not finite. Nothing after it was saved."""

    @classmethod
    def of(cls, problem: str) -> "Diverged":
        """The error with its remedies."""
        return cls(
            f"{problem}, and nothing from that step on was saved.\nTo get past a bad batch, run "
            "the same command with a higher train.skip_nonfinite, or with the step in "
            "train.skip_steps. Or try a lower learning rate or train.clip_grad_norm, with "
            "--allow-change or --restart."
        )


class ProcessFailed(TrainloopError):
    """Another process of this run ended with an error."""


class Interrupted(SystemExit):
    """A signal or time limit stopped the run, which is saved and waits to be run again.

    Its `code` is 130 after Ctrl-C, and otherwise 75.
    """


def suggest(name: str, choices: Iterable[str]) -> str:
    """The sentence that follows a mistyped name."""
    by_lowercase = {choice.lower(): choice for choice in choices}
    if close := get_close_matches(name.lower(), by_lowercase, n=1):
        return f"Did you mean {by_lowercase[close[0]]}?"
    return f"The choices are: {', '.join(by_lowercase.values()) or 'none'}."
