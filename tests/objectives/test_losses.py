"""Every objective against the plain loop, on loss, gradient norm and metrics."""

import json
import math

import pytest
import torch
from support import objective_runs, plain, plain_objectives, pretend, ranks, resuming, tiny
from support.cases import STRATEGIES, TRAIN_TYPES, combinations, every, slow
from support.objective_runs import OBJECTIVES, ROWS
from support.rounding import save_rounded
from transformers import AutoTokenizer

from rayft.plan.accelerators import Hardware, by_name
from rayft.plan.memory import DIVERGENCE_CHUNK, LOSS_CHUNK

QUICK = [
    ("dpo", "zero3", "lora"),
    ("dpo", "fsdp", "full"),
    ("dpo", "zero1", "full"),
    ("orpo", "zero2", "lora"),
    ("simpo", "ddp", "full"),
    ("kto", "fsdp", "lora"),
    ("distill", "zero3", "full"),
]


@pytest.mark.parametrize(
    ("objective", "strategy", "train_type"), combinations(OBJECTIVES, STRATEGIES, TRAIN_TYPES, quick=QUICK)
)
def test_steps_validation_and_result_on_every_engine(
    settings_for, plain_run, tmp_path, objective, strategy, train_type
):
    held_out = ROWS[objective][1:6]
    settings = settings_for(objective, strategy=strategy, train_type=train_type, num_workers=3, micro_batch_tokens=90)
    metrics = ranks.train(**settings, val_dataset=tiny.write_jsonl(tmp_path / "held_out.jsonl", held_out))
    wanted, trained = plain_run(settings)
    objective_runs.assert_same_steps(metrics, wanted)
    plain.assert_same_model(settings["model"], tmp_path / "out/model", trained)

    other = plain.load(settings.get("teacher_model", settings["model"]))
    tokenizer = AutoTokenizer.from_pretrained(settings["model"])
    figures = plain_objectives.evaluate(trained, other, tokenizer, held_out, objective)
    objective_runs.assert_same_figures(metrics[-1], figures, prefix="eval_")


@pytest.mark.parametrize(
    ("objective", "settings"),
    [
        ("dpo", {"loss_type": "hinge", "beta": 0.5}),
        ("dpo", {"loss_type": "ipo"}),
        ("dpo", {"label_smoothing": 0.2, "sft_weight": 0.7, "num_workers": 2}),
        ("orpo", {"beta": 1.5, "sft_weight": 0.3}),
        ("simpo", {"beta": 3, "simpo_gamma": 0.4, "label_smoothing": 0.1, "sft_weight": 1}),
        ("kto", {"desirable_weight": 0.6, "undesirable_weight": 2, "sft_weight": 0.5, "beta": 0.3}),
        ("distill", {"beta": 1, "sft_weight": 0.5}),
        ("distill", {"beta": 0.3, "distill_temperature": 2}),
    ],
    ids=str,
)
def test_each_setting_of_a_loss(compare, objective, settings):
    compare(objective, micro_batch_tokens=120, **settings)


@pytest.mark.parametrize(
    ("objective", "strategy", "train_type"),
    combinations(
        OBJECTIVES,
        ["ddp", "zero3", "fsdp"],
        TRAIN_TYPES,
        quick=[("dpo", "zero3", "full"), ("kto", "ddp", "lora"), ("distill", "fsdp", "lora")],
    ),
)
def test_with_sequence_parallelism(compare, objective, strategy, train_type):
    metrics = compare(objective, strategy=strategy, train_type=train_type, num_workers=2, sequence_parallel_size=2)
    if "chosen" in ROWS[objective][0]:
        assert metrics[0]["computed_tokens"] <= metrics[0]["tokens"] - sum(
            len(row["prompt"]) for row in ROWS["dpo"][:5]
        )


@pytest.mark.parametrize(
    ("objective", "first", "train_type"),
    combinations(OBJECTIVES, STRATEGIES, TRAIN_TYPES, quick=[("dpo", "zero3", "full"), ("kto", "ddp", "lora")]),
)
def test_a_resume_on_another_layout(settings_for, plain_run, objective, first, train_type):
    settings = settings_for(objective, train_type=train_type, max_steps=4)
    metrics = resuming.train_in_two_parts(first, resuming.next_of(first, STRATEGIES), **settings)
    objective_runs.assert_same_steps(metrics, plain_run(settings)[0])


@pytest.mark.parametrize(
    ("objective", "strategy"), combinations(OBJECTIVES, STRATEGIES, quick=[("dpo", "fsdp"), ("distill", "zero3")])
)
def test_qlora_against_a_plain_loop_on_the_rounded_weights(
    settings_for, plain_run, model_dir, tmp_path, objective, strategy
):
    model = model_dir(hidden_size=64, intermediate_size=128, head_dim=16)
    folder = save_rounded(model, tmp_path / "rounded", bits=4)
    settings = settings_for(objective, model=model, strategy=strategy, quant_bits=4, num_workers=2)
    metrics = ranks.train(**settings, val_dataset=settings["dataset"])
    objective_runs.assert_same_steps(metrics, plain_run(settings, model=folder)[0])
    scores = ranks.evaluate(model=settings["output_dir"])
    assert scores["loss"] == pytest.approx(metrics[-1]["eval_loss"], rel=1e-4)


