"""The fast tokenizer gives the ids and labels of the usual one."""

import random
from dataclasses import replace

import pytest
from support import ranks, tiny
from support.templates import contents
from transformers import AutoTokenizer

from rayft.data import startup
from rayft.data.chat import Marked
from rayft.data.examples import Sequence
from rayft.data.fast_tokenizer import FastTokenizer
from rayft.data.tokenization import Encoder

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PARTS = [
    *" \n\t'.1a",
    " ",
    "  ",
    "'s",
    "the",
    "word",
    "<|im_end|>",
    "é",
    "e\u0301",
    "\u00a0",
    "夏天",
    "🙂",
    "123",
    "\x1d",
]


@pytest.fixture
def opened(tmp_path, monkeypatch):
    monkeypatch.setattr(startup, "_FAST_TOKENIZER_TOKENS", 0)
    return lambda model, rows: ranks.prepare(model=model, dataset=tiny.write_jsonl(tmp_path / "rows.jsonl", rows))


@pytest.mark.parametrize("model", [SMOL, "distilbert/distilgpt2"])
def test_the_fast_tokenizer_makes_the_same_ids_and_labels(opened, model):
    rng = random.Random(0)

    def text():
        return "".join(rng.choices(PARTS, k=rng.randint(1, 14)))

    _, data = opened(model, [{"question": text(), "answer": text()} if n % 5 else {"text": text()} for n in range(600)])
    assert data.tokenizer_spec.use_fast_tokenizer
    fast = Encoder(data.tokenizer_spec, data.rules)
    usual = Encoder(replace(data.tokenizer_spec, use_fast_tokenizer=False), data.rules)
    assert contents(fast.map(data.train.windows(0))) == contents(usual.map(data.train.windows(0)))

    # Spans that begin and end anywhere, as after truncation.
    starts = [rng.randint(-3, 9) for _ in range(600)]
    texts = [Marked(text(), [(start, start + rng.randint(4, 9))]) for start in starts]
    assert sum(fast.text_tokenizer.fast.label(marked) is not None for marked in texts) > 300
    for got, wanted in zip(fast.text_tokenizer.label(texts), usual.text_tokenizer.label(texts), strict=True):
        assert got.loss_mask.tolist() == wanted.loss_mask.tolist()


def test_a_text_that_its_ids_do_not_spell_is_left_to_the_usual_tokenizer():
    fast = FastTokenizer(AutoTokenizer.from_pretrained(SMOL).backend_tokenizer)
    assert fast.label(Marked("a b", [])) is not None
    assert fast.label(Marked("a\x1db", [])) is None


def test_a_fast_tokenizer_that_differs_on_the_sample_is_not_used(opened, monkeypatch):
    label = FastTokenizer.label

    def inverted(self, marked):
        sequence = label(self, marked)
        return Sequence(input_ids=sequence.input_ids, loss_mask=~sequence.loss_mask)

    monkeypatch.setattr(FastTokenizer, "label", inverted)
    _, data = opened(SMOL, tiny.UNEQUAL)
    assert not data.tokenizer_spec.use_fast_tokenizer
