"""Preference data in each shape gives the tokens that supervised training would give each side."""

import json
import random

import numpy as np
import pytest
from support import files, ranks, templates, tiny

from rayft import Config, InputError
from rayft.data import blocks
from rayft.data.preferences import mismatched
from rayft.data.startup import open_data


def turn(role, content):
    return {"role": role, "content": content}


def sharegpt(message):
    return {"from": {"user": "human", "assistant": "gpt"}.get(message["role"], "system"), "value": message["content"]}


SYSTEM = turn("system", "Be brief.")
HISTORY = [turn("user", "Hello."), turn("assistant", "Hi.")]
ASK = turn("user", "When?")
GOOD = turn("assistant", "At six.")
BAD = turn("assistant", "No idea.")
PROMPT = [SYSTEM, *HISTORY, ASK]
TEXTS = {"chosen": "At six.", "rejected": "No idea."}
TRANSCRIPT = "\n\nHuman: Hello.\n\nAssistant: Hi.\n\nHuman: When?\n\nAssistant:"
WITH_SYSTEM = {"system": "Be brief."}
SHAPES = {
    "texts": {"prompt": PROMPT, **TEXTS},
    "messages": {"prompt": PROMPT, "chosen": [GOOD], "rejected": [BAD]},
    "typed parts": {"prompt": PROMPT, **{side: [{"type": "text", "text": text}] for side, text in TEXTS.items()}},
    "parts in messages": {
        "prompt": PROMPT,
        **{side: [turn("assistant", [{"type": "text", "text": text}])] for side, text in TEXTS.items()},
    },
    "whole": {"chosen": [*PROMPT, GOOD], "rejected": [*PROMPT, BAD]},
    "whole with copies": {
        "prompt": "Hello.",
        "chosen": [*PROMPT, GOOD],
        "rejected": [*PROMPT, BAD],
        "messages": [*PROMPT, GOOD],
        "score_chosen": 8.0,
    },
    "sharegpt": {"conversations": list(map(sharegpt, PROMPT)), "chosen": sharegpt(GOOD), "rejected": sharegpt(BAD)},
    "alpaca": {"instruction": "When?", "input": "", "history": [["Hello.", "Hi."]], **WITH_SYSTEM, **TEXTS},
    "swift response": {"messages": [*PROMPT, GOOD], "rejected_response": "No idea."},
    "swift messages": {"messages": [*PROMPT, GOOD], "rejected_messages": [*PROMPT, BAD]},
    "swift query": {"query": PROMPT, "response": "At six.", "rejected_response": "No idea."},
    "swift in a joined table": {"messages": [*PROMPT, GOOD], "chosen": None, "rejected_response": "No idea."},
    "openai": {"input": {"messages": PROMPT, "tools": []}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
    "transcripts": {side: f"{TRANSCRIPT} {text}" for side, text in TEXTS.items()} | WITH_SYSTEM,
    "transcript as prompt": {"prompt": TRANSCRIPT, "chosen": " At six.", "rejected": " No idea.", **WITH_SYSTEM},
    "json in cells": {"Prompt": json.dumps(PROMPT), "Chosen": json.dumps([GOOD]), "Rejected": json.dumps([BAD])},
}


@pytest.fixture
def read(model_dir, tmp_path):
    def read(rows, objective="dpo", **settings):
        settings.setdefault("dataset", tiny.write_jsonl(tmp_path / "rows.jsonl", rows))
        return open_data(Config(**{"model": model_dir(), "objective": objective} | settings))

    return read


def rows_of(data):
    return data.samples[0].rows


def tokens(row):
    sequences = [sequence for example in row.examples for sequence in example.sequences]
    return [(sequence.input_ids.tolist(), sequence.loss_mask.tolist()) for sequence in sequences]


def as_supervised(read, chats, **settings):
    rows = rows_of(read([{"messages": chat} for chat in chats], "sft", mask_history=True, **settings))
    return [sequence for row in rows for sequence in tokens(row)]


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_of_a_pair(read, shape):
    data = read([SHAPES[shape], SHAPES["whole"]])
    row, whole = rows_of(data)
    assert row.reject is None
    assert len(row.examples) == 1
    assert row.content_hash == whole.content_hash
    assert data.warnings == []
    assert tokens(row) == as_supervised(read, [[*PROMPT, GOOD], [*PROMPT, BAD]])


@pytest.mark.parametrize("name", ["llama3", "qwen3", "gemma3", "gptoss"])
def test_each_side_has_one_begin_and_one_end_as_in_supervised_training(read, tmp_path, name):
    model = tiny.save_model(tmp_path / "model", "llama", vocab_size=len(templates.tokenizer(name)))
    templates.tokenizer(name).save_pretrained(model)
    [row] = rows_of(read([SHAPES["messages"]], model=model))
    assert tokens(row) == as_supervised(read, [[*PROMPT, GOOD], [*PROMPT, BAD]], model=model)


def test_columns_of_other_names_in_a_table(read, tmp_path):
    path = files.write(tmp_path / "rows.csv", b"Q;Better;Worse\nWhen?;At six.;No idea.\n")
    [row] = rows_of(read([], dataset=path, columns={"Q": "prompt", "Better": "chosen", "Worse": "rejected"}))
    assert tokens(row) == as_supervised(read, [[ASK, GOOD], [ASK, BAD]])


def test_every_answer_after_the_sides_part_is_learned(read):
    longer = [*HISTORY, ASK, GOOD, turn("user", "Sure?"), turn("assistant", "Yes.")]
    [row] = rows_of(read([{"chosen": longer, "rejected": [*HISTORY, ASK, BAD]}]))
    learned = [tiny.tokenizer().decode(ids[mask]) for ids, mask, _ in row.examples[0].sequences]
    assert learned == ["At six.<|im_end|>Yes.<|im_end|>", "No idea.<|im_end|>"]


def test_raw_completions_are_joined_without_the_template(read):
    [row] = rows_of(read([{"prompt": "The sky is", "chosen": " blue.", "rejected": " green."}], raw_completions=True))
    texts = [tiny.tokenizer().decode(ids) for ids, _ in tokens(row)]
    assert texts == ["The sky is blue.<|endoftext|>", "The sky is green.<|endoftext|>"]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"prompt": "q", "chosen": "same", "rejected": "same "}, "identical answers"),
        ({"prompt": "q", "chosen": "same", "rejected": "same<|im_end|>"}, "identical answers"),
        ({"prompt": "q", "chosen": "a", "rejected": ""}, "no answer"),
        ({"prompt": "q", "chosen": None, "rejected": "b"}, "no answer"),
        ({"prompt": "q", "chosen": "a", "rejected": None}, "no answer"),
        ({"prompt": "", "chosen": "a", "rejected": "b"}, "no prompt"),
        ({"chosen": "a", "rejected": "b"}, "no prompt"),
        ({"prompt": [ASK, GOOD], "chosen": "a", "rejected": "b"}, "no prompt"),
        ({"question": "q", "answer": "gold", "chosen": None, "rejected": "b"}, "no answer"),
        ({"prompt": "q", "chosen": {"title": "t", "content": "a"}, "rejected": "b"}, "not text"),
        ({"chosen": [ASK, GOOD], "rejected": [turn("user", "Where?"), BAD]}, "different prompts"),
        ({"chosen": [ASK, GOOD], "rejected": [ASK, GOOD, ASK, BAD]}, "different prompts"),
        ({"prompt": "q", "chosen": "a", "rejected": "b" * 200}, "too long"),
        ({"prompt": "q", "chosen": "a", "rejected": "b", "weight": 2}, "unsupported weight"),
        ({"prompt": "q", "chosen": [GOOD | {"weight": 2}], "rejected": "b"}, "unsupported weight"),
        ({"prompt": "q", "chosen": str([GOOD]), "rejected": str([BAD])}, "broken JSON"),
        ({"prompt": [ASK, "stray text"], "chosen": "a", "rejected": "b"}, "malformed messages"),
        ({"prompt": "q", "chosen": ["a", "b"], "rejected": "c"}, "not text"),
        ({"prompt": "q", "chosen": "a", "rejected": "b", "images": ["x.png"]}, "has image"),
    ],
)
def test_a_pair_is_rejected_whole(read, row, reason):
    [got] = rows_of(read([row], max_length=100))
    assert (got.reject.reason, got.examples) == (reason, [])


