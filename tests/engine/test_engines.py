"""Every engine against the plain loop, on loss and gradient norm."""

import time
from functools import cache

import pytest
import torch
from safetensors.torch import load_file
from support import plain, ranks, tiny
from support.cases import STRATEGIES, TRAIN_TYPES, every, slow
from transformers import AutoTokenizer

from rayft.errors import TrainingError
from rayft.plan.memory import LOSS_CHUNK

IN_ORDER = {"shuffle": False, "lr_scheduler_type": "constant", "learning_rate": 1e-3}


@pytest.fixture
def run(tmp_path):
    def run(model, rows, **settings):
        dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
        return ranks.train(
            model=model, dataset=dataset, output_dir=tmp_path, overwrite_output_dir=True, **IN_ORDER | settings
        )

    return run


@cache
def reference(model, train_type):
    return plain.train(model, tiny.UNEQUAL, train_type, batch=5, rates=[1e-3] * 6, weight_decay=0.5)


@every(strategy=STRATEGIES, workers=[2, 3, 1])
@pytest.mark.parametrize("train_type", TRAIN_TYPES)
def test_steps_validation_and_export_match_the_plain_loop(run, model_dir, tmp_path, strategy, train_type, workers):
    model, held_out = model_dir(), tiny.pairs([(5, 50), (30, 2), (1, 1), (8, 8), (2, 70), (3, 3)], seed=1)
    metrics = run(
        model,
        tiny.UNEQUAL,
        val_dataset=tiny.write_jsonl(tmp_path / "validation.jsonl", held_out),
        strategy=strategy,
        train_type=train_type,
        num_workers=workers,
        global_batch_size=5,
        num_train_epochs=2,
        micro_batch_tokens=110,
        weight_decay=0.5,
    )
    wanted, trained = reference(model, train_type)
    plain.assert_same_steps(metrics, wanted)
    assert max(step["grad_norm"] for step in wanted) > 1, "clipping must have been at work"
    assert [line["step"] for line in metrics if "eval_loss" in line] == [3, 6]
    eval_loss = sum(plain.losses(trained, AutoTokenizer.from_pretrained(model), held_out)).item()
    assert metrics[-1]["eval_loss"] == pytest.approx(eval_loss, rel=1e-4)
    plain.assert_same_model(model, tmp_path / "model", trained)
    if train_type == "lora":
        for name, weight in load_file(tmp_path / "model/adapter_model.safetensors").items():
            assert name.startswith("base_model.model.model.layers.")
            assert weight.abs().sum(dim=1).all(), f"a rank's part of {name} is empty"


@every(strategy=STRATEGIES, train_type=["full", "lora"], tied=[True, False], quick=["zero3", "fsdp"])
def test_five_loss_chunks_beside_a_rank_with_none(run, model_dir, tmp_path, strategy, train_type, tied):
    model, rows = model_dir(tie_word_embeddings=tied), tiny.pairs([(3, 4 * LOSS_CHUNK + 20), (4, 4)])
    metrics = run(model, rows, strategy=strategy, train_type=train_type, num_workers=2, global_batch_size=1)
    wanted, trained = plain.train(model, rows, train_type, batch=1, rates=[1e-3] * 2)
    plain.assert_same_steps(metrics, wanted)
    plain.assert_same_model(model, tmp_path / "model", trained)


@every(strategy=STRATEGIES, train_type=["full", "lora"], quick=["ddp", "zero3"])
def test_checkpointing_without_clipping_under_a_schedule(run, model_dir, strategy, train_type):
    settings = {"gradient_checkpointing": True, "max_grad_norm": 0, "lr_scheduler_type": "linear", "max_steps": 4}
    settings |= {"warmup_steps": 2, "global_batch_size": 5, "micro_batch_tokens": 150, "num_workers": 2}
    metrics = run(model_dir(), tiny.UNEQUAL, strategy=strategy, train_type=train_type, **settings)
    rates = [5e-4, 1e-3, 1e-3, 5e-4]
    assert [line["learning_rate"] for line in metrics] == pytest.approx(rates)
    plain.assert_same_steps(metrics, plain.train(model_dir(), tiny.UNEQUAL, train_type, 5, rates, clip=0)[0])


