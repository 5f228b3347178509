"""Puts a stored adapter on its model: all of it, or else none with an error. PEFT alone only warns."""

from __future__ import annotations

import re
import warnings
from pathlib import Path
from typing import Any

import torch
from peft import MODEL_TYPE_TO_PEFT_MODEL_MAPPING, LoraConfig, PeftConfig, PeftModel, load_peft_weights
from peft.utils import ModulesToSaveWrapper
from safetensors import SafetensorError
from transformers import GenerationConfig

from rayft.errors import InputError, first_line
from rayft.model.architecture import embedding_paths, output_layer_of
from rayft.model.module_paths import last_name, parent_path
from rayft.model.renaming import PEFT_PREFIX, Renamer
from rayft.model.tokens import make_room_for, resize_embeddings

_ADAPTER_NAME = "default"
# The path of the module that a key adapts. PEFT nests its wrappers where several parameters of a module are adapted.
_ADAPTED_MODULE = re.compile(r"(.+?)(?:\.base_layer)*\.lora_")


class AdapterMismatch(InputError):
    """The adapter does not fit the model. The message is only the cause."""


def load_adapter(lm: Any, folder: str, trainable: bool = False, dropout: float | None = None) -> PeftModel:
    """The adapter may have been made on the model's whole class or on its text-only one."""
    if Path(folder, "generation_config.json").exists():
        lm.generation_config = GenerationConfig.from_pretrained(folder)
    try:
        config = PeftConfig.from_pretrained(folder)
        config.inference_mode = not trainable
        shapes = {
            key.removeprefix(PEFT_PREFIX): weight.shape
            for key, weight in load_peft_weights(folder, device="cpu").items()
        }
        key_mapping = None
        stored_layers = 0
        if isinstance(config, LoraConfig):
            key_mapping = _fit_to_class(lm, config, list(shapes))
            stored_layers = _fit_embeddings(lm, config, shapes)
            if dropout is not None:
                config.lora_dropout = dropout
            if lm.device.type == "meta":
                # Some kinds of initialization compute with the weights.
                config.init_lora_weights = True
        adapted = MODEL_TYPE_TO_PEFT_MODEL_MAPPING.get(config.task_type, PeftModel)(lm, config)
        for parameter in adapted.parameters():
            # PEFT's copies of modules have the base's dtype, to which loading would round them.
            if trainable and parameter.requires_grad:
                parameter.data = parameter.data.float()
        with warnings.catch_warnings():
            # torch warns for each weight of a model that has only shapes.
            warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")
            result = adapted.load_adapter(
                folder,
                _ADAPTER_NAME,
                is_trainable=trainable,
                torch_device="cpu",
                key_mapping=key_mapping,
                strict_adapter_check="ignore",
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
    layers = (lm.get_input_embeddings(), output_layer_of(lm))
    # For `Exporter`: frozen ones, too, may differ from the base's.
    lm.adapter_stores_embeddings = stored_layers > sum(isinstance(layer, ModulesToSaveWrapper) for layer in layers)
    return adapted


def _such_as(keys: list[str]) -> str:
    return "such as " + min(keys).removeprefix(PEFT_PREFIX).replace(f".{_ADAPTER_NAME}", "")


def _fit_embeddings(lm: Any, config: Any, shapes: dict[str, torch.Size]) -> int:
    """The adapter's training may have added tokens. PEFT then stores the embeddings, or the rows that it trained.

    Returns how many of the two layers it stores whole.
    """
    names = [last_name(path) for path in embedding_paths(lm)]
    endings = tuple(f".{name}{inner}.weight" for name in names for inner in ("", ".base_layer"))
    stored_rows = [shape[0] for key, shape in shapes.items() if f".{key}".endswith(endings)]
    token_ids = config.trainable_token_indices or []
    if isinstance(token_ids, dict):
        token_ids = [token_id for of_layer in token_ids.values() for token_id in of_layer]
    if stored_rows:
        resize_embeddings(lm, max(stored_rows))
    else:
        make_room_for(lm, token_ids)
    return len(stored_rows)


def _fit_to_class(lm: Any, config: Any, keys: list[str]) -> dict[str, str]:
    """Changes the paths in `config` to those of `lm`. Returns PEFT's `key_mapping`, which does so for the weights."""
    renamer = Renamer(lm)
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
    return {path if path in modules else last_name(path) for path in paths}


def _moved_patterns(patterns: dict[str, Any] | None, old_paths: set[str], renamer: Renamer) -> dict[str, Any]:
    """For `rank_pattern` and `alpha_pattern`, whose keys are regular expressions for the end of a path."""
    moved: dict[str, Any] = {}
    for pattern, value in (patterns or {}).items():
        ending = re.compile(rf"(.*\.)?({pattern})$")
        new_paths = sorted(renamer.rename(path) for path in old_paths if ending.match(path))
        still_fits = all(map(ending.match, new_paths))
        new_patterns = [pattern] if still_fits else [re.escape(path) for path in new_paths]
        for key in new_patterns:
            # The first pattern that fits a path counts.
            moved.setdefault(key, value)
    return moved
