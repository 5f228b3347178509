"""The devices' variable-length attention kernels. Tensors are tokens x heads x head size."""

from __future__ import annotations

import inspect
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor


class Boundaries:
    """Where the examples lie in the row. Not a dataclass, because FSDP would copy one in every layer."""

    def __init__(self, lengths: list[int], device: torch.device, kernel: str | None = None) -> None:
        self.lengths, self.kernel, self.ends = lengths, kernel, list(accumulate(lengths))
        if kernel == "flash":
            self.offsets = torch.tensor([0, *self.ends], dtype=torch.int32).to(device, non_blocking=True)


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
    longest = max(boundaries.lengths)
    return varlen_attn(q, k, v, boundaries.offsets, boundaries.offsets, longest, longest, **options)


@cache
def _ascend_mask(device: torch.device) -> Tensor:
    """The kernel takes this one mask, true where attention is barred, and stretches it to any length."""
    return torch.ones(2048, 2048, dtype=torch.bool, device=device).triu(1)


def _ascend(q: Tensor, k: Tensor, v: Tensor, boundaries: Boundaries, scale: float, window: int | None) -> Any:
    from torch_npu import npu_fusion_attention

    # Mode 3 is causal and mode 4 a band. The spelling is torch_npu's.
    sparsity = {"sparse_mode": 4, "pre_tockens": window - 1, "next_tockens": 0} if window else {"sparse_mode": 3}
    ends = {"actual_seq_qlen": boundaries.ends, "actual_seq_kvlen": boundaries.ends}
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    return npu_fusion_attention(
        q, k, v, q.shape[1], "TND", atten_mask=_ascend_mask(q.device), scale=scale, **ends, **sparsity
    )[0]


KERNELS = {"flash": _flash, "ascend": _ascend}
