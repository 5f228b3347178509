"""The checks that need neither a cluster nor weights."""

from __future__ import annotations

import os
from glob import escape, glob

from rayft.config import Config
from rayft.data.startup import Data
from rayft.errors import InputError
from rayft.model.loading import has_separate_experts, outline_model
from rayft.model.loss import Route
from rayft.model.probe import choose_route


def check_model(config: Config, data: Data) -> tuple[Route, int]:
    """The model's route, and how many of its values are trained."""
    patterns = ("*.safetensors", "pytorch_model*.bin")
    if os.path.isdir(config.model) and not any(glob(f"{escape(config.model)}/{pattern}") for pattern in patterns):
        raise InputError(f"There are no weights in {config.model}: it has no .safetensors file.")
    lm = outline_model(data.model_config, config, data.special_ids)
    if has_separate_experts(lm) and config.strategy not in ("auto", "ddp"):
        raise InputError(
            f"Each expert of {config.model} is a module of its own, so under {config.strategy} workers that use "
            "different experts would wait for each other for ever. Use --strategy ddp."
        )
    route = choose_route(data.model_config, data.rules.max_length, config.trust_remote_code)
    return route.given(lm), sum(p.numel() for p in lm.parameters() if p.requires_grad)
