"""Reads chunks from an object store with few requests, and each byte once.

A chunk is far too small for a request of its own. So its whole block is fetched, and kept for the block's other
chunks. The shuffle takes those soon after: see `mixes.py`. One process does all the fetching, or each would fetch every
block.
"""

from __future__ import annotations

import math
import tempfile
import threading
from collections import OrderedDict
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from rayft.data.sources.base import BLOCK_BYTES, MIB, Chunk, File, FileChunk, Record
from rayft.data.sources.changes import check_reads, read_unchecked
from rayft.data.sources.streams import reading
from rayft.storage.ranges import RangeReader

# A larger cache keeps its blocks in temporary files.
_MEMORY_BYTES = 160 * MIB
# The end of a row that runs far past its block is fetched in ranges of this size.
_OVERRUN_BYTES = 256 << 10

_Range = tuple[File, int, int]


class RangeCache:
    """The ranges of a source's files that were used last. Threads that want the same range share one request."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._lock = threading.Lock()
        self._ranges: OrderedDict[_Range, Future[Any]] = OrderedDict()
        self._size = 0

    def __reduce__(self) -> tuple[type, tuple[int]]:
        """Another process gets an empty one."""
        return RangeCache, (self._capacity,)

    def __contains__(self, key: _Range) -> bool:
        return key in self._ranges

    def get(self, file: File, start: int, stop: int) -> memoryview:
        key = (file, start, stop)
        new: Future[Any] = Future()
        with self._lock:
            future = self._ranges.setdefault(key, new)
            self._ranges.move_to_end(key)
            if future is new:
                self._size += stop - start
            while self._size > self._capacity:
                self._forget(next(iter(self._ranges)))
        if future is new:
            try:
                new.set_result(self._store(read_unchecked(file, start, stop)))
            except BaseException as error:
                new.set_exception(error)
                with self._lock:
                    self._forget(key)
        return memoryview(future.result())

    def _forget(self, key: _Range) -> None:
        if self._ranges.pop(key, None):
            _, start, stop = key
            self._size -= stop - start

    def _store(self, data: bytes) -> Any:
        if self._capacity <= _MEMORY_BYTES or len(data) < MIB:
            return data
        # The mapping outlives the file's name, so nothing stays behind if this process is killed.
        with tempfile.NamedTemporaryFile(prefix="rayft-") as file:
            file.write(data)
            file.flush()
            with pa.memory_map(file.name) as mapped:
                return mapped.read_buffer()


@dataclass(frozen=True)
class RemoteChunk:
    chunk: FileChunk
    cache: RangeCache
    # The bytes of the file that are fetched together with the chunk. With None, it fetches only its own.
    block: range | None

    @property
    def size(self) -> int:
        return self.chunk.size

    @property
    def is_cached(self) -> bool:
        """Whether fetching its block has begun."""
        if not self.block:
            return False
        return (self.chunk.file, *self._range_around(self.block.start, self.block.stop)) in self.cache

    def read(self) -> list[Record]:
        records = self.chunk.read(self._open)
        self.check()
        return records

    def fetched(self) -> Chunk:
        """The same rows, in a chunk that carries them to any process. Call `check` before they are used."""
        return self.chunk.fetched(self._open)

    def check(self) -> None:
        with reading(self.chunk.file.name):
            check_reads(self.chunk.file)

    def alone(self) -> RemoteChunk:
        """For a reader that will not want the block's other chunks."""
        return replace(self, block=None)

    def _open(self, file: File) -> pa.NativeFile:
        return RangeReader(self._read, file.size).as_arrow()

    def _read(self, start: int, stop: int) -> bytes:
        parts = []
        position = start
        while position < stop:
            first, last = self._range_around(position, stop)
            parts.append(self.cache.get(self.chunk.file, first, last)[position - first : stop - first])
            position = last
        return b"".join(parts)

    def _range_around(self, position: int, stop: int) -> tuple[int, int]:
        """What to fetch for the byte at `position`. A block of large row groups is fetched in equal parts."""
        block = self.block
        if not block or position < block.start:
            return position, stop
        if position >= block.stop:
            first = position - (position - block.stop) % _OVERRUN_BYTES
            return first, min(first + _OVERRUN_BYTES, self.chunk.file.size)
        num_parts = max(1, len(block) // BLOCK_BYTES)
        part_bytes = math.ceil(len(block) / num_parts)
        first = position - (position - block.start) % part_bytes
        return first, min(first + part_bytes, block.stop)

    def __str__(self) -> str:
        return str(self.chunk)
