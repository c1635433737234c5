"""`trainloop RECIPE.yaml`: starts a run or continues it."""

import os
from argparse import ArgumentParser, Namespace

from trainloop.checkpoint import places
from trainloop.cli import recipe
from trainloop.cli.build import build_trainer


def add_arguments(parser: ArgumentParser) -> None:
    recipe.add_arguments(parser)
    start = parser.add_mutually_exclusive_group()
    start.add_argument("--resume-from", metavar="PATH", help="continue from this checkpoint")
    start.add_argument("--restart", action="store_true", help="start over; the old run is kept")
    parser.add_argument(
        "--allow-change",
        metavar="KEY",
        action="append",
        default=[],
        help="continue although this setting, or any below it, differs from the saved one",
    )


def run(options: Namespace) -> int:
    loaded = recipe.load(options.recipe, options.changes)
    # A job that is run again has used its checkpoint already, and may have pruned it since.
    may_be_rerun = os.getenv("SLURM_RESTART_COUNT") or os.getenv("TORCHELASTIC_RUN_ID")
    if options.resume_from is not None and not may_be_rerun:
        places.check_exists(options.resume_from)  # before a model is built
    trainer = build_trainer(loaded)
    trainer.fit(options.resume_from, restart=options.restart, allow_change=options.allow_change)
    return 0
