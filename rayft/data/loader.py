"""The data loader: one coordinator actor cuts the tokenizers' rows into steps, and serves each rank its batches."""

from __future__ import annotations

import asyncio
import pickle
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import ray

from rayft import storage
from rayft.config import ResolvedConfig
from rayft.data.batching import StepBatcher
from rayft.data.driver_link import DriverLink
from rayft.data.partition import Partitioner
from rayft.data.placement import ONE_SHARING_A_CPU, PoolSize, beside_this_process
from rayft.data.rejects import RowStats
from rayft.data.row_rules import RowRules, TokenizerSpec
from rayft.data.steps import Cursor, RankBatch
from rayft.data.tokenization import Encode, EncodedWindow, Encoder
from rayft.data.windows import Corpus, Window, collect_garbage_rarely

_MESSAGES_AHEAD = 2
# A call costs as much as partitioning thousands of tokens, so small steps travel together. A message is sent once it
# has this many tokens for each rank, or this many steps.
_MESSAGE_TOKENS = 8192
_MESSAGE_STEPS = 16

_COORDINATOR_ENVIRONMENT = {
    # Ray Data's request for nodes would outlive the coordinator by three minutes, and its usage actor for ever.
    "RAY_DATA_AUTOSCALING_REQUEST_EXPIRE_TIME_S": "30",
    "RAY_DATA_USAGE_DISABLED": "1",
    "TOKENIZERS_PARALLELISM": "false",
}

# A rank's pickled batches of some steps. After the last comes None, or the error that ended them.
Message = bytes | Exception | None


@dataclass(frozen=True)
class LoaderSpec:
    config: ResolvedConfig
    # None for a job that only evaluates.
    train: Corpus | None
    validation: Corpus | None
    tokenizer_spec: TokenizerSpec
    rules: RowRules
    pool: PoolSize
    # Of each rank.
    image_pool: PoolSize = ONE_SHARING_A_CPU
    link: DriverLink = field(default_factory=DriverLink)
    # Raises once the run may no longer write to output_dir.
    check_lease: Callable[[], None] | None = None


class Tokenizers:
    """The pool takes seconds to start, so the coordinator encodes the first window. One window alone needs no pool."""

    def __init__(self, spec: LoaderSpec) -> None:
        self._spec = spec
        self._background = ThreadPoolExecutor(1)
        self._pool: Future[Encode] | None = None
        if spec.config.dataset_num_proc:
            self._pool = self._background.submit(self._start_pool)

    def map(self, windows: Iterable[Window]) -> Iterator[EncodedWindow]:
        windows = iter(windows)
        if self._pool is not None:
            encode = self._pool.result()
            yield from encode(windows)
            return
        for encoded in self._encoder.map(windows):
            if not encoded.span.is_last and not self._lasts_for_the_run(encoded):
                yield from self._hand_over_to_pool(encoded, windows)
                return
            yield encoded

    @cached_property
    def _encoder(self) -> Encoder:
        # For one window, the fast tokenizer does not make up for the time that it takes to load.
        return Encoder(replace(self._spec.tokenizer_spec, use_fast_tokenizer=False), self._spec.rules)

    def _start_pool(self) -> Encode:
        from rayft.data.pool import TokenizerPool

        return TokenizerPool(self._spec.tokenizer_spec, self._spec.rules, self._spec.pool, self._spec.link).map

    def _hand_over_to_pool(self, first: EncodedWindow, remaining: Iterator[Window]) -> Iterator[EncodedWindow]:
        """The pool starts on the remaining windows while the first is trained on."""
        if self._pool is None:
            self._pool = self._background.submit(self._start_pool)
        from_pool = self.map(remaining)
        prefetch = self._background.submit(next, from_pool, None)
        yield first
        second = prefetch.result()
        if second is not None:
            yield second
            yield from from_pool

    def _lasts_for_the_run(self, window: EncodedWindow) -> bool:
        """Then the pool's five processes would only take the cores of a worker on the same machine."""
        config = self._spec.config
        if not config.max_steps or not self._spec.train or config.packing or config.validates:
            return False
        examples = sum(len(row.examples) for row in window.rows)
        return examples > config.max_steps * config.global_batch_size


class Coordinator:
    def __init__(self, ranks: int) -> None:
        collect_garbage_rarely()
        self._queues: list[asyncio.Queue[Message]] = [asyncio.Queue(_MESSAGES_AHEAD) for _ in range(ranks)]

    async def run(self, spec: LoaderSpec, partitioner: Partitioner, cursor: Cursor, row_stats: RowStats) -> None:
        """Fills the ranks' queues. The work is done in a thread, so that `next` can answer meanwhile."""
        last_message: Message = None
        output_dir = spec.config.output_dir
        try:
            spec.link.adopt()
            storage.add_fence(output_dir, spec.check_lease)
            encode = await asyncio.to_thread(self.start_tokenizers, spec)
            steps = StepBatcher(spec.config, spec.train, spec.validation, encode, cursor, row_stats, output_dir)
            await self._serve(_messages(partitioner.split(step) for step in steps))
        except Exception as error:
            last_message = error
        for queue in self._queues:
            await queue.put(last_message)

    async def _serve(self, messages: Iterator[list[bytes]]) -> None:
        while True:
            by_rank = await asyncio.to_thread(next, messages, None)
            if by_rank is None:
                return
            for queue, message in zip(self._queues, by_rank, strict=True):
                await queue.put(message)

    def start_tokenizers(self, spec: LoaderSpec) -> Encode:
        return Tokenizers(spec).map

    async def next(self, rank: int) -> Message:
        return await self._queues[rank].get()


def _messages(steps: Iterable[list[RankBatch]]) -> Iterator[list[bytes]]:
    """Each item has one message for each rank. The steps before an error are still served."""
    group: list[list[RankBatch]] = []
    tokens = 0
    try:
        for by_rank in steps:
            group.append(by_rank)
            tokens += by_rank[0].info.tokens
            if len(group) == _MESSAGE_STEPS or tokens >= _MESSAGE_TOKENS * len(by_rank):
                yield _pickle_by_rank(group)
                group = []
                tokens = 0
    except Exception:
        if group:
            yield _pickle_by_rank(group)
        raise
    if group:
        yield _pickle_by_rank(group)


def _pickle_by_rank(steps: list[list[RankBatch]]) -> list[bytes]:
    """Ray's own serialization is at least twice as slow on many small arrays, and would block the event loop."""
    return [pickle.dumps(batches, pickle.HIGHEST_PROTOCOL) for batches in zip(*steps, strict=True)]


def start_coordinator(ranks: int, kind: type[Coordinator] = Coordinator) -> Any:
    """Returns the actor's handle, whose `run` starts the work.

    The coordinator and its tokenizers live as long as the process that calls this.
    """
    actor_class = ray.remote(kind).options(
        # One call of `next` for each rank, and `run`.
        max_concurrency=ranks + 1,
        scheduling_strategy="DEFAULT",
        enable_task_events=False,
        runtime_env={"env_vars": _COORDINATOR_ENVIRONMENT},
        **beside_this_process(),
    )
    return actor_class.remote(ranks)


def receive(coordinator: Any, rank: int) -> Iterator[RankBatch]:
    """A rank's batches. The next message is fetched while this one is trained on."""

    def fetch() -> Message:
        return ray.get(coordinator.next.remote(rank))

    fetcher = ThreadPoolExecutor(1)
    message = fetcher.submit(fetch).result()
    while isinstance(message, bytes):
        upcoming = fetcher.submit(fetch)
        yield from pickle.loads(message)
        message = upcoming.result()
    if message is not None:
        raise message
