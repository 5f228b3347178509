"""Plans for hardware that is absent, from the published dimensions of real models."""

import json
import re
import shlex
from pathlib import Path

import pytest
from support import clusters, shapes, tiny

from rayft import Config
from rayft.plan.accelerators import GIB, TABLE, matching
from rayft.plan.choice import resolve

JOBS = Path(__file__).parents[2] / "jobs"
# What users of ms-swift and LLaMA-Factory type, less the model and the data.
SMALL_GPUS = """--train_type lora --torch_dtype bfloat16 --report_to wandb --num_train_epochs 1
--per_device_train_batch_size 2 --per_device_eval_batch_size 1 --learning_rate 1e-4 --lora_rank 8 --deepspeed zero3
--lora_alpha 32 --target_modules all-linear --gradient_accumulation_steps 16 --eval_steps 500 --save_steps 500
--save_total_limit 2 --logging_steps 50 --max_length 4096 --warmup_ratio 0.05 --dataset_num_proc 1
--dataloader_num_workers 4 --use_hf true"""
LONG_CUTOFF = """--preprocessing_num_workers 8 --preprocessing_batch_size 500 --template qwen --cutoff_len 120000
--cache_dir .cache --overwrite_cache --sequence_parallel_size 2"""
ASCEND = """--train_type lora --torch_dtype bfloat16 --per_device_train_batch_size 10 --gradient_accumulation_steps 2
--gradient_checkpointing true --gradient_checkpointing_kwargs '{"use_reentrant": false}' --max_length 1200
--num_train_epochs 2 --eval_strategy no --save_steps 500 --logging_steps 1 --dataloader_num_workers 8
--dataset_num_proc 8 --save_total_limit 2 --save_only_model true --attn_impl flash_attention_2 --packing true"""
ACCELERATE = {"distributed_type": "FSDP", "mixed_precision": "bf16", "num_machines": 1, "num_processes": 8}
# From the models' cards on the hub.
PUBLISHED_PARAMS = {"0.5B": 0.494e9, "3B": 3.09e9, "7B": 7.62e9, "32B": 32.8e9, "70B": 70.6e9}
# Of the 7B model, 6.53 billion parameters are in the layers, at four bits. The others have 16.
QLORA_7B = (6.53 * 0.5 + 1.09 * 2) / 7.62
# For each recipe: the shape that it is planned with, its strategy, and the bytes per parameter of a device's weights.
RECIPES = {
    "ascend-32b": ("32B", "fsdp", 2 / 8),
    "full": ("7B", "fsdp", 4 / 8),
    "long-context": ("3B", "zero1", 2),
    "qlora": ("7B", "ddp", QLORA_7B),
    "quickstart": ("0.5B", "ddp", 4),
    "s3-millions": ("7B", "zero1", 2),
    "small-gpu-lora": ("3B", "zero1", 2),
}


def assert_weights(found, model, bytes_per_param):
    """Adapters add under 3%."""
    assert found.memory_bytes["weights"] == pytest.approx(PUBLISHED_PARAMS[model] * bytes_per_param, rel=0.03)


@pytest.fixture
def accelerate(tmp_path):
    (tmp_path / "fsdp.json").write_text(json.dumps(ACCELERATE))
    return tmp_path / "fsdp.json"


def test_every_recipe_is_listed():
    assert {path.stem for path in JOBS.glob("*.yaml")} == {*RECIPES, "runtime_env", "dpo", "distill", "images"}


@pytest.mark.parametrize("name", RECIPES)
def test_every_recipe_plans_as_its_comments_say(plan, name):
    model, strategy, bytes_per_param = RECIPES[name]
    found = plan(model, "", recipe=JOBS / f"{name}.yaml")
    assert found.strategy == strategy
    assert not found.offload
    assert_weights(found, model, bytes_per_param)
    assert not [warning for warning in found.warnings if warning.endswith("is faster.") or "run out" in warning]


