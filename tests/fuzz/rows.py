"""Cases for rows of every format, from their JSON to the table of their tokens."""

import datetime
import json
from decimal import Decimal
from pathlib import Path

import numpy as np
from fuzz.mutations import mutate_bytes, mutate_value
from fuzz.runner import ACCEPTED, REFUSED
from support import image_rows, templates, tiny, vlms

from rayft.config import Config
from rayft.config.objectives import Feedback
from rayft.data import blocks
from rayft.data.columns import COLUMN_NAMES
from rayft.data.rows import Origin
from rayft.data.sources.base import Record
from rayft.data.startup import open_data
from rayft.data.tokenization import Encoder

_ASK = {"role": "user", "content": "When?"}
_SAY = {"role": "assistant", "content": "Six."}
_OTHER = {"role": "assistant", "content": "Ten."}
_SCHEMA = {"type": "object", "properties": {"quay": {"type": "string"}}}
_CALL = {"name": "tide", "arguments": {"quay": "north"}}
_SUPERVISED = [
    {"messages": [{"role": "system", "content": "Hi."}, _ASK, _SAY | {"weight": 0.5}, _ASK, _SAY], "weight": 2},
    {"messages": [_ASK, _SAY | {"reasoning_content": "Hm."}], "chat_template_kwargs": {"enable_thinking": True}},
    {"messages": [_ASK, _SAY | {"content": [{"type": "text", "text": "Six.", "loss": True}]}]},
    {"messages": [_ASK, _SAY | {"train_detail": [{"begin_offset": 0, "end_offset": 2, "train": True}]}]},
    {"messages": json.dumps([_ASK, _SAY]), "documents": [{"title": "Notice", "text": "At six."}]},
    [_ASK, _SAY],
    {
        "messages": [
            _ASK,
            {"role": "assistant", "tool_calls": [{"id": "t", "type": "function", "function": _CALL}]},
            {"role": "tool", "tool_call_id": "t", "name": "tide", "content": "6"},
            _SAY,
        ],
        "tools": [{"type": "function", "function": {"name": "tide", "parameters": _SCHEMA}}],
    },
    {
        "conversations": [
            {"from": "human", "value": "When?"},
            {"from": "function_call", "value": json.dumps(_CALL)},
            {"from": "observation", "value": "6"},
            {"from": "gpt", "value": "Six."},
        ],
        "tools": json.dumps([{"name": "tide", "parameters": _SCHEMA}]),
    },
    {
        "system": [{"type": "text", "text": "Hi."}],
        "messages": [
            _ASK,
            _SAY | {"content": [{"type": "tool_use", "id": "t", "name": "tide", "input": {"quay": "north"}}]},
            _ASK | {"content": [{"type": "tool_result", "tool_use_id": "t", "content": "6"}]},
            _SAY | {"content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Six."}]},
        ],
        "tools": [{"name": "tide", "input_schema": _SCHEMA}],
    },
    {
        "messages": [
            _ASK | {"content": [{"text": "When?"}]},
            _SAY | {"content": [{"toolUse": {"toolUseId": "t", "name": "tide", "input": {}}}]},
            _ASK | {"content": [{"toolResult": {"toolUseId": "t", "content": [{"json": {"time": 6}}]}}]},
            _SAY | {"content": [{"reasoningContent": {"reasoningText": {"text": "Hm."}}}, {"text": "Six."}]},
        ],
        "toolConfig": {"tools": [{"toolSpec": {"name": "tide", "inputSchema": {"json": _SCHEMA}}}]},
    },
    {
        "systemInstruction": {"parts": [{"text": "Hi."}]},
        "contents": [
            {"role": "user", "parts": [{"text": "When?"}]},
            {"role": "model", "parts": [{"functionCall": {"name": "tide", "args": {}}}]},
            {"parts": [{"functionResponse": {"name": "tide", "response": {"time": 6}}}]},
            {"role": "model", "parts": [{"text": "Hm.", "thought": True}, {"text": "Six."}]},
        ],
        "tools": [{"functionDeclarations": [{"name": "tide", "parameters": _SCHEMA}]}],
    },
    {"instruction": "When?", "input": "North", "output": "Six.", "history": [["Hi.", "Hello."]], "system": "Hi."},
    {"prompt": [_ASK], "completion": [_SAY]},
    {"conversation": [{"human": "When?", "assistant": "Six."}, ["When?", "Ten."]]},
    {"text": "High water is at six."},
    {"input_ids": [1, 2, 3], "labels": [-100, 2, 3], "attention_mask": [1, 1, 1], "token_weights": [0, 1, 0.5]},
    {"input_ids": [1, 2, 3], "completion_mask": [0, 1, 1], "source": "raw", "line": 1, "content_hash": 7},
]
_PREFERENCES = [
    {"prompt": "When?", "chosen": "Six.", "rejected": "Ten."},
    {"chosen": [_ASK, _SAY], "rejected": [_ASK, _OTHER]},
    {"messages": [_ASK], "chosen": _SAY, "rejected": _OTHER},
    {"messages": [_ASK, _SAY], "rejected_response": "Ten."},
    {"input": {"messages": [_ASK]}, "preferred_output": [_SAY], "non_preferred_output": [_OTHER]},
    {"chosen": "\n\nHuman: When?\n\nAssistant: Six.", "rejected": "\n\nHuman: When?\n\nAssistant: Ten."},
    {
        "chosen_input_ids": [1, 2],
        "chosen_labels": [-100, 2],
        "rejected_input_ids": [1, 3],
        "rejected_labels": [-100, 3],
    },
    {"prompt": [_ASK], "completion": [_SAY], "label": False},
    {"messages": [_ASK, _SAY], "kto_tag": True},
]
_WORDS = [name for names in COLUMN_NAMES.values() for name in names]
_WORDS += ["role", "content", "type", "name", "arguments", "function", "tool", "tool_calls", "function_call"]
_WORDS += ["from", "value", "parts", "url", "bytes"]
_WORDS += ["chosen", "rejected", "label", "kto_tag", "weight", "loss", "train"]
_WORDS += ["<image>", "<|im_end|>", "<think>", "</think>", "<tool_call>"]
# What a table's cells can be, and JSON's values cannot.
_CELLS = [b"", b"\xff", datetime.date(2026, 1, 2), datetime.timedelta(1), Decimal("1.5"), [b"a"]]
_TEXT_RULES = [
    {},
    {"max_length": 40, "truncation": "proportional", "system": "Hi."},
    {"max_length": 40, "truncation": "left", "mask_history": True},
    {"max_length": 40, "truncation": "right", "train_on_prompt": True, "raw_completions": True},
    {"feedback": Feedback.PAIRS},
    {"feedback": Feedback.PAIRS, "max_length": 40, "truncation": "proportional", "raw_completions": True},
    {"feedback": Feedback.LABELS},
]


