"""Trial runs of the user's code before training, which leave no trace in it."""

import copy
import itertools
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trainloop import bulk, sharded
from trainloop.config import TrainConfig
from trainloop.data import loss_probe
from trainloop.data.batches import to_device
from trainloop.data.loss_probe import Finding
from trainloop.data.source import Source
from trainloop.data.weighing import Weighing
from trainloop.errors import UsageError
from trainloop.hashing import is_dense
from trainloop.parallel import processes
from trainloop.reporting.console import say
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
    """In eval mode. What happens to attributes, globals, weights, logs and draws is undone.

    It raises at once where it could not undo that.
    """
    attributes = roots.bookmark()
    if any(map(is_lazy, parts.parameters)):
        raise RuntimeError("a trial would draw the initial weights of a lazy module")
    if any(isinstance(one.value, Iterator) and one.is_direct for one in attributes.nodes.values()):
        raise RuntimeError("a trial might take an item from an iterator")
    with ExitStack() as stack:
        stack.callback(attributes.undo_all)
        stack.callback(meter.bookmark())
        for optimizer in parts.all_optimizers:
            stack.callback(set_groups, optimizer, [dict(one) for one in optimizer.param_groups])
        stack.enter_context(state.rng.preserved())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(_WeightKeeper(parts.parameters))
        stack.enter_context(eval_mode(parts.modules.values()))
        state.rng.use("eval", 0)
        yield


class _WeightKeeper(TorchDispatchMode):
    """Puts weights and gradients back. It copies a weight only when it is about to be written."""

    supports_higher_order_operators = True

    def __init__(self, parameters: list[Tensor]) -> None:
        super().__init__()
        self._before = [(one, one.data, one.grad) for one in parameters if is_dense(one)]
        self._unwritten: dict[int, list[Tensor]] = {}
        for _, data, _ in self._before:
            self._unwritten.setdefault(sharded.address_of(data), []).append(sharded.own_part(data))
        self._copies: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = getattr(getattr(func, "_schema", None), "arguments", ())
        given = dict(zip((one.name for one in arguments), args, strict=False)) | (kwargs or {})
        written = [given.get(a.name) for a in arguments if a.alias_info and a.alias_info.is_write]
        for tensor in tree_leaves(written):
            if isinstance(tensor, Tensor) and is_dense(tensor):
                weights = self._unwritten.pop(sharded.address_of(tensor), [])
                self._copies += [(one, one.clone()) for one in weights]
        return func(*args, **kwargs or {})

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        bulk.copy(self._copies)
        for parameter, data, gradient in self._before:
            parameter.grad = gradient
            if not sharded.is_sharded(parameter):
                parameter.data = data


def measure_loss(
    batches: list[Any],
    compute_loss: Callable[[Any], Tensor],
    loss_fn: Any,
    device: torch.device,
    trial: Trial,
) -> Finding | None:
    """What the first batch with labels shows of the loss, or None if there is none."""
    if not batches:
        return None
    with suppress(Exception), trial():  # a loss may fail in eval mode, or without gradients
        copies = (to_device(copy.deepcopy(batch), device) for batch in batches)
        found = (loss_probe.measure(compute_loss, batch, loss_fn) for batch in copies)
        return next(filter(None, found), None)
    return Finding(loss_probe.without_trace(batches[0]))


def agree_on_weighing(own: Finding | None, is_overridden: bool, is_vital: bool) -> Weighing | None:
    """That of the first process which has found one. `is_vital` if a new run's updates need it."""
    if (found := next(filter(None, processes.gather(own)), None)) is None:
        return None
    if is_overridden:  # the weights are the user's, and apply to a sum too
        return Weighing(kind="usual") if found.weighing["kind"] == "sum" else found.weighing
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
    names_in_code: Container[str],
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
    # Or it may give one only later in the run.
    monitor = config.monitor.removeprefix("eval/")
    names = [monitor.removeprefix(prefix) for prefix in sources if monitor.startswith(prefix)]
    if is_custom and any(name in names_in_code for name in names):
        say(f"Warning: an evaluation before training has no metric {config.monitor} to monitor.")
    else:
        scores.monitored(results[0] or {}, config.monitor)  # which raises
