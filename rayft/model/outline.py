"""What a model's config tells of it, before any weight is loaded."""

from __future__ import annotations

from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from rayft.config import Config
from rayft.data.images.processor import ProcessorSpec
from rayft.errors import InputError, first_line
from rayft.model.adapters import make_trainable
from rayft.model.architecture import auto_class, layer_config
from rayft.model.capabilities import ModelCapabilities
from rayft.model.experts import experts_per_token, has_separate_experts
from rayft.model.footprint import measure_footprints
from rayft.model.image_probe import probe_image_capabilities
from rayft.model.loading import can_recompute_some
from rayft.model.logits import logit_softcap
from rayft.model.lora import has_only_linear_adapters
from rayft.model.packed_model import decoder_layers
from rayft.model.probe import NotTrainable, probe_capabilities
from rayft.model.stored_quantization import dequantization_notices, unquantized_config
from rayft.model.targets import choose_targets
from rayft.model.vision import role_of, trained_roles, vision_roles
from rayft.plan.shape import ModelShape
from rayft.plan.vision import VisionShape, tower_width


@dataclass(frozen=True)
class ModelOutline:
    capabilities: ModelCapabilities
    shape: ModelShape
    trainable_params: int
    max_length: int
    # For the plan.
    notes: tuple[str, ...] = ()
    # None for a run without images.
    processor: ProcessorSpec | None = None


def check_model(
    config: Config, model_config: Any, max_length: int, special_ids: list[int], processor: ProcessorSpec | None = None
) -> ModelOutline:
    config = config.replace(use_images=processor is not None)
    stored_config = model_config
    model_config = unquantized_config(stored_config, config.model)
    lm = _without_weights(model_config, config)
    try:
        capabilities = probe_capabilities(deepcopy(model_config), max_length, config.trust_remote_code)
    except NotTrainable as reason:
        raise _not_a_language_model(config, model_config, str(reason)) from reason
    _check_vision_side(config, lm)
    vision = None
    if processor:
        capabilities, vision = probe_image_capabilities(model_config, capabilities, processor, config.trust_remote_code)
    _check_router_loss(config, model_config, capabilities)
    notes = []
    if config.train_type == "lora" and config.adapt_experts != "peft" and not config.adapter:
        notes.append(choose_targets(lm, config).description)
    if capabilities.mixers:
        notes.append(f"Examples are packed, and pass as the rows of a batch through {', '.join(capabilities.mixers)}.")
    if config.adapter:
        notes.append(f"Adapters: those of {config.adapter}, of rank {config.lora_rank}.")
    with torch.device("meta"):
        lm = make_trainable(lm, config, special_ids)
    capabilities = capabilities.with_adapters_of(lm)
    trainable_params = sum(parameter.numel() for parameter in lm.parameters() if parameter.requires_grad)
    if vision:
        vision = _with_trained_parts(vision, lm, config)
        notes.append(_describe_vision(config))
    shape = replace(_read_shape(lm, config, capabilities), vision=vision)
    notes += dequantization_notices(stored_config, config.model, shape.num_params)
    params_in_layers = shape.num_params - shape.outer_params
    if config.quant_bits and shape.linear_params < params_in_layers / 2:
        raise InputError(
            f"Most weights of {config.model} are in experts, which stay in 16 bits. Leave --quant_bits out."
        )
    return ModelOutline(
        capabilities=capabilities,
        shape=shape,
        trainable_params=trainable_params,
        max_length=max_length,
        notes=tuple(notes),
        processor=processor,
    )


def _without_weights(model_config: Any, config: Config) -> Any:
    """The model on the meta device: enough to refuse bad settings early."""
    if model_config.is_encoder_decoder:
        raise _not_a_language_model(config, model_config, "it is an encoder-decoder")
    try:
        with torch.device("meta"):
            lm = auto_class(model_config).from_config(
                deepcopy(model_config), attn_implementation="eager", trust_remote_code=config.trust_remote_code
            )
    except ImportError as error:
        raise InputError(f"{config.model} needs another package: {' '.join(str(error).split())}") from error
    except Exception as error:  # Model code checks its config in many ways.
        reason = f"transformers cannot build it ({first_line(error)})"
        raise _not_a_language_model(config, model_config, reason) from error
    if not hasattr(lm, "prepare_inputs_for_generation"):
        raise _not_a_language_model(config, model_config, "it does not generate text")
    if config.gradient_checkpointing and not lm.supports_gradient_checkpointing:
        raise InputError(f"{config.model} has no gradient checkpointing. Use --gradient_checkpointing false.")
    return lm


def _not_a_language_model(config: Config, model_config: Any, reason: str) -> InputError:
    return InputError(
        f"{config.model} ({model_config.model_type}) is not a causal language model that rayft can train: {reason}. "
        "Give a model that continues a text."
    )


def _check_vision_side(config: Config, lm: Any) -> None:
    if config.use_images and not vision_roles(lm):
        raise InputError(f"{config.model} has no vision tower that rayft can use. Give --use_images false.")
    if config.trains_vision and not config.use_images:
        raise InputError(
            "train_projector and train_vision_tower need rows with images, and a model that takes them. "
            "Leave them out, or see `rayft inspect`."
        )


def _with_trained_parts(vision: VisionShape, lm: Any, config: Config) -> VisionShape:
    roles = vision_roles(lm)
    trained = {role_of(name, roles) for name, parameter in lm.named_parameters() if parameter.requires_grad}
    for role in sorted(trained_roles(config) - trained):
        flag = "train_vision_tower" if role == "tower" else "train_projector"
        raise InputError(f"{config.adapter or config.model} has nothing to train in a {role}. Leave --{flag} out.")
    frozen = [parameter for parameter in lm.parameters() if not parameter.requires_grad]
    return replace(
        vision,
        width=tower_width(lm.config),
        trains_tower=config.train_vision_tower,
        trains_projector=config.train_projector,
        frozen_params=sum(parameter.numel() for parameter in frozen) if config.train_type == "full" else 0,
    )


def _describe_vision(config: Config) -> str:
    tower, projector = ("trained" if flag else "frozen" for flag in (config.train_vision_tower, config.train_projector))
    return f"Images: the vision tower is {tower}, and the projector is {projector}."


def _check_router_loss(config: Config, model_config: Any, capabilities: ModelCapabilities) -> None:
    if config.router_aux_loss_coef and not capabilities.has_router_logits:
        raise InputError(
            f"{config.model} ({model_config.model_type}) has no load-balancing loss of the usual kind. "
            "Leave --router_aux_loss_coef out."
        )


def _read_shape(lm: Any, config: Config, capabilities: ModelCapabilities) -> ModelShape:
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
        reentrant=capabilities.separable
        and has_only_linear_adapters(lm)
        and not (config.trust_remote_code or config.router_aux_loss_coef or config.trains_vision),
        can_recompute_some=can_recompute_some(lm),
        # Last, because measuring changes the model.
        footprints=measure_footprints(lm, eager),
    )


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
