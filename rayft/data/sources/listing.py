"""Finds the files behind a path, a folder or a glob pattern."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from posixpath import basename, dirname, join

import pyarrow.fs as pafs
from fsspec.utils import glob_translate

from rayft import storage
from rayft.data.prepared import prepared_folder
from rayft.data.sources.base import File, Use
from rayft.data.sources.own_output import own_output
from rayft.errors import InputError

SUFFIXES = ".jsonl, .json, .csv, .tsv, .xlsx, .txt, .md, .parquet and .arrow"
MARKDOWN = ("md", "markdown")
_DATA_SUFFIX = re.compile(
    r"\.(jsonl|ndjson|json|csv|tsv|txt|parquet|arrow|feather|xlsx|md|markdown)(\.(gz|gzip|zst|zstd|bz2))?$",
    re.IGNORECASE,
)
_IGNORED_PATH = re.compile(
    r"""
    (^|/)
    (
        [._]                                            # Hidden files and folders.
      | (dataset_infos?|dataset_dict|state)\.json$      # The metadata that `datasets` saves.
      | (readme|licen[sc]e|notice)(\.(txt|md|rst))?$
    )
    """,
    re.IGNORECASE | re.VERBOSE,
)
_METADATA = re.compile(r"(dataset_infos?|dataset_dict|state)\.json")
_ABOUT_THE_DATA = re.compile(r"(^|/)(readme|licen[sc]e|notice)(\.(txt|md|rst))?$", re.IGNORECASE)
# Two reasons for leaving a file out. The first is for what lies beside most data, and gets no note.
_USUAL = "usual"
_OWN_OUTPUT = "Files that rayft wrote"
# From the start of the first path component that has a wildcard.
_WILDCARD_COMPONENT = re.compile(r"[^/]*[*?[]")
_SPLIT_WORDS = {"train": "train|training", "validation": "validation|valid|val|dev", "test": "test|testing|eval"}


def data_suffix(location: str) -> str | None:
    """`csv` for `rows.CSV.gz`, and None for a suffix that is not one of data."""
    path, _ = storage.split_query(location)
    match = _DATA_SUFFIX.search(path)
    return match[1].lower() if match else None


def is_data_file(path: str) -> bool:
    """As data_version 1 has it."""
    return data_suffix(path) not in (None, "xlsx", *MARKDOWN) and not _IGNORED_PATH.search(path)


def in_split(path: str, split: str) -> bool:
    """The Hugging Face hub's rule: the split's name is a word of the file's path."""
    words = _SPLIT_WORDS.get(split, re.escape(split))
    return bool(re.search(rf"(^|[-._ /0-9])({words})[-._ /0-9]", path, re.IGNORECASE))


def matches_glob(path: str, pattern: str) -> bool:
    # fsspec takes `**` only as a whole path component. After other characters it is `*`, as in a shell.
    pattern = re.sub(r"(?<=[^/*])\*{2,}", "*", pattern)
    pattern = re.sub(r"\*{3,}", "**", pattern)
    # `**.csv` becomes `**/*.csv`.
    pattern = re.sub(r"\*\*(?=[^/])", "**/*", pattern)
    return bool(re.match(glob_translate(pattern), path))


def list_files(name: str, use: Use, version: int) -> tuple[list[File], list[str]]:
    """The files, sorted by name, and notes for the user. There are no files if `name` does not exist."""
    location = storage.absolute(name)
    info = storage.info(location)
    if info.is_file:
        return [File(name=name, location=location, size=info.size)], []
    if info.type == pafs.FileType.Directory:
        folder = prepared_folder(name, validation=use == Use.VALIDATION) or name
        return _list_folder(folder, use, version)
    if info.type == pafs.FileType.NotFound:
        return _list_glob(name)
    raise InputError(f"{name} is a pipe or a device, and rayft reads its data more than once. Save it to a file.")


def _list_glob(name: str) -> tuple[list[File], list[str]]:
    path, query = storage.split_query(name)
    wildcard = _WILDCARD_COMPONENT.search(path)
    if not wildcard:
        return [], []
    folder = path[: wildcard.start()]
    pattern = path[wildcard.start() :]
    recursive = "/" in pattern or "**" in pattern
    sizes = _file_sizes((folder or ".") + query, recursive)
    _refuse_broken_links(folder or ".", lambda path: matches_glob(path, pattern), recursive)
    matches = [path for path in sizes if matches_glob(path, pattern)]
    outputs = own_output(sizes)
    left_out = {
        "Hidden files": [path for path in matches if basename(path).startswith(".")],
        _OWN_OUTPUT: [path for path in matches if path in outputs],
    }
    skipped = {path for paths in left_out.values() for path in paths}
    files = [_make_file(folder + path + query, sizes[path]) for path in matches if path not in skipped]
    if not files:
        raise InputError(f"No file matches {name}.")
    return files, _notes(name, left_out)


