"""The lines that describe a plan, a run that starts, and its rows."""

from __future__ import annotations

from collections.abc import Iterator

from rayft.config import ResolvedConfig
from rayft.data.rejects import RowStats
from rayft.data.startup import Data
from rayft.plan.choice import Plan
from rayft.plan.fitting import gibibytes

_SHOWN_FORMATS = 3


def describe_start(
    config: ResolvedConfig, plan: Plan, cluster: str, data: Data, trainable_params: int, steps: int
) -> Iterator[str]:
    sources = ", ".join(source.name for source in data.train.sources)
    formats = "; ".join(data.formats()[:_SHOWN_FORMATS])
    num_steps = f"{steps:,}" if config.max_steps else f"about {steps:,}"
    yield f"Model    {config.model}, {_describe_method(config)}, {trainable_params:,} trainable parameters"
    if config.objective != "sft":
        yield f"Loss     {_describe_objective(config)}"
    yield f"Data     {sources}: {formats}, up to {config.max_length:,} tokens"
    for line in data.describe_mix():
        yield f"         {line}"
    yield f"Steps    {num_steps} of {_describe_batch(config)}, learning rate {config.learning_rate:g}"
    yield f"Workers  {config.num_workers} x {plan.accelerator} on {cluster}, {_describe_strategy(plan)}"
    yield f"Output   {config.output_dir}"


def describe_plan(plan: Plan) -> Iterator[str]:
    trained = "every weight" if plan.train_type == "full" else "an adapter"
    yield f"Trains   train_type {plan.train_type}: {trained}"
    yield f"Workers  {plan.num_workers} x {plan.accelerator} over {plan.backend}, {_describe_strategy(plan)}"
    yield f"Memory   of {gibibytes(plan.device_memory_bytes)} for each, at a max_length of {plan.max_length:,}:"
    for part, size in plan.memory_bytes.items():
        label = "on the host" if part == "host" else part
        yield f"  {label:<12}{gibibytes(size):>12}"
    yield (
        f"Time     an estimated {plan.estimated_step_seconds:,.2f} s a step, "
        f"of which {plan.estimated_communication_seconds:,.2f} s are communication: "
        f"{plan.estimated_tokens_per_second:,} tokens/s"
    )
    yield from plan.reasons


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def _describe_method(config: ResolvedConfig) -> str:
    method = f"LoRA of rank {config.lora_rank}" if config.train_type == "lora" else "full fine-tuning"
    if config.adapter:
        method += f" from {config.adapter}"
    if config.quant_bits:
        method += f" on {config.quant_bits}-bit weights"
    return method


def _describe_objective(config: ResolvedConfig) -> str:
    text = f"{config.traits.title}, beta {config.beta:g}"
    if config.traits.needs:
        text += f"; the {config.traits.needs} is {config.other_model or 'the model as training found it'}"
    return text


def _describe_batch(config: ResolvedConfig) -> str:
    if config.packing:
        return f"{config.global_batch_size} x {config.max_length:,} tokens"
    return counted(config.global_batch_size, "pair" if config.traits.sequences == 2 else "example")


def _describe_strategy(plan: Plan) -> str:
    parts: list[str] = [plan.strategy, plan.torch_dtype]
    if plan.compile:
        parts.append("compiled")
    if plan.offload:
        parts.append("offload")
    if plan.gradient_checkpointing:
        parts.append(f"gradient checkpointing in {counted(plan.recomputed_layers, 'layer')}")
    if plan.sequence_parallel_size > 1:
        parts.append(f"sequence parallelism over {plan.sequence_parallel_size}")
    return ", ".join(parts)


def describe_rows(stats: RowStats) -> str:
    text = f"{stats.kept:,} used"
    if stats.truncated:
        text += f" ({stats.truncated:,} cut to max_length)"
    text += f", {stats.rejected:,} rejected"
    if stats.rejected:
        text += f" ({stats.by_reason()}): see rejected.jsonl"
    return text
