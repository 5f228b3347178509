"""Settings that cannot work together, or on this model or device."""

from __future__ import annotations

from rayft.config import Config
from rayft.errors import InputError
from rayft.plan.accelerators import Accelerator
from rayft.plan.shape import ModelShape


def refuse_pairings(
    config: Config, shape: ModelShape, card: Accelerator, has_deepspeed: bool, fewest: int, most: int
) -> None:
    zero, quantized, ascend = config.strategy.startswith("zero"), bool(config.quant_bits), card.resource == "NPU"
    sharded = config.strategy not in ("auto", "ddp") or config.offload or config.fsdp_shard_size
    split = config.sequence_parallel_size or 1
    shard_size = config.fsdp_shard_size or 1
    for refused, message in (
        (
            config.fsdp_shard_size and config.strategy not in ("auto", "fsdp"),
            f"fsdp_shard_size has no meaning under {config.strategy}. Leave it out, or use --strategy fsdp.",
        ),
        (
            config.fsdp_shard_size and (fewest < most or most % shard_size),
            f"fsdp_shard_size, {shard_size}, needs a fixed number of workers that is a multiple of it. "
            "Change --num_workers, or leave --fsdp_shard_size out.",
        ),
        (
            split > 1 and not shape.separable,
            f"{config.model} cannot use sequence parallelism: it needs its stock attention, or mixes tokens outside "
            "attention. Leave --sequence_parallel_size out.",
        ),
        (
            split > shape.heads,
            f"{config.model} has {shape.heads} attention heads, and each worker that splits a sequence needs one. "
            "Lower --sequence_parallel_size.",
        ),
        (zero and ascend, "rayft does not run DeepSpeed on Ascend. Use --strategy fsdp."),
        (
            zero and not has_deepspeed,
            "DeepSpeed cannot be loaded here. Install it (Linux only), or use --strategy fsdp.",
        ),
        (config.offload and config.strategy == "ddp", "ddp cannot offload. Use --strategy zero2, zero3 or fsdp."),
        (quantized and config.train_type == "full", "4-bit weights cannot be trained. Use --train_type lora."),
        (quantized and ascend, "bitsandbytes does not run on Ascend. Leave --quant_bits out."),
        (quantized and config.offload, "4-bit weights cannot be offloaded. Leave out --offload or --quant_bits."),
        (
            shape.separate_experts and sharded,
            f"Each expert of {config.model} is a module of its own, so sharded workers that use different experts "
            "would wait for each other for ever. Use --strategy ddp, without --offload.",
        ),
    ):
        if refused:
            raise InputError(message)
