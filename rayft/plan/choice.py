"""Fills in the settings that depend on the hardware. It is a pure function of its arguments."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from rayft.config import PER_DEVICE, Config, ResolvedConfig
from rayft.data.partition import Partitioner
from rayft.data.startup import DataSize
from rayft.errors import InputError
from rayft.plan.accelerators import CPU, Hardware
from rayft.plan.explaining import advice, flags, reasons
from rayft.plan.fitting import CPU_TOKENS, LEAST_FREE, USABLE, PlanRequest, gibibytes
from rayft.plan.memory import Candidate, estimate
from rayft.plan.precision import choose_precision
from rayft.plan.refusals import refuse_pairings
from rayft.plan.shape import ModelShape
from rayft.plan.speed import Workload
from rayft.plan.step_size import StepSettings, estimate_steps, resolve_steps

# About what compiling takes, with nothing in the compiler's cache.
_COMPILE_SECONDS = 90


@dataclass(frozen=True)
class Plan:
    """`num_workers` is an elastic run's most, and the estimates hold for its fewest."""

    accelerator: str
    strategy: str
    # The workers that share one copy of the model, under fsdp.
    fsdp_shard_size: int | None
    offload: bool
    torch_dtype: str
    backend: str
    attention: str
    compile: bool
    num_workers: int
    gradient_checkpointing: bool
    recomputed_layers: int
    micro_batch_tokens: int
    sequence_parallel_size: int
    share_prefixes: bool
    two_lanes: bool
    max_length: int
    device_memory_bytes: int
    memory_bytes: dict[str, int]
    estimated_step_seconds: float
    # The part of those that is spent waiting for transfers.
    estimated_communication_seconds: float
    estimated_tokens_per_second: int
    reasons: list[str]
    warnings: list[str]
    # Whether a CPU's matrix products go through oneDNN. Only a worker can tell.
    onednn: bool = False


