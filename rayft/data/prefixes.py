"""Lines up examples so that each takes its first tokens from the one before, and cuts the line into micro-batches."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

from rayft.data.examples import Example

# A shared token still needs its keys and values, which are under this share of a computed token's activations.
SHARED_MEMORY = 1 / 8
# A micro-batch outgrows its preferred size only while computing its prefix again would cost over 1 / this.
_PREFIX_TIMES = 8


class Lined(NamedTuple):
    """`shared` has, for each example, how many first tokens it has in common with the one before."""

    examples: list[Example]
    shared: list[int]

    def part(self, start: int, end: int) -> Lined:
        return Lined(self.examples[start:end], [0, *self.shared[start + 1 : end]][: end - start])


def line_up(examples: Iterable[Example]) -> Lined:
    """Sorted, each example is next to the one that it has most in common with."""
    ordered = sorted(examples, key=lambda example: example.ids.tobytes())
    return Lined(ordered, [0, *(_common(a, b) for a, b in pairwise(ordered))][: len(ordered)])


def _common(one: Example, other: Example) -> int:
    length = min(len(one.ids), len(other.ids))
    differs = one.ids[:length] != other.ids[:length]
    return first if differs[first := int(differs.argmax())] else length


def cut(lined: Lined, limit: int, preferred: int) -> list[Lined]:
    """Micro-batches that take no more memory than `limit` tokens would. An example above that runs alone."""
    starts: list[int] = []
    memory, computed = 0.0, 0
    for index, (example, shared) in enumerate(zip(*lined, strict=True)):
        new = len(example.ids) - shared
        # With sharing, all keys and values are gathered a second time.
        memory, computed = memory + new + SHARED_MEMORY * len(example.ids), computed + new
        if not starts or memory > limit or computed > max(preferred, _PREFIX_TIMES * shared):
            starts.append(index)
            memory, computed = (1 + SHARED_MEMORY) * len(example.ids), len(example.ids)
    return [lined.part(start, end) for start, end in pairwise([*starts, len(lined.examples)])]
