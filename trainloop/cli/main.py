"""Arguments and exit statuses."""

import argparse
import os
import select
import sys
from collections.abc import Sequence
from importlib import import_module

from trainloop.errors import Interrupted, TrainloopError

_COMMANDS = {
    "verify": "prove that a recipe resumes exactly",
    "eval": "score a checkpoint, and write nothing",
    "inspect": "show a checkpoint or a run's folder",
    "diff": "compare two checkpoints; exits 0 if they are bit-identical",
    "export": "write the weights alone as one safetensors file",
    "init": "copy the shipped recipes and overlays here",
}
_EPILOG = (
    "other commands, each with its own --help:\n"
    + "".join(f"  trainloop {name:<9}{text}\n" for name, text in _COMMANDS.items())
    + "\nexit status: 0 done, 1 failed, 2 bad input or a refused resume,\n"
    "  75 run it again (saved after a signal or time limit, or the folder is in use),\n"
    "  130 saved after Ctrl-C"
)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if arguments and arguments[0] in _COMMANDS:
        name = arguments.pop(0)
        parser = argparse.ArgumentParser(f"trainloop {name}", description=_COMMANDS[name])
    else:
        name = "train"
        parser = argparse.ArgumentParser(
            "trainloop",
            description="Start the run that a recipe describes, or continue it.",
            epilog=_EPILOG,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
    command = import_module(f"trainloop.cli.{name}")
    command.add_arguments(parser)
    options = parser.parse_intermixed_args(arguments)
    try:
        return int(command.run(options))
    except BrokenPipeError:  # as after `trainloop inspect ckpt | head`
        if _release_closed_stdout():
            return 1
        raise
    except TrainloopError as error:
        print(f"error: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        return error.exit_status
    except Interrupted as interruption:
        return int(interruption.code or 0)
    except KeyboardInterrupt:
        return 130
    finally:
        _release_closed_stdout()


def _release_closed_stdout() -> bool:
    """Whether its reader has gone. Python would report that once more as it exits."""
    poll = select.poll()
    poll.register(1, select.POLLERR | select.POLLHUP)
    is_closed = any(events & (select.POLLERR | select.POLLHUP) for _, events in poll.poll(0))
    if is_closed:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    return is_closed
