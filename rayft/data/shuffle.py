"""Seeded permutations. They use no library's generator, whose output could change between versions."""

from __future__ import annotations

from collections.abc import Iterator
from hashlib import blake2b
from typing import Any

import numpy as np

_UINT64_MASK = 2**64 - 1
_FEISTEL_ROUNDS = 6
_MIN_HALF_BITS = 2
# How many values of a lazy permutation are computed at once.
_BATCH_SIZE = 4096


def derive_seed(*parts: int | str) -> int:
    """A 64-bit seed that depends on all the parts."""
    digest = blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def _hash64(x: Any) -> Any:
    """SplitMix64's finalizer, for an array of uint64."""
    x = ((x ^ (x >> 30)) * 0xBF58476D1CE4E5B9) & _UINT64_MASK
    x = ((x ^ (x >> 27)) * 0x94D049BB133111EB) & _UINT64_MASK
    return x ^ (x >> 31)


def order(count: int, seed: int) -> list[int]:
    """A permutation of range(count): the indices, sorted by hash(index + seed)."""
    keys = _hash64(np.arange(count, dtype=np.uint64) + np.uint64(seed))
    return np.argsort(keys).tolist()


def lazy_order(count: int, seed: int) -> Iterator[int]:
    """A permutation of range(count) in constant memory.

    A Feistel network permutes all numbers of an even number of bits, and those from `count` up are skipped.
    Each round maps (left, right) to (right, left XOR hash(right + key)).
    """
    half_bits = max(_MIN_HALF_BITS, ((count - 1).bit_length() + 1) // 2)
    half_mask = (1 << half_bits) - 1
    domain_size = 1 << (2 * half_bits)
    keys = [np.uint64(derive_seed(seed, round_index)) for round_index in range(_FEISTEL_ROUNDS)]
    for start in range(0, domain_size, _BATCH_SIZE):
        indices: np.ndarray = np.arange(start, min(start + _BATCH_SIZE, domain_size), dtype=np.uint64)
        left = indices >> half_bits
        right = indices & half_mask
        for key in keys:
            mixed = left ^ (_hash64(right + key) & half_mask)
            left = right
            right = mixed
        permuted = (left << half_bits) | right
        yield from permuted[permuted < count].tolist()
