"""Estimates the peak of one device's tensors. tests/plan/test_memory_estimate.py compares it with dry runs.

    total = weights + gradients + optimizer + reference or teacher + buffers + activations + working

`working` is the largest of the short peaks, on top of the other parts, which last through a micro-batch.
"""

from __future__ import annotations

import math
from dataclasses import replace

from rayft.plan.activations import backward_peak, layer_activations
from rayft.plan.candidate import FP32, HALF, Candidate
from rayft.plan.shape import ModelShape

# The labels whose logits exist at once: in eager mode, and compiled.
LOSS_CHUNK = 512
FUSED_LOSS_CHUNK = 2048
# Distillation has smaller chunks, and holds up to this many tensors of their size.
DIVERGENCE_CHUNK = 256
_DIVERGENCE_TENSORS = 11
# Parameters per reduction under ZeRO. DeepSpeed's default allocates 2 GB, whatever is trained.
MAX_BUCKET = 50_000_000
SHARDS_WEIGHTS = ("zero3", "fsdp")
# NF4 has a byte of scale for each 64 parameters, and int8 less. The scales are not sharded.
_NF4_SCALE_BYTES = 1 / 63
# For each trained parameter. Adafactor keeps only a number for each row and column.
_STATE_BYTES = {"adamw_8bit": 2 + 2 * FP32 / 256, "adafactor": 0.01, "muon": FP32}
# The fraction that is added for all tensors that are too small to count.
_SMALL_TENSORS = 0.02


