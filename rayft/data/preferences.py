"""The examples of preference data, from its tokens."""

from __future__ import annotations

from itertools import count

import numpy as np

from rayft.config.objectives import Feedback
from rayft.data.examples import Example, Sequence
from rayft.data.fitting import Limits, at_positions
from rayft.data.formats import Reading
from rayft.data.images.references import MISPLACED
from rayft.data.marks import UNSUPPORTED_WEIGHT
from rayft.data.rows import IDENTICAL_ANSWERS, TOO_LONG, BadRow, flag_to_ignore


def preference_examples(sides: list[Sequence], reading: Reading, feedback: Feedback, limits: Limits) -> list[Example]:
    """Where answers are labelled, a pair gives a good and a bad one."""
    if reading.weight != 1:
        cure = flag_to_ignore(reading.layout.weight_column)
        raise BadRow(UNSUPPORTED_WEIGHT, f"preferences have none but 0 and 1; use {cure}")
    sides = _fit_sides(sides, limits)
    for side in sides:
        limits.check_ids(side)
    if feedback == Feedback.PAIRS:
        return [Example(*sides)]
    first, *rejected = sides
    return [Example(first, is_good=reading.is_good), *(Example(side, is_good=False) for side in rejected)]


def _fit_sides(sides: list[Sequence], limits: Limits) -> list[Sequence]:
    """One answer, or the two of a pair. Raises `BadRow` unless each keeps a prompt and an answer.

    Both sides lose the same positions, so they keep the same prompt.
    """
    for side in sides:
        side.loss_mask[:1] = False
        if not side.loss_mask.any():
            raise BadRow("no answer", "no token is a label")
        if not np.isin(side.loss_mask, (0, 1)).all():
            raise BadRow(UNSUPPORTED_WEIGHT, "preferences have no weights but 0 and 1; remove them")
        if side.images and side.images.spans[-1].start > (side.loss_mask != 0).argmax():
            raise BadRow(MISPLACED, "preferences have images only in the prompt, before the answers")
    sides = [side._replace(loss_mask=side.loss_mask != 0) for side in sides]
    if _are_identical(sides):
        raise BadRow(IDENTICAL_ANSWERS, "chosen and rejected have the same tokens")
    max_length = limits.max_length
    longest = max(sides, key=lambda side: len(side.input_ids))
    if len(longest.input_ids) <= max_length:
        return sides
    kept = limits.positions_to_keep(longest)
    sides = [at_positions(side, kept[kept < len(side.input_ids)]) for side in sides]
    if not all(side.loss_mask.any() and not side.loss_mask[0] for side in sides):
        raise BadRow(TOO_LONG, f"a prompt and an answer do not both fit max_length, {max_length}")
    if _are_identical(sides):
        raise BadRow(TOO_LONG, f"the answers differ only beyond max_length, {max_length}")
    return sides


def _are_identical(sides: list[Sequence]) -> bool:
    return len(sides) == 2 and np.array_equal(sides[0].input_ids, sides[1].input_ids)


def mismatched(examples: list[Example], rows: list[int], max_length: int) -> tuple[Example, ...]:
    """For KTO's reference point: each prompt with the nearest earlier answer of another row, cut to fit max_length.

    `rows` has the content hash of each example's row. The first takes the last answer. A step of one row has none.
    """
    if len(set(rows)) < 2:
        return ()
    own = [example.sequences[0] for example in examples]
    mismatches = []
    for index, sequence in enumerate(own):
        neighbour = next(own[other] for other in count(index - 1, -1) if rows[other] != rows[index])
        prompt_end = sequence.loss_mask.argmax()
        answer_start = neighbour.loss_mask.argmax()
        input_ids = np.concatenate([sequence.input_ids[:prompt_end], neighbour.input_ids[answer_start:]])
        loss_mask = np.concatenate([sequence.loss_mask[:prompt_end], neighbour.loss_mask[answer_start:]])
        mismatch = sequence._replace(input_ids=input_ids[:max_length], loss_mask=loss_mask[:max_length])
        mismatches.append(Example(mismatch))
    return tuple(mismatches)
