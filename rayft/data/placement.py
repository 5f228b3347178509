"""How many actors the data gets, and where. It is not in pool.py, since Ray Data takes a second to import."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import ray


@dataclass(frozen=True)
class PoolSize:
    """The number of tokenizer actors moves between `least` and `most`."""

    least: int
    most: int
    cpus_each: int = 1
    # The ids of the nodes that must get none.
    avoided_nodes: frozenset[str] = frozenset()


ONE_SHARING_A_CPU = PoolSize(1, 1, cpus_each=0)


def beside_this_process() -> dict[str, Any]:
    """For an actor or task that takes no CPU. Ray would put it on any node, which could then never shut down."""
    node_id = ray.get_runtime_context().get_node_id()
    return {"num_cpus": 0, "label_selector": {"ray.io/node-id": node_id}}


def avoiding(node_ids: Collection[str]) -> dict[str, str]:
    """The label selector for any other node."""
    return {"ray.io/node-id": f"!in({','.join(sorted(node_ids))})"} if node_ids else {}
