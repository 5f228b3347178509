"""The Ray Data pool of tokenizer actors.

One Dataset serves a whole run. Its source is a queue of windows, filled only a little ahead of their use: Ray Data's
own back-pressure counts bytes, so it would tokenize gigabytes ahead, on cores that training needs.
"""

from __future__ import annotations

import inspect
import logging
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa
import ray.data
from ray.data.block import BlockMetadata
from ray.util.queue import Empty, Queue

from rayft.data import blocks
from rayft.data.driver_link import DriverLink
from rayft.data.fetching import fetched
from rayft.data.placement import PoolSize, avoiding, beside_this_process
from rayft.data.row_rules import RowRules, TokenizerSpec
from rayft.data.tokenization import EncodedWindow, Encoder
from rayft.data.windows import Span, Window, collect_garbage_rarely
from rayft.errors import Fault, InputError, TrainingError, first_line

logger = logging.getLogger(__name__)

_ATTEMPTS = 3
# Windows submitted ahead of their use, for each actor: at first, and at most.
_FIRST_LOOKAHEAD = 2
_MAX_LOOKAHEAD = 3
_CHUNKS_NAMED = 3
# The queue's first item. A read task that does not find it is a retry.
_START = "start"
_START_SECONDS = 30
_EMPTY_WINDOW = Window(span=Span(epoch=0, number=0, start=0, end=0), chunks=[], shuffle_seed=None, split=None)


class _WindowsLost(RuntimeError):
    """The read task died. Ray retries it, but the windows that it had taken from the queue are gone."""


def _take_start_mark(queue: Queue) -> None:
    with suppress(Empty):
        if queue.get_nowait() == _START:
            return
    raise _WindowsLost


class _QueuedItems(ray.data.Datasource):
    """One read task, which passes on the queue's items until it gets None."""

    def __init__(self, queue: Queue, as_table: Callable[[Any], pa.Table]) -> None:
        super().__init__()
        self.queue = queue
        self.as_table = as_table

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[ray.data.ReadTask]:
        queue = self.queue
        as_table = self.as_table

        def read() -> Iterator[pa.Table]:
            _take_start_mark(queue)
            for item in iter(queue.get, None):
                yield as_table(item)

        unknown_size = BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None)
        return [ray.data.ReadTask(read, unknown_size)]


def open_queue() -> Queue:
    queue = Queue(actor_options=beside_this_process())
    queue.put(_START)
    return queue


def queued_dataset(queue: Queue, as_table: Callable[[Any], pa.Table]) -> ray.data.Dataset:
    dataset = ray.data.read_datasource(_QueuedItems(queue, as_table), override_num_blocks=1, **beside_this_process())
    dataset.context.enable_progress_bars = False
    return dataset


class Tokenize:
    """A tokenizer actor. It gets one window, and returns that window's rows."""

    def __init__(self, tokenizer_spec: ray.ObjectRef, rules: RowRules, link: ray.ObjectRef) -> None:
        collect_garbage_rarely()
        ray.get(link).adopt()
        self.encoder = Encoder(ray.get(tokenizer_spec), rules)

    def __call__(self, table: pa.Table) -> pa.Table:
        window = blocks.table_to_window(table)
        try:
            rows = list(self.encoder.encode(window.read(), window.split))
        except InputError as error:
            # Raising would end the Dataset, and lose the windows before this one that are still being tokenized.
            return blocks.error_to_table(f"{error}\nThat was on the node {socket.gethostname()}.")
        return blocks.rows_to_table(rows)


def _build_dataset(
    queue: Queue, tokenizer_spec: TokenizerSpec, rules: RowRules, size: PoolSize, link: DriverLink
) -> ray.data.Dataset:
    windows = queued_dataset(queue, blocks.window_to_table)
    windows.context.execution_options.preserve_order = True
    windows.context.target_max_block_size = blocks.BLOCK_BYTES
    return windows.map_batches(
        Tokenize,
        fn_constructor_args=(ray.put(tokenizer_spec), rules, ray.put(link)),
        batch_size=1,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(min_size=size.least, max_size=size.most),
        num_cpus=size.cpus_each,
        label_selector=avoiding(size.avoided_nodes) or None,
        runtime_env={"env_vars": {"TOKENIZERS_PARALLELISM": "false"}},
        **retry_limit(),
    )


def retry_limit() -> dict[str, int]:
    """Ray 2.64 may no longer take it. A window that kills every tokenizer is then retried until `stall_minutes`."""
    parameters = inspect.signature(ray.data.Dataset.map_batches).parameters
    if "ray_remote_args" in parameters or "max_task_retries" in parameters:
        return {"max_task_retries": _ATTEMPTS - 1}
    logger.warning("Ray %s has no limit on a tokenizer's retries.", ray.__version__)
    return {}


