"""The Ray Data pool of tokenizer actors.

One Dataset serves a whole run. Its source is a queue of windows, filled only a little ahead of their use: Ray Data's
own back-pressure counts bytes, so it would tokenize gigabytes ahead, on cores that training needs.
"""

from __future__ import annotations

import pickle
import socket
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from itertools import islice
from typing import Any

import pyarrow as pa
import ray.data
from ray.data._internal.execution.node_trackers.actor_location import get_or_create_actor_location_tracker
from ray.data._internal.stats import get_or_create_stats_actor
from ray.data.block import BlockMetadata
from ray.util.queue import Queue

from rayft.credentials import Credentials
from rayft.data.placement import PoolSize, beside_this_process
from rayft.data.tokenization import EncodedWindow, Encoder, RowRules, TokenizerSpec
from rayft.data.windows import Window
from rayft.errors import Fault, InputError, TrainingError, first_line

_ATTEMPTS = 3


def start_bookkeepers() -> None:
    """Ray Data's helpers live for ever on the node that first asks for them. The feed's could never be given back."""
    get_or_create_stats_actor()
    get_or_create_actor_location_tracker()


def _block(value: object) -> pa.Table:
    return pa.table({"pickled": pa.array([pickle.dumps(value, pickle.HIGHEST_PROTOCOL)], pa.large_binary())})


def _value(block: pa.Table) -> Any:
    return pickle.loads(block["pickled"][0].as_buffer())


class _QueuedWindows(ray.data.Datasource):
    def __init__(self, queue: Queue) -> None:
        super().__init__()
        self.queue = queue

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[ray.data.ReadTask]:
        queue, unknown = self.queue, BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None)
        return [ray.data.ReadTask(lambda: map(_block, iter(queue.get, None)), unknown)]


class Tokenize:
    def __init__(self, tokenizer_spec: ray.ObjectRef, rules: RowRules, credentials: ray.ObjectRef) -> None:
        ray.get(credentials).adopt()
        self.encoder = Encoder(ray.get(tokenizer_spec), rules)

    def __call__(self, block: pa.Table) -> pa.Table:
        try:
            return _block(next(self.encoder.map([_value(block)])))
        except InputError as error:
            return _block(InputError(f"{error}\nThat was on the node {socket.gethostname()}."))


class TokenizerPool:
    def __init__(self, tokenizer_spec: TokenizerSpec, rules: RowRules, size: PoolSize) -> None:
        self._size = size
        self._queue = Queue(actor_options=beside_this_process())
        self._pending: deque[tuple[Window, Future[EncodedWindow]]] = deque()
        self._lock = threading.Lock()
        self._error: Exception | None = None

        # A retry of the read task could not get back the windows that it had taken from the queue.
        dataset = ray.data.read_datasource(
            _QueuedWindows(self._queue), override_num_blocks=1, max_retries=0, **beside_this_process()
        )
        dataset.context.execution_options.preserve_order = True
        dataset.context.target_max_block_size = 1  # Each window moves on at once, as a block of its own.
        dataset.context.enable_progress_bars = False
        dataset = dataset.map_batches(
            Tokenize,
            fn_constructor_args=(ray.put(tokenizer_spec), rules, ray.put(Credentials.here())),
            batch_size=1,
            batch_format="pyarrow",
            compute=ray.data.ActorPoolStrategy(min_size=size.least, max_size=size.most),
            num_cpus=size.cpus_each,
            max_task_retries=_ATTEMPTS - 1,
            runtime_env={"env_vars": {"TOKENIZERS_PARALLELISM": "false"}},
        )
        self._collector = threading.Thread(target=self._collect, args=(dataset,), daemon=True)
        self._collector.start()

    def map(self, windows: Iterable[Window]) -> Iterator[EncodedWindow]:
        """The windows, encoded, in order. It looks further ahead whenever it has to wait, which grows the pool."""
        windows, ahead = iter(windows), 2 * self._size.least
        futures: deque[Future[EncodedWindow]] = deque()
        while True:
            futures.extend(map(self._submit, islice(windows, ahead - len(futures))))
            if not futures:
                return
            if not futures[0].done():
                ahead = min(ahead + 1 + ahead // 4, 3 * self._size.most + 1)
            yield futures.popleft().result()

    def close(self) -> None:
        self._queue.put(None)
        self._collector.join()
        self._queue.shutdown(force=True)

    def _submit(self, window: Window) -> Future[EncodedWindow]:
        future: Future[EncodedWindow] = Future()
        with self._lock:
            if self._error:
                future.set_exception(self._error)
                return future
            self._pending.append((window, future))
            self._queue.put(window)
        return future

    def _collect(self, dataset: ray.data.Dataset) -> None:
        try:
            for block in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
                if len(block):
                    result, future = _value(block), self._pending.popleft()[1]
                    (future.set_exception if isinstance(result, Exception) else future.set_result)(result)
        except Exception as error:
            print(error)  # To the log.
            with self._lock:
                self._error = self._explain(error)
                for _, future in self._pending:
                    future.set_exception(self._error)

    def _explain(self, error: Exception) -> Exception:
        if not isinstance(error, ray.exceptions.RayActorError) or not self._pending:
            bug = isinstance(error, ray.exceptions.UserCodeException)
            return (
                TrainingError(f"Tokenizing failed: {error}")
                if bug
                else Fault(f"The tokenizers failed: {first_line(getattr(error, 'cause', error))}")
            )
        chunks = [str(chunk) for chunk in self._pending[0][0].chunks]
        names = "; ".join(chunks[:3]) + (f"; and {len(chunks) - 3} more" if len(chunks) > 3 else "")
        return TrainingError(f"A tokenizer died {_ATTEMPTS} times, probably for lack of memory, at: {names}.")
