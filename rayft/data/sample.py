"""The small sample by which a source is judged at start-up."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, replace
from itertools import islice

from rayft.data.examples import Row
from rayft.data.shuffle import order
from rayft.data.sources.base import Record, Source
from rayft.data.windows import Corpus

_LEAST_ROWS = 200
_MOST_WINDOWS = 8
_MOST_BYTES = 2 << 20


@dataclass(frozen=True)
class Sample:
    """Some rows of one source, the share of it that they are, and a digest of them as they were read."""

    source: Source
    rows: list[Row]
    share: float
    digest: str

    @property
    def tokens(self) -> int:
        return sum(len(example.input_ids) for row in self.rows for example in row.examples)


def draw(source: Source, seed: int) -> tuple[list[Record], float]:
    """Rows from all over the source, in the order of the files. A source of up to one window comes whole."""
    records: list[Record] = []
    size = 0
    for window in islice(Corpus([source], seed, shuffle=True).windows(0), _MOST_WINDOWS):
        records += replace(window, shuffle_seed=None).read()
        size += sum(chunk.size for chunk in window.chunks)
        if len(records) >= _LEAST_ROWS:
            break
    share, most = window.span.end, max(_LEAST_ROWS, len(records) * _MOST_BYTES // max(1, size))
    if len(records) > most:
        records, share = [records[index] for index in order(len(records), seed)[:most]], share * most / len(records)
    return sorted(records, key=lambda record: (record.origin.source, record.origin.offset, record.origin.line)), share


def digest_records(records: list[Record]) -> str:
    digest = hashlib.sha256()
    for origin, value in records:
        digest.update(ascii((origin.offset, origin.line, value)).encode())
    return digest.hexdigest()[:16]
