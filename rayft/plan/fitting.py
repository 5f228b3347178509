"""Searches the setups that fit for the one with the shortest estimated step."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from rayft.plan.accelerators import GIB, MAX_HEAD_SIZE, TABLE, Hardware
from rayft.plan.memory import Candidate, estimate
from rayft.plan.shape import ModelShape
from rayft.plan.speed import StepTime, Workload, step_time

USABLE = 0.9
# For the driver's context, the communicators and fragmentation, which do not shrink with the device.
LEAST_FREE = 3 * GIB // 2
# On CPUs, larger micro-batches are no faster. The limit grows for long prefixes and lanes, within half the memory.
CPU_TOKENS = 1536
_CPU_MOST_TOKENS = 8192
_CPU_USABLE = 0.5
# A CPU does not run out at once, so it is planned for common examples and not for a max_length that none may reach.
_CPU_LONGEST = 2048
_MOST_TOKENS = 65_536
_TOKEN_STEP = 256
_COUNTS = [2**power for power in range(10)]
# Estimates this close count as equal. Then the setup with less traffic and smaller micro-batches wins.
_EQUALLY_FAST = 1.02


def gibibytes(size: float) -> str:
    return f"{size / GIB:,.1f} GiB"


@dataclass(frozen=True)
class PlanRequest:
    """What is to be trained, on what. The last six are the user's own choices, or None."""

    shape: ModelShape
    hardware: Hardware
    workers: int
    full: bool
    half: bool
    quantized: bool
    max_length: int
    workload: Workload
    has_deepspeed: bool
    elastic: bool
    # A split must divide the most workers too.
    most_workers: int
    sharing: bool
    dropout: bool
    # Whether to compile, under the strategies that can.
    compile: bool = False
    strategy: str | None = None
    offload: bool | None = None
    checkpointing: bool | None = None
    tokens: int | None = None
    split: int | None = None
    shard_size: int | None = None

    @property
    def memory(self) -> int:
        return self.hardware.memory_each(self.workers)

    @property
    def usable(self) -> float:
        least_free = 0 if self.hardware.accelerator.is_cpu else LEAST_FREE
        return min(USABLE * self.memory, self.memory - least_free)

    @property
    def varlen(self) -> bool:
        has_kernel = self.hardware.accelerator.attention != "sdpa"
        return has_kernel and self.half and self.shape.flat and min(self.shape.head_sizes) <= MAX_HEAD_SIZE

    def free(self) -> PlanRequest:
        return replace(self, strategy=None, offload=None, checkpointing=None, tokens=None, split=None, shard_size=None)

    def time(self, setup: Candidate) -> StepTime:
        return step_time(self.shape, setup, self.hardware, self.workload)

    def fits(self, setup: Candidate) -> bool:
        sizes = estimate(self.shape, setup)
        return sizes["total"] <= self.usable and sizes.get("host", 0) <= USABLE * self.hardware.host_each

    def fastest(self) -> Candidate | None:
        """Sequences are split, and then state is offloaded, only if nothing else fits."""
        for layouts in self._tiers():
            sized = (replace(layout, tokens=size) for layout in layouts for size in self._sizes(layout))
            setups = list(filter(None, map(self._least_recomputation, sized)))
            if setups:
                seconds = [self.time(setup).total for setup in setups]
                limit = _EQUALLY_FAST * min(seconds)
                return next(setup for setup, needed in zip(setups, seconds, strict=True) if needed <= limit)
        return None

    def can_fit(self) -> bool:
        return any(map(self.fits, self._lean_setups()))

    def leanest(self) -> Candidate:
        """The one that overfills the device least. Of those that the device can hold, the one that fits best."""

        def rank(setup: Candidate) -> tuple[float, float, int]:
            sizes = estimate(self.shape, setup)
            fill = max(sizes["total"] / self.memory, sizes.get("host", 0) / self.hardware.host_each)
            return max(sizes["total"], self.memory), fill, sizes["total"]

        return min(self._lean_setups(), key=rank)

    def _lean_setups(self) -> Iterator[Candidate]:
        recomputed = self._recomputations()[-1]
        return (replace(layout, recomputed_layers=recomputed) for layouts in self._tiers() for layout in layouts)

    def _strategies(self, offload: bool) -> list[str]:
        """By rising communication."""
        card = self.hardware.accelerator
        if self.strategy or self.shard_size:
            return [] if offload and self.strategy == "ddp" else [self.strategy or "fsdp"]
        alone = self.workers == 1 and not self.elastic
        if not offload and (card.is_cpu or alone or self.shape.separate_experts):
            return ["ddp"]
        if not self.has_deepspeed or card.resource == "NPU":
            return ["fsdp"]
        return ["zero2", "zero3", "fsdp"] if offload else ["zero1", "zero2", "zero3", "fsdp"]

    def _shard_sizes(self, strategy: str, offload: bool) -> list[int | None]:
        if strategy != "fsdp" or self.shard_size:
            return [self.shard_size]
        per_node = self.hardware.per_node
        whole_nodes = 1 < per_node < self.workers and self.workers % per_node == 0
        by_node = whole_nodes and not (self.elastic or offload or self.hardware.accelerator.is_cpu)
        return [per_node, None] if by_node else [None]

    def _splits(self) -> list[int]:
        if self.split or self.hardware.accelerator.is_cpu or not self.shape.separable:
            return [self.split or 1]
        workers = math.gcd(self.workers, self.most_workers) if self.elastic else self.workers
        return [size for size in range(1, min(workers, self.shape.heads) + 1) if workers % size == 0]

    def _tiers(self) -> Iterator[list[Candidate]]:
        """Each setup has the smallest micro-batch there can be: one example of max_length."""
        card = self.hardware.accelerator
        longest = min(self.max_length, _CPU_LONGEST) if card.is_cpu else self.max_length
        may_offload = not (card.is_cpu or self.quantized or self.shape.separate_experts)
        offloads = [False, True] if self.offload is None and may_offload else [bool(self.offload)]
        for offload, split in product(offloads, self._splits()):
            yield [
                Candidate(
                    strategy=strategy,
                    workers=self.workers,
                    full=self.full,
                    half=self.half,
                    tokens=max(longest, self.tokens or (CPU_TOKENS if card.is_cpu else 0)),
                    longest=longest,
                    quantized=self.quantized,
                    offload=offload,
                    split=split,
                    shard_size=shard_size,
                    compiled=self.compile and strategy != "zero3",
                    varlen=self.varlen,
                    fused_optimizer=card.resource != "NPU",
                )
                for strategy in self._strategies(offload)
                for shard_size in self._shard_sizes(strategy, offload)
            ]

    def _most_useful_tokens(self, setup: Candidate) -> int:
        """One worker's part of a step."""
        return math.ceil(self.workload.examples * setup.split / self.workers) * self.max_length

    def _sizes(self, layout: Candidate) -> list[int]:
        """Micro-batch sizes, from the smallest, in steps of about a half."""
        if self.tokens or self.hardware.accelerator.is_cpu or not self.shape.flat:
            return [layout.tokens]
        most = min(_MOST_TOKENS * layout.split, self._most_useful_tokens(layout))
        larger = sorted(layout.tokens * factor * 2**power for factor in (2, 3) for power in range(12))
        return [layout.tokens, *(size for size in larger if size <= most)]

    def _recomputations(self) -> list[int]:
        layers = self.shape.layers
        if self.checkpointing is not None:
            return [layers if self.checkpointing else 0]
        return list(range(layers + 1)) if self.shape.can_recompute_some else [0, layers]

    def _least_recomputation(self, layout: Candidate) -> Candidate | None:
        counts = self._recomputations()
        index = bisect_left(counts, True, key=lambda count: self.fits(replace(layout, recomputed_layers=count)))
        return replace(layout, recomputed_layers=counts[index]) if index < len(counts) else None

    def with_lanes(self, setup: Candidate) -> Candidate:
        """Each lane holds gradients of its own, so this is for adapters. Autocast's cache is shared by all threads."""
        plain = not (self.full or self.half or self.quantized or setup.recomputed_layers or setup.compiled)
        repeatable = self.shape.reentrant and not self.dropout  # All threads draw from one generator.
        alone = self.hardware.accelerator.is_cpu and self.most_workers == 1 and setup.strategy == "ddp"
        return replace(setup, two_lanes=plain and repeatable and alone and self.fits(replace(setup, two_lanes=True)))

    def micro_batch_tokens(self, setup: Candidate) -> int:
        """On CPUs this is a limit, which only long prefixes and lanes reach."""
        if self.tokens or not self.hardware.accelerator.is_cpu:
            return self.tokens or setup.tokens
        if not ((self.sharing and setup.split == 1) or setup.two_lanes):
            return CPU_TOKENS * setup.split
        for size in range(min(_CPU_MOST_TOKENS, self._most_useful_tokens(setup)), setup.tokens, -_TOKEN_STEP):
            if estimate(self.shape, replace(setup, tokens=size))["total"] <= _CPU_USABLE * self.memory:
                return size
        return setup.tokens

    def remedies(self) -> Iterator[str]:
        """Changes after which the planner finds a fit without offloading."""
        free = replace(self.free(), offload=False)
        lora = replace(free, full=False)
        card = self.hardware.accelerator
        if self.full and lora.can_fit():
            yield "--train_type lora"
        elif not self.quantized and card.resource != "NPU" and replace(lora, quantized=True).can_fit():
            yield "--train_type lora --quant_bits 4" if self.full else "--quant_bits 4"
        for length in (self.max_length >> halvings for halvings in range(1, 12)):
            if length >= 512 and replace(free, max_length=length).can_fit():
                yield f"--max_length {length}"
                break
        for workers in () if card.is_cpu else _COUNTS:
            if workers > self.workers and replace(free, workers=workers).can_fit():
                yield f"--num_workers {workers}"
                break
        yield from free._other_hardware()
        if self.full and not lora.can_fit():
            yield from (f"--train_type lora {flags}" for flags in lora._other_hardware())

    def _other_hardware(self) -> Iterator[str]:
        """The fewest devices that fit, and of those the smallest."""
        cards = sorted((c for c in TABLE if c.resource == "GPU" and c.bf16), key=lambda card: card.memory_bytes)
        for count, card in product(_COUNTS, cards):
            other = replace(self, hardware=Hardware(card), workers=count, half=True)
            if count >= self.workers and card.name != self.hardware.accelerator.name and other.can_fit():
                yield f"--accelerator {card.name} --num_workers {count}"
                return
