"""Brings a model from its mapped files to the device a piece at a time, so that each can be sharded before the next."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from rayft.model.packed_model import PackedModel, decoder_layers
from rayft.model.quantized import quantize


def materialize(
    model: PackedModel,
    dtype: torch.dtype,
    trained_dtype: torch.dtype,
    quant_bits: int,
    copy: bool = False,
    placement: dict[nn.Module, torch.device] | None = None,
) -> Iterator[nn.Module]:
    """Yields each layer and then the whole model, once its parameters are on the device in their dtype.

    An engine that writes to the weights needs a `copy`: a page of a mapped file that was written is never freed.
    `placement` has the layers that go to another device than the model's. A quantized one cannot move later.
    """
    fp32_patterns = _fp32_patterns(model.lm, dtype)
    names = {id(parameter): name for name, parameter in model.named_parameters()}

    def target_dtype(parameter: nn.Parameter) -> torch.dtype | None:
        if not parameter.is_floating_point():
            return None
        if parameter.requires_grad:
            return trained_dtype
        if any(re.search(pattern, names[id(parameter)]) for pattern in fp32_patterns):
            return torch.float32
        return dtype

    def move(parameters: Iterable[nn.Parameter], buffers: Iterable[torch.Tensor], device: torch.device) -> None:
        for parameter in parameters:
            parameter.data = parameter.data.to(device, target_dtype(parameter), copy=copy)
        for buffer in buffers:
            buffer.data = buffer.data.to(device)

    placement = placement or {}
    layers = decoder_layers(model.lm)
    # Found first, since sharding and quantizing replace the layers' parameters.
    in_layers = {id(parameter) for layer in layers for parameter in layer.parameters()}
    outside_layers = [parameter for parameter in model.parameters() if id(parameter) not in in_layers]
    for layer in layers:
        move(layer.parameters(), layer.buffers(), placement.get(layer, model.device))
        if quant_bits:
            quantize(layer, quant_bits)
        yield layer
    move(outside_layers, model.buffers(), model.device)
    yield model


def _fp32_patterns(lm: Any, dtype: torch.dtype) -> set[str]:
    """For the names of the weights that transformers would keep in fp32."""
    patterns = set(lm._keep_in_fp32_modules_strict or ())
    if dtype == torch.float16:
        patterns.update(lm._keep_in_fp32_modules or ())
    return patterns
