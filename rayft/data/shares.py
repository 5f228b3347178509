"""Spreads a step's examples over the ranks, and each rank's over micro-batches."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from rayft.data.examples import Example, MicroBatch, Share, Tally
from rayft.data.prefixes import Lined, cut, line_up
from rayft.data.steps import Step

# The share of the work that sharing must save, to be worth its gathering.
_LEAST_GAIN = 0.05
# How much more two lanes get done than one.
_LANE_GAIN = 1.15
Hand = list[Lined]


@dataclass(frozen=True)
class Dealer:
    ranks: int
    micro_batch_tokens: int
    # This many consecutive ranks get the same micro-batches, and each computes a slice of them.
    sequence_parallel_size: int = 1
    share_prefixes: bool = False
    # A smaller size than the limit, if that is faster.
    preferred_tokens: int | None = None
    # The length at which an example's attention costs as much as the rest of the model.
    attention_parity: int = 8192
    # Whether the only rank can run two micro-batches at once.
    two_lanes: bool = False

    @property
    def _groups(self) -> int:
        return self.ranks // self.sequence_parallel_size

    @property
    def _size(self) -> int:
        return min(self.micro_batch_tokens, self.preferred_tokens or self.micro_batch_tokens)

    def deal(self, step: Step) -> list[Share]:
        """Every rank gets the same number of micro-batches, since sharded engines communicate in each."""
        longest_first = sorted(step.examples, key=lambda example: -len(example.ids))
        hands = self._hands(longest_first)
        if self.two_lanes and not step.batch.validation and (lanes := self._lanes(longest_first, hands[0])):
            hands = lanes
            joined = [[MicroBatch.join(*part, lane) for lane, hand in enumerate(lanes) for part in hand]]
        else:
            rounds, filler = max(map(len, hands)), Lined([], [])
            joined = [[MicroBatch.join(*part) for part in hand + [filler] * (rounds - len(hand))] for hand in hands]
        shared = [count for hand in hands for part in hand for count in part.shared]
        lengths = [len(example.ids) for example in longest_first]
        computed = (sum(lengths) - sum(shared), (sum(n * n for n in lengths) - sum(n * n for n in shared)) // 2)
        return [
            Share(
                step.batch, joined[rank // self.sequence_parallel_size], step.tally if rank == 0 else Tally(), *computed
            )
            for rank in range(self.ranks)
        ]

    def _hands(self, longest_first: list[Example]) -> list[Hand]:
        balanced = self._balance(longest_first)
        return (self.share_prefixes and self._sharing(longest_first, balanced)) or list(map(self._pack, balanced))

    def _lanes(self, longest_first: list[Example], whole: Hand) -> list[Hand] | None:
        """Two hands of half the memory each, unless they are too uneven or repeat too much of a prefix."""
        halves = replace(self, ranks=2, micro_batch_tokens=self.micro_batch_tokens // 2)
        if len(longest_first[0].ids) > halves.micro_batch_tokens:
            return None
        lanes = halves._hands(longest_first)
        return lanes if 2 * self._slowest(lanes) < _LANE_GAIN * self._slowest([whole]) else None

    def _slowest(self, hands: list[Hand]) -> float:
        return max(sum(sum(self._costs(part)) for part in hand) for hand in hands)

    def _cost(self, length: int, shared: int = 0) -> float:
        return (length - shared) * (1 + (length + shared) / self.attention_parity)

    def _balance(self, longest_first: list[Example], common: int = 0) -> list[list[Example]]:
        groups: list[list[Example]] = [[] for _ in range(self._groups)]
        loads = [(0.0, index) for index in range(self._groups)]
        for example in longest_first:
            load, index = loads[0]
            groups[index].append(example)
            heapq.heapreplace(loads, (load + self._cost(len(example.ids), common), index))
        return groups

    def _pack(self, longest_first: list[Example]) -> Hand:
        """Each example joins the emptiest micro-batch, so they come out even. One above the limit runs alone."""
        limit = self._size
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
        return [Lined(group, [0] * len(group)) for group in groups]

    def _sharing(self, longest_first: list[Example], balanced: list[list[Example]]) -> list[Hand] | None:
        """The way to share whose slowest rank is done soonest, if that is sooner than without."""
        lined = line_up(longest_first)
        best, soonest = None, (1 - _LEAST_GAIN) * max(sum(self._cost(len(e.ids)) for e in hand) for hand in balanced)
        for lines in self._spreads(lined, longest_first):
            hands = [cut(line, self.micro_batch_tokens, self._size) for line in lines]
            if (cost := self._slowest(hands)) < soonest:
                best, soonest = hands, cost
        return best

    def _spreads(self, lined: Lined, longest_first: list[Example]) -> Iterator[list[Lined]]:
        worthwhile = _LEAST_GAIN * sum(len(example.ids) for example in lined.examples)
        if sum(lined.shared) <= worthwhile:
            return
        if self._groups == 1:
            yield [lined]
            return
        # What all examples have in common can be shared however they are spread, so they are spread evenly.
        common = min(lined.shared[1:])
        yield list(map(line_up, self._balance(longest_first, common)))
        # What only some have in common needs those on one rank.
        if sum(lined.shared[1:]) - common * (len(lined.shared) - 1) > worthwhile:
            costs = np.array(self._costs(lined))
            middles, ends = costs.cumsum() - costs / 2, np.linspace(0, costs.sum(), self._groups + 1)[:-1]
            yield [lined.part(a, b) for a, b in pairwise([*middles.searchsorted(ends).tolist(), len(costs)])]

    def _costs(self, lined: Lined) -> list[float]:
        return [self._cost(len(example.ids), shared) for example, shared in zip(*lined, strict=True)]
