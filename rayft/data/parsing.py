"""Parses one row of JSON at a time. No schema is inferred, so no row changes because of another."""

from __future__ import annotations

import json
import math
from typing import Any, NamedTuple

import numpy as np

from rayft.data.rows import BadRow

MAX_NESTING = 100
_SCAN_BLOCK_BYTES = 1 << 20

# Lookup tables with an entry for each byte value.
_IS_SPECIAL = bytes(byte in b'"[]{},\n' for byte in range(256))
_DEPTH_CHANGE = np.zeros(256, np.int64)
_DEPTH_CHANGE[list(b"[{")] = 1
_DEPTH_CHANGE[list(b"]}")] = -1

_TYPE_NAMES = {list: "a list", dict: "an object", bytes: "binary"}


class _SpelledFloat(float):
    """A number that remembers its spelling, so that an answer of 4.50 is learned as written."""

    text: str

    def __new__(cls, text: str) -> _SpelledFloat:
        number = super().__new__(cls, text)
        number.text = text
        return number


_DECODER = json.JSONDecoder(parse_float=_SpelledFloat)


class Punctuation(NamedTuple):
    """The brackets and commas of a block that are outside strings."""

    indices: np.ndarray
    characters: np.ndarray
    # The nesting depth after each.
    depths: np.ndarray


class JsonScanner:
    """Follows JSON's brackets and strings through a stream of blocks, without parsing it."""

    def __init__(self, depth: int = 0) -> None:
        self.depth = depth
        # The index in the last block of the first newline inside a string. It shows that a quote is unmatched.
        self.newline_in_string = math.inf
        # 1 if the last block ended inside a string.
        self._open_quotes = 0
        self._ended_in_backslash = False

    def scan(self, block: bytes) -> Punctuation:
        block = self._blank_escapes(block)
        indices = np.flatnonzero(np.frombuffer(block.translate(_IS_SPECIAL), bool))
        characters = np.frombuffer(block, np.uint8)[indices]

        # A character is outside strings if an even number of quotes comes before it.
        is_quote = characters == ord('"')
        quotes_so_far = np.cumsum(is_quote) + self._open_quotes
        is_outside = (quotes_so_far % 2 == 0) & ~is_quote
        self._open_quotes = (self._open_quotes + int(is_quote.sum())) % 2

        is_newline = characters == ord("\n")
        self.newline_in_string = next(iter(indices[is_newline & ~is_outside]), math.inf)

        is_punctuation = is_outside & ~is_newline
        punctuation = characters[is_punctuation]
        depths = self.depth + np.cumsum(_DEPTH_CHANGE[punctuation])
        if len(depths):
            self.depth = int(depths[-1])
        return Punctuation(indices=indices[is_punctuation], characters=punctuation, depths=depths)

    def _blank_escapes(self, block: bytes) -> bytes:
        """Replaces escaped backslashes and quotes by spaces, so that each remaining quote opens or closes a string."""
        if self._ended_in_backslash:
            block = b" " + block[1:]
        block = block.replace(b"\\\\", b"  ").replace(b'\\"', b"  ")
        self._ended_in_backslash = block.endswith(b"\\")
        return block


def parse_json(raw: bytes | str) -> Any:
    _check_nesting(raw.encode(errors="surrogatepass") if isinstance(raw, str) else raw)
    try:
        text = raw if isinstance(raw, str) else raw.decode()
        return _DECODER.decode(text)
    except UnicodeDecodeError as error:
        raise BadRow("not UTF-8", f"byte {error.start + 1} of the row; save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        problem = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
        if error.msg == "Extra data" and text[error.pos :].strip() == ",":
            problem += "; remove the comma after the row"
        raise BadRow("broken JSON", problem) from None
    except ValueError as error:
        raise BadRow("broken JSON", str(error)) from None


def _check_nesting(data: bytes) -> None:
    """The parser is recursive, so a deeply nested row is rejected before it gets there."""
    if data.count(b"[") + data.count(b"{") <= MAX_NESTING:
        return
    scanner = JsonScanner()
    for start in range(0, len(data), _SCAN_BLOCK_BYTES):
        depths = scanner.scan(data[start : start + _SCAN_BLOCK_BYTES]).depths
        if depths.max(initial=0) > MAX_NESTING:
            raise BadRow("nested too deeply", f"more than {MAX_NESTING} levels")


def is_missing(value: Any) -> bool:
    """pandas writes a missing value as NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_text(value: Any, field: str) -> str:
    """Numbers and booleans become the text that the file has. Lists and objects have no single right spelling."""
    if isinstance(value, str):
        return value
    if is_missing(value):
        return ""
    if isinstance(value, dict) and "0" in value:
        raise BadRow("not text", f'{field} is a whole column; from pandas, save with orient="records"')
    if isinstance(value, list | dict | bytes):
        raise BadRow("not text", f"{field} is {_TYPE_NAMES[type(value)]}")
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, _SpelledFloat):
        return value.text
    return str(value)


def parse_if_text(value: Any, column: str) -> Any:
    """Tables, and many JSON files, keep nested values as JSON text."""
    if not isinstance(value, str):
        return value
    if not value.strip():
        return None
    try:
        return parse_json(value)
    except BadRow as error:
        raise BadRow(error.reason, f"in {column}: {error.detail}") from None


def as_list(value: Any, column: str) -> list[Any]:
    value = parse_if_text(value, column)
    if is_missing(value):
        return []
    if not isinstance(value, list):
        raise BadRow("malformed messages", f"{column} is not a list")
    return value


def is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def lower_keys(value: dict[Any, Any]) -> dict[str, Any]:
    """Also without the keys whose value is null."""
    return {str(key).strip().lower(): item for key, item in value.items() if item is not None}


def valid_unicode(text: str) -> str:
    """JSON can hold lone surrogates, which UTF-8 and so Arrow cannot. They are written as escapes."""
    return text.encode(errors="backslashreplace").decode()