@pytest.mark.parametrize("strategy", ["left", "right", "proportional"])
def test_a_cut_leaves_both_sides_one_prompt_and_an_answer_or_rejects_both(read, strategy):
    rng = random.Random(0)
    rows = [
        {name: letter * rng.randint(1, 70) for name, letter in (("prompt", "q"), ("chosen", "a"), ("rejected", "b"))}
        for _ in range(200)
    ]
    got = rows_of(read(rows, max_length=64, truncation_strategy=strategy))
    assert {row.reject.reason for row in got if row.reject} <= {"too long"}
    assert any(row.truncated and row.examples for row in got)
    for chosen, rejected in (row.examples[0].sequences for row in got if row.examples):
        assert max(len(chosen.input_ids), len(rejected.input_ids)) <= 64
        assert chosen.loss_mask.any() and rejected.loss_mask.any()
        start = chosen.loss_mask.argmax()
        assert start == rejected.loss_mask.argmax() > 0
        assert np.array_equal(chosen.input_ids[:start], rejected.input_ids[:start])


@pytest.mark.parametrize(
    "rows",
    [
        [{"prompt": PROMPT, "completion": [GOOD], "label": True}, {"prompt": PROMPT, "completion": [BAD], "label": 0}],
        [{"messages": [*PROMPT, GOOD], "label": "Yes"}, {"messages": [*PROMPT, BAD], "label": "no"}],
        [{"messages": [*PROMPT, answer], "kto_tag": answer is GOOD, "label": 0} for answer in (GOOD, BAD)],
        [SHAPES["sharegpt"]],
        [{"prompt": "When?", "completion": [*PROMPT, answer], "label": answer is GOOD} for answer in (GOOD, BAD)],
        [
            {"prompt": TRANSCRIPT, "completion": f" {text}", "label": side, **WITH_SYSTEM}
            for side, text in TEXTS.items()
        ],
        [
            {"prompt": json.dumps(PROMPT), "completion": json.dumps([answer]), "label": answer is GOOD, "rejected": ""}
            for answer in (GOOD, BAD)
        ],
    ],
)
def test_good_and_bad_answers_also_through_the_actors_tables(read, rows):
    got = blocks.table_to_rows(blocks.rows_to_table(rows_of(read(rows, "kto"))))
    assert [example.is_good for row in got for example in row.examples] == [True, False]
    assert [side for row in got for side in tokens(row)] == as_supervised(read, [[*PROMPT, GOOD], [*PROMPT, BAD]])


