"""Attention over a flat row of examples, each of which sees only itself.

Tensor names end in their shape: H heads, T tokens, D head size; the batch dimension is always 1.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from rayft.model.kernels import KERNELS, Boundaries, ungroup

FLAT_ATTENTION = "rayft_flat"
# Queries per call under a sliding window, so that the mask grows with the window and not with the example.
_WINDOW_BLOCK = 1024
# Arguments with which a model asks for more than scaled dot products.
_UNSUPPORTED = ("softcap", "s_aux", "position_bias")


def flat_attention(
    module: torch.nn.Module | None,
    query_1HTD: Tensor,
    key_1HTD: Tensor,
    value_1HTD: Tensor,
    attention_mask: Tensor | None,
    *,
    boundaries: Boundaries,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    for name, value in [("a mask", attention_mask), *((name, extras.get(name)) for name in _UNSUPPORTED)]:
        if value is not None:
            raise NotImplementedError(f"its attention uses {name}")
    # Under autocast, rotary embeddings leave queries and keys in fp32.
    query_1HTD, key_1HTD = query_1HTD.to(value_1HTD.dtype), key_1HTD.to(value_1HTD.dtype)
    if boundaries.kernel and not dropout:
        q_THD, k_THD, v_THD = (x[0].transpose(0, 1) for x in (query_1HTD, key_1HTD, value_1HTD))
        scale = q_THD.shape[-1] ** -0.5 if scaling is None else scaling
        return KERNELS[boundaries.kernel](q_THD, k_THD, v_THD, boundaries, scale, sliding_window)[None], None
    if query_1HTD.device.type != "cpu":
        # Given grouped heads, older GPUs pick SDPA's math kernel, whose memory is quadratic.
        key_1HTD, value_1HTD = ungroup(key_1HTD, query_1HTD), ungroup(value_1HTD, query_1HTD)
    examples = zip(*(x.split(boundaries.lengths, dim=2) for x in (query_1HTD, key_1HTD, value_1HTD)), strict=True)
    outputs_1THD = [_one_example(q, k, v, dropout, scaling, sliding_window).transpose(1, 2) for q, k, v in examples]
    return torch.cat(outputs_1THD, dim=1), None


def _one_example(q: Tensor, k: Tensor, v: Tensor, dropout: float, scale: float | None, window: int | None) -> Tensor:
    options: dict[str, Any] = {"dropout_p": dropout, "scale": scale, "enable_gqa": q.shape[1] != k.shape[1]}
    length = q.shape[2]
    if window is None or length <= window:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, **options)
    positions = torch.arange(length, device=q.device)
    blocks = []
    for start in range(0, length, _WINDOW_BLOCK):
        queries = slice(start, start + _WINDOW_BLOCK)
        keys = slice(max(0, start - window + 1), start + _WINDOW_BLOCK)
        distance = positions[queries, None] - positions[None, keys]
        visible = (distance >= 0) & (distance < window)
        blocks.append(
            F.scaled_dot_product_attention(q[:, :, queries], k[:, :, keys], v[:, :, keys], visible, **options)
        )
    return torch.cat(blocks, dim=2)


def varlen_mismatch(kernel: str, device: torch.device, dtype: torch.dtype, head_size: int) -> str | None:
    """Why the device's variable-length kernel is unfit, if it is. It is compared with SDPA, forward and backward."""
    lengths = [37, 2, 150]
    generator = torch.Generator().manual_seed(0)
    *inputs, upstream = (torch.randn(1, heads, sum(lengths), head_size, generator=generator) for heads in (4, 2, 2, 4))

    def run(varlen: bool, precision: torch.dtype, window: int | None) -> list[Tensor]:
        q, k, v = (x.to(device, dtype).to(precision).requires_grad_() for x in inputs)
        boundaries = Boundaries(lengths, device, kernel if varlen else None)
        output, _ = flat_attention(None, q, k, v, None, boundaries=boundaries, scaling=0.1, sliding_window=window)
        return [output, *torch.autograd.grad(output, (q, k, v), upstream.transpose(1, 2).to(output))]

    try:
        for window in (None, 16):
            for got, wanted in zip(run(True, dtype, window), run(False, torch.float32, window), strict=True):
                if not (got.float() - wanted).norm() <= 0.02 * wanted.norm():
                    return "it differs from SDPA"
    except (ImportError, AssertionError, RuntimeError, TypeError, ValueError) as error:
        return f"it does not run here ({type(error).__name__})"
    return None


AttentionInterface.register(FLAT_ATTENTION, flat_attention)
