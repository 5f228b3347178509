"""What a model's config tells of it, before any weight is loaded."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from rayft.config import Config
from rayft.errors import InputError
from rayft.model.footprint import measure_footprints
from rayft.model.loading import can_recompute_some, has_separate_experts, outline_model
from rayft.model.lora import has_only_linear_adapters
from rayft.model.loss import Route, decoder_layers
from rayft.model.probe import choose_route
from rayft.plan.shape import Shape


@dataclass(frozen=True)
class Outline:
    route: Route
    shape: Shape
    trained_values: int
    max_length: int


def check_model(config: Config, model_config: Any, max_length: int, special_ids: list[int]) -> Outline:
    lm = outline_model(model_config, config, special_ids)
    route = choose_route(model_config, max_length, config.trust_remote_code).given(lm)
    trained_values = sum(p.numel() for p in lm.parameters() if p.requires_grad)
    shape = Shape.of(
        lm,
        decoder_layers(lm),
        config.lora_rank,
        eager=route.attention == "eager",
        whole_logits=not route.chunked_loss,
        separate_experts=has_separate_experts(lm),
    )
    shape = replace(
        shape,
        separable=route.separable,
        has_dropout=route.has_dropout,
        reentrant=route.separable and has_only_linear_adapters(lm) and not config.trust_remote_code,
        flat=route.flat,
        can_recompute_some=can_recompute_some(lm),
        footprints=measure_footprints(lm, eager=route.attention == "eager"),
    )
    if config.quant_bits and shape.linear_values < (shape.values - shape.outer_values) / 2:
        raise InputError(
            f"Most weights of {config.model} are in experts, which stay in 16 bits. Leave --quant_bits out."
        )
    return Outline(route, shape, trained_values, max_length)
