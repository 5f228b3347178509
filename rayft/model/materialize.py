"""Brings a model from its mapped files to the device a piece at a time, so that each can be sharded before the next."""

from __future__ import annotations

import re
from collections.abc import Iterator

import torch
from torch import nn

from rayft.model.packed_model import PackedModel, decoder_layers
from rayft.model.quantized import quantize


def materialize(
    model: PackedModel, dtype: torch.dtype, trained_dtype: torch.dtype, quantized: bool, copy: bool = False
) -> Iterator[nn.Module]:
    """Each layer and then the whole model, once its remaining parameters are on the device in their precision.

    An engine that writes to the weights needs a `copy`: a page of a mapped file that was written is never freed.
    """
    kept = {*(model.lm._keep_in_fp32_modules_strict or ())}
    kept |= {*(model.lm._keep_in_fp32_modules or ())} if dtype == torch.float16 else set()
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    layers = decoder_layers(model.lm)
    inside = {id(parameter) for layer in layers for parameter in layer.parameters()}
    outside = [parameter for parameter in model.parameters() if id(parameter) not in inside]
    for piece in [*layers, model]:
        for parameter in outside if piece is model else piece.parameters():
            precise = any(re.search(pattern, names[id(parameter)]) for pattern in kept)
            wanted = trained_dtype if parameter.requires_grad else torch.float32 if precise else dtype
            parameter.data = parameter.data.to(
                model.device, wanted if parameter.is_floating_point() else None, copy=copy
            )
        for buffer in piece.buffers():
            buffer.data = buffer.data.to(model.device)
        if quantized and piece is not model:
            quantize(piece)
        yield piece
