"""Which streams can be trusted to seek, and how. Having a `state_dict` does not make one exact."""

import copy
from typing import Any

from trainloop.data.search import generators, places

# The stages of a `datasets` stream whose state loses nothing. A shuffle buffer's does.
_EXACT_STAGES = {
    "ArrowExamplesIterable",
    "ExamplesIterable",
    "FormattedExamplesIterable",
    "MappedExamplesIterable",
    "RebatchedArrowExamplesIterable",
    "SelectColumnsIterable",
}
_LITDATA_PATHS = ("input_dir_path", "input_dir_url", "cache_dir_path")


def _is(value: Any, package: str, name: str) -> bool:
    return type(value).__name__ == name and type(value).__module__.startswith(f"{package}.")


def _is_litdata(stream: Any) -> bool:
    return any(
        kind.__name__ == "StreamingDataLoader" and kind.__module__.startswith("litdata.")
        for kind in type(stream).__mro__
    )


def is_declared_exact(stream: Any) -> bool | None:
    """What it, or its dataset, says of its own `state_dict`. None if it says nothing."""
    owners = stream, getattr(stream, "dataset", None)
    said = (getattr(owner, "exact_state_dict", None) for owner in owners)
    return next((one for one in said if one is not None), None)


def can_seek(stream: Any) -> bool:
    if (declared := is_declared_exact(stream)) is not None:
        return declared and hasattr(stream, "load_state_dict")
    if _is_litdata(stream):
        # Its state leaves out the generators that a transform or collate function might draw from.
        dataset, collate = stream.dataset, stream.collate_fn.collate_fn
        is_plain = _is(dataset, "litdata", "StreamingDataset")
        is_plain = is_plain and not getattr(dataset, "transform", None)
        return is_plain and getattr(collate, "__module__", "").startswith("litdata.")
    if not _is(stream, "datasets", "IterableDataset") or generators(places({"": stream})):
        return False
    stage = stream._ex_iterable
    while stage is not None:
        if type(stage).__name__ not in _EXACT_STAGES or getattr(stage, "batched", False):
            return False
        stage = getattr(stage, "ex_iterable", None)
    return True


def start_epoch(stream: Any, epoch: int) -> None:
    if _is_litdata(stream):  # it counts its own passes and its workers' turns, peeks included
        stream.current_epoch, stream.restore, stream._worker_idx = epoch, False, None
        # Its epochs count from 1, and a loaded state leaves the dataset's count as it finds it.
        stream.dataset.reset_state_dict()
        stream.dataset.set_epoch(epoch + 1)


def cursor_of(stream: Any) -> Any:
    state = copy.deepcopy(stream.state_dict())
    for key in _LITDATA_PATHS if _is_litdata(stream) else ():
        state["dataset"].pop(key, None)  # the data may be moved
    return state


def seek(stream: Any, state: Any) -> Any:
    """The stream to iterate in order to go on from `state`."""
    if _is(stream, "datasets", "IterableDataset"):
        stream = copy.copy(stream)  # it would keep the state for every later pass of this epoch
    elif _is_litdata(stream):
        here = stream.state_dict()["dataset"]
        state["dataset"] |= {key: here[key] for key in _LITDATA_PATHS if key in here}
    stream.load_state_dict(state)
    return stream