def gathered_ahead(num_params: int) -> int:
    """How many parameters ZeRO-3 may prefetch."""
    return min(num_params // 24, 8 * MAX_BUCKET)


def estimate(shape: ModelShape, candidate: Candidate) -> dict[str, int]:
    """Bytes by part, and their `total`. With offload there is also `host`, which is no part of that total."""
    parts, host = _model_states(shape, candidate)
    parts["buffers"] = _buffers(shape, candidate)
    if candidate.traits.needs:
        parts[candidate.traits.needs], other_on_host = _other_model_bytes(shape, candidate)
        host += other_on_host

    local = replace(candidate, tokens=math.ceil(candidate.tokens / candidate.sp_size))
    saved = layer_activations(shape, local)
    hidden_states = local.tokens * shape.hidden_size * local.residual_itemsize
    # A layer that is recomputed saves only its input.
    layer_inputs = (local.recomputed_layers + 2) * hidden_states
    activations = layer_inputs + sum(saved[local.recomputed_layers :])
    # A worker encodes the whole of an image, also where sequence parallelism gives it only some of its tokens.
    parts["activations"] = activations + (shape.vision.activations(candidate) if shape.vision else 0)
    # These follow one another, so the largest counts. The last two come when there are no activations.
    parts["working"] = max(
        _last_all_gather_peak(shape, local, saved),
        _loss_peak(shape, local),
        shape.vision.peak(candidate) - activations if shape.vision else 0,
        _other_model_peak(shape, local, activations),
        backward_peak(shape, local, saved),
        _outer_weights_peak(shape, local) + 2 * hidden_states - activations,
        _optimizer_step_peak(shape, local) - activations,
    )
    parts["working"] += _SMALL_TENSORS * sum(parts.values())
    if candidate.two_lanes:
        # The second lane keeps its memory while a whole micro-batch runs, and both hold sums beside their gradients.
        parts["working"] += activations / 2 + parts["working"] + 3 * parts["gradients"]

    sizes = {name: round(size) for name, size in parts.items()}
    sizes["total"] = sum(sizes.values())
    if candidate.offload:
        sizes["host"] = round(host)
    return sizes


def _model_states(shape: ModelShape, candidate: Candidate) -> tuple[dict[str, float], float]:
    """The weights, gradients and optimizer state on the device, and the bytes of them on the host.

    A trainable parameter has an fp32 gradient and two fp32 moments. ZeRO-1 shards the optimizer state, ZeRO-2 also
    the gradients, and ZeRO-3 and FSDP also the weights.
    """
    strategy = candidate.strategy
    shard = 1 / candidate.shards
    trainable = candidate.trainable_params(shape)
    weights = _weight_bytes(shape, candidate) * (shard if strategy in SHARDS_WEIGHTS else 1)
    gradients = FP32 * trainable * (1 if strategy in ("ddp", "zero1") else shard)
    # ZeRO's optimizer also holds the master weights.
    optimizer_tensors = 3 if candidate.uses_deepspeed else 2
    optimizer = trainable * optimizer_tensors * FP32 * (1 if strategy == "ddp" else shard)
    if candidate.optim != "adamw":
        optimizer = _whole_optimizer_bytes(shape, candidate)

    host = 0.0
    if candidate.offload:
        gradient_shard = FP32 * trainable * shard
        host = gradient_shard
        if candidate.optim == "adamw":
            host += optimizer
            optimizer = 0.0
        if candidate.uses_deepspeed:
            # DeepSpeed passes gradients and weights through pinned buffers of their own.
            host += gradient_shard
        # ZeRO-1 and ZeRO-2 still accumulate gradients on the device.
        if strategy in SHARDS_WEIGHTS:
            host += weights
            weights = 0.0
            gradients = 0.0
    return {"weights": weights, "gradients": gradients, "optimizer": optimizer}, host


def _other_model_bytes(shape: ModelShape, candidate: Candidate) -> tuple[float, float]:
    """Of the reference or the teacher, on the device and on the host. It is sharded as the policy's weights are."""
    other = shape.other
    if other:
        quant_bits = 0 if candidate.traits.needs == "teacher" else candidate.quant_bits
        as_frozen = replace(candidate, full_finetuning=False, quant_bits=quant_bits)
        weights = _weight_bytes(replace(other, adapter_params=0), as_frozen)
    elif candidate.full_finetuning:
        weights = _weight_bytes(shape, candidate)
    else:
        weights = shape.adapter_params * FP32
    if candidate.strategy not in SHARDS_WEIGHTS:
        return weights, 0
    # FSDP keeps a frozen model's embeddings and output layer gathered, and the buffer of one layer.
    gathered = (other.outer_params + other.layer_params) * candidate.itemsize if other else 0
    shard = weights / candidate.shards
    return (gathered, shard) if candidate.offload else (gathered + shard, 0)


def _other_model_peak(shape: ModelShape, candidate: Candidate, activations: float) -> float:
    """A reference runs before the policy has its `activations`, and a teacher after."""
    other = shape.other
    if not other:
        return 0
    one_layer = max(layer_activations(other, replace(candidate, full_finetuning=False)))
    if other.vision:
        one_layer = max(one_layer, other.vision.peak(candidate))
    if candidate.strategy in SHARDS_WEIGHTS:
        one_layer += 3 * other.layer_params * candidate.itemsize
    logits = _loss_peak(other, replace(candidate, full_finetuning=False, compiled=False))
    if candidate.traits.needs == "reference":
        return max(one_layer, logits) - activations
    hidden_states = candidate.tokens * other.hidden_size * candidate.itemsize
    return max(one_layer, hidden_states + _loss_peak(shape, candidate) + (logits if other.whole_logits else 0))


def _whole_optimizer_bytes(shape: ModelShape, candidate: Candidate) -> float:
    """Each rank has its share of the parameters. One of them may be an embedding, which is left to AdamW."""
    share = candidate.trainable_params(shape) * _STATE_BYTES[candidate.optim] / candidate.workers
    if not candidate.full_finetuning or candidate.optim == "adafactor":
        return share
    return share + 2 * FP32 * max(shape.lm_head_params, shape.outer_params / candidate.workers)


def _weight_bytes(shape: ModelShape, candidate: Candidate) -> float:
    """Of the whole model, before sharding."""
    if candidate.full_finetuning:
        # ZeRO computes with a copy of its master weights. DDP and FSDP hold only the masters, and cast as they go.
        return shape.num_params * (candidate.itemsize if candidate.uses_deepspeed else FP32)
    frozen: float = shape.num_params * candidate.itemsize
    if candidate.quant_bits:
        frozen -= shape.linear_params * (candidate.itemsize - candidate.quant_bits / 8)
    return frozen + shape.adapter_params * FP32


def _buffers(shape: ModelShape, candidate: Candidate) -> float:
    """Buckets for reductions, and weights that are gathered, cast or dequantized."""
    itemsize = candidate.itemsize
    trainable = candidate.trainable_params(shape)
    buffers = 0.0
    if candidate.uses_deepspeed:
        buffers += FP32 * min(trainable, MAX_BUCKET)
    if candidate.strategy == "ddp" and candidate.workers > 1:
        buffers += FP32 * trainable

    if candidate.strategy == "fsdp":
        buffers += (shape.outer_params + shape.layer_params) * itemsize
    elif candidate.strategy == "zero3":
        # With images, the tower and the embeddings stay gathered.
        gathered = shape.outer_params if shape.vision else shape.largest_params
        buffers += (gathered + gathered_ahead(shape.num_params)) * itemsize
    elif candidate.autocasts_weights:
        buffers += HALF * shape.linear_params
    if candidate.half_precision and not candidate.full_finetuning:
        # Autocast's copies of the adapters.
        buffers += HALF * trainable
    if candidate.quant_bits:
        dequantized_matrix = shape.intermediate_size * shape.hidden_size * itemsize
        buffers += dequantized_matrix + shape.linear_params * _NF4_SCALE_BYTES
    return buffers


def _last_all_gather_peak(shape: ModelShape, candidate: Candidate, saved: list[float]) -> float:
    """FSDP unpacks a layer from its all-gather buffer while the buffer of the layer before is still alive."""
    if candidate.strategy != "fsdp":
        return 0
    not_yet_saved = saved[-1] if candidate.recomputed_layers < shape.layers else 0
    return 2 * shape.layer_params * candidate.itemsize - not_yet_saved


def _loss_peak(shape: ModelShape, candidate: Candidate) -> float:
    """vocab_size x (a chunk of logits + the output layer's gradient) + the hidden states and their gradients."""
    per_logit = FP32
    if candidate.half_precision:
        per_logit += HALF
    if shape.has_logit_softcap:
        per_logit += FP32
    # The stock loss holds three tensors of all logits.
    rows = 3 * candidate.tokens if shape.whole_logits else min(candidate.tokens, LOSS_CHUNK)
    per_vocab_entry = rows * per_logit
    if candidate.traits.needs == "teacher":
        chunk = candidate.tokens if shape.whole_logits else min(candidate.tokens, DIVERGENCE_CHUNK)
        per_vocab_entry = chunk * _DIVERGENCE_TENSORS * FP32
    elif candidate.traits.is_preference and candidate.full_finetuning:
        # Autograd takes the gradient of each chunk, from the logits and their softmax.
        per_vocab_entry += 2 * rows * FP32
    if candidate.compiled:
        # The fused kernel takes larger chunks, and holds only the logits and their gradient.
        rows = max(rows, min(candidate.tokens, FUSED_LOSS_CHUNK))
        per_vocab_entry = max(per_vocab_entry, 2 * rows * candidate.itemsize)
    if candidate.full_finetuning:
        if candidate.half_precision:
            # A chunk's gradient for the output layer is made once the fp32 logits are freed.
            per_vocab_entry = max(per_vocab_entry, HALF * (rows + shape.hidden_size))
        # Those gradients are summed in fp32.
        per_vocab_entry += shape.hidden_size * FP32
    if candidate.autocasts_weights:
        per_vocab_entry += shape.hidden_size * HALF
    hidden_states = candidate.tokens * shape.hidden_size * 2 * (FP32 + candidate.itemsize)
    return per_vocab_entry * shape.vocab_size + hidden_states


def _outer_weights_peak(shape: ModelShape, candidate: Candidate) -> float:
    """The embeddings and the output layer are gathered before the layers run, and reduced after them."""
    itemsize = candidate.itemsize
    if candidate.strategy != "fsdp":
        if not candidate.full_finetuning:
            return 0
        per_gradient = FP32 + HALF if candidate.half_precision else FP32
        return max(shape.outer_params, 2 * shape.lm_head_params) * per_gradient

    gathered = (shape.outer_params + shape.layer_params) * itemsize
    if not candidate.full_finetuning:
        # The all-gather takes a second copy.
        return gathered
    # Gradients replace the gathered weights.
    reduce_scatter = shape.outer_params * (FP32 + max(itemsize, FP32 / candidate.shards)) - gathered
    # A tied weight has two gradients, and then their sum.
    tied_gradients = 2 * shape.lm_head_params * itemsize + FP32 * shape.layer_params
    return max(gathered, reduce_scatter, tied_gradients)


def _optimizer_step_peak(shape: ModelShape, candidate: Candidate) -> float:
    if candidate.optim != "adamw" and candidate.full_finetuning:
        # A round has a whole weight for each rank, and the owner's gradient and temporary copies.
        gathered = 0.0
        if candidate.strategy == "fsdp":
            from_layers = candidate.workers * shape.layer_params / 3
            gathered = min(candidate.workers * shape.largest_params, shape.outer_params + from_layers)
        return FP32 * (2 * shape.largest_params + gathered)
    if candidate.offload:
        return 0
    copies = 0
    if candidate.uses_deepspeed:
        # ZeRO flattens its gradients.
        copies += 1
    if not candidate.fused_optimizer:
        # Without a fused kernel, AdamW copies its moments.
        copies += 1
    shards = 1 if candidate.strategy == "ddp" else candidate.shards
    return copies * FP32 * candidate.trainable_params(shape) / shards
