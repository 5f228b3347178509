"""What a model's config tells of it, before any weight is loaded."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from rayft.config import Config
from rayft.errors import InputError
from rayft.model.capabilities import ModelCapabilities
from rayft.model.footprint import measure_footprints
from rayft.model.loading import can_recompute_some, has_separate_experts, outline_model
from rayft.model.lora import has_only_linear_adapters
from rayft.model.packed_model import decoder_layers
from rayft.model.probe import probe_capabilities
from rayft.plan.shape import ModelShape


@dataclass(frozen=True)
class ModelOutline:
    capabilities: ModelCapabilities
    shape: ModelShape
    trainable_params: int
    max_length: int


def check_model(config: Config, model_config: Any, max_length: int, special_ids: list[int]) -> ModelOutline:
    lm = outline_model(model_config, config, special_ids)
    capabilities = probe_capabilities(model_config, max_length, config.trust_remote_code).with_adapters_of(lm)
    trainable_params = sum(p.numel() for p in lm.parameters() if p.requires_grad)
    shape = ModelShape.of(
        lm,
        decoder_layers(lm),
        config.lora_rank,
        eager=capabilities.attention == "eager",
        whole_logits=not capabilities.chunked_loss,
        separate_experts=has_separate_experts(lm),
    )
    shape = replace(
        shape,
        separable=capabilities.separable,
        has_dropout=capabilities.has_dropout,
        reentrant=capabilities.separable and has_only_linear_adapters(lm) and not config.trust_remote_code,
        flat=capabilities.padding_free,
        can_recompute_some=can_recompute_some(lm),
        footprints=measure_footprints(lm, eager=capabilities.attention == "eager"),
    )
    if config.quant_bits and shape.linear_params < (shape.num_params - shape.outer_params) / 2:
        raise InputError(
            f"Most weights of {config.model} are in experts, which stay in 16 bits. Leave --quant_bits out."
        )
    return ModelOutline(capabilities, shape, trainable_params, max_length)