@every(strategy=STRATEGIES, train_type=["lora", "full"], quick=["zero2", "fsdp"])
@pytest.mark.parametrize("dtype", ["bf16", slow("fp16")])
def test_16_bit_gradients_accumulate_in_fp32(run, model_dir, strategy, train_type, dtype):
    """The mean gradient of 64 copies of a row is that row's. Summed in bf16, it is off by a per cent or so."""
    settings = {"strategy": strategy, "train_type": train_type, "torch_dtype": dtype, "num_workers": 2}
    row = tiny.pairs([(6, 15)])
    one, many = (
        run(model_dir(), row * 2 * count, global_batch_size=2 * count, micro_batch_tokens=1, **settings)[0]
        for count in (1, 64)
    )
    # In fp16, each of 64 micro-batches has smaller gradients, and so more of them are subnormal.
    assert many["grad_norm"] == pytest.approx(one["grad_norm"], rel=1e-5 if dtype == "bf16" else 1e-4)
    exact = plain.train(model_dir(), row, train_type, batch=1, rates=[1e-3])[0][0]
    assert one["loss"] != pytest.approx(exact["loss"], rel=1e-6), "this did not run in 16 bits"
    assert one["loss"] == pytest.approx(exact["loss"], rel=2e-2)
    assert one["grad_norm"] == pytest.approx(exact["grad_norm"], rel=2e-2)


@every(strategy=STRATEGIES, quick=["ddp", "zero2", "fsdp"])
def test_bf16_updates_reach_fp32_masters(run, model_dir, tmp_path, strategy):
    """Next to a weight of 1, a step of 1e-3 rounds to nothing in bf16. Twelve of them must add up all the same."""
    settings = {"train_type": "full", "torch_dtype": "bf16", "num_workers": 2, "max_steps": 12}
    run(model_dir(), tiny.UNEQUAL[:2], strategy=strategy, **settings)
    norm = load_file(tmp_path / "model/model.safetensors")["model.norm.weight"]
    assert norm.dtype == torch.bfloat16
    assert (norm != 1).float().mean() > 0.5


@pytest.mark.parametrize(("workers", "micro_batch_tokens"), [(1, 10_000), (1, 120), (2, 120), (2, 1)])
def test_the_split_of_a_step_does_not_weight_its_rows(run, model_dir, workers, micro_batch_tokens):
    rows = tiny.UNEQUAL[:8]
    metrics = run(model_dir(), rows, num_workers=workers, micro_batch_tokens=micro_batch_tokens, train_type="full")
    plain.assert_same_steps(metrics, plain.train(model_dir(), rows, "full", batch=8, rates=[1e-3])[0])


@every(count=[1, 5, 7], packing=[False, True])
def test_ranks_agree_on_every_step_however_few_the_rows(run, model_dir, count, packing):
    rows = [*tiny.pairs([(9, 9)] * count), "not JSON"]
    settings = {"packing": packing, "max_length": 64, "global_batch_size": 2, "max_rejected_ratio": 1}
    metrics = run(model_dir(), rows, strategy="zero3", num_workers=2, **settings)
    size = 3 if packing else 2
    assert [line["examples"] for line in metrics] == [min(size, count - start) for start in range(0, count, size)]


def test_slow_tokenizing_never_waits_inside_a_collective(run, model_dir):
    """Tokenizing everything takes twice the group's time limit."""

    def slowly(batches):
        for batch in batches:
            time.sleep(0.5)
            yield batch

    metrics = run(model_dir(), tiny.UNEQUAL, wrap_batches=slowly, timeout=3, num_workers=2, global_batch_size=1)
    assert len(metrics) == 12
    assert all(line["data_wait_seconds"] >= 0.5 for line in metrics)


@every(strategy=STRATEGIES, quick=["ddp", "zero2"])
def test_a_diverging_run_stops_and_saves_nothing(run, model_dir, tmp_path, strategy):
    with pytest.raises(TrainingError, match="Lower --learning_rate"):
        run(model_dir(), tiny.UNEQUAL, strategy=strategy, learning_rate=1e30, max_steps=5, num_workers=2)
    assert not list(tmp_path.glob("model*"))
