"""Each process keeps some rows of every weight, of its gradient and of its optimizer's state."""

import io
import pickle
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.distributed.tensor.experimental import implicit_replication
from torch.utils._pytree import tree_leaves, tree_map_only

from trainloop import sharded
from trainloop.parallel import casts, choosing, processes, refusals
from trainloop.parallel.replicas import Replicas
from trainloop.parallel.single import Parallel
from trainloop.parallel.turns import Need, Turns, before_torchs_collectives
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
        # How many calls of layers, and of the user's code for a batch, are under way.
        self._depth = 0
        self._is_in_step, self._steps_to_check = False, 0
        # The roots that this step has called with gradients, which a backward pass may need.
        self._called: list[Unit] = []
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
        # By id, each weight as it was and as it is.
        replaced: dict[int, tuple[Tensor, Tensor]] = {}
        for name, module in modules.items():
            # One that shares weights with an earlier module, as a wrapper does, stays whole.
            is_taken = any(id(one) in replaced for one in module.parameters())
            if list(module.parameters()) and not (is_taken or self._holds_shards(module)):
                replaced |= self._shard_module(name, module, device)
        if self._units:
            self._turns = Turns(self._units, self._is_ordered)
        return replaced

    def _shard_module(
        self, name: str, module: nn.Module, device: torch.device
    ) -> dict[int, tuple[Tensor, Tensor]]:
        refusals.check_weights(name, module)
        module = getattr(module, "_orig_mod", module)
        before, whole = dict(module.named_parameters(prefix=name)), choosing.left_whole(module)
        for weight in before.values():
            if weight not in whole:
                weight.data = weight.data.contiguous()
        paths = {id(layer): path for path, layer in module.named_modules(prefix=name)}
        blocks = choosing.choose_blocks(module, self._class_names)
        units = [self._unit_of(paths[id(one)], one, device, whole) for one in blocks]
        if type(module).forward is nn.Module.forward:  # such as a ModuleDict, which FSDP2 refuses
            module = nn.Sequential(module)
        root = self._unit_of(name, module, device, whole, is_root=True)
        for unit in (root, *units):
            unit.connect(self._before_gather, self._on_gradient)
        self._units += [root, *units]
        self._roots.append(root)
        if not blocks:
            self.without_blocks.append(name)

        for layer in choosing.layers_outside(module, set(map(id, blocks))):
            if layer is module or layer._parameters:
                layer.register_forward_pre_hook(_Hook(self._enter_root, root), prepend=True)
                layer.register_forward_hook(_Hook(self._leave_root, root), always_call=True)
        for unit in units:
            leave = _Hook(self._leave_block, unit)
            unit.module.register_forward_pre_hook(_Hook(self._enter_block, unit))
            unit.module.register_forward_hook(leave, prepend=True, always_call=True)
        unit_of = {id(shard): unit for unit in (root, *units) for shard in unit.shards}
        pairs = zip(before.items(), module.parameters(), strict=True)
        changed = [(path, old, new) for (path, old), new in pairs if new is not old]
        for path, old, new in changed:
            self._take_over(path, old, new, unit_of[id(new)])
        return {id(old): (old, new) for _, old, new in changed}

    def _unit_of(
        self, name: str, module: nn.Module, device: torch.device, whole: Any, is_root: bool = False
    ) -> Unit:
        weights = [(one, one.data) for one in module.parameters() if type(one) is nn.Parameter]
        unit = Unit(name, module, device, whole, is_root)
        for (
            weight,
            data,
        ) in weights:  # FSDP2 has moved each to the device, and they would stay there
            weight.data = data
        return unit

    def _take_over(self, path: str, old: Tensor, shard: Tensor, unit: Unit) -> None:
        """Give the shard what the user has put on the weight."""
        self._names[id(shard)] = path
        vars(shard).update(vars(old))
        gathered = unit.gathered_for(shard)
        vars(gathered).update(vars(old))
        for hook in (old._backward_hooks or {}).values():
            gathered.register_hook(hook)
        if shard.requires_grad:
            self._accumulators.append(node := get_gradient_edge(shard).node)
            node.register_prehook(partial(refusals.refuse_gradient, path))

    # Gathering and releasing.

    def _wait_for(self, need: Need, unit: Unit | None = None) -> None:
        if self._turns:
            self._turns.wait_for(need, unit)

    def _before_gather(self, unit: Unit) -> None:
        self._wait_for(Need.WEIGHTS, unit)

    def _enter_root(self, root: Unit, *_: object) -> None:
        self._depth += 1
        root.gather()
        if self._is_in_step and root not in self._called:
            self._called.append(root)

    def _leave_root(self, root: Unit, layer: nn.Module, *_: object) -> None:
        """After a single layer it stays, since the method that has called that may read more."""
        self._depth -= 1
        may_run_backward = self._is_in_step and torch.is_grad_enabled()
        if self._depth == 0 and layer is root.module and not may_run_backward:
            self._release_roots()

    def _enter_block(self, block: Unit, *_: object) -> None:
        if self._is_in_step and torch.is_autocast_enabled(block.device.type):
            block.while_running.enter_context(casts.remade_for_backward(block.is_gathered_weight))
            block.while_running.callback(torch.clear_autocast_cache)

    def _leave_block(self, block: Unit, module: nn.Module, inputs: Any, output: Any) -> Any:
        block.while_running.close()
        self._check_for_edits(block)
        block.is_due = self._is_in_step and any(one.requires_grad for one in block.shards)
        # A view may be of the weights, which are about to be freed. And an edit to one in place
        # would drop the hook by which FSDP2 gathers them again for the backward pass.
        if any(isinstance(one, Tensor) and one._is_view() for one in tree_leaves(output)):
            return tree_map_only(Tensor, lambda one: one.clone() if one._is_view() else one, output)
        return None

    def _check_for_edits(self, unit: Unit, always: bool = False) -> None:
        """It makes the host wait for the device, so most steps go without."""
        is_due = always or (self._is_in_step and self._steps_to_check)
        if is_due and (place := unit.edited_place()) is not None:
            refusals.refuse_edit(self._names[id(unit.shards[place])])

    def release(self) -> None:
        self._release_roots(always_check=True)

    def _release_roots(self, always_check: bool = False) -> None:
        for root in self._roots:
            if root.is_gathered:
                self._check_for_edits(root, always_check)
                root.release()

    @contextmanager
    def running(self) -> Iterator[None]:
        self._steps_to_check = _STEPS_CHECKED
        with (
            self._whole.running(),
            self._releasing_on_error(),
            refusals.explaining_errors(),
            before_torchs_collectives(partial(self._wait_for, Need.SAME_LINE)),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
            processes.meet_with(partial(self._wait_for, Need.NOTHING))
            yield
        self.release()

    @contextmanager
    def _releasing_on_error(self) -> Iterator[None]:
        depth = self._depth
        try:
            yield
        except BaseException:
            self._depth, self._filling = depth, None
            for unit in self._units:
                unit.release()
                unit.arrived, unit.is_due = {}, False
            raise

    @contextmanager
    def in_step(self) -> Iterator[None]:
        with self._whole.in_step():
            self._is_in_step = True
            try:
                yield
                self._release_roots()
            finally:
                self._is_in_step, self._called = False, []
                self._steps_to_check = max(0, self._steps_to_check - 1)

    @contextmanager
    def in_batch(self) -> Iterator[None]:
        """The model's root is gathered at once, since a loss may read a weight before any call."""
        with self._releasing_on_error():
            for root in self._roots[:1]:
                self._enter_root(root)
            yield
            for root in self._roots[:1]:
                self._leave_root(root, root.module)

    def in_optimizer(self) -> AbstractContextManager[None]:
        return implicit_replication()  # so that one call can take whole tensors and shards

    # Gradients.

    def begin_rounds(self, parameters: list[Tensor], count: int, may_overlap: bool) -> None:
        self._unwatched_rounds = count if may_overlap else 0
        # No overlap, or a bucket could leave between another process's gathers.
        self._whole.begin_rounds(_whole_ones(parameters), count, may_overlap=False)

    def backward(self, loss: Tensor) -> None:
        refusals.check_loss(loss)
        for root in self._called:
            self._check_for_edits(root)
            root.is_due = any(one.requires_grad for one in root.shards)
            root.gather()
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
        self._release_roots()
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
        found: list[Tensor] = []

        def set_aside(value: Any) -> int | None:
            if not sharded.is_sharded(value):
                return None
            found.append(value)
            return len(found) - 1

        def load(data: bytes) -> Any:
            reader = type("Reader", (pickle.Unpickler,), {"persistent_load": found.__getitem__})
            return reader(io.BytesIO(data)).load()

        writer = type("Writer", (pickle.Pickler,), {"persistent_id": staticmethod(set_aside)})
        writer(file := io.BytesIO()).dump(state)
        return list(map(load, processes.gather(file.getvalue())))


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
