"""LoRA against stock PEFT. These tests hold what `model.lora` and `model.loading` assume of PEFT's internals."""

import copy
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from support import plain, ranks, tiny
from support.cases import slow
from transformers import AutoModelForCausalLM

from rayft import Config, InputError
from rayft.model.adapters import make_trainable
from rayft.model.lora import fuse_adapters

INPUT_IDS = torch.arange(20)[None]


def adapted_model(family="llama", **settings):
    """With random adapters: at LoRA's own start, B is zero and hides A."""
    torch.manual_seed(0)
    lm = make_trainable(AutoModelForCausalLM.from_config(tiny.config(family)), Config(model="m", **settings), [])
    for parameter in trainable(lm).values():
        torch.nn.init.normal_(parameter, std=0.1)
    return lm.train()


def trainable(lm):
    return {name: parameter for name, parameter in lm.named_parameters() if parameter.requires_grad}


def loss_and_gradients(lm):
    torch.manual_seed(0)
    loss = lm(input_ids=INPUT_IDS, labels=INPUT_IDS).loss
    return loss, torch.autograd.grad(loss, list(trainable(lm).values()))


@pytest.mark.parametrize(
    ("family", "settings"), [("llama", {}), ("qwen2", {}), ("gpt2", {}), ("llama", {"lora_dropout": 0.3})], ids=str
)
def test_fused_adapters_give_the_loss_and_gradients_of_peft(family, settings):
    stock = adapted_model(family, **settings)
    fused = copy.deepcopy(stock)
    fuse_adapters(fused)
    torch.testing.assert_close(loss_and_gradients(fused), loss_and_gradients(stock))


def test_adapters_of_one_input_share_a_product():
    """This fails if PEFT stops calling the variant, which would otherwise only be slower."""
    lm = adapted_model()

    def output_widths():
        with torch.profiler.profile(record_shapes=True) as profile:
            lm(input_ids=INPUT_IDS)
        shapes = [event.input_shapes[1] for event in profile.events() if event.name == "aten::linear"]
        return sorted(rows for rows, columns in shapes if rows in (8, 16, 24) and columns in (32, 46))

    # Among them are the base layers of the keys and the values, with 16 rows.
    assert output_widths() == [8] * 14 + [16] * 4
    fuse_adapters(lm)
    assert output_widths() == [8] * 4 + [16] * 6 + [24] * 2


def test_siblings_with_different_inputs_each_get_their_own_result():
    lm = adapted_model()
    attention = lm.get_decoder().layers[0].self_attn
    layers = [attention.q_proj, attention.k_proj, attention.k_proj, attention.v_proj]
    inputs = list(torch.randn(len(layers), 1, 5, 32))
    expected = [layer(x) for layer, x in zip(layers, inputs, strict=True)]
    fuse_adapters(lm)
    torch.testing.assert_close([layer(x) for layer, x in zip(layers, inputs, strict=True)], expected)


def test_a_fused_adapter_is_saved_as_a_plain_one(tmp_path):
    lm = adapted_model()
    lm.save_pretrained(tmp_path / "stock")
    fuse_adapters(lm)
    lm.save_pretrained(tmp_path / "fused")
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        assert (tmp_path / "fused" / name).read_bytes() == (tmp_path / "stock" / name).read_bytes()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_adapters_on_bf16_weights_start_as_peft_s_do_on_fp32_and_leave_the_weights_alone(family):
    in_fp32 = AutoModelForCausalLM.from_config(tiny.config(family))
    in_bf16 = copy.deepcopy(in_fp32).bfloat16()
    weights = list(in_bf16.parameters())
    before = [(weight.dtype, weight.data_ptr()) for weight in weights]
    torch.manual_seed(7)
    stock = get_peft_model(in_fp32, LoraConfig(r=8, target_modules="all-linear", fan_in_fan_out=family == "gpt2"))

    adapted = make_trainable(in_bf16, Config(model="m", seed=7), [])

    torch.testing.assert_close(trainable(adapted), trainable(stock), rtol=0, atol=0)
    assert [(weight.dtype, weight.data_ptr()) for weight in weights] == before


def test_an_adapter_s_input_is_not_copied_to_fp32():
    lm = make_trainable(AutoModelForCausalLM.from_config(tiny.config("llama")).bfloat16(), Config(model="m"), [])
    dtypes = []
    lora_a = lm.get_decoder().layers[0].self_attn.q_proj.lora_A["default"]
    lora_a.register_forward_pre_hook(lambda module, inputs: dtypes.append(inputs[0].dtype))
    with torch.autocast("cpu", torch.bfloat16):
        lm(input_ids=INPUT_IDS)
    assert dtypes == [torch.bfloat16]


@pytest.mark.chaos
def test_a_run_on_bf16_files_matches_the_plain_loop(train, reference, model_dir, tmp_path):
    folder = shutil.copytree(model_dir(), tmp_path / "bf16")
    plain.load(model_dir()).bfloat16().save_pretrained(folder)
    steps, _ = reference(folder)
    plain.assert_same_steps(train(model=folder, num_workers=2, micro_batch_tokens=150), steps)


@pytest.mark.parametrize("strategy", [slow("ddp"), "zero3", slow("fsdp")])
def test_an_adapter_on_the_output_layer_is_trained(train, reference, model_dir, tmp_path, strategy):
    targets = ("q_proj", "embed_tokens", "lm_head")
    metrics = train(target_modules=list(targets), strategy=strategy, num_workers=3)
    steps, trained = reference(model_dir(), "lora", targets)
    plain.assert_same_steps(metrics, steps)
    plain.assert_same_model(model_dir(), tmp_path / "model", trained)


def test_a_mistyped_target_is_refused_although_another_matches(settings):
    with pytest.raises(InputError, match=r"no layer named 'v_prj'.*v_proj"):
        ranks.planned_job(target_modules=["q_proj", "v_prj"], **settings)


def test_a_target_that_is_no_linear_layer_is_refused_with_those_that_are():
    names = "down_proj, gate_proj, k_proj, o_proj, q_proj, up_proj, v_proj"
    with pytest.raises(InputError, match=rf"(?s)cannot adapt.*some of: {names}\.$"):
        adapted_model(target_modules=["q_proj", "norm"])
