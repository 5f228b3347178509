"""What is known of each accelerator. The figures are the makers' own, from their data sheets."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from rayft.errors import InputError

GIB = 2**30


@dataclass(frozen=True)
class Accelerator:
    name: str
    # What a program sees, which is a little below what the box says.
    memory_bytes: int
    bf16: bool
    # flash and ascend are variable-length kernels; sdpa takes one example at a time.
    attention: str
    # Dense, in 16 bits, accumulating in fp32. 0 is unknown.
    teraflops: float
    interconnect: str
    # Ray's `accelerator_type`, the commonest first.
    labels: tuple[str, ...]
    resource: str = "GPU"

    @property
    def backend(self) -> str:
        return {"GPU": "nccl", "NPU": "hccl", "CPU": "gloo"}[self.resource]

    @property
    def is_cpu(self) -> bool:
        return self.resource == "CPU"


def _mib(count: int) -> int:
    return count << 20


CPU = Accelerator("CPU", 0, False, "sdpa", 0, "network", (), "CPU")
_MI300X = ("AMD-Instinct-MI300X-OAM", "AMD-Instinct-MI300X-HF")
_910B = ("Ascend910B", "Ascend910B1", "Ascend910B2", "Ascend910B2C", "Ascend910B3")
# Of cards with one label, the smaller comes first: a name that could mean either is planned for that one.
TABLE = (
    Accelerator("RTX-2080-Ti", _mib(11_000), False, "sdpa", 54, "PCIe", ("GeForce-RTX-2080-Ti",)),
    Accelerator("RTX-3090", _mib(24_200), True, "flash", 71, "PCIe", ("GeForce-RTX-3090",)),
    Accelerator("RTX-4090", _mib(24_200), True, "flash", 165, "PCIe", ("GeForce-RTX-4090",)),
    Accelerator("T4", _mib(14_900), False, "sdpa", 65, "PCIe", ("T4",)),
    Accelerator("V100-16G", _mib(16_100), False, "sdpa", 125, "NVLink", ("V100",)),
    Accelerator("V100-32G", _mib(32_500), False, "sdpa", 125, "NVLink", ("V100",)),
    Accelerator("A10G", _mib(22_500), True, "flash", 70, "PCIe", ("A10G",)),
    Accelerator("L4", _mib(22_500), True, "flash", 121, "PCIe", ("L4",)),
    Accelerator("L40S", _mib(45_400), True, "flash", 362, "PCIe", ("L40S",)),
    Accelerator("A100-40G", _mib(40_300), True, "flash", 312, "NVLink", ("A100",)),
    Accelerator("A100-80G", _mib(81_000), True, "flash", 312, "NVLink", ("A100",)),
    Accelerator("H100", _mib(81_000), True, "flash", 989, "NVLink", ("H100",)),
    Accelerator("H200", _mib(143_000), True, "flash", 989, "NVLink", ("H200",)),
    Accelerator("B200", _mib(182_000), True, "flash", 2250, "NVLink", ("B200",)),
    Accelerator("MI300X", _mib(196_000), True, "flash", 1307, "Infinity Fabric", _MI300X),
    Accelerator("Ascend-910B", _mib(62_000), True, "ascend", 313, "HCCS", _910B, "NPU"),
    Accelerator("Ascend-910B4", _mib(30_000), True, "ascend", 0, "HCCS", ("Ascend910B4",), "NPU"),
    CPU,
)


@dataclass(frozen=True)
class Hardware:
    accelerator: Accelerator
    # How many there are now. None if the cluster has none yet, or there is no cluster.
    count: int | None = None
    # Host memory: for CPUs all of the cluster's, and otherwise one device's share of its node's.
    host_bytes: int | None = None
    # The label that the workers must be scheduled on, if any other node could take them.
    label: str | None = None
    warnings: tuple[str, ...] = ()
    # Those of `count` that are on the head, and so in none of an autoscaler's pools.
    on_the_head: int = 0

    def memory_each(self, workers: int) -> int:
        return (self.host_bytes or 0) // workers if self.accelerator.is_cpu else self.accelerator.memory_bytes

    @property
    def host_each(self) -> int:
        """Unseen, a node is taken to have twice its devices' memory."""
        return self.host_bytes or 2 * self.accelerator.memory_bytes


def _key(name: str) -> str:
    filler = r"nvidia|geforce|tesla|rtx|amd|instinct|huawei|ascend|sxm\d?|pcie|hbm\w*|oam|[^a-z0-9]"
    return re.sub(r"(\d)gi?b?$", r"\1", re.sub(filler, "", name.lower()))


def matching(name: str) -> list[Accelerator]:
    """The cards that a name or a label of Ray's may mean."""
    if exact := [card for card in TABLE if _key(name) == _key(card.name)]:
        return exact
    if labelled := [card for card in TABLE if _key(name) in map(_key, card.labels)]:
        return labelled
    # A size after a card that has only one, as in H100-80GB.
    size = re.fullmatch(r"(.+?)[-_ ](\d+)gi?b?(.*)", name, re.I)
    cards = matching(size[1] + size[3]) if size else []
    return [card for card in cards if size and 0.9 < card.memory_bytes / (int(size[2]) * GIB) <= 1]


def by_name(name: str) -> Accelerator:
    if not (cards := matching(name)):
        raise InputError(
            f"Unknown accelerator {name!r}. Choose from: {', '.join(card.name for card in TABLE)}. "
            "Any other device is recognized when a node with it is in the cluster."
        )
    return cards[0]


def from_probe(label: str | None, resource: str, name: str, memory_bytes: int, bf16: bool) -> Accelerator:
    """A device as it describes itself, with the table's other facts if it is there."""
    listed = [card for card in matching(label or name) if card.resource == resource]
    if listed:
        nearest = min(listed, key=lambda card: abs(card.memory_bytes - memory_bytes))
        return replace(nearest, memory_bytes=memory_bytes)
    attention = "ascend" if resource == "NPU" else "flash" if bf16 else "sdpa"
    return Accelerator(name, memory_bytes, bf16, attention, 0, "unknown", (label,) if label else (), resource)
