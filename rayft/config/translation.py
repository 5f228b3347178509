"""Turns other trainers' settings and files into rayft's settings."""

from __future__ import annotations

import json
import re
import sys
from pathlib import Path
from typing import Any

from rayft.config.aliases import ALIASES, WITHOUT_EFFECT
from rayft.config.recipe import read_recipe
from rayft.errors import InputError, first_line, printable

_SHARDING = {"FULL_SHARD": "fsdp", "1": "fsdp", "SHARD_GRAD_OP": "zero2", "2": "zero2", "NO_SHARD": "ddp", "3": "ddp"}


def note(text: str) -> None:
    print(printable(f"note: {text}"), file=sys.stderr)


def translate(given: dict[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    origins: dict[str, str] = {}
    defaults: dict[str, Any] = {}
    for name, value in given.items():
        if name in WITHOUT_EFFECT:
            note(f"{name} has no effect: {WITHOUT_EFFECT[name]}.")
        elif name == "fsdp_config":
            defaults = _from_accelerate(str(value))
        else:
            for ours, meaning in _meanings(name, value, given).items():
                if settings.setdefault(ours, meaning) != meaning:
                    raise InputError(f"{origins[ours]} and {name} both set {ours}. Keep one.")
                origins[ours] = name
    return defaults | settings


def _is_true(name: str, value: Any) -> bool:
    if (text := str(value).lower()) not in ("true", "false"):
        raise InputError(f"{name} takes true or false (got {value!r}).")
    return text == "true"


def _meanings(name: str, value: Any, given: dict[str, Any]) -> dict[str, Any]:
    if name == "deepspeed":
        return _from_deepspeed(str(value))
    if name in ("bf16", "fp16"):
        return {"torch_dtype": name} if _is_true(name, value) else {}
    if name == "eval_strategy":
        if value not in ("no", "steps", "epoch") or (value != "steps" and "eval_steps" in given):
            raise InputError("Leave eval_strategy out. Validation data is evaluated every eval_steps, or every epoch.")
        note("eval_strategy has no effect: validation data, if given, is evaluated every eval_steps or every epoch.")
        return {}
    if name == "lora_target":
        names = re.split(r"[,\s]+", value if isinstance(value, str) else " ".join(map(str, value)))
        return {"target_modules": ["all-linear"] if names == ["all"] else names}
    return {ALIASES.get(name, name): value}


def _from_deepspeed(value: str) -> dict[str, Any]:
    if preset := re.fullmatch(r"zero([0-3])(_offload)?", value):
        stage, offload = int(preset[1]), bool(preset[2])
    else:
        try:
            zero = json.loads(Path(value).read_bytes()).get("zero_optimization", {})
            devices = [zero.get(part, {}).get("device", "none") for part in ("offload_optimizer", "offload_param")]
            stage, offload = int(zero.get("stage", 0)), devices != ["none", "none"]
        except (OSError, ValueError, AttributeError, TypeError) as error:
            problem = first_line(error)
            raise InputError(f"deepspeed takes zero0 to zero3, zero2_offload, or a JSON file: {problem}") from None
        note(f"Of {value}, only the ZeRO stage and offloading are used.")
    return {"strategy": f"zero{stage}" if stage else "ddp"} | ({"offload": True} if offload else {})


def _from_accelerate(path: str) -> dict[str, Any]:
    """Flags beat this file. It may be YAML or JSON, and whole or only its `fsdp_config`."""
    whole = read_recipe(path)
    fsdp = whole.get("fsdp_config", whole)
    if str(whole.get("distributed_type", "FSDP")).upper() != "FSDP" or not isinstance(fsdp, dict):
        raise InputError(f"{path} is no Accelerate file for FSDP. Use --strategy.")
    sharding = str(fsdp.get("fsdp_sharding_strategy", "FULL_SHARD")).upper()
    if sharding not in _SHARDING:
        raise InputError(f"{path}: rayft has no {sharding}. Use {', '.join(list(_SHARDING)[::2])}.")
    settings: dict[str, Any] = {"strategy": _SHARDING[sharding]}
    if "fsdp_offload_params" in fsdp:
        settings["offload"] = _is_true("fsdp_offload_params", fsdp["fsdp_offload_params"])
    if "mixed_precision" in whole:
        settings["torch_dtype"] = "float32" if whole["mixed_precision"] == "no" else whole["mixed_precision"]
    if "num_processes" in whole:
        settings["num_workers"] = whole["num_processes"]
    note(f"Of {path}, only sharding, offloading, precision and num_processes are used.")
    return settings
