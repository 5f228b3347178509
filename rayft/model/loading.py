"""Loads the model from its files."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, GradientCheckpointingLayer

from rayft import storage
from rayft.config.rope_scaling import scale_rope
from rayft.errors import InputError, first_line
from rayft.model.adapters import make_trainable
from rayft.model.architecture import auto_class
from rayft.model.attention import FLAT_ATTENTION
from rayft.model.capabilities import ModelCapabilities
from rayft.model.dequantized_copy import dequantized_copy
from rayft.model.dropout import disable_dropout
from rayft.model.packed_model import decoder_layers
from rayft.model.stored_quantization import stored_quantization, unquantized_config
from rayft.storage.models import loadable

if TYPE_CHECKING:
    from rayft.config import Config, ResolvedConfig


def load_model(
    config: ResolvedConfig, capabilities: ModelCapabilities, special_ids: list[int], recomputed_layers: int
) -> Any:
    lm = load_base(config, capabilities.attention)
    if config.traits.is_preference:
        disable_dropout(lm)
    if recomputed_layers:
        recompute_layers(lm, recomputed_layers)
    _stop_forcing_input_gradients(lm, config)
    trainable = make_trainable(lm, config, special_ids).train()
    _stop_forcing_input_gradients(lm, config)
    return trainable


def _stop_forcing_input_gradients(lm: Any, config: Config) -> None:
    """transformers and PEFT each add such hooks to a checkpointed model. A frozen tower would keep its activations."""
    if config.use_images:
        lm.disable_input_require_grads()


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
    location = loadable(config.model, with_weights=True)
    source = {"revision": config.model_revision or None, "trust_remote_code": config.trust_remote_code}
    options = {
        "dtype": "auto",
        # Some vision towers pick a class by this name while they are built, and know only transformers' own names.
        "attn_implementation": "eager" if attention == FLAT_ATTENTION else attention,
        "output_loading_info": True,
        # transformers would fetch kernels from the hub and swap them in, after all checks, at the first eval().
        "use_kernels": False,
    }

    def load() -> tuple[Any, dict[str, Any]]:
        model_config = AutoConfig.from_pretrained(location, **source)
        scale_rope(model_config, config.rope_scaling)
        quantization = stored_quantization(model_config, config.model)
        if not quantization:
            changed = {"config": model_config} if config.rope_scaling else {}
            return auto_class(model_config).from_pretrained(location, **source, **options, **changed)
        skeleton = _skeleton(unquantized_config(model_config, config.model), config)
        copy = dequantized_copy(location, config.model_revision or None, quantization, skeleton)
        lm, loading_info = type(skeleton).from_pretrained(copy, config=skeleton.config, **options)
        lm.config.name_or_path = location
        # A result takes from there the tensors that transformers skips, such as those of multi-token prediction.
        lm.dequantized_copy = copy
        return lm, loading_info

    try:
        lm, loading_info = storage.retrying(load, config.model)
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot load the weights of {config.model}: {first_line(error)}") from error
    missing = sorted(loading_info["missing_keys"])
    if missing:
        raise InputError(
            f"{config.model} lacks {len(missing)} weights, such as {missing[0]}, which would start out random. "
            "Give a complete causal language model."
        )
    if attention == FLAT_ATTENTION:
        lm.set_attn_implementation(attention)
    lm.has_scaled_rope = bool(config.rope_scaling)  # A result's config.json must say so.
    lm.name_or_path = storage.as_shipped(config.model)  # An adapter records it.
    return lm


def _skeleton(model_config: Any, config: Config) -> Any:
    """The model without weights, in the dtype that its release is dequantized to."""
    named_dtype = model_config.dtype or model_config.get_text_config().dtype
    dtype = named_dtype if named_dtype in (torch.float16, torch.float32) else torch.bfloat16
    loader = auto_class(model_config)
    runs_own_code = config.trust_remote_code and loader.__name__ in (getattr(model_config, "auto_map", None) or {})
    code = {"code_revision": config.model_revision or None} if runs_own_code else {}
    with torch.device("meta"):
        return loader.from_config(model_config, dtype=dtype, trust_remote_code=config.trust_remote_code, **code)
