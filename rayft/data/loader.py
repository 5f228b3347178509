"""The feed: one actor that cuts the tokenizers' stream into steps and hands each rank its share."""

from __future__ import annotations

import asyncio
import pickle
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice
from typing import Any

import ray

from rayft.config import ResolvedConfig
from rayft.credentials import Credentials
from rayft.data.batching import Encode, StepBatcher
from rayft.data.examples import Cursor, RankBatch
from rayft.data.partition import Partitioner
from rayft.data.placement import PoolSize, beside_this_process
from rayft.data.rejects import RowStats
from rayft.data.tokenization import EncodedWindow, Encoder, RowRules, TokenizerSpec
from rayft.data.windows import Corpus, Window

_PARCELS_AHEAD = 2
# A call costs as much as dealing thousands of tokens, so small steps travel together.
_PARCEL_TOKENS, _PARCEL_STEPS = 8192, 16


@dataclass(frozen=True)
class LoaderSpec:
    config: ResolvedConfig
    # None for a job that only evaluates.
    train: Corpus | None
    validation: Corpus | None
    tokenizer_spec: TokenizerSpec
    rules: RowRules
    pool: PoolSize
    credentials: Credentials = field(default_factory=Credentials.here)


class Tokenizers:
    """The pool takes seconds to start, so the feed encodes the first window. Data of one window needs no pool."""

    def __init__(self, order: LoaderSpec) -> None:
        self._order, self._starter = order, ThreadPoolExecutor(1)
        self._pool = self._starter.submit(self._start_pool) if order.config.dataset_num_proc else None

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(replace(self._order.tokenizer_spec, quick=False), self._order.rules)

    def _start_pool(self) -> Encode:
        from rayft.data.pool import TokenizerPool

        return TokenizerPool(self._order.tokenizer_spec, self._order.rules, self._order.pool).map

    def map(self, windows: Iterable[Window]) -> Iterator[EncodedWindow]:
        windows = iter(windows)
        if self._pool:
            yield from self._pool.result()(windows)
            return
        for encoded in self._encoder.map(windows):
            if encoded.span.end < 1 and not self._lasts_for_the_run(encoded):
                # The pool starts on the next windows while this one is trained on.
                self._pool = self._pool or self._starter.submit(self._start_pool)
                second = self._starter.submit(next, rest := self.map(windows), None)
                yield encoded
                yield from filter(None, chain([second.result()], rest))
                return
            yield encoded

    def _lasts_for_the_run(self, window: EncodedWindow) -> bool:
        """Then the pool's five processes would only take the cores of a worker on the same machine."""
        config = self._order.config
        if not config.max_steps or not self._order.train or config.packing or config.validates:
            return False
        return sum(len(row.examples) for row in window.rows) > config.max_steps * config.global_batch_size


class Coordinator:
    def __init__(self, ranks: int) -> None:
        # After the parcels comes None, or the error that ended them.
        self._queues: list[asyncio.Queue[bytes | Exception | None]] = [
            asyncio.Queue(_PARCELS_AHEAD) for _ in range(ranks)
        ]

    async def run(self, order: LoaderSpec, partitioner: Partitioner, cursor: Cursor, row_stats: RowStats) -> None:
        ending = None
        try:
            order.credentials.adopt()
            encode = await asyncio.to_thread(self.start_tokenizers, order)
            deals = map(
                partitioner.split, StepBatcher(order.config, order.train, order.validation, encode, cursor, row_stats)
            )
            parcels = _parcels(deals)
            while each := await asyncio.to_thread(next, parcels, None):
                for queue, parcel in zip(self._queues, each, strict=True):
                    await queue.put(parcel)
        except Exception as error:
            ending = error
        for queue in self._queues:
            await queue.put(ending)

    def start_tokenizers(self, order: LoaderSpec) -> Encode:
        return Tokenizers(order).map

    async def next(self, rank: int) -> bytes | Exception | None:
        return await self._queues[rank].get()


def _parcels(deals: Iterator[list[RankBatch]]) -> Iterator[list[bytes]]:
    """For each rank, its shares of some steps. The steps before an error are still served."""
    while True:
        steps, tokens, error = [], 0, None
        try:
            for shares in islice(deals, _PARCEL_STEPS):
                steps.append(shares)
                if (tokens := tokens + shares[0].info.tokens) >= _PARCEL_TOKENS * len(shares):
                    break
        except Exception as raised:
            error = raised
        if steps:
            yield [pickle.dumps(own, pickle.HIGHEST_PROTOCOL) for own in zip(*steps, strict=True)]
        if error:
            raise error
        if not steps:
            return


def start_coordinator(
    order: LoaderSpec,
    partitioner: Partitioner,
    cursor: Cursor,
    row_stats: RowStats,
    kind: type[Coordinator] = Coordinator,
) -> Any:
    """The feed and its tokenizers live as long as the process that calls this."""
    # Ray Data's request for nodes would outlive the feed by three minutes, and its usage actor for ever.
    variables = {"RAY_DATA_AUTOSCALING_REQUEST_EXPIRE_TIME_S": "30", "RAY_DATA_USAGE_DISABLED": "1"}
    environment = {"env_vars": variables | {"TOKENIZERS_PARALLELISM": "false"}}
    options = {"max_concurrency": partitioner.ranks + 1, "scheduling_strategy": "DEFAULT", "runtime_env": environment}
    feed = ray.remote(kind).options(**options, **beside_this_process()).remote(partitioner.ranks)
    feed.run.remote(order, partitioner, cursor, row_stats)
    return feed


def receive(feed: Any, rank: int) -> Iterator[RankBatch]:
    """A rank's shares. The next parcel is fetched while this one is computed."""

    def fetch() -> bytes | Exception | None:
        return ray.get(feed.next.remote(rank))

    fetcher = ThreadPoolExecutor(1)
    upcoming = fetcher.submit(fetch)
    while isinstance(parcel := upcoming.result(), bytes):
        upcoming = fetcher.submit(fetch)
        yield from pickle.loads(parcel)
    if parcel is not None:
        raise parcel
