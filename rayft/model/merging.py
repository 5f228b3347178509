"""Merges an adapter into its base model one layer at a time, as the weights are asked for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn

from rayft.errors import InputError, first_line
from rayft.model.architecture import output_layer_of, shared_weights


def merging(adapted: Any) -> tuple[Any, Callable[[Tensor], Tensor]]:
    """The plain model, whose weights stay as they are, and a function that gives the merged value of each."""
    was_tied = _is_tied(adapted.get_base_model())
    _untie_if_adapted(adapted)
    _refuse_shared_weights(adapted.get_base_model())
    adapters: dict[nn.Module, list[Any]] = defaultdict(list)
    for module in adapted.modules():
        if isinstance(module, BaseTunerLayer):
            adapters[module.get_base_layer()].append(module)
    layer_of: dict[Tensor, nn.Module] = {
        parameter: layer for layer in adapters for parameter in layer.parameters(recurse=False)
    }
    # A layer's weight and bias are merged together. Each waits here until it is asked for.
    merged: dict[Tensor, Tensor] = {}

    def merged_value(parameter: Tensor) -> Tensor:
        if parameter in layer_of and parameter not in merged:
            layer = layer_of[parameter]
            merged.update(_merge_layer(layer, adapters[layer]))
        return merged.pop(parameter, parameter)

    trained_copies = _trained_copies(adapted)
    lm = adapted.unload()
    for path, module in trained_copies.items():
        lm.set_submodule(path, module)
    # Also where the adapter holds a whole copy of one side.
    if was_tied and not _is_tied(lm):
        lm.config.tie_word_embeddings = False
        lm.config.get_text_config().tie_word_embeddings = False
    return lm, merged_value


def _refuse_shared_weights(lm: Any) -> None:
    shared = shared_weights(lm)
    for path, module in lm.named_modules():
        if isinstance(module, LoraLayer) and not shared.isdisjoint(module.get_base_layer().parameters(recurse=False)):
            raise InputError(
                f"The adapter cannot be merged: {path} shares its weight with other layers. "
                "Export it without --merge, or train with --target_modules all-linear, which leaves such layers out."
            )


def _trained_copies(adapted: Any) -> dict[str, nn.Module]:
    """The modules of `modules_to_save`, by path. Unloading puts the untrained ones back."""
    return {
        path: module.modules_to_save[adapted.active_adapter]
        for path, module in adapted.get_base_model().named_modules()
        if isinstance(module, ModulesToSaveWrapper)
    }


def _merge_layer(layer: nn.Module, adapters: list[Any]) -> dict[Tensor, Tensor]:
    """PEFT merges in place, so it gets fp32 copies. The layer then gets its mapped weights back."""
    originals = {parameter: parameter.data for parameter in layer.parameters(recurse=False)}
    for parameter in originals:
        parameter.data = parameter.data.float().clone()
    for adapter in adapters:
        try:
            adapter.merge()
        except (RuntimeError, ValueError) as error:
            raise InputError(
                f"PEFT cannot merge this adapter: {first_line(error)} Export it without --merge."
            ) from error
    merged: dict[Tensor, Tensor] = {}
    for parameter, original in originals.items():
        merged[parameter] = parameter.data
        parameter.data = original
    return merged


def _untie_if_adapted(adapted: Any) -> None:
    """An adapter on the embeddings or on the output layer changes only that side of a weight that they share."""
    lm = adapted.get_base_model()
    embeddings = lm.get_input_embeddings()
    output_layer = output_layer_of(lm)
    if not isinstance(embeddings, LoraLayer) and not isinstance(output_layer, LoraLayer):
        return
    embeddings = _innermost_layer(embeddings)
    output_layer = _innermost_layer(output_layer)
    if embeddings.weight is output_layer.weight:
        output_layer.weight = nn.Parameter(output_layer.weight.data)


def _is_tied(lm: Any) -> bool:
    output_layer = output_layer_of(lm)
    if output_layer is None:
        return False
    output_weights = set(output_layer.parameters())
    return any(weight in output_weights for weight in lm.get_input_embeddings().parameters())


def _innermost_layer(wrapped: nn.Module) -> Any:
    """The module that owns the weight, inside any of PEFT's wrappers."""
    return next(module for module in wrapped.modules() if "weight" in dict(module.named_parameters(recurse=False)))
