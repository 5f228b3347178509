"""The planner's memory estimate against dry runs of real models' shapes: never below, and at most 10% above."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
from support import shapes
from support.dry_run import dry_run

from rayft import Config
from rayft.model.outline import check_model
from rayft.plan.memory import Candidate, estimate

# Every layer of a kind costs the same, so a few are enough. They make the other parts, and their errors, weigh more.
LAYERS = 8


def peak_of(model_config, capabilities, setup):
    return dry_run(model_config, capabilities, setup).peak


def assert_covers(name, train_type, strategy, tokens, recomputed, layers=LAYERS, **more):
    model_config = shapes.config(name, num_hidden_layers=layers)
    longest = min(tokens, 4096)
    outline = check_model(Config(model=name, train_type=train_type), model_config, longest, [])
    setup = Candidate(
        strategy=strategy,
        workers=8 if strategy == "fsdp" else 1,
        full=train_type == "full",
        half=True,
        tokens=tokens,
        longest=longest,
        recomputed_layers=recomputed,
        **more,
    )
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        peak = process.submit(peak_of, model_config, outline.capabilities, setup).result()
    assert 1 <= estimate(outline.shape, setup)["total"] / peak <= 1.1


@pytest.mark.parametrize(
    ("name", "train_type", "strategy", "tokens", "recomputed"),
    [
        ("7B", "lora", "ddp", 8192, 0),
        ("7B", "full", "ddp", 8192, LAYERS),
        ("3B", "full", "fsdp", 2048, 3),
        ("70B", "lora", "fsdp", 2048, 0),
        ("Qwen3-30B-A3B", "lora", "ddp", 4096, 0),
        ("Qwen3-30B-A3B", "full", "fsdp", 4096, LAYERS),
        ("Qwen3.5-9B", "lora", "fsdp", 1024, 2),
        ("Qwen3.5-9B", "full", "fsdp", 512, 0),
    ],
)
def test_dense_models_experts_and_hybrids(name, train_type, strategy, tokens, recomputed):
    assert_covers(name, train_type, strategy, tokens, recomputed)


def test_without_a_variable_length_kernel():
    assert_covers("3B", "lora", "ddp", 8192, 0, varlen=False)


@pytest.mark.chaos
@pytest.mark.parametrize("name", shapes.SHAPES)
@pytest.mark.parametrize("train_type", ["lora", "full"])
@pytest.mark.parametrize("recomputed", [0, LAYERS])
def test_every_shape(name, train_type, recomputed):
    assert_covers(name, train_type, "fsdp", 2048, recomputed)
