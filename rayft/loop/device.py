"""Checks the plan against the real devices, before the first step. All ranks come to the same verdict."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.distributed as dist

from rayft.data.examples import Example, MicroBatch
from rayft.engine.base import Engine
from rayft.engine.zero import import_deepspeed
from rayft.errors import InputError, TrainingError, first_line
from rayft.loop.events import Emit, Notice
from rayft.loop.ranks import first_problem
from rayft.model.attention import varlen_mismatch
from rayft.model.kernels import KERNELS
from rayft.plan.memory import SHARDS_WEIGHTS

if TYPE_CHECKING:
    from rayft.config import Config


def tune_allocator(keep: bool) -> None:
    """Whether glibc keeps the memory of freed tensors, which is faster, or returns it, which sharding is there for."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        mallopt(trim_threshold, 2**31 - 1 if keep else 1 << 20)
        # A thread's heaps have 64 MiB each, and one that is empty is given back unless the padding needs it.
        mallopt(top_pad, 64 << 20 if keep else 128 << 10)
        mallopt(mmap_threshold, 32 << 20 if keep else 1 << 20)


def check_precision(device: torch.device, dtype: torch.dtype) -> None:
    if device.type == "cuda" and dtype == torch.bfloat16 and not torch.cuda.is_bf16_supported(False):
        raise InputError(f"The {torch.cuda.get_device_name(device)} has no bfloat16. Use --torch_dtype float16.")


def agree_on_strategy(strategy: str, may_fall_back: bool, device: torch.device, emit: Emit) -> str:
    """DeepSpeed may be installed and still fail to load, as it does without a CUDA toolkit."""
    if not strategy.startswith("zero"):
        return strategy
    problem = None
    try:
        import_deepspeed(device)
    except Exception as error:  # It runs its builders' checks, which raise errors of their own.
        problem = first_line(error)
    if not (problem := first_problem(problem)):
        return strategy
    if not may_fall_back:
        raise InputError(f"DeepSpeed cannot be loaded on the workers ({problem}). Use --strategy fsdp.")
    emit(Notice(f"DeepSpeed cannot be loaded on the workers ({problem}), so FSDP takes the place of {strategy}."))
    return "fsdp"


def agree_on_kernel(kernel: str, head_size: int, device: torch.device, dtype: torch.dtype, emit: Emit) -> str | None:
    if kernel not in KERNELS or dtype == torch.float32:
        return None
    if problem := first_problem(varlen_mismatch(kernel, device, dtype, head_size)):
        emit(Notice(f"SDPA runs per example, not the variable-length kernel: {problem}."))
    return None if problem else kernel


def agree_on_sharing(kernel: str | None, head_size: int, device: torch.device, dtype: torch.dtype, emit: Emit) -> bool:
    """Kernels differ in where they put the causal line when there are fewer queries than keys."""
    if kernel is None and device.type == "cpu":
        return True
    if problem := first_problem(varlen_mismatch(kernel, device, dtype, head_size, sharing=True)):
        emit(Notice(f"Prefixes are not shared, since the device's attention fails the check for that: {problem}."))
    return not problem


def rehearse(engine: Engine, config: Config, flat: bool, vocabulary: int) -> None:
    """Runs the largest micro-batch that there can be, all labels, with a weight of zero."""
    assert config.max_length and config.micro_batch_tokens
    tokens = max(config.max_length, config.micro_batch_tokens if flat else 0)
    ids = np.random.default_rng(0).integers(vocabulary, size=tokens, dtype=np.int32)
    parts = np.split(ids, range(config.max_length, tokens, config.max_length))
    batch = MicroBatch.join([Example(part, np.arange(len(part)) > 0) for part in parts])
    # Twice, because only the second meets the gradients of the one before.
    for _ in range(2):
        engine.backward(batch, 0.0, last=False)


@contextmanager
def advising_on_memory(config: Config) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        tokens, length = config.micro_batch_tokens or 0, config.max_length or 0
        remedies = {
            f"--micro_batch_tokens {max(length, tokens // 2)}": tokens > length,
            "--gradient_checkpointing true": not config.gradient_checkpointing,
            "--strategy zero3 or fsdp": config.strategy not in SHARDS_WEIGHTS and dist.get_world_size() > 1,
            "--sequence_parallel_size 2": config.sequence_parallel_size == 1 and dist.get_world_size() % 2 == 0,
            f"--max_length {length // 2}": True,
        }
        advice = "; ".join(remedy for remedy, helps in remedies.items() if helps)
        cure = f"If no other program is using the device, try one of: {advice}."
        raise TrainingError(f"Worker {dist.get_rank()} ran out of memory: {first_line(error)}\n{cure}") from error
