"""What the planner makes of its estimates of memory and time, for real models on hardware that is absent."""

import re
from itertools import product

import pytest
from support import shapes, tiny

from rayft import Config, InputError
from rayft.cli import main
from rayft.data.startup import DataSize
from rayft.model.outline import check_model
from rayft.plan.accelerators import GIB, TABLE, Hardware, by_name
from rayft.plan.choice import choose_plan


@pytest.mark.parametrize(("model", "train_type"), [("0.5B", "full"), ("3B", "lora"), ("7B", "lora"), ("7B", "full")])
def test_every_plan_leaves_room_for_the_driver(model, train_type):
    shape = check_model(Config(model=model, train_type=train_type), shapes.config(model), 4096, []).shape
    free = []
    for accelerator, workers, length in product(TABLE[:-1], (1, 4), (1024, 6000)):
        try:
            plan = choose_plan(
                Config(model=model, train_type=train_type), shape, Hardware(accelerator, workers), length
            )
        except InputError as error:
            assert "does not fit" in str(error)
            continue
        free.append(plan.device_memory_bytes - plan.memory_bytes["total"])
    assert len(free) > 40 and min(free) >= 1.5 * GIB


def test_zero_2_offload_counts_the_gradients_that_stay_on_the_device(plan):
    sizes = plan("7B", "--accelerator H100 --train_type full --strategy zero2 --offload").memory_bytes
    assert sizes["gradients"] > 4 * 7.6e9 and sizes["host"] > 20 * 7.6e9
    assert sizes["total"] < 0.9 * 81_000 * 2**20


def test_lora_on_experts_counts_their_merged_copies(plan):
    sizes = plan("Qwen3-30B-A3B", "--accelerator B200 --max_length 256 --micro_batch_tokens 256").memory_bytes
    assert sizes["activations"] > 48 * 128 * 3 * 2048 * 768 * 2


def test_linear_attention_counts_what_its_python_loop_keeps(plan):
    sizes = plan("Qwen3.5-9B", "--accelerator B200 --max_length 1024 --micro_batch_tokens 1024").memory_bytes
    assert sizes["activations"] > 12 * GIB


@pytest.mark.parametrize("flags", ["", "--torch_dtype bfloat16"])
def test_a_model_that_overflows_in_fp16_gets_fp32_on_a_gpu_without_bf16(plan, flags):
    found = plan("Gemma-3-1B", f"--accelerator T4 {flags}")
    assert found.torch_dtype == "float32" and any("overflow" in reason for reason in found.reasons)


@pytest.mark.parametrize(("accelerator", "safe_dtype"), [("T4", "float32"), ("L4", "bfloat16")])
def test_fp16_for_such_a_model_is_obeyed_with_advice_that_works(plan, accelerator, safe_dtype):
    found = plan("Gemma-3-1B", f"--accelerator {accelerator} --torch_dtype float16")
    assert found.torch_dtype == "float16"
    fixed = plan(
        "Gemma-3-1B", f"--accelerator {accelerator} " + re.search(r"overflow.*Use (.*)\.", found.warnings[0])[1]
    )
    assert (fixed.torch_dtype, fixed.warnings) == (safe_dtype, [])


def test_sharding_is_chosen_over_recomputing_where_links_are_fast(plan):
    flags = "--accelerator A100-80G --num_workers 8 --train_type full --max_length 4096"
    found = plan("7B", flags)
    assert (found.strategy, found.gradient_checkpointing) == ("fsdp", False)
    for strategy in ("zero1", "zero2", "zero3"):
        other = plan("7B", f"{flags} --strategy {strategy}")
        assert other.estimated_step_seconds > found.estimated_step_seconds
        assert other.estimated_communication_seconds > found.estimated_communication_seconds > 0


