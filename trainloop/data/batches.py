"""What can be said of a batch without knowing the model."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Mapping, MutableMapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from trainloop.errors import UsageError

# The keys, positions and attributes that lead from a batch to something in it.
Path = tuple[str | int, ...]

# Each step checks against these several times, and the check against Mapping alone is slow.
_MAPPINGS = (dict, Mapping)
_HOST = torch.device("cpu")
_MAX_DEPTH = 6
# A longer list holds samples or numbers, and no batch's labels.
_MAX_MEMBERS = 64


def map_tensors(
    value: Any, function: Callable[[Any], Any], is_whole: Callable[[Any], bool] | None = None
) -> Any:
    """The same structure with `function` applied to each tensor, and to whatever `is_whole`."""
    if isinstance(value, Tensor) or (is_whole and is_whole(value)):
        return function(value)
    if isinstance(value, _MAPPINGS):
        mapped = copy.copy(value) if isinstance(value, MutableMapping) else {}
        mapped.update({key: map_tensors(item, function, is_whole) for key, item in value.items()})
        return mapped
    if isinstance(value, list | tuple):
        items = [map_tensors(item, function, is_whole) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            mapped_field = map_tensors(getattr(value, field.name), function, is_whole)
            object.__setattr__(record, field.name, mapped_field)
        return record
    return value


def to_device(batch: Any, device: torch.device) -> Any:
    if device == _HOST:
        return batch

    def move(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.to(device, non_blocking=device.type == "cuda")
        return value.to(device)

    return map_tensors(batch, move, _moves_itself)


def _moves_itself(value: Any) -> bool:
    """Such as a graph, or a packed sequence, a part of which must stay on the host."""
    return callable(getattr(type(value), "to", None)) and not isinstance(value, _MAPPINGS)


def members_of(value: Any) -> Mapping[Any, Any]:
    """The entries of a mapping, the items of a sequence, or else an object's attributes."""
    if isinstance(value, _MAPPINGS):
        return value
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value))
    if isinstance(value, type | ModuleType | nn.Module):
        return {}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return getattr(value, "__dict__", {})


def tensors_in(value: Any, path: Path = ()) -> dict[Path, Tensor]:
    if isinstance(value, Tensor):
        return {path: value}
    members = members_of(value)
    found: dict[Path, Tensor] = {}
    if len(path) < _MAX_DEPTH and len(members) <= _MAX_MEMBERS:
        for key in members:
            if isinstance(key, str | int):
                found |= tensors_in(members[key], (*path, key))
    return found


def count_tokens(batch: Any) -> int:
    """For the speed in the logs: a transformers batch's, with its padding. Any other has none."""
    ids = batch.get("input_ids") if isinstance(batch, dict | UserDict) else None
    return ids.numel() if isinstance(ids, Tensor) else 0


def count_samples(batch: Any) -> int:
    """As the batch states it, or else as its first member that holds any samples shows it."""
    if type(batch) in (dict, list):  # the usual batch, which this keeps quick
        first = next(iter(batch.values() if type(batch) is dict else batch), None)
        if type(first) is Tensor and first.ndim:
            return first.shape[0]
    found = _count(batch, siblings=[], depth=0)
    return count_items(batch) if found is None else found


def _count(value: Any, siblings: list[Any], depth: int) -> int | None:
    if _is_array(value):
        return value.shape[0]
    if isinstance(value, PackedSequence):
        return int(value.batch_sizes[0])
    if isinstance(value, (list, tuple)):
        if _lists_samples(value, siblings):
            return len(value)
    elif not isinstance(value, _MAPPINGS) and (stated := _stated_count(value)):
        return stated
    members = list(members_of(value).values()) if depth < _MAX_DEPTH else []
    for member in members:
        if (found := _count(member, members, depth + 1)) is not None:
            return found
    return None


def _is_array(value: Any) -> bool:
    return bool(getattr(value, "ndim", 0))


def _stated_count(value: Any) -> int | None:
    """torch_geometric's batches have one of these attributes, and their length means another."""
    for name in ("num_graphs", "batch_size"):
        if isinstance(getattr(value, name, None), int):
            return getattr(value, name)
    is_of_samples = hasattr(value, "__len__") and not hasattr(value, "keys")
    return len(value) if is_of_samples and members_of(value) else None


def _lists_samples(items: Any, siblings: list[Any]) -> bool:
    """Whether it has an item for each sample, as for detection, and not for each input or view."""
    columns = [one for one in siblings if isinstance(one, (list, tuple)) or _is_array(one)]
    if not items or {len(one) for one in columns} != {len(items)}:
        return False
    lists = [one for one in columns if isinstance(one, (list, tuple))]
    # Inputs that are batched have one length. Samples are records, numbers, or differ in size.
    lengths = {len(item) if _is_array(item) else None for one in lists for item in one}
    has_samples = None in lengths or len(lengths) > 1 or len(lists) < len(columns)
    return len(columns) > 1 and has_samples


def count_items(batch: Any) -> int:
    """For a batch without arrays, such as one of texts."""
    if isinstance(batch, _MAPPINGS):
        batch = next(iter(batch.values()), ())
    return len(batch) if isinstance(batch, list | tuple) else 1


def is_pair(batch: Any) -> bool:
    return isinstance(batch, (list, tuple)) and len(batch) == 2


def default_loss(model: Any, loss_fn: Any, batch: Any) -> Tensor:
    if is_pair(batch) and loss_fn is not None:
        return loss_fn(model(batch[0]), batch[1])
    if isinstance(batch, _MAPPINGS):
        output = model(**batch)
        if isinstance(output, _MAPPINGS):
            loss = output.get("loss")
        else:
            loss = getattr(output, "loss", output)
        if isinstance(loss, Tensor) and loss.numel() == 1:
            return loss
    raise UsageError(
        f"there is no loss for this batch (a {type(batch).__name__}). Pass loss_fn for (inputs, "
        "targets) pairs, have the model return a `loss` for dict batches, or override compute_loss."
    )
