"""A pass over the data in the order of its files, for `inspect` and `prepare`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from rayft.data.examples import Row, RowOutcomes, count_labels, next_power_of_two
from rayft.data.rejects import RowStats
from rayft.data.tokenization import Encode
from rayft.data.windows import Corpus


@dataclass
class Survey:
    """Statistics of the rows that `rows` has yielded so far."""

    row_stats: RowStats = field(default_factory=RowStats)
    examples: int = 0
    tokens: int = 0
    label_tokens: int = 0
    longest: int = 0
    formats: Counter[str] = field(default_factory=Counter)
    # Examples by the power of two that covers their longest sequence.
    lengths: Counter[int] = field(default_factory=Counter)

    def rows(self, corpus: Corpus, encode: Encode) -> Iterator[Row]:
        for window in encode(replace(corpus, shuffle=False).windows(0)):
            for row in window.rows:
                self._count(row)
                yield row

    def _count(self, row: Row) -> None:
        self.row_stats.add(RowOutcomes.of([row]))
        if row.examples:
            self.formats[row.format] += 1
        self.label_tokens += count_labels(row.examples)
        for example in row.examples:
            length = example.longest_sequence
            self.examples += 1
            self.tokens += example.tokens
            self.longest = max(self.longest, length)
            self.lengths[next_power_of_two(length)] += 1
