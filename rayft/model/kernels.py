"""The devices' variable-length attention kernels. Tensors are tokens x heads x head size."""

from __future__ import annotations

import inspect
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from rayft.model.exchange import Exchange


class Boundaries:
    """Where the examples lie in the row. Not a dataclass, because FSDP would copy one in every layer.

    With shared prefixes an example has more keys than queries, and `keys` says where in the row all of them are. Its
    queries are then its last tokens.
    """

    def __init__(
        self,
        lengths: list[int],
        device: torch.device,
        kernel: str | None = None,
        key_lengths: list[int] | None = None,
        keys: Tensor | None = None,
        exchange: Exchange | None = None,
    ) -> None:
        self.lengths, self.key_lengths = lengths, key_lengths or lengths
        self.kernel, self.keys, self.exchange = kernel, keys, exchange
        self.ends, self.key_ends = list(accumulate(lengths)), list(accumulate(self.key_lengths))
        if kernel == "flash":
            offsets = torch.tensor([[0, *self.ends], [0, *self.key_ends]], dtype=torch.int32)
            self.offsets = offsets.to(device, non_blocking=True).unbind()


def ungroup(states: Tensor, query: Tensor) -> Tensor:
    groups = query.shape[1] // states.shape[1]
    return states.repeat_interleave(groups, dim=1) if groups > 1 else states


def _flash(q: Tensor, k: Tensor, v: Tensor, boundaries: Boundaries, scale: float, window: int | None) -> Any:
    from torch.nn.attention.varlen import varlen_attn

    options: dict[str, Any] = {"scale": scale, "window_size": (window - 1 if window else -1, 0)}
    if "enable_gqa" in inspect.signature(varlen_attn).parameters:
        options["enable_gqa"] = q.shape[1] != k.shape[1]
    else:
        k, v = ungroup(k, q), ungroup(v, q)
    offsets, key_offsets = boundaries.offsets
    return varlen_attn(q, k, v, offsets, key_offsets, max(boundaries.lengths), max(boundaries.key_lengths), **options)


@cache
def _ascend_mask(device: torch.device) -> Tensor:
    """The kernel takes this one mask, true where attention is barred, and stretches it to any length."""
    return torch.ones(2048, 2048, dtype=torch.bool, device=device).triu(1)


def _ascend(q: Tensor, k: Tensor, v: Tensor, boundaries: Boundaries, scale: float, window: int | None) -> Any:
    from torch_npu import npu_fusion_attention

    # Mode 3 is causal and mode 4 a band, both aligned at the last key. The spelling is torch_npu's.
    sparsity = {"sparse_mode": 4, "pre_tockens": window - 1, "next_tockens": 0} if window else {"sparse_mode": 3}
    ends = {"actual_seq_qlen": boundaries.ends, "actual_seq_kvlen": boundaries.key_ends}
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    return npu_fusion_attention(
        q, k, v, q.shape[1], "TND", atten_mask=_ascend_mask(q.device), scale=scale, **ends, **sparsity
    )[0]


KERNELS = {"flash": _flash, "ascend": _ascend}
