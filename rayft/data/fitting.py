"""Fits a row's sequences to max_length and to the model's vocabulary, and makes examples of them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from rayft.data.examples import Example, Sequence
from rayft.data.rows import TOO_LONG, BadRow
from rayft.data.truncation import after_truncation, kept_positions


class Limits(NamedTuple):
    max_length: int
    truncation: str
    embedding_rows: int

    def positions_to_keep(self, sequence: Sequence) -> np.ndarray:
        """Of a sequence that is too long."""
        if self.truncation == "delete":
            detail = f"{len(sequence.input_ids):,} tokens; max_length is {self.max_length}"
            if sequence.images:
                image_tokens = sum(map(len, sequence.images.spans))
                detail += f"; images take {image_tokens:,}, see --max_pixels and --processor_kwargs"
            raise BadRow(TOO_LONG, detail)
        return kept_positions(sequence.loss_mask, self.max_length, self.truncation)

    def check_ids(self, sequence: Sequence) -> None:
        input_ids = sequence.input_ids
        if sequence.images:
            # A model may have no embedding for the token that an image's features replace.
            input_ids = np.delete(input_ids, np.concatenate(sequence.images.spans))
        if input_ids.min() < 0 or input_ids.max() >= self.embedding_rows:
            raise BadRow("unknown token id", f"the model has ids 0 to {self.embedding_rows - 1}")


def supervised_examples(sequences: list[Sequence], weight: float, limits: Limits) -> list[Example]:
    """Each sequence becomes an example if it still has a label."""
    examples = []
    is_truncated = False
    for sequence in sequences:
        if len(sequence.input_ids) > limits.max_length:
            sequence = at_positions(sequence, limits.positions_to_keep(sequence))
            is_truncated = True
        sequence.loss_mask[:1] = False
        # Scaling comes first, since a tiny weight is 0 in float32.
        if weight != 1 or sequence.loss_mask.dtype != bool:
            sequence = _scaled(sequence, weight)
        if not sequence.loss_mask.any():
            continue
        limits.check_ids(sequence)
        examples.append(Example(sequence))
    if not examples and is_truncated:
        raise BadRow(TOO_LONG, f"no label is left within max_length, {limits.max_length}")
    if not examples:
        raise BadRow("no answer", "no token is a label")
    return examples


def at_positions(sequence: Sequence, positions: np.ndarray) -> Sequence:
    images = sequence.images and after_truncation(sequence.images, positions)
    return Sequence(input_ids=sequence.input_ids[positions], loss_mask=sequence.loss_mask[positions], images=images)


def _scaled(sequence: Sequence, weight: float) -> Sequence:
    weights = sequence.loss_mask.astype(np.float32) * np.float32(weight)
    is_label = weights != 0
    return sequence._replace(loss_mask=is_label if (weights[is_label] == 1).all() else weights)
