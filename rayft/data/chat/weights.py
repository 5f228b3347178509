"""Finds where the marked turns and parts of a chat are in its rendered texts."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import count

from rayft.data.chat.dialect import CLOSE_THINK, OPEN_THINK
from rayft.data.chat.turns import Marked, WeightedRange
from rayft.data.marks import UNSUPPORTED_WEIGHT, Piece
from rayft.data.messages import TurnWeights
from rayft.data.parts import joined
from rayft.data.rows import BadRow

_THINK_TAG = re.compile(f"{OPEN_THINK}|{CLOSE_THINK}")


def with_weights(texts: list[Marked], weights: dict[int, TurnWeights]) -> list[Marked]:
    """The spans of `texts` are the learned turns in their order, by which `weights` has them."""
    numbers = count()
    weighted = []
    for marked in texts:
        ranges: list[WeightedRange] = []
        for start, end in marked.spans:
            turn = weights.get(next(numbers))
            if turn:
                ranges.append(WeightedRange(start, end, turn.whole))
                ranges += _ranges_of_parts(marked.text, start, end, turn)
        weighted.append(marked._replace(weights=tuple(ranges)))
    return weighted


def _ranges_of_parts(text: str, start: int, end: int, turn: TurnWeights) -> Iterator[WeightedRange]:
    """Without the white space around each part, which tokenizers join to the next word."""
    position = start
    for pieces in (turn.reasoning, turn.content):
        # Starting from the whole text keeps a short part from being found in what the template writes before it.
        position = max(position, text.find(joined(list(pieces)).strip(), position, end))
        for piece in _without_think_tags(pieces):
            found = text.find(piece.text, position, end)
            if found < 0:
                cure = "mark the whole message, or use another --chat_template"
                raise BadRow(UNSUPPORTED_WEIGHT, f"the template changes the text of a part; {cure}")
            position = found + len(piece.text)
            if piece.weight != 1:
                yield WeightedRange(found, position, turn.whole * piece.weight, is_part=True)


def _without_think_tags(pieces: tuple[Piece, ...]) -> Iterator[Piece]:
    """The template writes its own."""
    for piece in pieces:
        for text in _THINK_TAG.split(piece.text):
            if text.strip():
                yield Piece(text.strip(), piece.weight)
