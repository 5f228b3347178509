"""Fills in the settings that depend on the hardware, and says why."""

from __future__ import annotations

import sys
from dataclasses import dataclass

from rayft.config import PER_DEVICE, Config
from rayft.errors import InputError


@dataclass(frozen=True)
class Plan:
    strategy: str
    torch_dtype: str
    backend: str
    num_workers: int
    gradient_checkpointing: bool
    micro_batch_tokens: int
    reasons: list[str]
    warnings: list[str]


def choose_plan(config: Config, gpus: int) -> Plan:
    workers = config.num_workers or gpus or 1
    strategy, reasons = config.strategy, []
    if strategy == "auto":
        strategy = "zero2" if gpus and workers > 1 else "ddp"
        reasons.append(f"{strategy}: the default for {'several GPUs' if strategy == 'zero2' else 'CPUs or one GPU'}.")
    if strategy.startswith("zero") and sys.platform != "linux":
        raise InputError("DeepSpeed needs Linux. Use --strategy fsdp or ddp.")
    return Plan(
        strategy=strategy,
        torch_dtype=config.torch_dtype or ("bfloat16" if gpus else "float32"),
        backend="nccl" if gpus else "gloo",
        num_workers=workers,
        gradient_checkpointing=bool(config.gradient_checkpointing),
        micro_batch_tokens=config.micro_batch_tokens or (4096 if gpus else 768),
        reasons=reasons,
        warnings=[],
    )


def resolve_steps(config: Config, max_length: int, workers: int) -> Config:
    """Fills in what fixes the steps, so that the settings give the same ones on any hardware."""
    batch = config.global_batch_size or 32
    if config.per_device_train_batch_size or config.gradient_accumulation_steps:
        per_device, accumulation = config.per_device_train_batch_size or 1, config.gradient_accumulation_steps or 1
        batch = per_device * accumulation * workers
        if config.global_batch_size not in (None, batch):
            raise InputError(
                f"global_batch_size is {config.global_batch_size}, but {per_device} per device x {accumulation} "
                f"accumulation steps x {workers} workers is {batch}. Give one or the other."
            )
    rate = config.learning_rate or (1e-4 if config.train_type == "lora" else 1e-5)
    update = {"max_length": max_length, "global_batch_size": batch, "learning_rate": rate}
    return config.model_copy(update=update | dict.fromkeys(PER_DEVICE))


def resolve(config: Config, plan: Plan, max_length: int) -> Config:
    """The settings with nothing left to choose."""
    chosen = ("strategy", "torch_dtype", "num_workers", "gradient_checkpointing", "micro_batch_tokens")
    config = resolve_steps(config, max_length, plan.num_workers)
    return config.model_copy(update={name: getattr(plan, name) for name in chosen})
