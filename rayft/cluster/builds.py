"""Checks that this machine's build of torch and its NVIDIA driver can serve its card."""

from __future__ import annotations

import ctypes
import re
from dataclasses import dataclass

from rayft.errors import InputError

# CUdevice_attribute, in cuda.h.
_CAPABILITY_MAJOR = 75
_CAPABILITY_MINOR = 76
# Compute capabilities.
_TURING = (7, 5)
_BLACKWELL = (10, 0)


@dataclass(frozen=True)
class Driver:
    # The newest CUDA that it runs, and the compute capability of the first card.
    cuda: tuple[int, int]
    capability: tuple[int, int]


@dataclass(frozen=True)
class _TorchBuild:
    name: str
    # What it needs of the driver.
    cuda: tuple[int, int]
    driver_release: int


# The builds for CUDA 13 begin at Turing, and those for 12.6 end at Hopper.
_CUDA_13_BUILD = _TorchBuild(name="cu130", cuda=(13, 0), driver_release=580)
_CUDA_12_BUILD = _TorchBuild(name="cu126", cuda=(12, 0), driver_release=525)


def ask_driver() -> Driver | None:
    """None without an NVIDIA card. torch cannot be asked: with an unfit build, it sees no card at all."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    device = ctypes.c_int()
    major = ctypes.c_int()
    minor = ctypes.c_int()
    # Each call returns 0 if it succeeds.
    failed = (
        library.cuInit(0)
        or library.cuDriverGetVersion(ctypes.byref(version))
        or library.cuDeviceGet(ctypes.byref(device), 0)
        or library.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
        or library.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
    )
    if failed:
        return None
    # version = 1000 * major + 10 * minor
    cuda = (version.value // 1000, version.value % 1000 // 10)
    return Driver(cuda=cuda, capability=(major.value, minor.value))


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
    version = torch.__version__.partition("+")[0]
    raise InputError(f"torch {torch.__version__} {problem}. {_how_to_fix(driver, version)}")


def _dotted(version: tuple[int, int]) -> str:
    return f"{version[0]}.{version[1]}"


def _has_kernels(architectures: list[str], capability: tuple[int, int]) -> bool:
    """Binary code (sm) runs on later cards of its own generation, and PTX (compute) on all later cards."""
    for kind, major, minor in re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(architectures)):
        is_old_enough = (int(major), int(minor)) <= capability
        is_same_generation = int(major) == capability[0]
        if is_old_enough and (kind == "compute" or is_same_generation):
            return True
    return False


def _how_to_fix(driver: Driver, torch_version: str) -> str:
    needs_cuda_13 = driver.capability >= _BLACKWELL
    runs_cuda_13 = driver.cuda >= _CUDA_13_BUILD.cuda and driver.capability >= _TURING
    build = _CUDA_13_BUILD if needs_cuda_13 or runs_cuda_13 else _CUDA_12_BUILD
    fix = (
        "Install a build that fits, on every node: pip install uv && python -m uv pip install "
        f"--reinstall-package torch 'torch<={torch_version}' --torch-backend {build.name}"
    )
    if driver.cuda < build.cuda:
        return f"Update the NVIDIA driver to release {build.driver_release} or later. {fix}"
    return fix
