"""The bytes that decoder layers save in the forward pass, and the bytes that their backward pass adds.

Here `candidate.tokens` is one device's part of a micro-batch.
"""

from __future__ import annotations

import math
from dataclasses import replace

from rayft.plan.candidate import FP32, HALF, Candidate
from rayft.plan.shape import ModelShape

# The bytes per attention score that the backward pass of eager attention adds.
_SCORE_GRADIENT_BYTES = 6


def layer_activations(shape: ModelShape, candidate: Candidate) -> list[float]:
    """What each layer saves for the backward pass, if it is not recomputed. Compiled layers save less.

    saved = measured footprint + formula(this candidate) - formula(the conditions of the measurement)
    """
    by_formula = _llama_layer_activations(shape, candidate)
    if not shape.footprints:
        return [by_formula] * shape.layers
    # Footprints are measured with a variable-length kernel, without autocast and without sequence parallelism.
    as_measured = replace(candidate, strategy="fsdp", sp_size=1, varlen=True)
    correction = by_formula - _llama_layer_activations(shape, as_measured)
    # Autocast skips fused experts, so with fp32 weights they compute in fp32.
    fp32_experts = candidate.autocasts_weights and shape.has_experts
    if candidate.half_precision and not fp32_experts:
        sizes = [footprint.in_16_bits for footprint in shape.footprints]
    else:
        sizes = [footprint.in_fp32 for footprint in shape.footprints]
    return [size.at(candidate.tokens, candidate.max_length) + correction for size in sizes]


def _llama_layer_activations(shape: ModelShape, candidate: Candidate) -> float:
    """tokens x (norms + attention + the projections' inputs + the MLP's inner tensors)."""
    itemsize = candidate.itemsize
    norms = shape.norm_size * FP32
    if candidate.full_finetuning:
        # The gradient of a norm's weight needs the normalized input too.
        norms += shape.norm_size * candidate.residual_itemsize

    # Values are as large as keys, and the output is as large as the queries.
    attention = 2 * query_and_key_size(shape, candidate.sp_size) * itemsize
    attention += shape.eager_heads * candidate.max_length * (FP32 + itemsize)
    if candidate.sp_size > 1:
        # The output is saved twice: split by heads, and split by tokens.
        attention += shape.query_size * itemsize
    if not candidate.varlen and shape.padding_free:
        # SDPA gets keys and values for every query head, and its outputs are concatenated.
        attention += (3 * shape.query_size - 2 * shape.key_size) * itemsize

    # q, k and v read one input, and gate and up another. Autocast makes a copy for each of the five.
    input_copies = 5 if candidate.autocasts_weights else 2
    projection_inputs = (input_copies * shape.hidden_size + shape.intermediate_size) * itemsize
    mlp = shape.mlp_matrices * shape.intermediate_size * itemsize
    return candidate.tokens * (norms + attention + projection_inputs + mlp)


def query_and_key_size(shape: ModelShape, sp_size: int) -> float:
    """Features in the queries and keys, for each of a worker's own tokens.

    Under sequence parallelism a worker holds all tokens of some heads, which is as much if the heads divide evenly.
    """
    key_heads = shape.key_size // shape.head_size
    if key_heads % sp_size == 0:
        return shape.query_size + shape.key_size
    # The worker with the most heads, which may need a copy of the keys for each of them.
    most_heads = math.ceil(shape.num_heads / sp_size)
    return 2 * most_heads * sp_size * shape.head_size


def backward_peak(shape: ModelShape, candidate: Candidate, saved: list[float]) -> float:
    """What the backward pass adds at its worst layer. `saved` is from `layer_activations`."""
    prefetched = shape.layer_params * candidate.itemsize if candidate.strategy == "fsdp" else 0
    return (
        _temporary_gradients(shape, candidate)
        + prefetched
        + _growth_at_worst_layer(shape, candidate, saved)
        + _unreduced_gradients(shape, candidate)
    )


def _temporary_gradients(shape: ModelShape, candidate: Candidate) -> float:
    """The largest gradients that pass through a layer: of activations, or of a weight merged with its adapter."""
    itemsize = candidate.itemsize
    widest = max((footprint.widest_bytes_per_token for footprint in shape.footprints), default=0) * itemsize / HALF
    merged = max((footprint.largest_merged_bytes for footprint in shape.footprints), default=0) * itemsize / HALF
    # Dry runs show two gradients of the widest tensor at once, and one where every layer is recomputed.
    if candidate.recomputed_layers != shape.layers:
        widest *= 2
    mlp = 2 * shape.intermediate_size * itemsize
    # The backward pass reaches attention when the MLP's activations are already freed.
    freed = 3 * shape.intermediate_size * itemsize
    scores = _SCORE_GRADIENT_BYTES * shape.eager_heads * candidate.max_length - freed
    return max(candidate.tokens * max(mlp, widest, scores), merged)


def _growth_at_worst_layer(shape: ModelShape, candidate: Candidate, saved: list[float]) -> float:
    """Added minus freed bytes. The worst layer is the last, the one before it, or the last that is recomputed."""
    recomputed = candidate.recomputed_layers
    # A layer's gradients are still being reduced while the layer before it runs.
    reducing = FP32 * shape.layer_params if candidate.full_finetuning and candidate.strategy != "ddp" else 0
    at_saved_layer = max(0, reducing - min(saved))
    if not recomputed:
        return at_saved_layer
    at_recomputed_layer = max(saved[:recomputed]) - sum(saved[recomputed:]) + reducing
    if candidate.autocasts_weights:
        # By then, autocast has freed its copies of the other layers' weights.
        at_recomputed_layer -= max(0, HALF * (shape.linear_params - shape.layer_params))
    if recomputed == shape.layers:
        return at_recomputed_layer
    return max(at_saved_layer, at_recomputed_layer)


def _unreduced_gradients(shape: ModelShape, candidate: Candidate) -> float:
    """The new gradients of a layer and of the output layer, before they are accumulated."""
    if not candidate.full_finetuning:
        return 0
    if candidate.strategy != "ddp":
        return (shape.layer_params + shape.lm_head_params) * candidate.itemsize
    # DDP accumulates each at once, except that a tied output layer's waits for the embeddings'.
    is_tied = shape.outer_params < 2 * shape.lm_head_params
    waiting = shape.lm_head_params if is_tied else 0
    return FP32 * (shape.layer_params / 2 + waiting)
