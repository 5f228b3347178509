"""Finds the files behind a path, a folder or a glob pattern."""

from __future__ import annotations

import re
from posixpath import basename

import pyarrow.fs as pafs
from fsspec.utils import glob_translate

from rayft import storage
from rayft.data.prepared import prepared_folder
from rayft.data.sources.base import File
from rayft.errors import InputError

_DATA_SUFFIX = re.compile(
    r"\.(jsonl|ndjson|json|csv|tsv|txt|parquet|arrow|feather)(\.(gz|gzip|zst|zstd|bz2))?$", re.IGNORECASE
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
_STARTS_WITH_UNDERSCORE = re.compile(r"(^|/)_")
# From the start of the first path component that has a wildcard.
_WILDCARD_COMPONENT = re.compile(r"[^/]*[*?[]")
_SPLIT_WORDS = {"train": "train|training", "validation": "validation|valid|val|dev", "test": "test|testing|eval"}


def data_suffix(location: str) -> str | None:
    """`csv` for `rows.CSV.gz`, and None for a suffix that is not one of data."""
    path, _ = storage.split_query(location)
    match = _DATA_SUFFIX.search(path)
    return match[1].lower() if match else None


def is_data_file(path: str) -> bool:
    return bool(data_suffix(path)) and not _IGNORED_PATH.search(path)


def in_split(path: str, split: str) -> bool:
    """The Hugging Face hub's rule: the split's name is a word of the file's path."""
    words = _SPLIT_WORDS.get(split, re.escape(split))
    return bool(re.search(rf"(^|[-._ /0-9])({words})[-._ /0-9]", path, re.IGNORECASE))


def matches_glob(path: str, pattern: str) -> bool:
    # fsspec takes `**` only as a whole path component, so `**.csv` becomes `**/*.csv`.
    pattern = re.sub(r"\*\*(?=[^/])", "**/*", pattern)
    return bool(re.match(glob_translate(pattern), path))


def list_files(name: str, validation: bool) -> tuple[list[File], list[str]]:
    """The files, sorted by name, and notes for the user. There are no files if `name` does not exist."""
    location = storage.absolute(name)
    info = storage.info(location)
    if info.is_file:
        return [File(name=name, location=location, size=info.size)], []
    if info.type == pafs.FileType.Directory:
        folder = prepared_folder(name, validation) or name
        return _list_folder(folder, validation)
    if info.type == pafs.FileType.NotFound:
        return _list_glob(name), []
    raise InputError(f"{name} is a pipe or a device, and rayft reads its data more than once. Save it to a file.")


def _list_glob(name: str) -> list[File]:
    path, query = storage.split_query(name)
    wildcard = _WILDCARD_COMPONENT.search(path)
    if not wildcard:
        return []
    folder = path[: wildcard.start()]
    pattern = path[wildcard.start() :]
    recursive = "/" in pattern or "**" in pattern

    files = []
    for relative_path, size in _file_sizes((folder or ".") + query, recursive).items():
        is_hidden = basename(relative_path).startswith(".")
        if matches_glob(relative_path, pattern) and not is_hidden:
            files.append(_make_file(folder + relative_path + query, size))
    if not files:
        raise InputError(f"No file matches {name}.")
    return files


def _list_folder(folder: str, validation: bool) -> tuple[list[File], list[str]]:
    sizes = _file_sizes(folder, recursive=True)
    data_paths = [path for path in sizes if is_data_file(path)]
    if not data_paths:
        raise InputError(f"{folder} holds no .jsonl, .json, .csv, .tsv, .txt, .parquet or .arrow file.")

    notes = []
    underscored = [path for path in sizes if data_suffix(path) and _STARTS_WITH_UNDERSCORE.search(path)]
    if underscored:
        notes.append(f"Names that start with _ are left out of {folder}: {underscored[0]}, {len(underscored)} in all.")
    not_data = [path for path in sizes if not data_suffix(path) and not _IGNORED_PATH.search(path)]
    if not_data:
        notes.append(f"Files in {folder} that are not data are left out: {not_data[0]}, {len(not_data)} in all.")
    eval_paths = [path for path in data_paths if in_split(path, "test") or in_split(path, "validation")]
    if eval_paths and not validation:
        notes.append(
            f"All of {folder} is trained on, {eval_paths[0]} too. To leave it out, name the files or use a pattern."
        )
    files = [_make_file(storage.join(folder, path), sizes[path]) for path in data_paths]
    return files, notes


def _make_file(name: str, size: int) -> File:
    return File(name=name, location=storage.absolute(name), size=size)


def _file_sizes(folder: str, recursive: bool) -> dict[str, int]:
    """The size of each file, by its path relative to the folder, sorted by that path."""
    filesystem, root = storage.resolve(storage.absolute(folder))
    entries = filesystem.get_file_info(pafs.FileSelector(root, allow_not_found=True, recursive=recursive))
    sizes = {entry.path[len(root) :].lstrip("/"): entry.size for entry in entries if entry.is_file}
    return dict(sorted(sizes.items()))
