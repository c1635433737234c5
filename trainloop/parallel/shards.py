"""Each process keeps some rows of every weight, of its gradient and of its optimizer's state."""

import io
import pickle
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.utils._pytree import tree_leaves, tree_map_only

from trainloop import sharded
from trainloop.parallel import arithmetic, processes, refusals, saved_weights
from trainloop.parallel.replicas import Replicas
from trainloop.parallel.single import Parallel
from trainloop.parallel.splitting import Split, split
from trainloop.parallel.turns import Need, Turns, guard_collectives
from trainloop.parallel.unit import Unit

# In so many of an attempt's first steps, gathered weights are checked for edits.
_STEPS_CHECKED = 2


class Shards(Parallel):
    """Shards each module on the Trainer. What cannot be sharded is left to `Replicas`.

    A module's blocks are gathered one at a time. Its other weights, the *root* unit, are gathered
    whenever one of their layers is called, and are held for the rest of the batch. So the user's
    code may call any layer, and never finds stale weights after a step.
    """

    exchanges_gradients = is_sharded = True

    def __init__(self, class_names: tuple[str, ...], is_ordered: bool) -> None:
        super().__init__()
        self._class_names, self._is_ordered = class_names, is_ordered
        self._whole = Replicas(is_ordered) if processes.size() > 1 else Parallel()
        self._whole.reached_twice = self.reached_twice
        self._units: list[Unit] = []
        self._roots: list[Unit] = []
        self._turns: Turns | None = None
        self._names: dict[int, str] = {}
        # Held, since a hook lasts only as long as its node.
        self._accumulators: list[Any] = []
        # By the storage of each gathered weight.
        self._holders: dict[int, Unit] = {}
        self._is_in_step, self._steps_to_check = False, 0
        # In the pass under way, the block whose gradients are arriving, and all that have come.
        self._filling: Unit | None = None
        self._reached: set[int] = set()
        # The rounds to come in which nothing looks at a gradient before the round has ended.
        self._unwatched_rounds = 0

    # Sharding.

    def accept(self, model: nn.Module, device: torch.device) -> nn.Module:
        """It stays where it is, since it may not fit the device."""
        refusals.refuse_wrapped("model", model)
        refusals.refuse_sharded("model", model)
        return model

    def prepare(self, modules: Mapping[str, nn.Module], parameters: list[Tensor]) -> None:
        new = {name: one for name, one in modules.items() if not self._holds_shards(one)}
        self._whole.prepare(new, _whole_ones(parameters))
        self._whole.share_buffers_of(modules.values())

    def _holds_shards(self, module: nn.Module) -> bool:
        return any(id(one) in self._names for one in module.parameters())

    def shard(
        self, modules: Mapping[str, nn.Module], device: torch.device
    ) -> dict[int, tuple[Tensor, Tensor]]:
        refusals.check_class_names(self._class_names, modules.values())
        replaced: dict[int, tuple[Tensor, Tensor]] = {}
        for name, module in modules.items():
            # One that shares weights with an earlier module, as a wrapper does, stays whole.
            is_taken = any(id(one) in replaced for one in module.parameters())
            if list(module.parameters()) and not (is_taken or self._holds_shards(module)):
                self._adopt(parts := split(name, module, self._class_names, device))
                replaced |= {id(old): (old, new) for old, new in parts.weights.values()}
        if self._units:
            self._turns = Turns(self._units, self._is_ordered)
            processes.meet_with(self._turns.meet)
            guard_collectives()
            arithmetic.install()
        return replaced

    def _adopt(self, parts: Split) -> None:
        root, units = parts.root, [parts.root, *parts.blocks]
        self._roots.append(root)
        self._units += units
        if not parts.blocks:
            self.without_blocks.append(root.name)
        for layer in parts.root_layers:
            layer.register_forward_pre_hook(_Hook(self._enter_root, root), prepend=True)
            layer.register_forward_hook(_Hook(self._leave_root, root), always_call=True)
        for block in parts.blocks:
            block.module.register_forward_pre_hook(_Hook(self._enter_block, block), prepend=True)
            block.module.register_forward_hook(_Hook(self._leave_block, block), prepend=True)
        self._names |= {id(shard): path for path, (_, shard) in parts.weights.items()}
        originals = {id(shard): old for old, shard in parts.weights.values()}
        for unit in units:
            unit.before_gather, unit.on_gradient = self._before_gather, self._on_gradient
            for shard, gathered in zip(unit.shards, unit.gathered, strict=True):
                arithmetic.owners[id(shard)] = unit
                self._holders[gathered.untyped_storage()._cdata] = unit
                self._take_over(originals[id(shard)], shard, gathered)

    def _take_over(self, old: Tensor, shard: Tensor, gathered: Tensor) -> None:
        """Give them what the user has put on the weight."""
        vars(shard).update(vars(old))
        vars(gathered).update(vars(old))
        for hook in (old._backward_hooks or {}).values():
            gathered.register_hook(hook)
        if shard.requires_grad:
            self._accumulators.append(node := get_gradient_edge(shard).node)
            node.register_prehook(partial(refusals.refuse_gradient, self._names[id(shard)]))

    # Gathering and releasing.

    def _wait_for(self, need: Need, unit: Unit | None = None) -> None:
        if self._turns:
            self._turns.wait_for(need, unit)

    def _before_gather(self, unit: Unit) -> None:
        self._wait_for(Need.WEIGHTS, unit)

    def _enter_root(self, root: Unit, *_: object) -> None:
        root.depth += 1
        root.hold()
        self._enter_block(root)

    def _leave_root(self, root: Unit, layer: nn.Module, *_: object) -> None:
        """After a single layer it stays, since the method that has called that may read more."""
        root.depth -= 1
        is_needed_next = self._unwatched_rounds and torch.is_grad_enabled()
        if root.depth == 0 and layer is root.module and not is_needed_next:
            self._check_for_edits(root)
            root.release()

    def _enter_block(self, block: Unit, *_: object) -> None:
        if self._is_in_step and not block.is_due:
            block.is_due = any(one.requires_grad for one in block.shards)

    def _leave_block(self, block: Unit, module: nn.Module, inputs: Any, output: Any) -> Any:
        self._check_for_edits(block)
        torch.clear_autocast_cache()  # which would keep a copy of each weight

        def detached_from_weights(tensor: Tensor) -> Tensor:
            return tensor.clone() if self._is_of_weights(tensor) else tensor

        # They are about to be freed, and a table of positions may return a slice of its own.
        if any(isinstance(one, Tensor) and self._is_of_weights(one) for one in tree_leaves(output)):
            return tree_map_only(Tensor, detached_from_weights, output)
        return None

    def _is_of_weights(self, tensor: Tensor) -> bool:
        return saved_weights.holder_of(tensor, self._holders) is not None

    def _check_for_edits(self, unit: Unit, always: bool = False) -> None:
        """It makes the host wait for the device, so most steps go without."""
        is_due = always or (self._is_in_step and self._steps_to_check)
        if is_due and (place := unit.edited_place()) is not None:
            refusals.refuse_edit(self._names[id(unit.shards[place])])

    def release(self) -> None:
        self._release_all(always_check=True)
        arithmetic.check_views()

    def _release_all(self, always_check: bool = False) -> None:
        for unit in self._units:
            if unit.is_gathered:
                self._check_for_edits(unit, always_check)
                unit.release()

    @contextmanager
    def running(self) -> Iterator[None]:
        self._steps_to_check = _STEPS_CHECKED
        with self._whole.running(), self._releasing_on_error(), refusals.explaining_errors():
            processes.meet_with(self._turns.meet if self._turns else None)
            with warnings.catch_warnings():  # `saved_weights` makes a view safe
                warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
                yield
        self.release()

    @contextmanager
    def _releasing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._filling = None
            for unit in self._units:
                unit.release()
                unit.arrived, unit.is_due, unit.depth = {}, False, 0
            raise

    @contextmanager
    def in_step(self) -> Iterator[None]:
        with self._whole.in_step(), saved_weights.gathered_on_demand(self._holders):
            self._is_in_step = True
            try:
                yield
                self._release_all()
                arithmetic.check_views()
            finally:
                self._is_in_step, self._unwatched_rounds = False, 0
                self._steps_to_check = max(0, self._steps_to_check - 1)

    @contextmanager
    def in_batch(self) -> Iterator[None]:
        """The model's root is gathered at once, since a loss may read a weight before any call."""
        if not self._roots:
            yield
            return
        with self._releasing_on_error():
            self._enter_root(root := self._roots[0])
            yield
            self._leave_root(root, root.module)
            if not torch.is_grad_enabled():
                self._release_all()

    # Gradients.

    def begin_rounds(self, parameters: list[Tensor], count: int, may_overlap: bool) -> None:
        self._unwatched_rounds = count if may_overlap else 0
        # No overlap, or a bucket could leave between another process's gathers.
        self._whole.begin_rounds(_whole_ones(parameters), count, may_overlap=False)

    def backward(self, loss: Tensor) -> None:
        loss.backward()
        self._send_all()
        if not self._unwatched_rounds:
            self._wait_for(Need.END_OF_PASS)

    def _on_gradient(self, unit: Unit, place: int) -> None:
        if (key := id(unit.shards[place])) in self._reached:
            self.reached_twice.add(self._names[key])
        self._reached.add(key)
        if unit.is_root:
            return
        # An unused weight leaves a block incomplete, until the pass is seen to have moved on.
        if self._filling not in (None, unit):
            self._send(self._filling)
        self._filling = unit
        if unit.has_all_gradients:
            self._send(unit)

    def _send(self, unit: Any) -> None:
        unit.is_due, self._filling = False, None
        if unit.arrived:
            self._wait_for(Need.SUM, unit)

    def _send_all(self) -> None:
        self._release_all()
        for unit in self._units:
            unit.is_due = bool(unit.arrived)
        for unit in reversed(self._units):
            self._send(unit)
        self._reached.clear()

    def end_round(self) -> None:
        self._unwatched_rounds = max(0, self._unwatched_rounds - 1)
        self._send_all()
        self._wait_for(Need.NOTHING)
        self._whole.end_round()

    def sum_gradients(self, parameters: list[Tensor]) -> None:
        if parameters:
            self._send_all()
            self._wait_for(Need.NOTHING)
            self._whole.sum_gradients(_whole_ones(parameters))

    def split_gradients(self, parameters: list[Tensor]) -> None:
        self._whole.split_gradients(_whole_ones(parameters))

    def norm(self, parameters: list[Tensor], gradients: list[Tensor]) -> Tensor:
        """In float64, whose rounding almost never reaches the float32 that is returned."""
        are_shards = [sharded.is_sharded(one) for one in parameters if one.grad is not None]
        pairs = zip(gradients, are_shards, strict=True)
        own = [one for one, is_shard in pairs if is_shard or processes.is_main()]
        device = next((one for one in gradients if not one.is_cpu), gradients[0]).device
        squares = torch.zeros((), dtype=torch.float64, device=device)
        if own := [torch.view_as_real(one) if one.is_complex() else one for one in own]:
            norms = torch._foreach_norm(own, 2, dtype=torch.float64)
            squares = torch.stack([one.to(device) for one in norms]).square().sum()
        return processes.start_dealing_back({0: squares}, 1, device)().sum().sqrt().float()

    # Saving.

    def gather_state(self, state: Any) -> list[Any]:
        """A sharded tensor is not sent. In each result, this process's own stands in its place."""
        writer = _ShardsAside(file := io.BytesIO())
        writer.dump(state)
        states = processes.gather(file.getvalue())
        return [_ShardsBack(io.BytesIO(one), writer.shards).load() for one in states]


class _ShardsAside(pickle.Pickler):
    """Writes each sharded tensor as its number in `shards`."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.shards: list[Tensor] = []

    def persistent_id(self, value: Any) -> int | None:
        if not sharded.is_sharded(value):
            return None
        self.shards.append(value)
        return len(self.shards) - 1


class _ShardsBack(pickle.Unpickler):
    """The reverse of `_ShardsAside`."""

    def __init__(self, file: io.BytesIO, shards: list[Tensor]) -> None:
        super().__init__(file)
        self._shards = shards

    def persistent_load(self, number: int) -> Tensor:
        return self._shards[number]


class _Hook:
    """A hook of ours on the user's module. The tracker passes over it, and no compiler sees it."""

    def __init__(self, method: Any, unit: Unit) -> None:
        self._method, self._unit = method, unit

    @torch.compiler.disable
    def __call__(self, *arguments: Any) -> Any:
        return self._method(self._unit, *arguments)

    def __reduce__(self) -> Any:
        refusals.refuse_copy(self._unit.name)


def _whole_ones(parameters: list[Tensor]) -> list[Tensor]:
    return [one for one in parameters if not sharded.is_sharded(one)]
