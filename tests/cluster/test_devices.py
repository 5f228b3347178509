"""Which card a node has, and whether its torch and its driver can serve it."""

import ctypes
from types import SimpleNamespace

import pytest
import torch

from rayft import InputError
from rayft.cluster.environment import worker_variables
from rayft.cluster.hardware import describe_device, find_hardware
from rayft.plan.accelerators import GIB

CUDA_13 = ("13.0", ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"])
CUDA_12 = ("12.6", ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"])


@pytest.mark.parametrize(
    ("build", "driver", "capability", "message"),
    [
        (CUDA_13, 13000, (7, 0), "no kernels.* 7.0. Install .* --torch-backend cu126$"),
        (CUDA_13, 12040, (9, 0), "needs CUDA 13.0.* up to 12.4. Install .* --torch-backend cu126$"),
        (CUDA_12, 12080, (10, 0), "no kernels.* driver to release 580 .* --torch-backend cu130$"),
        (CUDA_12, 11080, (8, 0), "needs CUDA 12.6.* driver to release 525 .* --torch-backend cu126$"),
        ((None, []), 13010, (8, 9), "CPUs only. Install .* --torch-backend cu130$"),
        (CUDA_13, 13000, (8, 9), None),
        (CUDA_12, 12020, (7, 0), None),
        (("12.8", ["sm_80", "compute_90"]), 13000, (12, 0), None),
    ],
)
def test_a_build_that_cannot_serve_the_card_is_refused(monkeypatch, build, driver, capability, message):
    def answer(pointer, value):
        ctypes.cast(pointer, ctypes.POINTER(ctypes.c_int))[0] = value
        return 0

    libcuda = SimpleNamespace(
        cuInit=lambda flags: 0,
        cuDriverGetVersion=lambda pointer: answer(pointer, driver),
        cuDeviceGet=answer,
        cuDeviceGetAttribute=lambda pointer, attribute, device: answer(pointer, capability[attribute - 75]),
    )
    monkeypatch.setattr(ctypes, "CDLL", {"libcuda.so.1": libcuda}.get)
    monkeypatch.setattr(torch.version, "cuda", build[0])
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: build[1])
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(name="card", total_memory=1))
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: True)
    if message:
        with pytest.raises(InputError, match=message):
            describe_device("GPU")
    else:
        assert describe_device("GPU") == ("card", 1, True)


@pytest.mark.parametrize(
    ("label", "device", "wanted"),
    [
        ("H100", ("NVIDIA H100 80GB HBM3", 79, True), (989, "NVLink", True)),
        ("H100", ("NVIDIA H100 PCIe", 79, True), (756, "PCIe", True)),
        ("H100", ("NVIDIA H100 NVL", 93, True), (835, "PCIe", True)),
        ("A100", ("NVIDIA A100 80GB PCIe", 79, True), (312, "PCIe", True)),
        ("A10", ("NVIDIA A10", 22, True), (125, "PCIe", True)),
        ("A10G", ("NVIDIA A10G", 22, True), (70, "PCIe", True)),
        ("Ascend910B", ("Ascend910B", 30, False), (256, "HCCS", False)),
        ("Ascend910B", ("Ascend910B2", 61, True), (313, "HCCS", True)),
    ],
)
@pytest.mark.parametrize("named", [False, True])
def test_cards_with_like_labels_are_told_apart(label, device, wanted, named):
    name, gibibytes, bf16 = device
    node = {"CPU": 8, "NPU" if "Ascend" in label else "GPU": 4, f"accelerator_type:{label}": 1}
    card = find_hardware(label if named else None, [node], lambda *_: (name, gibibytes * GIB, bf16)).accelerator
    assert (card.teraflops, card.interconnect, card.bf16) == wanted


@pytest.mark.parametrize(("typed", "label"), [("Ascend-910B", "Ascend910B3"), ("Ascend910B2", "Ascend910B2")])
def test_an_absent_910b_is_waited_for_under_a_label_that_it_has(typed, label):
    assert find_hardware(typed, [{"CPU": 4}], None).label == label


def test_a_device_s_allocator_and_hccl_are_set_up_unless_the_user_has(monkeypatch):
    variables = worker_variables(on_cpu=False)
    assert variables["PYTORCH_CUDA_ALLOC_CONF"] == variables["PYTORCH_NPU_ALLOC_CONF"] == "expandable_segments:True"
    assert min(int(variables["HCCL_CONNECT_TIMEOUT"]), int(variables["HCCL_EXEC_TIMEOUT"])) >= 7200
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "backend:cudaMallocAsync")
    assert worker_variables(on_cpu=False)["PYTORCH_CUDA_ALLOC_CONF"] == "backend:cudaMallocAsync"
