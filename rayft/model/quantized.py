"""Frozen linear layers in four bits, for QLoRA."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn


class _Product(torch.autograd.Function):
    """Unpacks the weight once for each direction, so that no unpacked copy is kept between them."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, layer: Nf4Linear) -> Tensor:
        ctx.layer, ctx.dtype = layer, inputs.dtype
        weight = layer.unpack()
        return inputs.to(weight.dtype) @ weight.T

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return (gradient @ ctx.layer.unpack()).to(ctx.dtype), None


class Nf4Linear(nn.Module):
    """bitsandbytes' own layer has a kind of parameter that engines cannot shard. This one has a plain one."""

    def __init__(self, linear: nn.Linear) -> None:
        from bitsandbytes.functional import quantize_4bit

        super().__init__()
        self.in_features, self.out_features, self.bias = linear.in_features, linear.out_features, linear.bias
        # The engines shard floats only, so the bits are held as such.
        options = {"quant_type": "nf4", "compress_statistics": True, "quant_storage": torch.float32}
        packed, self.scales = quantize_4bit(linear.weight.data, blocksize=64, **options)
        self.weight = nn.Parameter(packed, requires_grad=False)

    def unpack(self) -> Tensor:
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(self.weight.data, self.scales).view(self.out_features, self.in_features)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = _Product.apply(inputs, self)
        return outputs if self.bias is None else outputs + self.bias


def quantize(layer: nn.Module) -> None:
    for module in list(layer.modules()):
        for name, child in module.named_children():
            if type(child) is nn.Linear and not child.weight.requires_grad and child.weight.numel() % 64 == 0:
                setattr(module, name, Nf4Linear(child))
