"""Checks the plan against the real devices, before the first step. All ranks come to the same result."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from rayft.engine.collectives import first_problem, from_all_ranks
from rayft.engine.zero import import_deepspeed
from rayft.errors import InputError, first_line
from rayft.events import Emit, Notice
from rayft.model.attention import varlen_mismatch
from rayft.model.kernels import kernels_to_try
from rayft.model.mixers import missing_kernels
from rayft.model.packed_model import PackedModel, decoder_layers
from rayft.plan.accelerators import MAX_HEAD_SIZE
from rayft.trainer.job import Job

# The parameters of glibc's mallopt, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3


@dataclass(frozen=True)
class Attention:
    """What passed its checks on every rank."""

    # The variable-length kernel. None means SDPA for each sequence, or the model's own attention.
    kernel: str | None
    # As plan.json has it.
    name: str
    can_share_prefixes: bool


def tune_allocator(keep_freed_memory: bool) -> None:
    """Whether glibc keeps the memory of freed tensors, which is faster, or returns it, which sharding is there for."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None
    if mallopt is None:
        return
    if keep_freed_memory:
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        # A thread's heaps have 64 MiB each, and one that is empty is given back unless the padding needs it.
        mallopt(_M_TOP_PAD, 64 << 20)
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
    else:
        mallopt(_M_TRIM_THRESHOLD, 1 << 20)
        mallopt(_M_TOP_PAD, 128 << 10)
        mallopt(_M_MMAP_THRESHOLD, 1 << 20)


def check_precision(device: torch.device, dtype: torch.dtype) -> None:
    needs_bf16 = device.type == "cuda" and dtype == torch.bfloat16
    if needs_bf16 and not torch.cuda.is_bf16_supported(including_emulation=False):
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
    problem = first_problem(problem)
    if not problem:
        return strategy
    if not may_fall_back:
        raise InputError(f"DeepSpeed cannot be loaded on the workers ({problem}). Use --strategy fsdp.")
    emit(Notice(f"DeepSpeed cannot be loaded on the workers ({problem}), so FSDP takes the place of {strategy}."))
    return "fsdp"


def warn_of_missing_kernels(model: PackedModel, emit: Emit) -> None:
    """The makers' kernels run only on GPUs. transformers uses them wherever they are installed."""
    if model.device.type != "cuda":
        return
    missing = first_problem(" ".join(missing_kernels(decoder_layers(model.lm))) or None)
    if missing and dist.get_rank() == 0:
        slower = "Some layers run in plain PyTorch, which is right, but slower and needs more memory."
        emit(Notice(f"{slower} For their makers' kernels, run on every node: pip install {missing}"))


def agree_on_attention(job: Job, device: torch.device, emit: Emit) -> Attention:
    capabilities = job.outline.capabilities
    if not capabilities.padding_free:
        return Attention(kernel=None, name=capabilities.attention, can_share_prefixes=False)
    head_sizes = job.outline.shape.head_sizes
    if job.other:
        head_sizes = tuple(sorted({*head_sizes, *job.other.outline.shape.head_sizes}))
    kernel = agree_on_kernel(job.accelerator.attention, head_sizes, device, job.dtype, emit)
    wants_sharing = job.config.share_prefixes and capabilities.separable
    can_share = wants_sharing and agree_on_sharing(kernel, head_sizes, device, job.dtype, emit)
    return Attention(kernel=kernel, name=kernel or "sdpa", can_share_prefixes=can_share)


def agree_on_kernel(
    family: str, head_sizes: Sequence[int], device: torch.device, dtype: torch.dtype, emit: Emit
) -> str | None:
    """The fastest variable-length kernel that is right at every head size of the model. None means SDPA."""
    if dtype == torch.float32 or min(head_sizes) > MAX_HEAD_SIZE:
        return None
    # A kernel that is installed on only some nodes is not used.
    offers = from_all_ranks(kernels_to_try(family, device))
    kernels = [kernel for kernel in offers[0] if all(kernel in offer for offer in offers)]
    for kernel in kernels:
        problem = _attention_problem(kernel, head_sizes, device, dtype, sharing=False)
        if not problem:
            return kernel
        if kernel == kernels[-1]:
            emit(Notice(f"SDPA runs per example, not the variable-length kernel: {problem}."))
        else:
            emit(Notice(f"FlashAttention-3 is not used: {problem}."))
    return None


def agree_on_sharing(
    kernel: str | None, head_sizes: Sequence[int], device: torch.device, dtype: torch.dtype, emit: Emit
) -> bool:
    """Kernels differ in where they put the causal line when there are fewer queries than keys."""
    if kernel is None and device.type == "cpu":
        return True
    problem = _attention_problem(kernel, head_sizes, device, dtype, sharing=True)
    if problem:
        emit(Notice(f"Prefixes are not shared, since the device's attention fails the check for that: {problem}."))
    return not problem


def _attention_problem(
    kernel: str | None, head_sizes: Sequence[int], device: torch.device, dtype: torch.dtype, sharing: bool
) -> str | None:
    problems = (varlen_mismatch(kernel, device, dtype, size, sharing) for size in head_sizes)
    return first_problem(next(filter(None, problems), None))
