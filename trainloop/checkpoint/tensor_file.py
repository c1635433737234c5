"""Lays tensors out as a safetensors file, which the safetensors library then reads.

Its writer is not used because it cannot hash while it writes, or write from a buffer that is
already the file's image.
"""

import json
import mmap
from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import Tensor

from trainloop import bulk
from trainloop.checkpoint.files import CHUNK_BYTES
from trainloop.hashing import tensor_bytes
from trainloop.tracking.arrays import DTYPE_NAMES


def _lay_out(tensors: dict[str, Tensor]) -> tuple[bytes, list[str]]:
    """The header, and the names in the order of their data. Wide types go first to stay aligned."""
    names = sorted(tensors, key=lambda name: -tensors[name].itemsize)
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        tensor = tensors[name]
        start, end = end, end + tensor.nbytes
        dtype = DTYPE_NAMES[tensor.dtype]
        entries[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % 64)  # so that the data starts at a multiple of 64
    return len(text).to_bytes(8, "little") + text, names


def _in_chunks(data: memoryview) -> Iterator[memoryview]:
    return (data[start : start + CHUNK_BYTES] for start in range(0, len(data), CHUNK_BYTES))


def chunks(tensors: dict[str, Tensor]) -> Iterator[bytes | memoryview]:
    """The file's bytes, straight from the tensors."""
    header, names = _lay_out(tensors)
    yield header
    for name in names:
        yield from _in_chunks(tensor_bytes(tensors[name]).data)


class Snapshot:
    """A copy of the tensors in host memory, laid out as their file, which training cannot change.

    Getting the memory takes longer than filling it, so a snapshot is reused while it `fits`.
    """

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self._layout = self._layout_of(tensors)
        header, names = _lay_out(tensors)
        sizes = [tensors[name].nbytes for name in names]
        is_from_gpu = any(tensor.is_cuda for tensor in tensors.values())
        image, self._image = (_pinned if is_from_gpu else _pageable)(len(header) + sum(sizes))
        self._image[: len(header)] = header
        self.tensors = {
            name: piece.view(tensors[name].dtype).view(tensors[name].shape)
            for name, piece in zip(names, image[len(header) :].split(sizes), strict=True)
        }

    @staticmethod
    def _layout_of(tensors: dict[str, Tensor]) -> list[object]:
        return [(name, tensor.dtype, tensor.shape) for name, tensor in tensors.items()]

    def fits(self, tensors: dict[str, Tensor]) -> bool:
        return self._layout == self._layout_of(tensors)

    def fill(self, tensors: dict[str, Tensor]) -> None:
        """The copies from a GPU are complete only after `bulk.wait_for`."""
        bulk.copy((self.tensors[name], tensor) for name, tensor in tensors.items())

    def chunks(self) -> Iterator[memoryview]:
        return _in_chunks(self._image)


def _pageable(size: int) -> tuple[Tensor, memoryview]:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # only Linux has huge pages, and not every build
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8), memoryview(memory)


def _pinned(size: int) -> tuple[Tensor, memoryview]:
    """A GPU fills this at full speed, and without a wait for each tensor."""
    try:
        memory = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
    except RuntimeError:  # a machine may limit it, and a slower save is better than none
        return _pageable(size)
    return memory, memory.numpy().data
