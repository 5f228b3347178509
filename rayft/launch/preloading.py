"""What a process of the private Ray imports before it has work. Every one of them imports this file."""

from __future__ import annotations

import gc
import os
from importlib import import_module

# What Ray Train adds to the environment of all its actors.
TRAIN_MARK = {"RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0", "RAY_WARN_BLOCKING_GET_INSIDE_ASYNC": "0"}
_WORKER_MARK = "RAYFT_WORKER"
# Names a file that exists while the driver imports. Later, the feed and the tokenizers inherit the worker's mark.
WARMING = "RAYFT_WARMING"


def worker_variables(on_cpu: bool) -> dict[str, str]:
    """Huge pages spare tensors on the CPU most page faults. glibc reads this only as a process starts."""
    tunables = {"GLIBC_TUNABLES": os.environ.get("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")}
    return {_WORKER_MARK: "1"} | (tunables if on_cpu else {})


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
    if _WORKER_MARK in os.environ:
        if os.path.exists(os.environ[WARMING]):
            import_quickly("rayft.launch.worker", "rayft.loop.worker")
    elif TRAIN_MARK.keys() <= os.environ.keys():
        import_quickly("rayft.launch.controller")
