"""`Parallel`, as it is for a whole model on a single process."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from trainloop.parallel import processes
from trainloop.parallel.refusals import refuse_sharded


class Parallel:
    """How weights, gradients and buffers are spread over the processes. No other code asks that.

    This class is the single process, which has nothing to exchange. A subclass guarantees that
    the processes end each step with one set of weights and buffers.

    An update's batches are dealt in turn, so each *round* is one batch on every process, and the
    rounds hold the batches in their order. The last rounds may leave some processes without one.
    """

    # Whether a process has only its own part of a gradient until it is summed.
    exchanges_gradients = False
    # Whether no process has the whole of the weights and the optimizers' state.
    is_sharded = False

    def __init__(self) -> None:
        # The names of the weights that have had more than one gradient from one batch.
        self.reached_twice: set[str] = set()
        # The sharded modules that are gathered whole, for want of blocks.
        self.without_blocks: list[str] = []

    def accept(self, model: nn.Module, device: torch.device) -> nn.Module:
        """The model to train, without a wrapper that would do this class's work a second time."""
        if isinstance(model, nn.parallel.DistributedDataParallel):
            model = model.module
        refuse_sharded("model", model)
        return model.to(device)

    def prepare(self, modules: Mapping[str, nn.Module], parameters: list[Tensor]) -> None:
        """Before training or evaluating, give every process the same weights and buffers."""
        for name, module in modules.items():
            refuse_sharded(name, module)

    def shard(
        self, modules: Mapping[str, nn.Module], device: torch.device
    ) -> dict[int, tuple[Tensor, Tensor]]:
        """After `prepare`. Returns, by its id, each weight that is replaced, with its shard."""
        return {}

    def share_buffers_of(self, modules: Iterable[nn.Module]) -> None:
        """Make their buffers equal on all processes, now and after each step."""

    def running(self) -> AbstractContextManager[None]:
        """Around a call of `fit` or `evaluate`."""
        processes.meet_with(None)
        return nullcontext()

    def in_step(self) -> AbstractContextManager[None]:
        """Around `train_step`."""
        return nullcontext()

    def in_batch(self) -> AbstractContextManager[None]:
        """Around the user's code for one batch, which may call any layer of the model."""
        return nullcontext()

    def begin_rounds(self, parameters: list[Tensor], count: int, may_overlap: bool) -> None:
        """Sum the gradients of the next `count` rounds, each of which ends with `end_round`.

        With `may_overlap`, a gradient may be taken away and sent while its backward pass runs.
        """

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def end_round(self) -> None:
        """After the last one, each parameter has the sum of all its gradients."""

    def sum_gradients(self, parameters: list[Tensor]) -> None:
        """Sum what has gathered outside the rounds, as in a custom `train_step`."""

    def split_gradients(self, parameters: list[Tensor]) -> None:
        """Take back a sum: leave gradients whose sum over the processes is these."""

    def norm(self, parameters: list[Tensor], gradients: list[Tensor]) -> Tensor:
        """That of the parameters' gradients, of which this process holds `gradients`."""
        # Not torch's `get_total_norm`. For mixed dtypes it adds in another order, so a run that an
        # earlier release began would continue to other bits.
        norms = torch._foreach_norm(gradients)
        if len({one.is_cpu for one in norms}) > 1:  # a layer is kept on the CPU
            norms = tuple(one.cpu() for one in norms)
        return torch.linalg.vector_norm(torch.stack(norms))

    def release(self) -> None:
        """After a hook of the user's, put the shards back in the place of any gathered weights."""

    def gather_state(self, state: Any) -> list[Any]:
        """Each process's captured state, in rank order."""
        return processes.gather(state)
