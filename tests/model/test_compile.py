"""Compiled layers against the plain loop. Most cases stop short of generating code, which takes a minute each."""

import json

import pytest
import torch
import yaml
from support import plain
from support.cases import slow
from support.tracing import compile_without_codegen

from rayft.model import compiling, cross_entropy


def compiled_once(batches):
    """Every step runs compiled code, and none compiles."""
    torch.compiler.set_stance("fail_on_recompile")
    for batch in batches:
        with torch.profiler.profile() as profile:
            yield batch
        has_tokens = any(len(micro_batch.input_ids) > 4 for micro_batch in batch.micro_batches)
        if has_tokens and not batch.info.validation:
            assert "CompiledFunctionBackward" in {event.name for event in profile.events()}


@pytest.fixture
def run(train, tmp_path):
    def run(model, expect_compiled=True, **changes):
        settings = {"compile": True, "micro_batch_tokens": 150, "num_workers": 2, "notices": []} | changes
        wrap_batches = compiled_once if expect_compiled else None
        metrics = train(model=model, wrap_batches=wrap_batches, timeout=280, **settings)
        assert json.loads((tmp_path / "plan.json").read_text())["compile"] == expect_compiled, settings["notices"]
        assert yaml.safe_load((tmp_path / "config.yaml").read_text())["compile"] == expect_compiled
        return metrics

    return run


@pytest.fixture
def graphs_only(monkeypatch):
    monkeypatch.setattr(compiling, "_compile", compile_without_codegen)


@pytest.mark.parametrize(
    ("strategy", "train_type", "checkpointing"), [slow("fsdp", "lora", True), slow("ddp", "full", None)]
)
def test_generated_code_matches_the_plain_loop(
    run, reference, model_dir, tmp_path, strategy, train_type, checkpointing
):
    model = model_dir("qwen2")
    metrics = run(
        model,
        strategy=strategy,
        train_type=train_type,
        gradient_checkpointing=checkpointing,
        val_dataset=tmp_path / "rows.jsonl",
    )
    steps, trained = reference(model, train_type)
    plain.assert_same_steps(metrics, steps)
    plain.assert_same_model(model, tmp_path / "model", trained)


@pytest.mark.parametrize(
    ("family", "train_type", "changes"),
    [
        ("llama", "lora", {"strategy": "ddp", "sequence_parallel_size": 2}),
        slow("gemma3_text", "lora", {"strategy": "zero1", "gradient_checkpointing": True}),
        slow("qwen3", "full", {"strategy": "zero2"}),
        slow("mixtral", "full", {"strategy": "fsdp", "gradient_checkpointing": True}),
    ],
)
def test_every_engine_that_can_compile(run, reference, model_dir, graphs_only, family, train_type, changes):
    model = model_dir(family)
    steps, _ = reference(model, train_type)
    plain.assert_same_steps(run(model, train_type=train_type, **changes), steps)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.chaos
def test_layers_share_their_graphs(run, assert_as_plain_loop, model_dir, monkeypatch, graphs_only, family):
    """With graphs of their own, layers would run into the compiler's limit."""
    monkeypatch.setattr("rayft.model.cpu_products.onednn_is_faster", lambda: True)
    sizes = {"hidden_size": 128, "intermediate_size": 192, "head_dim": 32, "initializer_range": 0.05}
    model = model_dir(family, num_hidden_layers=5, **sizes)
    with torch._dynamo.config.patch(recompile_limit=4, fail_on_recompile_limit_hit=True):
        metrics = run(model, num_workers=1)
    assert_as_plain_loop(model, metrics)


@pytest.mark.chaos
@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "qwen3_5_text"])
def test_soft_caps_sinks_and_mixers(run, assert_as_plain_loop, model_dir, graphs_only, family):
    assert_as_plain_loop(model_dir(family), run(model_dir(family), num_workers=1))


@pytest.mark.chaos
def test_ddp_with_layers_larger_than_its_buckets(run, reference, model_dir, graphs_only):
    """The compiler then cuts each layer into several graphs."""
    model = model_dir(hidden_size=256, intermediate_size=10_000, initializer_range=0.02)
    steps, _ = reference(model, "full")
    plain.assert_same_steps(run(model, train_type="full"), steps)


@pytest.mark.chaos
def test_in_16_bits(run, reference, model_dir, graphs_only):
    metrics = run(model_dir(), torch_dtype="bf16", num_workers=1)
    steps, _ = reference(model_dir())
    for name in ("loss", "grad_norm"):
        assert [line[name] for line in metrics] == pytest.approx([step[name] for step in steps], rel=2e-2)


@pytest.mark.chaos
def test_dropout_draws_as_in_eager_mode(run, model_dir, graphs_only):
    settings = {"lora_dropout": 0.3, "num_workers": 1, "gradient_checkpointing": True, "overwrite_output_dir": True}
    compiled = run(model_dir(), **settings)
    eager = run(model_dir(), expect_compiled=False, compile=False, **settings)
    plain.assert_same_steps(compiled, eager)


def broken_on_one_rank(function):
    if torch.distributed.get_rank():
        raise RuntimeError("no C++ compiler")
    return compile_without_codegen(function)


def does_nothing(function):
    return function


def slightly_wrong(function):
    compiled = compile_without_codegen(function)
    if function is cross_entropy.cross_entropy_to_fuse:
        return compiled
    return lambda hidden, *args, **kwargs: compiled(hidden * 1.01, *args, **kwargs)


@pytest.mark.parametrize(
    ("compiler", "message"),
    [
        slow(broken_on_one_rank, "no C++ compiler"),
        slow(slightly_wrong, "differs from eager"),
        (does_nothing, "left the layer"),
    ],
)
def test_a_compiler_that_fails_the_check_is_not_used(run, reference, model_dir, monkeypatch, compiler, message):
    monkeypatch.setattr(compiling, "_compile", compiler)
    notices = []
    metrics = run(model_dir(), expect_compiled=False, strategy="fsdp", gradient_checkpointing=True, notices=notices)
    assert "not compiled" in notices[-1]
    assert message in notices[-1]
    steps, _ = reference(model_dir())
    plain.assert_same_steps(metrics, steps)


@pytest.mark.parametrize("softcap", [None, 3.0])
@pytest.mark.parametrize("form", [cross_entropy.cross_entropy_in_place, cross_entropy.cross_entropy_to_fuse])
def test_both_forms_of_cross_entropy_match_torch_s(form, softcap):
    torch.manual_seed(0)
    logits = (5 * torch.randn(9, 50)).requires_grad_()
    targets = torch.randint(50, (9,))
    capped = softcap * torch.tanh(logits / softcap) if softcap else logits
    loss = torch.nn.functional.cross_entropy(capped, targets, reduction="sum")
    loss.backward()
    torch.testing.assert_close(form(logits.detach().clone(), targets, softcap), (loss.detach(), logits.grad))
