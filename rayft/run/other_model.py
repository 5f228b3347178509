"""Finds and checks a teacher, or a reference that has weights of its own, before any weight is loaded."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from rayft.checkpoint.locate import find_trained
from rayft.checkpoint.trained import TrainedModel
from rayft.config import Config
from rayft.data.images.loading import give_the_same
from rayft.data.images.processor import ProcessorSpec
from rayft.data.images.setup import spec_with_processor
from rayft.data.max_length import longest_allowed
from rayft.data.prepared import tokenizer_behaviour
from rayft.data.tokenizer_loading import hub_commit, load_model_config, load_tokenizer
from rayft.errors import InputError
from rayft.model.outline import ModelOutline, check_model
from rayft.run import preflight
from rayft.trainer.job import OtherModel


def find_other_model(config: Config, tokenizer: Any, needs_weights: bool = True) -> TrainedModel | None:
    """The one that the settings name, if any. It must have the policy's `tokenizer`, unless that is None."""
    if not config.other_model:
        if config.traits.needs == "teacher":
            raise InputError("distill needs a teacher. Give --teacher_model, a model with the same tokenizer.")
        return None
    other = find_trained(config.other_model, None, config.trust_remote_code, base_flag="base_model_name_or_path")
    # It brings the config of a model on the hub into the cache.
    load_model_config(other.config)
    other = replace(other, config=other.config.replace(model_revision=hub_commit(other.config)))
    if needs_weights:
        preflight.check_weights(other.config.model)
    if other.kind == "model" and other.config.model == config.model:
        # The policy's own base is prepared as the policy is.
        revision = config.model_revision or other.config.model_revision
        return replace(other, config=other.config.replace(rope_scaling=config.rope_scaling, model_revision=revision))
    if tokenizer is not None:
        _check_same_tokenizer(config, other, tokenizer)
    return other


def _check_same_tokenizer(config: Config, other: TrainedModel, tokenizer: Any) -> None:
    own, _ = load_tokenizer(other.config, own_folder=other.tokenizer_folder)
    if tokenizer_behaviour(own) != tokenizer_behaviour(tokenizer):
        raise InputError(
            f"The {config.traits.needs} {config.other_model} has another tokenizer than {config.model}, so their "
            "tokens cannot be compared. Give a model of the same family, with the same added tokens."
        )


def outline_other_model(
    config: Config, other: TrainedModel, max_length: int, tokenizer: Any, processor: ProcessorSpec | None
) -> OtherModel:
    # It is outlined as the frozen base of an adapter.
    settings = other.config.model_dump(include={"model", "model_revision", "rope_scaling", "trust_remote_code"})
    frozen = Config(**settings, objective="dpo", max_length=max_length)
    model_config = load_model_config(frozen)
    name = f"The {config.traits.needs} {other.location}"
    context = longest_allowed(frozen, model_config.get_text_config(), warnings=[])
    if context < max_length:
        raise InputError(f"{name} has positions for only {context:,} tokens. Use --max_length {context}.")
    if processor:
        image_settings = config.model_dump(include={"max_pixels", "processor_kwargs"})
        own = spec_with_processor(frozen.replace(**image_settings), model_config, load_tokenizer(frozen)[0]).processor
        if not own or not give_the_same(own, processor):
            raise InputError(f"{name} has another image processor than {config.model}. Give one of the same family.")
    outline = check_model(frozen, model_config, max_length, special_ids=[], processor=processor)
    if (config.sequence_parallel_size or 1) > (outline.shape.num_heads if outline.shape.separable else 1):
        raise InputError(f"{name} cannot be split over so many workers. Leave --sequence_parallel_size out.")
    return OtherModel(model=other, outline=outline, new_token_ids=tokenizer.new_token_ids if tokenizer else [])


def with_other_model(outline: ModelOutline, other: OtherModel | None) -> ModelOutline:
    if other is None:
        return outline
    notes = [f"{other.model.location} is off the fast path: {note}." for note in other.outline.capabilities.notes]
    skips_layers = outline.capabilities.skips_layers or other.outline.capabilities.skips_layers
    outline = replace(outline, capabilities=replace(outline.capabilities, skips_layers=skips_layers))
    return replace(outline, shape=outline.shape.beside(other.outline.shape), notes=(*outline.notes, *notes))
