"""Raw text, which is learned whole."""

from __future__ import annotations

from rayft.data.columns import Columns
from rayft.data.formats.base import Document, Fields, Format
from rayft.data.rows import RowKind


def _matches(columns: Columns) -> bool:
    if "text" in columns.chosen:
        return True
    return columns.has("text") and not columns.has_any("messages", "prompt", "response")


def _read(fields: Fields) -> Document:
    return Document(fields.text("text"))


FORMAT = Format(name="text", kind=RowKind.DOCUMENT, purposes=("text",), matches=_matches, read=_read)
