"""`NAME#N`: exactly N rows, the same in every epoch. Beyond the data's size, rows repeat as evenly as possible."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from rayft.data.shuffle import derive_seed, lazy_order
from rayft.data.sources.base import Chunk, Piece, Record
from rayft.data.sources.files import Files
from rayft.errors import InputError


@dataclass(frozen=True)
class Picked:
    chunk: Chunk
    positions: list[int]
    size: int

    def read(self) -> list[Record]:
        records = self.chunk.read()
        return [records[position] for position in self.positions]

    def __str__(self) -> str:
        return str(self.chunk)


class Sampled:
    def __init__(self, name: str, files: Files, count: int, seed: int) -> None:
        if not count or not files.rows:
            raise InputError(f"{name} has no rows.")
        self.name, self._whole, self.size = name, files, float(count)
        self.notes, self.stamps, self.files = files.notes, files.stamps, files.files
        self._repeats, rest = divmod(count, files.rows)
        self._chosen = np.sort(np.fromiter(islice(lazy_order(files.rows, derive_seed(seed, "sample")), rest), np.int64))

    def pieces(self, seed: int | None) -> Iterator[Piece]:
        for turn in range(self._repeats + bool(len(self._chosen))):
            for piece in self._whole.pieces(None if seed is None else derive_seed(seed, turn)):
                rows = piece.rows
                assert rows is not None
                if turn < self._repeats:
                    yield Piece(piece.chunk, len(rows))
                    continue
                within = self._chosen[slice(*np.searchsorted(self._chosen, (rows.start, rows.stop)))] - rows.start
                if positions := (within[within % rows.step == 0] // rows.step).tolist():
                    yield Piece(Picked(piece.chunk, positions, piece.chunk.size), len(positions))
