"""Loads the model from its files."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError
from transformers import AutoConfig, GradientCheckpointingLayer

from rayft import storage
from rayft.errors import InputError, first_line
from rayft.model.adapters import make_trainable
from rayft.model.architecture import auto_class
from rayft.model.capabilities import ModelCapabilities
from rayft.model.packed_model import decoder_layers

if TYPE_CHECKING:
    from rayft.config import Config, ResolvedConfig


def load_model(
    config: ResolvedConfig, capabilities: ModelCapabilities, special_ids: list[int], recomputed_layers: int
) -> Any:
    lm = load_base(config, capabilities.attention)
    if recomputed_layers:
        recompute_layers(lm, recomputed_layers)
    return make_trainable(lm, config, special_ids).train()


def recompute_layers(lm: Any, count: int) -> None:
    """Gradient checkpointing for the first `count` layers, or for all in a model that cannot do otherwise.

    The first, because the backward pass reaches them when the other layers' activations are already gone.
    """
    enable = getattr(lm, "activation_checkpointing_enable", None) or lm.gradient_checkpointing_enable
    enable({"use_reentrant": False})
    if can_recompute_some(lm):
        for layer in decoder_layers(lm)[count:]:
            layer.gradient_checkpointing = False


def can_recompute_some(lm: Any) -> bool:
    """Older model code has one switch for all layers."""
    layers = decoder_layers(lm)
    return bool(layers) and all(isinstance(layer, GradientCheckpointingLayer) for layer in layers)


def load_base(config: Config, attention: str | None) -> Any:
    """The model with its weights still mapped from their files, which costs this process no memory of its own."""
    location = storage.on_this_node(config.model)
    source = {"revision": config.model_revision or None, "trust_remote_code": config.trust_remote_code}
    try:
        model_config = AutoConfig.from_pretrained(location, **source)
        lm, loading_info = auto_class(model_config).from_pretrained(
            location,
            **source,
            dtype="auto",
            attn_implementation=attention,
            output_loading_info=True,
            # transformers would fetch kernels from the hub and swap them in, after all checks, at the first eval().
            use_kernels=False,
        )
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot load the weights of {config.model}: {first_line(error)}") from error
    missing = sorted(loading_info["missing_keys"])
    if missing:
        raise InputError(
            f"{config.model} lacks {len(missing)} weights, such as {missing[0]}, which would start out random. "
            "Give a complete causal language model."
        )
    lm.name_or_path = storage.as_shipped(config.model)  # An adapter records it.
    return lm


def unquantized_config(model_config: Any, model: str) -> Any:
    """The config of the model as it is trained."""
    if getattr(model_config, "quantization_config", None):
        raise InputError(f"{model} is stored quantized. Give the original model, and --quant_bits 4 for QLoRA.")
    return model_config
