"""`trainloop eval`: scores a checkpoint."""

import json
from argparse import ArgumentParser, Namespace

from trainloop.checkpoint import places
from trainloop.cli import recipe
from trainloop.cli.build import build_trainer


def add_arguments(parser: ArgumentParser) -> None:
    recipe.add_arguments(parser, "checkpoint")


def run(options: Namespace) -> int:
    loaded = recipe.load(options.recipe, options.changes)
    places.check_exists(options.checkpoint)  # before a model is built
    if loaded.values.get("eval_loader") is None:
        raise loaded.error("eval_loader", "there is no eval_loader section to evaluate on")
    metrics = build_trainer(loaded).evaluate(checkpoint=options.checkpoint)

    from trainloop.reporting.console import say

    say(json.dumps(metrics, ensure_ascii=False))
    return 0
