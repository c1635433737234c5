"""Trial runs of the user's code before training, which leave no trace in it."""

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from trainloop.config import TrainConfig
from trainloop.data import loss_probe, weighing
from trainloop.data.batches import to_device
from trainloop.data.loss_probe import Finding
from trainloop.data.source import Source
from trainloop.data.weighing import Weighing
from trainloop.errors import UsageError
from trainloop.parallel import processes
from trainloop.reporting.meter import Meter
from trainloop.run import scores
from trainloop.run.evaluation import eval_mode
from trainloop.state import RunState
from trainloop.tracking.optimizers import set_groups
from trainloop.tracking.parts import Parts
from trainloop.tracking.tracker import Roots

Trial = Callable[[], AbstractContextManager[None]]


@contextmanager
def trial(roots: Roots, parts: Parts, state: RunState, meter: Meter) -> Iterator[None]:
    """In eval mode. All that happens to attributes, globals, rates, logs and draws is undone."""
    if any(map(is_lazy, parts.parameters)):
        raise RuntimeError("a trial would draw the initial weights of a lazy module")
    with ExitStack() as stack:
        stack.callback(roots.bookmark().undo_all)
        stack.callback(meter.bookmark())
        for optimizer in parts.all_optimizers:
            stack.callback(set_groups, optimizer, [dict(one) for one in optimizer.param_groups])
        stack.enter_context(state.rng.preserved())
        stack.enter_context(eval_mode(parts.modules.values()))
        state.rng.use("eval", 0)
        yield


def measure_loss(
    batches: list[Any],
    compute_loss: Callable[[Any], Tensor],
    loss_fn: Any,
    device: torch.device,
    trial: Trial,
) -> Finding | None:
    """What the first batch with labels shows of the loss, or None if there is none.

    A loss that fails in eval mode or without gradients shows nothing, and keeps the usual weights.
    """
    with suppress(Exception), trial():
        copies = (to_device(copy.deepcopy(batch), device) for batch in batches)
        found = (loss_probe.measure(compute_loss, batch, loss_fn) for batch in copies)
        return next(filter(None, found), None)
    return Finding(Weighing(is_sum=False))


def agree_on_weighing(own: Finding | None, is_overridden: bool, is_vital: bool) -> Weighing | None:
    """That of the first process which has found one. `is_vital` if a new run's updates need it."""
    if (found := next(filter(None, processes.gather(own)), None)) is None:
        return None
    if is_overridden:  # the weights are the user's, and apply to a sum too
        return Weighing(is_sum=False) if weighing.is_sum(found.weighing) else found.weighing
    if found.is_unexplained and is_vital:
        raise UsageError(
            "the loss is a mean over some of each batch's tokens, and trainloop cannot tell from "
            "the batch how many. It needs that to join several batches in an update. Override "
            "loss_weight(batch) to return their number, or the number of samples if all batches "
            "have about as many. Or put the labels in the batch, with -100 where they do not count."
        )
    return found.weighing


def check_monitor(
    config: TrainConfig,
    sources: Mapping[str, Source],
    eval_step: Callable[[Any], Mapping[str, Any]],
    eval_metrics: Callable[[dict[str, Any]], Mapping[str, Any]],
    trial: Trial,
    is_custom: bool,
) -> None:
    """Refuse a `monitor` that no evaluation gives. Each process tries the batches by itself."""
    assert config.monitor is not None

    def try_on(max_batches: int | None) -> dict[str, float] | None:
        metrics: dict[str, float] = {}
        with suppress(Exception), trial():  # one batch may be too few, as for an AUC
            for prefix, source in sources.items():
                with source.undone(), closing(source.preview()) as batches:
                    numbered = enumerate(itertools.islice(batches, max_batches))
                    outputs = [scores.keep(n, 1, eval_step(batch)) for n, batch in numbered]
                metrics |= scores.as_numbers(eval_metrics(scores.join(outputs)), prefix)
            return metrics
        return None

    # The user's code may give a metric only for some samples, so one batch cannot rule it out.
    for max_batches in dict.fromkeys([1, config.eval_batches if is_custom else 1]):
        results = processes.gather(try_on(max_batches))
        if any(one is None or scores.find_monitored(one, config.monitor) for one in results):
            return
    scores.monitored(results[0] or {}, config.monitor)  # which raises
