"""Checks that the actors' tokenizers make the same ids as the model's own."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from rayft.data.rows import Origin, Row
from rayft.data.sample import Sample
from rayft.data.sources.base import Record
from rayft.data.tokenization import Encoder
from rayft.errors import InputError

_AWKWARD_TEXT = " What's 12,345 + 6?\n\n\tÉté 夏 "


def check_parity(encoder: Encoder, tokenizer: Any) -> None:
    """A tokenizer class with Python of its own could make other ids than the actors, which use only its backend."""
    chat = [
        {"role": "user", "content": _AWKWARD_TEXT},
        {"role": "assistant", "content": "12,351."},
    ]
    renderer = encoder.template.renderer
    text = renderer.render(chat)
    expected = tokenizer.apply_chat_template(
        [renderer.dialect.convert(message) for message in chat],
        tools=renderer.tools_argument,
        chat_template=renderer.source,
        return_dict=False,
        **{name: value for name, value in encoder.rules.template_kwargs.items() if name in renderer.variables},
    )
    if encoder.tokenizer.encode(text, add_special_tokens=False).ids != expected:
        raise InputError(
            f"{type(tokenizer).__name__} makes other ids than its tokenizer.json and chat template, which rayft uses. "
            "Tokenize the data yourself, and give rows with input_ids and labels."
        )


def fast_tokenizer_agrees(encoder: Encoder, samples: list[Sample]) -> bool:
    """Whether `FastTokenizer` can be loaded, and makes the same examples from the samples as `encoder` did."""
    try:
        fast = Encoder(replace(encoder.tokenizer_spec, use_fast_tokenizer=True), encoder.rules)
    except (ImportError, ValueError):
        return False
    records = [Record(Origin(source="", line=1), {"text": _AWKWARD_TEXT})]
    expected = list(encoder.encode(records))
    for sample in samples:
        records += sample.records
        expected += sample.rows
    return _token_bytes(fast.encode(records)) == _token_bytes(expected)


def _token_bytes(rows: Iterable[Row]) -> list[list[tuple[bytes, bytes]]]:
    by_row = []
    for row in rows:
        sequences = [sequence for example in row.examples for sequence in example.sequences]
        by_row.append([(sequence.input_ids.tobytes(), sequence.loss_mask.tobytes()) for sequence in sequences])
    return by_row
