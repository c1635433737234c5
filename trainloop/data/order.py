"""An epoch's order, computed for any position without the ones before it.

This is part of the checkpoint format, so it uses integer arithmetic and no library's generator.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from trainloop.rng import derive

# Up to here, sort by hashed keys: a Feistel network is visibly biased on tiny domains.
_SORT_LIMIT = 2**12
_ROUNDS = 8
# Lengths are grouped within this many batches: enough to remove most padding, and no more.
_POOL_BATCHES = 50


def _mix(values: np.ndarray, key: int) -> np.ndarray:
    """SplitMix64's output function, a bijection on 64 bits."""
    x = values * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def permutation(size: int, key: int, start: int, stop: int) -> np.ndarray:
    """Elements `start` to `stop` of the permutation of `range(size)` that `key` selects."""
    if size <= _SORT_LIMIT:
        return np.argsort(_mix(np.arange(size, dtype=np.uint64), key))[start:stop]
    half_bits = np.uint64(((size - 1).bit_length() + 1) // 2)
    mask = (np.uint64(1) << half_bits) - np.uint64(1)
    round_keys = [derive(key, number) for number in range(_ROUNDS)]
    values = np.arange(start, stop, dtype=np.uint64)
    # The network permutes a power of four. What lands outside the range goes round again.
    outside = np.arange(len(values))
    while len(outside):
        left, right = values[outside] >> half_bits, values[outside] & mask
        for round_key in round_keys:
            left, right = right, left ^ (_mix(right, round_key) & mask)
        values[outside] = (left << half_bits) | right
        outside = outside[values[outside] >= size]
    return values.astype(np.int64)


def index_batches(
    size: int,
    batch_size: int,
    *,
    key: int | None,
    first: int = 0,
    drop_last: bool = False,
    lengths: Sequence[int] | None = None,
) -> Iterator[list[int]]:
    """The epoch's batches of indices from number `first` on. Without a key, unshuffled."""
    used = size - size % batch_size if drop_last else size
    pool_batches = _POOL_BATCHES if lengths is not None else max(1, 4 * _SORT_LIMIT // batch_size)
    pool_number, skip = divmod(first, pool_batches)
    pool_size = pool_batches * batch_size
    for start in range(pool_number * pool_size, used, pool_size):
        stop = min(start + pool_size, used)
        pool = np.arange(start, stop) if key is None else permutation(size, key, start, stop)
        indices = pool.tolist()
        offsets: Sequence[int] = range(0, len(indices), batch_size)
        if lengths is not None:
            indices.sort(key=lengths.__getitem__)
            if key is not None:
                order = permutation(len(offsets), derive(key, "pool", start), 0, len(offsets))
                offsets = [offsets[number] for number in order]
        for offset in offsets[skip:]:
            yield indices[offset : offset + batch_size]
        skip = 0
