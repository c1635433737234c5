"""A checkpoint's commit record, and the check of the checkpoint against it. Needs no torch."""

import json
import re
from collections.abc import Container
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import xxhash

from trainloop import secrets
from trainloop.checkpoint import files
from trainloop.errors import DamagedCheckpoint, ResumeError, UsageError

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
STATE_FILE = "state.json"
MODEL_FILE = "model.safetensors"
# It says which weight is in which part, as transformers expects.
MODEL_INDEX_FILE = "model.safetensors.index.json"
# A sharded run splits a large tensor file into parts, which have this before their extension.
_PART = r"-\d{5}-of-\d{5}"
WEIGHTS_FILE = "weights.json"
GLOBALS_FILE, GLOBAL_TENSORS_FILE = "globals.json", "globals.safetensors"
# Each safety save has this file, so that retention need not read manifests to find them.
SAFETY_FILE = "safety"
_OUTSIDE_DIGEST = (GLOBALS_FILE, GLOBAL_TENSORS_FILE, SAFETY_FILE)
# Any other file beside these is someone else's.
OWN_FILE = re.compile(
    r"(manifest|state|weights|globals)\.json|safety|model\.safetensors\.index\.json|"
    rf"(model|optimizer|state|columns|globals)({_PART})?\.safetensors"
)
CHECKPOINT_NAME = re.compile(r"(epoch|step)_(0|[1-9][0-9]*)(_unevaluated)?")

Manifest = dict[str, Any]
_MAX_BYTES = 256 * 2**20
FILE_NAME = re.compile(r"\w[\w.-]*")
_NUMBER = int | float
# The type of each entry. A dict stands for a section with at least these keys.
_SHAPE = {
    "names": list,
    "digest": str,
    "settings": dict,
    "data": dict,
    "origin": dict,
    "lacks": list,
    "sharded": list,
    "changed_by_steps": dict,
    "environment": {"threads": int, "processes": int},
    "logs": {"marks": dict, "means": dict},
    "files": {STATE_FILE: dict},
    "state": {
        **dict.fromkeys(["epoch", "step", "batch", "total_batches", "batches_per_step"], int),
        **dict.fromkeys(["evaluated_step", "evaluations_since_record", "skipped_in_a_row"], int),
        **dict.fromkeys(["finished", "evaluation_cut", "epoch_exhausted", "stop_requested"], bool),
        "metrics": dict,
        "best": dict | None,
        "weighing": dict | None,
        "record": _NUMBER | None,
    },
}


def _checksum(manifest: Manifest) -> str:
    content = {key: value for key, value in manifest.items() if key != "checksum"}
    return xxhash.xxh3_64_hexdigest(json.dumps(content).encode())


def serialize(manifest: Manifest) -> bytes:
    manifest = {"format": FORMAT_VERSION, **manifest}
    manifest["checksum"] = _checksum(manifest)
    # One section a line. With `indent`, json would use its slow encoder, which is not in C.
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in manifest.items())
    text = ("{\n" + ",\n".join(lines) + "\n}\n").encode()
    if len(text) >= _MAX_BYTES:
        raise UsageError(
            f"the run has more settings than a manifest's {_MAX_BYTES // 2**20} MiB can hold. "
            "Add the largest of the Trainer's attributes to `transient`."
        )
    return text


def part_name(name: str, number: int, count: int) -> str:
    return name if count == 1 else name.replace(".", f"-{number:05}-of-{count:05}.")


def parts_of(manifest: Manifest, name: str) -> list[str]:
    """The files that stand for this tensor file: itself, its parts, or none."""
    return [file for file in manifest["files"] if re.sub(_PART, "", file) == name]


def digest_of(listing: dict[str, dict[str, Any]]) -> str:
    """The digest of the training state: its files hold no logs, clocks or settings."""
    names = sorted(listing.keys() - _OUTSIDE_DIGEST)
    hashes = [f"{name}:{listing[name]['xxh3']}" for name in names]
    return xxhash.xxh3_64_hexdigest(",".join(hashes).encode())