def text_encoders():
    """One of the templates also writes tools and reasoning."""
    tokenizers = [tiny.tokenizer(), tiny.tokenizer(templates.source("qwen3"))]
    return [templates.encoder_for(tokenizer, **rules) for tokenizer in tokenizers for rules in _TEXT_RULES]


def image_encoder(folder):
    model = vlms.save_vlm(folder / "model", "qwen3_vl")
    dataset = image_rows.write_data(folder, image_rows.questions(1))
    data = open_data(Config(model=model, dataset=dataset, use_images=True))
    return Encoder(data.tokenizer_spec, data.rules)


def check_row(encoders, rng):
    encoder = rng.choice(encoders)
    is_supervised = encoder.rules.feedback == Feedback.NONE
    row = rng.choice(_SUPERVISED if is_supervised == (rng.random() < 0.9) else _PREFERENCES)
    if isinstance(row, dict) and rng.random() < 0.25:
        column = rng.choice(list(row))
        return _encode(encoder, row | {column: mutate_value(rng, row[column], _WORDS, values=_CELLS)})
    return _encode(encoder, json.dumps(mutate_value(rng, row, _WORDS)).encode())


def check_image_row(encoder, rng):
    kind = rng.choice(["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"])
    image = image_rows.content_of(vlms.picture(0, rng.choice([(16, 16), (1, 1), (1, 300)])), kind)
    is_damaged = rng.random() < 0.5
    if is_damaged:
        # Mostly in the header, where the sizes are.
        border = rng.choice([40, 200, len(image)])
        image = mutate_bytes(rng, image[:border], keep_length=rng.random() < 0.8) + image[border:]
    Path("a.img").write_bytes(image)
    encoded = image_rows.in_base64(image)
    what = {"type": "text", "text": "What?"}
    row = rng.choice(
        [
            image_rows.chat("<image>What?", images=["a.img"]),
            image_rows.chat("<image><image>What?", images=[{"bytes": image, "path": "a.img"}, image]),
            {"question": "What?", "answer": "A quay.", "image": "a.img"},
            image_rows.chat([{"type": "image"}, what], images=json.dumps(["a.img"])),
            image_rows.chat([{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}"}}, what]),
            image_rows.chat([{"type": "image", "source": {"type": "base64", "data": encoded}}, what]),
            image_rows.chat([{"image": {"source": {"bytes": encoded}}}, {"text": "What?"}]),
        ]
    )
    return _encode(encoder, row if is_damaged else mutate_value(rng, row, [*_WORDS, "<|image_pad|>"]))


def _encode(encoder, value):
    """The row is either rejected or has examples that a model can take, and it passes through Ray Data's table."""
    Path("row.txt").write_text(ascii(value))
    [row] = encoder.encode([Record(Origin(str(Path("rows.jsonl").absolute()), 1), value)])
    assert bool(row.reject) != bool(row.examples)
    for sequence in (sequence for example in row.examples for sequence in example.sequences):
        assert len(sequence.input_ids) == len(sequence.loss_mask) <= encoder.rules.max_length
        assert 0 <= sequence.input_ids.min() <= sequence.input_ids.max() < encoder.tokenizer_spec.embedding_rows
        assert np.isfinite(sequence.loss_mask).all()
        assert sequence.loss_mask[1:].any()
    [passed] = blocks.table_to_rows(blocks.rows_to_table([row]))
    assert templates.as_lists(passed.examples) == templates.as_lists(row.examples)
    return REFUSED if row.reject else ACCEPTED