@pytest.mark.parametrize("count", [2, 3, 5])
def test_a_kto_row_is_never_its_own_mismatch(read, count):
    rows = [{"prompt": "q" * 3 * number + "?", "completion": str(number) * 12, "label": 1} for number in range(count)]
    examples = read(rows, "kto").samples[0].examples
    mismatches = mismatched(examples, list(range(count)), max_length=40)
    assert len(mismatches) == count
    for number, example in enumerate(mismatches):
        [(ids, mask, _)] = example.sequences
        assert len(ids) <= 40
        assert tiny.tokenizer().decode(ids[~mask]).count("q") == 3 * number
        assert tiny.tokenizer().decode(ids[mask])[0] == str((number - 1) % count)
    assert mismatched(examples[:1], [0], max_length=40) == ()


def test_under_kto_the_two_answers_of_a_pair_are_no_mismatch_for_each_other(model_dir, tmp_path):
    rows = [{"prompt": f"q{number}", "chosen": f"good {number}", "rejected": f"bad {number}"} for number in range(3)]
    [step] = ranks.steps(
        model=model_dir(), dataset=tiny.write_jsonl(tmp_path / "rows.jsonl", rows), objective="kto", beta=0.1
    )
    texts = [tiny.tokenizer().decode(example.sequences[0].input_ids) for example in step.mismatches]
    assert [len(set(filter(str.isdigit, text))) for text in texts] == [2] * 6


@pytest.mark.parametrize(
    "text",
    ['{"type": "text", "value": "x"}', '{"role": "engineer", "content": "x"}', "Human: Hi.\n\nAssistant: Hello."],
)
def test_an_answer_that_looks_like_structure_stays_text(read, text):
    [row] = rows_of(read([{"prompt": "When?", "chosen": text, "rejected": "No idea."}]))
    assert tokens(row) == as_supervised(read, [[ASK, turn("assistant", text)], [ASK, BAD]])


def test_a_rejected_answer_of_several_turns_replaces_the_whole_round(read):
    def round_with(name):
        return [turn("assistant", f"Call {name}."), turn("tool", "6"), turn("assistant", f"By {name}.")]

    [row] = rows_of(
        read([{"messages": [ASK, *round_with("a")], "rejected_response": round_with("b")}], mask_history=True)
    )
    learned = [tiny.tokenizer().decode(ids[mask]) for ids, mask, _ in row.examples[0].sequences]
    assert learned == [f"Call {name}.<|im_end|>By {name}.<|im_end|>" for name in "ab"]


@pytest.mark.parametrize(
    ("objective", "row", "advice"),
    [
        ("sft", {"prompt": "q", **TEXTS}, "--objective dpo"),
        ("sft", {"chosen": [ASK, GOOD], "rejected": [ASK, BAD]}, '"chosen": "messages"'),
        ("sft", SHAPES["openai"], "--objective dpo"),
        ("dpo", {"question": "q", "answer": "a"}, "--objective sft"),
        ("orpo", {"prompt": "q", "completion": "a", "label": True}, "--objective kto"),
        ("kto", {"question": "q", "answer": "a"}, "--objective sft"),
        ("kto", {"question": "q", "answer": "a", "label": "maybe"}, "true or false"),
    ],
)
def test_data_for_another_objective_gets_advice(model_dir, tmp_path, objective, row, advice):
    dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", [row])
    with pytest.raises(InputError, match=advice):
        ranks.train(model=model_dir(), dataset=dataset, output_dir=tmp_path / "out", objective=objective)


