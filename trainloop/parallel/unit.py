"""One module under FSDP2. Only this file knows FSDP2's insides."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard

from trainloop import sharded
from trainloop.parallel import processes
from trainloop.parallel.buckets import in_buckets

_FSDP_ATTRIBUTES = ("_is_fsdp_", "_fsdp_", "__composable_api")


class Unit:
    """Weights that are gathered as one. FSDP2 keeps their shards, and gathers and frees them.

    Their gradients are taken away before FSDP2 sees them, since its reduce-scatter needs each
    process to have the same ones, and adds in an order that depends on the number of processes.

    Args:
        name: The module's path.
        module: All its weights are sharded, but for `left_whole` and those of earlier units.
        is_root: Whether it holds the other units. Then its weights stay after its forward pass.
    """

    def __init__(
        self,
        name: str,
        module: nn.Module,
        device: torch.device,
        left_whole: set[nn.Parameter],
        is_root: bool,
    ) -> None:
        self.name, self.module, self.device, self.is_root = name, module, device, is_root
        cls, mesh = type(module), sharded.mesh(device.type)
        wrapped: Any = fully_shard(
            module, mesh=mesh, reshard_after_forward=not is_root, ignored_params=left_whole
        )
        wrapped.set_custom_all_gather(self)
        self._state = wrapped._get_fsdp_state()
        module.__class__ = cls  # FSDP2 has renamed it, and transformers looks up layers by class
        self._group = self._state._fsdp_param_group
        self._weights = self._group.fsdp_params if self._group else []
        self.shards: list[Tensor] = [one.sharded_param for one in self._weights]
        # The whole gradients that this process has yet to send, by their weights' places.
        self.arrived: dict[int, Tensor] = {}
        # Whether the backward pass under way may still give it gradients.
        self.is_due = False
        # For a root, how many calls of its layers are under way.
        self.depth = 0
        # These two are told when FSDP2 is about to gather it, and when a gradient has arrived.
        self.before_gather: Callable[[Unit], None] | None = None
        self.on_gradient: Callable[[Unit, int], None] = lambda unit, place: None
        self.gathered: list[Tensor] = []
        self._were_trained: list[bool] = []

    def finish(self) -> None:
        """Call it once all units are made, and for a root first."""
        self._state._lazy_init()  # or whichever layer is called first would count as the root
        self.gather()  # which makes the gathered parameters, and sends nothing yet
        self.release()
        self.gathered = [one.unsharded_param for one in self._weights]
        for place, gathered in enumerate(self.gathered):
            sharded.mark_as_gathered(gathered, self.shards[place])
            if gathered.is_floating_point():  # a frozen one may be trained later
                hook = partial(self._take_gradient, place)
                gathered.requires_grad_().register_post_accumulate_grad_hook(hook)
        # They would be state to the tracker, and make transformers' `generate` wait for the others.
        for layer in self.module.modules() if self.is_root else ():
            for key in [key for key in vars(layer) if key.startswith(_FSDP_ATTRIBUTES)]:
                delattr(layer, key)

    # Weights.

    @property
    def is_gathered(self) -> bool:
        return bool(self._group and self._group.is_unsharded)

    def gather(self) -> None:
        if self._group and not self.is_gathered:
            self._group.unshard()
            self._group.wait_for_unshard()
            self._were_trained = [one.requires_grad for one in self.gathered]

    def hold(self) -> None:
        """Gather it, and keep it until `release`, even through a backward pass."""
        self.gather()
        if self._group:
            self._group.reshard_after_backward = False

    def release(self) -> None:
        """It also works after an error in the middle of a forward pass."""
        # The user's code may have frozen or thawed what it found in the module.
        for shard, gathered, before in zip(
            self.shards, self.gathered, self._were_trained, strict=False
        ):
            if gathered.requires_grad != before:
                shard.requires_grad_(gathered.requires_grad)
        self._were_trained = []
        idle = type(self._state._training_state).IDLE
        self._state._training_state = idle
        if self.is_root:
            self._state._state_ctx.iter_forward_root = None
        if self._group:
            self._group._training_state, self._group.reshard_after_backward = idle, True
            self._group.reshard()

    def follow(self, shard: Tensor) -> None:
        """After an assignment to its `.data`."""
        self.release()
        next(one for one in self._weights if one.sharded_param is shard).reset_sharded_param()

    def edited_place(self) -> int | None:
        """That of a gathered weight which differs from its shard, and so would lose the edit."""
        for place, weight in enumerate(self._weights if self.is_gathered else ()):
            pair = sharded.fitted(weight.sharded_param, weight.unsharded_param)
            if not torch.equal(*(_bytes_of(one.detach()) for one in pair)):
                return place
        return None

    # FSDP2 calls these two for its all-gather.

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, **_: Any) -> None:
        """This process's own part is in the output already."""
        if self.before_gather:
            self.before_gather(self)
            _share_rows(_bytes_of(output_tensor).view(processes.size(), -1))

    def lend(self) -> None:
        """Take part in another process's all-gather, and drop the result."""
        own = [_bytes_of(one._sharded_param_data) for one in self._weights]
        rows = own[0].new_empty(processes.size(), sum(map(len, own)))
        torch.cat(own, out=rows[processes.rank()])
        _share_rows(rows)

    # Gradients.

    def _take_gradient(self, place: int, gathered: Tensor) -> None:
        gradient, gathered.grad = gathered.grad, None
        assert gradient is not None
        earlier, gradient = self.arrived.get(place), gradient.detach().to_dense()
        self.arrived[place] = gradient if earlier is None else earlier + gradient
        self.on_gradient(self, place)

    @property
    def has_all_gradients(self) -> bool:
        return len(self.arrived) >= sum(one.requires_grad for one in self.shards)

    @torch.no_grad()
    def start_reduce(self, senders: Mapping[int, set[int]], is_ordered: bool) -> Callable[[], None]:
        """Send each process its rows of the gradients. What it returns adds them to the shards'.

        All processes call it. `senders` has, in rank order, the places that each one sends.
        """
        own: dict[int, Tensor] = {}
        if processes.rank() in senders:
            own, self.arrived = self.arrived, {}
        places = {id(self.shards[place]): place for place in sorted(set().union(*senders.values()))}
        messages = []
        for bucket in in_buckets([self.shards[place] for place in places.values()]):
            gradients = [own.pop(places[id(shard)], None) for shard in bucket]
            messages.append((bucket, *_send_rows(bucket, gradients, is_ordered)))
        rows = senders if is_ordered else {0: set(places.values())}

        @torch.no_grad()
        def add_up() -> None:
            for bucket, starts, received, work in messages:
                if work:
                    work.wait()
                for rank, sent in rows.items():
                    pairs = zip(bucket, starts, strict=False)
                    _add(
                        [(s, start) for s, start in pairs if places[id(s)] in sent], received[rank]
                    )

        return add_up


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).view(torch.uint8)


