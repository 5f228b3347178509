"""Splits a step's examples over the ranks, and each rank's into micro-batches."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from rayft.data.examples import Example
from rayft.data.prefixes import PrefixGroup, cut_to_size, sort_by_prefix
from rayft.data.rows import RowOutcomes
from rayft.data.steps import ComputedWork, MicroBatch, RankBatch, Step

# The fraction of the work that prefix sharing must save, to be worth its gathering.
_LEAST_GAIN = 0.05

# For each data-parallel rank, its micro-batches.
_Assignment = list[list[PrefixGroup]]


@dataclass(frozen=True)
class Partitioner:
    ranks: int
    micro_batch_tokens: int
    # This many consecutive ranks get the same micro-batches, and each computes a slice of them.
    sequence_parallel_size: int = 1
    share_prefixes: bool = False
    # A smaller size than the limit, if that is faster.
    preferred_tokens: int | None = None
    # The length at which a sequence's attention costs as much as the rest of the model.
    attention_parity: int = 8192
    # A hybrid's mixers pad each sequence to a multiple of this, so it takes that much of a micro-batch's memory.
    token_multiple: int = 1
    # In one example.
    sequences: int = 1

    @property
    def _dp_size(self) -> int:
        return self.ranks // self.sequence_parallel_size

    @property
    def _target_tokens(self) -> int:
        return min(self.micro_batch_tokens, self.preferred_tokens or self.micro_batch_tokens)

    def split(self, step: Step) -> list[RankBatch]:
        """Every rank gets the same number of micro-batches, since sharded engines communicate in each."""
        by_dp_rank = self.micro_batches(step.examples)
        computed = ComputedWork.of(batch for batches in by_dp_rank for batch in batches)
        self._add_fillers(by_dp_rank)
        mismatches: list[list[MicroBatch]] = [[] for _ in by_dp_rank]
        if step.mismatches:
            mismatches = self.micro_batches(list(step.mismatches))
            self._add_fillers(mismatches)
        return [
            RankBatch(
                info=step.info,
                micro_batches=by_dp_rank[rank // self.sequence_parallel_size],
                outcomes=step.outcomes if rank == 0 else RowOutcomes(),
                computed=computed,
                mismatches=mismatches[rank // self.sequence_parallel_size],
            )
            for rank in range(self.ranks)
        ]

    def _add_fillers(self, by_dp_rank: list[list[MicroBatch]]) -> None:
        most = max(len(batches) for batches in by_dp_rank)
        for batches in by_dp_rank:
            batches.extend(MicroBatch.pack([], fillers=self.sequences) for _ in range(most - len(batches)))

    def micro_batches(self, examples: list[Example]) -> list[list[MicroBatch]]:
        """For each data-parallel rank, micro-batches that take about as long as the other ranks'."""
        longest_first = sorted(examples, key=lambda example: -example.tokens)
        balanced = self._balance(longest_first)
        assignment = self._with_shared_prefixes(longest_first, balanced) if self.share_prefixes else None
        if assignment is None:
            assignment = [self._pack_evenly(own) for own in balanced]
        return [[group.pack() for group in groups] for groups in assignment]

    def cost(self, length: int, shared: int = 0) -> float:
        """A sequence's time, in tokens: new tokens x (1 + (length + shared) / attention_parity)."""
        return (length - shared) * (1 + (length + shared) / self.attention_parity)

    def _example_costs(self, group: PrefixGroup) -> list[float]:
        costs = []
        for example, shared in zip(group.examples, group.shared, strict=True):
            lengths = [len(sequence.input_ids) for sequence in example.sequences]
            costs.append(sum(map(self.cost, lengths, shared)))
        return costs

    def _group_cost(self, group: PrefixGroup) -> float:
        return sum(map(self.cost, _sequence_lengths(group.examples), group.shared_by_sequence()))

    def _slowest_rank_cost(self, assignment: _Assignment) -> float:
        return max(sum(self._group_cost(group) for group in groups) for groups in assignment)

    def _balance(self, longest_first: list[Example], common_prefix: int = 0) -> list[list[Example]]:
        """Each example goes to the rank that has the least work so far."""
        by_rank: list[list[Example]] = [[] for _ in range(self._dp_size)]
        loads = [(0.0, rank) for rank in range(self._dp_size)]
        for example in longest_first:
            load, rank = loads[0]
            by_rank[rank].append(example)
            for sequence in example.sequences:
                load += self.cost(len(sequence.input_ids), common_prefix)
            heapq.heapreplace(loads, (load, rank))
        return by_rank

    def _padded_tokens(self, example: Example) -> int:
        multiple = self.token_multiple
        if multiple == 1:
            return example.tokens
        return sum(multiple * math.ceil(length / multiple) for length in _sequence_lengths([example]))

    def _pack_evenly(self, longest_first: list[Example]) -> list[PrefixGroup]:
        """Each example joins the emptiest micro-batch, so they come out even. One above the limit runs alone."""
        limit = self._target_tokens
        needed = math.ceil(sum(min(self._padded_tokens(example), limit) for example in longest_first) / limit)
        batches: list[list[Example]] = [[] for _ in range(needed)]
        loads = [(0, index) for index in range(needed)]
        for example in longest_first:
            load, index = loads[0]
            tokens = self._padded_tokens(example)
            if load and load + tokens > limit:
                heapq.heappush(loads, (tokens, len(batches)))
                batches.append([example])
            else:
                heapq.heapreplace(loads, (load + tokens, index))
                batches[index].append(example)
        return [PrefixGroup.unshared(examples) for examples in batches]

    def _with_shared_prefixes(self, longest_first: list[Example], balanced: list[list[Example]]) -> _Assignment | None:
        """The way to share whose slowest rank is done soonest, if that is sooner than without sharing."""
        ordered = sort_by_prefix(longest_first)
        worthwhile = _LEAST_GAIN * sum(example.tokens for example in longest_first)
        # The sides of a pair stay on one rank anyway, and always share their prompt.
        is_optional = self.sequences == 1
        if is_optional and sum(ordered.shared_by_sequence()) <= worthwhile:
            return None
        best = None
        unshared_cost = max(sum(map(self.cost, _sequence_lengths(own))) for own in balanced)
        best_cost = (1 - _LEAST_GAIN) * unshared_cost if is_optional else math.inf
        for by_rank in self._ways_to_share(ordered, longest_first, worthwhile):
            assignment = [cut_to_size(group, self.micro_batch_tokens, self._target_tokens) for group in by_rank]
            cost = self._slowest_rank_cost(assignment)
            if cost < best_cost:
                best = assignment
                best_cost = cost
        return best

    def _ways_to_share(
        self, ordered: PrefixGroup, longest_first: list[Example], worthwhile: float
    ) -> Iterator[list[PrefixGroup]]:
        """Each way has one group for each data-parallel rank."""
        if self._dp_size == 1:
            yield [ordered]
            return
        # What all sequences have in common can be shared on any rank, so the examples are spread evenly.
        shared = ordered.shared_by_sequence()[1:]
        common_prefix = min(shared)
        yield [sort_by_prefix(own) for own in self._balance(longest_first, common_prefix)]

        # What only some have in common needs those on one rank, so the sorted examples are cut into equal runs.
        if sum(shared) - common_prefix * len(shared) > worthwhile:
            costs = np.array(self._example_costs(ordered))
            middles = costs.cumsum() - costs / 2
            starts = middles.searchsorted(np.linspace(0, costs.sum(), self._dp_size + 1)[:-1]).tolist()
            yield [ordered.part(start, end) for start, end in pairwise([*starts, len(costs)])]


def _sequence_lengths(examples: list[Example]) -> list[int]:
    return [len(sequence.input_ids) for example in examples for sequence in example.sequences]
