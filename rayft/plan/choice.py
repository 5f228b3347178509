"""Fills in the settings that depend on the hardware, and says why. It is a pure function of its arguments."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from rayft.config import Config
from rayft.data.shares import Dealer
from rayft.errors import InputError
from rayft.plan.accelerators import CPU, Accelerator, Hardware
from rayft.plan.fitting import CPU_TOKENS, USABLE, Demand, gibibytes
from rayft.plan.memory import SHARDS_WEIGHTS, Setup, estimate
from rayft.plan.shape import Shape
from rayft.plan.steps import resolve_steps

_COMMUNICATION = {"ddp": 0, "zero1": 0, "zero2": 1, "zero3": 2, "fsdp": 2}


@dataclass(frozen=True)
class Plan:
    """`num_workers` is an elastic run's most, and `memory_bytes` holds for its fewest."""

    accelerator: str
    strategy: str
    offload: bool
    torch_dtype: str
    backend: str
    num_workers: int
    gradient_checkpointing: bool
    micro_batch_tokens: int
    sequence_parallel_size: int
    share_prefixes: bool
    two_lanes: bool
    max_length: int
    device_memory_bytes: int
    memory_bytes: dict[str, int]
    reasons: list[str]
    warnings: list[str]


def choose_plan(config: Config, shape: Shape, hardware: Hardware, max_length: int, has_deepspeed: bool = True) -> Plan:
    card, reasons, warnings = hardware.accelerator, [], list(hardware.warnings)
    _refuse_pairings(config, shape, card, has_deepspeed)
    split = config.sequence_parallel_size or 1
    fewest, most = config.worker_range(max(1, (hardware.count or 1) // split) * split)
    unshared = _why_unshared(config, shape)
    dtype = config.torch_dtype or ("float32" if card.is_cpu else "bfloat16")
    if dtype == "bfloat16" and not card.bf16 and not card.is_cpu:
        dtype, lack = "float16", f"The {card.name} has no bf16 (bfloat16), so the run is in fp16 with loss scaling."
        warnings += [f"{lack} Leave --torch_dtype out."] if config.torch_dtype else []
        reasons.append(lack)
    elif dtype != "float32" and card.is_cpu:
        warnings.append(f"{dtype} is slow on most CPUs. Leave --torch_dtype out for float32.")
    elif dtype != "bfloat16" and card.bf16:
        cost = "can overflow" if dtype == "float16" else "is several times as slow"
        warnings.append(f"{dtype} {cost}, and the {card.name} has bfloat16. Use --torch_dtype bfloat16.")

    demand = Demand(
        *(shape, hardware, fewest, config.train_type == "full", dtype != "float32", bool(config.quant_bits)),
        max_length=max_length,
        batch=resolve_steps(config, max_length, most).global_batch_size or 0,
        has_deepspeed=has_deepspeed,
        elastic=fewest < most,
        most_workers=most,
        sharing=not unshared,
        dropout=_has_dropout(config, shape),
        strategy=None if config.strategy == "auto" else config.strategy,
        offload=config.offload,
        checkpointing=config.gradient_checkpointing,
        tokens=config.micro_batch_tokens,
        split=config.sequence_parallel_size,
    )
    if config.offload is None and (best := demand.free().first_fit()) and not best.offload:
        # Offloading is no way to make room for a setting that could simply be changed.
        demand = replace(demand, offload=False)
    setup = demand.with_lanes(demand.first_fit() or _despite_the_estimate(demand, warnings))
    tokens = demand.micro_batch_tokens(setup)
    memory = estimate(shape, replace(setup, tokens=max(tokens, setup.tokens)))
    reasons += _reasons(demand, setup, tokens)
    if unshared := unshared or ("sequence parallelism splits the row" if setup.split > 1 else None):
        reasons.append(f"Prefixes are not shared: {unshared}.")
    warnings += _advice(demand, setup)
    return Plan(
        *(card.name, setup.strategy, setup.offload, dtype, card.backend, most, setup.checkpointing, tokens),
        *(setup.split, not unshared, setup.two_lanes, max_length, demand.memory, memory, reasons, warnings),
    )


def _why_unshared(config: Config, shape: Shape) -> str | None:
    if not config.share_prefixes:
        return "as asked"
    if not shape.separable:
        return "the model is off the fast path, or mixes tokens outside attention"
    if shape.whole_logits:
        return "with whole logits, shared labels would outgrow the micro-batch's memory"
    return "with dropout, each example needs its own draws" if _has_dropout(config, shape) else None


def _has_dropout(config: Config, shape: Shape) -> bool:
    return shape.has_dropout or config.lora_dropout > 0


def _refuse_pairings(config: Config, shape: Shape, card: Accelerator, has_deepspeed: bool) -> None:
    zero, quantized, ascend = config.strategy.startswith("zero"), bool(config.quant_bits), card.resource == "NPU"
    sharded = config.strategy not in ("auto", "ddp") or config.offload
    split = config.sequence_parallel_size or 1
    for refused, message in (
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


def _flags(setup: Setup, other: Setup) -> str:
    """How to get from `other` to `setup`."""
    changes = {
        f"--strategy {setup.strategy}": setup.strategy != other.strategy,
        f"--offload {str(setup.offload).lower()}": setup.offload != other.offload,
        f"--gradient_checkpointing {str(setup.checkpointing).lower()}": setup.checkpointing != other.checkpointing,
        f"--micro_batch_tokens {setup.tokens}": setup.tokens < other.tokens,
        f"--sequence_parallel_size {setup.split}": setup.split != other.split,
    }
    return " ".join(flag for flag, changed in changes.items() if changed)


def _despite_the_estimate(demand: Demand, warnings: list[str]) -> Setup:
    """Explicit settings are obeyed as long as some setting could work."""
    setup, card = demand.leanest(), demand.hardware.accelerator
    sizes = estimate(demand.shape, setup)
    need = f"about {gibibytes(sizes['total'])} on each {card.name}, which has {gibibytes(demand.memory)}"
    if setup.offload:
        need += f", and {gibibytes(sizes['host'])} on its host, which has about {gibibytes(demand.hardware.host_each)}"
    if better := demand.free().first_fit():
        warnings.append(f"These settings need {need}, so memory may run out. {_flags(better, setup)} fits.")
    elif demand.need(setup) <= 1:
        warnings.append(f"The run needs {need}. That leaves under {1 - USABLE:.0%} to spare, so memory may run out.")
    else:
        remedies = "".join(f"\n  {remedy}" for remedy in demand.remedies()) or " nothing that rayft knows."
        raise InputError(
            f"The model does not fit on {demand.workers} x {card.name}. At best it needs {need}.\n"
            f"What would fit:{remedies}"
        )
    return setup


def _reasons(demand: Demand, setup: Setup, tokens: int) -> Iterator[str]:
    card = demand.hardware.accelerator
    if demand.strategy:
        yield f"{setup.strategy}: as asked."
    elif setup.strategy == "ddp":
        plain = "CPUs" if card.is_cpu else "one device" if demand.workers == 1 else "a model with separate experts"
        yield f"ddp: sharding does not help {plain}."
    elif setup.strategy == "fsdp":
        yield "fsdp: the choice for Ascend." if card.resource == "NPU" else "fsdp: DeepSpeed cannot be loaded."
    else:
        yield f"{setup.strategy}: the lowest ZeRO stage that fits, and so the least traffic over {card.interconnect}."
    if setup.offload and not demand.offload:
        yield "Offload: nothing fits without it."
    if setup.checkpointing and demand.checkpointing is None:
        yield f"Gradient checkpointing: an example of {setup.longest:,} tokens does not fit without it."
    if setup.split > 1:
        what = "a micro-batch" if setup.tokens > setup.longest else "an example"
        why = "as asked" if demand.split else f"{what} of {setup.tokens:,} tokens does not fit one device"
        yield f"Sequence parallelism over {setup.split} workers: {why}."
    if not demand.tokens and card.is_cpu:
        longer = f", and up to {tokens:,} at a time" if tokens > CPU_TOKENS * setup.split else ""
        yield f"Micro-batches of {CPU_TOKENS * setup.split:,} tokens, the fastest on CPUs{longer}."
    elif not demand.tokens:
        yield f"Micro-batches of {tokens:,} tokens: the most that is of use and leaves {1 - USABLE:.0%} to spare."
    if setup.two_lanes:
        yield "Two micro-batches run at once, where both the step and the cores divide evenly."
    if setup.longest < demand.max_length:
        yield f"The estimate is for examples of {setup.longest:,} tokens. Longer ones need more."


def _advice(demand: Demand, setup: Setup) -> Iterator[str]:
    """Where a faster way was open."""
    if not demand.strategy and setup.strategy == "fsdp" and demand.hardware.accelerator.resource == "GPU":
        yield "DeepSpeed cannot be loaded, so FSDP takes its place. It shards the weights even if they would fit."
    if not (best := demand.free().first_fit()):
        return
    if _COMMUNICATION[setup.strategy] > _COMMUNICATION[best.strategy] and not best.offload:
        name = {"zero2": "ZeRO-2", "zero3": "ZeRO-3", "fsdp": "FSDP"}[setup.strategy]
        traffic = "gathers every weight" if setup.strategy in SHARDS_WEIGHTS else "sends every gradient"
        yield (
            f"{name} ({setup.strategy}) {traffic} for each micro-batch, although the model fits without that. "
            f"--strategy {best.strategy} is faster."
        )
    if demand.split and setup.split > best.split and not best.offload:
        yield (
            "Sequence parallelism exchanges activations in every layer, although the model fits with less of it. "
            f"{_flags(best, setup)} is faster."
        )
    if setup.offload and not best.offload:
        yield "Offloading is slow, and the model fits without it. Use --offload false."
    elif setup.offload and not demand.offload and (remedy := next(demand.remedies(), None)):
        yield f"Offloading is slow. It would not be needed with {remedy}."
    if (
        demand.checkpointing
        and replace(
            demand, checkpointing=False, strategy=setup.strategy, offload=setup.offload, split=setup.split
        ).first_fit()
    ):
        yield "Gradient checkpointing computes each layer twice, and is not needed. Use --gradient_checkpointing false."


def resolve(config: Config, plan: Plan) -> Config:
    """The settings with nothing left to choose."""
    chosen = ("strategy", "offload", "torch_dtype", "gradient_checkpointing", "micro_batch_tokens")
    update = {name: getattr(plan, name) for name in chosen} | {"num_workers": config.num_workers or plan.num_workers}
    # After the steps, which a split that the planner chose must not change.
    update["sequence_parallel_size"] = plan.sequence_parallel_size
    return resolve_steps(config, plan.max_length, plan.num_workers).model_copy(update=update)


def dealer_for(plan: Plan, flat: bool, workers: int) -> Dealer:
    """Off the fast path, each example runs alone."""
    split = plan.sequence_parallel_size
    preferred = CPU_TOKENS * split if plan.accelerator == CPU.name else None
    limit = plan.micro_batch_tokens if flat else 1
    return Dealer(workers, limit, split, plan.share_prefixes, preferred, two_lanes=plan.two_lanes)
