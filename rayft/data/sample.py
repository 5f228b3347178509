"""The small sample by which a source is checked and measured at start-up."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from rayft.data.examples import Example, image_key
from rayft.data.formats.chat import add_system_prompt
from rayft.data.messages import Conversation
from rayft.data.row_rules import RowRules
from rayft.data.rows import BadRow, Row
from rayft.data.shuffle import order
from rayft.data.sources.base import Record, Source
from rayft.data.tokenization import Encoder, parse_record
from rayft.data.windows import WINDOW_CHUNKS, Corpus

_MIN_ROWS = 200
_MOST_IMAGES = 200
_MAX_WINDOWS = 8
_MAX_BYTES = 2 << 20
_DIGEST_LENGTH = 16
# A sample of a source that has more chunks needs only a small part of each block.
_CHUNKS_FETCHED_WHOLE = 2 * WINDOW_CHUNKS
# What the chats of a source have in common is looked for in this many rows.
_CHAT_ROWS = 200


@dataclass(frozen=True)
class Sample:
    source: Source
    # The same rows, as they were read and as they were encoded.
    records: list[Record]
    rows: list[Row]
    # The fraction of the source that they are. It is 0 if the source's size is unknown.
    fraction: float
    # Of the records. A run stores it, to notice on resume that the data has changed.
    digest: str
    # About how many rows a window of the source has.
    window_rows: float

    @classmethod
    def draw(cls, source: Source, seed: int) -> Sample:
        """It has no rows until it is encoded."""
        records, fraction, window_rows = _draw_records(source, seed)
        return cls(
            source=source, records=records, rows=[], fraction=fraction, digest=_digest(records), window_rows=window_rows
        )

    def encoded(self, encoder: Encoder) -> Sample:
        return replace(self, rows=list(encoder.encode(self.records)))

    def thinned(self, seed: int, images: int) -> Sample:
        """Fewer rows, if they have so many `images` that checking those would take long."""
        count = max(_MIN_ROWS, len(self.records) * _MOST_IMAGES // max(1, images))
        if len(self.records) <= count:
            return self
        kept = sorted(order(len(self.records), seed)[:count])
        fraction = self.fraction * count / len(self.records)
        return replace(self, records=[self.records[index] for index in kept], fraction=fraction)

    @property
    def image_digest(self) -> str:
        """Of the content of its images. It is empty if there are none."""
        keys = b"".join(image_key(sequence.images) for example in self.examples for sequence in example.sequences)
        return hashlib.sha256(keys).hexdigest()[:_DIGEST_LENGTH] if keys else ""

    def chats(self, rules: RowRules) -> list[Conversation]:
        """Those among the first rows."""
        chats = []
        for record in self.records[:_CHAT_ROWS]:
            try:
                content = rules.read(parse_record(record)).content
            except BadRow:
                continue
            if isinstance(content, Conversation):
                add_system_prompt(content, rules.system)
                chats.append(content)
        return chats

    def objects(self) -> Iterator[dict[str, Any]]:
        """The rows that have columns, parsed."""
        for record in self.records:
            with suppress(BadRow):
                value = parse_record(record)
                if isinstance(value, dict):
                    yield value

    @property
    def usable_rows(self) -> float:
        """Estimated for the whole source."""
        return sum(bool(row.examples) for row in self.rows) / (self.fraction or 1)

    @property
    def is_whole_source(self) -> bool:
        return self.fraction == 1

    @property
    def examples(self) -> list[Example]:
        return [example for row in self.rows for example in row.examples]


def estimate_tokens(samples: Iterable[Sample]) -> float:
    """The tokens in all of their sources. A source of unknown size counts as its sample."""
    total = 0.0
    for sample in samples:
        tokens = sum(example.tokens for example in sample.examples)
        total += tokens / (sample.fraction or 1)
    return total


def _draw_records(source: Source, seed: int) -> tuple[list[Record], float, float]:
    """Rows from all over the source, in the order of the files. A source of up to one window comes whole."""
    records: list[Record] = []
    size = 0
    fraction = 0.0
    window_rows = 0.0
    for window in islice(Corpus([source], seed, shuffle=True).windows(0), _MAX_WINDOWS):
        if source.num_chunks > _CHUNKS_FETCHED_WHOLE:
            window = window.alone()
        records += replace(window, shuffle_seed=None).read()
        size += sum(chunk.size for chunk in window.chunks)
        fraction = window.span.end
        window_rows = len(records) / (window.span.number + 1)
        if len(records) >= _MIN_ROWS:
            break
    # Keep as many rows as fit into _MAX_BYTES, at their mean size.
    max_rows = max(_MIN_ROWS, len(records) * _MAX_BYTES // max(1, size))
    if len(records) > max_rows:
        fraction = fraction * max_rows / len(records)
        records = [records[index] for index in order(len(records), seed)[:max_rows]]
    records.sort(key=lambda record: (record.origin.source, record.origin.offset, record.origin.line))
    return records, fraction, window_rows


def _digest(records: list[Record]) -> str:
    digest = hashlib.sha256()
    for origin, value in records:
        digest.update(ascii((origin.offset, origin.line, value)).encode())
    return digest.hexdigest()[:_DIGEST_LENGTH]
