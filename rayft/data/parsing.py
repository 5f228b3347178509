"""Parses one row of JSON at a time. No schema is inferred, so no row changes because of another."""

from __future__ import annotations

import json
import math
from typing import Any

import numpy as np

from rayft.data.examples import BadRow

MAX_NESTING = 100
_BLOCK = 1 << 20


class _Literal(float):
    """A number that remembers its spelling, so that an answer of 4.50 is learned as written."""

    text: str

    def __new__(cls, text: str) -> _Literal:
        number = super().__new__(cls, text)
        number.text = text
        return number


_DECODER = json.JSONDecoder(parse_float=_Literal)


class Structure:
    """Follows JSON's brackets and strings through a stream of blocks, without parsing it."""

    def __init__(self, depth: int = 0) -> None:
        self.depth = depth
        # The position in the last block of a line break inside a string, which shows that a quote is unmatched.
        self.broken_string = math.inf
        self._quoted = 0
        self._escaped = False

    def scan(self, block: bytes) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The positions of the brackets and commas outside strings, those characters, and the depth after each."""
        plain = (b" " + block[1:] if self._escaped else block).replace(b"\\\\", b"  ").replace(b'\\"', b"  ")
        self._escaped = plain.endswith(b"\\")
        data = np.frombuffer(plain, np.uint8)
        positions = np.flatnonzero(np.frombuffer(plain.translate(_MARKS), bool))
        marks = data[positions]
        quotes = marks == ord('"')
        outside = ((np.cumsum(quotes) + self._quoted) % 2 == 0) & ~quotes
        self._quoted = (self._quoted + int(quotes.sum())) % 2
        breaks = marks == ord("\n")
        self.broken_string = next(iter(positions[breaks & ~outside]), math.inf)
        positions, marks = positions[outside & ~breaks], marks[outside & ~breaks]
        depths = self.depth + np.cumsum(_DEPTH_CHANGE[marks])
        if len(depths):
            self.depth = int(depths[-1])
        return positions, marks, depths


_MARKS = bytes(byte in b'"[]{},\n' for byte in range(256))
_DEPTH_CHANGE = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)])


def parse_json(raw: bytes | str) -> Any:
    data = raw.encode(errors="surrogatepass") if isinstance(raw, str) else raw
    if data.count(b"[") + data.count(b"{") > MAX_NESTING:
        structure = Structure()
        for start in range(0, len(data), _BLOCK):
            if structure.scan(data[start : start + _BLOCK])[2].max(initial=0) > MAX_NESTING:
                raise BadRow("nested too deeply", f"more than {MAX_NESTING} levels")
    try:
        return _DECODER.decode(raw if isinstance(raw, str) else raw.decode())
    except UnicodeDecodeError as error:
        raise BadRow("not UTF-8", f"byte {error.start + 1} of the row; save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        raise BadRow("broken JSON", f"{error.msg.removesuffix(' at')} at character {error.pos + 1}") from None
    except ValueError as error:
        raise BadRow("broken JSON", str(error)) from None


def is_missing(value: Any) -> bool:
    """pandas writes a missing value as NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_text(value: Any, field: str) -> str:
    """Numbers and booleans become the text that stood in the file. Lists and objects have no one right spelling."""
    if isinstance(value, str):
        return value
    if is_missing(value):
        return ""
    if isinstance(value, list | dict | bytes):
        kind = {list: "a list", dict: "an object", bytes: "binary"}[type(value)]
        raise BadRow("not text", f"{field} is {kind}")
    if isinstance(value, bool):
        return json.dumps(value)
    return value.text if isinstance(value, _Literal) else str(value)
