"""Estimates the time of a step. It is there to rank setups: the rates below are assumed, and not measured."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from rayft.data.prefixes import SHARED_MEMORY
from rayft.plan.accelerators import Accelerator, Hardware
from rayft.plan.flops import Flops
from rayft.plan.memory import SHARDS_WEIGHTS, Candidate, attended_values, layer_activations
from rayft.plan.shape import ModelShape

# Shares of a device's peak: for large products, for attention, for fp32, and of its memory's speed.
_PRODUCTS = 0.69
_FLASH_ATTENTION = 0.33
_OTHER_ATTENTION = 0.2
_FP32 = 1 / 8
_MEMORY = 0.8
# The bytes that a layer's small operators move, for each byte that it keeps. See benchmarks/gpu_estimate.py.
_EAGER_TRAFFIC = 12.5
_COMPILED_TRAFFIC = 7
# What the host needs to launch a layer's kernels, forward and backward.
_EAGER_LAYER_SECONDS = 3e-3
_COMPILED_LAYER_SECONDS = 1.2e-3
# In bytes per second: between nodes (200 Gbit/s), and between a device and its host.
_NETWORK = 25e9
_HOST_LINK = 12e9
_HOST_ADAM_VALUES = 1e9
# A transfer that runs beside computation still slows it by this share of the shorter of the two.
_OVERLAP_COST = 0.25
# What stands in for the rates that are unknown: TFLOP/s, and GB/s of memory and of links.
_UNKNOWN_DEVICE = (100.0, 800.0, 12.0)
_CPU_WORKER = (0.25, 30.0, 1.0)


@dataclass(frozen=True)
class Workload:
    """One step's data."""

    examples: float
    mean_length: float
    # The first tokens that an example has in common with another.
    shared_length: float = 0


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
    """Operations or bytes, each second."""

    peak: float
    memory: float
    link: float

    @classmethod
    def of(cls, card: Accelerator, half: bool) -> _Rates:
        teraflops, memory, link = _CPU_WORKER if card.is_cpu else _UNKNOWN_DEVICE
        return cls(
            peak=(card.teraflops or teraflops) * 1e12 * (1 if half or card.is_cpu else _FP32),
            memory=(card.memory_speed or memory) * 1e9 * _MEMORY,
            link=(card.link_speed or link) * 1e9,
        )


def step_time(shape: ModelShape, setup: Candidate, hardware: Hardware, workload: Workload) -> StepTime:
    rates = _Rates.of(hardware.accelerator, setup.half)
    shared = workload.shared_length if setup.split == 1 else 0
    new = workload.mean_length - shared
    examples = math.ceil(workload.examples * setup.split / setup.workers)
    room = new + SHARED_MEMORY * workload.mean_length if shared else new
    fitting = max(1, (setup.tokens - shared) // room) if shape.flat else 1
    micro_batches = math.ceil(examples / fitting)
    tokens = (examples * new / micro_batches + shared) / setup.split

    computation = _computation(shape, setup, rates, tokens, keys=(workload.mean_length + shared) / 2)
    each, once = _transfers(shape, setup, rates, hardware.per_node)
    if setup.strategy == "fsdp":
        each = _beside(computation, each)
    if setup.strategy in ("ddp", "fsdp"):
        # Beside the last backward pass.
        once = _beside(computation * 2 / 3, once)
    if setup.split > 1:
        link = rates.link if setup.split <= hardware.per_node else min(rates.link, _NETWORK)
        passes = 2 * shape.layers + setup.recomputed_layers
        sent = 2 * attended_values(shape, setup.split) * (setup.split - 1) / setup.split
        each += passes * tokens * sent * setup.value_size / link
    return StepTime(
        computation=micro_batches * computation + _update(shape, setup, rates),
        communication=micro_batches * each + once,
    )


def _beside(computation: float, transfer: float) -> float:
    return max(0, transfer - computation) + _OVERLAP_COST * min(transfer, computation)


def _computation(shape: ModelShape, setup: Candidate, rates: _Rates, tokens: float, keys: float) -> float:
    """One micro-batch, whose tokens each attend to `keys` others."""
    flops = Flops.of(shape, setup.full, rates.peak)
    recomputed = setup.recomputed_layers / shape.layers
    # The forward pass is a third of full training's products, and half of LoRA's.
    products = flops.per_token * (1 + recomputed / (3 if setup.full else 2)) + flops.per_label
    attention = flops.per_pair * keys * (7 + 2 * recomputed) / 6
    kept = sum(layer_activations(shape, replace(setup, tokens=setup.longest, split=1))) / setup.longest
    traffic = kept * (_COMPILED_TRAFFIC if setup.compiled else _EAGER_TRAFFIC) * (1 + recomputed / 3)
    per_token = (
        products / (rates.peak * _PRODUCTS)
        + attention / (rates.peak * (_FLASH_ATTENTION if setup.varlen else _OTHER_ATTENTION))
        + traffic / rates.memory
    )
    # However few the tokens, every weight is read and every gradient is added up.
    fixed = (shape.num_params * setup.value_size + 10 * setup.trainable_params(shape)) / rates.memory
    launching = shape.layers * (_COMPILED_LAYER_SECONDS if setup.compiled else _EAGER_LAYER_SECONDS)
    # ZeRO-3 runs Python hooks around every module.
    launching *= (1 + recomputed / 2) * (3 if setup.strategy == "zero3" else 1)
    return max(tokens * per_token + fixed, launching)


def _transfers(shape: ModelShape, setup: Candidate, rates: _Rates, per_node: int) -> tuple[float, float]:
    """Seconds for each micro-batch, and once in a step."""
    gradients = 4 * setup.trainable_params(shape)
    weights = shape.num_params * setup.value_size / (4 if setup.quantized else 1)
    link = rates.link if setup.shards <= per_node else min(rates.link, _NETWORK)
    # To gather or to scatter one byte around a ring. An all-reduce does both.
    ring = (setup.shards - 1) / setup.shards / link
    to_host = setup.offload / setup.shards / _HOST_LINK
    if setup.strategy in SHARDS_WEIGHTS:
        # FSDP's host holds the fp32 masters.
        stored = gradients if setup.full and setup.strategy == "fsdp" else weights
        copies = setup.workers // setup.shards
        between_copies = 2 * gradients / setup.shards * (copies - 1) / copies * min(per_node, setup.shards) / _NETWORK
        return (2 * weights + gradients) * ring + (2 * stored + gradients) * to_host, between_copies
    reduction = 2 * gradients * ring
    if setup.strategy == "ddp":
        return 0, reduction
    updated = weights if setup.full else gradients
    once = updated * (ring + to_host) + gradients * to_host
    return (reduction, once) if setup.strategy == "zero2" else (0, reduction + once)


def _update(shape: ModelShape, setup: Candidate, rates: _Rates) -> float:
    values = setup.trainable_params(shape) / (1 if setup.strategy == "ddp" else setup.shards)
    # AdamW reads four values and writes three, and clipping takes three more.
    return values / _HOST_ADAM_VALUES if setup.offload else 40 * values / rates.memory
