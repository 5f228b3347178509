"""Holds room in the cluster. An autoscaler brings nodes for it, and it is given back if the driver dies."""

from __future__ import annotations

import time
from collections.abc import Iterator

import ray

from rayft.cluster.autoscaler import Resources
from rayft.cluster.connection import Cluster, cluster_nodes
from rayft.errors import TrainingError
from rayft.events import Event, Notice, Phase

_POLL_SECONDS = 0.1
_QUIET_SECONDS = 3


class Reservation:
    def __init__(self, bundles: list[Resources]) -> None:
        self.bundles, self.group = bundles, ray.util.placement_group(bundles)
        self._held = True

    @property
    def ready(self) -> bool:
        return ray.util.placement_group_table(self.group)["state"] == "CREATED"

    def nodes(self) -> list[str]:
        """The node of each bundle."""
        nodes = ray.util.placement_group_table(self.group)["bundles_to_node_id"]
        return [nodes[index] for index in range(len(self.bundles))]

    def wait(self, what: str, cluster: Cluster, minutes: float) -> Iterator[Event | None]:
        """Says what it waits for, unless the room is there at once."""
        started, told = time.monotonic(), False
        while not self.ready:
            if (waited := time.monotonic() - started) > 60 * minutes:
                cure = (
                    "Check the cloud's quota and spot capacity with `ray status`"
                    if cluster.autoscaler.grows
                    else "See with `ray status` what holds them"
                )
                raise TrainingError(
                    f"Gave up waiting for {what} after wait_minutes, {minutes:g}: {self._sums()}. {cure}."
                )
            if waited > _QUIET_SECONDS and not told:
                source = "the autoscaler to bring nodes" if cluster.autoscaler.grows else "the cluster to have room"
                yield Notice(f"Waiting up to {minutes:g} minutes for {source} for {what}: {self._sums()}.", False)
                yield Phase(f"waiting for {what}")
                told = True
            yield None
            time.sleep(_POLL_SECONDS)

    def _sums(self) -> str:
        free, sums = ray.available_resources(), []
        for name in ("GPU", "NPU", "CPU"):
            if needed := sum(bundle.get(name, 0) for bundle in self.bundles):
                total = sum(node.get(name, 0) for node in cluster_nodes())
                sums.append(f"{needed:g} {name} needed, {free.get(name, 0):g} of {total:g} free")
        return "; ".join(sums)

    def close(self) -> None:
        if self._held:
            self._held = False
            ray.util.remove_placement_group(self.group)
