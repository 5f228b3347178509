"""The two ways in which a run fails."""


class InputError(ValueError):
    """A mistake in the settings, the data or the model's files. The message names the cause and the cure."""


class TrainingError(RuntimeError):
    """The run started and could not finish."""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:300]
