"""The ranges of the numbers that are options of one command, and not settings of `Config`."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any

from rayft.config.kinds import MOST_TOKENS
from rayft.errors import InputError

# Dividing by a smaller one would overflow.
_LOWEST_TEMPERATURE = 1e-20
_HIGHEST_TEMPERATURE = 1000
_WHOLE_NUMBERS = {
    "max_new_tokens": (1, MOST_TOKENS),
    "top_k": (0, MOST_TOKENS),
    "devices_per_worker": (1, 64),
    "max_concurrent_trials": (1, 256),
}


def check_option(name: str, value: Any) -> Any:
    """The number, also from its text."""
    if name in _WHOLE_NUMBERS:
        return _whole_number(name, value)
    number = math.nan
    with suppress(ValueError, TypeError):
        number = float(value)
    if name == "top_p":
        is_allowed = 0 < number <= 1
        allowed = "a number above 0 and at most 1"
    else:
        is_allowed = number == 0 or _LOWEST_TEMPERATURE <= number <= _HIGHEST_TEMPERATURE
        allowed = f"0, or a number from {_LOWEST_TEMPERATURE:g} to {_HIGHEST_TEMPERATURE:g}"
    if not is_allowed:
        raise InputError(f"--{name} takes {allowed} (got {value!r}).")
    return number


def _whole_number(name: str, value: Any) -> int:
    lowest, highest = _WHOLE_NUMBERS[name]
    with suppress(ValueError):
        # Through its text, so that 1.5 and True are refused.
        number = int(str(value))
        if lowest <= number <= highest:
            return number
    raise InputError(f"--{name} takes a whole number from {lowest} to {highest:,} (got {value!r}).")
