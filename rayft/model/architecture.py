"""The class that a model is built as, and its text side."""

from __future__ import annotations

from collections import Counter
from itertools import chain
from typing import Any

import torch
import transformers
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, GradientCheckpointingLayer, PreTrainedModel
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)


class _ClassLoader:
    """One class, with the methods of an automatic loader."""

    def __init__(self, model_class: Any) -> None:
        self._class = model_class
        self.__name__ = model_class.__name__
        self.from_pretrained = model_class.from_pretrained

    def from_config(self, config: Any, *, dtype: torch.dtype | None = None, **_: Any) -> Any:
        """With eager attention."""
        lm = self._class(config).to(dtype or config.dtype)
        lm.set_attn_implementation("eager")
        return lm


def auto_class(model_config: Any) -> Any:
    """The loader that gives the class which config.json names. Servers load that class, so an adapter must fit it."""
    own_code = getattr(model_config, "auto_map", None) or {}
    named = model_config.architectures or []
    # The text side of some multimodal models can be saved alone, and no automatic loader knows its config.
    is_known = model_config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    if not is_known and not own_code and named and named[0] in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values():
        return _ClassLoader(getattr(transformers, named[0]))
    causal_class = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_config.model_type)
    if model_config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return AutoModelForCausalLM if causal_class in named else AutoModelForImageTextToText
    if "AutoModelForImageTextToText" in own_code and "AutoModelForCausalLM" not in own_code:
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def layer_config(model_config: Any) -> Any:
    """The text config. Where sizes differ by layer and it refuses to give one, the first layer's."""
    text_config = model_config.get_text_config()
    return text_config.per_layer_config[0] if getattr(text_config, "is_heterogeneous", False) else text_config


def output_layer_of(lm: Any) -> Any:
    """Some multimodal classes hold a whole language model, and do not pass the question on to it."""
    models = (module for module in lm.modules() if isinstance(module, PreTrainedModel))
    layers = (model.get_output_embeddings() for model in models)
    return next((layer for layer in layers if layer is not None), None)


def embedding_paths(lm: Any) -> list[str]:
    """Those of the input embeddings and of the output layer."""
    layers = (lm.get_input_embeddings(), output_layer_of(lm))
    return [path for path, module in lm.named_modules() if module in layers]


def text_decoder(lm: Any) -> Any:
    """The module from token ids to the last hidden states. For some classes transformers gives one further out."""
    decoder = lm.get_decoder()
    output_layer = output_layer_of(lm)
    embeddings = lm.get_input_embeddings()
    if decoder is output_layer:
        return lm.base_model
    if output_layer not in decoder.modules():
        return decoder
    inner = (child for child in decoder.children() if child is not embeddings and embeddings in child.modules())
    return next(inner, decoder)


def repeated_layers(lm: Any, stack: nn.Module) -> list[Any]:
    """The blocks of the text decoder, or of a tower."""
    lists = [module for module in stack.modules() if isinstance(module, nn.ModuleList)]
    class_names = {*(lm._no_split_modules or ()), GradientCheckpointingLayer.__name__}
    layers: list[Any] = []
    for layer in chain.from_iterable(lists):
        # FSDP gives a layer a subclass of its own, so its base classes count too.
        is_layer = any(kind.__name__ in class_names for kind in type(layer).__mro__)
        if is_layer and not (layers and layer in layers[-1].modules()):
            layers.append(layer)
    return layers


def unused_towers(lm: Any) -> list[str]:
    """In a multimodal model, the outermost modules that text never passes through. They would get no gradients."""
    if lm.config.get_text_config() is lm.config:
        return []
    used = {text_decoder(lm), lm.get_input_embeddings(), output_layer_of(lm)}

    def search(parent: nn.Module, prefix: str) -> list[str]:
        if parent in used:
            return []
        names = []
        for name, child in parent.named_children():
            if used.isdisjoint(child.modules()):
                names.append(prefix + name)
            else:
                names += search(child, f"{prefix}{name}.")
        return names

    return search(lm, "")


def shared_weights(lm: Any) -> set[nn.Parameter]:
    """The weights that several modules hold. Each of those modules would get an adapter of its own."""
    holders = Counter(weight for module in lm.modules() for weight in module.parameters(recurse=False))
    return {weight for weight, count in holders.items() if count > 1}
