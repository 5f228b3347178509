"""Sequence parallelism, after DeepSpeed-Ulysses. Around attention, ranks trade their tokens for a share of the heads.

Tensor names end in their shape: H heads, h this rank's heads, T tokens, t this rank's tokens, D head size.
"""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rayft.model.groups import consecutive_ranks, own_group


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sent: Tensor, sent_rows: list[int], received_rows: list[int], group: Any) -> Tensor:
        ctx.reverse = (received_rows, sent_rows, group)
        received = sent.new_empty(sum(received_rows), *sent.shape[1:])
        dist.all_to_all_single(received, sent.contiguous(), received_rows, sent_rows, group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(gradient, *ctx.reverse), None, None, None


class _Sum(torch.autograd.Function):
    """Every rank gets the sum, and takes the same loss of it. So each passes that gradient on to its own part only."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, group: Any) -> Tensor:
        total = own.clone()
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, None


class SequenceParallelGroup:
    """The ranks that split one micro-batch. Every rank of the run makes one at the same time."""

    def __init__(self, size: int) -> None:
        self.size, self.index = size, dist.get_rank() % size
        self._group = own_group(consecutive_ranks(size))

    def sum(self, own: Tensor) -> Tensor:
        return _Sum.apply(own, self._group)

    def _heads(self, heads: int) -> list[range]:
        """Each rank's query heads. Their counts differ by one at most."""
        return [range(*ends) for ends in pairwise(rank * heads // self.size for rank in range(self.size + 1))]

    def gather_tokens(self, states_1HtD: Tensor, query_heads: int) -> Tensor:
        """All tokens, in the query heads of this rank, or in the key or value heads that those use."""
        served, queries = query_heads // states_1HtD.shape[1], self._heads(query_heads)
        wanted = [range(heads[0] // served, heads[-1] // served + 1) for heads in queries]
        sent = torch.cat([states_1HtD[0, heads.start : heads.stop] for heads in wanted])
        mine = wanted[self.index]
        received = _AllToAll.apply(sent, list(map(len, wanted)), [len(mine)] * self.size, self._group)
        states_hTD = torch.cat(received.split(len(mine)), dim=1)
        own = queries[self.index]
        if len(mine) > 1 and (own.start % served or own.stop % served):
            # The split runs through a group of heads, and kernels take only groups of one size.
            states_hTD = torch.stack([states_hTD[head // served - mine.start] for head in own])
        return states_hTD[None]

    def gather_heads(self, output_1ThD: Tensor, query_heads: int) -> Tensor:
        counts = list(map(len, self._heads(query_heads)))
        sent = torch.cat(output_1ThD[0].transpose(0, 1).chunk(self.size, dim=1))
        output_HtD = _AllToAll.apply(sent, [counts[self.index]] * self.size, counts, self._group)
        return output_HtD.transpose(0, 1)[None].contiguous()
