"""What a row, a message or a part says about its loss is obeyed, or the row is rejected."""

import json
from itertools import groupby

import pytest
from support import ranks, templates, tiny

from rayft import InputError
from rayft.data import blocks

TOKENIZER = tiny.tokenizer()
ENCODER = templates.encoder_for(TOKENIZER)
END = "<|im_end|>"
ASK = {"role": "user", "content": "When?"}


def say(content, **marks):
    return {"role": "assistant", "content": content, **marks}


def learned(row, encoder=ENCODER):
    """Each run of labels of one weight, with that weight."""
    encoded = templates.encode(encoder, json.dumps(row).encode())
    assert not encoded.reject, encoded.reject
    [carried] = blocks.table_to_rows(blocks.rows_to_table([encoded]))
    assert templates.as_lists(carried.examples) == templates.as_lists(encoded.examples)
    runs = []
    for ids, weights, _ in templates.sequences(encoded):
        for weight, run in groupby(zip(ids.tolist(), weights.tolist(), strict=True), key=lambda token: token[1]):
            if weight:
                runs.append((encoder.tokenizer.decode([token for token, _ in run], False), weight))
    return runs


def reason(row):
    return templates.encode(ENCODER, json.dumps(row).encode()).reject.reason


NO_LOSS = [
    *({key: 0} for key in ("weight", "loss_weight", "loss_scale", "loss_mask", "lossWeight", "Loss Scale")),
    *({"training": value} for value in (False, 0, 0.0, "false", "FALSE", " No ", "0")),
    {"TRAIN": False},
    {"masked": True},
    {"masked": "True"},
    {"weight": 1, "train": False},
]


@pytest.mark.parametrize("mark", NO_LOSS, ids=str)
def test_a_mark_works_on_a_row_a_message_and_a_part(mark):
    assert reason({"messages": [ASK, say("WRONG")]} | mark) == "marked not to learn"
    assert reason({"question": "When?", "answer": "WRONG"} | mark) == "marked not to learn"
    assert reason({"text": "WRONG"} | mark) == "marked not to learn"
    assert learned({"messages": [ASK, say("WRONG", **mark), ASK, say("Six.")]}) == [(f"Six.{END}", 1)]
    parts = [{"type": "text", "text": "WRONG"} | mark, {"type": "text", "text": "Six."}]
    assert learned({"messages": [ASK, say(parts)]}) == [(f"Six.{END}", 1)]


@pytest.mark.parametrize(
    "mark", [{"masked": False}, {"train": "yes"}, {"weight": "1.0"}, {"weight": ""}, {"loss": None}]
)
def test_a_mark_that_allows_learning_changes_nothing(mark):
    assert learned({"messages": [ASK, say("Six.", **mark)]} | mark) == [(f"Six.{END}", 1)]


@pytest.mark.parametrize("mark", [{"weight": "high"}, {"weight": -1}, {"weight": [0]}, {"train": 0.5}, {"loss": 1.73}])
def test_a_value_that_is_not_understood_rejects_the_row(mark):
    assert reason({"messages": [ASK, say("WRONG")]} | mark) == "unknown mark"
    assert reason({"messages": [ASK, say("WRONG", **mark)]}) == "unknown mark"
    assert reason({"messages": [ASK, say([{"text": "WRONG"} | mark])]}) == "unknown mark"


@pytest.mark.parametrize("key", ["mask", "exclude_from_loss", "useForTraining"])
def test_a_key_that_is_not_understood_rejects_the_row(key):
    assert reason({"messages": [ASK, say("WRONG", **{key: True})]}) == "unknown mark"


def test_the_weights_of_a_row_a_message_and_a_part_multiply():
    parts = [{"text": "At"}, {"text": "six", "weight": 0.5}]
    row = {"messages": [ASK, say(parts, loss_weight="0.5"), ASK, say("Noon")], "Weight": 2}
    assert learned(row) == [("At", 1), ("six", 0.5), (END, 1), (f"Noon{END}", 2)]


