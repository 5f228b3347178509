"""Fetches the windows' rows from their stores before they go to the tokenizers, which would each fetch every block."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import NamedTuple

from rayft.data.sources.base import Record
from rayft.data.windows import Window
from rayft.errors import InputError

# Enough for a few requests side by side, when the windows come in the order of the files.
_WINDOWS_AHEAD = 6
# Far less than a mix. Windows of later mixes would push the blocks of this one out of the cache.
_BYTES_AHEAD = 16 << 20


@dataclass(frozen=True)
class _Unreadable:
    """It fails in its turn, so that the windows before it are still trained on."""

    problem: str
    size = 0

    def read(self) -> list[Record]:
        raise InputError(self.problem)

    def __str__(self) -> str:
        return "rows that could not be fetched"


class _Pending(NamedTuple):
    future: Future[Window]
    size: int


def fetched(windows: Iterable[Window]) -> Iterator[Window]:
    """The same windows, which no longer need a store."""
    threads = ThreadPoolExecutor(_WINDOWS_AHEAD)
    pending: deque[_Pending] = deque()
    try:
        for window in windows:
            if not pending and not window.needs_fetching:
                yield window
                continue
            size = sum(chunk.size for chunk in window.chunks)
            pending.append(_Pending(future=threads.submit(_fetch, window), size=size))
            while len(pending) == _WINDOWS_AHEAD or sum(ahead.size for ahead in pending) > _BYTES_AHEAD:
                yield pending.popleft().future.result()
        while pending:
            yield pending.popleft().future.result()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def _fetch(window: Window) -> Window:
    try:
        return window.fetched()
    except InputError as error:
        return replace(window, chunks=[_Unreadable(str(error))])
