"""Attention kernels, process groups and recomputation, as they differ on a real accelerator."""

import sys
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from support import kernels, plain
from support.cases import slow
from support.processes import on_ranks
from transformers.models.llama.modeling_llama import LlamaAttention

from rayft import Config
from rayft.model.attention import flat_attention, varlen_mismatch
from rayft.model.kernels import VarlenMetadata
from rayft.model.loading import load_base
from rayft.trainer.device_checks import agree_on_kernel

CPU = torch.device("cpu")


def attend(q, k, v, lengths, kernel=None, **sharing):
    varlen = VarlenMetadata(lengths, CPU, kernel, **sharing)
    output, _ = flat_attention(None, q, k, v, None, varlen=varlen, scaling=0.1)
    return output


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
        kernel = agree_on_kernel("flash", head_sizes, CPU, torch.bfloat16, notices.append)
        return kernel, [notice.text for notice in notices]

    return on_ranks(1, choose)[0]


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


def test_a_shared_prefix_s_gradients_are_summed_in_fp32():
    """256 equal sequences, each of one new token after a prefix of four."""
    key_indices = torch.tensor([[0, 1, 2, 3, 4 + number] for number in range(256)]).flatten()
    torch.manual_seed(0)
    inputs = torch.randn(3, 1, 1, 5, 16).bfloat16()[:, :, :, [0, 1, 2, 3, *[4] * 256]]

    def prefix_gradient(dtype):
        q, k, v = (x.to(dtype).requires_grad_() for x in inputs)
        output = attend(q, k, v, [5] + [1] * 255, key_lengths=[5] * 256, key_indices=key_indices)
        return torch.autograd.grad(output[:, 4:].sum(), v)[0][0, 0, :4].float()

    torch.testing.assert_close(prefix_gradient(torch.bfloat16), prefix_gradient(torch.float32), rtol=0.01, atol=0)


@pytest.mark.parametrize(
    "changes", [{"strategy": "zero2"}, {"sequence_parallel_size": 2}, {"fsdp_shard_size": 1}], ids=str
)
def test_every_group_has_the_long_timeout(train, changes):
    def check_groups(batches):
        groups = [group for group in dist.distributed_c10d._world.pg_map if group is not dist.group.WORLD]
        assert {group._get_backend(CPU).options._timeout for group in groups} == {timedelta(hours=4)}
        yield from batches

    assert train(wrap_batches=check_groups, num_workers=2, max_steps=1, **changes)


def test_no_kernels_from_the_hub_are_swapped_in(model_dir):
    assert not load_base(Config(model=model_dir()), "sdpa").use_kernels


@pytest.mark.parametrize("strategy", [slow("ddp"), slow("zero3"), "fsdp"])
def test_only_the_planned_layers_are_recomputed(train, reference, model_dir, monkeypatch, strategy):
    stock_forward = LlamaAttention.forward
    called_layers = []

    def forward(self, **arguments):
        called_layers.append(self.layer_idx)
        return stock_forward(self, **arguments)

    def check_calls(batches):
        for batch in batches:
            called_layers.clear()
            yield batch
            assert called_layers == [0, 1, 2, 1, 0] * len(batch.micro_batches)

    monkeypatch.setattr(LlamaAttention, "forward", forward)
    model = model_dir(num_hidden_layers=3)
    metrics = train(
        model=model,
        strategy=strategy,
        num_workers=2,
        gradient_checkpointing=True,
        plan_changes={"recomputed_layers": 2},
        wrap_batches=check_calls,
    )
    steps, _ = reference(model)
    plain.assert_same_steps(metrics, steps)
