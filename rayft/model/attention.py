"""Attention over a packed row of sequences, each of which sees only itself.

Tensor names end in their shape: H heads, T tokens, D head size; the batch dimension is always 1.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from rayft.model.gather import gather_rows
from rayft.model.kernels import KERNELS, VarlenMetadata, repeat_kv
from rayft.model.scored_attention import AttentionRules, attend_with_scores
from rayft.plan.accelerators import MAX_HEAD_SIZE

FLAT_ATTENTION = "rayft_flat"
# Queries per call under a mask, so that keys which none of them sees are left out.
_QUERY_BLOCK = 1024
# Any other tensor among the arguments asks for more than this attention does.
_HARMLESS_TENSORS = ("position_ids", "cache_position")
# The relative error that a device's kernel may have in 16 bits.
_KERNEL_TOLERANCE = 0.02


# The sequences' lengths would be constants of a compiled graph.
@torch.compiler.disable
def flat_attention(
    module: torch.nn.Module | None,
    query_1HTD: Tensor,
    key_1HTD: Tensor,
    value_1HTD: Tensor,
    attention_mask: Tensor | None,
    *,
    varlen: VarlenMetadata | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    """Models pass their sinks under one of two names."""
    if varlen is None:
        raise NotImplementedError("it passes no arguments on to its attention")
    if attention_mask is not None:
        raise NotImplementedError("its attention uses a mask")
    for name, value in extras.items():
        if isinstance(value, Tensor) and name not in _HARMLESS_TENSORS:
            raise NotImplementedError(f"its attention uses {name}")
    rows = len(query_1HTD)
    if rows > 1:
        # Inside a mixer, the sequences are the rows of a batch.
        query_1HTD = _as_one_row(query_1HTD)
        key_1HTD = _as_one_row(key_1HTD)
        value_1HTD = _as_one_row(value_1HTD)
    # Under autocast, rotary embeddings leave queries and keys in fp32.
    query_1HTD = query_1HTD.to(value_1HTD.dtype)
    key_1HTD = key_1HTD.to(value_1HTD.dtype)
    num_heads = query_1HTD.shape[1]
    value_size = value_1HTD.shape[-1]
    sinks_H = sinks if s_aux is None else s_aux

    sp_group = varlen.sp_group
    if sp_group:
        query_1HTD = sp_group.gather_tokens(query_1HTD, num_heads)
        key_1HTD = sp_group.gather_tokens(key_1HTD, num_heads)
        value_1HTD = sp_group.gather_tokens(value_1HTD, num_heads)
        sinks_H = None if sinks_H is None else sp_group.own_heads(sinks_H)
    if varlen.key_indices is not None:
        key_1HTD = _select_tokens(key_1HTD, varlen.key_indices)
        value_1HTD = _select_tokens(value_1HTD, varlen.key_indices)

    # Some models give their window and their chunks only through a mask, and there is none here.
    config: Any = getattr(module, "config", None)
    layer_type = _layer_type(module, config)
    if layer_type == "chunked_attention":
        varlen = varlen.in_chunks(config.attention_chunk_size, query_1HTD.device)
    elif layer_type == "sliding_attention" and not sliding_window:
        sliding_window = getattr(config, "sliding_window", None)

    value_1HTD = pad_values(value_1HTD, key_1HTD)
    scale = query_1HTD.shape[-1] ** -0.5 if scaling is None else scaling
    rules = AttentionRules(scale=scale, window=sliding_window, dropout=dropout, softcap=softcap, sinks_H=sinks_H)
    if varlen.attend_with_cache:
        output_1THD = varlen.attend_with_cache(query_1HTD, key_1HTD, value_1HTD, rules)
    elif rules.needs_scores:
        output_1THD = _each_sequence(partial(attend_with_scores, rules=rules), query_1HTD, key_1HTD, value_1HTD, varlen)
    else:
        output_1THD = _attend(query_1HTD, key_1HTD, value_1HTD, varlen, dropout, scaling, sliding_window)
    if output_1THD.shape[-1] != value_size:
        output_1THD = output_1THD[..., :value_size].contiguous()
    if sp_group:
        output_1THD = sp_group.gather_heads(output_1THD, num_heads)
    if rows > 1:
        return output_1THD.view(rows, -1, num_heads, value_size), None
    return output_1THD, None


def _as_one_row(states: Tensor) -> Tensor:
    return states.transpose(0, 1).flatten(1, 2)[None]


def _layer_type(module: torch.nn.Module | None, config: Any) -> str | None:
    layer_types = getattr(config, "layer_types", None)
    index = getattr(module, "layer_idx", None)
    return layer_types[index] if layer_types and index is not None and index < len(layer_types) else None


def _select_tokens(states_1HTD: Tensor, indices: Tensor) -> Tensor:
    states_THD = states_1HTD[0].transpose(0, 1)
    return gather_rows(states_THD, indices).transpose(0, 1)[None]


def pad_values(values: Tensor, keys: Tensor) -> Tensor:
    """The fast kernels need values as wide as the keys. DeepSeek's are narrower, and zeros change nothing."""
    missing = keys.shape[-1] - values.shape[-1]
    return F.pad(values, (0, missing)) if missing > 0 else values


