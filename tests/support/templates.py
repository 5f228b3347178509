"""Stock chat templates on a real tokenizer, and their twins with generation marks, from the trl package."""

import copy
import re
from dataclasses import replace
from datetime import datetime
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from transformers import AutoTokenizer

from rayft.data.row_rules import RowRules
from rayft.data.rows import Origin
from rayft.data.sources.base import Record
from rayft.data.tokenization import Encoder
from rayft.data.tokenizer_loading import make_tokenizer_spec

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
DATE = datetime(2001, 2, 3)
_CONTROL_TOKEN = r"<\|[a-z_]+\|>|<｜[^｜<>]+｜>|<(?:start|end)_of_turn>|</?think>|\[/?INST\]"  # noqa: RUF001
_ANY_MODEL = SimpleNamespace(get_text_config=lambda: SimpleNamespace(vocab_size=10**6))


def source(name):
    return (FOLDER / f"{name}.jinja").read_text()


@cache
def _smollm2():
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


@cache
def tokenizer(name):
    result = copy.deepcopy(_smollm2())
    if name != "smollm2":
        result.chat_template = source(name)
        tokens = sorted(set(re.findall(_CONTROL_TOKEN, result.chat_template)))
        result.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>", "extra_special_tokens": tokens})
    return result


def encoder_for(tokenizer, max_length=100_000, date=DATE, **rules):
    return Encoder(make_tokenizer_spec(tokenizer, _ANY_MODEL, date), RowRules(max_length, **rules))


@cache
def encoder(name):
    return encoder_for(tokenizer(name))


def encode(encoder, value):
    return next(encoder.encode([Record(Origin("test", 1), value)]))


def sequences(row):
    """Of a row whose examples have one sequence each."""
    assert all(len(example.sequences) == 1 for example in row.examples)
    return [example.sequences[0] for example in row.examples]


def as_lists(examples):
    """In a form that `==` compares: for each example and each of its sequences, the ids and the loss mask."""
    return [[(ids.tolist(), loss_mask.tolist()) for ids, loss_mask, _ in example.sequences] for example in examples]


def contents(windows):
    """The rows of encoded windows, in a form that `==` compares."""
    return [replace(row, examples=as_lists(row.examples)) for window in windows for row in window.rows]


def stock(name, messages, tools=None, **options):
    with mock.patch("transformers.utils.chat_template_utils.datetime", SimpleNamespace(now=lambda: DATE)):
        return tokenizer(name).apply_chat_template(messages, tools, **options)


def learned_texts(tokenizer, ids, learned, _images=None):
    """The text of each run of labels."""
    runs = re.finditer("1+", "".join(str(int(flag)) for flag in learned))
    return [tokenizer.decode(ids[run.start() : run.end()]) for run in runs]


def assert_matches_oracle(name, messages, tools, row):
    """Ids are those of the stock template. Labels are what the marked twin marks, less what a prompt would supply."""
    turns = [index + 1 for index, message in enumerate(messages) if message["role"] == "assistant"]
    own = tokenizer(name)
    examples = sequences(row)
    chats = [messages] if len(examples) == 1 else [messages[:end] for end in turns]
    for chat, (ids, *_) in zip(chats, examples, strict=True):
        assert ids.tolist() == stock(name, chat, tools).input_ids
    got = [text for example in examples for text in learned_texts(own, *example)]
    for text, end in zip(got, turns, strict=True):
        marked = stock(
            name, messages[:end], tools, chat_template=source(f"{name}_training"), return_assistant_tokens_mask=True
        )
        wanted = learned_texts(own, marked.input_ids, marked.assistant_masks)[-1]
        # Some twins also mark the header, or the newline after the end token.
        wanted = re.sub(r"^(<\|start\|>assistant|<\|im_start\|>assistant\n)", "", wanted).removesuffix("\n")
        assert text == wanted
