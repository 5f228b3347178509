"""Which parts of a mixture of experts get adapters, and the routers' auxiliary loss."""

import json
from functools import cache

import pytest
import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from support import plain, ranks, tiny
from support.cases import combinations, slow
from transformers import AutoModelForCausalLM, AutoTokenizer

from rayft.config import Config
from rayft.errors import InputError
from rayft.events import Command
from rayft.model.adapters import make_trainable

SEVEN = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
FAMILIES = ["qwen3_moe", "gpt_oss", "deepseek_v3", "granitemoe", "llama4_text"]
COEFFICIENT = 0.5


def adapted(family, **settings):
    return make_trainable(AutoModelForCausalLM.from_config(tiny.config(family)), Config(model="MODEL", **settings), [])


def adapted_parts(lm):
    """The path within a layer of each adapted module or bare weight."""
    parts = set()
    for path, module in lm.named_modules():
        if isinstance(module, LoraLayer):
            path = path.replace(".base_layer", "").split(".", 5)[-1]
            parts.add(f"{path}.{module.parameter_name}" if hasattr(module, "parameter_name") else path)
    return parts


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("targets", [["all-linear"], SEVEN])
def test_experts_get_adapters_and_routers_do_not(family, targets):
    parts = adapted_parts(adapted(family, target_modules=targets))
    assert {part.split(".experts.")[1] for part in parts if ".experts." in part} == {"gate_up_proj", "down_proj"}
    assert "self_attn.o_proj" in parts
    assert not any("router" in part or ".gate." in f"{part}." for part in parts)


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
@pytest.mark.parametrize("settings", [{}, {"adapt_experts": "none"}, {"lora_dropout": 0.1}])
def test_peft_loads_the_same_adapters_again(tmp_path, family, settings):
    lm = adapted(family, **settings)
    assert any(".experts." in part for part in adapted_parts(lm)) == (not settings)
    lm.save_pretrained(tmp_path)
    loaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_config(tiny.config(family)), tmp_path)
    assert adapted_parts(loaded) == adapted_parts(lm)


def test_a_router_gets_an_adapter_by_name():
    assert adapted_parts(adapted("qwen3_moe", target_modules=["gate"])) == {"mlp.gate.weight"}


@pytest.mark.parametrize(
    ("family", "targets", "problem"),
    [
        ("gpt_oss", ["q_proj", "up_proj"], "gate_proj and up_proj in one weight"),
        ("falcon_h1", ["out_proj"], "would skip an adapter on out_proj.*in_proj"),
        ("qwen3_moe", ["q_proj", "w4"], "no layer named 'w4'.*gate_up_proj"),
    ],
)
def test_targets_that_cannot_work_are_refused_with_those_that_can(family, targets, problem):
    with pytest.raises(InputError, match=problem):
        adapted(family, target_modules=targets)


def test_the_plan_says_what_is_adapted(settings, model_dir):
    reasons = " ".join(ranks.planned_job(**settings | {"model": model_dir("qwen3_moe")}).plan.reasons)
    assert "experts.gate_up_proj, experts.down_proj. Not adapted: routers." in reasons


@pytest.mark.parametrize(
    ("family", "strategy"), combinations(FAMILIES, ["ddp", "zero2", "zero3", "fsdp"], quick=[("deepseek_v3", "zero3")])
)
def test_adapters_on_experts_match_the_plain_loop(train, model_dir, assert_as_plain_loop, family, strategy):
    metrics = train(model=model_dir(family), strategy=strategy, num_workers=2, target_modules=SEVEN)
    assert_as_plain_loop(model_dir(family), metrics)


def test_a_run_with_pefts_own_targets_keeps_them_on_resume(train, model_dir, tmp_path):
    """Runs from before adapt_experts are of this kind."""
    train(model=model_dir("qwen3_moe"), adapt_experts="peft", commands=stop_after_one_step)
    assert not (tmp_path / "model").exists()
    train(model=model_dir("qwen3_moe"))
    assert "gate.weight" in json.loads((tmp_path / "model/adapter_config.json").read_text())["target_parameters"]


def stop_after_one_step():
    return Command.STOP


# The first examples have much in common, so that their prefix is computed once.
ROWS = [row | {"question": "the same beginning " * 9 + row["question"]} for row in tiny.UNEQUAL[:5]]


@cache
def stock_step(folder):
    """The stock model's own loss, with its own auxiliary term, one example at a time."""
    model = plain.load(folder)
    model.config.output_router_logits = True
    model.router_aux_loss_coef = COEFFICIENT
    total = sum(plain.losses(model, AutoTokenizer.from_pretrained(folder), ROWS))
    total.backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
    return [{"loss": total.item(), "grad_norm": norm.item()}]


@pytest.mark.parametrize(
    "layout",
    [
        {"num_workers": 1},
        {"num_workers": 3, "strategy": "fsdp", "gradient_checkpointing": True, "micro_batch_tokens": 1},
        {"num_workers": 2, "sequence_parallel_size": 2},
        slow({"num_workers": 2, "strategy": "zero3", "gradient_checkpointing": True}),
        slow({"num_workers": 2, "strategy": "zero2", "share_prefixes": False}),
        slow({"num_workers": 2, "strategy": "ddp"}),
    ],
    ids=str,
)
def test_the_router_loss_is_the_stock_one_on_any_layout(train, model_dir, tmp_path, layout):
    model = model_dir("qwen3_moe")
    rows = tiny.write_jsonl(tmp_path / "alike.jsonl", ROWS)
    metrics = train(model=model, dataset=rows, train_type="full", router_aux_loss_coef=COEFFICIENT, **layout)
    plain.assert_same_steps(metrics, stock_step(model))
    assert metrics[0]["router_aux_loss"] > 1
    if layout == {"num_workers": 1}:
        assert metrics[0]["computed_tokens"] < metrics[0]["tokens"]


def test_a_model_without_a_router_loss_refuses_the_coefficient(train):
    with pytest.raises(InputError, match="no load-balancing loss"):
        train(router_aux_loss_coef=0.01)
