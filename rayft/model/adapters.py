"""Marks what is trained: the weights of the language model and of the chosen vision parts, or LoRA adapters."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners import lora
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers.pytorch_utils import Conv1D

from rayft import storage
from rayft.errors import InputError, first_line
from rayft.model.adapter_loading import AdapterMismatch, load_adapter
from rayft.model.architecture import embedding_paths, output_layer_of, unused_towers
from rayft.model.experts import stacked_expert_weights
from rayft.model.module_paths import last_name
from rayft.model.targets import ALL_LINEAR, choose_targets, saved_paths, suggest_targets
from rayft.model.tokens import make_room_for, trainable_token_indices
from rayft.model.vision import freeze_untrained_parts, frozen_towers
from rayft.storage.adapters import adapter_folder

if TYPE_CHECKING:
    from rayft.config import Config


def make_trainable(lm: Any, config: Config, special_ids: list[int]) -> Any:
    """`special_ids` are the tokens that the settings add, and those that train_special_tokens trains."""
    if config.train_type == "full":
        make_room_for(lm, special_ids)
        freeze_untrained_parts(lm, config)
        return lm
    if config.adapter:
        adapted = _continue_adapter(lm, config, config.adapter)
    else:
        adapted = _add_adapters(lm, config, special_ids)
    for module in adapted.modules():
        # PEFT would save an fp32 copy of each adapter's input. Autocast casts the adapter to its input's dtype instead.
        if isinstance(module, LoraLayer):
            module.cast_input_dtype_enabled = False
    return adapted


def _continue_adapter(lm: Any, config: Config, source: str) -> Any:
    folder = adapter_folder(source)
    if not os.path.isdir(folder):
        raise InputError(f"The run continues the adapter {source}, which is gone. Put it back there.")
    towers = [lm.get_submodule(name) for name in frozen_towers(lm, config)]
    try:
        # Its weights are read on the host, also for a model that has only shapes.
        with torch.device("cpu"):
            adapted = load_adapter(lm, folder, trainable=True, dropout=config.lora_dropout)
    except AdapterMismatch as error:
        if "lora_dropout" in str(error):
            raise InputError(f"PEFT has no lora_dropout for the experts of {source}. Use --lora_dropout 0.") from error
        raise InputError(
            f"The adapter {source} does not load on {config.model}: {str(error).rstrip('.')}.\n"
            "Give the model that it was trained from as --model, and check that its files are whole."
        ) from error
    # The result keeps their adapters as they are.
    for tower in towers:
        tower.requires_grad_(False)
    adapted.active_peft_config.base_model_name_or_path = storage.as_shipped(config.model)
    return adapted


def _add_adapters(lm: Any, config: Config, special_ids: list[int]) -> Any:
    make_room_for(lm, special_ids)
    saved = saved_paths(lm, config)
    lora_config = _lora_config(lm, config, special_ids, saved)
    torch.manual_seed(config.seed)
    try:
        with _looking_like_fp32(lm, but=saved):
            adapted = get_peft_model(lm, lora_config)
    except ValueError as error:
        advice = "Use --lora_dropout 0." if "lora_dropout" in str(error) else suggest_targets(lm)
        raise InputError(f"LoRA cannot adapt these target_modules: {first_line(error)} {advice}") from error
    if config.use_dora:
        _measure_magnitudes(adapted)
    return adapted


def _measure_magnitudes(adapted: Any) -> None:
    """DoRA starts from the length of each row of the weight. PEFT has measured the placeholders."""
    for module in adapted.modules():
        if isinstance(module, lora.Linear):
            weight = module.get_base_layer().weight.detach().float()
            lengths = weight.norm(dim=0 if module.fan_in_fan_out else 1)
            module.lora_magnitude_vector[adapted.active_adapter].weight.data = lengths


def _lora_config(lm: Any, config: Config, special_ids: list[int], saved: list[str]) -> LoraConfig:
    towers = "|".join(re.escape(name) for name in frozen_towers(lm, config))
    trains_tokens = (config.train_special_tokens or config.changes_tokenizer) and special_ids
    token_indices = trainable_token_indices(lm, special_ids, saved) if trains_tokens else None
    frozen_embeddings = {last_name(path) for path in embedding_paths(lm) if path not in saved}
    targeted = sorted(frozen_embeddings.intersection(config.target_modules))
    if token_indices and targeted:
        raise InputError(f"{targeted[0]} cannot have both an adapter and trained tokens. Move it to modules_to_save.")
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=config.lora_rank,
        lora_alpha=config.lora_alpha,
        lora_dropout=config.lora_dropout,
        use_rslora=config.use_rslora,
        use_dora=config.use_dora,
        # A short name may also fit a vision tower.
        modules_to_save=(saved if unused_towers(lm) else list(config.modules_to_save)) or None,
        exclude_modules=rf"({towers})(\..*)?" if towers else None,
        trainable_token_indices=token_indices,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in lm.modules()),
        **_target_options(lm, config),
    )


def _target_options(lm: Any, config: Config) -> dict[str, Any]:
    if config.adapt_experts == "peft":
        return {"target_modules": ALL_LINEAR if config.target_modules == [ALL_LINEAR] else config.target_modules}
    targets = choose_targets(lm, config)
    return {
        "target_modules": targets.modules,
        "target_parameters": targets.parameters or None,
        "rank_pattern": targets.fused_pattern(config.lora_rank),
        "alpha_pattern": targets.fused_pattern(config.lora_alpha),
    }


@contextmanager
def _looking_like_fp32(lm: Any, but: list[str]) -> Iterator[None]:
    """PEFT rounds an adapter's initial weights to its layer's dtype. They should follow from the seed alone.

    So for this time, each linear layer's or expert's weight is an fp32 placeholder of its shape, which takes no memory.
    The modules at the paths `but` stay as they are, since PEFT copies them.
    """
    output_layer = output_layer_of(lm)
    linear_layers = [module for module in lm.modules() if isinstance(module, nn.Linear | Conv1D)]
    weights = [layer.weight for layer in linear_layers if layer is not output_layer]
    weights += [lm.get_parameter(name) for name in stacked_expert_weights(lm)]
    copied = {weight for path in but for weight in lm.get_submodule(path).parameters()}
    originals = {weight: weight.data for weight in weights if weight not in copied}
    for weight, data in originals.items():
        weight.data = data.new_zeros((), dtype=torch.float32).expand(data.shape)
    try:
        yield
    finally:
        for weight, data in originals.items():
            weight.data = data