class _Pending(NamedTuple):
    window: Window
    future: Future[EncodedWindow]


class TokenizerPool:
    def __init__(
        self, tokenizer_spec: TokenizerSpec, rules: RowRules, size: PoolSize, link: DriverLink | None = None
    ) -> None:
        self._tokenizer_spec = tokenizer_spec
        self._rules = rules
        self._size = size
        self._queue = open_queue()
        # In the order of the queue, which is also the order of the results.
        self._pending: deque[_Pending] = deque()
        self._lock = threading.Lock()
        self._error: Exception | None = None
        self._closing = False
        self._dataset = _build_dataset(self._queue, tokenizer_spec, rules, size, link or DriverLink())
        self._collector = threading.Thread(target=self._collect, daemon=True)
        self._collector.start()
        # It comes back once there is a tokenizer.
        self._first_answer = self._submit(_EMPTY_WINDOW)
        self._expected_at = time.monotonic() + _START_SECONDS

    def map(self, windows: Iterable[Window]) -> Iterator[EncodedWindow]:
        """The windows, encoded, in order. It looks further ahead whenever it has to wait, which grows the pool."""
        windows = fetched(windows)
        yield from self._encode_here_until_started(windows)
        lookahead = _FIRST_LOOKAHEAD * self._size.least
        max_lookahead = _MAX_LOOKAHEAD * self._size.most + 1
        futures: deque[Future[EncodedWindow]] = deque()
        while True:
            for window in islice(windows, lookahead - len(futures)):
                futures.append(self._submit(window))
            if not futures:
                return
            if not futures[0].done():
                lookahead = min(lookahead + 1 + lookahead // 4, max_lookahead)
            yield futures.popleft().result()

    def _encode_here_until_started(self, windows: Iterator[Window]) -> Iterator[EncodedWindow]:
        """Other jobs may hold every CPU, and may themselves be waiting for one that this run's workers hold."""
        wait([self._first_answer], timeout=max(0, self._expected_at - time.monotonic()))
        while not self._first_answer.done():
            window = next(windows, None)
            if window is None:
                return
            yield from self._own_encoder.map([window])

    @cached_property
    def _own_encoder(self) -> Encoder:
        logger.warning("No tokenizer has started yet, so this process tokenizes until one does.")
        return Encoder(self._tokenizer_spec, self._rules)

    def close(self) -> None:
        self._closing = True
        self._queue.put(None)
        if self._first_answer.done():
            self._collector.join()
        self._queue.shutdown(force=True)

    def stats(self) -> str:
        """Ray Data's statistics. They are complete after `close`."""
        return self._dataset.stats()

    def _submit(self, window: Window) -> Future[EncodedWindow]:
        future: Future[EncodedWindow] = Future()
        with self._lock:
            if self._error:
                future.set_exception(self._error)
                return future
            self._pending.append(_Pending(window=window, future=future))
            self._queue.put(window)
        return future

    def _collect(self) -> None:
        try:
            results = self._dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0)
            for table in blocks.whole_windows(results):
                self._finish_oldest(table)
            # Ray ignores an error of a retry that comes in place of a block that it already has. The Dataset just ends.
            if not self._closing:
                raise _WindowsLost
        except Exception as error:
            logger.exception("The tokenizer pool failed.")
            with self._lock:
                self._error = self._explain(error)
                for pending in self._pending:
                    pending.future.set_exception(self._error)

    def _finish_oldest(self, table: pa.Table) -> None:
        window, future = self._pending[0]
        try:
            future.set_result(EncodedWindow(span=window.span, rows=blocks.table_to_rows(table)))
        except InputError as error:
            future.set_exception(error)
        # Only now, so that any other error still reaches this future.
        self._pending.popleft()

    def _explain(self, error: Exception) -> Exception:
        if isinstance(error, ray.exceptions.RayActorError) and self._pending:
            chunks = self._pending[0].window.chunks
            names = "; ".join(str(chunk) for chunk in chunks[:_CHUNKS_NAMED])
            if len(chunks) > _CHUNKS_NAMED:
                names += f"; and {len(chunks) - _CHUNKS_NAMED} more"
            return TrainingError(f"A tokenizer died {_ATTEMPTS} times, probably for lack of memory, at: {names}.")
        if isinstance(error, _WindowsLost) or isinstance(error.__cause__, _WindowsLost):
            return Fault("The tokenizers' read task died.")
        if isinstance(error, ray.exceptions.UserCodeException):
            return TrainingError(f"Tokenizing failed: {error}")
        return Fault(f"The tokenizers failed: {first_line(getattr(error, 'cause', error))}")
