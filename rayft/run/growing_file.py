"""A file that others can read while a command appends to it."""

from __future__ import annotations

import json
import math
import tempfile
import time
from typing import Any

from rayft import storage
from rayft.data.examples import Reject
from rayft.data.lines import LineNumbers, place_by_byte

_UPLOAD_SECONDS = 15


def json_line(values: dict[str, Any]) -> bytes:
    return json.dumps(values).encode() + b"\n"


def reject_line(reject: Reject, line_of: LineNumbers) -> bytes:
    """A line of rejected.jsonl."""
    origin = reject.origin
    line = line_of(origin)
    detail = reject.detail if line else f"{place_by_byte(origin)}: {reject.detail}"
    return json_line({"source": origin.source, "line": line, "reason": reject.reason, "detail": detail})


class GrowingFile:
    """An object store cannot append, so there the file is uploaded again from time to time."""

    def __init__(self, location: str) -> None:
        self._location = location
        self._is_remote = storage.is_uri(location)
        self._file = tempfile.TemporaryFile() if self._is_remote else open(location, "a+b")  # noqa: SIM115 (see close)
        self._uploaded_at = -math.inf
        self._uploaded_size: int | None = None

    def append(self, content: bytes) -> None:
        self._file.write(content)
        self._file.flush()
        if time.monotonic() - self._uploaded_at >= _UPLOAD_SECONDS:
            self.publish()

    def content(self) -> bytes:
        self._file.seek(0)
        return self._file.read()

    def replace(self, content: bytes) -> None:
        self._file.seek(0)
        self._file.truncate()
        self._uploaded_size = None
        self.append(content)

    def publish(self) -> None:
        if self._is_remote and self._file.tell() != self._uploaded_size:
            storage.write(self._location, self.content())
            self._uploaded_at = time.monotonic()
            self._uploaded_size = self._file.tell()

    def close(self) -> None:
        with self._file:
            self.publish()
