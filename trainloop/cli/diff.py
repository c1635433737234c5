"""`trainloop diff`: names what differs between two checkpoints."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import Any

from trainloop.checkpoint import places
from trainloop.checkpoint.folder import Checkpoint

_ROWS_SHOWN = 40
_ELEMENTS_AT_ONCE = 2**22


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("paths", nargs=2, metavar="PATH")
    parser.add_argument("--all", action="store_true", help=f"list more than {_ROWS_SHOWN} entries")


def run(options: Namespace) -> int:
    if len(digests := set(map(_digest_of, options.paths))) == 1:
        print(f"The training state is bit-identical: digest {digests.pop()}.")
        return 0

    with places.opened(options.paths[0]) as first, places.opened(options.paths[1]) as second:
        results = dict(_compare(first, second, options.paths))
    names = [name for name, difference in results.items() if difference]
    if not names:
        print(
            "Every value is equal, but the digests differ. So the states differ in the order of "
            "their entries, in which entries are one object, or in a tensor's layout in memory."
        )
        return 1
    shown = names if options.all else names[:_ROWS_SHOWN]
    width = max(map(len, shown), default=0)
    for name in shown:
        print(f"{name:<{width}}  {results[name]}")
    more = " --all lists them." if len(shown) < len(names) else ""
    print(f"{len(names)} of {len(results)} entries differ.{more}")
    return 1


def _compare(
    first: Checkpoint, second: Checkpoint, labels: list[str]
) -> Iterator[tuple[str, str | None]]:
    """Each entry's name, and how it differs."""
    from trainloop.checkpoint.format import PART_BYTES
    from trainloop.hashing import content_hash

    old, new, read = _leaves(first), _leaves(second), 0
    for name in list(old | new):
        if read > PART_BYTES:  # mapped anew, or both checkpoints would come to be in memory
            old, new, read = _leaves(first), _leaves(second), 0
        if name not in old or name not in new:
            yield name, f"only in {labels[name in new]}"
            continue
        read += 2 * getattr(old[name], "nbytes", 0)
        is_equal = content_hash(old[name]) == content_hash(new[name])
        yield name, None if is_equal else _describe(old[name], new[name])


def _digest_of(location: str) -> str:
    """From a store, only the manifest is fetched."""
    needed = () if places.is_in_store(location) else None
    with places.opened(location, lambda manifest: needed) as checkpoint:
        return str(checkpoint.manifest["digest"])


def _leaves(checkpoint: Checkpoint) -> dict[str, Any]:
    from trainloop.checkpoint import format
    from trainloop.tracking.captured import flatten

    position = {name: checkpoint.manifest["state"][name] for name in ("step", "epoch", "batch")}
    return position | flatten(format.read(checkpoint))


def _describe(old: Any, new: Any) -> str:
    import numpy as np
    import torch

    from trainloop.rng import is_generator
    from trainloop.tracking.settings import show

    if is_generator(old):
        return "another generator state"
    if isinstance(old, np.ndarray) and isinstance(new, np.ndarray):
        return "another array"
    if not (isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor)):
        return f"{show('', old)} -> {show('', new)}"
    if (old.dtype, old.shape) != (new.dtype, new.shape):
        return f"{old.dtype}{list(old.shape)} -> {new.dtype}{list(new.shape)}"
    wide = torch.complex128 if old.is_complex() else torch.float64
    if old.numel() == 1:
        return f"{old.to_dense().to(wide).item()} -> {new.to_dense().to(wide).item()}"
    count, gaps = 0, []
    pieces = (one.to_dense().reshape(-1).split(_ELEMENTS_AT_ONCE) for one in (old, new))
    for first, second in zip(*pieces, strict=True):
        first, second = first.to(wide), second.to(wide)
        count += int((first != second).sum())
        gaps.append((first - second).abs().max())
    return f"{count} of {old.numel()} values, by up to {torch.stack(gaps).max():.3g}"