def _share_rows(rows: Tensor) -> None:
    for work in processes.start_sharing_rows(rows):
        work.wait()


def _send_rows(
    shards: list[Tensor], gradients: list[Tensor | None], is_ordered: bool
) -> tuple[list[int], Tensor, Any]:
    """Returns where each shard starts in a row, the row that each process sends, and the work."""
    count = processes.size()
    widths = [sharded.rows_each(one) * (one.numel() // len(one)) for one in shards]
    starts = list(accumulate(widths, initial=0))
    like = sharded.own_part(shards[0])
    flat = (like.new_empty if is_ordered else like.new_zeros)(count, starts[-1])
    for gradient, start, width in zip(gradients, starts, widths, strict=False):
        if gradient is not None:
            full, rest = divmod(gradient.numel(), width)
            head, tail = gradient.reshape(-1).split([full * width, rest])
            flat[:full, start : start + width] = head.view(full, width)
            if rest:
                flat[full, start : start + rest] = tail
    if count == 1:
        return starts, flat, None
    if is_ordered:
        received = torch.empty_like(flat)
        return starts, received, dist.all_to_all_single(received, flat, async_op=True)
    received = torch.empty_like(flat[:1])
    return starts, received, dist.reduce_scatter(received[0], list(flat), async_op=True)


def _add(shards_and_starts: list[tuple[Any, int]], row: Tensor) -> None:
    totals, parts = [], []
    for shard, start in shards_and_starts:
        own = sharded.own_part(shard)
        part = row[start : start + own.numel()].view(own.shape)
        if shard.grad is None:
            shard.grad = type(shard)(part.clone(), shard._spec, requires_grad=False)
        else:
            totals.append(sharded.own_part(shard.grad))
            parts.append(part)
    if totals:
        torch._foreach_add_(totals, parts)
