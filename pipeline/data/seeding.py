"""Seeds, hashes and permutations that depend only on their arguments, and not on the version of NumPy."""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]


def stream_seed(*purpose: int | str) -> int:
    """An independent 63-bit seed for each purpose, as in `stream_seed(seed, "packing")`."""
    return int.from_bytes(hashlib.sha256(repr(purpose).encode()).digest()[:8], "little") >> 1


def mix(values: NDArray[Any], seed: int = 0) -> Hashes:
    """SplitMix64's finaliser: a one-to-one scramble of 64-bit values."""
    x = values.astype(np.uint64) ^ np.uint64(seed)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def shuffled(positions: NDArray[np.int64], size: int, seed: int) -> NDArray[np.int64]:
    """What stands at `positions` in a seeded permutation of range(size), in constant memory.

    A Feistel network permutes a range of 4^k numbers. A value that lands outside `size` goes through again.
    """
    bits = np.uint64(max(1, ((size - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << bits) - np.uint64(1)
    keys = [stream_seed(seed, turn) for turn in range(6)]
    values = positions.astype(np.uint64)
    pending = np.ones(len(positions), dtype=bool)
    while pending.any():
        left, right = values[pending] >> bits, values[pending] & mask
        for key in keys:
            left, right = right, left ^ (mix(right, key) & mask)
        values[pending] = (left << bits) | right
        pending = values >= size
    return values.astype(np.int64)
