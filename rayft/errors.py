"""The ways in which a run fails, and text that is fit for a message."""

import re

from rayft.credentials import redact


class InputError(ValueError):
    """A mistake in the settings, the data or the model's files. The message names the cause and the cure."""


class TrainingError(RuntimeError):
    """The run started and could not finish."""


class Fault(TrainingError):
    """A process or a node failed. Unlike other errors, this one may not happen again."""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in one of ours."""
    return next(iter(redact(str(error)).strip().splitlines()), type(error).__name__)[:300]


def printable(text: str) -> str:
    """Users' text stays text: its control characters are spelled out, so that they cannot drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], redact(text))
