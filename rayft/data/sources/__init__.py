"""Finds the data that an entry of `dataset` names."""

from __future__ import annotations

from rayft import storage
from rayft.data.sources.base import File, Source
from rayft.data.sources.jsonl import JsonLines
from rayft.errors import InputError

CHUNK_BYTES = 16 << 10


def open_source(name: str, chunk_bytes: int = CHUNK_BYTES) -> Source:
    location = storage.absolute(name)
    found = storage.info(location)
    if not found.is_file:
        raise InputError(f"There is no file {name}. Give the path of a JSONL file.")
    if not found.size:
        raise InputError(f"{name} is empty.")
    return JsonLines(name, File(name, location, found.size), chunk_bytes)
