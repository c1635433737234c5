"""How a captured state is spread over a checkpoint's files, and read from them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from trainloop import bulk, sharded
from trainloop.checkpoint import places
from trainloop.checkpoint.encoding import Encoder, decode
from trainloop.checkpoint.folder import Checkpoint
from trainloop.checkpoint.manifest import (
    GLOBAL_TENSORS_FILE,
    GLOBALS_FILE,
    MODEL_FILE,
    MODEL_INDEX_FILE,
    STATE_FILE,
    WEIGHTS_FILE,
    Manifest,
    part_name,
    parts_of,
)
from trainloop.errors import DamagedCheckpoint, TrainloopError, UsageError
from trainloop.state import RunState
from trainloop.tracking.captured import Captured

OPTIMIZER_FILE = "optimizer.safetensors"
_OTHER_TENSORS_FILE = "state.safetensors"
# Its tensors are stacked copies, which training cannot change.
COLUMNS_FILE = "columns.safetensors"
_MAPPED_BYTES = 128 * 2**20
# Each file of a sharded run passes through one process's memory.
PART_BYTES = 500 * 10**6
# safetensors reads no header above 100 MB. An entry there takes at most this much beside its name.
_MAX_HEADER_BYTES, _ENTRY_BYTES = 95 * 10**6, 100


class Encoded(NamedTuple):
    """A checkpoint's content, ready to be written."""

    # What each JSON file is to hold, by its name. It shares nothing with the live state.
    trees: dict[str, Any]
    # By file and name. They are still the live tensors.
    tensors: dict[str, dict[str, Tensor]]

    @property
    def nbytes(self) -> int:
        texts = (len(text) for tree in self.trees.values() for text in json_chunks(tree))
        tensors = (tensor.nbytes for table in self.tensors.values() for tensor in table.values())
        return sum(texts) + sum(tensors)

    def in_parts(self) -> "Encoded":
        """With its large files split by size alone, so that any number of processes agree."""
        trees, tensors = dict(self.trees), dict[str, dict[str, Tensor]]()
        for name, table in self.tensors.items():
            is_split = name in (MODEL_FILE, OPTIMIZER_FILE, _OTHER_TENSORS_FILE)
            parts = list(_split(table)) if is_split else [table]
            named = {part_name(name, n, len(parts)): part for n, part in enumerate(parts, 1)}
            tensors |= named
            if name == MODEL_FILE and len(parts) > 1:
                trees[MODEL_INDEX_FILE] = {
                    "metadata": {"total_size": sum(one.nbytes for one in table.values())},
                    "weight_map": {key: file for file, part in named.items() for key in part},
                }
        return Encoded(trees, tensors)

    def sharded_names(self) -> list[str]:
        """Of the tensors that a sharded run must shard again, where no weight says so."""
        others = (table for name, table in self.tensors.items() if not name.startswith("model"))
        return [key for table in others for key, one in table.items() if sharded.is_sharded(one)]


