"""Puts a stored adapter on its model: all of it, or else none with an error. PEFT alone only warns."""

from __future__ import annotations

import re
from typing import Any

from peft import MODEL_TYPE_TO_PEFT_MODEL_MAPPING, LoraConfig, PeftConfig, PeftModel, load_peft_weights
from safetensors import SafetensorError

from rayft.errors import InputError, first_line
from rayft.model.renaming import PEFT_PREFIX, Renamer, parent_path

_ADAPTER_NAME = "default"
# The path of the module that a key adapts. PEFT nests its wrappers where several parameters of a module are adapted.
_ADAPTED_MODULE = re.compile(r"(.+?)(?:\.base_layer)*\.lora_")


class AdapterMismatch(InputError):
    """The adapter does not fit the model. The message is only the cause."""


def load_adapter(lm: Any, folder: str) -> PeftModel:
    """The adapter may have been made on the model's whole class or on its text-only one."""
    try:
        config = PeftConfig.from_pretrained(folder)
        config.inference_mode = True
        key_mapping = _fit_to_class(lm, config, folder) if isinstance(config, LoraConfig) else None
        adapted = MODEL_TYPE_TO_PEFT_MODEL_MAPPING.get(config.task_type, PeftModel)(lm, config)
        result = adapted.load_adapter(
            folder, _ADAPTER_NAME, torch_device="cpu", key_mapping=key_mapping, strict_adapter_check="ignore"
        )
    except KeyError as error:
        raise AdapterMismatch(f"it lacks {first_line(error)}") from error
    except (OSError, RuntimeError, SafetensorError, TypeError, ValueError) as error:
        # For weights of another shape, torch gives the cause in the second line.
        raise AdapterMismatch(first_line(RuntimeError(" ".join(str(error).split())))) from error
    unexpected = result.unexpected_keys
    if unexpected:
        raise AdapterMismatch(f"{len(unexpected)} of its weights match nothing in the model, {_such_as(unexpected)}")
    missing = result.missing_keys
    if missing:
        raise AdapterMismatch(f"it lacks {len(missing)} weights that its targets need, {_such_as(missing)}")
    return adapted


def _such_as(keys: list[str]) -> str:
    return "such as " + min(keys).removeprefix(PEFT_PREFIX).replace(f".{_ADAPTER_NAME}", "")


def _fit_to_class(lm: Any, config: Any, folder: str) -> dict[str, str]:
    """Changes the paths in `config` to those of `lm`. Returns PEFT's `key_mapping`, which does so for the weights."""
    renamer = Renamer(lm)
    keys = [key.removeprefix(PEFT_PREFIX) for key in load_peft_weights(folder, device="cpu")]
    moves = {old: new for old, new in map(renamer.move_of, keys) if old}
    if not moves:
        return {}
    if len(set(map(renamer.rename, keys))) < len(keys):
        raise ValueError("it holds two weights for the same layer, under different names")

    matches = [_ADAPTED_MODULE.match(key) for key in keys]
    old_modules = {match[1] for match in matches if match}
    old_parameters = _targeted_parameters(lm, config, old_modules, renamer)
    holds_parameters = {parent_path(path) for path in old_parameters}
    # The stored targets may be patterns over the old paths, or short names that also fit a vision tower.
    # The keys tell exactly what was adapted.
    config.target_modules = _as_targets(lm, {renamer.rename(path) for path in old_modules - holds_parameters})
    config.target_parameters = sorted(map(renamer.rename, old_parameters)) or None
    config.exclude_modules = None
    config.layers_to_transform = None
    config.layers_pattern = None
    config.rank_pattern = _moved_patterns(config.rank_pattern, old_modules | old_parameters, renamer)
    config.alpha_pattern = _moved_patterns(config.alpha_pattern, old_modules | old_parameters, renamer)
    if config.modules_to_save:
        saved = {parent_path(renamer.rename(key)) for key in keys}
        config.modules_to_save = [
            path for name in config.modules_to_save for path in _saved_paths(name, saved, renamer)
        ]
    if isinstance(config.trainable_token_indices, dict):
        config.trainable_token_indices = {
            renamer.rename(name): token_ids for name, token_ids in config.trainable_token_indices.items()
        }
    return {rf"^{re.escape(old)}\.": f"{new}." for old, new in moves.items()}


def _saved_paths(name: str, saved: set[str], renamer: Renamer) -> list[str]:
    """The whole paths for an entry of `modules_to_save`, whose short name may also fit a vision tower."""
    if "." in name:
        return [renamer.rename(name)]
    return sorted(path for path in saved if path.endswith(name)) or [name]


def _targeted_parameters(lm: Any, config: Any, old_modules: set[str], renamer: Renamer) -> set[str]:
    """The old paths of the parameters that `target_parameters` names, such as those of fused experts."""
    modules = dict(lm.named_modules())
    targets = tuple(f".{target}" for target in config.target_parameters or [])
    paths: set[str] = set()
    for old_path in old_modules:
        module = modules.get(renamer.rename(old_path))
        if module is not None:
            paths.update(f"{old_path}.{name}" for name, _ in module.named_parameters(recurse=False))
    return {path for path in paths if f".{path}".endswith(targets)}


def _as_targets(lm: Any, paths: set[str]) -> set[str]:
    """A module that is gone may be an expert that transformers now fuses. PEFT converts those by their last name."""
    modules = dict(lm.named_modules())
    return {path if path in modules else path.rpartition(".")[2] for path in paths}


def _moved_patterns(patterns: dict[str, Any] | None, old_paths: set[str], renamer: Renamer) -> dict[str, Any]:
    """For `rank_pattern` and `alpha_pattern`, whose keys are regular expressions for the end of a path."""
    moved: dict[str, Any] = {}
    for pattern, value in (patterns or {}).items():
        ending = re.compile(rf"(.*\.)?({pattern})$")
        new_paths = sorted(renamer.rename(path) for path in old_paths if ending.match(path))
        still_fits = all(map(ending.match, new_paths))
        for key in [pattern] if still_fits else map(re.escape, new_paths):
            # The first pattern that fits a path counts.
            moved.setdefault(key, value)
    return moved
