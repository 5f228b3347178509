"""The actors that run the processor for one rank. Their results go through Ray's object store to that rank alone."""

from __future__ import annotations

import time
from collections import deque
from copy import deepcopy
from typing import Any

import ray

from rayft.data.driver_link import DriverLink
from rayft.data.examples import ImageFile
from rayft.data.images.processor import ProcessedImages, Processor, ProcessorSpec
from rayft.data.placement import PoolSize, avoiding

# For each actor, so that it does not idle between two.
_CALLS_IN_FLIGHT = 2
# The pool grows while it is busy for more than this part of the time.
_MOST_BUSY = 0.5


class _ImageActor:
    def __init__(self, spec: ProcessorSpec, link: DriverLink) -> None:
        link.adopt()
        self._processor = Processor(spec)

    def load(self) -> None:
        assert self._processor.stock

    def process(self, files: tuple[ImageFile, ...]) -> ProcessedImages:
        return self._processor.process(files)


class ImageActors:
    """Nothing waits for an actor to start, since the cluster may have no CPU free. The rank then does the work."""

    def __init__(self, spec: ProcessorSpec, link: DriverLink, size: PoolSize) -> None:
        self._size = size
        self._arguments = (ray.put(spec), link)
        self._actor_class = ray.remote(_ImageActor).options(
            num_cpus=size.cpus_each,
            scheduling_strategy="DEFAULT",
            label_selector=avoiding(size.avoided_nodes) or None,
            enable_task_events=False,
            runtime_env={"env_vars": {"TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1"}},
        )
        self._starting: dict[ray.ObjectRef, Any] = {}
        self._ready: list[Any] = []
        self._last_ended = time.monotonic()
        for _ in range(size.least):
            self._start_one()

    def __call__(self, jobs: list[tuple[ImageFile, ...]], room: int) -> list[ProcessedImages | None]:
        """None for a job that found no actor, or that failed. The rank then meets any error of the data itself."""
        started = time.monotonic()
        self._take_started()
        results: list[ProcessedImages | None] = [None] * len(jobs)
        waiting = deque(enumerate(jobs))
        free = self._ready * _CALLS_IN_FLIGHT
        running: dict[ray.ObjectRef, tuple[int, Any]] = {}
        while running or (waiting and free and room > 0):
            while waiting and free and room > 0:
                index, files = waiting.popleft()
                actor = free.pop()
                running[actor.process.remote(files)] = (index, actor)
            [done], _ = ray.wait(list(running))
            index, actor = running.pop(done)
            try:
                # A copy, so that two steps' pixels do not fill Ray's object store.
                processed = deepcopy(ray.get(done))
            except ray.exceptions.RayError:
                self._ready = [other for other in self._ready if other is not actor]
                continue
            results[index] = processed
            room -= processed.pixel_bytes
            free.append(actor)
        self._grow(busy_since=started)
        return results

    def _start_one(self) -> None:
        actor = self._actor_class.remote(*self._arguments)
        self._starting[actor.load.remote()] = actor

    def _take_started(self) -> None:
        loaded, _ = ray.wait(list(self._starting), num_returns=len(self._starting) or 1, timeout=0)
        for reference in loaded:
            # One that has failed to start fails its first job too, and is dropped then.
            self._ready.append(self._starting.pop(reference))

    def _grow(self, busy_since: float) -> None:
        ended = time.monotonic()
        is_busy = ended - busy_since > _MOST_BUSY * (ended - self._last_ended)
        self._last_ended = ended
        wanted = self._size.most if is_busy else self._size.least
        if not self._starting and len(self._ready) < wanted:
            self._start_one()
