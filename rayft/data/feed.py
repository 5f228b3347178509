"""The feed: one actor that cuts the tokenizers' stream into steps and hands each rank its share."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import ray

from rayft.config import Config
from rayft.credentials import Credentials
from rayft.data.encoder import EncodedWindow, Encoder, RowRules, Vocabulary
from rayft.data.examples import Cursor, Share
from rayft.data.placement import PoolSize, beside_this_process
from rayft.data.rejects import Account
from rayft.data.shares import Dealer
from rayft.data.steps import Course, Encode
from rayft.data.windows import Corpus, Window

_STEPS_AHEAD = 2


@dataclass(frozen=True)
class FeedOrder:
    config: Config
    train: Corpus
    validation: Corpus | None
    vocabulary: Vocabulary
    rules: RowRules
    pool: PoolSize
    credentials: Credentials = field(default_factory=Credentials.here)


class Tokenizers:
    """The pool takes seconds to start, so the feed encodes the first window. Data of one window needs no pool."""

    def __init__(self, order: FeedOrder) -> None:
        self._order, self._starter = order, ThreadPoolExecutor(1)
        self._encoder = Encoder(replace(order.vocabulary, quick=False), order.rules)
        self._pool = self._starter.submit(self._start_pool) if order.config.dataset_num_proc else None

    def _start_pool(self) -> Encode:
        from rayft.data.pipeline import TokenizerPool

        return TokenizerPool(self._order.vocabulary, self._order.rules, self._order.pool).map

    def map(self, windows: Iterable[Window]) -> Iterator[EncodedWindow]:
        windows = iter(windows)
        if self._pool:
            yield from self._pool.result()(windows)
            return
        for encoded in self._encoder.map(windows):
            if encoded.span.end < 1:
                # The pool starts on the next windows while this one is trained on.
                self._pool = self._pool or self._starter.submit(self._start_pool)
                second = self._starter.submit(next, rest := self.map(windows), None)
                yield encoded
                yield from filter(None, chain([second.result()], rest))
                return
            yield encoded


class Feed:
    def __init__(self, ranks: int) -> None:
        # After the shares comes None, or the error that ended them.
        self._queues: list[asyncio.Queue[Share | Exception | None]] = [
            asyncio.Queue(_STEPS_AHEAD) for _ in range(ranks)
        ]

    async def run(self, order: FeedOrder, dealer: Dealer, cursor: Cursor, account: Account) -> None:
        ending = None
        try:
            order.credentials.adopt()
            encode = await asyncio.to_thread(self.start_tokenizers, order)
            deals = map(dealer.deal, Course(order.config, order.train, order.validation, encode, cursor, account))
            while shares := await asyncio.to_thread(next, deals, None):
                for queue, share in zip(self._queues, shares, strict=True):
                    await queue.put(share)
        except Exception as error:
            ending = error
        for queue in self._queues:
            await queue.put(ending)

    def start_tokenizers(self, order: FeedOrder) -> Encode:
        return Tokenizers(order).map

    async def next(self, rank: int) -> Share | Exception | None:
        return await self._queues[rank].get()


def start_feed(order: FeedOrder, dealer: Dealer, cursor: Cursor, account: Account, kind: type[Feed] = Feed) -> Any:
    """The feed and its tokenizers live as long as the process that calls this."""
    # Ray Data's request for nodes would keep them for three minutes after the feed is gone.
    environment = {"env_vars": {"RAY_DATA_AUTOSCALING_REQUEST_EXPIRE_TIME_S": "30", "TOKENIZERS_PARALLELISM": "false"}}
    options = {"max_concurrency": dealer.ranks + 1, "scheduling_strategy": "DEFAULT", "runtime_env": environment}
    feed = ray.remote(kind).options(**options, **beside_this_process()).remote(dealer.ranks)
    feed.run.remote(order, dealer, cursor, account)
    return feed


def receive(feed: Any, rank: int) -> Iterator[Share]:
    """A rank's shares. The next one is fetched while this one is computed."""

    def fetch() -> Share | Exception | None:
        return ray.get(feed.next.remote(rank))

    fetcher = ThreadPoolExecutor(1)
    upcoming = fetcher.submit(fetch)
    while isinstance(share := upcoming.result(), Share):
        upcoming = fetcher.submit(fetch)
        yield share
    if share is not None:
        raise share
