"""Estimates the time of a step, in order to rank candidates. The rates below are assumed, and not measured.

step = micro-batches x (computation + transfers per micro-batch) + transfers per step + optimizer step
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from rayft.config.objectives import Feedback
from rayft.data.prefixes import SHARED_MEMORY
from rayft.plan.accelerators import Accelerator, Hardware
from rayft.plan.activations import layer_activations, query_and_key_size
from rayft.plan.candidate import FP32, Candidate
from rayft.plan.flops import Flops
from rayft.plan.memory import SHARDS_WEIGHTS
from rayft.plan.shape import ModelShape

# Fractions of a device's peak FLOP/s.
_MATMUL_EFFICIENCY = 0.69
_FLASH_ATTENTION_EFFICIENCY = 0.33
_OTHER_ATTENTION_EFFICIENCY = 0.2
_FP32_EFFICIENCY = 1 / 8
# The fraction of its peak memory bandwidth.
_MEMORY_EFFICIENCY = 0.8
# The bytes that a layer's small operators move, for each byte that it saves. See benchmarks/gpu_estimate.py.
_EAGER_TRAFFIC = 12.5
_COMPILED_TRAFFIC = 7
# The bytes that are moved for a trainable parameter: to accumulate its gradient, and to update it.
_ACCUMULATION_TRAFFIC = 10
# AdamW reads four numbers and writes three, and clipping takes three more.
_UPDATE_TRAFFIC = 10 * FP32
# What the host needs to launch a layer's kernels, forward and backward.
_EAGER_LAYER_SECONDS = 3e-3
_COMPILED_LAYER_SECONDS = 1.2e-3
# ZeRO-3 runs Python hooks around every module.
_ZERO3_LAUNCH_SLOWDOWN = 3
# In bytes per second: between nodes (200 Gbit/s), and between a device and its host.
_NETWORK_BANDWIDTH = 25e9
_HOST_BANDWIDTH = 12e9
_HOST_ADAM_PARAMS_PER_SECOND = 1e9
# A transfer that overlaps computation still slows it by this fraction of the shorter of the two.
_OVERLAP_COST = 0.25


@dataclass(frozen=True, kw_only=True)
class Workload:
    """One step's data."""

    examples: float
    mean_length: float
    # The first tokens that an example has in common with another.
    shared_length: float = 0
    # The part of the tokens that are images'.
    image_part: float = 0


@dataclass(frozen=True)
class StepTime:
    """In seconds. `communication` is only the part that computation does not hide."""

    computation: float
    communication: float

    @property
    def total(self) -> float:
        return self.computation + self.communication


@dataclass(frozen=True)
class _Rates:
    """Per second: FLOPs, bytes of device memory, and bytes between two devices of a node."""

    flops: float
    memory: float
    link: float

    def link_between(self, workers: int, per_node: int) -> float:
        return self.link if workers <= per_node else min(self.link, _NETWORK_BANDWIDTH)


# These replace the rates that the table of accelerators does not have.
_UNKNOWN_DEVICE = _Rates(flops=100e12, memory=800e9, link=12e9)
_CPU_WORKER = _Rates(flops=0.25e12, memory=30e9, link=1e9)


def _rates(accelerator: Accelerator, half_precision: bool) -> _Rates:
    assumed = _CPU_WORKER if accelerator.is_cpu else _UNKNOWN_DEVICE
    flops = accelerator.teraflops * 1e12 or assumed.flops
    if not half_precision and not accelerator.is_cpu:
        flops *= _FP32_EFFICIENCY
    memory = accelerator.memory_speed * 1e9 or assumed.memory
    link = accelerator.link_speed * 1e9 or assumed.link
    return _Rates(flops=flops, memory=memory * _MEMORY_EFFICIENCY, link=link)


