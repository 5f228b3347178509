"""Each optimizer against its library in a plain loop, on every engine that takes it and through a resume."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from peft.optimizers import create_loraplus_optimizer
from safetensors.torch import load_file
from support import plain, plain_cases, ranks, tiny
from support.cases import STRATEGIES, TRAIN_TYPES, every
from support.resuming import IN_ORDER, next_of, train_in_two_parts
from transformers import AutoTokenizer

from rayft import InputError

ADAM = {"betas": (0.8, 0.9), "eps": 1e-5}
RANK = 64


@pytest.fixture
def settings(model_dir, tmp_path):
    # bitsandbytes keeps 32 bits for fewer than 4,096 values.
    model = model_dir(hidden_size=64, intermediate_size=128)
    dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.UNEQUAL)
    adam = {"adam_beta1": 0.8, "adam_beta2": 0.9, "adam_epsilon": 1e-5, "weight_decay": 0.5}
    return (
        IN_ORDER
        | adam
        | {"model": model, "dataset": dataset, "output_dir": tmp_path / "run", "max_steps": 4, "lora_rank": RANK}
    )


def plain_model(folder, train_type):
    model = plain.load(folder)
    torch.manual_seed(42)
    lora = LoraConfig(r=RANK, lora_alpha=32, target_modules="all-linear")
    return get_peft_model(model, lora) if train_type == "lora" else model


def plain_optimizers(model, optim):
    return plain_cases.optimizers_for(model, optim, weight_decay=0.5, **ADAM)


def plain_steps(folder, model, optimizers):
    return plain.loop(model, AutoTokenizer.from_pretrained(folder), tiny.UNEQUAL, 5, [1e-3] * 4, optimizers)[0]


@every(optim=["adamw_8bit", "adafactor", "muon"], strategy=["fsdp", "ddp"], train_type=["full", "lora"])
def test_an_optimizer_that_needs_whole_parameters(settings, optim, strategy, train_type, monkeypatch):
    other = next_of(strategy, ["fsdp", "ddp"])
    metrics = train_in_two_parts(strategy, other, **settings, optim=optim, train_type=train_type)
    # So that torch's Muon stays in float32.
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    model = plain_model(settings["model"], train_type)
    plain.assert_same_steps(metrics, plain_steps(settings["model"], model, plain_optimizers(model, optim)))
    state = load_file(settings["output_dir"] / "checkpoints/step-000002/optimizer-00000.safetensors")
    assert any(tensor.dtype == torch.uint8 for tensor in state.values()) == (optim == "adamw_8bit")


def test_such_an_optimizer_with_offload_and_hybrid_sharding(settings):
    more = {"strategy": "fsdp", "num_workers": 4, "fsdp_shard_size": 2, "offload": True}
    metrics = ranks.train(**settings, **more, optim="adafactor", train_type="full")
    model = plain_model(settings["model"], "full")
    plain.assert_same_steps(metrics, plain_steps(settings["model"], model, plain_optimizers(model, "adafactor")))


@every(strategy=STRATEGIES, train_type=TRAIN_TYPES, quick=["zero1", "fsdp"])
def test_betas_epsilon_and_lora_plus(settings, strategy, train_type):
    more = {"train_type": train_type, "loraplus_lr_ratio": 4}
    metrics = train_in_two_parts(strategy, next_of(strategy, STRATEGIES), **settings, **more)
    model = plain_model(settings["model"], train_type)
    optimizers = plain_optimizers(model, "adamw")
    if train_type == "lora":
        optimizers = [
            create_loraplus_optimizer(
                model, torch.optim.AdamW, lr=1, loraplus_lr_ratio=4, loraplus_weight_decay=0.5, **ADAM
            )
        ]
        for group in optimizers[0].param_groups:
            group["factor"] = group["lr"]
    plain.assert_same_steps(metrics, plain_steps(settings["model"], model, optimizers))


def test_zero_is_refused_by_name_and_never_planned(settings, plan):
    with pytest.raises(InputError, match="optim muon needs each parameter whole, and zero2 flattens"):
        ranks.train(**settings, optim="muon", strategy="zero2")
    words = "--train_type full --accelerator H100 --num_workers 8 --strategy fsdp --optim "
    states = {name: plan("7B", words + name).memory_bytes["optimizer"] for name in ("adamw", "paged_adamw_8bit")}
    assert states["paged_adamw_8bit"] < states["adamw"]
    assert plan("7B", "--accelerator H100 --num_workers 8 --optim adafactor").strategy in ("ddp", "fsdp")


def test_muon_does_not_show_the_layout_with_experts_and_runs_in_16_bits(settings, model_dir):
    settings |= {"model": model_dir("gpt_oss"), "optim": "muon", "train_type": "full", "overwrite_output_dir": True}
    alone = ranks.train(**settings)
    plain.assert_same_steps(ranks.train(**settings, strategy="fsdp", num_workers=2), alone)
    rounded = ranks.train(**settings, torch_dtype="bfloat16")
    assert rounded[-1]["loss"] == pytest.approx(alone[-1]["loss"], rel=1e-2)
