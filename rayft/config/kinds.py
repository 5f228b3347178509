"""The kinds of value that settings take. Every number has a range."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

# Recipes use numbers as large as these to mean "never". The first fits 64 bits, and the second float32.
_LARGEST_COUNT = 2**63 - 1
_LARGEST_NUMBER = 1e36
MOST_TOKENS = 10**9
MOST_WORKERS = 100_000


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def as_list(value: Any) -> Any:
    if value is None:
        return []
    return [value] if isinstance(value, str | os.PathLike) else value


def as_object(value: Any, example: str) -> dict[str, Any]:
    """From a mapping, or from its JSON text. Raises `ValueError`, which shows the example."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if not isinstance(value, dict):
        raise ValueError(f"must be a JSON object, as in '{example}'")
    return value


Location = Annotated[str, BeforeValidator(_as_text), Field(min_length=1)]
Locations = Annotated[list[Location], BeforeValidator(as_list)]
Strategy = Literal["ddp", "zero1", "zero2", "zero3", "fsdp"]
Optimizer = Literal["adamw", "adamw_8bit", "adafactor", "muon"]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Count = Annotated[int, Field(ge=1, le=_LARGEST_COUNT)]
CountFromZero = Annotated[int, Field(ge=0, le=_LARGEST_COUNT)]
Size = Annotated[int, Field(ge=1, le=MOST_TOKENS)]
Processes = Annotated[int, Field(ge=1, le=MOST_WORKERS)]
Positive = Annotated[float, Field(gt=0, le=_LARGEST_NUMBER)]
NonNegative = Annotated[float, Field(ge=0, le=_LARGEST_NUMBER)]


def describe_range(schema: dict[str, Any]) -> str | None:
    """From a setting's JSON schema. None if it is no number."""
    for part in (*schema.get("anyOf", ()), schema.get("items", {})):
        text = describe_range(part) if part else None
        if text:
            return text
    low = schema.get("minimum", schema.get("exclusiveMinimum"))
    high = schema.get("maximum", schema.get("exclusiveMaximum"))
    if low is None or high is None:
        return None
    if low == high:
        return _number(low)
    if "minimum" in schema and "maximum" in schema:
        return f"from {_number(low)} to {_number(high)}"
    lower = "at least" if "minimum" in schema else "above"
    upper = "at most" if "maximum" in schema else "below"
    return f"{lower} {_number(low)} and {upper} {_number(high)}"


def _number(value: float) -> str:
    if value == _LARGEST_COUNT:
        return "2^63 - 1"
    if value == _LARGEST_NUMBER:
        return "1e36"
    return f"{value:,}".removesuffix(".0")