def _attend(
    q: Tensor, k: Tensor, v: Tensor, varlen: VarlenMetadata, dropout: float, scale: float | None, window: int | None
) -> Tensor:
    """From inputs of 1HTD to an output of 1THD: with the device's kernel, or else with SDPA for each sequence."""
    head_size = q.shape[-1]
    if varlen.kernel and not dropout and head_size == v.shape[-1] and head_size <= MAX_HEAD_SIZE:
        q_THD, k_THD, v_THD = (states[0].transpose(0, 1) for states in (q, k, v))
        if scale is None:
            scale = head_size**-0.5
        return KERNELS[varlen.kernel](q_THD, k_THD, v_THD, varlen, scale, window)[None]

    k, v, options = _for_sdpa(q, k, v, dropout, scale)
    return _each_sequence(partial(_attend_in_sequence, window=window, options=options), q, k, v, varlen)


def attend_in_one_sequence(q: Tensor, k: Tensor, v: Tensor, rules: AttentionRules) -> Tensor:
    """From inputs of 1HTD to an output of THD. The queries are the sequence's last tokens."""
    if rules.needs_scores:
        blocks_1HTD = attend_with_scores(q, k, v, rules)
    else:
        k, v, options = _for_sdpa(q, k, v, rules.dropout, rules.scale)
        blocks_1HTD = _attend_in_sequence(q, k, v, rules.window, options)
    return torch.cat([block[0].transpose(0, 1) for block in blocks_1HTD])


def _for_sdpa(
    q: Tensor, k: Tensor, v: Tensor, dropout: float, scale: float | None
) -> tuple[Tensor, Tensor, dict[str, Any]]:
    if q.device.type != "cpu":
        # Given grouped heads, older GPUs pick SDPA's math kernel, whose memory is quadratic.
        k = repeat_kv(k, q)
        v = repeat_kv(v, q)
    return k, v, {"dropout_p": dropout, "scale": scale, "enable_gqa": q.shape[1] != k.shape[1]}


def _each_sequence(
    attend: Callable[[Tensor, Tensor, Tensor], Iterator[Tensor]],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    varlen: VarlenMetadata,
) -> Tensor:
    queries = q.split(varlen.lengths, dim=2)
    keys = k.split(varlen.key_lengths, dim=2)
    values = v.split(varlen.key_lengths, dim=2)
    blocks_1HTD: list[Tensor] = []
    for query, key, value in zip(queries, keys, values, strict=True):
        blocks_1HTD.extend(attend(query, key, value))
    return torch.cat([block.transpose(1, 2) for block in blocks_1HTD], dim=1)


