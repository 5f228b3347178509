"""Checks and plans a job before any weight is loaded."""

from __future__ import annotations

import os
from dataclasses import replace
from importlib.util import find_spec

from rayft import storage
from rayft.config import Config
from rayft.data.sources.streams import reading
from rayft.data.startup import DataSize
from rayft.errors import InputError
from rayft.model.outline import ModelOutline
from rayft.plan.accelerators import Hardware
from rayft.plan.choice import Plan, choose_plan
from rayft.storage.models import weight_files


def check_weights(model: str) -> None:
    is_folder = os.path.isdir(model) or storage.is_on_a_store(model)
    with reading(model):
        lacks_weights = is_folder and not weight_files(storage.children(model))
    if lacks_weights:
        raise InputError(f"There are no weights in {model}: it has no .safetensors file. Download the whole model.")


def check_installed(config: Config) -> None:
    check_weights(config.model)
    if config.needs_bitsandbytes and not find_spec("bitsandbytes"):
        name = "quant_bits" if config.quant_bits == 4 else config.optim
        raise InputError(f"{name} needs bitsandbytes. In rayft's folder, run: pip install '.[qlora]'")


def plan_for(config: Config, outline: ModelOutline, hardware: Hardware, data: DataSize | None = None) -> Plan:
    has_deepspeed = find_spec("deepspeed") is not None
    plan = choose_plan(config, outline.shape, hardware, outline.max_length, has_deepspeed, data)
    if outline.capabilities.skips_layers and plan.strategy != "ddp" and plan.num_workers > 1:
        raise InputError(
            f"{config.model} runs some layers only for examples with an image, so workers that share those layers "
            "would wait for each other for ever. Use --strategy ddp."
        )
    notes = [f"Off the fast path: {note}." for note in outline.capabilities.notes]
    return replace(plan, reasons=[*plan.reasons, *outline.notes], warnings=plan.warnings + notes)
