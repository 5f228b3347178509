"""Checks and plans a job before any weight is loaded."""

from __future__ import annotations

import os
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from rayft.config import Config
from rayft.data.startup import DataSize
from rayft.errors import InputError
from rayft.model.outline import ModelOutline
from rayft.plan.accelerators import Hardware
from rayft.plan.choice import Plan, choose_plan


def check_installed(config: Config) -> None:
    if os.path.isdir(config.model):
        folder = Path(config.model)
        if not any(folder.glob("*.safetensors")) and not any(folder.glob("pytorch_model*.bin")):
            raise InputError(f"There are no weights in {config.model}: it has no .safetensors file.")
    if config.quant_bits and not find_spec("bitsandbytes"):
        raise InputError("quant_bits needs bitsandbytes. In rayft's folder, run: pip install '.[qlora]'")


def plan_for(config: Config, outline: ModelOutline, hardware: Hardware, data: DataSize | None = None) -> Plan:
    has_deepspeed = find_spec("deepspeed") is not None
    plan = choose_plan(config, outline.shape, hardware, outline.max_length, has_deepspeed, data)
    notes = [f"Off the fast path: {note}." for note in outline.capabilities.notes]
    return replace(plan, reasons=[*plan.reasons, *outline.notes], warnings=plan.warnings + notes)
