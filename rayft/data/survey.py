"""A pass over the data in the order of its files, for `inspect` and `prepare`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from rayft.data.batching import Encode
from rayft.data.examples import Row, RowOutcomes
from rayft.data.rejects import RowStats
from rayft.data.windows import Corpus


class Survey:
    """The figures of the rows that have passed through `rows`."""

    def __init__(self) -> None:
        self.row_stats = RowStats()
        self.examples = self.tokens = self.label_tokens = self.longest = 0
        self.formats: Counter[str] = Counter()
        # Examples by the power of two that covers their length.
        self.lengths: Counter[int] = Counter()

    def rows(self, corpus: Corpus, encode: Encode) -> Iterator[Row]:
        for window in encode(replace(corpus, shuffle=False).windows(0)):
            for row in window.rows:
                self.row_stats.add(RowOutcomes.of([row]))
                if row.examples:
                    self.formats[row.format] += 1
                for ids, learned in row.examples:
                    self.examples += 1
                    self.tokens += len(ids)
                    self.label_tokens += int(learned.sum())
                    self.longest = max(self.longest, len(ids))
                    self.lengths[1 << (len(ids) - 1).bit_length()] += 1
                yield row
