"""`trainloop RECIPE.yaml`: starts a run or continues it."""

from argparse import ArgumentParser, Namespace

from trainloop.checkpoint import places
from trainloop.checkpoint.history import is_restarted_job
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
    if options.resume_from is not None and not is_restarted_job():
        places.check_exists(options.resume_from)  # before a model is built
    trainer = build_trainer(loaded)
    trainer.fit(options.resume_from, restart=options.restart, allow_change=options.allow_change)
    return 0
