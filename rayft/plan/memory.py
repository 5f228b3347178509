"""Estimates the peak of one device's tensors. tests/test_memory_estimate.py holds it to dry runs."""

from __future__ import annotations

from dataclasses import dataclass, replace

from rayft.plan.shape import ModelShape

LOSS_CHUNK = 512
FUSED_LOSS_CHUNK = 2048
# Values per reduction under ZeRO. DeepSpeed's default allocates 2 GB, whatever is trained.
MAX_BUCKET = 50_000_000
SHARDS_WEIGHTS = ("zero3", "fsdp")
# NF4 has four bits for each value, and a byte of scale for each 64. The scales are not sharded.
_NF4_BYTES, _NF4_SCALE_BYTES = 0.5, 1 / 63
# The share that is added for all that is too small to count.
_SMALL_TENSORS = 0.02


@dataclass(frozen=True)
class Candidate:
    """The choices that bear on memory and time. `tokens` is the largest micro-batch, `longest` its longest example."""

    strategy: str
    workers: int
    full: bool
    half: bool
    tokens: int
    longest: int
    quantized: bool = False
    offload: bool = False
    # The first layers, which have gradient checkpointing.
    recomputed_layers: int = 0
    # The workers that split a micro-batch.
    split: int = 1
    # Under FSDP, the workers that share one copy of the model, if those are not all.
    shard_size: int | None = None
    compiled: bool = False
    # Whether attention is one variable-length kernel, and whether AdamW is one fused kernel.
    varlen: bool = True
    fused_optimizer: bool = True
    # Whether two micro-batches of half the tokens may run at once.
    two_lanes: bool = False

    @property
    def shards(self) -> int:
        return self.shard_size or self.workers

    @property
    def value_size(self) -> int:
        return 2 if self.half else 4

    def trainable_params(self, shape: ModelShape) -> int:
        return shape.num_params if self.full else shape.adapter_params


