"""Turns a place in a byte range into a line number."""

from __future__ import annotations

from rayft import storage
from rayft.data.examples import Origin, Reject

_BLOCK = 1 << 20


class LineNumbers:
    """Counts a file's newlines only as far as a row that is asked about, and only once."""

    def __init__(self) -> None:
        self._before_block: dict[str, list[int]] = {}
        self._latest = ("", 0, 0)

    def __call__(self, origin: Origin) -> int:
        if not origin.offset:
            return origin.line
        if self._latest[:2] != (origin.source, origin.offset):
            self._latest = (origin.source, origin.offset, self._newlines(origin.source, origin.offset))
        return self._latest[2] + origin.line

    def _newlines(self, source: str, offset: int) -> int:
        counts = self._before_block.setdefault(source, [0])
        block, rest = divmod(offset, _BLOCK)
        with storage.open_file(storage.absolute(source)) as file:
            while len(counts) <= block:
                counts.append(counts[-1] + file.read_at(_BLOCK, (len(counts) - 1) * _BLOCK).count(b"\n"))
            return counts[block] + file.read_at(rest, block * _BLOCK).count(b"\n")

    def describe(self, reject: Reject) -> str:
        detail = f" ({reject.detail})" if reject.detail else ""
        return f"{reject.origin.source}, line {self(reject.origin)}: {reject.reason}{detail}"