def test_train_detail_learns_only_its_ranges():
    ranges = [{"begin_offset": 0, "end_offset": 5, "train": False}, {"begin_offset": 6, "end_offset": 9, "train": True}]
    row = {"messages": [ASK, say("WRONG Six. UNCOVERED", train_detail=ranges)]}
    assert learned(row) == [(" Six. ", 1), (END, 1)]


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "gptoss"])
def test_a_masked_part_changes_no_id_under_a_real_tokenizer(name):
    parts = [{"type": "thinking", "thinking": "WRONG idea", "train": False}]
    parts += [{"type": "text", "text": "WRONG start. ", "train": False}, {"type": "text", "text": "At six."}]
    encoder = templates.encoder(name)
    text = "".join(text for text, _ in learned({"messages": [ASK, say(parts)]}, encoder))
    assert " At six." in text
    assert not any(word in text for word in ("WR", "idea", "start."))
    plain = {"messages": [ASK, say("WRONG start. At six.", reasoning_content="WRONG idea")]}
    rows = [templates.encode(encoder, row) for row in (plain, {"messages": [ASK, say(parts)]})]
    [expected], [actual] = map(templates.sequences, rows)
    assert actual.input_ids.tolist() == expected.input_ids.tolist()


def test_weights_stay_with_their_turns_when_a_row_is_cut_on_the_left():
    encoder = templates.encoder_for(TOKENIZER, max_length=60, truncation="left")
    messages = [{"role": "user", "content": "x" * 5000}, say("Six", weight=0.5), ASK, say("Noon", weight=2)]
    assert learned({"messages": messages}, encoder) == [(f"Six{END}", 0.5), (f"Noon{END}", 2)]


@pytest.mark.parametrize("mark", [{"kto_tag": False}, {"label": False}, {"Label": "false"}, {"label": 0}])
def test_bad_answers_are_left_out_and_counted_and_never_stop_a_run(model_dir, tmp_path, mark):
    rows = [{"prompt": "When?", "completion": "BAD"} | mark] * 9 + [{"prompt": "When?", "completion": "Six."}]
    settings = {"model": model_dir(), "dataset": tiny.write_jsonl(tmp_path / "rows.jsonl", rows), "strict": True}
    config, data = ranks.prepare(**settings)
    data.check(config)
    [step] = ranks.steps(**settings)
    assert step.info.examples == 1
    assert [reject.reason for reject in step.outcomes.rejects] == ["marked as bad"] * 9


def test_a_label_with_several_classes_is_no_mark(model_dir, tmp_path):
    rows = [{"prompt": "Which?", "completion": "This.", "label": label} for label in range(3)]
    _, data = ranks.prepare(model=model_dir(), dataset=tiny.write_jsonl(tmp_path / "rows.jsonl", rows))
    assert len(data.samples[0].examples) == 3
    assert data.warnings[0].startswith("The column label is not used")


def test_data_that_is_all_left_out_is_refused(model_dir, tmp_path):
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"text": "BAD", "weight": 0}])
    config, data = ranks.prepare(model=model_dir(), dataset=rows)
    with pytest.raises(InputError, match="1 marked not to learn"):
        data.check(config)


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [ASK, say("WRONG")], "useForTraining": False},
        {"messages": [ASK, say("WRONG", label=-100)]},
        {"messages": [ASK, say("WRONG", metadata={"weight": 0})]},
        {"messages": [ASK, say("", tool_calls=[{"name": "wrong", "weight": 0}])]},
    ],
)
def test_what_may_ask_for_no_loss_in_another_way_rejects_the_row(row):
    assert reason(row) == "unknown mark"


def test_other_labels_never_switch_off_those_that_mark_bad_answers(model_dir, tmp_path):
    def write(name, labels):
        rows = [{"prompt": "Which?", "completion": "This.", "label": label} for label in labels]
        return tiny.write_jsonl(tmp_path / name, rows)

    marked = write("marked.jsonl", [True, False, "n/a"])
    _, data = ranks.prepare(model=model_dir(), dataset=marked)
    assert [row.reject and row.reject.reason for row in data.samples[0].rows] == [None, "marked as bad", "unknown mark"]
    with pytest.raises(InputError, match="holds classes in another"):
        ranks.prepare(model=model_dir(), dataset=[marked, write("classes.jsonl", ["math"])])
