"""What every kind of data has in common: it comes in chunks, which any node can read."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from rayft.data.examples import Origin

MAX_ROW_BYTES = 64 << 20


class Record(NamedTuple):
    """A row as it was read: JSON text as bytes, fields as a dict, or a `BadRow`."""

    origin: Origin
    value: Any


class Chunk(Protocol):
    @property
    def size(self) -> int:
        """About how many bytes of text it holds."""

    def read(self) -> list[Record]: ...


class Piece(NamedTuple):
    """A chunk, a number that identifies it in its source, and how much of the source it is."""

    chunk: Chunk
    number: int
    size: float


class Source(Protocol):
    """One entry of `dataset`."""

    @property
    def name(self) -> str: ...

    @property
    def size(self) -> float:
        """The sum of its pieces' sizes."""

    def pieces(self, seed: int | None) -> Iterator[Piece]:
        """Every piece once: in a seeded order, or in the order of the files."""


@dataclass(frozen=True)
class File:
    """`name` is how the user would know it; `location` is how any node finds it."""

    name: str
    location: str
    size: int
