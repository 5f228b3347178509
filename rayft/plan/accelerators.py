"""What is known of each accelerator. Peak speeds are the makers' own, and the speeds of links are assumed."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from rayft.errors import InputError

GIB = 2**30
# No variable-length kernel takes larger heads. They go to SDPA.
MAX_HEAD_SIZE = 256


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
    # In GB/s: the device's own memory, and what a collective inside a node is assumed to reach. 0 is unknown.
    memory_speed: float = 0
    link_speed: float = 0

    @property
    def backend(self) -> str:
        return {"GPU": "nccl", "NPU": "hccl", "CPU": "gloo"}[self.resource]

    @property
    def is_cpu(self) -> bool:
        return self.resource == "CPU"


# Without a direct link, as between consumer cards, collectives pass through the host.
_PCIE_3, _PCIE_4, _PCIE_5 = 5, 12, 25


def _gpu(
    name: str, mib: int, teraflops: float, memory_speed: int, link_speed: int, label: str, bf16: bool
) -> Accelerator:
    interconnect = "PCIe" if link_speed <= _PCIE_5 else "NVLink"
    attention = "flash" if bf16 else "sdpa"
    return Accelerator(
        name, mib << 20, bf16, attention, teraflops, interconnect, (label,), "GPU", memory_speed, link_speed
    )


def _npu(name: str, mib: int, teraflops: float, memory_speed: int, chips: tuple[str, ...], bf16: bool) -> Accelerator:
    labels = tuple(f"Ascend910{chip}" for chip in chips)
    attention = "ascend" if bf16 else "sdpa"
    return Accelerator(name, mib << 20, bf16, attention, teraflops, "HCCS", labels, "NPU", memory_speed, link_speed=100)


CPU = Accelerator("CPU", 0, False, "sdpa", 0, "network", (), "CPU")
# Of cards with one label, the first is planned for where the device cannot be asked.
TABLE = (
    _gpu("RTX-2080-Ti", 11_000, 54, 616, _PCIE_3, "GeForce-RTX-2080-Ti", bf16=False),
    _gpu("RTX-3090", 24_200, 71, 936, _PCIE_4, "GeForce-RTX-3090", bf16=True),
    _gpu("RTX-4090", 24_200, 165, 1008, _PCIE_4, "GeForce-RTX-4090", bf16=True),
    _gpu("T4", 14_900, 65, 300, _PCIE_3, "T4", bf16=False),
    _gpu("V100-16G", 16_100, 125, 900, 100, "V100", bf16=False),
    _gpu("V100-32G", 32_500, 125, 900, 100, "V100", bf16=False),
    _gpu("A10", 22_500, 125, 600, _PCIE_4, "A10", bf16=True),
    _gpu("A10G", 22_500, 70, 600, _PCIE_4, "A10G", bf16=True),
    _gpu("L4", 22_500, 121, 300, _PCIE_4, "L4", bf16=True),
    _gpu("L40S", 45_400, 362, 864, _PCIE_4, "L40S", bf16=True),
    _gpu("A100-40G", 40_300, 312, 1555, 200, "A100", bf16=True),
    _gpu("A100-80G", 81_000, 312, 2039, 200, "A100", bf16=True),
    _gpu("H100", 81_000, 989, 3350, 330, "H100", bf16=True),
    _gpu("H100-PCIe", 81_000, 756, 2000, _PCIE_5, "H100", bf16=True),
    # An NVL card's bridge joins only two or four of a node's cards.
    _gpu("H100-NVL", 95_000, 835, 3900, _PCIE_5, "H100", bf16=True),
    _gpu("H200", 143_000, 989, 4800, 330, "H200", bf16=True),
    _gpu("H200-NVL", 143_000, 835, 4800, _PCIE_5, "H200", bf16=True),
    _gpu("B200", 182_000, 2250, 8000, 600, "B200", bf16=True),
    replace(
        _gpu("MI300X", 196_000, 1307, 5300, 250, "", bf16=True),
        interconnect="Infinity Fabric",
        labels=("AMD-Instinct-MI300X-OAM", "AMD-Instinct-MI300X-HF"),
    ),
    # The label Ascend910B belongs to the first chip. What is sold as the 910B has a digit after that.
    _npu("Ascend-910", 30_000, 256, 1200, ("A", "B", "ProA", "ProB", "PremiumA"), bf16=False),
    _npu("Ascend-910B", 62_000, 313, 1600, ("B3", "B2", "B1", "B2C"), bf16=True),
    _npu("Ascend-910B4", 30_000, 0, 0, ("B4",), bf16=True),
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
    # Devices in a node. Unseen, a node is taken to have eight.
    per_node: int = 8

    def memory_each(self, workers: int) -> int:
        return (self.host_bytes or 0) // workers if self.accelerator.is_cpu else self.accelerator.memory_bytes

    @property
    def host_each(self) -> int:
        """Unseen, a node is taken to have twice its devices' memory."""
        return self.host_bytes or 2 * self.accelerator.memory_bytes


def _key(name: str) -> str:
    filler = r"nvidia|geforce|tesla|rtx|amd|instinct|huawei|ascend|sxm\d?|hbm\w*|oam|[^a-z0-9]"
    # The G of A100-80G is a unit. That of A10G is not.
    return re.sub(r"(\d{3})gi?b?$", r"\1", re.sub(filler, "", name.lower()))


def _with_label(label: str) -> list[Accelerator]:
    return [card for card in TABLE if _key(label) in map(_key, card.labels)]


def labelled(label: str) -> list[Accelerator]:
    """The cards that a node with this label of Ray's may have. People also write such labels by hand."""
    return list(dict.fromkeys([*_with_label(label), *matching(label)]))


def is_label(name: str, label: str) -> bool:
    return _key(name) == _key(label)


def matching(name: str) -> list[Accelerator]:
    """The cards that a name may mean."""
    cards = [card for card in TABLE if _key(name) == _key(card.name)] or _with_label(name)
    if cards:
        return cards
    if "pcie" in name.lower():
        return matching(name.lower().replace("pcie", "").strip("-_ "))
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
    for cards in (matching(name), labelled(label or name)):
        listed = [card for card in cards if (card.resource, card.bf16) == (resource, bf16)]
        if not listed:
            continue
        nearest = min(listed, key=lambda card: abs(card.memory_bytes - memory_bytes))
        if "pcie" in name.lower() and nearest.interconnect != "PCIe":
            nearest = replace(nearest, interconnect="PCIe", link_speed=_PCIE_4 if bf16 else _PCIE_3)
        return replace(nearest, memory_bytes=memory_bytes)
    attention = "sdpa" if not bf16 else "ascend" if resource == "NPU" else "flash"
    return Accelerator(name, memory_bytes, bf16, attention, 0, "unknown", (label,) if label else (), resource)
