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
        self._image = mmap.mmap(-1, len(header) + sum(sizes), flags=mmap.MAP_PRIVATE)
        with suppress(AttributeError, OSError):  # only Linux has huge pages, and not every build
            self._image.madvise(mmap.MADV_HUGEPAGE)
        image = torch.frombuffer(self._image, dtype=torch.uint8)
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
        bulk.copy((self.tensors[name], tensor) for name, tensor in tensors.items())

    def chunks(self) -> Iterator[memoryview]:
        return _in_chunks(memoryview(self._image))
