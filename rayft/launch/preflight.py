"""What is known of a run before any weight is loaded."""

from __future__ import annotations

import os
from dataclasses import replace
from glob import escape, glob
from importlib.util import find_spec

from rayft.config import Config
from rayft.data.startup import DataSize
from rayft.errors import InputError
from rayft.launch.cluster import Cluster, cluster_nodes
from rayft.launch.hardware import describe_device, find_hardware, probe_in_cluster, this_machine
from rayft.model.outline import Outline
from rayft.plan.accelerators import Hardware
from rayft.plan.choice import Plan, choose_plan


def check_installed(config: Config) -> None:
    patterns = ("*.safetensors", "pytorch_model*.bin")
    if os.path.isdir(config.model) and not any(glob(f"{escape(config.model)}/{pattern}") for pattern in patterns):
        raise InputError(f"There are no weights in {config.model}: it has no .safetensors file.")
    if config.quant_bits and not find_spec("bitsandbytes"):
        raise InputError("quant_bits needs bitsandbytes. In rayft's folder, run: pip install '.[qlora]'")


def plan_for(
    config: Config, outline: Outline, cluster: Cluster | None, data: DataSize | None = None
) -> tuple[Hardware, Plan]:
    if cluster is None or cluster.folder:
        hardware = find_hardware(config.accelerator, this_machine(), probe_in_cluster if cluster else describe_device)
    else:
        hardware = find_hardware(config.accelerator, cluster_nodes(), probe_in_cluster, cluster.autoscaler.nodes)
    plan = choose_plan(config, outline.shape, hardware, outline.max_length, bool(find_spec("deepspeed")), data)
    notes = [f"Off the fast path: {note}." for note in outline.route.notes]
    return hardware, replace(plan, warnings=plan.warnings + notes)
