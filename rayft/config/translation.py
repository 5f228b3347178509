"""Turns other trainers' settings and files into rayft's settings. What it ignores or assumes, it logs as a note."""

from __future__ import annotations

import json
import logging
import os
import re
from pathlib import Path
from typing import Any

from rayft.config.aliases import ALIASES, BOOLEAN_TRANSLATED, WITHOUT_EFFECT
from rayft.config.recipe import read_recipe
from rayft.config.settings import PER_DEVICE
from rayft.errors import InputError, first_line

logger = logging.getLogger(__name__)

# Accelerate names a sharding strategy by a word or by a number.
_ACCELERATE_STRATEGIES = {
    "FULL_SHARD": "fsdp",
    "1": "fsdp",
    "SHARD_GRAD_OP": "zero2",
    "2": "zero2",
    "NO_SHARD": "ddp",
    "3": "ddp",
}


def translate(given: dict[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    # For each setting, the name under which it was given.
    given_as: dict[str, str] = {}
    accelerate_settings: dict[str, Any] = {}
    for name, value in given.items():
        if name in WITHOUT_EFFECT:
            logger.info("%s has no effect: %s.", name, WITHOUT_EFFECT[name])
            continue
        if name == "fsdp_config":
            accelerate_settings = _from_accelerate(str(value))
            continue
        for setting, translated in _translate_one(name, value, given).items():
            if setting in settings and settings[setting] != translated:
                raise InputError(f"{given_as[setting]} and {name} both set {setting}. Keep one.")
            settings.setdefault(setting, translated)
            given_as[setting] = name
    return accelerate_settings | settings


def merge_settings(recipe: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """Flags override the recipe, also where the recipe says the same thing with another setting."""
    settings = dict(recipe)
    if "num_workers" not in recipe and "num_workers" not in flags:
        settings |= _from_launcher_variables()
    if any(name in flags for name in PER_DEVICE):
        settings.pop("global_batch_size", None)
    if "global_batch_size" in flags:
        settings |= dict.fromkeys(PER_DEVICE)
    if "num_train_epochs" in flags:
        settings.pop("max_steps", None)
    return settings | flags


def _from_launcher_variables() -> dict[str, Any]:
    """ms-swift takes the number of workers from the environment."""
    per_node = os.environ.get("NPROC_PER_NODE", "")
    if not per_node.isdecimal():
        return {}
    nodes = os.environ.get("NNODES", "")
    num_nodes = int(nodes) if nodes.isdecimal() else 1
    num_workers = int(per_node) * num_nodes
    logger.info("num_workers is %d, from NPROC_PER_NODE.", num_workers)
    return {"num_workers": num_workers}


def _translate_one(name: str, value: Any, given: dict[str, Any]) -> dict[str, Any]:
    if name == "deepspeed":
        return _from_deepspeed(str(value))
    if name in BOOLEAN_TRANSLATED:
        return {"torch_dtype": name} if _is_true(name, value) else {}
    if name == "eval_strategy":
        _check_eval_strategy(value, has_eval_steps="eval_steps" in given)
        return {}
    if name == "lora_target":
        return {"target_modules": _target_modules(value)}
    return {ALIASES.get(name, name): value}


def _is_true(name: str, value: Any) -> bool:
    text = str(value).lower()
    if text not in ("true", "false"):
        raise InputError(f"{name} takes true or false (got {value!r}).")
    return text == "true"


def _check_eval_strategy(value: Any, has_eval_steps: bool) -> None:
    contradicts_eval_steps = has_eval_steps and value != "steps"
    if value not in ("no", "steps", "epoch") or contradicts_eval_steps:
        raise InputError("Leave eval_strategy out. Validation data is evaluated every eval_steps, or every epoch.")
    logger.info("eval_strategy has no effect: validation data, if given, is evaluated every eval_steps or every epoch.")


def _target_modules(lora_target: Any) -> list[str]:
    """LLaMA-Factory separates the names with commas, and says `all` for every linear layer."""
    text = lora_target if isinstance(lora_target, str) else " ".join(map(str, lora_target))
    names = re.split(r"[,\s]+", text)
    return ["all-linear"] if names == ["all"] else names


def _from_deepspeed(value: str) -> dict[str, Any]:
    """`value` is one of ms-swift's presets, or DeepSpeed's JSON file."""
    preset = re.fullmatch(r"zero(?P<stage>[0-3])(?P<offload>_offload)?", value)
    if preset:
        stage = int(preset["stage"])
        offload = bool(preset["offload"])
    else:
        stage, offload = _read_deepspeed_file(value)
    settings: dict[str, Any] = {"strategy": f"zero{stage}" if stage else "ddp"}
    if offload:
        settings["offload"] = True
    return settings


def _read_deepspeed_file(path: str) -> tuple[int, bool]:
    """Returns the ZeRO stage, and whether anything is offloaded."""
    try:
        zero = json.loads(Path(path).read_bytes()).get("zero_optimization", {})
        devices = [zero.get(part, {}).get("device", "none") for part in ("offload_optimizer", "offload_param")]
        stage = int(zero.get("stage", 0))
    except (OSError, ValueError, AttributeError, TypeError) as error:
        problem = first_line(error)
        raise InputError(f"deepspeed takes zero0 to zero3, zero2_offload, or a JSON file: {problem}") from None
    logger.info("Of %s, only the ZeRO stage and offloading are used.", path)
    return stage, any(device != "none" for device in devices)


def _from_accelerate(path: str) -> dict[str, Any]:
    """Other settings override this file. It may be YAML or JSON, and whole or only its `fsdp_config`."""
    content = read_recipe(path)
    fsdp = content.get("fsdp_config", content)
    if str(content.get("distributed_type", "FSDP")).upper() != "FSDP" or not isinstance(fsdp, dict):
        raise InputError(f"{path} is no Accelerate file for FSDP. Use --strategy.")
    sharding = str(fsdp.get("fsdp_sharding_strategy", "FULL_SHARD")).upper()
    if sharding not in _ACCELERATE_STRATEGIES:
        supported = [name for name in _ACCELERATE_STRATEGIES if not name.isdecimal()]
        raise InputError(f"{path}: rayft has no {sharding}. Use {', '.join(supported)}.")

    settings: dict[str, Any] = {"strategy": _ACCELERATE_STRATEGIES[sharding]}
    if "fsdp_offload_params" in fsdp:
        settings["offload"] = _is_true("fsdp_offload_params", fsdp["fsdp_offload_params"])
    if "mixed_precision" in content:
        precision = content["mixed_precision"]
        settings["torch_dtype"] = "float32" if precision == "no" else precision
    if "num_processes" in content:
        settings["num_workers"] = content["num_processes"]
    logger.info("Of %s, only sharding, offloading, precision and num_processes are used.", path)
    return settings
