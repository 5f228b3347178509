"""Turns a row's origin, which may count lines from the middle of a file, into its line number in the file."""

from __future__ import annotations

from rayft import storage
from rayft.data.examples import Origin, Reject

_BLOCK_BYTES = 1 << 20


class LineNumbers:
    """Counts a file's newlines only up to the row that is asked about, and remembers the count for each block."""

    def __init__(self) -> None:
        self._newlines_before_block: dict[str, list[int]] = {}
        # The rows of a chunk have the same source and offset, and often come together.
        self._last_chunk = ("", 0)
        self._newlines_before_last_chunk = 0

    def __call__(self, origin: Origin) -> int:
        if not origin.offset:
            return origin.line
        chunk = (origin.source, origin.offset)
        if chunk != self._last_chunk:
            self._newlines_before_last_chunk = self._count_newlines(origin.source, origin.offset)
            self._last_chunk = chunk
        return self._newlines_before_last_chunk + origin.line

    def _count_newlines(self, source: str, offset: int) -> int:
        """How many newlines the file has before the byte `offset`."""
        before_block = self._newlines_before_block.setdefault(source, [0])
        block_index, offset_in_block = divmod(offset, _BLOCK_BYTES)
        with storage.open_file(storage.absolute(source)) as file:
            for index in range(len(before_block) - 1, block_index):
                block = file.read_at(nbytes=_BLOCK_BYTES, offset=index * _BLOCK_BYTES)
                before_block.append(before_block[-1] + block.count(b"\n"))
            partial_block = file.read_at(nbytes=offset_in_block, offset=block_index * _BLOCK_BYTES)
        return before_block[block_index] + partial_block.count(b"\n")

    def describe(self, reject: Reject) -> str:
        detail = f" ({reject.detail})" if reject.detail else ""
        return f"{reject.origin.source}, line {self(reject.origin)}: {reject.reason}{detail}"
