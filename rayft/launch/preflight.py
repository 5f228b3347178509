"""What is known of a run before any weight is loaded."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from glob import escape, glob
from importlib.util import find_spec
from typing import Any

from rayft.config import Config
from rayft.errors import InputError
from rayft.launch.cluster import Cluster, cluster_nodes
from rayft.launch.hardware import describe_device, find_hardware, probe_in_cluster, this_machine
from rayft.model.loading import has_separate_experts, outline_model
from rayft.model.lora import has_only_linear_adapters
from rayft.model.loss import Route, decoder_layers
from rayft.model.probe import choose_route
from rayft.plan.accelerators import Hardware
from rayft.plan.choice import Plan, choose_plan
from rayft.plan.shape import Shape


@dataclass(frozen=True)
class Outline:
    route: Route
    shape: Shape
    trained_values: int
    max_length: int


def check_installed(config: Config) -> None:
    patterns = ("*.safetensors", "pytorch_model*.bin")
    if os.path.isdir(config.model) and not any(glob(f"{escape(config.model)}/{pattern}") for pattern in patterns):
        raise InputError(f"There are no weights in {config.model}: it has no .safetensors file.")
    if config.quant_bits and not find_spec("bitsandbytes"):
        raise InputError("quant_bits needs bitsandbytes. In rayft's folder, run: pip install '.[qlora]'")


def check_model(config: Config, model_config: Any, max_length: int, special_ids: list[int]) -> Outline:
    lm = outline_model(model_config, config, special_ids)
    route = choose_route(model_config, max_length, config.trust_remote_code).given(lm)
    shape = Shape.of(
        lm,
        decoder_layers(lm),
        config.lora_rank,
        eager=route.attention == "eager",
        whole_logits=not route.chunked_loss,
        separate_experts=has_separate_experts(lm),
    )
    reentrant = route.separable and has_only_linear_adapters(lm) and not config.trust_remote_code
    shape = replace(shape, separable=route.separable, has_dropout=route.has_dropout, reentrant=reentrant)
    if config.quant_bits and shape.linear_values < (shape.values - shape.outer_values) / 2:
        raise InputError(
            f"Most weights of {config.model} are in experts, which stay in 16 bits. Leave --quant_bits out."
        )
    return Outline(route, shape, sum(p.numel() for p in lm.parameters() if p.requires_grad), max_length)


def plan_for(config: Config, outline: Outline, cluster: Cluster | None) -> tuple[Hardware, Plan]:
    if cluster is None or cluster.folder:
        hardware = find_hardware(config.accelerator, this_machine(), probe_in_cluster if cluster else describe_device)
    else:
        hardware = find_hardware(config.accelerator, cluster_nodes(), probe_in_cluster, cluster.autoscaler.nodes)
    plan = choose_plan(config, outline.shape, hardware, outline.max_length, bool(find_spec("deepspeed")))
    notes = [f"Off the fast path: {note}." for note in outline.route.notes]
    return hardware, replace(plan, warnings=plan.warnings + notes)
