"""Reads the files of DeepSpeed and Accelerate, which say how workers share a model."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from rayft.errors import InputError, first_line
from rayft.recipes.files import load_json, read_recipe
from rayft.recipes.rules import Draft, is_true

# Accelerate names a sharding strategy by a word or by a number.
_ACCELERATE_STRATEGIES = {
    "FULL_SHARD": "fsdp",
    "1": "fsdp",
    "SHARD_GRAD_OP": "zero2",
    "2": "zero2",
    "NO_SHARD": "ddp",
    "3": "ddp",
}


def from_deepspeed(value: Any, draft: Draft) -> dict[str, Any]:
    """`value` is one of ms-swift's presets, DeepSpeed's JSON file, or the content of one."""
    preset = re.fullmatch(r"zero(?P<stage>[0-3])(?P<offload>_offload)?", str(value))
    if preset:
        stage = int(preset["stage"])
        offload = bool(preset["offload"])
    else:
        stage, offload = _read_deepspeed_file(value)
        draft.notes.append(
            f"Of {value if isinstance(value, str) else 'deepspeed'}, only the ZeRO stage and offloading are used."
        )
    settings: dict[str, Any] = {"strategy": f"zero{stage}" if stage else "ddp"}
    if offload:
        settings["offload"] = True
    return settings


def _read_deepspeed_file(value: Any) -> tuple[int, bool]:
    """Returns the ZeRO stage, and whether anything is offloaded."""
    try:
        content = value if isinstance(value, dict) else load_json(Path(str(value)).read_bytes())
        zero = content.get("zero_optimization", {})
        devices = [zero.get(part, {}).get("device", "none") for part in ("offload_optimizer", "offload_param")]
        stage = int(zero.get("stage", 0))
    except (OSError, ValueError, AttributeError, TypeError, OverflowError) as error:
        problem = first_line(error)
        raise InputError(f"deepspeed takes zero0 to zero3, zero2_offload, or a JSON file: {problem}") from None
    return stage, any(device != "none" for device in devices)


def from_accelerate(path: str, draft: Draft) -> dict[str, Any]:
    """Other settings override this file. It may be YAML or JSON, and whole or only its `fsdp_config`."""
    content = {name: value for name, value in read_recipe(path).items() if value is not None}
    fsdp = content.get("fsdp_config", content)
    if str(content.get("distributed_type", "FSDP")).upper() != "FSDP" or not isinstance(fsdp, dict):
        raise InputError(f"{path} is no Accelerate file for FSDP. Use --strategy.")
    sharding = str(fsdp.get("fsdp_sharding_strategy", "FULL_SHARD")).upper()
    if sharding not in _ACCELERATE_STRATEGIES:
        supported = [name for name in _ACCELERATE_STRATEGIES if not name.isdecimal()]
        raise InputError(f"{path}: rayft has no {sharding}. Use {', '.join(supported)}.")

    settings: dict[str, Any] = {"strategy": _ACCELERATE_STRATEGIES[sharding]}
    if "fsdp_offload_params" in fsdp:
        settings["offload"] = is_true("fsdp_offload_params", fsdp["fsdp_offload_params"])
    if "mixed_precision" in content:
        precision = content["mixed_precision"]
        settings["torch_dtype"] = "float32" if precision == "no" else precision
    if "num_processes" in content:
        settings["num_workers"] = content["num_processes"]
    draft.notes.append(f"Of {path}, only sharding, offloading, precision and num_processes are used.")
    return settings
