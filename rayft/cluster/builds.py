"""Checks that this machine's build of torch and its NVIDIA driver can serve its card."""

from __future__ import annotations

import ctypes
import re
from dataclasses import dataclass

from rayft.errors import InputError

# CUdevice_attribute, in cuda.h.
_CAPABILITY_MAJOR = 75
_CAPABILITY_MINOR = 76


@dataclass(frozen=True)
class Driver:
    # The newest CUDA that it runs, and the compute capability of the first card.
    cuda: tuple[int, int]
    capability: tuple[int, int]


def ask_driver() -> Driver | None:
    """None without an NVIDIA card. torch cannot be asked: with an unfit build, it sees no card at all."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version, device, major, minor = (ctypes.c_int() for _ in range(4))
    failed = (
        library.cuInit(0)
        or library.cuDriverGetVersion(ctypes.byref(version))
        or library.cuDeviceGet(ctypes.byref(device), 0)
        or library.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
        or library.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
    )
    if failed:
        return None
    return Driver(cuda=(version.value // 1000, version.value % 1000 // 10), capability=(major.value, minor.value))


def check_torch_build() -> None:
    import torch

    driver = None if torch.version.hip else ask_driver()
    if driver is None:
        return
    if not torch.version.cuda:
        problem = "is built for CPUs only"
    elif int(torch.version.cuda.partition(".")[0]) > driver.cuda[0]:
        problem = f"needs CUDA {torch.version.cuda}, and the driver runs CUDA up to {_dotted(driver.cuda)}"
    elif not _has_kernels(torch.cuda.get_arch_list(), driver.capability):
        problem = f"has no kernels for this GPU, whose compute capability is {_dotted(driver.capability)}"
    else:
        return
    raise InputError(f"torch {torch.__version__} {problem}. {_cure(driver, torch.__version__.partition('+')[0])}")


def _dotted(version: tuple[int, int]) -> str:
    return f"{version[0]}.{version[1]}"


def _has_kernels(architectures: list[str], capability: tuple[int, int]) -> bool:
    """Binary code (sm) runs on later cards of its own generation, and PTX (compute) on all later cards."""
    for kind, major, minor in re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(architectures)):
        if (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == capability[0]):
            return True
    return False


def _cure(driver: Driver, version: str) -> str:
    """Builds for CUDA 13 begin at Turing, and those for 12.6 end at Hopper."""
    is_blackwell = driver.capability >= (10, 0)
    takes_13 = is_blackwell or (driver.cuda >= (13, 0) and driver.capability >= (7, 5))
    backend, cuda, release = ("cu130", (13, 0), 580) if takes_13 else ("cu126", (12, 0), 525)
    command = f"pip install uv && python -m uv pip install --reinstall-package torch 'torch<={version}'"
    first = f"Update the NVIDIA driver to release {release} or later. " if driver.cuda < cuda else ""
    return f"{first}Install a build that fits, on every node: {command} --torch-backend {backend}"
