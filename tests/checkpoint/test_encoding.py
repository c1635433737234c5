import json
import math
import random
import struct
from collections import Counter, OrderedDict, defaultdict, deque

import numpy as np
import pytest
import safetensors.torch
import torch

from trainloop import rng
from trainloop.checkpoint import tensor_file
from trainloop.checkpoint.encoding import Encoder, decode

LEAVES = [
    *(None, True, 0, -(2**80), 0.1, -0.0, math.inf, math.nan, 1 + 2j, "", "naïve \udc80", b"\xff"),
    *(range(1, 9, 2), torch.bfloat16, torch.Size([2, 3]), {1, "a"}, frozenset({(1, 2)})),
    *(np.float32(0.1), np.int8(-3), np.str_("é"), np.bool_(True), np.datetime64("2020-01-02")),
    *(np.arange(6).reshape(2, 3).T, np.array(["a", "bc"]), np.zeros(2, "i4,f8"), np.array(1.5)),
    *(torch.ones(2, dtype=dtype) for dtype in tensor_file.DTYPE_NAMES),
    *(torch.tensor(3), torch.zeros(0, 2), torch.arange(6.0).view(2, 3).T),
    torch.tensor([1 + 2j]).conj(),
    torch.tensor([1 + 2j], dtype=torch.complex128),
    torch.arange(24.0).view(1, 2, 3, 4).to(memory_format=torch.channels_last),
    torch.eye(3).to_sparse(),
    *(torch.Generator().manual_seed(3), random.Random(3), np.random.RandomState(3)),
    *(
        np.random.Generator(kind(3))
        for kind in (np.random.PCG64, np.random.Philox, np.random.SFC64)
    ),
]
KEYS = [0, "0", 1.5, None, (1, "a"), "tensor", "a.b", "__metadata__", "\udc80"]


def nested(chooser, depth=0):
    if depth == 3 or chooser.random() < 0.3:
        return chooser.choice(LEAVES)
    items = [nested(chooser, depth + 1) for _ in range(chooser.randrange(5))]
    mapping = dict(zip(chooser.sample(KEYS, len(items)), items, strict=True))
    sequences = [items, tuple(items), deque(items, 7)]
    return chooser.choice(
        [*sequences, mapping, OrderedDict(mapping), Counter(mapping), defaultdict(list, mapping)]
    )


def bits(value):
    """Written apart from the package's own hashing, so that the two cannot share a blind spot."""
    if isinstance(value, torch.Tensor):
        dense = value.to_dense().resolve_conj()
        data = dense.flatten().view(torch.uint8).tolist() if dense.numel() else []
        return value.dtype, value.shape, value.layout, dense.numel() and dense.stride(), data
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return type(value), [(bits(key), bits(item)) for key, item in value.items()]
    if isinstance(value, list | tuple | deque):
        return type(value), getattr(value, "maxlen", None), [bits(item) for item in value]
    if rng.is_generator(value):
        return type(value), bits(rng.get_state(value))
    return type(value), struct.pack("d", value) if type(value) is float else value


def round_trip(value, through_snapshot):
    encoder = Encoder()
    text = json.dumps(encoder.encode(value, ""), allow_nan=False)
    chunks = tensor_file.chunks(encoder.tensors)
    if through_snapshot:
        snapshot = tensor_file.Snapshot(encoder.tensors)
        snapshot.fill(encoder.tensors)
        chunks = snapshot.chunks()
    return decode(json.loads(text), safetensors.torch.load(b"".join(chunks)))


@pytest.mark.parametrize("through_snapshot", [False, True])
def test_nested_state_round_trips_exactly(through_snapshot):
    for value in (LEAVES, *(nested(random.Random(seed)) for seed in range(300))):
        assert bits(round_trip(value, through_snapshot)) == bits(value)