def test_warnings_about_unused_feedback_and_its_balance(read):
    assert "--objective dpo" in read([SHAPES["swift response"]], "sft").warnings[0]
    labelled = [{"question": "q", "answer": "a", "label": number < 2} for number in range(10)]
    assert "--objective kto" in read(labelled, "sft").warnings[0]
    assert "--desirable_weight 4" in read(labelled, "kto").warnings[0]
    assert read(labelled, "kto", desirable_weight=4).warnings == []
    assert "history is not used" in read([SHAPES["whole"] | {"history": [["Other", "words"]]}]).warnings[0]
    assert "chosen_reasoning is not" in read([SHAPES["whole"] | {"chosen_reasoning": "Hm."}]).warnings[0]
    assert "prompt is not used" in read([SHAPES["whole"] | {"prompt": "Another question"}]).warnings[0]


def pair_of_ids(chosen_prompt, rejected_prompt):
    row = {}
    for side, prompt, answer in (("chosen", chosen_prompt, [7, 8]), ("rejected", rejected_prompt, [9])):
        row[f"{side}_input_ids"] = prompt + answer
        row[f"{side}_labels"] = [-100] * len(prompt) + answer
        row[f"{side}_attention_mask"] = [int(token != 0) for token in prompt + answer]
    return row


def test_a_pair_of_token_ids_needs_one_prompt(read):
    other = pair_of_ids([1, 2, 3], [1, 5, 3])
    padded = pair_of_ids([1, 2, 3], [0, 1, 2, 3])
    # The last token of a prompt may have merged with the first of one answer.
    merged = pair_of_ids([1, 2, 3], [1, 2])
    rejected, *kept = rows_of(read([other, padded, merged]))
    assert rejected.reject.reason == "different prompts"
    assert [len(row.examples) for row in kept] == [1, 1]


def test_a_prepared_pair_may_differ_in_tokens_that_are_not_learned(read):
    [row] = rows_of(read([pair_of_ids([1, 2, 3], [1, 5, 3]) | {"content_hash": 7}]))
    assert len(row.examples) == 1


@pytest.mark.parametrize(
    ("marks", "reason"),
    [
        ({"train": False}, "marked not to learn"),
        ({"use": 0}, "marked not to learn"),
        ({"weight": 2}, "unsupported weight"),
        ({"train": True, "skip": True}, None),
    ],
)
def test_a_pair_of_token_ids_obeys_its_marks(read, marks, reason):
    [row] = rows_of(read([pair_of_ids([1, 2], [1, 2]) | marks], columns={"use": "weight", "skip": "ignore"}))
    assert (row.reject and row.reject.reason) == reason


def labelled_rows(labels):
    return [{"question": f"q{number}", "answer": "a", "label": label} for number, label in enumerate(labels)]


@pytest.mark.parametrize("held_out", [False, True])
def test_ktos_margin_needs_both_kinds_in_the_validation_data(model_dir, tmp_path, held_out):
    def check(labels, **settings):
        path = tiny.write_jsonl(tmp_path / "rows.jsonl", labelled_rows(labels))
        if held_out:
            settings |= {"dataset": path, "split_dataset_ratio": 0.5}
        else:
            both = tiny.write_jsonl(tmp_path / "both.jsonl", labelled_rows([True, False]))
            settings |= {"dataset": both, "val_dataset": path}
        config = Config(model=model_dir(), objective="kto", **settings)
        open_data(config).check(config)

    check([True] * 40)
    check([True, False] * 20, metric_for_best_model="rewards/margins")
    with pytest.raises(InputError, match=r"rewards/margins.* no bad answer"):
        check([True] * 40, metric_for_best_model="rewards/margins")


def test_a_one_sided_sample_of_large_validation_data_gets_only_a_warning(model_dir, tmp_path):
    rows = [row | {"notes": "x" * 8000} for row in labelled_rows([False] * 400)]
    config = Config(
        model=model_dir(),
        objective="kto",
        dataset=tiny.write_jsonl(tmp_path / "both.jsonl", labelled_rows([True, False])),
        val_dataset=tiny.write_jsonl(tmp_path / "bad.jsonl", rows),
        metric_for_best_model="rewards/margins",
    )
    data = open_data(config)
    data.check(config)
    assert any("rewards/margins" in warning and "no good answer" in warning for warning in data.warnings)
