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

from trainloop import bulk
from trainloop.checkpoint.encoding import Encoder, decode
from trainloop.checkpoint.folder import Checkpoint, open_checkpoint
from trainloop.checkpoint.manifest import MODEL_FILE, STATE_FILE
from trainloop.errors import DamagedCheckpoint, TrainloopError
from trainloop.state import RunState
from trainloop.tracking.captured import Captured

_OPTIMIZER_FILE = "optimizer.safetensors"
_OTHER_TENSORS_FILE = "state.safetensors"
_MAPPED_BYTES = 128 * 2**20


class Encoded(NamedTuple):
    """A checkpoint's content, ready to be written."""

    state_json: bytes
    # By file and name. They are still the live tensors.
    tensors: dict[str, dict[str, Tensor]]

    @property
    def nbytes(self) -> int:
        sizes = (tensor.nbytes for table in self.tensors.values() for tensor in table.values())
        return len(self.state_json) + sum(sizes)


def encode(captured: Captured, state: RunState) -> Encoded:
    model, optimizers, rest = Encoder(), Encoder(), Encoder()
    others = {path: weights for path, weights in captured.weights.items() if path != "model"}
    tree = {
        "position": [state.epoch, state.step, state.batch, state.total_batches],
        "model": model.encode(captured.weights.get("model", {}), ""),
        "weights": rest.encode(others, ""),
        "optimizers": optimizers.encode(captured.optimizers, ""),
        "processes": [
            rest.encode(own, f"process{rank}" if rank else "")
            for rank, own in enumerate(captured.processes)
        ],
    }
    tensors = {
        MODEL_FILE: model.tensors,
        _OPTIMIZER_FILE: optimizers.tensors,
        _OTHER_TENSORS_FILE: rest.tensors,
    }
    text = json.dumps(tree, separators=(",", ":")).encode()
    return Encoded(text, {name: table for name, table in tensors.items() if table})


@contextmanager
def malformed_as_damage(checkpoint: Checkpoint) -> Iterator[None]:
    """For a checkpoint whose hashes are right, but whose content trainloop did not write."""
    try:
        yield
    except TrainloopError:
        raise
    except Exception as error:
        raise DamagedCheckpoint(f"{checkpoint.path} cannot be read: {error!r}") from error


def _load(checkpoint: Checkpoint, name: str, copied: bool = False) -> dict[str, Tensor]:
    if name not in checkpoint.manifest["files"]:
        return {}
    return _load_copies(checkpoint.path / name) if copied else load_file(checkpoint.path / name)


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
    checkpoint: Checkpoint, optimizers: Literal["mapped", "copied"] | None = "mapped"
) -> Captured:
    """A verified checkpoint's state. Its tensors are mapped from the files: copy what you keep.

    `optimizers` says how to give their tensors. None leaves the optimizers out.
    """
    with malformed_as_damage(checkpoint):
        tree = json.loads((checkpoint.path / STATE_FILE).read_bytes())
        rest = _load(checkpoint, _OTHER_TENSORS_FILE)
        captured = Captured(processes=decode(tree["processes"], rest))
        captured.weights = _decode_weights(checkpoint, tree, rest)
        if optimizers:
            captured.owns_optimizers = optimizers == "copied"
            tensors = _load(checkpoint, _OPTIMIZER_FILE, copied=captured.owns_optimizers)
            captured.optimizers = decode(tree["optimizers"], tensors)
        return captured


@bulk.collector_paused()
def read_weights(path: str | Path, only_model: bool) -> dict[str, dict[str, Any]]:
    """Each module's weights by its path. It verifies and reads only the files that hold them."""
    needed = [STATE_FILE, MODEL_FILE]
    if not only_model:
        needed.append(_OTHER_TENSORS_FILE)
    checkpoint = open_checkpoint(path, only=needed)
    with malformed_as_damage(checkpoint):
        tree = json.loads((checkpoint.path / STATE_FILE).read_bytes())
        rest = None if only_model else _load(checkpoint, _OTHER_TENSORS_FILE)
        return _decode_weights(checkpoint, tree, rest)


def _decode_weights(
    checkpoint: Checkpoint, tree: dict[str, Any], rest: dict[str, Tensor] | None
) -> dict[str, dict[str, Any]]:
    """The model's, and those of the other modules if their tensors are given as `rest`."""
    weights = {"model": decode(tree["model"], _load(checkpoint, MODEL_FILE))}
    if rest is not None:
        weights |= decode(tree["weights"], rest)
    return weights
