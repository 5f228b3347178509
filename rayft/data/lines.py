"""Turns a row's origin, which may count lines from the middle of a file, into its line number in the file.

That needs the number of lines before the row. The chunks that were read tell theirs, and only the rest is counted.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Mapping

from rayft import storage
from rayft.data.rows import LineSpan, Origin, Reject, Row

_BLOCK_BYTES = 1 << 20
# The most that is read only to count lines. Either takes about a second.
_REMOTE_BYTES = 64 << 20
_LOCAL_BYTES = 1 << 30
_NEAR_BYTES = 64 << 20
# For the rows of the last few windows.
_RECENT_CHUNKS = 1024


def line_spans(rows: list[Row]) -> list[LineSpan]:
    """Those of the chunks that the rows came from."""
    origins = {(row.origin.source, row.origin.offset): row.origin for row in rows}
    with_rejects = {(row.origin.source, row.origin.offset) for row in rows if row.reject}
    return [
        LineSpan(
            source=origin.source,
            start=origin.offset,
            stop=origin.offset + origin.chunk_bytes,
            lines=origin.chunk_lines,
            has_rejects=chunk in with_rejects,
        )
        for chunk, origin in origins.items()
        if origin.chunk_bytes
    ]


class _FileLines:
    """All lines are counted up to the byte `counted`. Beyond it, some spans are known."""

    def __init__(self) -> None:
        self.counted = 0
        self._lines = 0
        # Some offsets up to `counted`, with the lines before each: one for every block, and those of rejects.
        self._marks = [(0, 0)]
        self._recent: OrderedDict[int, int] = OrderedDict()
        self._by_start: dict[int, LineSpan] = {}
        self._by_stop: dict[int, LineSpan] = {}
        self._sorted_starts: list[int] | None = None

    def add(self, span: LineSpan) -> None:
        """Neighbours are joined, so that memory does not grow with each chunk. A reject's offset stays a border."""
        if span.start < self.counted or span.start in self._by_start:
            return
        before = self._by_stop.get(span.start)
        if before and not span.has_rejects:
            span = self._take(before)._replace(stop=span.stop, lines=before.lines + span.lines)
        after = self._by_start.get(span.stop)
        if after and not after.has_rejects:
            span = span._replace(stop=after.stop, lines=span.lines + self._take(after).lines)
        self._by_start[span.start] = span
        self._by_stop[span.stop] = span
        self._sorted_starts = None
        self._follow_spans()

    def bytes_to_read(self, offset: int) -> int:
        """About how many `lines_before` would read."""
        if offset <= self.counted:
            return 0 if offset in self._recent or offset == self.counted else offset - self._mark_before(offset)[0]
        if offset - self.counted <= _BLOCK_BYTES:
            return offset - self.counted
        spans = [span for span in self._by_start.values() if self.counted <= span.start and span.stop <= offset]
        return max(1, offset - self.counted - sum(span.stop - span.start for span in spans))

    def lines_before(self, offset: int, location: str) -> int:
        while self.counted < offset:
            stop = min(offset, self.counted + _BLOCK_BYTES, self._next_start() or offset)
            self._advance(stop, _count_newlines(location, self.counted, stop), keep_mark=False)
            self._follow_spans()
        if offset == self.counted:
            return self._lines
        if offset in self._recent:
            return self._recent[offset]
        start, lines = self._mark_before(offset)
        return lines + _count_newlines(location, start, offset)

    def _take(self, span: LineSpan) -> LineSpan:
        self._by_start.pop(span.start, None)
        self._by_stop.pop(span.stop, None)
        return span

    def _follow_spans(self) -> None:
        while self.counted in self._by_start:
            span = self._take(self._by_start[self.counted])
            self._advance(span.stop, span.lines, keep_mark=span.has_rejects)

    def _advance(self, stop: int, lines: int, keep_mark: bool) -> None:
        if keep_mark or self.counted - self._marks[-1][0] >= _BLOCK_BYTES:
            self._marks.append((self.counted, self._lines))
        self._recent[self.counted] = self._lines
        if len(self._recent) > _RECENT_CHUNKS:
            self._recent.popitem(last=False)
        self.counted = stop
        self._lines += lines

    def _next_start(self) -> int | None:
        if self._sorted_starts is None:
            self._sorted_starts = sorted(self._by_start)
        index = bisect_right(self._sorted_starts, self.counted)
        return self._sorted_starts[index] if index < len(self._sorted_starts) else None

    def _mark_before(self, offset: int) -> tuple[int, int]:
        return self._marks[bisect_right(self._marks, offset, key=lambda mark: mark[0]) - 1]


def _count_newlines(location: str, start: int, stop: int) -> int:
    if start == stop:
        return 0
    with storage.open_file(location) as file:
        offsets = range(start, stop, _BLOCK_BYTES)
        return sum(file.read_at(nbytes=min(_BLOCK_BYTES, stop - at), offset=at).count(b"\n") for at in offsets)


class LineNumbers:
    def __init__(self, locations: Mapping[str, str] | None = None) -> None:
        """A process in another directory than the driver's needs the files' `locations`, by their names."""
        self._locations = locations or {}
        self._files: defaultdict[str, _FileLines] = defaultdict(_FileLines)
        self._budgets = {"remote": _REMOTE_BYTES, "local": _LOCAL_BYTES}
        # By source: from this offset on, the budget does not last.
        self._too_far: dict[str, int] = {}

    def learn(self, spans: Iterable[LineSpan]) -> None:
        for span in spans:
            self._files[span.source].add(span)
            self._too_far.pop(span.source, None)

    def __call__(self, origin: Origin) -> int:
        """0 if it is not known: far into a file that was not read up to there, or in one that is gone."""
        if not origin.offset:
            return origin.line
        file = self._files[origin.source]
        if origin.offset >= self._too_far.get(origin.source, math.inf):
            return 0
        budget = "remote" if storage.is_uri(origin.source) else "local"
        cost = file.bytes_to_read(origin.offset)
        if cost > self._budgets[budget]:
            self._too_far[origin.source] = origin.offset
            return 0
        self._budgets[budget] -= cost
        location = self._locations.get(origin.source) or storage.absolute(origin.source)
        try:
            return file.lines_before(origin.offset, location) + origin.line
        except OSError:
            return 0

    def if_near(self, origin: Origin) -> int:
        """As a call, but 0 where that would take long. Training will read the lines before the row anyway."""
        reach = 0 if storage.is_uri(origin.source) else _NEAR_BYTES
        return self(origin) if origin.offset <= max(reach, self._files[origin.source].counted) else 0

    def describe(self, reject: Reject) -> str:
        detail = f" ({reject.detail})" if reject.detail else ""
        origin = reject.origin
        line = self(origin)
        place = f"line {line}" if line else place_by_byte(origin)
        return f"{origin.source}, {place}: {reject.reason}{detail}"


def place_by_byte(origin: Origin) -> str:
    return f"line {origin.line} from byte {origin.offset}"
