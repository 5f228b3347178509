"""Row formats, bad rows and truncation."""

import json

import pytest
from support import templates, tiny
from support.templates import as_lists, encode, learned_texts, sequences

from rayft.data import columns, formats
from rayft.data.messages import Conversation
from rayft.data.rows import RowKind

TOKENIZER = tiny.tokenizer()


def encoded(row, **rules):
    return encode(
        templates.encoder_for(TOKENIZER, **rules), row if isinstance(row, bytes) else json.dumps(row).encode()
    )


def shown(row, **rules):
    """The example in short: `role:text;` for each message, with the learned part in capitals."""
    result = encoded(row, **rules)
    assert not result.reject, result.reject
    text = "".join(
        TOKENIZER.decode([token]).upper() if learned else TOKENIZER.decode([token])
        for sequence in sequences(result)
        for token, learned in zip(sequence.input_ids, sequence.loss_mask, strict=True)
    )
    for long, short in [("<|im_end|>\n", ";"), ("<|IM_END|>\n", "!"), ("<|im_start|>", "")]:
        text = text.replace(long, short)
    return text.replace("user\n", "u:").replace("assistant\n", "a:").replace("system\n", "s:")


def turns(*pairs, keys=("role", "content")):
    return [dict(zip(keys, pair, strict=True)) for pair in pairs]


QA = turns(("user", "q"), ("assistant", "a"))
PARTS = [{"type": "text", "text": "q"}, {"type": "text", "text": "r"}]


@pytest.mark.parametrize(
    ("row", "wanted"),
    [
        ({"messages": QA, "id": 7}, "u:q;a:A!"),
        ({"messages": json.dumps(QA)}, "u:q;a:A!"),
        (QA, "u:q;a:A!"),
        ({"messages": turns(("developer", "s"), ("user", PARTS), ("assistant", "a"))}, "s:s;u:qr;a:A!"),
        ({"messages": [QA[0], QA[1] | {"weight": 0}, *QA]}, "u:q;a:a;u:q;a:A!"),
        ({"messages": [QA[1], *QA, QA[0]]}, "a:A!u:q;a:A!u:q;"),
        ({"conversations": turns(("User", "q"), ("bing", "a"), keys=("from", "value")), "system": "s"}, "s:s;u:q;a:A!"),
        ({"instruction": "q", "input": "i", "output": "a"}, "u:q\ni;a:A!"),
        ({"instruction": "q", "input": "", "output": "a", "text": "all"}, "u:q;a:A!"),
        (
            {"instruction": "q", "input": None, "output": "a", "history": [["h", "i"]], "system": "s"},
            "s:s;u:h;a:I!u:q;a:A!",
        ),
        ({"input": "q", "output": "a"}, "u:q;a:A!"),
        ({" Question ": "q", "ANSWER": "a"}, "u:q;a:A!"),
        ({"query": "q", "response": "a", "context": "c"}, "u:c\nq;a:A!"),
        ({"prompt": [*QA, QA[0]], "completion": [QA[1]]}, "u:q;a:a;u:q;a:A!"),
        ({"prompt": "q", "completion": "a", "messages": None}, "u:q;a:A!"),
        (b'{"prompt": 4, "completion": 4.50}', "u:4;a:4.50!"),
        (b'{"prompt": "007", "completion": true, "input": NaN}', "u:007;a:TRUE!"),
        ({"text": "abc", "url": "x"}, "aBC<|ENDOFTEXT|>"),
        ({"input_ids": [64, 65, 66, 0], "labels": [64, -100, 66, 0], "attention_mask": [1, 1, 1, 0]}, "abC"),
    ],
)
def test_formats(row, wanted):
    assert shown(row) == wanted


@pytest.mark.parametrize(
    ("row", "kind"),
    [
        ({"messages": QA}, RowKind.CHAT),
        ({"question": "q", "answer": "a"}, RowKind.CHAT),
        ({"text": "abc"}, RowKind.DOCUMENT),
        ({"input_ids": [1, 2]}, RowKind.TOKEN_IDS),
        ({"id": 7}, None),
    ],
)
def test_a_row_has_the_kind_of_its_format(row, kind):
    assert encoded(row).kind is kind


def test_a_new_format_needs_column_names_a_reader_and_an_entry(monkeypatch):
    def read_translation(fields):
        chat = Conversation()
        chat.say("user", "translate " + fields.text("original"))
        chat.say("assistant", fields.text("translation"))
        return chat

    translation = formats.Format(
        name="translation",
        kind=RowKind.CHAT,
        purposes=("original", "translation"),
        matches=lambda found: found.has("original", "translation"),
        read=read_translation,
    )
    monkeypatch.setitem(columns._PURPOSES, "src_text", "original")
    monkeypatch.setitem(columns._PURPOSES, "tgt_text", "translation")
    monkeypatch.setattr(formats.layouts, "FORMATS", [*formats.FORMATS, translation])
    row = {"src_text": "oui", "tgt_text": "yes"}
    assert shown(row) == "u:translate oui;a:YES!"
    assert shown(row, system="s") == "s:s;u:translate oui;a:YES!"
    assert encoded(row).format == "translation (src_text, tgt_text)"
    assert encoded({"src_text": "oui", "tgt_text": ""}).reject.reason == "no answer"


