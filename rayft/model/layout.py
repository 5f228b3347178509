"""Lays a micro-batch out as one row of the tokens that this rank computes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from rayft.data.examples import MicroBatch


class Layout(NamedTuple):
    ids: np.ndarray
    positions: np.ndarray
    # For each example: how many tokens it adds to the whole row, and how many it sees.
    lengths: list[int]
    key_lengths: list[int]
    # With shared prefixes, the place in the row of every token of every example.
    keys: np.ndarray | None
    # For each label, the place of the token that predicts it, and its id.
    predictors: np.ndarray
    targets: np.ndarray

    @classmethod
    def of(cls, batch: MicroBatch) -> Layout:
        labels = np.flatnonzero(batch.learned)
        positions = np.concatenate([np.arange(length) for length in batch.lengths])
        if batch.shared is None:
            return cls(batch.ids, positions, batch.lengths, batch.lengths, None, labels - 1, batch.ids[labels])
        paths, lengths, path, size = [], [], np.zeros(0, np.int64), 0
        for length, shared in zip(batch.lengths, batch.shared, strict=True):
            paths.append(path := np.concatenate([path[:shared], np.arange(size, size + length - shared)]))
            lengths.append(length - shared)
            size += length - shared
        new = positions >= np.repeat(batch.shared, batch.lengths)
        # An example that is all shared asks nothing of attention, and may still have labels.
        seen = [path for path, length in zip(paths, lengths, strict=True) if length]
        return cls(
            *(batch.ids[new], positions[new], list(filter(None, lengths)), list(map(len, seen)), np.concatenate(seen)),
            *(np.concatenate(paths)[labels - 1], batch.ids[labels]),
        )

    def sliced(self, index: int, count: int) -> Layout:
        """One of `count` equal slices. The row is evened by an example of fewer than `count` tokens."""
        assert self.keys is None
        padding = -len(self.ids) % count
        size, lengths = (len(self.ids) + padding) // count, self.lengths + [padding] * bool(padding)
        start = index * size
        ids, positions = (np.append(x, np.arange(padding))[start : start + size] for x in (self.ids, self.positions))
        mine = self.predictors // size == index
        return Layout(ids, positions, lengths, lengths, None, self.predictors[mine] - start, self.targets[mine])
