"""What differs on a real accelerator: its kernels, its driver, its limits and its timeouts."""

import ctypes
import json
import multiprocessing
import sys
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import yaml
from safetensors.torch import save_file
from support import kernels, plain, ranks, tiny
from transformers.models.llama.modeling_llama import LlamaAttention

from rayft import Config, InputError, TrainingError
from rayft.engine.base import EngineOptions, adamw
from rayft.launch.hardware import describe_device, find_hardware
from rayft.launch.preloading import worker_variables
from rayft.loop.device import agree_on_kernel
from rayft.loop.events import Order
from rayft.model.attention import flat_attention, varlen_mismatch
from rayft.model.kernels import Boundaries
from rayft.model.loading import load_base
from rayft.model.loss import LossModel
from rayft.plan.accelerators import GIB, by_name

CPU = torch.device("cpu")


@pytest.fixture
def settings(model_dir, tmp_path):
    settings = {"model": model_dir(), "dataset": tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.UNEQUAL)}
    return settings | {"output_dir": tmp_path, "num_workers": 2}


def attend(q, k, v, lengths, kernel=None, **sharing):
    return flat_attention(None, q, k, v, None, boundaries=Boundaries(lengths, CPU, kernel, **sharing), scaling=0.1)[0]


@pytest.mark.parametrize(("key_size", "value_size"), [(192, 128), (512, 512)])
def test_head_sizes_that_flash_attention_refuses(monkeypatch, key_size, value_size):
    def strict(q, k, v, *args, enable_gqa=False, **options):
        assert q.shape[-1] == v.shape[-1] <= 256
        return kernels.flash()(q, k, v, *args, enable_gqa=enable_gqa, **options)

    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", strict)
    q, k, v = (torch.randn(1, 2, 9, size) for size in (key_size, key_size, value_size))
    wanted = kernels.varlen(*(x[0].transpose(0, 1) for x in (q, k, v)), [4, 9], [4, 9], 0.1)
    torch.testing.assert_close(attend(q, k, v, [4, 5], "flash")[0], wanted)


def choose_kernel(head_sizes):
    def choose(rank):
        notices = []
        return agree_on_kernel("flash", head_sizes, CPU, torch.bfloat16, notices.append), [n.text for n in notices]

    return ranks.on_ranks(1, choose)[0]


def test_a_kernel_is_checked_at_every_head_size(monkeypatch):
    def wrong_at_192(q, *args, enable_gqa=False, **options):
        return kernels.flash()(q, *args, enable_gqa=enable_gqa, **options) * (2 if q.shape[-1] == 192 else 1)

    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", wrong_at_192)
    assert choose_kernel([64, 512]) == ("flash", [])
    assert choose_kernel([64, 192])[0] is None


@pytest.mark.parametrize("window_error", [0, 1])
def test_flash_attention_3_is_used_if_it_passes_the_check(monkeypatch, window_error):
    """The package needs a Hopper GPU. This stands in for it, with its signature."""

    def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *, softmax_scale, causal, window_size):
        assert causal and window_size[1] in (-1, 0)
        arguments = (q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
        return kernels.flash(window_error)(
            *arguments, scale=softmax_scale, window_size=(window_size[0], 0), enable_gqa=1
        )

    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", kernels.flash())
    monkeypatch.setattr("rayft.model.kernels._is_hopper", lambda device: True)
    assert choose_kernel([64]) == ("flash", [])
    package = SimpleNamespace(flash_attn_varlen_func=varlen, __spec__=object())
    monkeypatch.setitem(sys.modules, "flash_attn_interface", package)
    kernel, notices = choose_kernel([64])
    assert (kernel, len(notices)) == (("flash", 1) if window_error else ("flash3", 0))


@pytest.fixture
def ascend_kernel(monkeypatch):
    """The kernel needs an NPU. This stands in for it, as its documentation describes it."""

    def attend(q, k, v, heads, layout, *, atten_mask, scale, actual_seq_qlen, actual_seq_kvlen, sparse_mode, **band):
        assert (layout, heads, sparse_mode) == ("TND", q.shape[1], 4 if band else 3)
        assert len(actual_seq_qlen) <= 1024
        assert torch.equal(atten_mask, torch.ones(2048, 2048).triu(1).bool())
        return [kernels.varlen(q, k, v, actual_seq_qlen, actual_seq_kvlen, scale, band.get("pre_tockens", -1))]

    monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace(npu_fusion_attention=attend))


@pytest.mark.parametrize("sharing", [False, True])
def test_ascend_s_kernel_passes_the_check(ascend_kernel, sharing):
    assert varlen_mismatch("ascend", CPU, torch.bfloat16, 64, sharing) is None


def test_ascend_s_kernel_gets_at_most_1024_sequences(ascend_kernel):
    lengths = [2, 1] * 600
    q, k, v = torch.randn(3, 1, 2, sum(lengths), 8)
    torch.testing.assert_close(attend(q, k, v, lengths, "ascend"), attend(q, k, v, lengths))


def test_ascend_updates_all_parameters_at_once():
    model = SimpleNamespace(parameters=torch.nn.Linear(2, 2).parameters, device=SimpleNamespace(type="npu"))
    assert adamw(model, EngineOptions(torch.bfloat16, True, False, False, 0.0, 1.0)).defaults["foreach"]


