"""Which rows and which tokens the settings choose."""

import random

import datasets
import pytest
from support import files, ranks, tiny
from transformers import AutoTokenizer

from rayft import InputError

CHAT = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)]


@pytest.fixture
def learned(model_dir, tmp_path):
    """The text of the first example, and the part of it that is learned."""

    def learned(row, **settings):
        dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", [row])
        [step] = ranks.steps(model=model_dir(), dataset=dataset, **settings)
        ids, mask, _ = step.examples[0].sequences[0]
        decode = AutoTokenizer.from_pretrained(model_dir()).decode
        return decode(ids), decode(ids[mask != 0])

    return learned


def test_the_last_turn_or_every_token(learned):
    assert learned({"messages": CHAT})[1] == "b<|im_end|>d<|im_end|>"
    assert learned({"messages": CHAT}, mask_history=True)[1] == "d<|im_end|>"
    for value in (True, "messages"):
        text, labels = learned({"messages": CHAT}, train_on_prompt=value)
        assert text == tiny.tokenizer().apply_chat_template(CHAT, tokenize=False) == "<|im_start|>" + labels
    assert learned({"prompt": CHAT[:3], "completion": CHAT[3:]}, train_on_prompt="messages")[1] == "d<|im_end|>"


def test_what_a_row_marks_is_never_learned(learned):
    row = {"messages": [CHAT[0], CHAT[1] | {"weight": 0}, *CHAT[2:]]}
    with pytest.raises(InputError, match="train_on_prompt"):
        learned(row, train_on_prompt=True)


def test_a_call_in_the_prompt_is_no_mark(learned):
    prompt = [
        {"from": "human", "value": "a"},
        {"from": "function_call", "value": '{"name": "add", "arguments": {}}'},
        {"from": "observation", "value": "b"},
    ]
    text, labels = learned({"prompt": prompt, "completion": "c"}, train_on_prompt=True)
    assert text == "<|im_start|>" + labels


def test_raw_completions_are_only_for_texts_under_those_two_names(learned):
    assert learned({"prompt": "a ", "completion": "b"}, raw_completions=True) == ("a b<|endoftext|>", "b<|endoftext|>")
    for row in ({"question": "a", "answer": "b"}, {"prompt": CHAT[:1], "completion": CHAT[1:2]}):
        assert learned(row, raw_completions=True) == learned(row)


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
def test_a_range_of_rows_is_that_of_datasets(tmp_path, suffix):
    rows = tiny.numbered(1013, padding=200)
    content = {"jsonl": files.jsonl, "parquet": files.parquet, "csv": files.delimited}[suffix](rows)
    path = files.write(tmp_path / f"rows.{suffix}", content)
    rng = random.Random(0)
    ranges = [
        ":1",
        ":20%",
        "95%:",
        "-7:",
        "10%:-50%",
        ":99999",
        *(f"{rng.randrange(500)}:{rng.randrange(500, 1013)}" for _ in range(4)),
    ]
    for text in ranges:
        [wanted] = datasets.ReadInstruction.from_spec(f"train[{text}]").to_absolute({"train": len(rows)})
        assert files.rows(f"{path}[{text}]") == rows[wanted.from_ : wanted.to], text
        assert sorted(map(str, files.rows(f"{path}[{text}]", shuffle=True))) == sorted(
            map(str, rows[wanted.from_ : wanted.to])
        )
    with pytest.raises(InputError, match=r"has no rows\. The data has 1,013"):
        files.rows(f"{path}[2000:]")


def test_max_samples_takes_the_first_rows_of_each_source(model_dir, tmp_path):
    long = tiny.write_jsonl(tmp_path / "long.jsonl", [*tiny.numbered(7), *[{"broken": 1}] * 50])
    short = tiny.write_jsonl(tmp_path / "short.jsonl", tiny.numbered(3))
    steps = ranks.steps(model=model_dir(), dataset=[long, short], max_samples=7, num_train_epochs=2, strict=True)
    assert [step.info.examples for step in steps] == [10, 10]


@pytest.mark.parametrize(
    ("prompt", "answer", "kept_answer"), [(500, 9, 10), (90_000, 9, 10), (5, 500, 76), (381, 199, 33), (5, 90_000, 76)]
)
def test_proportional_truncation_keeps_the_end_of_the_prompt_and_a_share_of_the_answer(
    learned, prompt, answer, kept_answer
):
    """A prompt has 19 tokens more than its text, and an answer one."""
    text, labels = learned(
        {"question": "q" * prompt, "answer": "a" * answer}, max_length=100, truncation_strategy="proportional"
    )
    tokenizer = tiny.tokenizer()
    assert [len(tokenizer(part).input_ids) for part in (text, labels)] == [100, kept_answer]
    assert text.startswith("<|im_start|>user\nq") and text.endswith("assistant\n" + labels)


def test_raw_completions_warn_of_a_system_prompt_and_not_of_their_own_end_token(model_dir, tmp_path):
    dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "2 + 2 =", "completion": " 4"}])
    _, data = ranks.prepare(model=model_dir(), dataset=dataset, raw_completions=True, system="Be exact.")
    [warning] = data.warnings
    assert warning.startswith("--system has no effect on the rows that raw_completions joins")
