"""Makes a sharded tensor give the user's code the results that a whole one would.

Left to itself, DTensor gives one process's part for `norm().item()`, draws the same random numbers
for each process's rows, and drops an edit to a slice or an assignment to `.data`. Here it does only
what goes row by row. Anything else runs on a whole copy, whose edits are written back.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.utils._pytree import tree_map_only

from trainloop import sharded
from trainloop.errors import UsageError
from trainloop.parallel.unit import Unit

# DTensor gets these wrong without a sign in the result, or fails where the rows are uneven.
_NEED_WHOLE = {
    *("rand_like", "randn_like", "randint_like", "normal", "normal_", "uniform_", "random_"),
    *("bernoulli", "bernoulli_", "exponential_", "dropout", "multinomial"),
    *("sum", "mean", "norm", "linalg_norm", "linalg_vector_norm", "std", "var", "normalize"),
    *("max", "min", "amax", "amin", "any", "all", "equal", "allclose", "item", "tolist", "numpy"),
    *("__float__", "__int__", "__bool__", "view", "reshape", "flatten", "ravel"),
    *("__setitem__", "index_put_", "index_fill_", "index_copy_", "index_add_", "__reduce_ex__"),
}
# The views of whole copies that have been handed out, each as a tensor that shares its version.
_views: list[Tensor] = []
# By the id of each sharded weight.
owners: WeakValueDictionary[int, Unit] = WeakValueDictionary()


def install() -> None:
    DTensor.__torch_function__ = classmethod(_call)  # type: ignore[assignment]


def check_views() -> None:
    """Before an optimizer's step, and after the user's code."""
    is_edited = any(one._version for one in _views)
    _views.clear()
    if is_edited:
        raise UsageError(
            "a slice or a flat view of a sharded tensor was changed in place, which changes only "
            "a copy. Assign to the slice instead, as in `weight.grad[:5] = 0`."
        )


def _call(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    name, kwargs = getattr(func, "__name__", ""), kwargs or {}
    if name == "_foreach_copy_":  # which DTensor lacks
        return [target.copy_(source) for target, source in zip(*args[:2], strict=True)]
    with torch._C.DisableTorchFunctionSubclass():
        if name in ("__get__", "__deepcopy__"):
            return func(*args)
        tensors = _tensors_in(args, kwargs)
        spread = next((one for one in tensors if type(one) is DTensor), None)
        if spread is None or spread.device_mesh != sharded.mesh(spread.device.type):
            return func(*args, **kwargs)
        if name == "__set__":
            return _assign(func, *args)
        if name == "_foreach_norm":  # one at a time, or the whole model would be gathered
            return [_on_whole(func, ([one], *args[1:]), kwargs)[0] for one in args[0]]
        if name.startswith(("_foreach_", "_fused_")):
            with implicit_replication():  # an optimizer's lists may have whole weights too
                return func(*args, **kwargs)
        is_mixed = any(type(one) is not DTensor and one.ndim for one in tensors)
        is_init = getattr(func, "__module__", None) == "torch.nn.init"
        if not (is_mixed or is_init or name in _NEED_WHOLE):
            result = func(*args, **kwargs)
            # One that is transposed stays DTensor's, and must not be edited a second time.
            if _are_by_rows(_tensors_in(result)) or not _are_by_rows(tensors):
                return result
        return _on_whole(func, args, kwargs)


def _are_by_rows(tensors: list[Tensor]) -> bool:
    return all(sharded.is_by_rows(one) for one in tensors if type(one) is DTensor)


def _tensors_in(*values: Any) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple | dict):
            found += _tensors_in(*(value.values() if isinstance(value, dict) else value))
    return found


def _on_whole(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    spread = {id(one): one for one in _tensors_in(args, kwargs) if type(one) is DTensor}
    # Cloned, since on one process it would be a view of the shard, unlike on several.
    copies = {key: sharded.whole(one).clone() for key, one in spread.items()}
    args, kwargs = tree_map_only(DTensor, lambda one: copies[id(one)], (args, kwargs))
    result = func(*args, **kwargs)
    for key, copy in copies.items():
        if copy._version:
            with torch.no_grad():
                Tensor.copy_(*sharded.fitted(spread[key], copy))
            torch.autograd.graph.increment_version(spread[key])
            if result is copy:
                return spread[key]
        elif any(one._base is copy for one in _tensors_in(result)):
            _views.append(witness := copy.detach())
            witness.data = witness.new_empty(0)
    return result


def _assign(setter: Any, target: Any, value: Any) -> None:
    attribute = setter.__self__.__name__
    is_whole = isinstance(value, Tensor) and type(value) is not DTensor
    if attribute in ("data", "grad") and is_whole and sharded.is_by_rows(target):
        value = sharded.spread(value, target.device)
    if attribute != "data":
        setter(target, value)
    elif type(target) is not DTensor:
        setter(target, sharded.whole(value))
    elif (target.shape, target.dtype) != (value.shape, value.dtype):
        raise UsageError("a sharded tensor cannot get another shape or dtype. Set that before fit.")
    else:
        target._local_tensor = value._local_tensor.detach().clone()
        if owner := owners.get(id(target)):
            owner.follow(target)
