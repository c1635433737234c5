"""The modules and optimizers that a Trainer holds, and what the loop does to all of them."""

import logging
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from trainloop import distributed, replicas
from trainloop.checkpoint.contents import join
from trainloop.checkpoint.origin import Origin
from trainloop.config import TrainConfig
from trainloop.data.loader import SeededLoader
from trainloop.data.search import slots
from trainloop.errors import UsageError
from trainloop.reporting.log_files import Writer
from trainloop.rng import RngStreams
from trainloop.state import RunState
from trainloop.update import parameters_of

if TYPE_CHECKING:
    from trainloop.trainer import Trainer

_MACHINERY = ("config", "device", "state", "loader", "eval_loader", "transient", "_run")
_NOT_STATE = (TrainConfig, RunState, RngStreams, Writer, logging.Logger, SeededLoader, DataLoader)
# Each call notes its padding and truncation on these, and no later call depends on that.
_TOKENIZERS = {"PreTrainedTokenizerBase", "ProcessorMixin"}
_SEARCHED_ITEMS = 256


def transient_names(trainer: "Trainer") -> set[str]:
    """A subclass's list adds to those of its bases."""
    lists = [vars(owner).get("transient", ()) for owner in (trainer, *type(trainer).__mro__)]
    return {name for names in lists for name in ([names] if isinstance(names, str) else names)}


def record_origin(trainer: "Trainer") -> Origin:
    left_out = {f"trainer.{name}" for name in _MACHINERY}
    for first, dot, rest in (name.partition(".") for name in transient_names(trainer)):
        left_out.add(join("trainer", first) + dot + rest)
    pipeline = slots({"train": trainer.loader, "eval": trainer.eval_loader})
    datasets = {id(slot.value) for slot in pipeline if isinstance(slot.value, Dataset)}

    def is_ignored(value: Any) -> bool:
        if value is trainer or id(value) in datasets or isinstance(value, _NOT_STATE):
            return True
        return any(kind.__name__ in _TOKENIZERS for kind in type(value).__mro__)

    return Origin(trainer, trainer.state.rng.generators, left_out, is_ignored)


class Holdings:
    def __init__(self, trainer: "Trainer") -> None:
        self._trainer = trainer
        found = dict(_search({k: v for k, v in vars(trainer).items() if k not in _MACHINERY}, ""))
        self.modules = {name: one for name, one in found.items() if isinstance(one, nn.Module)}
        self.optimizers = list(
            {id(o): o for o in found.values() if isinstance(o, Optimizer)}.values()
        )
        self._loose = [one for one in found.values() if isinstance(one, nn.Parameter)]

    def parameters(self) -> list[Tensor]:
        groups: list[Iterable[Tensor]] = [module.parameters() for module in self.modules.values()]
        groups += [self._loose, *map(parameters_of, self.optimizers)]
        return list({id(parameter): parameter for group in groups for parameter in group}.values())

    def trained(self) -> list[Tensor]:
        """The tensors that no checkpoint may hold a value in that is not finite."""
        layers = [layer for module in self.modules.values() for layer in module.modules()]
        statistics = [
            layer._buffers.get(f"running_{n}") for layer in layers for n in ("mean", "var")
        ]
        optimized = [p for one in self.optimizers for p in parameters_of(one) if p.requires_grad]
        found = [one for one in (*optimized, *statistics) if one is not None and not is_lazy(one)]
        return [one._values() if one.is_sparse else one for one in found]

    def buffers(self) -> list[Tensor]:
        """Those of modules without parameters, such as metrics, stay each process's own."""
        models = [m for m in self.modules.values() if next(m.parameters(), None) is not None]
        return list({id(buffer): buffer for m in models for buffer in m.buffers()}.values())

    def prepare(self) -> None:
        """Move everything to the device, and make it equal on all processes."""
        trainer = self._trainer
        for name, module in self.modules.items():
            replicas.refuse_sharded(name, module)
            module.to(trainer.device)
        for parameter in self._loose:
            parameter.data = parameter.data.to(trainer.device)
        for optimizer in self.optimizers:  # Adagrad has made its state already
            for owner, state in optimizer.state.items():
                moved = {k: v for k, v in state.items() if isinstance(v, Tensor) and v.ndim}
                state |= {key: value.to(owner.device) for key, value in moved.items()}
        if distributed.size() > 1:
            if any(map(is_lazy, self.parameters())):
                raise UsageError(
                    "run a lazy module once before fit, so that all processes share it"
                )
            replicas.copy_from_main([*self.parameters(), *self.buffers()])
        model = trainer.model
        if trainer.config.compile and not (
            model._compiled_call_impl or hasattr(model, "_orig_mod")
        ):
            model.compile()  # in place, so its attributes and state names stay as they are


def _search(value: Any, name: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list | tuple) and depth < 3:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for number, (key, item) in enumerate(items):
            if depth and number == _SEARCHED_ITEMS:
                break
            yield from _search(item, f"{name}.{key}".lstrip("."), depth + 1)
    else:
        yield name, value