def read(checkpoint: Path) -> Manifest:
    """The manifest, checked against its own checksum. No other file is read."""
    path = checkpoint / MANIFEST
    if not path.is_file():
        raise DamagedCheckpoint(f"{path} is missing")
    manifest: Any
    try:
        manifest = json.loads(path.read_bytes()) if path.stat().st_size < _MAX_BYTES else None
    except (ValueError, RecursionError):
        manifest = None
    except OSError as error:
        raise ResumeError(f"cannot read {path}: {error.strerror}") from None
    version = manifest.get("format") if isinstance(manifest, dict) else None
    if type(version) is int and version > FORMAT_VERSION:
        raise ResumeError(
            f"{checkpoint} has format version {version}, newer than this trainloop's "
            f"{FORMAT_VERSION}. Upgrade trainloop to open it."
        )
    if version not in (1, 2) or manifest.get("checksum") != _checksum(manifest):
        raise DamagedCheckpoint(f"{path} is damaged")
    if version == 1:
        manifest |= {"data": {}, "lacks": [], "changed_by_steps": {}}
        if isinstance(manifest.get("state"), dict):
            manifest["state"] |= {"skipped_in_a_row": 0, "weighing": None}
    manifest.setdefault("sharded", [])
    if not _is_sound(manifest):
        raise DamagedCheckpoint(f"{path} is damaged")
    if version == 1:  # it recorded secrets like any other setting
        manifest["settings"] = {k: secrets.hide_in(k, v) for k, v in manifest["settings"].items()}
    return manifest


def _is_sound(manifest: Any) -> bool:
    if not _fits(manifest, _SHAPE):
        return False
    state = manifest["state"]
    names = list(manifest["names"])
    if state["best"] is not None:
        if not _fits(state["best"], {"value": _NUMBER, "step": int, "checkpoint": str}):
            return False
        names.append(state["best"]["checkpoint"])
    return (
        bool(manifest["names"])
        and all(isinstance(path, str) for path in (*manifest["lacks"], *manifest["sharded"]))
        and state["batches_per_step"] > 0
        and manifest["environment"]["threads"] > 0
        and all(isinstance(name, str) and CHECKPOINT_NAME.fullmatch(name) for name in names)
        and all(isinstance(value, _NUMBER) for value in state["metrics"].values())
        and all(_fits(m, {"size": int, "tail": str}) for m in manifest["logs"]["marks"].values())
        and all(
            FILE_NAME.fullmatch(name) and _fits(entry, {"size": int, "xxh3": str})
            for name, entry in manifest["files"].items()
        )
    )


def _fits(value: Any, shape: Any) -> bool:
    if isinstance(shape, dict):
        return isinstance(value, dict) and all(
            key in value and _fits(value[key], inner) for key, inner in shape.items()
        )
    return isinstance(value, shape) and (shape is not int or 0 <= value < 2**63)


def verify(checkpoint: Path, only: Container[str] | None = None) -> Manifest:
    """The manifest, once every file, or each in `only`, is found to be as it was written."""
    manifest = read(checkpoint)
    names = [name for name in manifest["files"] if only is None or name in only]

    def check(name: str) -> None:
        path, entry = checkpoint / name, manifest["files"][name]
        if not path.is_file():
            raise DamagedCheckpoint(f"{path} is missing")
        if (size := path.stat().st_size) != entry["size"]:
            raise DamagedCheckpoint(f"{path} is damaged: {size} bytes, not {entry['size']}")
        if files.hash_file(path) != entry["xxh3"]:
            raise DamagedCheckpoint(f"{path} is damaged: its content is not what was written")

    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(check, names))
    except OSError as error:
        raise ResumeError(f"cannot read {checkpoint}: {error}") from None
    return manifest
