"""`Parallel`, as it is for a model on a single process."""

from collections.abc import Mapping

from torch import Tensor, nn

from trainloop.errors import UsageError


class Parallel:
    """How weights, gradients and buffers are spread over the processes. No other code asks that.

    This class is the single process, which has nothing to exchange. A subclass guarantees that
    every process ends each step with the same weights and buffers.
    """

    # Whether a process has only its own part of a gradient until `sum_gradients`.
    exchanges_gradients = False

    def accept(self, model: nn.Module) -> nn.Module:
        """The model to train, without a wrapper that would do this class's work a second time."""
        if isinstance(model, nn.parallel.DistributedDataParallel):
            model = model.module
        _refuse_sharded("model", model)
        return model

    def prepare(self, modules: Mapping[str, nn.Module], parameters: list[Tensor]) -> None:
        """Before training or evaluating, give every process the same weights and buffers."""
        for name, module in modules.items():
            _refuse_sharded(name, module)

    def sum_gradients(self, parameters: list[Tensor]) -> None:
        """After an update's last backward pass, give every process the sum of all gradients."""

    def split_gradients(self, parameters: list[Tensor]) -> None:
        """Take back `sum_gradients`: leave gradients whose sum over the processes is these."""

    def mean(self, own: Tensor, own_weight: float, total_weight: float) -> Tensor:
        """The weighted mean of a number over the processes. The host does not wait for it."""
        return own

    def share_buffers(self) -> None:
        """After a step, make the buffers of the prepared modules equal again."""


def _refuse_sharded(name: str, module: nn.Module) -> None:
    kinds = {type(part).__name__ for part in (*module.modules(), *module.parameters())}
    if sharded := kinds & {"DTensor", "FullyShardedDataParallel", "ShardedTensor"}:
        raise UsageError(
            f"{name} is sharded ({sharded.pop()}), and a checkpoint would hold only a part of it. "
            "Pass the whole model: trainloop keeps a copy on each process."
        )
