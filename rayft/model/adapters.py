"""Marks what is trained: every weight that text passes through, or LoRA adapters."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers.pytorch_utils import Conv1D

from rayft.errors import InputError, first_line
from rayft.model.architecture import output_layer_of, unused_towers
from rayft.model.experts import stacked_expert_weights
from rayft.model.targets import ALL_LINEAR, choose_targets, suggest_targets
from rayft.model.tokens import trainable_token_indices

if TYPE_CHECKING:
    from rayft.config import Config


def make_trainable(lm: Any, config: Config, special_ids: list[int]) -> Any:
    if config.train_type == "lora":
        return _add_adapters(lm, config, special_ids)
    for name in unused_towers(lm):
        lm.get_submodule(name).requires_grad_(False)
    return lm


def _add_adapters(lm: Any, config: Config, special_ids: list[int]) -> Any:
    lora_config = _lora_config(lm, config, special_ids)
    torch.manual_seed(config.seed)
    try:
        with _looking_like_fp32(lm):
            adapted = get_peft_model(lm, lora_config)
    except ValueError as error:
        advice = "Use --lora_dropout 0." if "lora_dropout" in str(error) else suggest_targets(lm)
        raise InputError(f"LoRA cannot adapt these target_modules: {first_line(error)} {advice}") from error
    for module in adapted.modules():
        # PEFT would save an fp32 copy of each adapter's input. Autocast casts the adapter to its input's dtype instead.
        if isinstance(module, LoraLayer):
            module.cast_input_dtype_enabled = False
    return adapted


def _lora_config(lm: Any, config: Config, special_ids: list[int]) -> LoraConfig:
    towers = "|".join(re.escape(name) for name in unused_towers(lm))
    trains_tokens = config.train_special_tokens and special_ids
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=config.lora_rank,
        lora_alpha=config.lora_alpha,
        lora_dropout=config.lora_dropout,
        exclude_modules=rf"({towers})(\..*)?" if towers else None,
        trainable_token_indices=trainable_token_indices(lm, special_ids) if trains_tokens else None,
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
def _looking_like_fp32(lm: Any) -> Iterator[None]:
    """PEFT rounds an adapter's initial weights to its layer's dtype. They should follow from the seed alone.

    So for this time, each linear layer's or expert's weight is an fp32 placeholder of its shape, which takes no memory.
    """
    output_layer = output_layer_of(lm)
    linear_layers = [module for module in lm.modules() if isinstance(module, nn.Linear | Conv1D)]
    weights = [layer.weight for layer in linear_layers if layer is not output_layer]
    weights += [lm.get_parameter(name) for name in stacked_expert_weights(lm)]
    originals = {weight: weight.data for weight in weights}
    for weight, data in originals.items():
        weight.data = data.new_zeros((), dtype=torch.float32).expand(data.shape)
    try:
        yield
    finally:
        for weight, data in originals.items():
            weight.data = data
