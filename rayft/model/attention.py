"""Attention over a flat row of examples, each of which sees only itself.

Tensor names end in their shape: H heads, T tokens, D head size; the batch dimension is always 1.
"""

from __future__ import annotations

import inspect
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

FLAT_ATTENTION = "rayft_flat"
# Queries per call under a sliding window, so that the mask grows with the window and not with the example.
_WINDOW_BLOCK = 1024
# Arguments with which a model asks for more than scaled dot products.
_UNSUPPORTED = ("softcap", "s_aux", "position_bias")


class Boundaries:
    """Where the examples lie in the row. Not a dataclass, because FSDP would copy one in every layer."""

    def __init__(self, lengths: list[int], device: torch.device, varlen: bool) -> None:
        self.lengths = lengths
        self.offsets = None
        if varlen:
            self.offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32).to(device, non_blocking=True)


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
    if boundaries.offsets is not None and not dropout:
        return _varlen(query_1HTD, key_1HTD, value_1HTD, boundaries, scaling, sliding_window), None
    if query_1HTD.device.type != "cpu":
        # Given grouped heads, older GPUs pick SDPA's math kernel, whose memory is quadratic.
        key_1HTD, value_1HTD = _ungroup(key_1HTD, query_1HTD), _ungroup(value_1HTD, query_1HTD)
    examples = zip(*(x.split(boundaries.lengths, dim=2) for x in (query_1HTD, key_1HTD, value_1HTD)), strict=True)
    outputs_1THD = [_one_example(q, k, v, dropout, scaling, sliding_window).transpose(1, 2) for q, k, v in examples]
    return torch.cat(outputs_1THD, dim=1), None


def _ungroup(states: Tensor, query: Tensor) -> Tensor:
    groups = query.shape[1] // states.shape[1]
    return states.repeat_interleave(groups, dim=1) if groups > 1 else states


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


def _varlen(q: Tensor, k: Tensor, v: Tensor, boundaries: Boundaries, scale: float | None, window: int | None) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    assert boundaries.offsets is not None
    q_THD, k_THD, v_THD = (x[0].transpose(0, 1) for x in (q, k, v))
    options: dict[str, Any] = {"scale": scale, "window_size": (window - 1 if window else -1, 0)}
    if "enable_gqa" in inspect.signature(varlen_attn).parameters:
        options["enable_gqa"] = q.shape[1] != k.shape[1]
    else:
        k_THD, v_THD = _ungroup(k_THD, q_THD), _ungroup(v_THD, q_THD)
    longest = max(boundaries.lengths)
    output_THD = varlen_attn(q_THD, k_THD, v_THD, boundaries.offsets, boundaries.offsets, longest, longest, **options)
    assert isinstance(output_THD, Tensor)
    return output_THD[None]


def varlen_mismatch(device: torch.device, dtype: torch.dtype, head_size: int) -> str | None:
    """Why the device's variable-length kernel is unfit, if it is. It is compared with SDPA, forward and backward."""
    lengths = [37, 2, 150]
    generator = torch.Generator().manual_seed(0)
    *inputs, upstream = (torch.randn(1, heads, sum(lengths), head_size, generator=generator) for heads in (4, 2, 2, 4))

    def run(varlen: bool, precision: torch.dtype, window: int | None) -> list[Tensor]:
        q, k, v = (x.to(device, dtype).to(precision).requires_grad_() for x in inputs)
        boundaries = Boundaries(lengths, device, varlen)
        output, _ = flat_attention(None, q, k, v, None, boundaries=boundaries, scaling=0.1, sliding_window=window)
        return [output, *torch.autograd.grad(output, (q, k, v), upstream.transpose(1, 2).to(output))]

    try:
        for window in (None, 16):
            for got, wanted in zip(run(True, dtype, window), run(False, torch.float32, window), strict=True):
                if not (got.float() - wanted).norm() <= 0.02 * wanted.norm():
                    return "it differs from SDPA"
    except (ImportError, RuntimeError, TypeError, ValueError) as error:
        return f"it does not run here ({type(error).__name__})"
    return None


AttentionInterface.register(FLAT_ATTENTION, flat_attention)