def gathered_ahead(values: int) -> int:
    """How many values ZeRO-3 may hold before they are needed."""
    return min(values // 24, 8 * MAX_BUCKET)


def estimate(shape: ModelShape, setup: Candidate) -> dict[str, int]:
    """Bytes by part, with their `total`, and with `host`, which is what is offloaded and no part of that total."""
    parts, host = _states(shape, setup)
    setup = replace(setup, tokens=-(-setup.tokens // setup.split))
    layers = layer_activations(shape, setup)
    stream = setup.tokens * shape.hidden * (4 if _casts(setup) else setup.value_size)
    # A layer that is recomputed keeps only its input.
    inputs = (setup.recomputed_layers + 2) * stream
    kept = sum(layers[setup.recomputed_layers :])
    parts["activations"] = inputs + kept
    # These follow one another, so the largest counts. Each is what it takes beyond the lasting parts.
    parts["working"] = max(
        _gathering_last_layer(shape, setup, layers),
        _loss(shape, setup),
        _backward(shape, setup, layers),
        _outer_weights(shape, setup) + 2 * stream - parts["activations"],
        _update(shape, setup) - parts["activations"],
    )
    parts["working"] += _SMALL_TENSORS * sum(parts.values())
    if setup.two_lanes:
        # The second lane keeps its memory while a whole micro-batch runs, and both hold sums beside their gradients.
        parts["working"] += parts["activations"] / 2 + parts["working"] + 3 * parts["gradients"]
    sizes = {name: round(size) for name, size in parts.items()}
    return sizes | {"total": sum(sizes.values())} | ({"host": round(host)} if setup.offload else {})


def _states(shape: ModelShape, setup: Candidate) -> tuple[dict[str, float], float]:
    """What lasts through a step: on the device, and on the host."""
    strategy = setup.strategy
    share = 1 / setup.shards
    size = setup.value_size
    trained = setup.trainable_params(shape)
    zero = strategy.startswith("zero")
    # ZeRO computes with a copy of its master weights. DDP and FSDP hold only the masters, and cast as they go.
    copy = size if setup.full and zero else 4
    frozen = 0 if setup.full else shape.num_params * size - setup.quantized * shape.linear_params * (size - _NF4_BYTES)
    weights = (frozen + trained * copy) * (share if strategy in SHARDS_WEIGHTS else 1)
    gradients = 4 * trained * (1 if strategy in ("ddp", "zero1") else share)
    optimizer = trained * (12 if zero else 8) * (1 if strategy == "ddp" else share)

    host = 0.0
    if setup.offload:
        # DeepSpeed passes gradients and weights through pinned buffers of their own.
        host = 4 * trained * share + optimizer + zero * 4 * trained * share
        optimizer = 0.0
        # ZeRO-1 and ZeRO-2 add up gradients on the device all the same.
        if strategy in SHARDS_WEIGHTS:
            host += weights
            weights = gradients = 0.0
    parts = {"weights": weights, "gradients": gradients, "optimizer": optimizer, "buffers": _buffers(shape, setup)}
    return parts, host


def _buffers(shape: ModelShape, setup: Candidate) -> float:
    """Buckets for reductions, and weights that are gathered, cast or unpacked."""
    size = setup.value_size
    trained = setup.trainable_params(shape)
    buffers = 4.0 * min(trained, MAX_BUCKET) if setup.strategy.startswith("zero") else 0.0
    if setup.strategy == "ddp" and setup.workers > 1:
        buffers += 4 * trained
    if setup.strategy == "fsdp":
        buffers += (shape.outer_params + shape.layer_params) * size
    elif setup.strategy == "zero3":
        buffers += (shape.largest_params + gathered_ahead(shape.num_params)) * size
    elif _casts(setup):
        buffers += 2 * shape.linear_params
    if setup.half and not setup.full:
        buffers += 2 * trained
    if setup.quantized:
        buffers += shape.intermediate * shape.hidden * size + shape.linear_params * _NF4_SCALE_BYTES
    return buffers


def _casts(setup: Candidate) -> bool:
    """Autocast leaves DDP's residual stream in fp32, and casts it for each projection."""
    return setup.strategy == "ddp" and setup.full and setup.half


def layer_activations(shape: ModelShape, setup: Candidate) -> list[float]:
    """What each layer keeps for the backward pass, if it is not recomputed. Compiled layers keep less."""
    usual = _usual_layer(shape, setup)
    if not shape.footprints:
        return [usual] * shape.layers
    # Footprints are measured with a variable-length kernel, without autocast and without a split.
    extra = usual - _usual_layer(shape, replace(setup, strategy="fsdp", split=1, varlen=True))
    # Autocast passes over fused experts, so with fp32 weights they compute in fp32.
    half = setup.half and not (_casts(setup) and shape.has_experts)
    growths = (footprint.half if half else footprint.fp32 for footprint in shape.footprints)
    return [growth.at(setup.tokens, setup.longest) + extra for growth in growths]


def _usual_layer(shape: ModelShape, setup: Candidate) -> float:
    """By formula, for a layer like Llama's."""
    size = setup.value_size
    norms = shape.normed * (4 + (4 if _casts(setup) else size) * setup.full)
    attention = 2 * attended_values(shape, setup.split) * size + shape.eager_heads * setup.longest * (4 + size)
    if setup.split > 1:
        # The output is kept twice: by heads and by tokens.
        attention += shape.queries * size
    if not setup.varlen and shape.flat:
        # SDPA gets keys and values for every head, and its outputs are joined.
        attention += (3 * shape.queries - 2 * shape.keys) * size
    projections = ((5 if _casts(setup) else 2) * shape.hidden + shape.intermediate) * size
    return setup.tokens * (norms + attention + projections + (3 if shape.gated else 2) * shape.intermediate * size)


def attended_values(shape: ModelShape, split: int) -> float:
    """Values in the queries and keys, for each of a worker's tokens. A split gives it all tokens of some heads."""
    if shape.keys // shape.head_size % split == 0:
        return shape.queries + shape.keys
    # The fullest worker, which may need a copy of the keys for each of its heads.
    return 2 * -(-shape.heads // split) * split * shape.head_size


def _gathering_last_layer(shape: ModelShape, setup: Candidate, layers: list[float]) -> float:
    """FSDP unpacks a layer from its all-gather buffer while the buffer of the layer before is still alive."""
    if setup.strategy != "fsdp":
        return 0
    not_yet_made = layers[-1] if setup.recomputed_layers < shape.layers else 0
    return 2 * shape.layer_params * setup.value_size - not_yet_made


def _loss(shape: ModelShape, setup: Candidate) -> float:
    size = setup.value_size
    per_logit = 4 + 2 * setup.half + 4 * shape.caps_logits
    rows = 3 * setup.tokens if shape.whole_logits else min(setup.tokens, LOSS_CHUNK)
    per_word = rows * per_logit
    if setup.compiled:
        rows = max(rows, min(setup.tokens, FUSED_LOSS_CHUNK))
        per_word = max(per_word, 2 * rows * size)
    if setup.full:
        # The output layer's gradient is summed in fp32. Each chunk's is made once the fp32 logits are gone.
        per_word = max(per_word, 2 * (rows + shape.hidden) * setup.half) + shape.hidden * (4 + 2 * _casts(setup))
    return per_word * shape.vocabulary + setup.tokens * shape.hidden * (8 + 2 * size)


def _backward(shape: ModelShape, setup: Candidate, layers: list[float]) -> float:
    """At the worst layer: the last, the one before it, or the last that is recomputed."""
    size = setup.value_size
    recomputed = setup.recomputed_layers
    widest = max((footprint.widest for footprint in shape.footprints), default=0) * size / 2
    merged = max((footprint.largest_merged for footprint in shape.footprints), default=0) * size / 2
    # Attention's turn comes when the feed-forward block's activations are gone.
    scores = 6 * shape.eager_heads * setup.longest - 3 * shape.intermediate * size
    # Dry runs show two gradients of the widest tensor at once, and one where every layer is recomputed.
    widest *= 1 if recomputed == shape.layers else 2
    passing = max(setup.tokens * max(2 * shape.intermediate * size, widest, scores), merged)
    prefetched = shape.layer_params * size if setup.strategy == "fsdp" else 0
    # A layer's gradients are still being reduced while the one before it runs.
    reducing = 4 * shape.layer_params if setup.full and setup.strategy != "ddp" else 0
    beyond_kept = max(0, reducing - min(layers))
    if recomputed:
        # By then, autocast has dropped its copies of the other layers' weights.
        dropped = 2 * (shape.linear_params - shape.layer_params) * _casts(setup)
        again = max(layers[:recomputed]) - sum(layers[recomputed:]) + reducing - max(0, dropped)
        beyond_kept = again if recomputed == shape.layers else max(beyond_kept, again)
    return passing + prefetched + beyond_kept + _fresh_gradients(shape, setup)


def _fresh_gradients(shape: ModelShape, setup: Candidate) -> float:
    """Of a layer and of the output layer, before they join their sums."""
    if not setup.full:
        return 0
    head = shape.vocabulary * shape.hidden
    if setup.strategy != "ddp":
        return (shape.layer_params + head) * setup.value_size
    # Each joins its sum at once, except that a tied weight's waits for the embeddings'.
    return 4 * (shape.layer_params / 2 + head * (shape.outer_params < 2 * head))


def _outer_weights(shape: ModelShape, setup: Candidate) -> float:
    """The embeddings and the output layer are gathered before the layers run, and reduced after them."""
    size = setup.value_size
    head = shape.vocabulary * shape.hidden
    if setup.strategy != "fsdp":
        return max(shape.outer_params, 2 * head) * (4 + 2 * setup.half) * setup.full
    gathered = (shape.outer_params + shape.layer_params) * size
    if not setup.full:
        # Gathering takes a second copy.
        return gathered
    # Gradients take the place of the gathered weights. A tied weight has two, and then their sum.
    reduced = shape.outer_params * (4 + max(size, 4 / setup.shards)) - gathered
    return max(gathered, reduced, 2 * head * size + 4 * shape.layer_params)


def _update(shape: ModelShape, setup: Candidate) -> float:
    """ZeRO flattens its gradients, and AdamW without a fused kernel makes a copy of its moments."""
    copies = setup.strategy.startswith("zero") + (not setup.fused_optimizer)
    shards = 1 if setup.strategy == "ddp" else setup.shards
    return 0 if setup.offload else copies * 4 * setup.trainable_params(shape) / shards