def test_only_as_many_layers_are_recomputed_as_memory_demands(plan):
    flags = "--accelerator L40S --max_length 8192"
    found = plan("7B", flags)
    asked = plan("7B", f"{flags} --gradient_checkpointing true")
    assert found.gradient_checkpointing is True and 0 < found.recomputed_layers < asked.recomputed_layers == 28
    one_layer = (found.memory_bytes["activations"] - asked.memory_bytes["activations"]) / (28 - found.recomputed_layers)
    spare = 0.9 * found.device_memory_bytes - found.memory_bytes["total"]
    assert 0 <= spare < 1.02 * one_layer
    assert "Leave --gradient_checkpointing out" in asked.warnings[0]


@pytest.mark.parametrize(
    ("model", "workers", "shard_size"), [("7B", "8", 8), ("7B", "32", 8), ("70B", "32", 32), ("7B", "16:32", 32)]
)
def test_a_model_is_sharded_inside_each_node_if_it_fits_there(plan, model, workers, shard_size):
    found = plan(model, f"--accelerator H100 --num_workers {workers} --train_type full --global_batch_size 256")
    assert (found.strategy, found.fsdp_shard_size) == ("fsdp", shard_size)


@pytest.mark.parametrize(
    ("model", "flags", "compiled", "warned"),
    [
        ("7B", "H100", True, False),
        ("7B", "H100 --compile auto --max_steps 3", False, False),
        ("7B", "H100 --compile true --max_steps 3", True, False),
        ("7B", "H100 --torch_compile false", False, False),
        ("0.5B", "T4", False, False),
        ("0.5B", "cpu", False, False),
        ("0.5B", "cpu --compile", True, False),
        ("7B", "H100 --compile true --quant_bits 4", False, True),
        ("7B", "H100 --compile true --strategy zero3", False, True),
        ("Gemma-2-9B", "H100 --compile true", True, False),
        ("Qwen3-30B-A3B", "H100 --num_workers 8 --compile true --router_aux_loss_coef 0.01", False, True),
    ],
)
def test_compiling_is_planned_where_it_is_sound_and_pays(plan, model, flags, compiled, warned):
    found = plan(model, f"--accelerator {flags}")
    assert found.compile is compiled
    assert any("not compiled" in warning for warning in found.warnings) == warned


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("7B", "H100 --num_workers 16 --max_length 16384 --sequence_parallel_size 2"),
        ("3B", "V100-32G --num_workers 4 --train_type full --max_length 100 --strategy zero3 --offload true"),
        ("3B", "2080ti --num_workers 4 --strategy zero3"),
    ],
)
def test_a_flag_that_is_called_faster_is_faster(plan, model, flags):
    found = plan(model, f"--accelerator {flags}")
    advised = re.findall(r"(--\w+ \w+) is faster|as long as with (--\w+ \w+)", " ".join(found.warnings))
    assert advised or "2080ti" not in flags
    for flag in map("".join, advised):
        assert plan(model, f"--accelerator {flags} {flag}").estimated_step_seconds < found.estimated_step_seconds


def test_the_estimate_follows_the_data():
    config = Config(model="7B")
    shape = check_model(config, shapes.config("7B"), 4096, []).shape

    def plan(examples, tokens, shared_fraction=0):
        return choose_plan(
            config, shape, Hardware(by_name("H100")), 4096, data=DataSize(examples, tokens, shared_fraction)
        )

    short = plan(examples=1e6, tokens=4e8)
    long = plan(examples=1e6, tokens=4e9)
    shared = plan(examples=1e6, tokens=4e9, shared_fraction=0.75)
    assert short.estimated_step_seconds < long.estimated_step_seconds / 8
    assert shared.estimated_step_seconds < long.estimated_step_seconds / 2
    assert shared.micro_batch_tokens > long.micro_batch_tokens
    assert long.compile
    assert not plan(examples=100, tokens=4e5).compile


def test_the_plan_prints_its_estimate(model_dir, tmp_path, capfd):
    dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.UNEQUAL)
    flags = ["--model", model_dir(), "--dataset", dataset, "--address", "local", "--accelerator", "L4"]
    assert main(["plan", *flags, "--num_workers", "2"]) == 0
    assert re.search(r"an estimated [\d.]+ s a step, of which [\d.]+ s are communication", capfd.readouterr().out)
