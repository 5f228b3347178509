"""Compiled layers against the plain loop. Most cases stop short of generating code, which takes a minute each."""

import json

import pytest
import torch
import yaml
from support import plain, ranks, tiny

from rayft.model import compiling, cross_entropy

IN_ORDER = {"shuffle": False, "lr_scheduler_type": "constant", "learning_rate": 1e-3, "global_batch_size": 5}


def compiled_once(shares):
    """Every step runs compiled code, and none compiles."""
    torch.compiler.set_stance("fail_on_recompile")
    for share in shares:
        with torch.profiler.profile() as profile:
            yield share
        has_tokens = any(len(batch.input_ids) > 4 for batch in share.micro_batches)
        if has_tokens and not share.info.validation:
            assert "CompiledFunctionBackward" in {event.name for event in profile.events()}


@pytest.fixture
def run(tmp_path):
    def run(model, wrap_batches=compiled_once, **settings):
        dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.UNEQUAL)
        settings = IN_ORDER | {"compile": True, "micro_batch_tokens": 150, "num_workers": 2, "notices": []} | settings
        metrics = ranks.train(wrap_batches, 280, model=model, dataset=dataset, output_dir=tmp_path, **settings)
        compiled = json.loads((tmp_path / "plan.json").read_text())["compile"]
        assert yaml.safe_load((tmp_path / "config.yaml").read_text())["compile"] == compiled
        assert compiled == (wrap_batches is compiled_once), settings["notices"]
        return metrics

    return run


@pytest.fixture
def graphs_only(monkeypatch):
    monkeypatch.setattr(compiling, "_compile", lambda f: torch.compile(f, dynamic=True, backend="aot_eager"))


def wanted(model, train_type="lora"):
    return plain.train(model, tiny.UNEQUAL, train_type, 5, [1e-3] * 3)


@pytest.mark.parametrize(
    "settings",
    [
        {"strategy": "fsdp", "gradient_checkpointing": True},
        pytest.param({"strategy": "ddp", "train_type": "full"}, marks=pytest.mark.chaos),
    ],
    ids=["fsdp", "ddp"],
)
def test_generated_code_matches_the_plain_loop(run, model_dir, tmp_path, settings):
    model = model_dir("qwen2")
    metrics = run(model, val_dataset=tmp_path / "rows.jsonl", **settings)
    steps, trained = wanted(model, settings.get("train_type", "lora"))
    plain.assert_same_steps(metrics, steps)
    plain.assert_same_model(model, tmp_path / "model", trained)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"strategy": "ddp", "sequence_parallel_size": 2}),
        ("gemma3_text", {"strategy": "zero1", "gradient_checkpointing": True}),
        ("qwen3", {"strategy": "zero2", "train_type": "full"}),
        ("mixtral", {"strategy": "fsdp", "train_type": "full", "gradient_checkpointing": True}),
    ],
)
def test_every_engine_that_can_compile(run, model_dir, graphs_only, family, settings):
    model = model_dir(family)
    plain.assert_same_steps(run(model, **settings), wanted(model, settings.get("train_type", "lora"))[0])


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_layers_share_their_graphs(run, model_dir, monkeypatch, graphs_only, family):
    """With graphs of their own, layers would run into the compiler's limit."""
    monkeypatch.setattr("rayft.model.cpu_products.onednn_is_faster", lambda: True)
    sizes = {"hidden_size": 128, "intermediate_size": 192, "head_dim": 32, "initializer_range": 0.05}
    model = model_dir(family, num_hidden_layers=5, **sizes)
    with torch._dynamo.config.patch(recompile_limit=4, fail_on_recompile_limit_hit=True):
        metrics = run(model, num_workers=1)
    plain.assert_same_steps(metrics, wanted(model)[0])


def test_ddp_with_layers_larger_than_its_buckets(run, model_dir, graphs_only):
    """The compiler then cuts each layer into several graphs."""
    model = model_dir(hidden_size=256, intermediate_size=10_000, initializer_range=0.02)
    plain.assert_same_steps(run(model, train_type="full"), wanted(model, "full")[0])


def test_in_16_bits(run, model_dir, graphs_only):
    metrics = run(model_dir(), torch_dtype="bf16", num_workers=1)
    for name in ("loss", "grad_norm"):
        assert [line[name] for line in metrics] == pytest.approx([s[name] for s in wanted(model_dir())[0]], rel=2e-2)


def test_dropout_draws_as_in_eager_mode(run, model_dir, graphs_only):
    settings = {"lora_dropout": 0.3, "num_workers": 1, "gradient_checkpointing": True, "overwrite_output_dir": True}
    plain.assert_same_steps(run(model_dir(), **settings), run(model_dir(), None, compile=False, **settings))


def broken_on_one_rank(function):
    if torch.distributed.get_rank():
        raise RuntimeError("no C++ compiler")
    return torch.compile(function, dynamic=True, backend="aot_eager")


def slightly_wrong(function):
    compiled = torch.compile(function, dynamic=True, backend="aot_eager")
    if function is cross_entropy.cross_entropy_to_fuse:
        return compiled
    return lambda hidden, *args, **kwargs: compiled(hidden * 1.01, *args, **kwargs)


@pytest.mark.parametrize(
    ("compiler", "message"),
    [(broken_on_one_rank, "no C++ compiler"), (slightly_wrong, "differs from eager"), (lambda f: f, "left the layer")],
)
def test_a_compiler_that_fails_the_check_is_not_used(run, model_dir, monkeypatch, compiler, message):
    monkeypatch.setattr(compiling, "_compile", compiler)
    notices = []
    metrics = run(model_dir(), None, strategy="fsdp", gradient_checkpointing=True, notices=notices)
    assert "not compiled" in notices[-1] and message in notices[-1]
    plain.assert_same_steps(metrics, wanted(model_dir())[0])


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
