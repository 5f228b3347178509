"""fp32 matrix products through oneDNN, on CPUs where that is much faster than torch's default.

The default is MKL, which reaches half of oneDNN's speed on some of AMD's processors. Both compute in plain fp32.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rayft.model.threads import limited_threads

# For narrower matrices or fewer rows, the copies into oneDNN's format cost more than they save.
_MIN_WIDTH = 128
_MIN_ROWS = 16
# A wide margin, so that noise does not change the choice, and with it the rounding, from run to run.
_MIN_SPEEDUP = 1.3
_TIMING_REPEATS = 8


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # ZeRO-3 replaces `F.linear` with a function that knows nothing of oneDNN.
    return torch.ops.aten.linear(x.to_mkldnn(), weight, bias).to_dense()


def onednn_matmul(gradient: Tensor, weight: Tensor) -> Tensor:
    """`gradient @ weight`, without a transposed copy of the weight."""
    size = [*gradient.shape[:-1], weight.shape[1]]
    return torch.ops.aten.mkldnn_linear_backward_input(size, gradient.to_mkldnn(), weight).to_dense()


class _Linear(torch.autograd.Function):
    """Left to itself, autograd would keep a copy of the input, also for a frozen weight."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return onednn_linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        input_needs_grad, weight_needs_grad, bias_needs_grad = ctx.needs_input_grad
        rows = gradient.flatten(0, -2)
        return (
            onednn_matmul(gradient, weight) if input_needs_grad else None,
            onednn_matmul(rows.T, x.flatten(0, -2)) if weight_needs_grad else None,
            rows.sum(0) if bias_needs_grad else None,
        )


class _OnednnLinear(nn.Linear):
    """A class, since the compiler would make new graphs for each layer that had a `forward` of its own."""

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or x.numel() < _MIN_ROWS * self.in_features:
            return super().forward(x)
        return _Linear.apply(x, self.weight, self.bias)


def use_onednn_if_faster(lm: nn.Module) -> bool:
    """For a model that computes in fp32 on the CPU. Returns whether its wide linear layers now use oneDNN."""
    linear_layers = [module for module in lm.modules() if type(module) is nn.Linear]
    wide = [layer for layer in linear_layers if min(layer.in_features, layer.out_features) >= _MIN_WIDTH]
    if not wide or not onednn_is_faster():
        return False
    for layer in wide:
        layer.__class__ = _OnednnLinear
    return True


def onednn_is_faster() -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    x = torch.ones(512, 768)
    weight = torch.ones(768, 768)

    def seconds(product: Callable[[Tensor, Tensor], Tensor]) -> float:
        # This thread's own time, since other processes are still starting.
        started = time.thread_time()
        product(x, weight)
        return time.thread_time() - started

    default_times = []
    onednn_times = []
    with limited_threads(1):
        for _ in range(_TIMING_REPEATS):
            default_times.append(seconds(F.linear))
            onednn_times.append(seconds(onednn_linear))
    return min(default_times) > _MIN_SPEEDUP * min(onednn_times)
