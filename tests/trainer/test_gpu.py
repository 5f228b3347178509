"""Kernels, precisions and engines on a device against the plain loop, and the memory plan against the peak."""

import json
from functools import cache

import pytest
from support import devices, plain, tiny, work
from support.cases import slow
from transformers import AutoTokenizer

pytestmark = pytest.mark.gpu
# Those of the same precisions on the CPU.
TOLERANCES = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 2e-2}
WIDER = {"hidden_size": 64, "head_dim": 32, "intermediate_size": 96}
# Two thirds of each question are common, so that prefixes are shared.
ROWS = [row | {"question": "Answer with letters, and do not explain. " + row["question"]} for row in tiny.UNEQUAL[:10]]
ROWS = [row | {"answer": row["answer"][:130]} for row in ROWS]
HELD_OUT = tiny.pairs([(5, 50), (30, 2), (1, 1)], seed=1)
LATENT = {"num_key_value_heads": 4, "first_k_dense_replace": 2, "q_lora_rank": None, "kv_lora_rank": 16}
LATENT |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32, "head_dim": 16}


@pytest.fixture
def run(tmp_path):
    def run(model, **settings):
        settings = {"shuffle": False, "lr_scheduler_type": "constant", "learning_rate": 1e-3} | settings
        dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS)
        metrics = devices.train(model=model, dataset=dataset, output_dir=tmp_path, global_batch_size=4, **settings)
        return metrics, json.loads((tmp_path / "plan.json").read_text())

    return run


@cache
def reference(model, train_type):
    return plain.train(model, ROWS, train_type, batch=4, rates=[1e-3] * 3)


def assert_close(metrics, model, train_type, dtype):
    steps = [line for line in metrics if "loss" in line]
    for name in ("loss", "grad_norm"):
        wanted = [line[name] for line in reference(model, train_type)[0]]
        assert [line[name] for line in steps] == pytest.approx(wanted, rel=TOLERANCES[dtype]), name


def half():
    return "bfloat16" if devices.card().bf16 else "float16"


@pytest.mark.parametrize(
    ("strategy", "train_type", "offload"),
    [
        ("ddp", "lora", False),
        ("zero1", "full", False),
        ("zero2", "lora", False),
        ("zero3", "full", False),
        ("fsdp", "lora", False),
        slow("ddp", "full", False),
        slow("zero1", "lora", False),
        slow("zero2", "full", False),
        slow("zero3", "lora", False),
        slow("fsdp", "full", False),
        slow("zero2", "full", True),
        ("zero3", "lora", True),
        ("fsdp", "full", True),
    ],
)
def test_every_engine_trains_evaluates_saves_and_resumes(run, model_dir, tmp_path, strategy, train_type, offload):
    model = model_dir("qwen2", **WIDER)
    settings = {"strategy": strategy, "train_type": train_type, "offload": offload, "torch_dtype": "float32"}
    settings["val_dataset"] = tiny.write_jsonl(tmp_path / "validation.jsonl", HELD_OUT)
    stopped, _ = run(model, commands=work.stop, **settings)
    assert len(stopped) == 1
    metrics, _ = run(model, **settings)
    assert metrics[0] == stopped[0], "the run did not resume"
    assert_close(metrics, model, train_type, "float32")
    trained = reference(model, train_type)[1]
    eval_loss = sum(plain.losses(trained, AutoTokenizer.from_pretrained(model), HELD_OUT)).item()
    assert metrics[-1]["eval_loss"] == pytest.approx(eval_loss, rel=1e-4)
    plain.assert_same_model(model, tmp_path / "model", trained)