@pytest.mark.parametrize(
    ("objective", "strategy", "train_type"),
    combinations(["dpo", "distill"], STRATEGIES[1:], TRAIN_TYPES, quick=[("dpo", "zero3", "full")]),
)
def test_with_offload_and_gradient_checkpointing(compare, objective, strategy, train_type):
    settings = {"offload": True, "gradient_checkpointing": True, "num_workers": 2}
    compare(objective, strategy=strategy, train_type=train_type, **settings)


@every(objective=["dpo", "distill"], train_type=TRAIN_TYPES)
def test_answers_of_several_chunks_with_capped_logits(compare, model_dir, objective, train_type):
    rows = tiny.pairs([(4, 2 * DIVERGENCE_CHUNK + 9), (9, 3)])
    if objective == "dpo":
        rows = plain_objectives.preference_rows([(4, LOSS_CHUNK + 9, 20), (9, 3, 40)])
    compare(objective, rows, model=model_dir("gemma2"), train_type=train_type, max_steps=2)


@pytest.mark.parametrize("objective", ["dpo", "distill", slow("kto")])
def test_in_two_lanes(compare, monkeypatch, objective):
    monkeypatch.setattr("rayft.trainer.worker.threads_divide_evenly", lambda: True)
    make_rows = {"dpo": plain_objectives.preference_rows, "kto": plain_objectives.labelled_rows}
    rows = (
        tiny.pairs([(40, 30)] * 4) if objective == "distill" else make_rows[objective]([(40, 30, 29), (40, 30, 1)] * 2)
    )
    compare(objective, rows, global_batch_size=4)


@pytest.mark.parametrize("strategy", ["zero3", slow("fsdp"), slow("ddp")])
@pytest.mark.parametrize("family", ["bloom", slow("lfm2")])
def test_pairs_in_a_model_that_cannot_share_their_prompt(compare, model_dir, family, strategy):
    metrics = compare("dpo", model=model_dir(family), strategy=strategy, num_workers=3)
    assert metrics[0]["computed_tokens"] == metrics[0]["tokens"]


@pytest.mark.parametrize("objective", ["dpo", slow("kto"), slow("distill")])
@pytest.mark.skipif(torch.cuda.is_available(), reason="torch has room for only one kind of device")
def test_on_a_device_the_waits_do_not_grow_with_the_micro_batches(settings_for, tmp_path, objective):
    def last_step(batch):
        settings = settings_for(objective, ROWS[objective][3:6:2] * (batch // 2), output_dir=tmp_path / str(batch))
        settings |= {"global_batch_size": batch, "max_length": 40, "micro_batch_tokens": 40, "compile": False}
        hardware = Hardware(by_name("A100-80G"), 2)
        return ranks.train(**settings, device=pretend.NAME, hardware=hardware, strategy="fsdp")[-1]

    few = last_step(2)
    assert few["waits"] and math.isfinite(few["loss"])
    assert last_step(6)["waits"] == few["waits"]


@pytest.mark.parametrize("batch", [3, 5, 1])
def test_the_reference_point_of_kto_is_of_the_whole_step(compare, batch):
    """Each micro-batch has one row. A step of one row has no other answer, and its reference point is 0."""
    metrics = compare("kto", global_batch_size=batch, micro_batch_tokens=1, num_workers=2, max_steps=4)
    assert any(line["kl"] > 0.01 for line in metrics) == (batch > 1)


@pytest.mark.parametrize(("student", "teacher"), [(261, 320), (320, 261)])
def test_distillation_between_two_paddings_of_one_vocabulary(compare, model_dir, student, teacher):
    teacher_model = objective_runs.teacher_of(model_dir, vocab_size=teacher)
    compare("distill", model=model_dir(vocab_size=student), teacher_model=teacher_model, beta=0.5)


@pytest.mark.parametrize("family", ["bloom", slow("lfm2"), "granite"])
def test_a_teacher_of_another_kind(compare, model_dir, family):
    compare("distill", teacher_model=model_dir(family), strategy="fsdp", num_workers=2)


def test_distillation_learns_exactly_the_positions_of_supervised_training(settings_for, tmp_path):
    chat = [{"role": role, "content": role * 3} for role in ("system", "user", "assistant", "user", "assistant")]
    rows = [{"messages": chat}, {"messages": [*chat[:2], chat[2] | {"weight": 0}, *chat[3:]]}, {"text": "raw text"}]
    settings = settings_for("distill", rows, max_steps=1, sft_weight=1)
    [distilled] = ranks.train(**settings | {"teacher_model": settings["model"]})
    [supervised] = ranks.train(model=settings["model"], dataset=settings["dataset"], output_dir=tmp_path / "sft")
    # Its own teacher adds nothing, so only the supervised term is left.
    for name in ("label_tokens", "loss", "grad_norm"):
        assert distilled[name] == pytest.approx(supervised[name], rel=1e-4)


def test_distillation_obeys_the_weights_of_rows(settings_for, tmp_path):
    def loss(weight):
        rows = [row | {"weight": weight} for row in ROWS["distill"]]
        return ranks.train(**settings_for("distill", rows, max_steps=1, output_dir=tmp_path / str(weight)))[0]["loss"]

    assert loss(3) == pytest.approx(3 * loss(1), rel=1e-5)


@pytest.mark.chaos
@pytest.mark.parametrize("objective", ["dpo", "distill"])
def test_compiled(compare, tmp_path, objective):
    compare(objective, compile=True, timeout=600)
    assert json.loads((tmp_path / "out/plan.json").read_text())["compile"]
