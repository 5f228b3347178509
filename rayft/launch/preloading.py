"""What a process of the private Ray imports before it has work. Every one of them imports this file."""

from __future__ import annotations

import gc
import os
from importlib import import_module

WORKER_MARK = {"RAYFT_WORKER": "1"}
# Names a file that exists while the driver imports. Processes that start later have work at once.
WARMING = "RAYFT_WARMING"


def import_quickly(*modules: str) -> None:
    """The garbage collector would search the growing heap again and again, and find nothing."""
    gc.disable()
    try:
        for module in modules:
            import_module(module)
    finally:
        gc.freeze()
        gc.enable()


def preload() -> None:
    if os.path.exists(os.environ[WARMING]):
        is_worker = WORKER_MARK.keys() <= os.environ.keys()
        import_quickly(*("rayft.launch.worker", "rayft.loop.worker") if is_worker else ("rayft.launch.trainer",))
