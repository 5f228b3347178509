"""Fills in the settings that follow from the objective, from an adapter, and from the model's context."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from rayft.checkpoint.locate import find_trained
from rayft.checkpoint.trained import TrainedModel
from rayft.config import Config
from rayft.config.rope_scaling import with_factor
from rayft.data.tokenizer_loading import load_model_config
from rayft.errors import InputError
from rayft.paths import with_absolute_paths
from rayft.storage.adapters import adapter_folder, is_on_the_hub

# Variants of LoRA whose forward pass takes more than the tokens, or whose layers share weights.
_UNTRAINABLE = ("alora_invocation_tokens", "arrow_config", "layer_replication")
_TEMPLATE_VARIABLES = ("chat_template_kwargs", "enable_thinking")
# An adapter of rayft's has recorded these. It gets other inputs, or computes something else, without them.
_INHERITED = ("rope_scaling", "quant_bits", "system", "max_pixels", "processor_kwargs", *_TEMPLATE_VARIABLES)


def settle_starting_point(config: Config) -> tuple[Config, list[str]]:
    """The settings, with absolute paths, and warnings for the user."""
    # Once the objective counts as given, the other settings are checked against it.
    config = with_absolute_paths(config).replace(objective=config.objective)
    warnings: list[str] = []
    if config.beta is None and config.traits.beta is not None:
        config = config.replace(beta=config.traits.beta)
    if config.adapter:
        config = _adopt_adapter(config, config.adapter, warnings)
    if config.rope_scaling:
        model_config = load_model_config(config.replace(rope_scaling={}))
        config = config.replace(rope_scaling=with_factor(config.rope_scaling, model_config, config.max_length))
        if not config.rope_scaling:
            warnings.append("rope_scaling has no effect, since max_length is within the model's context.")
    return config, warnings


def find_adapter(config: Config, source: str) -> TrainedModel:
    location = adapter_folder(source) if is_on_the_hub(source) else source
    base = None if config.model == source else config.model
    trained = find_trained(location, base, config.trust_remote_code, base_flag="--model")
    if trained.kind == "checkpoint" and trained.config.train_type == "lora":
        raise InputError(
            f"{source} has only a checkpoint. Make an adapter of it with `rayft export {source} --output_dir DIR`."
        )
    if trained.kind != "adapter":
        raise InputError(f"{source} holds no adapter. Give a whole model, or a run of train_type full, as --model.")
    return trained


def _adopt_adapter(config: Config, source: str, warnings: list[str]) -> Config:
    if config.train_type == "full":
        raise InputError(
            "adapter goes with train_type lora. To train every weight, give the result of `rayft export --merge` as "
            "--model."
        )
    if config.new_special_tokens or config.new_tokens:
        raise InputError("An adapter keeps its vocabulary. To add tokens, merge it first with `rayft export --merge`.")
    trained = find_adapter(config, source)
    own = _settings_of(trained.location, source)
    for name in sorted((own.keys() & config.model_fields_set) - {"lora_dropout"}):
        given = getattr(config, name)
        if given != own[name] and (name, given) != ("target_modules", ["all-linear"]):
            warnings.append(f"{name} has no effect: the adapter keeps its own, {json.dumps(own[name])}.")
    # With dropout, the policy would differ from its reference before it has learned anything.
    if "lora_dropout" in config.model_fields_set or config.traits.is_preference:
        del own["lora_dropout"]
    inherited = trained.config.model_dump(include=set(_INHERITED) - config.model_fields_set)
    if config.template_kwargs:
        inherited = {name: value for name, value in inherited.items() if name not in _TEMPLATE_VARIABLES}
    pinned = trained.location
    if is_on_the_hub(source):
        # The hub's cache keeps the files as snapshots/COMMIT.
        commit = Path(trained.location).name
        pinned = f"{source.partition('@')[0]}@{commit}"
    revision = config.model_revision or trained.config.model_revision
    return config.replace(model=trained.config.model, model_revision=revision, adapter=pinned, **own, **inherited)


def _settings_of(location: str, source: str) -> dict[str, Any]:
    """For the records and the planner. The model itself is built from the adapter's own file."""
    stored = json.loads(Path(adapter_folder(location), "adapter_config.json").read_bytes())
    if stored.get("peft_type") != "LORA" or stored.get("task_type") not in (None, "CAUSAL_LM"):
        kind = f"{stored.get('peft_type')} adapter for {stored.get('task_type')}"
        raise InputError(f"{source} is a {kind}. rayft trains LoRA for CAUSAL_LM. Give another --adapter.")
    for name in _UNTRAINABLE:
        if stored.get(name):
            raise InputError(f"{source} has {name}, a variant of LoRA that rayft cannot train. Give another --adapter.")
    targets = stored.get("target_modules") or []
    targets = [targets] if isinstance(targets, str) else sorted(targets)
    targets += stored.get("target_parameters") or []
    return {
        "lora_rank": stored.get("r", 8),
        "lora_alpha": max(1, round(stored.get("lora_alpha", 8))),
        "lora_dropout": stored.get("lora_dropout", 0.0),
        "target_modules": targets or ["peft-default"],
        "modules_to_save": stored.get("modules_to_save") or [],
        "use_rslora": bool(stored.get("use_rslora")),
        "use_dora": bool(stored.get("use_dora")),
        "train_special_tokens": bool(stored.get("trainable_token_indices")),
    }
