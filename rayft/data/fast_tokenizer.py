"""Tokenizes with `fastokens`, which is several times as fast as `tokenizers` but tells no offsets.

A byte-level token stands for fixed bytes, so the offsets follow from the ids wherever those spell the text exactly.
Every other text is left to `tokenizers`.
"""

from __future__ import annotations

import os
from bisect import bisect_left, bisect_right
from itertools import accumulate

import numpy as np
from tokenizers import Tokenizer
from tokenizers.decoders import ByteLevel

from rayft.data.chat import Marked
from rayft.data.examples import Sequence

# The pool has an actor for each core.
os.environ.setdefault("FASTOKENS_BPE_THREADS", "1")

# Byte-level vocabularies write these bytes as themselves, and the others as the characters from 256 on.
_VISIBLE = {*range(33, 127), *range(161, 173), *range(174, 256)}
_TO_BYTES = dict(enumerate(sorted({*range(256)} - _VISIBLE), start=256))


class FastTokenizer:
    """Raises ValueError for a tokenizer that it cannot stand in for."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        import fastokens

        if not isinstance(tokenizer.decoder, ByteLevel):
            raise ValueError("its tokens are not bytes")
        self._encode = fastokens.Tokenizer.from_json_str(tokenizer.to_str()).encode
        self._bytes = {
            number: token.translate(_TO_BYTES).encode("latin-1", "ignore")
            for token, number in tokenizer.get_vocab().items()
        } | {number: token.content.encode() for number, token in tokenizer.get_added_tokens_decoder().items()}

    def label(self, marked: Marked) -> Sequence | None:
        """A token is a label if any of its bytes is learned."""
        text = marked.text
        try:
            ids = self._encode(text).ids
        except ValueError:
            return None
        pieces = list(map(self._bytes.__getitem__, ids))
        if b"".join(pieces) != text.encode():
            return None
        learned, edges = np.zeros(len(ids), bool), [0, *accumulate(map(len, pieces))]
        for span in marked.spans:
            start, end = (len(text[: max(0, place)].encode()) for place in span)
            learned[bisect_right(edges, start) - 1 : bisect_left(edges, end)] = True
        return Sequence(np.array(ids, np.int32), learned)
