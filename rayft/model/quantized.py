"""Frozen linear layers in four bits, for QLoRA."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

# This many weights share one scale.
_BLOCK_SIZE = 64


class _DequantizingMatmul(torch.autograd.Function):
    """Dequantizes the weight once for each direction, so that no dequantized copy is kept between them."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, layer: Nf4Linear) -> Tensor:
        ctx.layer = layer
        ctx.dtype = inputs.dtype
        weight = layer.dequantize()
        return inputs.to(weight.dtype) @ weight.T

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return (gradient @ ctx.layer.dequantize()).to(ctx.dtype), None


class Nf4Linear(nn.Module):
    """bitsandbytes' own layer has a kind of parameter that engines cannot shard. This one has a plain one."""

    def __init__(self, linear: nn.Linear) -> None:
        from bitsandbytes.functional import quantize_4bit

        super().__init__()
        self.in_features = linear.in_features
        self.out_features = linear.out_features
        self.bias = linear.bias
        packed, self.quant_state = quantize_4bit(
            linear.weight.data,
            blocksize=_BLOCK_SIZE,
            quant_type="nf4",
            compress_statistics=True,
            # The engines shard floats only, so the bits are stored as floats.
            quant_storage=torch.float32,
        )
        self.weight = nn.Parameter(packed, requires_grad=False)

    def dequantize(self) -> Tensor:
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(self.weight.data, self.quant_state).view(self.out_features, self.in_features)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = _DequantizingMatmul.apply(inputs, self)
        return outputs if self.bias is None else outputs + self.bias


def quantize(layer: nn.Module) -> None:
    for module in list(layer.modules()):
        for name, child in module.named_children():
            if type(child) is not nn.Linear or child.weight.requires_grad:
                continue
            if child.weight.numel() % _BLOCK_SIZE == 0:
                setattr(module, name, Nf4Linear(child))
