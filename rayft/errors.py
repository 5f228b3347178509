"""The errors that a run raises, and helpers that make text safe to show in a message."""

import re

from rayft.credentials import redact

_MAX_QUOTED_CHARACTERS = 300
# Control characters other than tab and newline, and surrogates, which stand for bytes that were not UTF-8.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class InputError(ValueError):
    """A mistake in the settings, the data or the model's files. The message names the cause and the fix."""


class TrainingError(RuntimeError):
    """The run started and could not finish."""


class Fault(TrainingError):
    """A process or a node failed. Unlike other errors, this one may not happen again."""


def command_to_resume(overwrites: bool) -> str:
    """For advice. Not "without the flag", since a recipe may have set it."""
    return "the same command with --overwrite_output_dir false" if overwrites else "the same command"


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in one of ours."""
    lines = redact(str(error)).strip().splitlines()
    if not lines:
        return type(error).__name__
    return lines[0][:_MAX_QUOTED_CHARACTERS]


def printable(text: str) -> str:
    """Hides secrets, and escapes control characters so that a user's text cannot control the terminal."""
    return _UNPRINTABLE.sub(_escape, redact(text))


def _escape(match: re.Match[str]) -> str:
    return match[0].encode("unicode_escape").decode()
