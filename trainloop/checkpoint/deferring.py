"""Two parts of a snapshot that can wait for the background, and what makes that safe."""

import threading
from collections.abc import Iterator, MutableMapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from trainloop.hashing import content_hash, tensor_bytes

_SAMPLED_ELEMENTS = 64


class GuardedState(MutableMapping):
    """Stands in for `optimizer.state` while it is being copied, and makes any use of it wait."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer, self._state = optimizer, optimizer.state
        self.copied = threading.Event()
        optimizer.state = self  # type: ignore[assignment]

    def release(self) -> Any:
        self.copied.wait()
        if self._optimizer.state is self:
            self._optimizer.state = self._state
        return self._state

    def __getitem__(self, key: Any) -> Any:
        return self.release()[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.release()[key] = value

    def __delitem__(self, key: Any) -> None:
        del self.release()[key]

    def __contains__(self, key: object) -> bool:
        return key in self.release()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.release())

    def __len__(self) -> int:
        return len(self.release())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.release().__reduce_ex__(protocol)

    def get(self, key: Any, default: Any = None) -> Any:
        return self.release().get(key, default)


class FrozenWeights:
    """Tells whether a frozen weight is still what it was at the start.

    Hashing takes time in proportion to the frozen model. With `in_a_hurry`, a weight that looks
    untouched passes for now, and the checkpoint is published only once `confirm` has hashed it.
    """

    def __init__(self) -> None:
        self.in_a_hurry = False
        self._looks: dict[int, tuple[int, int, bytes]] = {}
        self._unconfirmed: list[tuple[Tensor, str]] = []

    def is_unchanged(self, weight: Tensor, start_hash: str) -> bool:
        # An edit through `.data` leaves the version alone, so some elements are compared too.
        in_memory_order = weight if weight.is_contiguous() else weight.permute(weight.dim_order())
        flat = in_memory_order.detach().reshape(-1)
        sample = tensor_bytes(flat[:: flat.numel() // _SAMPLED_ELEMENTS + 1]).tobytes()
        look = weight._version, weight.data_ptr(), sample
        if self.in_a_hurry and self._looks.get(id(weight)) == look:
            self._unconfirmed.append((weight, start_hash))
        elif content_hash(weight.detach()) == start_hash:
            self._looks[id(weight)] = look
        else:
            self._looks.pop(id(weight), None)
        return id(weight) in self._looks

    def confirm(self) -> bool:
        unconfirmed, self._unconfirmed = self._unconfirmed, []
        if all(content_hash(weight.detach()) == start for weight, start in unconfirmed):
            return True
        self._looks.clear()
        return False
