"""Estimates the peak of one device's tensors. benchmarks/memory.py compares it with measurements."""

from __future__ import annotations

from dataclasses import dataclass

from rayft.plan.shape import Shape

LOSS_CHUNK = 512
# Values per reduction under ZeRO. DeepSpeed's default allocates 2 GB, whatever is trained.
MAX_BUCKET = 50_000_000
SHARDS_WEIGHTS = ("zero3", "fsdp")
# Four bits, and a byte of scale for each 64 values.
_NF4_BYTES = 0.5 + 1 / 63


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


def estimate(shape: Shape, setup: Setup) -> dict[str, int]:
    """Bytes by part, with their `total`, and with `host`, which is what is offloaded and no part of that total."""
    parts, host = _states(shape, setup)
    parts["activations"], parts["loss"] = _activations(shape, setup), _loss(shape, setup)
    # The update needs its room only once the activations are gone.
    parts["buffers"] += max(0, _update(shape, setup) - parts["activations"] - parts["loss"])
    sizes = {name: round(size) for name, size in parts.items()}
    return sizes | {"total": sum(sizes.values())} | ({"host": round(host)} if setup.offload else {})


def _states(shape: Shape, setup: Setup) -> tuple[dict[str, float], float]:
    """What lasts through a step: on the device, and on the host."""
    strategy, share, size = setup.strategy, 1 / setup.workers, 2 if setup.half else 4
    trained, zero = shape.values if setup.full else shape.adapter_values, strategy.startswith("zero")
    # ZeRO computes with a copy of its master weights. DDP and FSDP hold only the masters, and cast as they go.
    copy = size if setup.full and zero else 4
    frozen = 0 if setup.full else shape.values * size - setup.quantized * shape.linear_values * (size - _NF4_BYTES)
    weights = (frozen + trained * copy) * (share if strategy in SHARDS_WEIGHTS else 1)
    gradients = 4 * trained * (1 if strategy in ("ddp", "zero1") else share)
    optimizer = trained * (12 if zero else 8) * (1 if strategy == "ddp" else share)

    buffers = 4.0 * min(trained, MAX_BUCKET) if zero and strategy != "zero1" else 0.0
    if strategy == "fsdp":
        buffers += (shape.outer_values + 2 * shape.layer_values) * size
    elif strategy == "zero3":
        buffers += (shape.largest_values + min(MAX_BUCKET, shape.values / 16)) * size
    elif strategy == "ddp" and setup.full and setup.half:
        buffers += 2 * (shape.layer_values if setup.checkpointing else shape.linear_values)
    if setup.quantized:
        buffers += shape.intermediate * shape.hidden * size

    host = 0.0
    if setup.offload:
        host, gradients, optimizer = gradients + optimizer, 0.0, 0.0
        if strategy in SHARDS_WEIGHTS:
            host, weights = host + weights, 0.0
    return {"weights": weights, "gradients": gradients, "optimizer": optimizer, "buffers": buffers}, host


def _activations(shape: Shape, setup: Setup) -> float:
    size, hidden, inner = 2 if setup.half else 4, shape.hidden, shape.intermediate
    # Autocast leaves DDP's residual stream in fp32, and casts it for each projection.
    casting = setup.strategy == "ddp" and setup.full and setup.half
    stream = 4 if casting else size
    norms = shape.normed * (4 + (stream if setup.full else 0))
    attention = 2 * (shape.queries + shape.keys) * size + shape.eager_heads * setup.longest * (4 + size)
    projections = ((5 if casting else 2) * hidden + shape.queries + inner) * size
    layer = norms + attention + projections + (3 if shape.gated else 2) * inner * size
    kept = layer + shape.layers * hidden * stream if setup.checkpointing else shape.layers * layer
    return setup.tokens * (kept + hidden * (4 + 2 * stream))


def _loss(shape: Shape, setup: Setup) -> float:
    """The loss, or the gradients in flight through a layer. They follow one another, so the larger counts."""
    size = 2 if setup.half else 4
    logits = (setup.tokens * 4 if shape.whole_logits else min(setup.tokens, LOSS_CHUNK) * 2) * shape.vocabulary * 4
    head = shape.vocabulary * shape.hidden * (4 + (4 if setup.half else 0)) if setup.full else 0
    in_flight = setup.tokens * 2 * shape.intermediate * size
    return max(logits + head + setup.tokens * shape.hidden * (4 + size), in_flight)


def _update(shape: Shape, setup: Setup) -> float:
    trained = shape.values if setup.full else shape.adapter_values
    return 4 * trained / setup.workers if setup.strategy.startswith("zero") and not setup.offload else 0
