"""What is known of each accelerator. Peak speeds are the makers' own, and the speeds of links are assumed."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from rayft.errors import InputError

MIB = 2**20
GIB = 2**30
# No variable-length kernel takes larger heads. They go to SDPA.
MAX_HEAD_SIZE = 256


@dataclass(frozen=True)
class Accelerator:
    name: str
    # What a program sees, which is a little below the nominal size.
    memory_bytes: int
    bf16: bool
    # flash and ascend are variable-length kernels; sdpa takes one sequence at a time.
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


# In GB/s. Without a direct link, as between consumer GPUs, collectives pass through the host.
_PCIE_3 = 5
_PCIE_4 = 12
_PCIE_5 = 25
_HCCS = 100


def _attention_kernel(resource: str, bf16: bool) -> str:
    """Devices that are too old for bf16 are also too old for the variable-length kernels."""
    if not bf16:
        return "sdpa"
    return "ascend" if resource == "NPU" else "flash"


def _gpu(
    name: str, *, mib: int, tflops: float, memory: int, link: int, label: str = "", bf16: bool = True
) -> Accelerator:
    """`memory` and `link` are in GB/s. Ray's `label` is the name, unless it is given."""
    return Accelerator(
        name=name,
        memory_bytes=mib * MIB,
        bf16=bf16,
        attention=_attention_kernel("GPU", bf16),
        teraflops=tflops,
        interconnect="PCIe" if link <= _PCIE_5 else "NVLink",
        labels=(label or name,),
        resource="GPU",
        memory_speed=memory,
        link_speed=link,
    )


def _npu(name: str, *, mib: int, tflops: float, memory: int, chips: list[str], bf16: bool = True) -> Accelerator:
    return Accelerator(
        name=name,
        memory_bytes=mib * MIB,
        bf16=bf16,
        attention=_attention_kernel("NPU", bf16),
        teraflops=tflops,
        interconnect="HCCS",
        labels=tuple(f"Ascend910{chip}" for chip in chips),
        resource="NPU",
        memory_speed=memory,
        link_speed=_HCCS,
    )


CPU = Accelerator(
    name="CPU",
    memory_bytes=0,
    bf16=False,
    attention="sdpa",
    teraflops=0,
    interconnect="network",
    labels=(),
    resource="CPU",
)
# Of several accelerators with one label, the first is assumed where the device cannot be asked.
TABLE = (
    _gpu("RTX-2080-Ti", mib=11_000, tflops=54, memory=616, link=_PCIE_3, label="GeForce-RTX-2080-Ti", bf16=False),
    _gpu("RTX-3090", mib=24_200, tflops=71, memory=936, link=_PCIE_4, label="GeForce-RTX-3090"),
    _gpu("RTX-4090", mib=24_200, tflops=165, memory=1008, link=_PCIE_4, label="GeForce-RTX-4090"),
    _gpu("T4", mib=14_900, tflops=65, memory=300, link=_PCIE_3, bf16=False),
    _gpu("V100-16G", mib=16_100, tflops=125, memory=900, link=100, label="V100", bf16=False),
    _gpu("V100-32G", mib=32_500, tflops=125, memory=900, link=100, label="V100", bf16=False),
    _gpu("A10", mib=22_500, tflops=125, memory=600, link=_PCIE_4),
    _gpu("A10G", mib=22_500, tflops=70, memory=600, link=_PCIE_4),
    _gpu("L4", mib=22_500, tflops=121, memory=300, link=_PCIE_4),
    _gpu("L40S", mib=45_400, tflops=362, memory=864, link=_PCIE_4),
    _gpu("A100-40G", mib=40_300, tflops=312, memory=1555, link=200, label="A100"),
    _gpu("A100-80G", mib=81_000, tflops=312, memory=2039, link=200, label="A100"),
    _gpu("H100", mib=81_000, tflops=989, memory=3350, link=330),
    _gpu("H100-PCIe", mib=81_000, tflops=756, memory=2000, link=_PCIE_5, label="H100"),
    # An NVL bridge joins only two or four of a node's GPUs.
    _gpu("H100-NVL", mib=95_000, tflops=835, memory=3900, link=_PCIE_5, label="H100"),
    _gpu("H200", mib=143_000, tflops=989, memory=4800, link=330),
    _gpu("H200-NVL", mib=143_000, tflops=835, memory=4800, link=_PCIE_5, label="H200"),
    _gpu("B200", mib=182_000, tflops=2250, memory=8000, link=600),
    replace(
        _gpu("MI300X", mib=196_000, tflops=1307, memory=5300, link=250),
        interconnect="Infinity Fabric",
        labels=("AMD-Instinct-MI300X-OAM", "AMD-Instinct-MI300X-HF"),
    ),
    # The label Ascend910B belongs to the first chip. What is sold as the 910B has a digit after that.
    _npu("Ascend-910", mib=30_000, tflops=256, memory=1200, chips=["A", "B", "ProA", "ProB", "PremiumA"], bf16=False),
    _npu("Ascend-910B", mib=62_000, tflops=313, memory=1600, chips=["B3", "B2", "B1", "B2C"]),
    _npu("Ascend-910B4", mib=30_000, tflops=0, memory=0, chips=["B4"]),
    CPU,
)


