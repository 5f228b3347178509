"""Which tokens of a long sequence stay, for each truncation_strategy that cuts."""

from __future__ import annotations

import numpy as np

from rayft.data.chat import Marked
from rayft.data.examples import Images
from rayft.data.rows import TOO_LONG, BadRow

# The end of a prompt asks for the answer, so a prompt loses its middle.
_KEPT_END_OF_PROMPT = 16


def kept_positions(loss_mask: np.ndarray, max_length: int, strategy: str) -> np.ndarray:
    positions = np.arange(len(loss_mask))
    if strategy == "left":
        return positions[-max_length:]
    if strategy == "right":
        return positions[:max_length]
    return _in_proportion(positions, loss_mask != 0, max_length)


def cut_characters(marked: Marked, limit: int, strategy: str) -> Marked:
    """For a text of over `limit` characters. It keeps all that `kept_positions` could keep of its tokens."""
    if strategy == "left":
        return marked.cut(len(marked.text) - limit, len(marked.text))
    if strategy == "right":
        return marked.cut(0, limit)
    return _without_far_text(marked, limit)


def _without_far_text(marked: Marked, limit: int) -> Marked:
    """Keeps `limit` characters of the first prompt's beginning, of its end, and of what follows it."""
    answer_start = marked.spans[0][0]
    if answer_start <= 2 * limit:
        return marked.cut(0, answer_start + limit)
    moved = marked.cut(answer_start - 2 * limit, answer_start + limit)
    return moved._replace(text=marked.text[:limit] + moved.text[limit:])


def cut_image(max_length: int) -> BadRow:
    return BadRow(TOO_LONG, f"an image is never cut, and not all fit max_length, {max_length}; see --max_pixels")


def after_truncation(images: Images, positions: np.ndarray) -> Images:
    """`positions` are those of the tokens that stay."""
    spans = []
    for span in images.spans:
        start, stop = np.searchsorted(positions, (span.start, span.stop)).tolist()
        if stop - start < len(span):
            raise cut_image(len(positions))
        spans.append(range(start, stop))
    return images._replace(spans=tuple(spans))


def _in_proportion(positions: np.ndarray, is_label: np.ndarray, max_length: int) -> np.ndarray:
    """Whole turns stay while they fit. The prompt and the answer of the next one share the rest."""
    turn_starts = np.flatnonzero(is_label[:-1] & ~is_label[1:]) + 1
    start = max(turn_starts[turn_starts <= max_length], default=0)
    end = min(turn_starts[turn_starts > max_length], default=len(positions))
    turn = positions[start:end]
    prompt = turn[~is_label[turn]]
    answer = turn[is_label[turn]]
    room = max_length - start
    answer = answer[: _answer_share(len(prompt), len(answer), room)]
    prompt_room = min(len(prompt), room - len(answer))
    ending = min(_KEPT_END_OF_PROMPT, prompt_room // 2)
    return np.concatenate([positions[:start], prompt[: prompt_room - ending], prompt[len(prompt) - ending :], answer])


def _answer_share(prompt: int, answer: int, room: int) -> int:
    """LLaMA-Factory's rule: a side that needs under half of the room stays whole."""
    if 2 * answer < room:
        return answer
    if 2 * prompt < room:
        return room - prompt
    return room * answer // (prompt + answer)
