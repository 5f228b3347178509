"""One way to run a job, for which the planner estimates memory and time."""

from __future__ import annotations

from dataclasses import dataclass

from rayft.config.objectives import OBJECTIVES, ObjectiveTraits
from rayft.plan.shape import ModelShape

# Bytes in one number.
FP32 = 4
HALF = 2


@dataclass(frozen=True, kw_only=True)
class Candidate:
    strategy: str
    workers: int
    full_finetuning: bool
    half_precision: bool
    # The tokens in the largest micro-batch, and in its longest sequence.
    tokens: int
    max_length: int
    objective: str = "sft"
    quant_bits: int = 0
    optim: str = "adamw"
    offload: bool = False
    # This many of the first layers have gradient checkpointing.
    recomputed_layers: int = 0
    sp_size: int = 1
    # Under FSDP, the workers that hold one copy of the model together. None is all of them.
    shard_size: int | None = None
    compiled: bool = False
    # Whether attention is one variable-length kernel.
    varlen: bool = True
    # Whether AdamW is one fused kernel.
    fused_optimizer: bool = True
    # Whether two micro-batches of half the tokens may run at once.
    two_lanes: bool = False

    @property
    def traits(self) -> ObjectiveTraits:
        return OBJECTIVES[self.objective]

    @property
    def can_share_prefixes(self) -> bool:
        """Sequence parallelism is for long examples, which have little in common unless they are a pair."""
        return self.sp_size == 1 or self.traits.sequences > 1

    @property
    def shards(self) -> int:
        return self.shard_size or self.workers

    @property
    def itemsize(self) -> int:
        """Bytes in one number of the dtype that the run computes in."""
        return HALF if self.half_precision else FP32

    @property
    def uses_deepspeed(self) -> bool:
        return self.strategy.startswith("zero")

    @property
    def autocasts_weights(self) -> bool:
        """Whether DDP keeps the weights and the residual stream in fp32, and casts them for each projection."""
        return self.strategy == "ddp" and self.full_finetuning and self.half_precision

    @property
    def residual_itemsize(self) -> int:
        return FP32 if self.autocasts_weights else self.itemsize

    def trainable_params(self, shape: ModelShape) -> int:
        if not self.full_finetuning:
            return shape.adapter_params
        return shape.num_params - (shape.vision.frozen_params if shape.vision else 0)
