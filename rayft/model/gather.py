"""Reads the rows of a shared prefix once for each sequence that has it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.shape = source.shape
        return source.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        [rows] = ctx.saved_tensors
        total = gradient.new_zeros(ctx.shape, dtype=torch.float32)
        total.index_add_(0, rows, gradient.float())
        return total.to(gradient.dtype), None


def gather_rows(source: Tensor, rows: Tensor) -> Tensor:
    """`source[rows]`, with the gradients of a repeated row summed in fp32. In bf16, 256 of them are off by 1.6%."""
    return _GatherRows.apply(source, rows)
