"""Estimates the peak of one device's tensors. benchmarks/memory.py compares it with measurements."""

from __future__ import annotations

from dataclasses import dataclass, replace

from rayft.plan.shape import Shape

LOSS_CHUNK = 512
# Values per reduction under ZeRO. DeepSpeed's default allocates 2 GB, whatever is trained.
MAX_BUCKET = 50_000_000
SHARDS_WEIGHTS = ("zero3", "fsdp")
# NF4 has four bits for each value, and a byte of scale for each 64. The scales are not sharded.
_NF4_BYTES, _NF4_SCALE_BYTES = 0.5, 1 / 63


@dataclass(frozen=True)
class Setup:
    """The choices that bear on memory. `tokens` is the largest micro-batch, and `longest` its longest example."""

    strategy: str
    workers: int
    full: bool
    half: bool
    quantized: bool
    checkpointing: bool
    offload: bool
    tokens: int
    longest: int
    # The workers that split a micro-batch.
    split: int = 1
    # Whether two micro-batches of half the tokens may run at once.
    two_lanes: bool = False


def gathered_ahead(values: int) -> int:
    """How many values ZeRO-3 may hold before they are needed."""
    return min(values // 24, 8 * MAX_BUCKET)


def estimate(shape: Shape, setup: Setup) -> dict[str, int]:
    """Bytes by part, with their `total`, and with `host`, which is what is offloaded and no part of that total."""
    parts, host = _states(shape, setup)
    setup = replace(setup, tokens=-(-setup.tokens // setup.split))
    layer = _layer_activations(shape, setup)
    parts["activations"] = _kept_activations(shape, setup, layer)
    # These follow one another, so the largest counts. By the last two, the activations are gone.
    backward = _in_flight(shape, setup) + layer * setup.checkpointing
    late = max(_embedding_gradients(shape, setup), _update(shape, setup)) - parts["activations"]
    parts["working"] = max(_loss(shape, setup), backward, late)
    if setup.two_lanes:
        # The second lane keeps its memory while a whole micro-batch runs, and both hold sums beside their gradients.
        parts["working"] += parts["activations"] / 2 + parts["working"] + 3 * parts["gradients"]
    sizes = {name: round(size) for name, size in parts.items()}
    return sizes | {"total": sum(sizes.values())} | ({"host": round(host)} if setup.offload else {})


def _states(shape: Shape, setup: Setup) -> tuple[dict[str, float], float]:
    """What lasts through a step: on the device, and on the host."""
    strategy, share, size = setup.strategy, 1 / setup.workers, _size(setup)
    trained, zero = shape.values if setup.full else shape.adapter_values, strategy.startswith("zero")
    # ZeRO computes with a copy of its master weights. DDP and FSDP hold only the masters, and cast as they go.
    copy = size if setup.full and zero else 4
    frozen = 0 if setup.full else shape.values * size - setup.quantized * shape.linear_values * (size - _NF4_BYTES)
    weights = (frozen + trained * copy) * (share if strategy in SHARDS_WEIGHTS else 1)
    gradients = 4 * trained * (1 if strategy in ("ddp", "zero1") else share)
    optimizer = trained * (12 if zero else 8) * (1 if strategy == "ddp" else share)

    buffers = 4.0 * min(trained, MAX_BUCKET) if zero else 0.0
    if strategy == "ddp" and setup.workers > 1:
        buffers += 4 * trained
    if strategy == "fsdp":
        buffers += (shape.outer_values + 2 * shape.layer_values) * size
    elif strategy == "zero3":
        buffers += (shape.largest_values + gathered_ahead(shape.values)) * size
    elif _casts(setup):
        buffers += 2 * (shape.layer_values if setup.checkpointing else shape.linear_values)
    if setup.quantized:
        buffers += shape.intermediate * shape.hidden * size + shape.linear_values * _NF4_SCALE_BYTES

    host = 0.0
    if setup.offload:
        host, gradients, optimizer = gradients + optimizer, 0.0, 0.0
        if strategy in SHARDS_WEIGHTS:
            host, weights = host + weights, 0.0
    return {"weights": weights, "gradients": gradients, "optimizer": optimizer, "buffers": buffers}, host


def _size(setup: Setup) -> int:
    return 2 if setup.half else 4


def _casts(setup: Setup) -> bool:
    """Autocast leaves DDP's residual stream in fp32, and casts it for each projection."""
    return setup.strategy == "ddp" and setup.full and setup.half


def _layer_activations(shape: Shape, setup: Setup) -> float:
    """What one layer keeps for the backward pass."""
    size, inner = _size(setup), shape.intermediate
    norms = shape.normed * (4 + (4 if _casts(setup) else size) * setup.full)
    attention = 2 * _attended(shape, setup.split) * size + shape.eager_heads * setup.longest * (4 + size)
    projections = ((5 if _casts(setup) else 2) * shape.hidden + shape.queries + inner) * size
    return setup.tokens * (norms + attention + projections + (3 if shape.gated else 2) * inner * size)


def _attended(shape: Shape, split: int) -> float:
    """Values in the queries and keys, for each of a worker's tokens. A split gives it all tokens of some heads."""
    if shape.keys // shape.head_size % split == 0:
        return shape.queries + shape.keys
    # The fullest worker, which may need a copy of the keys for each of its heads.
    return 2 * -(-shape.heads // split) * split * shape.head_size


def _kept_activations(shape: Shape, setup: Setup, layer: float) -> float:
    stream = setup.tokens * shape.hidden * (4 if _casts(setup) else _size(setup))
    return shape.layers * (stream if setup.checkpointing else layer) + 2 * stream


def _loss(shape: Shape, setup: Setup) -> float:
    per_logit = 4 + 2 * setup.half
    rows = 3 * setup.tokens if shape.whole_logits else min(setup.tokens, LOSS_CHUNK)
    head = shape.vocabulary * shape.hidden * (per_logit + 2 * _casts(setup)) * setup.full
    return rows * shape.vocabulary * per_logit + head + setup.tokens * shape.hidden * (8 + _size(setup))


def _in_flight(shape: Shape, setup: Setup) -> float:
    """The gradients that pass through a layer, and those of its weights and of the output layer's."""
    weights = shape.layer_values * (4 + _size(setup)) + shape.vocabulary * shape.hidden * _size(setup)
    return setup.tokens * (shape.intermediate + 2 * shape.hidden) * _size(setup) + weights * setup.full


def _embedding_gradients(shape: Shape, setup: Setup) -> float:
    """They are whole before they are reduced."""
    return max(shape.outer_values, 2 * shape.largest_values) * (4 + 2 * setup.half) * setup.full


def _update(shape: Shape, setup: Setup) -> float:
    trained = shape.values if setup.full else shape.adapter_values
    return 4 * trained / setup.workers if setup.strategy.startswith("zero") and not setup.offload else 0
