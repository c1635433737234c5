"""`trainloop verify`: proves that a recipe resumes exactly."""

from argparse import ArgumentParser, Namespace
from functools import partial

from trainloop.cli import recipe
from trainloop.cli.build import build_trainer
from trainloop.errors import UsageError
from trainloop.testing.check import Inexact, assert_resumes_exactly


def add_arguments(parser: ArgumentParser) -> None:
    recipe.add_arguments(parser)
    parser.add_argument(
        "--processes", type=int, default=1, metavar="N", help="as under torchrun, and then on fewer"
    )


def run(options: Namespace) -> int:
    if options.processes < 1:
        raise UsageError(f"--processes must be 1 or more, not {options.processes}")
    build = partial(build_trainer, recipe.load(options.recipe, options.changes))
    print(f"Training a short {options.recipe} straight through, then with stops.", flush=True)
    try:
        print(assert_resumes_exactly(build, processes=options.processes))
    except Inexact as failure:
        print(failure)
        return 1
    return 0
