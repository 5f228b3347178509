"""What a model's config tells of it, before any weight is loaded."""

from __future__ import annotations

from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import torch

from rayft.config import Config
from rayft.data.images.processor import ProcessorSpec
from rayft.errors import InputError, first_line
from rayft.model.adapters import make_trainable
from rayft.model.architecture import auto_class
from rayft.model.capabilities import ModelCapabilities
from rayft.model.image_probe import probe_image_capabilities
from rayft.model.probe import NotTrainable, probe_capabilities
from rayft.model.shape_reading import read_shape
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
    shape = replace(read_shape(lm, config, capabilities), vision=vision)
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
    with_nothing_to_train = trained_roles(config) - trained
    if with_nothing_to_train:
        role = min(with_nothing_to_train)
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
    tower = "trained" if config.train_vision_tower else "frozen"
    projector = "trained" if config.train_projector else "frozen"
    return f"Images: the vision tower is {tower}, and the projector is {projector}."


def _check_router_loss(config: Config, model_config: Any, capabilities: ModelCapabilities) -> None:
    if config.router_aux_loss_coef and not capabilities.has_router_logits:
        raise InputError(
            f"{config.model} ({model_config.model_type}) has no load-balancing loss of the usual kind. "
            "Leave --router_aux_loss_coef out."
        )
