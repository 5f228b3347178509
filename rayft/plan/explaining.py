"""Says why a setup was chosen, and where a faster one was open."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from rayft.plan.fitting import CPU_TOKENS, PlanRequest, gibibytes
from rayft.plan.memory import SHARDS_WEIGHTS, Candidate

_SHARDING = {"ddp": 0, "zero1": 0, "zero2": 1, "zero3": 2, "fsdp": 2}
# A smaller gap between two estimates is no reason to change a setting.
_NOTABLY_SLOWER = 1.1


def flags(setup: Candidate, other: Candidate, demand: PlanRequest) -> str:
    """How to get from `other`, which `demand` led to, to `setup`."""
    recomputes = bool(setup.recomputed_layers)
    changes = {
        f"--strategy {setup.strategy}": setup.strategy != other.strategy,
        f"--offload {str(setup.offload).lower()}": setup.offload != other.offload,
        "--gradient_checkpointing true": recomputes and demand.checkpointing is False,
        f"--micro_batch_tokens {setup.tokens}": setup.tokens < other.tokens,
        f"--sequence_parallel_size {setup.split}": setup.split != other.split,
        "without --fsdp_shard_size": bool(demand.shard_size),
    }
    return " ".join(flag for flag, changed in changes.items() if changed)


def reasons(demand: PlanRequest, setup: Candidate, tokens: int) -> Iterator[str]:
    """The first is that for the strategy."""
    card = demand.hardware.accelerator
    yield f"{setup.strategy}: {_why_this_strategy(demand, setup)}."
    if not demand.fits(setup):
        yield "This is the leanest setup that the settings allow."
        return
    if setup.shards < setup.workers:
        why = "as asked" if demand.shard_size else "weights are gathered only inside a node"
        yield f"Hybrid sharding, with a copy of the model for each {setup.shards} workers: {why}."
    if setup.offload and not demand.offload:
        yield "Offload: nothing fits without it."
    if setup.recomputed_layers and demand.checkpointing is None:
        layers = f"{setup.recomputed_layers} of {demand.shape.layers} layers"
        yield f"Gradient checkpointing in {layers}: the fewest with which {setup.tokens:,} tokens fit."
    if setup.split > 1:
        what = "a micro-batch" if demand.tokens and setup.tokens > setup.longest else "an example"
        length = setup.tokens if demand.tokens else setup.longest
        why = "as asked" if demand.split else f"{what} of {length:,} tokens does not fit one device"
        yield f"Sequence parallelism over {setup.split} workers: {why}."
    if not demand.tokens and card.is_cpu:
        longer = f", and up to {tokens:,} at a time" if tokens > CPU_TOKENS * setup.split else ""
        yield f"Micro-batches of {CPU_TOKENS * setup.split:,} tokens, the fastest on CPUs{longer}."
    elif not demand.tokens:
        spare = gibibytes(demand.memory - demand.usable)
        yield f"Micro-batches of {tokens:,} tokens: larger ones are no faster, or leave under {spare} to spare."
    if setup.two_lanes:
        yield "Two micro-batches run at once, where both the step and the cores divide evenly."
    if setup.longest < demand.max_length:
        yield f"The estimate is for examples of {setup.longest:,} tokens. Longer ones need more."


def _why_this_strategy(demand: PlanRequest, setup: Candidate) -> str:
    card = demand.hardware.accelerator
    if demand.strategy or demand.shard_size:
        return "as asked"
    if setup.strategy == "ddp":
        plain = "CPUs" if card.is_cpu else "one device" if demand.workers == 1 else "a model with separate experts"
        return f"sharding does not help {plain}"
    if card.resource == "NPU":
        return "the choice for Ascend"
    if not demand.has_deepspeed:
        return "DeepSpeed cannot be loaded"
    others = []
    for strategy in ("zero1", "zero2", "zero3", "fsdp"):
        if strategy != setup.strategy:
            other = replace(demand, strategy=strategy, offload=setup.offload, split=setup.split).fastest()
            others.append(f"{strategy} {demand.time(other).total:,.2f} s" if other else f"{strategy} does not fit")
    return f"the fastest by the estimate, or as good, at {demand.time(setup).total:,.2f} s a step ({', '.join(others)})"


def advice(demand: PlanRequest, setup: Candidate) -> Iterator[str]:
    on_gpus = demand.hardware.accelerator.resource == "GPU"
    if on_gpus and setup.strategy == "fsdp" and not (demand.strategy or demand.has_deepspeed):
        yield "DeepSpeed cannot be loaded, so FSDP takes its place. It shards the weights even if they would fit."
    best = demand.free().fastest()
    if not best:
        return
    # Each piece of advice changes one setting, and is weighed with the user's others as they are.
    if demand.strategy and not demand.shard_size:
        other = replace(demand, strategy=None, offload=setup.offload).fastest()
        if other and other.strategy != setup.strategy:
            yield from _strategy_advice(demand, setup, other)
    if demand.split and setup.split > best.split:
        other = replace(demand, split=best.split, offload=setup.offload).fastest()
        if other and demand.time(other).total < demand.time(setup).total:
            yield (
                "Sequence parallelism exchanges activations in every layer, although the model fits with less of it. "
                f"--sequence_parallel_size {best.split} is faster."
            )
    if setup.offload and not best.offload:
        yield "Offloading is slow, and the model fits without it. Use --offload false."
    elif setup.offload and not demand.offload:
        remedy = next(demand.remedies(), None)
        if remedy:
            yield f"Offloading is slow. It would not be needed with {remedy}."
    if demand.checkpointing:
        yield from _checkpointing_advice(demand, setup)


def _strategy_advice(demand: PlanRequest, setup: Candidate, best: Candidate) -> Iterator[str]:
    ratio = demand.time(setup).total / demand.time(best).total
    if _SHARDING[setup.strategy] > _SHARDING[best.strategy]:
        if ratio > _NOTABLY_SLOWER or best.strategy == "ddp":
            name = {"zero2": "ZeRO-2", "zero3": "ZeRO-3", "fsdp": "FSDP"}[setup.strategy]
            traffic = "gathers every weight" if setup.strategy in SHARDS_WEIGHTS else "sends every gradient"
            yield (
                f"{name} ({setup.strategy}) {traffic} for each micro-batch, although the model fits without that. "
                f"--strategy {best.strategy} is faster."
            )
    elif ratio > _NOTABLY_SLOWER and demand.fits(setup) and not demand.hardware.accelerator.is_cpu:
        yield f"By the estimate, a step takes {ratio:.1f} times as long as with --strategy {best.strategy}."


def _checkpointing_advice(demand: PlanRequest, setup: Candidate) -> Iterator[str]:
    same = replace(demand, checkpointing=None, strategy=setup.strategy, offload=setup.offload, split=setup.split)
    if replace(same, checkpointing=False).can_fit():
        yield "Gradient checkpointing computes each layer twice, and is not needed. Use --gradient_checkpointing false."
        return
    fewer = same.fastest()
    if fewer and demand.time(setup).total > _NOTABLY_SLOWER * demand.time(fewer).total:
        layers = f"{fewer.recomputed_layers} of {demand.shape.layers} layers"
        yield f"Gradient checkpointing is needed in only {layers}. Leave --gradient_checkpointing out."
