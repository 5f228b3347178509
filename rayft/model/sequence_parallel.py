"""Sequence parallelism, after DeepSpeed-Ulysses. Around attention, ranks exchange their tokens for some of the heads.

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
        ctx.sent_rows = sent_rows
        ctx.received_rows = received_rows
        ctx.group = group
        received = sent.new_empty(sum(received_rows), *sent.shape[1:])
        dist.all_to_all_single(received, sent.contiguous(), received_rows, sent_rows, group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(gradient, ctx.received_rows, ctx.sent_rows, ctx.group), None, None, None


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
        self.size = size
        self.rank = dist.get_rank() % size
        self._group = own_group(consecutive_ranks(size))

    def sum(self, own: Tensor) -> Tensor:
        return _Sum.apply(own, self._group)

    def _query_heads_by_rank(self, num_heads: int) -> list[range]:
        """Their counts differ by one at most."""
        bounds = [rank * num_heads // self.size for rank in range(self.size + 1)]
        return [range(start, stop) for start, stop in pairwise(bounds)]

    def own_heads(self, values_H: Tensor) -> Tensor:
        heads = self._query_heads_by_rank(len(values_H))[self.rank]
        return values_H[heads.start : heads.stop]

    def gather_tokens(self, states_1HtD: Tensor, num_query_heads: int) -> Tensor:
        """All tokens, in the query heads of this rank, or in the key or value heads that those use."""
        # The query heads for each head of these states: 1 for queries, and more for grouped keys and values.
        group_size = num_query_heads // states_1HtD.shape[1]
        query_heads = self._query_heads_by_rank(num_query_heads)
        needed_heads = [range(heads[0] // group_size, heads[-1] // group_size + 1) for heads in query_heads]
        own_heads = needed_heads[self.rank]

        sent = torch.cat([states_1HtD[0, heads.start : heads.stop] for heads in needed_heads])
        sent_rows = [len(heads) for heads in needed_heads]
        received = _AllToAll.apply(sent, sent_rows, [len(own_heads)] * self.size, self._group)
        states_hTD = torch.cat(received.split(len(own_heads)), dim=1)

        own_query_heads = query_heads[self.rank]
        has_partial_group = own_query_heads.start % group_size or own_query_heads.stop % group_size
        if len(own_heads) > 1 and has_partial_group:
            # Kernels take only groups of one size, so each query head gets a copy.
            states_hTD = torch.stack([states_hTD[head // group_size - own_heads.start] for head in own_query_heads])
        return states_hTD[None]

    def gather_heads(self, output_1ThD: Tensor, num_query_heads: int) -> Tensor:
        """The way back: all heads of this rank's tokens, as 1tHD."""
        head_counts = [len(heads) for heads in self._query_heads_by_rank(num_query_heads)]
        output_hTD = output_1ThD[0].transpose(0, 1)
        sent = torch.cat(output_hTD.chunk(self.size, dim=1))
        output_HtD = _AllToAll.apply(sent, [head_counts[self.rank]] * self.size, head_counts, self._group)
        return output_HtD.transpose(0, 1)[None].contiguous()
