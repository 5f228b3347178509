"""Tokenizes with `fastokens`, which is several times as fast as `tokenizers` but returns no offsets.

A byte-level token stands for fixed bytes, so the offsets follow from the ids wherever those spell the text exactly.
Every other text is left to `tokenizers`.
"""

from __future__ import annotations

import os

import numpy as np
from tokenizers import Tokenizer
from tokenizers.decoders import ByteLevel

from rayft.data.chat import Marked
from rayft.data.examples import Sequence

# The pool has an actor for each core.
os.environ.setdefault("FASTOKENS_BPE_THREADS", "1")

# Byte-level vocabularies write these bytes as themselves, and the others as the characters from 256 on.
_VISIBLE_BYTES = {*range(33, 127), *range(161, 173), *range(174, 256)}
_OTHER_BYTES = sorted(set(range(256)) - _VISIBLE_BYTES)
_CHARACTER_TO_BYTE = dict(enumerate(_OTHER_BYTES, start=256))


class FastTokenizer:
    """Raises ValueError for a tokenizer that it cannot replace."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        import fastokens

        if not isinstance(tokenizer.decoder, ByteLevel):
            raise ValueError("its tokens are not bytes")
        self._encode = fastokens.Tokenizer.from_json_str(tokenizer.to_str()).encode
        vocabulary = tokenizer.get_vocab()
        # Arrays by token id, so that a text needs no Python loop over its tokens.
        self._token_bytes = np.full(max(vocabulary.values()) + 1, b"", dtype=object)
        for token, token_id in vocabulary.items():
            self._token_bytes[token_id] = token.translate(_CHARACTER_TO_BYTE).encode("latin-1", "ignore")
        for token_id, added in tokenizer.get_added_tokens_decoder().items():
            self._token_bytes[token_id] = added.content.encode()
        self._token_sizes = np.array([len(spelling) for spelling in self._token_bytes])

    def label(self, marked: Marked) -> Sequence | None:
        """A token is a label if any of its bytes is learned.

        None if the ids do not spell the text, or if a token reaches from a prompt into its answer.
        """
        text = marked.text
        try:
            input_ids = np.array(self._encode(text).ids, np.int32)
        except ValueError:
            return None
        if b"".join(self._token_bytes.take(input_ids).tolist()) != text.encode():
            return None
        token_starts = np.zeros(len(input_ids) + 1, np.int64)
        self._token_sizes.take(input_ids).cumsum(out=token_starts[1:])
        loss_mask = np.zeros(len(input_ids), bool)
        byte_offsets = _byte_offsets(marked)
        for start, end in marked.spans:
            first_byte = byte_offsets[start]
            first = token_starts.searchsorted(first_byte, "right") - 1
            if token_starts[first] < first_byte:
                return None
            stop = token_starts.searchsorted(byte_offsets[end])
            loss_mask[first:stop] = True
        return Sequence(input_ids=input_ids, loss_mask=loss_mask)


def _byte_offsets(marked: Marked) -> dict[int, int]:
    """For each end of a span. After truncation on the left, a span may start before the text."""
    offsets = {}
    characters = 0
    size = 0
    for position in sorted(position for span in marked.spans for position in span):
        if position > characters:
            size += len(marked.text[characters:position].encode())
            characters = position
        offsets[position] = size
    return offsets