def _split(table: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    part: dict[str, Tensor] = {}
    size = 0
    for name, tensor in table.items():
        if part and size + tensor.nbytes > PART_BYTES:
            yield part
            part, size = {}, 0
        part[name] = tensor
        size += tensor.nbytes
    yield part


def json_chunks(tree: Any) -> Iterator[bytes]:
    """The text is made only when it is asked for, which is after the pause."""
    yield json.dumps(tree, separators=(",", ":")).encode()


def encode(captured: Captured, state: RunState) -> Encoded:
    model, optimizers, rest, variables = Encoder(), Encoder(), Encoder(), Encoder()
    others = {path: weights for path, weights in captured.weights.items() if path != "model"}
    trees: dict[str, Any] = {
        WEIGHTS_FILE: {
            "model": model.encode(captured.weights.get("model", {}), ""),
            "weights": rest.encode(others, ""),
        },
        STATE_FILE: {
            "position": [state.epoch, state.step, state.batch, state.total_batches],
            "optimizers": optimizers.encode(captured.optimizers, ""),
            "processes": [rest.encode(own, "") for own in captured.processes],
        },
    }
    if captured.training_weights:
        trees[STATE_FILE]["training"] = optimizers.encode(captured.training_weights, "training")
    if any(captured.globals):
        trees[GLOBALS_FILE] = variables.encode(captured.globals, "")
    tensors = {
        MODEL_FILE: model.tensors,
        OPTIMIZER_FILE: optimizers.tensors,
        _OTHER_TENSORS_FILE: {k: v for k, v in rest.tensors.items() if k not in rest.columns},
        COLUMNS_FILE: {k: v for k, v in rest.tensors.items() if k in rest.columns},
        GLOBAL_TENSORS_FILE: variables.tensors,
    }
    _check_count([name for table in tensors.values() for name in table])
    return Encoded(trees, {name: table for name, table in tensors.items() if table})


def _check_count(names: list[str]) -> None:
    if len(json.dumps("".join(names))) + _ENTRY_BYTES * len(names) > _MAX_HEADER_BYTES:
        raise UsageError(
            f"the state has {len(names)} separate tensors, such as {names[len(names) // 2]}, and a "
            "checkpoint with so many could not be read. Give them one shape, or join them."
        )


@contextmanager
def malformed_as_damage(checkpoint: Checkpoint) -> Iterator[None]:
    """For a checkpoint whose hashes are right, but whose content trainloop did not write."""
    try:
        yield
    except TrainloopError:
        raise
    except Exception as error:
        raise DamagedCheckpoint(f"{checkpoint} cannot be read: {error!r}") from error


def _load(checkpoint: Checkpoint, name: str, copied: bool = False) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for part in parts_of(checkpoint.manifest, name):
        tensors |= (_load_copies if copied else load_file)(checkpoint.path / part)
    return tensors


def _load_copies(path: Path) -> dict[str, Tensor]:
    """The file is unmapped after each part, or it would all be in memory beside the copies."""
    copies: dict[str, Tensor] = {}
    with safe_open(path, "pt") as file:
        names = list(file.keys())
    while names:
        with safe_open(path, "pt") as file:
            pairs, size = [], 0
            while names and size < _MAPPED_BYTES:
                name = names.pop()
                mapped = file.get_tensor(name)
                copies[name] = torch.empty_like(mapped)
                pairs.append((copies[name], mapped))
                size += mapped.nbytes
            bulk.copy(pairs)
    return copies


@bulk.collector_paused()
def read(
    checkpoint: Checkpoint,
    optimizers: Literal["mapped", "copied"] | None = "mapped",
    for_shards: bool = False,
) -> Captured:
    """A verified checkpoint's state. Its tensors are mapped from the files: copy what you keep.

    `optimizers` says how to give their tensors. None leaves the optimizers out.
    `for_shards` marks those that were sharded, so that a restore reads only its own rows of them.
    """

    def load(name: str, copied: bool = False) -> dict[str, Tensor]:
        tensors = _load(checkpoint, name, copied)
        for key in tensors.keys() & checkpoint.manifest["sharded"] if for_shards else ():
            sharded.mark_as_saved_sharded(tensors[key])
        return tensors

    with malformed_as_damage(checkpoint):
        tree = _parse(checkpoint, STATE_FILE)
        rest = load(_OTHER_TENSORS_FILE) | _load(checkpoint, COLUMNS_FILE)
        captured = Captured(processes=decode(tree["processes"], rest), globals=[{}])
        captured.is_from_cpu = checkpoint.manifest["environment"].get("device") == "cpu"
        captured.weights = _decode_weights(checkpoint, rest)
        if GLOBALS_FILE in checkpoint.manifest["files"]:
            tensors = load(GLOBAL_TENSORS_FILE)
            captured.globals = decode(_parse(checkpoint, GLOBALS_FILE), tensors)
        if optimizers:
            captured.owns_optimizers = optimizers == "copied"
            tensors = load(OPTIMIZER_FILE, copied=captured.owns_optimizers)
            captured.optimizers = decode(tree["optimizers"], tensors)
            if "training" in tree:
                captured.training_weights = decode(tree["training"], tensors)
        return captured


@bulk.collector_paused()
def read_weights(path: str | Path, only_model: bool) -> dict[str, dict[str, Any]]:
    """Each module's weights by its path. It verifies and reads only the files that hold them."""
    tensor_files = [MODEL_FILE] if only_model else [MODEL_FILE, _OTHER_TENSORS_FILE]

    def needed(manifest: Manifest) -> list[str]:
        return [_weights_file(manifest), *(p for n in tensor_files for p in parts_of(manifest, n))]

    with places.opened(path, needed) as checkpoint, malformed_as_damage(checkpoint):
        rest = None if only_model else _load(checkpoint, _OTHER_TENSORS_FILE)
        return _decode_weights(checkpoint, rest)


def _weights_file(manifest: Manifest) -> str:
    return STATE_FILE if manifest["format"] == 1 else WEIGHTS_FILE


def _parse(checkpoint: Checkpoint, name: str) -> Any:
    return json.loads((checkpoint.path / name).read_bytes())


def _decode_weights(checkpoint: Checkpoint, rest: dict[str, Tensor] | None) -> dict[str, Any]:
    """The model's, and those of the other modules if their tensors are given as `rest`."""
    tree = _parse(checkpoint, _weights_file(checkpoint.manifest))
    weights = {"model": decode(tree["model"], _load(checkpoint, MODEL_FILE))}
    if rest is not None:
        weights |= decode(tree["weights"], rest)
    return weights
