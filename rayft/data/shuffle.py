"""Seeded orders. They use no library's generator, whose stream could change between versions."""

from __future__ import annotations

from collections.abc import Iterator
from hashlib import blake2b
from typing import Any

import numpy as np

_MASK = 2**64 - 1


def derive_seed(*parts: int | str) -> int:
    return int.from_bytes(blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def fraction(seed: int) -> float:
    """A number in [0, 1)."""
    return (_mix(seed) >> 11) / 2**53


def _mix(x: Any) -> Any:
    """SplitMix64's finalizer, for an int or an array of uint64."""
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9 & _MASK
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB & _MASK
    return x ^ (x >> 31)


def order(count: int, seed: int) -> list[int]:
    return np.argsort(_mix(np.arange(count, dtype=np.uint64) + np.uint64(seed))).tolist()


def lazy_order(count: int, seed: int) -> Iterator[int]:
    """A permutation of any size in constant memory: a Feistel network, skipping the values beyond `count`."""
    half = max(2, ((count - 1).bit_length() + 1) // 2)
    low = (1 << half) - 1
    keys = [np.uint64(derive_seed(seed, turn)) for turn in range(6)]
    size = 1 << 2 * half
    for start in range(0, size, 4096):
        values: np.ndarray = np.arange(start, min(start + 4096, size), dtype=np.uint64)
        left, right = values >> half, values & low
        for key in keys:
            left, right = right, left ^ (_mix(right + key) & low)
        values = left << half | right
        yield from values[values < count].tolist()
