"""The class that a model is built as."""

from __future__ import annotations

from typing import Any

from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)


def auto_class(model_config: Any) -> Any:
    """The loader that gives the class which config.json names. Servers load that class, so an adapter must fit it."""
    own_code = getattr(model_config, "auto_map", None) or {}
    named = model_config.architectures or []
    causal_class = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_config.model_type)
    if model_config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return AutoModelForCausalLM if causal_class in named else AutoModelForImageTextToText
    if "AutoModelForImageTextToText" in own_code and "AutoModelForCausalLM" not in own_code:
        return AutoModelForImageTextToText
    return AutoModelForCausalLM
