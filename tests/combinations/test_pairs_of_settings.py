"""Every pair of values of the main settings equals the plain loop, or is refused by name before the weights load.

`make test` runs a few of the cases, and `make chaos` the others. Its seed chooses how the pairs are put together.
"""

import json
import os
import random
from itertools import product

import pytest
import torch
from support import objective_runs, pairwise, plain, plain_cases, ranks, tiny, vlms
from support.cases import STRATEGIES, slow
from support.resuming import IN_ORDER, stop_after
from support.rounding import save_rounded
from support.tracing import compile_without_codegen

from rayft import InputError
from rayft.config.objectives import OBJECTIVES
from rayft.model import compiling

SEED = int(os.environ.get("CHAOS_SEED", 0))
QUICK_CASES = 3
ADAPTERS = {
    "lora": {},
    "full": {"train_type": "full"},
    "rslora": {"use_rslora": True},
    "dora": {"use_dora": True},
    "saved": {"modules_to_save": ["lm_head"]},
    "continued": {},
    "4bit": {"quant_bits": 4},
    "8bit": {"quant_bits": 8},
}
# The first value of an axis is the cheapest to run.
AXES = {
    "objective": list(OBJECTIVES),
    "strategy": STRATEGIES,
    "adapter": list(ADAPTERS),
    "optim": ["adamw", "adamw_8bit", "adafactor", "muon"],
    "compile": [False, True],
    "split": [False, True],
    "share": [False, True],
    "weights": [False, True],
    "images": ["none", "frozen", "trained"],
    "resume": [False, True],
}


def pairs(**names_by_axis):
    values = [[(axis, name) for name in names] for axis, names in names_by_axis.items()]
    return [frozenset(pair) for pair in product(*values)]


REFUSED = {
    **dict.fromkeys(
        pairs(optim=AXES["optim"][1:], strategy=["zero1", "zero2", "zero3"]),
        "optim {optim} needs each parameter whole, and {strategy} flattens",
    ),
    **dict.fromkeys(pairs(objective=["dpo", "orpo", "simpo", "kto"], weights=[True]), "unsupported weight"),
}
# These run, but in eager mode.
NOT_COMPILED = [*pairs(compile=[True], strategy=["zero3"]), *pairs(compile=[True], adapter=["4bit", "8bit"])]
# This runs without sharing, since a trained copy of the output layer needs whole logits.
NOT_SHARED = pairs(share=[True], adapter=["saved"])
# Under sequence parallelism, only the sides of a preference pair share.
[SPLIT_AND_SHARED] = pairs(split=[True], share=[True])
# Such a pair would hide the other pairs of its case, so it gets a case of its own.
APART = {*REFUSED, *NOT_COMPILED, *NOT_SHARED, SPLIT_AND_SHARED}


def own_case(pair):
    return pairwise.case_with(pair, AXES, APART, wanted=set(), rng=random.Random(SEED))


TRAINING_CASES = [
    *pairwise.covering_cases(AXES, APART, SEED),
    *map(own_case, [*NOT_COMPILED, *NOT_SHARED]),
    own_case(SPLIT_AND_SHARED) | {"objective": "dpo"},
]
REFUSED_CASES = [(own_case(pair), message) for pair, message in REFUSED.items()]
QUICK = [case for case in TRAINING_CASES if not case["compile"]][:QUICK_CASES]

# Steps of five and two, so that a rank has only a filler. The second step has no image.
INTRODUCTION = "Look well before you answer. "
PROMPTS = [
    ("<image>what is this?", [0], 0.25),
    ("<image>and what else?", [0], 1),
    ("<image>what is this?", [1], 3),
    ("compare <image> with <image>, please", [2, 3], 1),
    ("a long question " * 3, [], 0.5),
    ("one", [], 2),
    ("one and two", [], 1),
]


def name_of(case):
    return "-".join(axis if value is True else value for axis, value in case.items() if value not in (False, "none"))


def rows_for(case):
    rows = []
    for number, (question, pictures, weight) in enumerate(PROMPTS):
        prompt = INTRODUCTION + question
        answer = "good " * (number % 4) + f"answer {number}"
        if case["objective"] in ("sft", "distill"):
            row = {"prompt": prompt, "answer": answer}
        elif case["objective"] == "kto":
            row = {"prompt": prompt, "completion": answer, "label": number % 3 > 0}
        else:
            row = {"prompt": prompt, "chosen": answer, "rejected": "bad" * (1 + number % 3)}
        if case["images"] == "none":
            row["prompt"] = prompt.replace("<image>", "a picture")
        else:
            row["images"] = [f"{picture}.png" for picture in pictures]
        if case["weights"]:
            row["weight"] = weight
        rows.append(row)
    return rows


