"""Looks at the first rows of local data, since some defaults of the tools hold only for rows with images."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from rayft.recipes.files import load_json
from rayft.recipes.rules import Settings, as_list

_HEAD_CHARACTERS = 1 << 20
_MOST_ROWS = 200
_MOST_FOLDER_ENTRIES = 1000
_SUFFIXES = (".json", ".jsonl", ".parquet")
_IMAGE_COLUMNS = ("images", "image")
# As in rows.jsonl[:10%] or rows.jsonl#500.
_CHOICE_OF_ROWS = re.compile(r"(\[[-\d%:]+\])?(#\d+)?$")
_BETWEEN_ROWS = re.compile(r"[\s,\[]*")


@dataclass(kw_only=True)
class FirstRows:
    # Those that have a value in some row, under their own names and those that `columns` gives them.
    columns: set[str] = field(default_factory=set)
    has_images: bool = False
    # An image's relative path, which shows where such paths start.
    relative_path: str | None = None
    # Some data is remote, or of a kind that is not read here.
    is_partial: bool = False

    def path_starts_at(self, folder: str) -> bool:
        return self.relative_path is not None and os.path.isfile(os.path.join(folder, self.relative_path))


def read_first_rows(settings: Settings) -> FirstRows:
    found = FirstRows()
    renames = renames_of(settings)
    for entry in as_list(settings.get("dataset", [])):
        rows = _rows(_CHOICE_OF_ROWS.sub("", str(entry)))
        found.is_partial |= not rows
        for row in rows:
            renamed = {str(renames.get(name, name)): value for name, value in row.items() if value}
            found.columns |= renamed.keys()
            for image in _images(renamed):
                found.has_images = True
                found.relative_path = found.relative_path or _relative_path(image)
    return found


def renames_of(settings: Settings) -> Settings:
    """`columns`, which is JSON as a flag. `Config` reports a wrong value."""
    columns = settings.get("columns", {})
    try:
        columns = load_json(columns) if isinstance(columns, str) else columns
    except ValueError:
        return {}
    return columns if isinstance(columns, dict) else {}


def _rows(location: str) -> list[Settings]:
    """Empty if they cannot be read. The run itself reports that."""
    try:
        path = Path(location)
        files = sorted(islice(path.iterdir(), _MOST_FOLDER_ENTRIES)) if path.is_dir() else [path]
        file = next((file for file in files if file.suffix in _SUFFIXES and file.is_file()), None)
        # The JSON files of a folder from `save_to_disk` are no rows.
        if file is None or (path / "state.json") in files:
            return []
        return _parquet_columns(file) if file.suffix == ".parquet" else list(islice(_json_rows(file), _MOST_ROWS))
    except (OSError, ValueError):
        return []


def _parquet_columns(file: Path) -> list[Settings]:
    """One made-up row, since a group of real ones with images may be huge."""
    from pyarrow import parquet

    return [dict.fromkeys(parquet.read_schema(file).names, True)]


def _json_rows(file: Path) -> Iterator[Settings]:
    """Of a list, or of one row per line."""
    with file.open(encoding="utf-8-sig", errors="replace") as opened:
        text = opened.read(_HEAD_CHARACTERS)
    decoder = json.JSONDecoder()
    position = 0
    while True:
        gap = _BETWEEN_ROWS.match(text, position)
        assert gap
        try:
            row, position = decoder.raw_decode(text, gap.end())
        except (ValueError, RecursionError):
            return
        if isinstance(row, dict):
            yield row


def _images(row: Settings) -> Iterator[Any]:
    for name in _IMAGE_COLUMNS:
        yield from as_list(row.get(name, []))
    for message in as_list(row.get("messages", [])):
        parts = as_list(message.get("content")) if isinstance(message, dict) else []
        yield from (part for part in parts if isinstance(part, dict) and part.get("type") in ("image", "image_url"))


def _relative_path(image: Any) -> str | None:
    path = (image.get("path") or image.get("image")) if isinstance(image, dict) else image
    if not isinstance(path, str) or ":" in path or os.path.isabs(path):
        return None
    return path
