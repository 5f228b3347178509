"""A pass over the data in the order of its files, for `inspect` and `prepare`."""

from __future__ import annotations

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from rayft.data.examples import count_labels, image_spans, next_power_of_two
from rayft.data.lines import LineNumbers, line_spans
from rayft.data.rejects import RowStats
from rayft.data.rows import Row, RowOutcomes
from rayft.data.steps import SourceCounts
from rayft.data.tokenization import Encode
from rayft.data.windows import Corpus


@dataclass
class Survey:
    """Statistics of the rows that were added so far."""

    row_stats: RowStats = field(default_factory=RowStats)
    examples: int = 0
    tokens: int = 0
    label_tokens: int = 0
    # Each use of an image counts.
    images: int = 0
    image_tokens: int = 0
    longest: int = 0
    formats: Counter[str] = field(default_factory=Counter)
    # Examples by the power of two that covers their longest sequence.
    lengths: Counter[int] = field(default_factory=Counter)
    # By entry of the corpus. `rows` counts those that are kept.
    sources: defaultdict[int, SourceCounts] = field(default_factory=lambda: defaultdict(SourceCounts))
    rejected_by_source: Counter[int] = field(default_factory=Counter)
    # Of each kept row. They take eight bytes a row, so they are collected only on request.
    hashes: array[int] | None = None

    def add(self, row: Row) -> None:
        self.row_stats.add(RowOutcomes.of([row]))
        if not row.examples:
            self.rejected_by_source[row.origin.entry] += 1
            return
        self.formats[row.format] += 1
        if self.hashes is not None:
            self.hashes.append(row.content_hash)
        labels = count_labels(row.examples)
        self.label_tokens += labels
        counts = self.sources[row.origin.entry]
        counts.rows += 1
        counts.examples += len(row.examples)
        counts.tokens += sum(example.tokens for example in row.examples)
        counts.label_tokens += labels
        spans = image_spans(row.examples)
        self.images += len(spans)
        self.image_tokens += sum(map(len, spans))
        for example in row.examples:
            length = example.longest_sequence
            self.examples += 1
            self.tokens += example.tokens
            self.longest = max(self.longest, length)
            self.lengths[next_power_of_two(length)] += 1


def all_rows(
    train: Corpus, validation: Corpus | None, encode: Encode, line_of: LineNumbers
) -> Iterator[tuple[Row, bool]]:
    """Each row, and whether it is for validation. `line_of` learns the lines that are read."""
    split = train.split
    if split and not split.by_place:
        # One pass finds both sides.
        for row in _rows_in_order(replace(train, split=None), encode, line_of):
            yield row, not split.holds_content(row.content_hash)
        return
    for row in _rows_in_order(train, encode, line_of):
        yield row, False
    if validation:
        for row in _rows_in_order(validation, encode, line_of):
            yield row, True


def _rows_in_order(corpus: Corpus, encode: Encode, line_of: LineNumbers) -> Iterator[Row]:
    for window in encode(replace(corpus, shuffle=False, passes=None).windows(0)):
        line_of.learn(line_spans(window.rows))
        yield from window.rows
