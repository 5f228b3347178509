"""Finds a weight that was named on another class of the same model.

A multimodal model has a whole class and a text-only one. They hold the same decoder and output layer at other paths,
such as `model.language_model.layers.0` and `model.layers.0`.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from peft import LoraConfig, PeftModel
from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming

from rayft.model.architecture import output_layer_of
from rayft.model.module_paths import last_name, parent_path

PEFT_PREFIX = "base_model.model."
# What transformers calls the modules that only hold a decoder.
_HOLDERS = {"model", "language_model", "text_model"}


class Renamer:
    def __init__(self, model: Any) -> None:
        lm = model.get_base_model() if isinstance(model, PeftModel) else model
        paths = {module: path for path, module in lm.named_modules()}
        self._paths = set(paths.values())
        decoder_path = parent_path(paths[lm.get_input_embeddings()])
        self._holders = _HOLDERS | set(decoder_path.split("."))

        decoder = lm.get_submodule(decoder_path)
        parts = [*dict(decoder.named_children()), *dict(decoder.named_parameters(recurse=False))]
        # The path of each part of the text model, by its last name.
        self._places = {part: f"{decoder_path}.{part}".removeprefix(".") for part in parts}
        output_path = paths.get(output_layer_of(lm))
        if output_path:
            self._places[last_name(output_path)] = output_path

    def rename(self, name: str) -> str:
        """The name in this model. Any other name stays as it is, so a vision layer never lands in the decoder."""
        if name.startswith(PEFT_PREFIX):
            return PEFT_PREFIX + self.rename(name.removeprefix(PEFT_PREFIX))
        old_start, new_start = self.move_of(name)
        return new_start + name.removeprefix(old_start)

    def move_of(self, name: str) -> tuple[str, str]:
        """The start of `name`, and what replaces it. Both are empty if the name stays."""
        parts = name.split(".")
        depth = next((depth for depth, part in enumerate(parts) if part not in self._holders), 0)
        start = ".".join(parts[: depth + 1])
        if start in self._paths or parts[depth] not in self._places:
            return "", ""
        return start, self._places[parts[depth]]


def names_in_model(model: Any, stored_names: Iterable[str]) -> dict[str, str]:
    """Each stored name of a parameter, with its name in this model."""
    own_names = dict(model.named_parameters())
    stored_names = list(stored_names)
    if all(name in own_names for name in stored_names):
        return {name: name for name in stored_names}
    renamer = Renamer(model)
    return {name: renamer.rename(name) for name in stored_names}


def loading_rules(lm: Any) -> tuple[list[WeightRenaming], list[WeightConverter]]:
    """How transformers renames the tensors in this model's files, and how it joins or splits them."""
    transforms = get_model_conversion_mapping(lm)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    return renamings, converters


def lost_on_loading(lm: Any, paths: list[str]) -> set[str]:
    """The modules whose adapters PEFT would rename as it loads them, and then skip with only a warning.

    It applies transformers' rules for the names in old checkpoints, and some of those also match the new names.
    """
    keys = {path: f"{PEFT_PREFIX}{path}.lora_A.weight" for path in paths}
    stored = {key: torch.empty(1, 1) for key in keys.values()}
    loaded = convert_peft_adapter_state_dict_for_transformers(lm, LoraConfig(), stored)
    return {path for path, key in keys.items() if key not in loaded}
