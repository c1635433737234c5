"""Takes back what a step has done before it turned out that it must be skipped."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from trainloop import sharded
from trainloop.tracking.optimizers import is_optimizer, parameters_of
from trainloop.tracking.parts import Parts


class Rollback:
    """It copies as little and as late as it can, since most steps are not skipped.

    Build it before the forward pass, which puts a bad batch into BatchNorm's statistics.
    """

    def __init__(self, parts: Parts, may_skip: bool) -> None:
        """Without `may_skip`, it is only for an overflow in fp16's forward pass."""
        self._parts = parts
        # The step may update one optimizer, and then meet a bad gradient in the next.
        self._copies_optimizers = may_skip and len(parts.optimizers) > 1
        # Each by its id, with a copy of what it held.
        self._tensors: dict[int, tuple[Tensor, Tensor]] = {}
        self._dicts: dict[int, tuple[dict[Any, Any], dict[Any, Any]]] = {}
        for layer in parts.layers_with_buffers:
            self._keep_dict(layer._buffers)

    def has_kept(self, optimizer: Any) -> bool:
        return id(vars(optimizer)) in self._dicts

    def before_stepping(self, optimizer: Any, may_reevaluate: bool) -> None:
        """One that runs the batches again may meet a bad gradient when it has moved the weights."""
        if not (self._copies_optimizers or may_reevaluate):
            return
        self._keep_tensors(one for one in parameters_of(optimizer) if one.grad is not None)
        self._keep_optimizer(optimizer)

    def _keep_optimizer(self, optimizer: Any) -> None:
        state = getattr(optimizer, "state", {})
        for part in (vars(optimizer), state, *state.values(), *optimizer.param_groups):
            if isinstance(part, dict):
                self._keep_dict(part)
        for inner in filter(is_optimizer, vars(optimizer).values()):
            self._keep_optimizer(inner)

    def keep_other_weights(self) -> None:
        """Once the step is known to be skipped. The rest of it may still update an average."""
        optimized = {id(p) for one in self._parts.all_optimizers for p in parameters_of(one)}
        others = [one for one in self._parts.parameters if id(one) not in optimized]
        self._keep_tensors(others, device="cpu")

    def _keep_dict(self, holder: dict[Any, Any]) -> None:
        self._dicts.setdefault(id(holder), (holder, dict(holder.items())))
        self._keep_tensors(one for _, one in holder.items() if isinstance(one, Tensor))

    def _keep_tensors(self, tensors: Iterable[Tensor], device: str | None = None) -> None:
        for one in map(sharded.own_part, tensors):
            if id(one) not in self._tensors and not is_lazy(one):
                self._tensors[id(one)] = one, one.detach().to(device or one.device, copy=True)

    @torch.no_grad()
    def undo(self) -> None:
        for holder, items in self._dicts.values():
            if "params" in items and "lr" in holder:  # the schedule moves on
                items["lr"] = holder["lr"]
                self._tensors.pop(id(holder["lr"]), None)
            for key in holder.keys() - items.keys():
                del holder[key]
            for key, item in items.items():
                holder[key] = item
        for tensor, copy in self._tensors.values():
            if tensor.shape != copy.shape:
                tensor.data = copy
            elif 0 not in tensor.stride():  # a constant may be expanded, and must not be written
                tensor.copy_(copy)
