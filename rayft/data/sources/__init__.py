"""Finds the data that an entry of `dataset` names."""

from __future__ import annotations

import os
import re

from rayft import storage
from rayft.data.sources.base import CHUNK_BYTES
from rayft.data.sources.files import Files
from rayft.data.sources.hub import could_be_on_hub, hub_files
from rayft.data.sources.listing import list_files
from rayft.data.sources.sampled import Sampled
from rayft.data.sources.streams import reading
from rayft.errors import InputError


def split_count(entry: str) -> tuple[str, int | None]:
    found = re.fullmatch(r"(.+)#(\d+)", entry, re.S)
    return (found[1], int(found[2])) if found and not os.path.exists(entry) else (entry, None)


def anchored(entry: str) -> str:
    """The entry in a form that means the same from any directory."""
    return entry if could_be_on_hub(split_count(entry)[0]) else storage.absolute(entry)


def open_source(entry: str, seed: int, validation: bool = False, chunk_bytes: int = CHUNK_BYTES) -> Files | Sampled:
    name, count = split_count(entry)
    name = name.removeprefix("hf://datasets/")
    with reading(name):
        found, notes = hub_files(name, validation) if could_be_on_hub(name) else list_files(name, validation)
    if not found:
        place = "" if storage.absolute(name) == name else f" in {os.getcwd()}"
        raise InputError(f"There is no file or folder {name}{place}.")
    files = Files(name, found, notes, chunk_bytes, counted=count is not None)
    return files if count is None else Sampled(entry, files, count, seed)
