"""Fills in the settings that depend on the hardware. It is a pure function of its arguments."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from rayft.config import PER_DEVICE, Config, ResolvedConfig
from rayft.data.partition import Partitioner
from rayft.data.startup import DataSize
from rayft.plan import fitting
from rayft.plan.accelerators import CPU, Hardware
from rayft.plan.candidate import Candidate
from rayft.plan.explaining import advice, reasons
from rayft.plan.memory import estimate
from rayft.plan.precision import choose_precision
from rayft.plan.refusals import check_settings
from rayft.plan.remedies import warn_or_refuse
from rayft.plan.request import FixedSettings, PlanRequest
from rayft.plan.shape import ModelShape
from rayft.plan.speed import Workload
from rayft.plan.speedups import has_dropout, why_not_compile, why_not_share_prefixes, why_not_worth_compiling
from rayft.plan.step_size import StepSettings, estimate_steps, resolve_steps


@dataclass(frozen=True)
class Plan:
    """The fields are the keys of plan.json.

    In an elastic run, `num_workers` is the maximum, and the estimates are for the minimum.
    """

    train_type: str
    accelerator: str
    strategy: str
    # The workers that hold one copy of the model together, under fsdp.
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
    """Without `data`, the run is assumed to be long, and all its examples to have `max_length` tokens."""
    min_workers, max_workers = _worker_range(config, hardware)
    check_settings(config, shape, hardware.accelerator, has_deepspeed, min_workers, max_workers)
    precision = choose_precision(config.torch_dtype, hardware.accelerator, shape.model_type)
    step_settings = resolve_steps(config, max_length, max_workers)
    request = _make_request(config, shape, hardware, step_settings, precision.dtype, has_deepspeed, data)

    why_eager = why_not_compile(config, shape, hardware.accelerator, precision.dtype)
    if not why_eager and config.compile is None:
        steps = estimate_steps(config, step_settings, data) if data else config.max_steps
        why_eager = why_not_worth_compiling(request, steps)
        request = replace(request, compile=not why_eager)

    warnings = [*hardware.warnings, *precision.warnings]
    chosen = fitting.fastest(request)
    if not chosen:
        chosen = fitting.smallest(request)
        warnings.append(warn_or_refuse(request, chosen))
    chosen = fitting.with_two_lanes_if_possible(request, chosen)

    notes = list(precision.reasons)
    if not request.share_prefixes or not chosen.can_share_prefixes:
        why_unshared = why_not_share_prefixes(config, shape) or "sequence parallelism splits the row"
        notes.append(f"Prefixes are not shared: {why_unshared}.")
    if not chosen.compiled:
        why_eager = why_eager or "ZeRO-3 gathers weights from inside each layer"
        messages = warnings if config.compile else notes
        messages.append(f"The model is not compiled: {why_eager}.")
    return _make_plan(request, chosen, precision.dtype, notes, warnings)


def _worker_range(config: Config, hardware: Hardware) -> tuple[int, int]:
    """By default a run takes every device, in whole sequence-parallel groups."""
    sp_size = config.sequence_parallel_size or 1
    groups = max(1, (hardware.count or 1) // sp_size)
    return config.worker_range(groups * sp_size)


def _make_request(
    config: Config,
    shape: ModelShape,
    hardware: Hardware,
    steps: StepSettings,
    dtype: str,
    has_deepspeed: bool,
    data: DataSize | None,
) -> PlanRequest:
    min_workers, max_workers = _worker_range(config, hardware)
    share_prefixes = not why_not_share_prefixes(config, shape)
    request = PlanRequest(
        shape=shape,
        hardware=hardware,
        workers=min_workers,
        max_workers=max_workers,
        elastic=min_workers < max_workers,
        objective=config.objective,
        full_finetuning=config.train_type == "full",
        half_precision=dtype != "float32",
        quant_bits=config.quant_bits or 0,
        optim=config.optim,
        max_length=steps.max_length,
        workload=_workload(config, steps, data, share_prefixes),
        has_deepspeed=has_deepspeed,
        share_prefixes=share_prefixes,
        has_dropout=has_dropout(config, shape),
        compile=not why_not_compile(config, shape, hardware.accelerator, dtype),
        fixed=FixedSettings(
            strategy=None if config.strategy == "auto" else config.strategy,
            offload=config.offload,
            gradient_checkpointing=config.gradient_checkpointing,
            micro_batch_tokens=config.micro_batch_tokens,
            sp_size=config.sequence_parallel_size,
            shard_size=config.fsdp_shard_size,
        ),
    )
    if config.offload is None and fitting.can_fit(request.unconstrained().with_fixed(offload=False)):
        # Offloading is no way to make room for a setting that could simply be changed.
        return request.with_fixed(offload=False)
    return request


def _workload(config: Config, steps: StepSettings, data: DataSize | None, share_prefixes: bool) -> Workload:
    """Each side of a pair counts as an example."""
    sequences = config.traits.sequences
    if not data or not data.examples:
        return Workload(examples=steps.global_batch_size * sequences, mean_length=steps.max_length)
    mean_length = data.tokens / data.examples / sequences
    examples_per_pack = steps.max_length / mean_length if config.packing else sequences
    return Workload(
        examples=steps.global_batch_size * examples_per_pack,
        mean_length=mean_length,
        shared_length=data.shared_part * mean_length if share_prefixes else 0,
        image_part=data.image_part,
    )


def _make_plan(request: PlanRequest, chosen: Candidate, dtype: str, notes: list[str], warnings: list[str]) -> Plan:
    tokens = fitting.micro_batch_tokens(request, chosen)
    time = request.step_time(chosen)
    step_tokens = request.workload.examples * request.workload.mean_length
    return Plan(
        train_type="full" if request.full_finetuning else "lora",
        accelerator=request.accelerator.name,
        strategy=chosen.strategy,
        fsdp_shard_size=(chosen.shard_size or request.max_workers) if chosen.strategy == "fsdp" else None,
        offload=chosen.offload,
        torch_dtype=dtype,
        backend=request.accelerator.backend,
        attention=_attention(request, chosen),
        compile=chosen.compiled,
        num_workers=request.max_workers,
        gradient_checkpointing=bool(chosen.recomputed_layers),
        recomputed_layers=chosen.recomputed_layers,
        micro_batch_tokens=tokens,
        sequence_parallel_size=chosen.sp_size,
        share_prefixes=request.share_prefixes and chosen.can_share_prefixes,
        two_lanes=chosen.two_lanes,
        max_length=request.max_length,
        device_memory_bytes=request.device_bytes,
        memory_bytes=estimate(request.shape, replace(chosen, tokens=max(tokens, chosen.tokens))),
        estimated_step_seconds=round(time.total, 3),
        estimated_communication_seconds=round(time.communication, 3),
        estimated_tokens_per_second=round(step_tokens / time.total),
        reasons=[*reasons(request, chosen, tokens), *notes],
        warnings=[*warnings, *advice(request, chosen)],
    )


def _attention(request: PlanRequest, chosen: Candidate) -> str:
    if chosen.varlen:
        return request.accelerator.attention
    return "eager" if request.shape.eager_heads else "sdpa"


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


def partitioner_for(config: Config, plan: Plan, shape: ModelShape, workers: int) -> Partitioner:
    on_cpu = plan.accelerator == CPU.name
    return Partitioner(
        ranks=workers,
        # Off the fast path, each example runs alone.
        micro_batch_tokens=plan.micro_batch_tokens if shape.padding_free else 1,
        token_multiple=shape.mixer_chunk,
        sequences=config.traits.sequences,
        sequence_parallel_size=plan.sequence_parallel_size,
        share_prefixes=plan.share_prefixes,
        preferred_tokens=fitting.CPU_TOKENS * plan.sequence_parallel_size if on_cpu else None,
    )