@pytest.mark.parametrize(
    ("strategy", "train_type", "dtype"),
    [
        ("ddp", "lora", "float16"),
        slow("ddp", "full", "bfloat16"),
        slow("zero1", "lora", "bfloat16"),
        ("zero2", "full", "bfloat16"),
        ("zero3", "full", "float16"),
        ("fsdp", "lora", "bfloat16"),
        slow("fsdp", "full", "float16"),
    ],
)
def test_every_engine_in_16_bits(run, model_dir, strategy, train_type, dtype):
    dtype = half() if dtype == "bfloat16" else dtype
    model = model_dir("qwen2", **WIDER)
    metrics, plan = run(model, strategy=strategy, train_type=train_type, torch_dtype=dtype)
    assert plan["attention"].startswith(devices.card().attention)
    assert metrics[0]["computed_tokens"] < metrics[0]["tokens"]
    assert_close(metrics, model, train_type, dtype)


@pytest.mark.parametrize(
    ("family", "changes", "kernel"),
    [
        ("qwen3", WIDER, True),
        ("deepseek_v3", LATENT, True),
        ("llama", {"head_dim": 320}, False),
        ("stablelm", {}, False),
    ],
    ids=["sliding windows", "values narrower than keys", "heads above 256", "stock attention"],
)
def test_each_kind_of_attention(run, model_dir, family, changes, kernel):
    model = model_dir(family, **changes)
    metrics, plan = run(model, torch_dtype=half(), train_type="full", num_workers=1)
    assert plan["attention"].startswith("flash") == (kernel and devices.card().bf16)
    assert_close(metrics, model, "full", half())


@pytest.mark.skipif(devices.COUNT < 2, reason="it needs two devices")
@pytest.mark.parametrize("settings", [{"sequence_parallel_size": 2}, {"fsdp_shard_size": 1}], ids=str)
def test_groups_beside_the_default_one(run, model_dir, settings):
    model = model_dir("qwen2", **WIDER)
    metrics, _ = run(model, strategy="fsdp", torch_dtype=half(), **settings)
    assert_close(metrics, model, "lora", half())


@pytest.mark.parametrize(("strategy", "train_type"), [slow("ddp", "lora"), slow("fsdp", "full")])
def test_compiled_layers_and_loss(run, model_dir, strategy, train_type):
    """The compiler has no code for the pretend device, so there the run must fall back."""
    model = model_dir("qwen2", **WIDER)
    settings = {"strategy": strategy, "train_type": train_type, "gradient_checkpointing": strategy == "fsdp"}
    notices = []
    metrics, plan = run(model, compile=True, torch_dtype=half(), notices=notices, **settings)
    assert plan["compile"] == devices.IS_REAL, notices
    assert any("not compiled" in notice for notice in notices) != devices.IS_REAL
    assert_close(metrics, model, train_type, half())


@pytest.mark.parametrize(
    ("strategy", "train_type", "more"),
    [
        ("ddp", "lora", {}),
        slow("zero1", "lora", {"gradient_checkpointing": True}),
        ("zero1", "full", {}),
        slow("zero2", "full", {}),
        ("zero2", "full", {"offload": True}),
        ("zero3", "full", {}),
        slow("zero3", "full", {"offload": True}),
        slow("fsdp", "full", {"offload": True}),
    ],
    ids=str,
)
def test_the_memory_plan_covers_the_peak(run, model_dir, strategy, train_type, more):
    """DeepSpeed's buffers and the optimizer's update are seen only here, and not by the dry runs."""
    # On a GPU the model must dwarf cuBLAS's workspaces, which the plan leaves to its margin.
    scale = 8 if devices.IS_REAL else 1
    sizes = {"hidden_size": 128 * scale, "intermediate_size": 384 * scale, "vocab_size": 1000 * scale}
    model = model_dir(num_hidden_layers=6, num_attention_heads=4 * scale, head_dim=32, **sizes)
    settings = {"strategy": strategy, "train_type": train_type, "micro_batch_tokens": 256 * scale, "max_steps": 2}
    metrics, plan = run(model, torch_dtype=half(), **settings, **more)
    workspaces = (128 << 20) * devices.IS_REAL
    peak = metrics[-1]["peak_memory_bytes"]
    assert peak - workspaces <= plan["memory_bytes"]["total"] <= 1.3 * peak
