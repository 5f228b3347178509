"""Fills in the settings that fix a run's steps, so that they give the same ones on any hardware."""

from __future__ import annotations

import math

from rayft.config import PER_DEVICE, Config
from rayft.data.startup import DataSize
from rayft.errors import InputError


def resolve_steps(config: Config, max_length: int, workers: int) -> Config:
    batch = config.global_batch_size or 32
    if config.per_device_train_batch_size or config.gradient_accumulation_steps:
        per_device, accumulation = config.per_device_train_batch_size or 1, config.gradient_accumulation_steps or 1
        workers = max(1, workers // (config.sequence_parallel_size or 1))
        batch = per_device * accumulation * workers
        if config.global_batch_size not in (None, batch):
            raise InputError(
                f"global_batch_size is {config.global_batch_size}, but {per_device} per device x {accumulation} "
                f"accumulation steps x {workers} data-parallel workers is {batch}. Give one or the other."
            )
    rate = config.learning_rate or (1e-4 if config.train_type == "lora" else 1e-5)
    update = {"max_length": max_length, "global_batch_size": batch, "learning_rate": rate}
    return config.model_copy(update=update | dict.fromkeys(PER_DEVICE))


def estimate_steps(config: Config, data: DataSize) -> int:
    assert config.global_batch_size and config.max_length
    batches = (data.tokens / config.max_length if config.packing else data.examples) / config.global_batch_size
    whole, part = divmod(config.num_train_epochs, 1)
    return config.max_steps or int(whole) * math.ceil(batches - 1e-9) + math.ceil(part * batches - 1e-9)