def test_the_recipes_of_dpo_and_distillation_plan_as_their_comments_say(plan, tmp_path_factory):
    dpo = plan("7B", "", recipe=JOBS / "dpo.yaml")
    assert dpo.memory_bytes["reference"] < dpo.memory_bytes["weights"] / 100
    teacher = tmp_path_factory.mktemp("teacher")
    shapes.config("7B").save_pretrained(teacher)
    distill = plan("3B", f"--teacher_model {teacher}", recipe=JOBS / "distill.yaml")
    assert not distill.offload
    assert distill.memory_bytes["teacher"] > 2 * PUBLISHED_PARAMS["7B"] / 8


def test_small_gpus_keep_their_weights_whole_and_take_fp16(plan):
    found = plan("3B", "--accelerator 2080ti --num_workers 4 --max_length 4096")
    assert (found.strategy, found.torch_dtype, found.gradient_checkpointing) == ("zero1", "float16", True)
    assert 2 * 3.08e9 < found.memory_bytes["weights"] < found.memory_bytes["total"] < 0.9 * 11 * GIB
    assert found.micro_batch_tokens >= 4096
    assert found.warnings == []


def test_explicit_settings_are_obeyed_with_warnings(plan, monkeypatch):
    monkeypatch.setenv("NPROC_PER_NODE", "4")
    found = plan("3B", f"{SMALL_GPUS} --dataset absent.jsonl --accelerator RTX-2080-Ti")
    assert (found.strategy, found.torch_dtype, found.num_workers) == ("zero3", "float16", 4)
    assert "no bf16" in found.warnings[0]
    assert "ZeRO-3" in found.warnings[1] and "--strategy zero1" in found.warnings[1]
    assert found.notes.count("has no effect") == 3


def test_ascend(plan, accelerate):
    for flags in ("--num_workers 8", f"{ASCEND} --fsdp_config {accelerate} --dataset 'swift/self-cognition#1000'"):
        found = plan("32B", f"{flags} --accelerator 'Ascend 910B'")
        assert (found.strategy, found.torch_dtype, found.backend, found.num_workers) == ("fsdp", "bfloat16", "hccl", 8)


@pytest.mark.parametrize(
    ("model", "flags", "strategy", "checkpointing", "bytes_per_param"),
    [
        ("7B", "A100-80G --num_workers 8 --train_type full", "fsdp", False, 4 / 8),
        ("70B", "H100 --num_workers 8", "fsdp", None, 2 / 8),
        ("7B", "H100", "ddp", False, 2),
        ("7B", "T4 --quant_bits 4", "ddp", True, QLORA_7B),
        # Offloaded.
        ("7B", "T4", "fsdp", True, 0),
        ("0.5B", f"H100 --num_workers 2 {LONG_CUTOFF}", "zero1", True, 2),
        ("3B", "A100-80G --num_workers 1:8", "zero1", False, 2),
        ("0.5B", "cpu", "ddp", False, 4),
    ],
)
def test_the_fastest_plan_that_fits(plan, model, flags, strategy, checkpointing, bytes_per_param):
    found = plan(model, f"--accelerator {flags}")
    assert found.strategy == strategy
    assert found.offload == (bytes_per_param == 0)
    assert checkpointing in (None, found.gradient_checkpointing)
    assert_weights(found, model, bytes_per_param)
    assert not [warning for warning in found.warnings if "run out" in warning]


def test_sequences_are_split_only_when_one_example_does_not_fit_a_device(plan):
    assert plan("7B", "--accelerator H100 --num_workers 8 --max_length 32768").sequence_parallel_size == 1
    flags = "--accelerator L40S --num_workers 8 --max_length 131072"
    found = plan("7B", flags)
    assert (found.sequence_parallel_size, found.offload, found.share_prefixes) == (2, False, False)
    assert any("does not fit one device" in reason for reason in found.reasons)
    assert not [warning for warning in found.warnings if "run out" in warning]
    assert any("--sequence_parallel_size 2" in w for w in plan("7B", f"{flags} --sequence_parallel_size 1").warnings)
    assert any("2 is faster" in w for w in plan("7B", f"{flags} --sequence_parallel_size 8").warnings)
    assert plan("0.5B", f"--accelerator cpu {LONG_CUTOFF}").num_workers == 2
    # A device's memory must not change the step.
    config = resolve(Config(model="m", per_device_train_batch_size=1), found)
    assert (config.sequence_parallel_size, config.global_batch_size) == (2, 8)
    assert not plan("7B", "--accelerator H100 --target_modules lm_head").share_prefixes