def step_time(shape: ModelShape, candidate: Candidate, hardware: Hardware, workload: Workload) -> StepTime:
    rates = _rates(hardware.accelerator, candidate.half_precision)
    shared_length = workload.shared_length if candidate.can_share_prefixes else 0
    new_length = workload.mean_length - shared_length
    examples = math.ceil(workload.examples * candidate.sp_size / candidate.workers)
    # What an example counts towards `micro_batch_tokens`. A shared prefix is counted once for the micro-batch.
    counted_length = new_length + SHARED_MEMORY * workload.mean_length if shared_length else new_length
    examples_at_once = max(1, (candidate.tokens - shared_length) // counted_length) if shape.padding_free else 1
    micro_batches = math.ceil(examples / examples_at_once)
    tokens = (examples * new_length / micro_batches + shared_length) / candidate.sp_size
    mean_keys = (workload.mean_length + shared_length) / 2

    computation = _micro_batch_seconds(shape, candidate, rates, tokens, mean_keys)
    computation *= 1 + _other_passes(shape, candidate)
    if shape.vision:
        # As if no image came twice.
        tower_flops = tokens * workload.image_part * shape.vision.flops_per_token(candidate)
        computation += tower_flops / (rates.flops * _MATMUL_EFFICIENCY)
    per_micro_batch, per_step = _transfer_seconds(shape, candidate, rates, hardware.per_node)
    if candidate.strategy == "fsdp":
        per_micro_batch = _not_hidden(per_micro_batch, behind=computation)
    if candidate.strategy in ("ddp", "fsdp"):
        # The last backward pass is two thirds of a micro-batch.
        per_step = _not_hidden(per_step, behind=computation * 2 / 3)
    if candidate.sp_size > 1:
        link = rates.link_between(candidate.sp_size, hardware.per_node)
        per_micro_batch += _all_to_all_bytes(shape, candidate, tokens) / link
    return StepTime(
        computation=micro_batches * computation + _optimizer_step_seconds(shape, candidate, rates),
        communication=micro_batches * per_micro_batch + per_step,
    )


def _other_passes(shape: ModelShape, candidate: Candidate) -> float:
    """The forward passes without gradients, as a fraction of the policy's forward and backward pass."""
    if not candidate.traits.needs:
        return 0
    passes = (shape.other or shape).num_params / shape.num_params
    if candidate.traits.feedback == Feedback.LABELS:
        # Both models also run on the mismatched answers.
        passes = 2 * passes + 1
    return passes / (3 if candidate.full_finetuning else 2)


def _not_hidden(transfer: float, behind: float) -> float:
    """The seconds that a transfer adds to the computation that it overlaps."""
    return max(0, transfer - behind) + _OVERLAP_COST * min(transfer, behind)


def _micro_batch_seconds(
    shape: ModelShape, candidate: Candidate, rates: _Rates, tokens: float, mean_keys: float
) -> float:
    """max(tokens x (matmuls + attention + small operators) + passes over the weights, kernel launches)."""
    flops = Flops.of(shape, candidate.full_finetuning, rates.flops)
    recomputed_fraction = candidate.recomputed_layers / shape.layers
    # The forward pass is one of full fine-tuning's three matmuls per weight, and one of LoRA's two.
    matmuls_per_weight = 3 if candidate.full_finetuning else 2
    matmul_flops = flops.per_token * (1 + recomputed_fraction / matmuls_per_weight) + flops.per_label
    # `per_pair` counts six matmuls. The kernels do two forward, and five backward.
    attention_flops = flops.per_pair * mean_keys * (7 + 2 * recomputed_fraction) / 6
    attention_efficiency = _FLASH_ATTENTION_EFFICIENCY if candidate.varlen else _OTHER_ATTENTION_EFFICIENCY

    one_sequence = replace(candidate, tokens=candidate.max_length, sp_size=1)
    saved_per_token = sum(layer_activations(shape, one_sequence)) / candidate.max_length
    traffic = saved_per_token * (_COMPILED_TRAFFIC if candidate.compiled else _EAGER_TRAFFIC)
    traffic *= 1 + recomputed_fraction / 3
    per_token = (
        matmul_flops / (rates.flops * _MATMUL_EFFICIENCY)
        + attention_flops / (rates.flops * attention_efficiency)
        + traffic / rates.memory
    )
    # However few the tokens, every weight is read and every gradient is accumulated.
    weight_traffic = shape.num_params * candidate.itemsize + _ACCUMULATION_TRAFFIC * candidate.trainable_params(shape)

    launches = shape.layers * (_COMPILED_LAYER_SECONDS if candidate.compiled else _EAGER_LAYER_SECONDS)
    slowdown = _ZERO3_LAUNCH_SLOWDOWN if candidate.strategy == "zero3" else 1
    launches *= (1 + recomputed_fraction / 2) * slowdown
    return max(tokens * per_token + weight_traffic / rates.memory, launches)


def _transfer_seconds(shape: ModelShape, candidate: Candidate, rates: _Rates, per_node: int) -> tuple[float, float]:
    """The time to move weights and gradients: for each micro-batch, and once in a step.

    Over a ring of n workers, an all-gather or a reduce-scatter takes bytes x (n - 1) / n / bandwidth. An all-reduce
    is one of each.
    """
    shards = candidate.shards
    gradients = FP32 * candidate.trainable_params(shape)
    weights: float = shape.num_params * candidate.itemsize
    if candidate.quant_bits:
        weights *= candidate.quant_bits / 16
    # Seconds per byte.
    ring = (shards - 1) / shards / rates.link_between(shards, per_node)
    to_host = 1 / shards / _HOST_BANDWIDTH if candidate.offload else 0

    if candidate.strategy in SHARDS_WEIGHTS:
        # Weights are gathered for the forward and for the backward pass. FSDP's host holds the fp32 masters.
        host_weights = gradients if candidate.full_finetuning and candidate.strategy == "fsdp" else weights
        per_micro_batch = (2 * weights + gradients) * ring + (2 * host_weights + gradients) * to_host
        # Under hybrid sharding, all workers of a node all-reduce their shards over its one network link.
        replicas = candidate.workers // shards
        sent_by_worker = 2 * gradients / shards * (replicas - 1) / replicas
        return per_micro_batch, sent_by_worker * min(per_node, shards) / _NETWORK_BANDWIDTH

    all_reduce = 2 * gradients * ring
    if candidate.strategy == "ddp":
        return 0, all_reduce
    updated_weights = weights if candidate.full_finetuning else gradients
    around_update = updated_weights * (ring + to_host) + gradients * to_host
    if candidate.strategy == "zero2":
        return all_reduce, around_update
    return 0, all_reduce + around_update


def _all_to_all_bytes(shape: ModelShape, candidate: Candidate, tokens: float) -> float:
    """Each pass through a layer exchanges q, k, v and the output, except for the part that stays on its worker."""
    passes = 2 * shape.layers + candidate.recomputed_layers
    sp_size = candidate.sp_size
    sent_per_token = 2 * query_and_key_size(shape, sp_size) * (sp_size - 1) / sp_size
    return passes * tokens * sent_per_token * candidate.itemsize


def _optimizer_step_seconds(shape: ModelShape, candidate: Candidate, rates: _Rates) -> float:
    shards = 1 if candidate.strategy == "ddp" else candidate.shards
    num_params = candidate.trainable_params(shape) / shards
    if candidate.offload:
        return num_params / _HOST_ADAM_PARAMS_PER_SECOND
    return _UPDATE_TRAFFIC * num_params / rates.memory