@dataclass(frozen=True)
class Hardware:
    accelerator: Accelerator
    # How many there are now. None if the cluster has none yet, or there is no cluster.
    count: int | None = None
    # Host memory: for CPUs all of the cluster's, and otherwise one device's part of its node's.
    host_bytes: int | None = None
    # The label that the workers must be scheduled on, if any other node could take them.
    label: str | None = None
    warnings: tuple[str, ...] = ()
    # Those of `count` that are on the head, and so in none of an autoscaler's pools.
    on_the_head: int = 0
    # Devices in a node. A node that has not been seen is assumed to have eight.
    per_node: int = 8

    def memory_each(self, workers: int) -> int:
        """The bytes that each worker has for its tensors."""
        if self.accelerator.is_cpu:
            return (self.host_bytes or 0) // workers
        return self.accelerator.memory_bytes

    @property
    def host_each(self) -> int:
        """Host bytes for each device. A node that has not been seen is assumed to have twice its devices' memory."""
        return self.host_bytes or 2 * self.accelerator.memory_bytes


def _normalize(name: str) -> str:
    """Drops what differs between the spellings of one accelerator's name."""
    ignored = r"nvidia|geforce|tesla|rtx|amd|instinct|huawei|ascend|sxm\d?|hbm\w*|oam|[^a-z0-9]"
    name = re.sub(ignored, "", name.lower())
    # The G of A100-80G is a unit. That of A10G is not.
    return re.sub(r"(\d{3})gi?b?$", r"\1", name)


def is_label(name: str, label: str) -> bool:
    return _normalize(name) == _normalize(label)


def _with_label(label: str) -> list[Accelerator]:
    return [accelerator for accelerator in TABLE if any(is_label(label, own) for own in accelerator.labels)]


def labelled(label: str) -> list[Accelerator]:
    """The accelerators that a node with this label of Ray's may have. People also write such labels by hand."""
    return list(dict.fromkeys(_with_label(label) + matching(label)))


def matching(name: str) -> list[Accelerator]:
    """The accelerators that a name may mean."""
    named = [accelerator for accelerator in TABLE if _normalize(name) == _normalize(accelerator.name)]
    found = named or _with_label(name)
    if found:
        return found
    if "pcie" in name.lower():
        return matching(name.lower().replace("pcie", "").strip("-_ "))
    # A size after an accelerator that has only one, as in H100-80GB.
    sized = re.fullmatch(r"(?P<before>.+?)[-_ ](?P<gib>\d+)gi?b?(?P<after>.*)", name, re.IGNORECASE)
    if not sized:
        return []
    nominal_bytes = int(sized["gib"]) * GIB
    found = matching(sized["before"] + sized["after"])
    return [accelerator for accelerator in found if 0.9 < accelerator.memory_bytes / nominal_bytes <= 1]


def by_name(name: str) -> Accelerator:
    found = matching(name)
    if not found:
        known = ", ".join(accelerator.name for accelerator in TABLE)
        raise InputError(
            f"Unknown accelerator {name!r}. Choose from: {known}. "
            "Any other device is recognized when a node with it is in the cluster."
        )
    return found[0]


def from_probe(label: str | None, resource: str, name: str, memory_bytes: int, bf16: bool) -> Accelerator:
    """A device as it describes itself, with the table's other facts if it is there."""
    for found in (matching(name), labelled(label or name)):
        listed = [accelerator for accelerator in found if accelerator.resource == resource and accelerator.bf16 == bf16]
        if not listed:
            continue
        nearest = min(listed, key=lambda accelerator: abs(accelerator.memory_bytes - memory_bytes))
        if "pcie" in name.lower() and nearest.interconnect != "PCIe":
            nearest = replace(nearest, interconnect="PCIe", link_speed=_PCIE_4 if bf16 else _PCIE_3)
        return replace(nearest, memory_bytes=memory_bytes)
    return Accelerator(
        name=name,
        memory_bytes=memory_bytes,
        bf16=bf16,
        attention=_attention_kernel(resource, bf16),
        teraflops=0,
        interconnect="unknown",
        labels=(label,) if label else (),
        resource=resource,
    )
