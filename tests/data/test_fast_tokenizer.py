"""The fast tokenizer gives the ids and labels of the usual one."""

import random
from dataclasses import replace

import pytest
from support import ranks, tiny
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
    monkeypatch.setattr(startup, "_MANY_TOKENS", 0)
    return lambda model, rows: ranks.prepare(model=model, dataset=tiny.write_jsonl(tmp_path / "rows.jsonl", rows))


def content(encode, windows):
    rows = [row for window in encode(windows) for row in window.rows]
    return [(row.reject, [part.tolist() for example in row.examples for part in example]) for row in rows]


@pytest.mark.parametrize("model", [SMOL, "distilbert/distilgpt2"])
def test_the_quick_tokenizer_makes_the_same_ids_and_labels(opened, model):
    rng = random.Random(0)

    def text():
        return "".join(rng.choices(PARTS, k=rng.randint(1, 14)))

    _, data = opened(model, [{"question": text(), "answer": text()} if n % 5 else {"text": text()} for n in range(600)])
    assert data.tokenizer_spec.quick
    quick, plain = (Encoder(replace(data.tokenizer_spec, quick=quick), data.rules) for quick in (True, False))
    assert content(quick.map, data.train.windows(0)) == content(plain.map, data.train.windows(0))
    # Spans that begin and end anywhere, as after a cut.
    texts = [Marked(text(), [(start := rng.randint(-3, 9), start + rng.randint(4, 9))]) for _ in range(600)]
    assert sum(bool(quick._quick.label(marked)) for marked in texts) > 300
    for got, wanted in zip(quick._examples(texts), plain._examples(texts), strict=True):
        assert got.loss_mask.tolist() == wanted.loss_mask.tolist()


def test_a_text_that_its_ids_do_not_spell_is_left_to_the_usual_tokenizer():
    quick = FastTokenizer(AutoTokenizer.from_pretrained(SMOL).backend_tokenizer)
    assert quick.label(Marked("a b", [])) and not quick.label(Marked("a\x1db", []))


def test_a_quick_tokenizer_that_differs_on_the_sample_is_not_used(opened, monkeypatch):
    label = FastTokenizer.label
    monkeypatch.setattr(FastTokenizer, "label", lambda *given: Sequence((e := label(*given)).ids, ~e.loss_mask))
    assert not opened(SMOL, tiny.UNEQUAL)[1].vocabulary.quick