def test_a_shared_prefix_s_gradients_are_summed_in_fp32():
    """256 equal examples, each of one new token after a prefix of four."""
    keys = torch.tensor([[0, 1, 2, 3, 4 + number] for number in range(256)]).flatten()
    torch.manual_seed(0)
    inputs = torch.randn(3, 1, 1, 5, 16).bfloat16()[:, :, :, [0, 1, 2, 3, *[4] * 256]]

    def prefix_gradient(dtype):
        q, k, v = (x.to(dtype).requires_grad_() for x in inputs)
        output = attend(q, k, v, [5] + [1] * 255, key_lengths=[5] * 256, keys=keys)
        return torch.autograd.grad(output[:, 4:].sum(), v)[0][0, 0, :4].float()

    torch.testing.assert_close(prefix_gradient(torch.bfloat16), prefix_gradient(torch.float32), rtol=0.01, atol=0)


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
    node = {"CPU": 8, "NPU" if "Ascend" in label else "GPU": 4, f"accelerator_type:{label}": 1}
    card = find_hardware(label * named, [node], lambda *_: (device[0], device[1] * GIB, device[2])).accelerator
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


@pytest.mark.parametrize(
    "more", [{"strategy": "zero2"}, {"sequence_parallel_size": 2}, {"fsdp_shard_size": 1}], ids=str
)
def test_every_group_has_the_long_timeout(settings, more):
    def check_groups(shares):
        groups = [group for group in dist.distributed_c10d._world.pg_map if group is not dist.group.WORLD]
        assert {group._get_backend(CPU).options._timeout for group in groups} == {timedelta(hours=4)}
        yield from shares

    assert ranks.train(check_groups, **settings, **more)


@pytest.mark.parametrize("strategy", ["fsdp", "zero2"])
def test_ranks_write_their_shards_at_the_same_time(settings, monkeypatch, strategy):
    all_writing = multiprocessing.get_context("fork").Barrier(2, timeout=10)

    def save_together(tensors, path):
        all_writing.wait()
        save_file(tensors, path)

    monkeypatch.setattr("rayft.loop.checkpoint.save_file", save_together)
    ranks.train(**settings, strategy=strategy, save_steps=1)
    assert len(list(settings["output_dir"].glob("checkpoints/*/*.safetensors"))) == 4


def test_the_records_name_fsdp_when_it_takes_the_place_of_zero(settings, monkeypatch, tmp_path):
    monkeypatch.setattr("rayft.loop.device.import_deepspeed", lambda device: 1 / 0)
    ranks.train(**settings, strategy="zero1", save_steps=1, job_changes={"may_fall_back": True})
    assert json.loads((tmp_path / "plan.json").read_text())["strategy"] == "fsdp"
    for folder in (tmp_path, tmp_path / "checkpoints/step-000001"):
        assert yaml.safe_load((folder / "config.yaml").read_text())["strategy"] == "fsdp"


def test_no_kernels_from_the_hub_are_swapped_in(model_dir):
    assert not load_base(Config(model=model_dir()), "sdpa").use_kernels


def test_a_card_without_bf16_is_not_told_to_use_it(settings, monkeypatch):
    forward = LossModel.forward
    monkeypatch.setattr(LossModel, "forward", lambda model, batch: forward(model, batch) * torch.nan)
    with pytest.raises(TrainingError, match=r"overflowed.*--torch_dtype float32\."):
        ranks.train(**settings, torch_dtype="fp16", max_length=256, job_changes={"accelerator": by_name("T4")})


@pytest.mark.parametrize(("train_type", "offload"), [("lora", False), ("full", False), ("full", True)])
def test_hybrid_sharding_matches_the_plain_loop_and_resumes_on_any_layout(settings, tmp_path, train_type, offload):
    settings |= {"shuffle": False, "lr_scheduler_type": "constant", "learning_rate": 1e-3, "global_batch_size": 6}
    settings |= {"train_type": train_type, "max_steps": 3, "micro_batch_tokens": 30}
    hybrid = {"num_workers": 4, "fsdp_shard_size": 2, "offload": offload, "orders": lambda: Order.STOP}
    for layout in (hybrid, hybrid, {"strategy": "zero2"}):
        metrics = ranks.train(**settings | layout)
    steps, trained = plain.train(settings["model"], tiny.UNEQUAL, train_type, 6, [1e-3] * 3)
    plain.assert_same_steps(metrics, steps)
    plain.assert_same_model(settings["model"], tmp_path / "model", trained)


@pytest.mark.parametrize("strategy", ["ddp", "zero3", "fsdp"])
def test_only_the_planned_layers_are_recomputed(settings, model_dir, monkeypatch, strategy):
    forward, calls = LlamaAttention.forward, []
    monkeypatch.setattr(
        LlamaAttention, "forward", lambda self, **kw: calls.append(self.layer_idx) or forward(self, **kw)
    )

    def count_calls(shares):
        for share in shares:
            calls.clear()
            yield share
            assert calls == [0, 1, 2, 1, 0] * len(share.micro_batches)

    settings |= {"model": model_dir(num_hidden_layers=3), "strategy": strategy, "gradient_checkpointing": True}
    settings |= {"shuffle": False, "lr_scheduler_type": "constant", "learning_rate": 1e-3, "global_batch_size": 6}
    metrics = ranks.train(count_calls, **settings, job_changes={"recomputed_layers": 2})
    plain.assert_same_steps(metrics, plain.train(settings["model"], tiny.UNEQUAL, "lora", 6, [1e-3] * 2)[0])
