"""Spreads a step's examples over the ranks, and each rank's over micro-batches."""

from __future__ import annotations

import heapq
from dataclasses import dataclass

from rayft.data.examples import Example, MicroBatch, Share, Tally
from rayft.data.steps import Step


@dataclass(frozen=True)
class Dealer:
    ranks: int
    micro_batch_tokens: int
    # The length at which an example's attention costs as much as the rest of the model.
    attention_parity: int = 8192

    def deal(self, step: Step) -> list[Share]:
        """Every rank gets the same number of micro-batches, since sharded engines communicate in each."""
        longest_first = sorted(step.examples, key=lambda example: -len(example.ids))
        hands = [self._pack(hand) for hand in self._balance(longest_first, self.ranks)]
        rounds = max(map(len, hands))
        return [
            Share(
                step.batch,
                [MicroBatch.join(group) for group in hand + [[]] * (rounds - len(hand))],
                step.tally if rank == 0 else Tally(),
            )
            for rank, hand in enumerate(hands)
        ]

    def _balance(self, longest_first: list[Example], count: int) -> list[list[Example]]:
        groups: list[list[Example]] = [[] for _ in range(count)]
        loads = [(0.0, index) for index in range(count)]
        for example in longest_first:
            load, index = loads[0]
            groups[index].append(example)
            length = len(example.ids)
            heapq.heapreplace(loads, (load + length * (1 + length / self.attention_parity), index))
        return groups

    def _pack(self, longest_first: list[Example]) -> list[list[Example]]:
        """Each example joins the emptiest micro-batch, so they come out even. One above the limit runs alone."""
        limit = self.micro_batch_tokens
        needed = -(-sum(min(len(example.ids), limit) for example in longest_first) // limit)
        groups: list[list[Example]] = [[] for _ in range(needed)]
        loads = [(0, index) for index in range(needed)]
        for example in longest_first:
            load, index = loads[0]
            if load and load + len(example.ids) > limit:
                heapq.heappush(loads, (len(example.ids), len(groups)))
                groups.append([example])
            else:
                heapq.heapreplace(loads, (load + len(example.ids), index))
                groups[index].append(example)
        return groups
