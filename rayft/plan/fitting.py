"""Searches the setups, from the fastest to the leanest, for the first that fits."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from rayft.plan.accelerators import GIB, TABLE, Hardware
from rayft.plan.memory import Setup, estimate
from rayft.plan.shape import Shape

USABLE = 0.9
# On CPUs, larger micro-batches are no faster. The limit grows for long prefixes and lanes, within half the memory.
CPU_TOKENS = 1536
_CPU_MOST_TOKENS, _CPU_USABLE = 8192, 0.5
# A CPU does not run out at once, so it is planned for common examples and not for a max_length that none may reach.
_CPU_LONGEST = 2048
_MOST_TOKENS = 65_536
_TOKEN_STEP = 256
_COUNTS = [2**power for power in range(10)]


def gibibytes(size: float) -> str:
    return f"{size / GIB:,.1f} GiB"


@dataclass(frozen=True)
class Demand:
    """What is to be trained, on what. The last five are the user's own choices, or None."""

    shape: Shape
    hardware: Hardware
    workers: int
    full: bool
    half: bool
    quantized: bool
    max_length: int
    batch: int
    has_deepspeed: bool
    elastic: bool
    # A split must divide the most workers too.
    most_workers: int
    sharing: bool
    dropout: bool
    strategy: str | None = None
    offload: bool | None = None
    checkpointing: bool | None = None
    tokens: int | None = None
    split: int | None = None

    @property
    def memory(self) -> int:
        return self.hardware.memory_each(self.workers)

    def free(self) -> Demand:
        return replace(self, strategy=None, offload=None, checkpointing=None, tokens=None, split=None)

    def _placements(self) -> list[tuple[str, bool]]:
        """Strategies with or without offload, by rising communication."""
        card = self.hardware.accelerator
        sharding = ["zero1", "zero2", "zero3"] if self.has_deepspeed and card.resource != "NPU" else ["fsdp"]
        plain = card.is_cpu or (self.workers == 1 and not self.elastic) or self.shape.separate_experts
        resident = [self.strategy] if self.strategy else ["ddp"] if plain else sharding
        offloaded = [name for name in ([self.strategy] if self.strategy else sharding[-2:]) if name != "ddp"]
        may_offload = not (card.is_cpu or self.quantized or self.shape.separate_experts)
        if self.offload:
            return [(name, True) for name in offloaded]
        return [(name, False) for name in resident] + [
            (n, True) for n in offloaded if may_offload and self.offload is None
        ]

    def _setups(self) -> Iterator[Setup]:
        """Each has the smallest micro-batch there can be: one example of max_length."""
        on_cpu = self.hardware.accelerator.is_cpu
        longest = min(self.max_length, _CPU_LONGEST) if on_cpu else self.max_length
        tokens = max(longest, self.tokens or (CPU_TOKENS if on_cpu else 0))
        checkpointings = (False, True) if self.checkpointing is None else (self.checkpointing,)
        ways = product(self._splits(), self._placements(), checkpointings)
        for split, (strategy, offload), checkpointing in sorted(ways, key=lambda way: way[1][1]):
            choices = (self.full, self.half, self.quantized, checkpointing, offload)
            yield Setup(strategy, self.workers, *choices, tokens, longest, split)

    def _splits(self) -> list[int]:
        if self.split or self.hardware.accelerator.is_cpu or not self.shape.separable:
            return [self.split or 1]
        workers = math.gcd(self.workers, self.most_workers) if self.elastic else self.workers
        return [size for size in range(1, min(workers, self.shape.heads) + 1) if workers % size == 0]

    def need(self, setup: Setup) -> float:
        """The share of the device, or of its host, that the setup takes."""
        sizes = estimate(self.shape, setup)
        return max(sizes["total"] / self.memory, sizes.get("host", 0) / self.hardware.host_each)

    def first_fit(self) -> Setup | None:
        return next((setup for setup in self._setups() if self.need(setup) <= USABLE), None)

    def leanest(self) -> Setup:
        """If the host is too small for several of them, the one that asks least of the device."""

        def rank(setup: Setup) -> tuple[bool, float, int]:
            total = estimate(self.shape, setup)["total"]
            return total > self.memory, self.need(setup) if total <= self.memory else 0, total

        return min(self._setups(), key=rank)

    def with_lanes(self, setup: Setup) -> Setup:
        """Each lane holds gradients of its own, so this is for adapters. Autocast's cache is shared by all threads."""
        plain = not (self.full or self.half or self.quantized or setup.checkpointing) and setup.strategy == "ddp"
        repeatable = self.shape.reentrant and not self.dropout  # All threads draw from one generator.
        able = plain and repeatable and self.hardware.accelerator.is_cpu and self.most_workers == 1
        return replace(setup, two_lanes=able and self.need(replace(setup, two_lanes=True)) <= USABLE)

    def micro_batch_tokens(self, setup: Setup) -> int:
        """The largest that fits, up to one worker's part of a step."""
        on_cpu = self.hardware.accelerator.is_cpu
        if self.tokens or (on_cpu and not ((self.sharing and setup.split == 1) or setup.two_lanes)):
            return self.tokens or CPU_TOKENS * setup.split
        limit, usable = (_CPU_MOST_TOKENS, _CPU_USABLE) if on_cpu else (_MOST_TOKENS * setup.split, USABLE)
        most = min(limit, -(-self.batch * setup.split // self.workers) * self.max_length)
        sizes = range(most, setup.tokens, -_TOKEN_STEP)
        return next((size for size in sizes if self.need(replace(setup, tokens=size)) <= usable), setup.tokens)

    def remedies(self) -> Iterator[str]:
        """Changes after which the planner finds a fit without offloading."""
        free, card = replace(self.free(), offload=False), self.hardware.accelerator
        if self.full and replace(free, full=False).first_fit():
            yield "--train_type lora"
        elif not self.quantized and card.resource != "NPU" and replace(free, full=False, quantized=True).first_fit():
            yield "--train_type lora --quant_bits 4" if self.full else "--quant_bits 4"
        shorter = (self.max_length >> halvings for halvings in range(1, 12))
        if length := next((n for n in shorter if n >= 512 and replace(free, max_length=n).first_fit()), None):
            yield f"--max_length {length}"
        more = (n for n in _COUNTS if n > self.workers and not card.is_cpu and replace(free, workers=n).first_fit())
        if workers := next(more, None):
            yield f"--num_workers {workers}"
        if flags := free._other_hardware():
            yield flags
        if (
            self.full
            and not replace(free, full=False).first_fit()
            and (flags := replace(free, full=False)._other_hardware())
        ):
            yield f"--train_type lora {flags}"

    def _other_hardware(self) -> str | None:
        """The fewest devices that fit, and of those the smallest."""
        cards = sorted((c for c in TABLE if c.resource == "GPU" and c.bf16), key=lambda card: card.memory_bytes)
        for count, card in product(_COUNTS, cards):
            other = replace(self, hardware=Hardware(card), workers=count, half=True)
            if count >= self.workers and card.name != self.hardware.accelerator.name and other.first_fit():
                return f"--accelerator {card.name} --num_workers {count}"
        return None
