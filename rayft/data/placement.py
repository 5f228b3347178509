"""How many actors the data gets, and where. Apart from the pool, since Ray Data takes a second to import."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ray


@dataclass(frozen=True)
class PoolSize:
    least: int
    most: int
    cpus_each: int = 1


def beside_this_process() -> dict[str, Any]:
    """For a helper that takes no CPU. Ray would put it on any node, which could then never be given back."""
    return {"num_cpus": 0, "label_selector": {"ray.io/node-id": ray.get_runtime_context().get_node_id()}}