def test_columns_name_the_rest():
    row = {"dialogue": "q", "section_text": "a", "answer": "other", "context": "unwanted"}
    renames = (("Dialogue", "prompt"), ("section_text", "response"), ("context", "ignore"))
    assert shown(row, renames=renames) == "u:q;a:A!"
    assert shown(row | {"question": "q"}, renames=(("dialogue", "text"),)) == "q<|ENDOFTEXT|>"


def test_the_system_setting_fills_in_only_where_a_row_has_none():
    assert shown({"messages": QA}, system="d") == "s:d;u:q;a:A!"
    assert shown({"messages": QA, "system": "s"}, system="d") == "s:s;u:q;a:A!"


def test_sharegpt_calls_equal_openai_calls():
    function, tool = {"name": "add", "arguments": {"a": 1}}, {"name": "add", "parameters": {}}
    steps = [("human", "q"), ("function_call", json.dumps(function)), ("observation", "2"), ("gpt", "a")]
    sharegpt = {"conversations": turns(*steps, keys=("from", "value")), "tools": json.dumps([tool])}
    calling = {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": function}]}
    openai = {"messages": [QA[0], calling, {"role": "tool", "content": "2"}, QA[1]]}
    openai["tools"] = [{"type": "function", "function": tool}]
    first, second = (encode(templates.encoder("qwen2_5"), row).examples for row in (sharegpt, openai))
    assert first
    assert as_lists(first) == as_lists(second)


@pytest.mark.parametrize(
    ("row", "reason", "detail"),
    [
        ({"question": "q", "answer": " "}, "no answer", ""),
        ({"question": "q"}, "no answer", "only: question"),
        ({"question": "", "answer": "a"}, "no prompt", "question"),
        ({"messages": QA[:1]}, "no answer", ""),
        ({"messages": []}, "no answer", ""),
        ({"messages": [QA[0], QA[1] | {"weight": 0}]}, "marked not to learn", ""),
        ({"messages": [QA[0], QA[1] | {"weight": -0.5}]}, "unknown mark", "-0.5"),
        ({"messages": turns(("narrator", "q"), ("gpt", "a"))}, "unknown role", "narrator"),
        ({"messages": ["q", "a"]}, "malformed messages", ""),
        (
            {"messages": turns(("user", [{"type": "image_url"}]), ("assistant", "a"))},
            "has image",
            "the model takes none",
        ),
        ({"messages": QA, "images": ["a.png"]}, "has image", "the model takes none"),
        ({"messages": [QA[0], {"role": "assistant", "tool_calls": [{}]}]}, "malformed tool call", ""),
        ({"question": "q", "answer": ["a", "b"]}, "not text", "answer is a list"),
        ({"question": "q", "answer": "\ud800"}, "not UTF-8", "ud800"),
        ({"dialogue": "q", "summary": "a"}, "unknown columns", "dialogue, summary; name them with --columns"),
        ({"question": "q", "text": "a"}, "unknown columns", "--columns"),
        ({"problem": "q", "solution": "s", "answer": "a"}, "ambiguous columns", "solution or answer"),
        ({"data": [{"question": "q", "answer": "a"}]}, "rows inside an object", "'data'"),
        ("text", "not an object", ""),
        ({"text": " "}, "no text", ""),
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, "malformed token ids", "unshifted"),
        ({"input_ids": [1, 2], "labels": [1]}, "malformed token ids", "one length"),
        ({"input_ids": [1, 10**7]}, "unknown token id", ""),
        ({"input_ids": [1, 2], "labels": [1, -100]}, "no answer", ""),
    ],
)
def test_bad_rows(row, reason, detail):
    reject = encoded(row).reject
    assert reject.reason == reason
    assert detail in reject.detail


@pytest.mark.parametrize("size", [40, 3_000_000])
def test_too_long_is_rejected_or_cut_but_never_left_without_labels(size):
    long_answer, long_prompt = {"question": "q", "answer": "a" * size}, {"question": "q" * size, "answer": "a"}
    assert encoded(long_answer, max_length=30).reject.reason == "too long"
    assert shown(long_answer, max_length=30, truncation="right") == "u:q;a:" + "A" * 10
    assert shown(long_prompt, max_length=20, truncation="left") == "qqqq;a:A!"
    assert encoded(long_prompt, max_length=20, truncation="left").truncated
    assert encoded(long_prompt, max_length=30, truncation="right").reject.reason == "too long"


@pytest.mark.parametrize(("words", "max_length"), [(9, 2), (9, 10), (9, 46), (120_000, 4096)])
def test_a_long_document_is_split_and_every_token_learned_once(words, max_length):
    text = "word " * words
    parts = sequences(encoded({"text": text}, max_length=max_length))
    assert max(len(part.input_ids) for part in parts) <= max_length
    learned = "".join(run for part in parts for run in learned_texts(TOKENIZER, *part))
    assert learned == f"{text[1:]}<|endoftext|>"
