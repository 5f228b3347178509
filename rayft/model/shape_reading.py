"""Reads the sizes that the planner needs from a model without weights."""

from __future__ import annotations

from typing import Any

from torch import nn

from rayft.config import Config
from rayft.model.architecture import layer_config
from rayft.model.capabilities import ModelCapabilities
from rayft.model.experts import experts_per_token, has_separate_experts
from rayft.model.footprint import measure_footprints
from rayft.model.loading import can_recompute_some
from rayft.model.logits import logit_softcap
from rayft.model.lora import has_only_linear_adapters
from rayft.model.packed_model import decoder_layers
from rayft.plan.shape import ModelShape


def read_shape(lm: Any, config: Config, capabilities: ModelCapabilities) -> ModelShape:
    """`lm` has no weights, and has its adapters if there are any. It cannot be used afterwards."""
    text_config = layer_config(lm.config)
    layers = decoder_layers(lm)
    hidden_size = _size(text_config, "hidden_size") or lm.get_input_embeddings().weight.shape[1]
    num_heads = _size(text_config, "num_attention_heads") or 1
    key_heads = _size(text_config, "num_key_value_heads") or num_heads
    head_size = _size(text_config, "head_dim") or hidden_size // num_heads
    largest_layer = max(layers, key=lambda layer: _count_base_params(lm, layer), default=lm)
    module_names = [name for name, _ in largest_layer.named_modules()]
    eager = capabilities.attention == "eager"
    return ModelShape(
        layers=len(layers) or _size(text_config, "num_hidden_layers") or 1,
        hidden_size=hidden_size,
        vocab_size=text_config.vocab_size,
        num_heads=num_heads,
        intermediate_size=_active_intermediate_size(text_config, hidden_size),
        query_size=num_heads * head_size,
        key_size=key_heads * head_size,
        norm_size=_norm_size(module_names, hidden_size, (num_heads + key_heads) * head_size),
        gated_mlp=any("gate" in name for name in module_names),
        **_count_params(lm, layers, config.lora_rank),
        eager_heads=num_heads if eager else 0,
        whole_logits=not capabilities.chunked_loss,
        has_experts=bool(experts_per_token(text_config)),
        separate_experts=has_separate_experts(lm),
        has_logit_softcap=bool(logit_softcap(text_config)),
        model_type=text_config.model_type,
        padding_free=capabilities.padding_free,
        separable=capabilities.separable,
        mixer_chunk=capabilities.mixer_chunk,
        has_dropout=capabilities.has_dropout and not config.traits.is_preference,
        reentrant=_is_reentrant(lm, config, capabilities),
        can_recompute_some=can_recompute_some(lm),
        # Last, because measuring changes the model.
        footprints=measure_footprints(lm, eager),
    )


def _is_reentrant(lm: Any, config: Config, capabilities: ModelCapabilities) -> bool:
    if config.trust_remote_code or config.router_aux_loss_coef or config.trains_vision:
        return False
    return capabilities.separable and has_only_linear_adapters(lm)


def _size(text_config: Any, name: str) -> int:
    """0 if the config has none. Where it lists one for each layer, the largest."""
    size = getattr(text_config, name, None) or 0
    return max(size) if isinstance(size, list | tuple) else size


def _active_intermediate_size(text_config: Any, hidden_size: int) -> int:
    """The width of the MLP that a token passes through. With experts, that is the active and the shared ones."""
    dense = _size(text_config, "intermediate_size") or _size(text_config, "n_inner") or 4 * hidden_size
    active_experts = experts_per_token(text_config)
    if not active_experts:
        return dense
    per_expert = _size(text_config, "moe_intermediate_size") or dense
    return active_experts * per_expert + _size(text_config, "shared_expert_intermediate_size")


def _norm_size(module_names: list[str], hidden_size: int, query_and_key_size: int) -> int:
    """The features per token that pass through a norm in the layer with these modules."""
    children = [name for name in module_names if "." not in name]
    layer_norms = sum("norm" in name or name.startswith("ln_") for name in children)
    qk_norm_pairs = sum(name.endswith(("q_norm", "k_norm")) for name in module_names) // 2
    return max(1, layer_norms) * hidden_size + qk_norm_pairs * query_and_key_size


def _count_params(lm: Any, layers: list[Any], lora_rank: int) -> dict[str, Any]:
    """The fields of `ModelShape` that count parameters."""
    num_params = _count_base_params(lm, lm)
    per_layer = [_count_base_params(lm, layer) for layer in layers]
    per_tensor = [parameter.numel() for parameter in lm.parameters()]
    matrices = [
        parameter
        for layer in layers
        for name, parameter in layer.named_parameters()
        if parameter.ndim == 2 and "lora_" not in name
    ]
    # A model without adapters gets the size that they would have, so that the planner can suggest LoRA.
    all_linear_adapter_params = lora_rank * sum(sum(matrix.shape) for matrix in matrices)
    return {
        "num_params": num_params,
        "layer_params": max(per_layer, default=0),
        "outer_params": num_params - sum(per_layer),
        "largest_params": max(per_tensor),
        "linear_params": sum(matrix.numel() for matrix in matrices),
        "adapter_params": (sum(per_tensor) - num_params) or all_linear_adapter_params,
    }


def _count_base_params(lm: Any, module: nn.Module) -> int:
    """The parameters in a module of `lm`, without its adapters."""
    has_adapters = hasattr(lm, "peft_config")
    return sum(parameter.numel() for parameter in module.parameters() if not (has_adapters and parameter.requires_grad))
