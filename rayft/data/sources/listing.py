"""Finds the files behind a path, a folder or a pattern."""

from __future__ import annotations

import re
from posixpath import basename

import pyarrow.fs as pafs
from fsspec.utils import glob_translate

from rayft import storage
from rayft.data.prepared import prepared_folder
from rayft.data.sources.base import File
from rayft.errors import InputError

_SUFFIX = re.compile(r"\.(jsonl|ndjson|json|csv|tsv|txt|parquet|arrow|feather)(\.(gz|gzip|zst|zstd|bz2))?$", re.I)
# Hidden files, and those that describe a data set.
_NOT_DATA = re.compile(
    r"(^|/)([._]|(dataset_infos?|dataset_dict|state)\.json$|(readme|licen[sc]e|notice)(\.(txt|md|rst))?$)", re.I
)
_SPLIT_WORDS = {"train": "train|training", "validation": "validation|valid|val|dev", "test": "test|testing|eval"}


def data_suffix(location: str) -> str | None:
    found = _SUFFIX.search(storage.split_query(location)[0])
    return found[1].lower() if found else None


def is_data(path: str) -> bool:
    return bool(data_suffix(path)) and not _NOT_DATA.search(path)


def in_split(path: str, split: str) -> bool:
    """The Hugging Face hub's rule: the split's name is a word of the file's path."""
    words = _SPLIT_WORDS.get(split, re.escape(split))
    return bool(re.search(rf"(^|[-._ /0-9])({words})[-._ /0-9]", path, re.I))


def matches(path: str, pattern: str) -> bool:
    return bool(re.match(glob_translate(re.sub(r"\*\*(?=[^/])", "**/*", pattern)), path))


def list_files(name: str, validation: bool) -> tuple[list[File], list[str]]:
    """The files in the order of their names, and remarks on them. There are none if `name` names nothing."""
    found = storage.info(location := storage.absolute(name))
    if found.is_file:
        return [File(name, location, found.size)], []
    if found.type == pafs.FileType.Directory:
        return _list_folder(prepared_folder(name, validation) or name, validation)
    if found.type != pafs.FileType.NotFound:
        raise InputError(f"{name} is a pipe or a device, and rayft reads its data more than once. Save it to a file.")
    path, query = storage.split_query(name)
    if not (wildcard := re.search(r"[^/]*[*?[]", path)):
        return [], []
    folder, pattern = path[: wildcard.start()], path[wildcard.start() :]
    entries = _entries((folder or ".") + query, recursive="/" in pattern or "**" in pattern)
    chosen = [(entry, size) for entry, size in entries if matches(entry, pattern) and basename(entry)[0] != "."]
    if not chosen:
        raise InputError(f"No file matches {name}.")
    return [_file(folder + entry + query, size) for entry, size in chosen], []


def _list_folder(name: str, validation: bool) -> tuple[list[File], list[str]]:
    found = _entries(name, recursive=True)
    entries = [(path, size) for path, size in found if not _NOT_DATA.search(path)]
    files = [_file(storage.join(name, path), size) for path, size in entries if data_suffix(path)]
    if not files:
        raise InputError(f"{name} holds no .jsonl, .json, .csv, .tsv, .txt, .parquet or .arrow file.")
    notes = []
    if hidden := [path for path, _ in found if data_suffix(path) and re.search(r"(^|/)_", path)]:
        notes.append(f"Names that start with _ are left out of {name}: {hidden[0]}, {len(hidden)} in all.")
    if others := [path for path, _ in entries if not data_suffix(path)]:
        notes.append(f"Files in {name} that are no data are left out: {others[0]}, {len(others)} in all.")
    tests = [
        path for path, _ in entries if data_suffix(path) and (in_split(path, "test") or in_split(path, "validation"))
    ]
    if tests and not validation:
        notes.append(f"All of {name} is trained on, {tests[0]} too. To leave it out, name the files or use a pattern.")
    return files, notes


def _file(name: str, size: int) -> File:
    return File(name, storage.absolute(name), size)


def _entries(folder: str, recursive: bool) -> list[tuple[str, int]]:
    filesystem, path = storage.resolve(storage.absolute(folder))
    found = filesystem.get_file_info(pafs.FileSelector(path, allow_not_found=True, recursive=recursive))
    return sorted((entry.path[len(path) :].lstrip("/"), entry.size) for entry in found if entry.is_file)
