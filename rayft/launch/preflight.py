"""The checks that need neither a cluster nor weights."""

from __future__ import annotations

import os
from glob import escape, glob

from rayft import storage
from rayft.config import Config
from rayft.data.startup import Data
from rayft.errors import InputError, first_line
from rayft.model.loading import has_separate_experts, outline_model
from rayft.model.loss import Route
from rayft.model.probe import choose_route


def with_absolute_paths(config: Config) -> Config:
    """Workers run in another directory."""
    folder = storage.absolute(config.model)
    model = folder if os.path.isdir(folder) else config.model
    return config.model_copy(update={"model": model, "output_dir": storage.absolute(config.output_dir)})


def check_output_dir(config: Config) -> None:
    def has(name: str) -> bool:
        found = storage.info(storage.join(config.output_dir, name))
        return bool(found.size) if found.is_file else storage.exists(storage.join(config.output_dir, name))

    try:
        if storage.info(config.output_dir).is_file:
            raise InputError(f"output_dir {config.output_dir} is a file. Name a folder.")
        # A run that failed before its first step left nothing of value. A config.yaml alone is somebody's recipe.
        taken = has("model") or has("metrics.jsonl") or (has("config.yaml") and not has("plan.json"))
    except OSError as error:
        raise InputError(f"Cannot use output_dir {config.output_dir}: {first_line(error)}") from error
    if taken and not config.overwrite_output_dir:
        raise InputError(
            f"{config.output_dir} holds an earlier run. Choose another --output_dir, or add --overwrite_output_dir."
        )


def check_model(config: Config, data: Data) -> tuple[Route, int]:
    """The model's route, and how many of its values are trained."""
    patterns = ("*.safetensors", "pytorch_model*.bin")
    if os.path.isdir(config.model) and not any(glob(f"{escape(config.model)}/{pattern}") for pattern in patterns):
        raise InputError(f"There are no weights in {config.model}: it has no .safetensors file.")
    lm = outline_model(data.model_config, config)
    if has_separate_experts(lm) and config.strategy not in ("auto", "ddp"):
        raise InputError(
            f"Each expert of {config.model} is a module of its own, so under {config.strategy} workers that use "
            "different experts would wait for each other for ever. Use --strategy ddp."
        )
    route = choose_route(data.model_config, data.rules.max_length, config.trust_remote_code)
    return route.given(lm), sum(p.numel() for p in lm.parameters() if p.requires_grad)
