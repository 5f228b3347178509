"""Starting Ray and importing torch each take seconds. This does both at the same time."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from rayft.cluster.connection import find_head, running_head
from rayft.cluster.environment import paused_garbage_collection
from rayft.config import Config
from rayft.report.logs import captured_output


@contextmanager
def head_start(config: Config) -> Iterator[None]:
    """Starts the private Ray, if the run needs one. Enter this before anything imports torch."""
    if find_head(config.address) != "local":
        yield
        return
    with running_head(), captured_output():
        with paused_garbage_collection():
            import rayft.cluster.launcher  # noqa: F401 (it imports torch, transformers and Ray Train)
        yield
