"""What a checkpoint holds, and how that is spread over its files."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from trainloop import bulk
from trainloop.checkpoint.encoding import Encoder, Known, decode
from trainloop.checkpoint.folder import Checkpoint
from trainloop.checkpoint.manifest import MODEL_FILE, STATE_FILE
from trainloop.errors import DamagedCheckpoint, TrainloopError

OPTIMIZER_FILE = "optimizer.safetensors"
_MAPPED_BYTES = 128 * 2**20
# These go by their own names, as in a recipe. Other attributes are under "trainer.".
SECTIONS = ("model", "optimizer", "scheduler", "loss_fn")


def join(path: str, key: object) -> str:
    if path == "trainer" and key in SECTIONS:
        return str(key)
    return f"{path}.{key}" if key != "" else path


@dataclass
class Contents:
    # Equal on all processes, so only the main one's are saved. Both are keyed by the object's path.
    weights: dict[str, dict[str, Any]] = field(default_factory=dict)
    optimizers: dict[str, dict[str, Any]] = field(default_factory=dict)
    # Everything else: one dict if the processes agree on it, or else one for each.
    processes: list[dict[str, Any]] = field(default_factory=list)
    owns_optimizers: bool = False


def encode(contents: Contents, position: list[int]) -> tuple[bytes, dict[str, dict[str, Tensor]]]:
    """`state.json`, and the tensors of each other file. They still alias the live ones."""
    model, optimizers, rest = Encoder(), Encoder(), Encoder()
    others = {path: weights for path, weights in contents.weights.items() if path != "model"}
    tree = {
        "position": position,
        "model": model.encode(contents.weights.get("model", {}), ""),
        "weights": rest.encode(others, ""),
        "optimizers": optimizers.encode(contents.optimizers, ""),
        "processes": [
            rest.encode(own, f"process{rank}" if rank else "")
            for rank, own in enumerate(contents.processes)
        ],
    }
    tensors = {
        MODEL_FILE: model.tensors,
        OPTIMIZER_FILE: optimizers.tensors,
        "state.safetensors": rest.tensors,
    }
    text = json.dumps(tree, separators=(",", ":")).encode()
    return text, {name: table for name, table in tensors.items() if table}


@contextmanager
def malformed_as_damage(checkpoint: Checkpoint) -> Iterator[None]:
    """The hashes held, but what they cover is not something that trainloop wrote."""
    try:
        yield
    except TrainloopError:
        raise
    except Exception as error:
        raise DamagedCheckpoint(f"{checkpoint.path} cannot be read: {error!r}") from error


def _load_copies(path: Path) -> dict[str, Tensor]:
    """The file is mapped anew now and then, so that little of it is resident beside the copies."""
    copies: dict[str, Tensor] = {}
    with safe_open(path, "pt") as file:
        names = list(file.keys())
    while names:
        with safe_open(path, "pt") as file:
            pairs, size = [], 0
            while names and size < _MAPPED_BYTES:
                mapped = file.get_tensor(name := names.pop())
                copies[name] = bulk.prefer_huge_pages(torch.empty_like(mapped))
                pairs.append((copies[name], mapped))
                size += mapped.nbytes
            bulk.copy(pairs)
    return copies


@bulk.collector_paused()
def read(
    checkpoint: Checkpoint, optimizers: Literal["mapped", "copied"] | None = "mapped"
) -> Contents:
    """Of a verified checkpoint. The tensors are mapped from its files: copy what you keep."""

    def table(name: str, copied: bool = False) -> Any:
        load = _load_copies if copied else load_file
        listed = name in checkpoint.manifest["files"]
        return (load(checkpoint.path / name) if listed else {}).__getitem__

    with malformed_as_damage(checkpoint):
        tree = json.loads((checkpoint.path / STATE_FILE).read_bytes())
        rest = table("state.safetensors")
        found = Contents(processes=decode(tree["processes"], rest))
        found.weights = {"model": decode(tree["model"], table(MODEL_FILE))}
        found.weights |= decode(tree["weights"], rest)
        if optimizers:
            found.owns_optimizers = copied = optimizers == "copied"
            found.optimizers = decode(tree["optimizers"], table(OPTIMIZER_FILE, copied))
        return found


def flatten(contents: Contents) -> dict[str, Any]:
    """Every leaf by its dotted name, for comparing two states."""
    leaves: dict[str, Any] = {}

    def visit(value: Any, path: str) -> None:
        if isinstance(value, Known):
            visit(value.name if value.content is None else value.content, path)
        elif isinstance(value, dict) and value:
            for key, item in value.items():
                visit(item, join(path, key).lstrip("."))
        elif isinstance(value, list | tuple) and any(
            isinstance(item, Known | dict | Tensor) for item in value
        ):
            visit(dict(enumerate(value)), path)
        else:
            leaves[path] = value

    for rank, own in enumerate(contents.processes):
        visit(own, f"process{rank}" if rank else "")
    visit(contents.weights, "")
    visit(contents.optimizers, "")
    leaves.pop("", None)
    return leaves
