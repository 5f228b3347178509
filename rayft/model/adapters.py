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
from rayft.model.tokens import trainable_token_indices

if TYPE_CHECKING:
    from rayft.config import Config


def make_trainable(lm: Any, config: Config, special_ids: list[int]) -> Any:
    if config.train_type == "lora":
        return _add_adapters(lm, config, special_ids)
    for name in _unused_towers(lm):
        lm.get_submodule(name).requires_grad_(False)
    return lm


def _add_adapters(lm: Any, config: Config, special_ids: list[int]) -> Any:
    lora_config = _lora_config(lm, config, special_ids)
    torch.manual_seed(config.seed)
    try:
        with _looking_like_fp32(lm):
            adapted = get_peft_model(lm, lora_config)
    except ValueError as error:
        if "lora_dropout" in str(error):
            advice = "Use --lora_dropout 0, or leave the experts out of --target_modules."
        else:
            advice = _suggest_targets(lm)
        raise InputError(f"LoRA cannot adapt these target_modules: {first_line(error)} {advice}") from error
    for module in adapted.modules():
        # PEFT would save an fp32 copy of each adapter's input. Autocast casts the adapter to its input's dtype instead.
        if isinstance(module, LoraLayer):
            module.cast_input_dtype_enabled = False
    return adapted


def _lora_config(lm: Any, config: Config, special_ids: list[int]) -> LoraConfig:
    all_linear = config.target_modules == ["all-linear"]
    if not all_linear:
        _check_targets_exist(lm, config)
    towers = "|".join(re.escape(name) for name in _unused_towers(lm))
    trains_tokens = config.train_special_tokens and special_ids
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=config.lora_rank,
        lora_alpha=config.lora_alpha,
        lora_dropout=config.lora_dropout,
        target_modules="all-linear" if all_linear else config.target_modules,
        exclude_modules=rf"({towers})\..*" if towers else None,
        trainable_token_indices=trainable_token_indices(lm, special_ids) if trains_tokens else None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in lm.modules()),
    )


def _check_targets_exist(lm: Any, config: Config) -> None:
    """PEFT ignores a name that matches nothing, as long as another one matches."""
    for target in config.target_modules:
        if not any(f".{name}".endswith(f".{target}") for name, _ in lm.named_modules()):
            raise InputError(f"target_modules: {config.model} has no layer named {target!r}. {_suggest_targets(lm)}")


def _suggest_targets(lm: Any) -> str:
    paths = [path for path, module in lm.named_modules() if isinstance(module, nn.Linear | Conv1D)]
    # PEFT may have failed after it adapted some layers. Its own modules are not targets.
    names = {path.removesuffix(".base_layer").rpartition(".")[2] for path in paths if ".lora_" not in path}
    return f"Give all-linear alone, or some of: {', '.join(sorted(names))}."


@contextmanager
def _looking_like_fp32(lm: Any) -> Iterator[None]:
    """PEFT rounds an adapter's initial weights to its layer's dtype. They should follow from the seed alone.

    So for this time, each linear layer's weight is an fp32 placeholder of its shape, which takes no memory.
    """
    output_layer = lm.get_output_embeddings()
    linear_layers = [module for module in lm.modules() if isinstance(module, nn.Linear | Conv1D)]
    originals = {layer.weight: layer.weight.data for layer in linear_layers if layer is not output_layer}
    for weight, data in originals.items():
        weight.data = data.new_zeros((), dtype=torch.float32).expand(data.shape)
    try:
        yield
    finally:
        for weight, data in originals.items():
            weight.data = data


def _unused_towers(lm: Any) -> list[str]:
    """In a multimodal model, the modules that text never passes through. They would get no gradients."""
    if lm.config.get_text_config() is lm.config:
        return []
    decoder = lm.get_decoder()
    siblings = dict(lm.base_model.named_children())
    if decoder not in siblings.values():
        return []
    return [f"{lm.base_model_prefix}.{name}" for name, module in siblings.items() if module is not decoder]
