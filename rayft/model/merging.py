"""Merges an adapter into its base model one layer at a time, as the weights are asked for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn


def merging(adapted: Any) -> tuple[Any, Callable[[Tensor], Tensor]]:
    """The plain model, whose weights stay as they are, and a function that gives the merged value of each."""
    _untie_if_adapted(adapted)
    adapters: dict[nn.Module, list[Any]] = defaultdict(list)
    for module in adapted.modules():
        if isinstance(module, BaseTunerLayer):
            adapters[module.get_base_layer()].append(module)
    owners: dict[Tensor, nn.Module] = {
        parameter: layer for layer in adapters for parameter in layer.parameters(recurse=False)
    }
    ready: dict[Tensor, Tensor] = {}

    def merged(parameter: Tensor) -> Tensor:
        if parameter in owners and parameter not in ready:
            mapped = {own: own.data for own in owners[parameter].parameters(recurse=False)}
            for own in mapped:
                own.data = own.data.float().clone()
            for adapter in adapters[owners[parameter]]:
                adapter.merge()
            for own, data in mapped.items():
                ready[own], own.data = own.data, data
        return ready.pop(parameter, parameter)

    return adapted.unload(), merged


def _untie_if_adapted(adapted: Any) -> None:
    """An adapter on the embeddings or on the output layer changes only that side of a weight that they share."""
    lm = adapted.get_base_model()
    sides = [lm.get_input_embeddings(), lm.get_output_embeddings()]
    if not any(isinstance(side, LoraLayer) for side in sides):
        return
    embeddings, output = (next(m for m in side.modules() if "weight" in m._parameters) for side in sides)
    if embeddings.weight is output.weight:
        output.weight = nn.Parameter(output.weight.data)
        lm.config.tie_word_embeddings = lm.config.get_text_config().tie_word_embeddings = False
