"""Orders examples so that each sequence can reuse the first tokens of the one before it."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

from rayft.data.examples import Example, Sequence, image_key, same_images_until
from rayft.data.steps import MicroBatch

# A shared token still needs its keys and values, which are under this fraction of a computed token's activations.
SHARED_MEMORY = 1 / 8
# A micro-batch may outgrow its preferred size until it is this many times as long as the prefix that it saves.
_PREFIX_TIMES = 8


class PrefixGroup(NamedTuple):
    """Examples in the order in which they are packed."""

    examples: list[Example]
    # For each sequence of each example: how many first tokens it has in common with the sequence before it.
    shared: list[list[int]]

    @classmethod
    def unshared(cls, examples: list[Example]) -> PrefixGroup:
        return cls(examples=examples, shared=[[0] * len(example.sequences) for example in examples])

    def part(self, start: int, end: int) -> PrefixGroup:
        shared = self.shared[start:end]
        if shared:
            # The sequence that the first one shared with is no longer there.
            shared[0] = [0, *shared[0][1:]]
        return PrefixGroup(examples=self.examples[start:end], shared=shared)

    def shared_by_sequence(self) -> list[int]:
        return [count for counts in self.shared for count in counts]

    def pack(self) -> MicroBatch:
        return MicroBatch.pack(self.examples, self.shared_by_sequence())


def sort_by_prefix(examples: Iterable[Example]) -> PrefixGroup:
    """Sorted, each example is next to the one that it has most in common with."""
    ordered = sorted(examples, key=_sorting_key)
    shared = []
    previous = None
    for example in ordered:
        counts = []
        for sequence in example.sequences:
            counts.append(0 if previous is None else _common_prefix(previous, sequence))
            previous = sequence
        shared.append(counts)
    return PrefixGroup(examples=ordered, shared=shared)


def _sorting_key(example: Example) -> tuple[bytes, bytes]:
    first = example.sequences[0]
    return image_key(first.images), first.input_ids.tobytes()


def _common_prefix(one: Sequence, other: Sequence) -> int:
    """Every input of the model must be compared here."""
    shorter = one.input_ids
    longer = other.input_ids
    if len(shorter) > len(longer):
        shorter = other.input_ids
        longer = one.input_ids
    # Searching the bytes of the comparison is faster than numpy's argmax on arrays this small.
    differs = shorter != longer[: len(shorter)]
    first_difference = differs.tobytes().find(True)
    length = len(shorter) if first_difference < 0 else first_difference
    return same_images_until(one.images, other.images, length) if one.images or other.images else length


def cut_to_size(group: PrefixGroup, limit: int, preferred: int) -> list[PrefixGroup]:
    """Micro-batches that take no more memory than `limit` tokens would. An example above that runs alone."""
    starts: list[int] = []
    computed = 0
    total = 0
    for index, (example, shared) in enumerate(zip(group.examples, group.shared, strict=True)):
        computed += example.tokens - sum(shared)
        total += example.tokens
        # With sharing, all keys and values are gathered a second time.
        memory = computed + SHARED_MEMORY * total
        if not starts or memory > limit or computed > max(preferred, _PREFIX_TIMES * shared[0]):
            starts.append(index)
            computed = example.tokens - sum(shared[1:])
            total = example.tokens
    return [group.part(start, end) for start, end in pairwise([*starts, len(group.examples)])]
