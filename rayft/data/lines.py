"""Turns a row's origin, which may count lines from the middle of a file, into its line number in the file."""

from __future__ import annotations

from collections.abc import Mapping

from rayft import storage
from rayft.data.examples import Origin, Reject

_BLOCK_BYTES = 1 << 20
# Counting further would download the file.
_COUNTED_HUB_BYTES = 64 << 20


class LineNumbers:
    """Counts a file's newlines only up to the row that is asked about, and remembers the count for each block."""

    def __init__(self, locations: Mapping[str, str] | None = None) -> None:
        """A process in another directory than the driver's needs the files' `locations`, by their names."""
        self._locations = locations or {}
        self._newlines_before_block: dict[str, list[int]] = {}
        # The rows of a chunk have the same source and offset, and often come together.
        self._last_chunk = ("", 0)
        self._newlines_before_last_chunk = 0

    def __call__(self, origin: Origin) -> int:
        """0 if it is not known: far into a file on the hub, or in one that can no longer be read."""
        if not origin.offset:
            return origin.line
        if origin.source.startswith(storage.HUB_PREFIX) and origin.offset > _COUNTED_HUB_BYTES:
            return 0
        chunk = (origin.source, origin.offset)
        if chunk != self._last_chunk:
            try:
                self._newlines_before_last_chunk = self._count_newlines(origin.source, origin.offset)
            except OSError:
                return 0
            self._last_chunk = chunk
        return self._newlines_before_last_chunk + origin.line

    def _count_newlines(self, source: str, offset: int) -> int:
        """How many newlines the file has before the byte `offset`."""
        before_block = self._newlines_before_block.setdefault(source, [0])
        block_index, offset_in_block = divmod(offset, _BLOCK_BYTES)
        with storage.open_file(self._locations.get(source) or storage.absolute(source)) as file:
            for index in range(len(before_block) - 1, block_index):
                block = file.read_at(nbytes=_BLOCK_BYTES, offset=index * _BLOCK_BYTES)
                before_block.append(before_block[-1] + block.count(b"\n"))
            partial_block = file.read_at(nbytes=offset_in_block, offset=block_index * _BLOCK_BYTES)
        return before_block[block_index] + partial_block.count(b"\n")

    def describe(self, reject: Reject) -> str:
        detail = f" ({reject.detail})" if reject.detail else ""
        origin = reject.origin
        line = self(origin)
        place = f"line {line}" if line else place_by_byte(origin)
        return f"{origin.source}, {place}: {reject.reason}{detail}"


def place_by_byte(origin: Origin) -> str:
    return f"line {origin.line} from byte {origin.offset}"
