"""Turns texts into token ids, and their learned characters into a loss mask."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from tokenizers import Encoding, Tokenizer

from rayft.data.chat import Marked
from rayft.data.examples import Sequence
from rayft.data.fast_tokenizer import FastTokenizer

# Characters tokenized in one call. The tokenizer needs some hundred bytes for each.
BATCH_CHARACTERS = 1 << 17
# Texts tokenized in one call. One row can hold many long texts, as when each turn of a long chat is an example.
_BATCH_TEXTS = 64


class TextTokenizer:
    def __init__(self, tokenizer_json: str, use_fast_tokenizer: bool) -> None:
        self.backend = Tokenizer.from_str(tokenizer_json)
        self.backend.no_padding()
        self.backend.no_truncation()
        # It would only trim white space from the offsets, since special tokens come from the template.
        self.backend.post_processor = None
        self.fast = FastTokenizer(self.backend) if use_fast_tokenizer else None
        # In characters.
        self.longest_token = max(map(len, self.backend.get_vocab()))
        added = self.backend.get_added_tokens_decoder().values()
        self._anchor = next((token.content for token in added if token.special and not token.rstrip), "")

    def label(self, texts: list[Marked]) -> Iterator[Sequence]:
        """One sequence for each text."""
        for start in range(0, len(texts), _BATCH_TEXTS):
            yield from self._label_batch(texts[start : start + _BATCH_TEXTS])

    def most_characters(self, tokens: int) -> int:
        """A longer text has more than this many tokens."""
        return tokens * self.longest_token

    def is_longer(self, text: str, tokens: int) -> bool:
        """Whether the text has more than this many tokens."""
        if len(text) > self.most_characters(tokens):
            return True
        # A text that is no Unicode is rejected later, with a better reason.
        data = text.encode(errors="replace")
        if len(data) < tokens:
            return False
        return len(self.backend.encode(data.decode(), add_special_tokens=False)) > tokens

    def document_ids(self, text: str) -> np.ndarray:
        parts = [self._label_batch([Marked(part, [])])[0].input_ids for part in _cut_at_spaces(text)]
        return np.concatenate(parts)

    def _label_batch(self, texts: list[Marked]) -> list[Sequence]:
        """The fast tokenizer does the texts that it can, and the usual one the rest."""
        results = [self.fast.label(marked) if self.fast else None for marked in texts]
        remaining = [marked.text for marked, result in zip(texts, results, strict=True) if result is None]
        encodings = iter(self.backend.encode_batch(remaining, add_special_tokens=False))
        sequences = []
        for marked, result in zip(texts, results, strict=True):
            if result is None:
                result = self._label(marked, next(encodings))
            sequences.append(self._weighted(marked, result) if marked.weights else result)
        return sequences

    def _weighted(self, marked: Marked, sequence: Sequence) -> Sequence:
        """A part's weight replaces its turn's. A token that reaches into two parts gets the lower."""
        encoding = self.backend.encode(marked.text, add_special_tokens=False)
        turns = [weighted for weighted in marked.weights if not weighted.is_part]
        parts = [weighted for weighted in marked.weights if weighted.is_part]
        weights = np.ones(len(sequence.input_ids), np.float32)
        for ranges in (turns, parts):
            for weight in sorted({weighted.weight for weighted in ranges}, reverse=True):
                spans = [(weighted.start, weighted.end) for weighted in ranges if weighted.weight == weight]
                weights[self._label(marked, encoding, spans).loss_mask] = weight
        return Sequence(input_ids=sequence.input_ids, loss_mask=weights * sequence.loss_mask)

    def _label(self, marked: Marked, encoding: Encoding, spans: list[tuple[int, int]] | None = None) -> Sequence:
        """At inference a prompt is tokenized alone, so no token may reach from a prompt into its answer.

        Other `spans` than the text's own change only the mask.
        """
        cuts = [start for start, _ in marked.spans if _is_inside_a_token(encoding, start)]
        if spans is not None:
            marked = marked._replace(spans=spans)
        whole = _label_by_offsets(encoding, marked.spans)
        if not cuts:
            return whole
        parts = [self._label_part(marked, start, end) for start, end in pairwise([0, *cuts, len(marked.text)])]
        input_ids = np.concatenate([part.input_ids for part in parts])
        # Some tokenizers put a space before every part, which would change the text.
        if self.backend.decode(input_ids.tolist(), False) != self.backend.decode(encoding.ids, False):
            return whole
        return Sequence(input_ids=input_ids, loss_mask=np.concatenate([part.loss_mask for part in parts]))

    def _label_part(self, marked: Marked, start: int, end: int) -> Sequence:
        # After a special token, most tokenizers do not add the space that they put at the start of a text.
        anchor = self._anchor if start else ""
        shift = len(anchor) - start
        spans = [(first + shift, last + shift) for first, last in marked.spans if first < end and last > start]
        encoding = self.backend.encode(anchor + marked.text[start:end], add_special_tokens=False)
        input_ids, loss_mask, _ = _label_by_offsets(encoding, spans)
        skipped = 1 if anchor else 0
        return Sequence(input_ids=input_ids[skipped:], loss_mask=loss_mask[skipped:])


def _is_inside_a_token(encoding: Encoding, position: int) -> bool:
    tokens = range(len(encoding))
    token = bisect_right(tokens, position, key=lambda token: encoding.token_to_chars(token)[1])
    return token < len(tokens) and encoding.token_to_chars(token)[0] < position


def _cut_at_spaces(text: str) -> Iterator[str]:
    """Cuts a huge document before a space, where tokenizers cut too."""
    longest = 2 * BATCH_CHARACTERS
    start = 0
    while len(text) - start > longest:
        end = text.rfind(" ", start + BATCH_CHARACTERS, start + longest)
        if end < 0:
            end = start + longest
        yield text[start:end]
        start = end
    yield text[start:]


def _label_by_offsets(encoding: Encoding, spans: list[tuple[int, int]]) -> Sequence:
    """A token is a label if any of its characters is learned. Bisection avoids building the list of all offsets."""
    input_ids = np.array(encoding.ids, np.int32)
    loss_mask = np.zeros(len(input_ids), bool)
    tokens = range(len(input_ids))
    for start, end in spans:
        first = bisect_right(tokens, start, key=lambda token: encoding.token_to_chars(token)[1])
        stop = bisect_left(tokens, end, lo=first, key=lambda token: encoding.token_to_chars(token)[0])
        loss_mask[first:stop] = True
    return Sequence(input_ids=input_ids, loss_mask=loss_mask)