def _list_folder(folder: str, use: Use, version: int) -> tuple[list[File], list[str]]:
    sizes = _file_sizes(folder, recursive=True)
    _refuse_broken_links(folder, lambda path: bool(data_suffix(path)) or "." not in basename(path))
    data_paths, notes = choose_data(folder, sizes, version)
    eval_paths = [path for path in data_paths if in_split(path, "test") or in_split(path, "validation")]
    if eval_paths and use == Use.TRAINING:
        notes.append(
            f"All of {folder} is trained on, {eval_paths[0]} too. To leave it out, name the files or use a pattern."
        )
    files = [_make_file(storage.join(folder, path), sizes[path]) for path in data_paths]
    return files, notes


def choose_data(folder: str, sizes: dict[str, int], version: int) -> tuple[list[str], list[str]]:
    """The paths of the data among a folder's files, and notes on the rest."""
    outputs = own_output(sizes)
    left_out: dict[str, list[str]] = {}
    for path in sizes:
        reason = _OWN_OUTPUT if path in outputs else _why_not_data(path, sizes, version)
        left_out.setdefault(reason, []).append(path)
    usual = left_out.pop(_USUAL, [])
    paths = left_out.pop("", [])
    suffixes = set(map(data_suffix, paths))
    # Beside files of rows, these are mostly about the data.
    if suffixes - {"txt", "xlsx", *MARKDOWN}:
        left_out["Workbooks beside other data"] = [path for path in paths if data_suffix(path) == "xlsx"]
    if suffixes - {"txt", *MARKDOWN}:
        left_out["Markdown files beside other data"] = [path for path in paths if data_suffix(path) in MARKDOWN]
    else:
        # In a folder of documents, a README may be one of them.
        left_out["READMEs and licences"] = [path for path in usual if _ABOUT_THE_DATA.search(path)]
    skipped = {path for own in left_out.values() for path in own}
    paths = [path for path in paths if path not in skipped]
    if not paths:
        raise InputError(f"{folder} holds no data files. rayft reads {SUFFIXES}.")
    notes = _notes(folder, left_out)
    markdown = [path for path in paths if data_suffix(path) in MARKDOWN]
    if markdown and "txt" in suffixes:
        notes.append(f"The Markdown files in {folder} are read too: {markdown[0]}, {len(markdown)} in all.")
    return paths, notes


def _why_not_data(path: str, sizes: dict[str, int], version: int) -> str:
    """Empty for data."""
    name = basename(path)
    is_saved_dataset = any(
        join(dirname(path), marker) in sizes for marker in ("dataset_info.json", "dataset_dict.json")
    )
    is_metadata = _METADATA.fullmatch(name) and (name != "state.json" or is_saved_dataset)
    if is_metadata or _ABOUT_THE_DATA.search(path):
        return _USUAL
    # Excel keeps a file of the last kind beside one that is open.
    if any(part.startswith((".", "_", "~$")) for part in path.split("/")):
        return "Names that start with . or _" if data_suffix(path) else _USUAL
    if not data_suffix(path) or (version == 1 and not is_data_file(path)):
        return "Files that are not data"
    return ""


def _notes(name: str, left_out: dict[str, list[str]]) -> list[str]:
    return [
        f"{kind} are left out of {name}: {paths[0]}, {len(paths)} in all." for kind, paths in left_out.items() if paths
    ]


def _make_file(name: str, size: int) -> File:
    return File(name=name, location=storage.absolute(name), size=size)


def _file_sizes(folder: str, recursive: bool) -> dict[str, int]:
    """The size of each file, by its path relative to the folder, sorted by that path."""
    return storage.file_sizes(storage.absolute(folder), recursive)


def _refuse_broken_links(folder: str, is_wanted: Callable[[str], bool], recursive: bool = True) -> None:
    """Arrow's listing leaves them out. A cache or git-annex leaves such a link where a file was not fetched."""
    if storage.is_uri(folder):
        return
    root = storage.on_this_node(storage.absolute(folder))
    for parent, folders, names in os.walk(root, followlinks=True):
        folders[:] = [name for name in folders if recursive and not name.startswith(".")]
        for path in (os.path.join(parent, name) for name in names if not name.startswith(".")):
            if is_wanted(os.path.relpath(path, root)) and not os.path.exists(path):
                raise InputError(f"{path} is a link to {os.readlink(path)}, which does not exist. Mend or remove it.")
