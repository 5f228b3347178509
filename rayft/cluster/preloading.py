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

# Huge pages spare tensors on the CPU most page faults.
_ON_CPUS = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
_ON_DEVICES = {
    # Every micro-batch has another length, which would fragment segments of a fixed size.
    "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
    "PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True",
    # HCCL has limits of its own, in seconds. The first is the most that it takes, and the second just under torch's.
    "HCCL_CONNECT_TIMEOUT": "7200",
    "HCCL_EXEC_TIMEOUT": "14340",
}


def worker_variables(on_cpu: bool) -> dict[str, str]:
    """Libraries read these as a process starts. A value in the driver's environment takes the place of rayft's."""
    defaults = dict(_ON_CPUS if on_cpu else _ON_DEVICES)
    if not on_cpu and "PYTORCH_ALLOC_CONF" in os.environ:
        # torch's newer name for the same setting.
        defaults["PYTORCH_CUDA_ALLOC_CONF"] = os.environ["PYTORCH_ALLOC_CONF"]
    return {_WORKER_MARK: "1"} | {name: os.environ.get(name, value) for name, value in defaults.items()}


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
            import_quickly("rayft.cluster.worker", "rayft.trainer.worker")
    elif TRAIN_MARK.keys() <= os.environ.keys():
        import_quickly("rayft.cluster.controller")