def save_trained_adapter(base, folder, with_vision):
    model = plain_cases.with_new_adapter(plain.load(base), with_vision, r=4)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.02 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def settings_for(model_dir, vlm, tmp_path):
    def settings_for(case):
        has_images = case["images"] != "none"
        vlms.write_pictures(tmp_path, [(16, 16), (16, 16), (32, 12), (10, 30)])
        settings = IN_ORDER | ADAPTERS[case["adapter"]]
        settings |= {name: case[name] for name in ("objective", "strategy", "optim", "compile")}
        settings |= {
            "model": vlm() if has_images else model_dir(),
            "dataset": tiny.write_jsonl(tmp_path / "rows.jsonl", rows_for(case)),
            "output_dir": tmp_path / "out",
            "max_steps": 4,
            "max_length": 256,
            # bitsandbytes keeps 32 bits for fewer than 4,096 values.
            "lora_rank": 128 if case["optim"] == "adamw_8bit" else 8,
            "num_workers": 2,
            "sequence_parallel_size": 2 if case["split"] else 1,
            "share_prefixes": case["share"],
        }
        if case["images"] == "trained":
            settings |= {"train_projector": True, "train_vision_tower": True}
        if case["objective"] == "distill":
            settings["teacher_model"] = vlm(seed=1) if has_images else objective_runs.teacher_of(model_dir)
        if case["adapter"] == "continued":
            with_vision = case["images"] == "trained"
            settings["adapter"] = save_trained_adapter(settings["model"], tmp_path / "adapter", with_vision)
        return settings

    return settings_for


def test_the_cases_hold_every_pair():
    cases = [*TRAINING_CASES, *(case for case, _ in REFUSED_CASES)]
    assert set().union(*map(pairwise.pairs_in, cases)) == set(pairwise.all_pairs(AXES))
    assert not any(pairwise.pairs_in(case) & REFUSED.keys() for case in TRAINING_CASES)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("case", [case if case in QUICK else slow(case) for case in TRAINING_CASES], ids=name_of)
def test_a_case_equals_the_plain_loop(settings_for, tmp_path, monkeypatch, case):
    # Generating code would take a minute in each case. tests/model/test_compile.py does that.
    monkeypatch.setattr(compiling, "_compile", compile_without_codegen)
    settings = settings_for(case)
    notices = []
    first_steps = []
    if case["resume"]:
        # The first two steps are taken on another layout.
        before = {"strategy": "fsdp" if case["strategy"] == "ddp" else "ddp", "compile": False}
        first_steps = ranks.train(**settings | before, commands=stop_after(2))
        assert len(first_steps) == 2
    metrics = ranks.train(**settings, notices=notices, timeout=800)
    # A line has its time, so a step that was taken again would differ.
    assert metrics[: len(first_steps)] == first_steps

    plan = json.loads((tmp_path / "out/plan.json").read_text())
    assert plan["strategy"] == case["strategy"], notices
    assert plan["sequence_parallel_size"] == settings["sequence_parallel_size"], notices
    assert plan["compile"] == (case["compile"] and pairwise.pairs_in(case).isdisjoint(NOT_COMPILED)), notices
    has_shared = metrics[2]["computed_tokens"] < metrics[2]["tokens"]
    assert has_shared == (case["share"] and pairwise.pairs_in(case).isdisjoint(NOT_SHARED))

    if "quant_bits" in settings:
        settings["model"] = save_rounded(settings["model"], tmp_path / "rounded", settings["quant_bits"])
    # So that torch's Muon stays in float32.
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    image_folder = None if case["images"] == "none" else tmp_path
    plain.assert_same_steps(metrics, plain_cases.train(settings, rows_for(case), image_folder))


@pytest.mark.parametrize(("case", "message"), REFUSED_CASES, ids=[name_of(case) for case, _ in REFUSED_CASES])
def test_a_case_is_refused_by_name_before_any_worker_starts(settings_for, case, message):
    with pytest.raises(InputError, match=message.format(**case)):
        ranks.planned_job(**settings_for(case))
