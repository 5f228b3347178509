"""Attention over a flat row of examples, each of which sees only itself.

Tensor names end in their shape: H heads, T tokens, D head size; the batch dimension is always 1.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from rayft.model.gather import gather_rows
from rayft.model.kernels import KERNELS, VarlenMetadata, ungroup
from rayft.plan.accelerators import MAX_HEAD_SIZE

FLAT_ATTENTION = "rayft_flat"
# Queries per call under a mask, so that keys which none of them sees are left out.
_BLOCK = 1024
# Arguments with which a model asks for more than scaled dot products.
_UNSUPPORTED = ("softcap", "s_aux", "position_bias")


# The examples' lengths would be constants of a compiled graph.
@torch.compiler.disable
def flat_attention(
    module: torch.nn.Module | None,
    query_1HTD: Tensor,
    key_1HTD: Tensor,
    value_1HTD: Tensor,
    attention_mask: Tensor | None,
    *,
    varlen: VarlenMetadata,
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
    q, k, v, heads, sp_group = query_1HTD, key_1HTD, value_1HTD, query_1HTD.shape[1], varlen.sp_group
    if sp_group:
        q, k, v = (sp_group.gather_tokens(x, heads) for x in (q, k, v))
    if varlen.keys is not None:
        k, v = (gather_rows(x[0].transpose(0, 1), varlen.keys).transpose(0, 1)[None] for x in (k, v))
    value_size = v.shape[-1]
    output_1THD = _attend(q, k, pad_values(v, k), varlen, dropout, scaling, sliding_window)
    if output_1THD.shape[-1] != value_size:
        output_1THD = output_1THD[..., :value_size].contiguous()
    return sp_group.gather_heads(output_1THD, heads) if sp_group else output_1THD, None


def pad_values(values: Tensor, keys: Tensor) -> Tensor:
    """The fast kernels need values as wide as the keys. DeepSeek's are narrower, and zeros change nothing."""
    missing = keys.shape[-1] - values.shape[-1]
    return F.pad(values, (0, missing)) if missing > 0 else values


def _attend(
    q: Tensor, k: Tensor, v: Tensor, varlen: VarlenMetadata, dropout: float, scale: float | None, window: int | None
) -> Tensor:
    if varlen.kernel and not dropout and q.shape[-1] == v.shape[-1] <= MAX_HEAD_SIZE:
        q_THD, k_THD, v_THD = (x[0].transpose(0, 1) for x in (q, k, v))
        scale = q.shape[-1] ** -0.5 if scale is None else scale
        return KERNELS[varlen.kernel](q_THD, k_THD, v_THD, varlen, scale, window)[None]
    if q.device.type != "cpu":
        # Given grouped heads, older GPUs pick SDPA's math kernel, whose memory is quadratic.
        k, v = ungroup(k, q), ungroup(v, q)
    options = {"dropout_p": dropout, "scale": scale, "enable_gqa": q.shape[1] != k.shape[1]}
    examples = zip(q.split(varlen.lengths, 2), *(x.split(varlen.key_lengths, 2) for x in (k, v)), strict=True)
    blocks_1HTD = [block for q, k, v in examples for block in _one_example(q, k, v, window, options)]
    return torch.cat([block.transpose(1, 2) for block in blocks_1HTD], dim=1)


def _one_example(q: Tensor, k: Tensor, v: Tensor, window: int | None, options: dict[str, Any]) -> Iterator[Tensor]:
    """The output, in blocks of queries."""
    length, prefix = k.shape[2], k.shape[2] - q.shape[2]
    window = min(window or length, length)
    if window == length and not prefix:
        yield F.scaled_dot_product_attention(q, k, v, is_causal=True, **options)
    elif window == length and q.device.type == "cuda":
        from torch.nn.attention.bias import causal_lower_right

        yield F.scaled_dot_product_attention(q, k, v, causal_lower_right(q.shape[2], length), **options)
    else:
        for start, block in zip(count(prefix, _BLOCK), q.split(_BLOCK, 2)):
            keys = slice(max(0, start - window + 1), start + block.shape[2])
            mask = _reversed_mask(block, keys.stop - keys.start, window)
            yield F.scaled_dot_product_attention(block.flip(2), k[:, :, keys], v[:, :, keys], mask, **options).flip(2)


def _reversed_mask(q: Tensor, keys: int, window: int) -> Tensor:
    """With the last query first, each row of the mask is the one before moved by one. So it is a view of one line."""
    distance = torch.arange(keys - 1, -q.shape[2], -1, device=q.device)
    line = q.new_zeros(len(distance)).masked_fill_((distance < 0) | (distance >= window), -torch.inf)
    mask = line.as_strided((q.shape[2], keys), (1, 1))
    # The devices' kernels want rows that are aligned in memory.
    return mask if q.device.type == "cpu" else mask.contiguous()


def varlen_mismatch(
    kernel: str | None, device: torch.device, dtype: torch.dtype, head_size: int, sharing: bool = False
) -> str | None:
    """Why the device's attention is unfit, if it is. It is compared with SDPA on the CPU, forward and backward."""
    lengths, key_lengths = [37, 2, 150], [37, 30, 170] if sharing else None
    keys = torch.cat([torch.arange(*span) for span in [(37,), (28,), (37, 39), (20,), (39, 189)]]) if sharing else None
    generator = torch.Generator().manual_seed(0)
    *inputs, upstream = (torch.randn(1, heads, sum(lengths), head_size, generator=generator) for heads in (4, 2, 2, 4))

    def run(kernel: str | None, device: torch.device, precision: torch.dtype, window: int | None) -> list[Tensor]:
        q, k, v = (x.to(dtype).to(device, precision).requires_grad_() for x in inputs)
        varlen = VarlenMetadata(lengths, device, kernel, key_lengths, None if keys is None else keys.to(device))
        output, _ = flat_attention(None, q, k, v, None, varlen=varlen, scaling=0.1, sliding_window=window)
        gradients = torch.autograd.grad(output, (q, k, v), upstream.transpose(1, 2).to(output))
        return [x.float().cpu() for x in (output, *gradients)]

    try:
        for window in (None, 16):
            plain = run(None, torch.device("cpu"), torch.float32, window)
            for got, wanted in zip(run(kernel, device, dtype, window), plain, strict=True):
                if not (got - wanted).norm() <= 0.02 * wanted.norm():
                    return "it differs from SDPA"
    except (ImportError, AssertionError, RuntimeError, TypeError, ValueError) as error:
        return f"it does not run here ({type(error).__name__})"
    return None


AttentionInterface.register(FLAT_ATTENTION, flat_attention)