def test_what_cannot_fit_is_refused_and_each_remedy_works(plan):
    flags = "--accelerator T4 --train_type full"
    remedies = plan("70B", flags, status=2).partition("What would fit:")[2].split("\n")[1:-1]
    assert remedies
    for remedy in remedies:
        assert not plan("70B", f"{flags} {remedy}").offload


def test_a_setting_that_will_not_fit_gets_the_flag_that_does(plan):
    found = plan("32B", "--accelerator A100-40G --num_workers 8 --strategy ddp")
    assert found.strategy == "ddp"
    assert "--strategy fsdp" in found.warnings[0]


def test_a_micro_batch_that_is_too_large_does_not_bring_on_offloading(plan):
    found = plan("7B", "--accelerator H100 --micro_batch_tokens 2000000")
    assert not found.offload and re.search(r"--micro_batch_tokens \d{4} fits", found.warnings[0])


def test_fsdp_is_the_announced_fallback(plan, monkeypatch):
    monkeypatch.setattr("rayft.run.preflight.find_spec", lambda name: None)
    found = plan("0.5B", "--accelerator L4 --num_workers 2")
    assert found.strategy == "fsdp"
    assert found.warnings[0].startswith("DeepSpeed cannot be loaded")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("H100 --quant_bits 4 --train_type full", "--train_type lora"),
        ("H100 --quant_bits 4 --offload", "cannot be offloaded"),
        ("910B --quant_bits 4", "does not run on Ascend"),
        ("910B --deepspeed zero2", "--strategy fsdp"),
        ("H100 --strategy ddp --offload", "ddp cannot offload"),
        ("H100 --sequence_parallel_size 16", "has 14 attention heads"),
        ("H100 --sequence_parallel_size 2 --num_workers 2:5", "a multiple of sequence_parallel_size"),
        ("H100 --strategy zero2 --fsdp_shard_size 2 --num_workers 4", "no meaning under zero2"),
        ("H100 --fsdp_shard_size 3 --num_workers 4", "a multiple of it"),
        ("H100 --fsdp_shard_size 2 --num_workers 2:4", "a fixed number of workers"),
        ("H1000", "Choose from: RTX-2080-Ti"),
    ],
)
def test_settings_that_cannot_work(plan, flags, message):
    assert message in plan("0.5B", f"--accelerator {flags}", status=2)


def test_every_name_in_the_table_finds_its_own_accelerator():
    assert [matching(accelerator.name) for accelerator in TABLE] == [[accelerator] for accelerator in TABLE]


@pytest.mark.ray
@pytest.mark.chaos
@pytest.mark.parametrize("ascend", [False, True])
def test_other_trainers_commands_run_to_the_end(head, model_dir, tmp_path, accelerate, ascend):
    rows = [{"instruction": row["question"], "input": "", "output": row["answer"]} for row in tiny.UNEQUAL]
    dataset = tiny.write_jsonl(tmp_path / "data.jsonl", rows)
    flags = shlex.split(f"{ASCEND} --fsdp_config {accelerate} --num_workers 2" if ascend else SMALL_GPUS)
    settings = {
        "model": model_dir(),
        "dataset": f"{dataset}#1000" if ascend else dataset,
        "output_dir": tmp_path / "out",
    }
    done = clusters.rayft("train", *flags, environment=head | {"NPROC_PER_NODE": "2"}, **settings)
    assert done.returncode == 0, done.stderr
    saved = json.loads((tmp_path / "out/plan.json").read_text())
    assert (saved["strategy"], saved["num_workers"]) == ("fsdp" if ascend else "zero3", 2)
    assert (tmp_path / "out/model/adapter_model.safetensors").exists()
