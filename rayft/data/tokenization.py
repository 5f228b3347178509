"""Turns records into rows of labelled token ids. This is all that a tokenizer actor does, and it imports no torch."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import accumulate, islice, pairwise
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Encoding, Tokenizer

from rayft.data.chat import ChatTemplate, Marked
from rayft.data.examples import BadRow, Example, MicroBatch, Origin, Reject, Row, Sequence
from rayft.data.fast_tokenizer import FastTokenizer
from rayft.data.formats import Document, interpret
from rayft.data.parsing import parse_json
from rayft.data.sources.base import Record
from rayft.data.windows import Span, Window

# Characters tokenized in one call. The tokenizer needs some hundred bytes for each.
_BATCH_CHARACTERS = 1 << 17


@dataclass(frozen=True)
class TokenizerSpec:
    """What an actor needs of `AutoTokenizer`, which would cost it seconds and hundreds of MB to import."""

    tokenizer_json: str
    templates: dict[str, str]
    variables: dict[str, str]
    # The ids around a document.
    begin_ids: list[int]
    end_ids: list[int]
    # Tokens that this tokenizer would spell out if they stood in a message.
    sanitized: list[str]
    embedding_rows: int
    date: datetime
    # Whether `FastTokenizer` made the same examples of the start-up sample.
    quick: bool = False


@dataclass(frozen=True)
class RowRules:
    max_length: int
    truncation: str = "delete"
    system: str | None = None
    renames: tuple[tuple[str, str], ...] = ()


class EncodedWindow(NamedTuple):
    span: Span
    rows: list[Row]

    def __reduce__(self) -> tuple[Any, ...]:
        """Two arrays and plain tuples, since the one feed must unpickle what all tokenizers make."""
        examples = MicroBatch.pack([Example(example) for row in self.rows for example in row.examples])
        rows = [(tuple(r.origin), len(r.examples), r.reject, r.format, r.truncated, r.overlooked) for r in self.rows]
        return _rebuild, (self.span, examples, rows)


def _rebuild(span: Span, joined: MicroBatch, rows: list[tuple[Any, ...]]) -> EncodedWindow:
    bounds = pairwise(accumulate(joined.lengths, initial=0))
    examples = (Sequence(joined.input_ids[start:end], joined.loss_mask[start:end]) for start, end in bounds)
    return EncodedWindow(span, [Row(Origin(*at), list(islice(examples, count)), *rest) for at, count, *rest in rows])


class Encoder:
    def __init__(self, tokenizer_spec: TokenizerSpec, rules: RowRules) -> None:
        self.tokenizer_spec, self.rules = tokenizer_spec, rules
        self.tokenizer = Tokenizer.from_str(tokenizer_spec.tokenizer_json)
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        # It would only trim white space from the offsets, since special tokens come from the template.
        self.tokenizer.post_processor = None
        added = [token.content for token in self.tokenizer.get_added_tokens_decoder().values()]
        self.template = ChatTemplate(tokenizer_spec.templates, tokenizer_spec.variables, tokenizer_spec.date, added)
        self._quick = FastTokenizer(self.tokenizer) if tokenizer_spec.quick else None
        self._longest_token = max(map(len, self.tokenizer.get_vocab()))

    def map(self, windows: Iterable[Window]) -> Iterator[EncodedWindow]:
        return (EncodedWindow(window.span, list(self.encode(window.read()))) for window in windows)

    def encode(self, records: Iterable[Record]) -> Iterator[Row]:
        pending: list[tuple[Row, list[Marked]]] = []
        characters = 0
        for record in records:
            row, texts = Row(record.origin), []
            try:
                texts = self._render(record, row)
            except BadRow as error:
                _reject(row, error)
            pending.append((row, texts))
            characters += sum(len(marked.text) for marked in texts)
            if characters > _BATCH_CHARACTERS:
                yield from self._tokenize(pending)
                pending, characters = [], 0
        yield from self._tokenize(pending)

    def _render(self, record: Record, row: Row) -> list[Marked]:
        """The texts of a conversation. Other kinds of row get their examples at once."""
        value = parsed(record)
        layout, content = interpret(value, self.rules.renames, self.rules.system)
        row.format, row.overlooked = str(layout), layout.overlooked(value) if layout.unused else ()
        if isinstance(content, Sequence):
            self._fit(row, [content])
            return []
        if isinstance(content, Document):
            self._fit(row, self._split_document(content))
            return []
        for token in self.tokenizer_spec.sanitized:
            if any(token in message["content"] for message in content.messages):
                raise BadRow("control token in the text", token)
        return [self._bounded(marked) for marked in self.template.mark(content)]

    def _bounded(self, marked: Marked) -> Marked:
        """Spares the tokenizer a text that is too long for certain, which could take it minutes and gigabytes."""
        limit = (self.rules.max_length + 1) * self._longest_token
        if (excess := len(marked.text) - limit) > 0:
            if self.rules.truncation == "delete":
                raise BadRow("too long", f"{len(marked.text):,} characters; max_length is {self.rules.max_length}")
            cut = excess if self.rules.truncation == "left" else 0
            marked = Marked(marked.text[cut : cut + limit], [(start - cut, end - cut) for start, end in marked.spans])
        _check_unicode(marked.text)
        return marked

    def _tokenize(self, pending: list[tuple[Row, list[Marked]]]) -> Iterator[Row]:
        texts = [marked for _, row_texts in pending for marked in row_texts]
        # One row can hold many long texts, as when each turn of a long chat is an example.
        labelled = (e for start in range(0, len(texts), 64) for e in self._examples(texts[start : start + 64]))
        for row, row_texts in pending:
            if examples := list(islice(labelled, len(row_texts))):
                try:
                    self._fit(row, examples)
                except BadRow as error:
                    _reject(row, error)
            yield row

    def _examples(self, texts: list[Marked]) -> list[Sequence]:
        done = [self._quick.label(marked) if self._quick else None for marked in texts]
        rest = [marked.text for marked, example in zip(texts, done, strict=True) if not example]
        encodings = iter(self.tokenizer.encode_batch(rest, add_special_tokens=False))
        return [example or _label(next(encodings), marked.spans) for marked, example in zip(texts, done, strict=True)]

    def _split_document(self, document: Document) -> list[Sequence]:
        text, tokenizer_spec = document.text, self.tokenizer_spec
        if not text.strip():
            raise BadRow("no text")
        _check_unicode(text)
        ids = np.concatenate([self._examples([Marked(part, [])])[0].input_ids for part in _parts(text)])
        begin, end = tokenizer_spec.begin_ids * document.begins, tokenizer_spec.end_ids * document.ends
        begin, end = ([] if ids[: len(begin)].tolist() == begin else begin), ([] if ids[-1:].tolist() == end else end)
        ids = np.concatenate([np.array(begin, np.int32), ids, np.array(end, np.int32)])
        # Parts overlap by one token, since the first of each is not a label.
        length = self.rules.max_length
        parts = [ids[start : start + length] for start in range(0, max(1, len(ids) - 1), length - 1)]
        return [Sequence(part, np.ones(len(part), bool)) for part in parts]

    def _fit(self, row: Row, examples: list[Sequence]) -> None:
        limit, fitted = self.rules.max_length, []
        for ids, learned in examples:
            if len(ids) > limit:
                if self.rules.truncation == "delete":
                    raise BadRow("too long", f"{len(ids):,} tokens; max_length is {limit}")
                kept = slice(-limit, None) if self.rules.truncation == "left" else slice(limit)
                ids, learned, row.truncated = ids[kept].copy(), learned[kept].copy(), True
            learned[:1] = False
            if learned.any():
                if ids.min() < 0 or ids.max() >= self.tokenizer_spec.embedding_rows:
                    raise BadRow("unknown token id", f"the model has ids 0 to {self.tokenizer_spec.embedding_rows - 1}")
                fitted.append(Sequence(ids, learned))
        if not fitted:
            cut = BadRow("too long", f"no label is left within max_length, {limit}")
            raise cut if row.truncated else BadRow("no answer", "no token is a label")
        row.examples = fitted


def parsed(record: Record) -> Any:
    if isinstance(record.value, BadRow):
        raise record.value
    return parse_json(record.value) if isinstance(record.value, bytes) else record.value


def _reject(row: Row, error: BadRow) -> None:
    row.reject = Reject(row.origin, error.reason, error.detail.encode(errors="backslashreplace").decode())


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRow("not UTF-8", f"it holds {text[error.start]!a}, which is no character") from None


def _parts(text: str) -> Iterator[str]:
    """Cuts a huge document before a space, where tokenizers cut too."""
    start = 0
    while len(text) - start > 2 * _BATCH_CHARACTERS:
        end = text.rfind(" ", start + _BATCH_CHARACTERS, start + 2 * _BATCH_CHARACTERS)
        end = end if end > 0 else start + 2 * _BATCH_CHARACTERS
        yield text[start:end]
        start = end
    yield text[start:]


def _label(encoding: Encoding, spans: list[tuple[int, int]]) -> Sequence:
    """A token is a label if any of its characters is learned. Bisection avoids building the list of all offsets."""
    ids = np.array(encoding.ids, np.int32)
    learned, tokens = np.zeros(len(ids), bool), range(len(ids))
    for start, end in spans:
        first = bisect_right(tokens, start, key=lambda token: encoding.token_to_chars(token)[1])
        learned[first : bisect_left(tokens, end, lo=first, key=lambda token: encoding.token_to_chars(token)[0])] = True
    return Sequence(ids, learned)