def choose_plan(
    config: Config,
    shape: ModelShape,
    hardware: Hardware,
    max_length: int,
    has_deepspeed: bool = True,
    data: DataSize | None = None,
) -> Plan:
    """Without `data`, the run is taken to be long, and all its examples to have `max_length` tokens."""
    card = hardware.accelerator
    split = config.sequence_parallel_size or 1
    fewest, most = config.worker_range(max(1, (hardware.count or 1) // split) * split)
    refuse_pairings(config, shape, card, has_deepspeed, fewest, most)
    precision = choose_precision(config.torch_dtype, card, shape.model_type)
    warnings = [*hardware.warnings, *precision.warnings]
    step_settings = resolve_steps(config, max_length, most)
    unshared = _why_unshared(config, shape)
    uncompiled = _why_uncompiled(config, shape, hardware, precision.dtype)
    demand = PlanRequest(
        shape=shape,
        hardware=hardware,
        workers=fewest,
        full=config.train_type == "full",
        half=precision.dtype != "float32",
        quantized=bool(config.quant_bits),
        max_length=max_length,
        workload=_workload(config, step_settings, data, sharing=not unshared),
        has_deepspeed=has_deepspeed,
        elastic=fewest < most,
        most_workers=most,
        sharing=not unshared,
        dropout=_has_dropout(config, shape),
        compile=not uncompiled,
        strategy=None if config.strategy == "auto" else config.strategy,
        offload=config.offload,
        checkpointing=config.gradient_checkpointing,
        tokens=config.micro_batch_tokens,
        split=config.sequence_parallel_size,
        shard_size=config.fsdp_shard_size,
    )
    if config.offload is None and replace(demand.free(), offload=False).can_fit():
        # Offloading is no way to make room for a setting that could simply be changed.
        demand = replace(demand, offload=False)
    if demand.compile and config.compile is None:
        steps = estimate_steps(config, step_settings, data) if data else config.max_steps
        uncompiled = _why_compiling_does_not_pay(demand, steps)
        demand = replace(demand, compile=not uncompiled)

    setup = demand.with_lanes(demand.fastest() or _despite_the_estimate(demand, warnings))
    tokens = demand.micro_batch_tokens(setup)
    told = [*reasons(demand, setup, tokens), *precision.reasons]
    if setup.split > 1:
        unshared = unshared or "sequence parallelism splits the row"
    if unshared:
        told.append(f"Prefixes are not shared: {unshared}.")
    if not setup.compiled:
        remark = f"The model is not compiled: {uncompiled or 'ZeRO-3 gathers weights from inside each layer'}."
        (warnings if config.compile else told).append(remark)
    time = demand.time(setup)
    return Plan(
        accelerator=card.name,
        strategy=setup.strategy,
        fsdp_shard_size=(setup.shard_size or most) if setup.strategy == "fsdp" else None,
        offload=setup.offload,
        torch_dtype=precision.dtype,
        backend=card.backend,
        attention=card.attention if setup.varlen else "eager" if shape.eager_heads else "sdpa",
        compile=setup.compiled,
        num_workers=most,
        gradient_checkpointing=bool(setup.recomputed_layers),
        recomputed_layers=setup.recomputed_layers,
        micro_batch_tokens=tokens,
        sequence_parallel_size=setup.split,
        share_prefixes=not unshared,
        two_lanes=setup.two_lanes,
        max_length=max_length,
        device_memory_bytes=demand.memory,
        memory_bytes=estimate(shape, replace(setup, tokens=max(tokens, setup.tokens))),
        estimated_step_seconds=round(time.total, 3),
        estimated_communication_seconds=round(time.communication, 3),
        estimated_tokens_per_second=round(demand.workload.examples * demand.workload.mean_length / time.total),
        reasons=told,
        warnings=[*warnings, *advice(demand, setup)],
    )


def _workload(config: Config, steps: StepSettings, data: DataSize | None, sharing: bool) -> Workload:
    if not data or not data.examples:
        return Workload(steps.global_batch_size, steps.max_length)
    length = data.tokens / data.examples
    examples = steps.global_batch_size * (steps.max_length / length if config.packing else 1)
    return Workload(examples, length, shared_length=data.shared_part * length if sharing else 0)


def _why_unshared(config: Config, shape: ModelShape) -> str | None:
    if not config.share_prefixes:
        return "as asked"
    if not shape.separable:
        return "the model is off the fast path, or mixes tokens outside attention"
    if shape.whole_logits:
        return "with whole logits, shared labels would outgrow the micro-batch's memory"
    return "with dropout, each example needs its own draws" if _has_dropout(config, shape) else None


def _has_dropout(config: Config, shape: ModelShape) -> bool:
    return shape.has_dropout or config.lora_dropout > 0


def _why_uncompiled(config: Config, shape: ModelShape, hardware: Hardware, dtype: str) -> str | None:
    card = hardware.accelerator
    if config.compile is False:
        return "as asked"
    if not shape.flat or shape.separate_experts or not shape.can_recompute_some:
        return "its layers are off the fast path"
    if config.quant_bits:
        return "4-bit weights are unpacked outside the compiler"
    if config.compile is None and (card.resource != "GPU" or not card.bf16 or dtype == "float32"):
        return "that is expected to pay only in 16 bits, on GPUs that have bfloat16"
    return None


def _why_compiling_does_not_pay(demand: PlanRequest, steps: int | None) -> str | None:
    compiled = demand.fastest()
    eager = replace(demand, compile=False).fastest()
    if not compiled or not eager or (compiled.offload, compiled.split) != (eager.offload, eager.split):
        return "memory is too short for its larger chunks of logits"
    saving = demand.time(eager).total - demand.time(compiled).total
    if compiled.compiled and saving <= 0:
        return "it would be no faster"
    if compiled.compiled and steps and saving * steps < _COMPILE_SECONDS:
        return "the run is too short to win back the time that compiling takes"
    return None


def _despite_the_estimate(demand: PlanRequest, warnings: list[str]) -> Candidate:
    """Explicit settings are obeyed as long as some setting could work."""
    setup = demand.leanest()
    card = demand.hardware.accelerator
    sizes = estimate(demand.shape, setup)
    least_free = 0 if card.is_cpu else LEAST_FREE
    need = f"about {gibibytes(sizes['total'])} on each {card.name}, which has {gibibytes(demand.memory)}"
    need += f" and must keep {gibibytes(least_free)} free" if least_free else ""
    if setup.offload:
        need += f", and {gibibytes(sizes['host'])} on its host, which has about {gibibytes(demand.hardware.host_each)}"
    better = demand.free().fastest()
    if better:
        warnings.append(f"These settings need {need}, so memory may run out. {flags(better, setup, demand)} fits.")
    elif sizes["total"] <= demand.memory - least_free and sizes.get("host", 0) <= demand.hardware.host_each:
        warnings.append(f"The run needs {need}. That leaves under {1 - USABLE:.0%} to spare, so memory may run out.")
    else:
        remedies = "".join(f"\n  {remedy}" for remedy in demand.remedies()) or " nothing that rayft knows."
        given = (demand.strategy, demand.offload, demand.checkpointing, demand.tokens, demand.split, demand.shard_size)
        hint = "" if set(given) == {None} else " Leave the strategy and the other memory settings to the planner."
        raise InputError(
            f"The model does not fit on {demand.workers} x {card.name}. At best it needs {need}.{hint}\n"
            f"What would fit:{remedies}"
        )
    return setup


def resolve(config: Config, plan: Plan) -> ResolvedConfig:
    """The settings with nothing left to choose."""
    steps = resolve_steps(config, plan.max_length, plan.num_workers)
    choices: dict[str, Any] = {
        "max_length": steps.max_length,
        "global_batch_size": steps.global_batch_size,
        "learning_rate": steps.learning_rate,
        # An elastic run keeps its range.
        "num_workers": config.num_workers or plan.num_workers,
        "strategy": plan.strategy,
        "offload": plan.offload,
        "torch_dtype": plan.torch_dtype,
        "gradient_checkpointing": plan.gradient_checkpointing,
        "micro_batch_tokens": plan.micro_batch_tokens,
        "compile": plan.compile,
        "sequence_parallel_size": plan.sequence_parallel_size,
    }
    # The sizes per device have become global_batch_size.
    given = config.model_dump(exclude=set(PER_DEVICE), exclude_none=True)
    return ResolvedConfig(**given | choices)


def partitioner_for(plan: Plan, padding_free: bool, workers: int) -> Partitioner:
    on_cpu = plan.accelerator == CPU.name
    return Partitioner(
        ranks=workers,
        # Off the fast path, each example runs alone.
        micro_batch_tokens=plan.micro_batch_tokens if padding_free else 1,
        sequence_parallel_size=plan.sequence_parallel_size,
        share_prefixes=plan.share_prefixes,
        preferred_tokens=CPU_TOKENS * plan.sequence_parallel_size if on_cpu else None,
    )
