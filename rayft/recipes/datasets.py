"""Turns a tool's description of a data set into an entry of `dataset`, and into `columns`."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from rayft.data.roles import ROLE_OF_ALIAS
from rayft.errors import InputError
from rayft.recipes.rules import Draft, as_list, as_mapping

_SLICED_SPLIT = re.compile(r"(?P<split>[\w.-]+)(?P<rows>\[-?\d*%?:-?\d*%?\])?")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_DATA_FILE = re.compile(r".*\.(jsonl?|csv|tsv|txt|parquet|arrow)(\.\w+)?", re.IGNORECASE)
# `load_dataset` takes these as a path, with the files in data_files.
_BUILDERS = ("json", "csv", "parquet", "arrow", "text")
_ROLE_KEYS = ("role", "from")
_CONTENT_KEYS = ("content", "value", "text")


def entries_of(
    path: Any, subset: Any = None, split: Any = None, data_files: Any = None, folder: Any = None
) -> list[str]:
    """For the arguments of `datasets.load_dataset`."""
    if not path or not isinstance(path, str):
        raise InputError("it has no path")
    match = _SLICED_SPLIT.fullmatch(str(split or "train").replace(" ", ""))
    if not match:
        raise InputError(f"rayft reads one split or a range of its rows, such as train[:10%], and not {split}")
    rows = match["rows"] or ""
    is_local = os.path.exists(path) or bool(_DATA_FILE.fullmatch(path)) or not _HUB_ID.fullmatch(path)
    if isinstance(data_files, dict):
        data_files = data_files.get(match["split"])
    files = [str(name) for name in as_list(data_files or [])]
    if path in _BUILDERS and files:
        return _with_rows(files, rows)
    if files or folder:
        root = path if is_local else f"hf://datasets/{path}"
        return _with_rows([os.path.join(root, str(folder or ""), name).rstrip("/") for name in files or [""]], rows)
    if is_local:
        return _with_rows(_local_split(path, match["split"]), rows)
    entry = f"{path}:{subset}" if subset else path
    if match["split"] != "train":
        entry += f"@{match['split']}"
    return [entry + rows]


def _with_rows(locations: list[str], rows: str) -> list[str]:
    if len(locations) > 1 and rows:
        raise InputError("a range of rows is taken of one file, folder or pattern, and not of a list")
    return [location + rows for location in locations]


def _local_split(path: str, split: str) -> list[str]:
    """As `datasets` does, this finds a folder's splits from the names of its files."""
    if not os.path.isdir(path) or os.path.exists(os.path.join(path, "state.json")):
        return [path]
    if os.path.isdir(os.path.join(path, split)):
        return [os.path.join(path, split)]
    # It imports Arrow.
    from rayft.data.sources.base import DATA_VERSION
    from rayft.data.sources.hub_splits import paths_by_split

    names = sorted(str(file.relative_to(path)) for file in Path(path).rglob("*") if file.is_file())
    splits, left_out = paths_by_split(path, None, None, names, DATA_VERSION)
    if split not in splits:
        raise InputError(f"it has no split {split}, only {', '.join(splits)}")
    return [path] if len(splits) == 1 and not left_out else [os.path.join(path, name) for name in splits[split]]


def name_column(draft: Draft, column: Any, purpose: str) -> None:
    """`columns` holds for all of a run's data."""
    columns = as_mapping("columns", draft.settings.get("columns", {}))
    draft.settings["columns"] = columns
    if columns.setdefault(str(column), purpose) != purpose:
        raise InputError(
            f"the column {column} is its {purpose}, and the {columns[column]} of another data set. Rename one"
        )


def check_message_keys(role_key: Any, content_key: Any) -> None:
    if role_key not in _ROLE_KEYS or content_key not in _CONTENT_KEYS:
        raise InputError(
            f"its messages have {role_key} and {content_key}, and rayft reads role or from, and content, value or text"
        )


def check_role(name: Any, role: str) -> None:
    if ROLE_OF_ALIAS.get(str(name).lower()) != role:
        known = ", ".join(alias for alias, meaning in ROLE_OF_ALIAS.items() if meaning == role)
        raise InputError(f"it has the role {name} for {role}, and rayft knows that role as {known}")