def _attend_in_sequence(
    q: Tensor, k: Tensor, v: Tensor, window: int | None, options: dict[str, Any]
) -> Iterator[Tensor]:
    """The output, in blocks of queries. After a shared prefix, the queries are the sequence's last tokens."""
    length = k.shape[2]
    prefix_length = length - q.shape[2]
    window = min(window or length, length)
    if window == length and not prefix_length:
        yield F.scaled_dot_product_attention(q, k, v, is_causal=True, **options)
    elif window == length and q.device.type == "cuda":
        from torch.nn.attention.bias import causal_lower_right

        yield F.scaled_dot_product_attention(q, k, v, causal_lower_right(q.shape[2], length), **options)
    else:
        for start, block in zip(count(prefix_length, _QUERY_BLOCK), q.split(_QUERY_BLOCK, dim=2)):
            visible = slice(max(0, start - window + 1), start + block.shape[2])
            mask = _reversed_mask(block, visible.stop - visible.start, window)
            keys = k[:, :, visible]
            values = v[:, :, visible]
            yield F.scaled_dot_product_attention(block.flip(2), keys, values, mask, **options).flip(2)


def _reversed_mask(q: Tensor, num_keys: int, window: int) -> Tensor:
    """With the last query first, each row of the mask is the one before shifted by one. So it is a view of one line."""
    num_queries = q.shape[2]
    distance = torch.arange(num_keys - 1, -num_queries, -1, device=q.device)
    is_hidden = (distance < 0) | (distance >= window)
    line = q.new_zeros(len(distance)).masked_fill_(is_hidden, -torch.inf)
    mask = line.as_strided((num_queries, num_keys), (1, 1))
    # The devices' kernels need rows that are aligned in memory.
    return mask if q.device.type == "cpu" else mask.contiguous()


def varlen_mismatch(
    kernel: str | None, device: torch.device, dtype: torch.dtype, head_size: int, sharing: bool = False
) -> str | None:
    """Why the device's attention cannot be used, or None. It is compared with SDPA on the CPU, forward and backward."""
    lengths = [37, 2, 150]
    key_lengths = None
    key_indices = None
    if sharing:
        # The second and the third sequence begin with 28 and 20 tokens of the first.
        key_lengths = [37, 28 + 2, 20 + 150]
        key_indices = torch.tensor([*range(37), *range(28), *range(37, 39), *range(20), *range(39, 189)])
    generator = torch.Generator().manual_seed(0)
    qkv = [torch.randn(1, heads, sum(lengths), head_size, generator=generator) for heads in (4, 2, 2)]
    grad_output = torch.randn(qkv[0].shape, generator=generator).transpose(1, 2)

    def run(kernel: str | None, device: torch.device, precision: torch.dtype, window: int | None) -> list[Tensor]:
        q, k, v = (states.to(dtype).to(device, precision).requires_grad_() for states in qkv)
        indices = None if key_indices is None else key_indices.to(device)
        varlen = VarlenMetadata(lengths, device, kernel, key_lengths=key_lengths, key_indices=indices)
        output, _ = flat_attention(None, q, k, v, None, varlen=varlen, scaling=0.1, sliding_window=window)
        gradients = torch.autograd.grad(output, (q, k, v), grad_output.to(output))
        return [tensor.float().cpu() for tensor in (output, *gradients)]

    try:
        for window in (None, 16):
            reference = run(None, torch.device("cpu"), torch.float32, window)
            for actual, expected in zip(run(kernel, device, dtype, window), reference, strict=True):
                # Written so that NaN fails too.
                if not (actual - expected).norm() <= _KERNEL_TOLERANCE * expected.norm():
                    return "it differs from SDPA"
    except (ImportError, AssertionError, RuntimeError, TypeError, ValueError) as error:
        return f"it does not run here ({type(error).__name__})"
    return None


AttentionInterface.register(FLAT_ATTENTION, flat_attention)
