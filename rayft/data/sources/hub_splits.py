"""Sorts a repository's files into splits, by the rules of the `datasets` library."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from posixpath import basename, normpath
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from rayft.data.sources.base import Use
from rayft.data.sources.listing import in_split, is_data_file, matches_glob
from rayft.errors import InputError

_NEVER_DATA = {"README.md", "config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json"}
# The suffixes that one loader of `datasets` reads. Among suffixes that are equally common, the earlier here wins.
_KINDS = {
    "parquet": "parquet",
    "arrow": "arrow",
    "jsonl": "json",
    "json": "json",
    "csv": "csv",
    "txt": "text",
    "tsv": "csv",
    "ndjson": "json",
}
_COMPRESSIONS = ("gz", "gzip", "zst", "zstd", "bz2", "xz", "lz4", "zip")
_SHARDED = re.compile(r"data/(?P<split>[^/]*)-\d{5}-of-\d{5}[^/]*\.[^/]*")
_SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_SPLITS_FOR = {
    Use.TRAINING: ("train",),
    Use.VALIDATION: ("validation", "test"),
    Use.EVALUATION: ("train", "validation", "test"),
}
_BREAK = "[-._ 0-9]"
_IN_A_FOLDER = "(^|/|{between}){word}({between}[^/]*)?/"
_IN_THE_NAME = "(^|/|{between}){word}{between}[^/]*$"

Splits = dict[str, list[str]]
_Patterns = str | list[str]


class _CardSplit(BaseModel):
    # YAML makes a number or a date of some names.
    split: Any
    path: _Patterns


class _CardSubset(BaseModel):
    """An entry under `configs` in a dataset card."""

    data_dir: str | None = None
    data_files: _Patterns | list[_CardSplit] | dict[Any, _Patterns] | None = None

    def splits(self) -> list[_CardSplit]:
        files = self.data_files or []
        if isinstance(files, dict):
            return [_CardSplit(split=split, path=patterns) for split, patterns in files.items()]
        if isinstance(files, str):
            files = [files]
        patterns = [item for item in files if isinstance(item, str)]
        if patterns:
            return [_CardSplit(split="train", path=patterns)]
        return [item for item in files if isinstance(item, _CardSplit)]


def paths_by_split(
    repo: str, subset: str | None, card_subsets: Any, paths: list[str], version: int
) -> tuple[Splits, list[str]]:
    """The files of each split that has any. Where no card chose them, also the data files that are in none."""
    try:
        card = _CardSubset.model_validate(_choose_subset(repo, subset, card_subsets))
    except ValidationError:
        raise InputError(
            f"The card of {repo} has malformed configs. To read certain files, give hf://datasets/{repo}/PATTERN."
        ) from None
    folder = f"{normpath(card.data_dir).strip('/')}/".removeprefix("./") if card.data_dir else ""
    relative = [path.removeprefix(folder) for path in paths if path.startswith(folder)]
    if version == 1:
        relative = [path for path in relative if is_data_file(path)]

    if card.data_files:
        splits = _as_the_card_says(card.splits(), relative, in_name_order=version == 1)
    elif version == 1:
        splits = _as_version_1(relative)
    else:
        splits = _by_their_names([path for path in relative if _is_visible(path, pattern="")])
        if not card_subsets:
            splits = _of_one_kind(splits)
    splits = {name: [folder + path for path in own if _suffix_of(path)] for name, own in splits.items()}
    splits = {name: own for name, own in splits.items() if own}
    if not splits:
        raise InputError(
            f"{repo} has no split that rayft reads, and it runs no loading scripts. "
            f"To read certain files, give hf://datasets/{repo}/PATTERN."
        )
    used = {path for own in splits.values() for path in own}
    candidates = [path for path in paths if _suffix_of(path) or path.endswith((".zip", ".tar"))]
    left_out = [path for path in candidates if _is_visible(path, "") and path not in used]
    return splits, [] if card_subsets else left_out


def choose_split(name: str, requested: str | None, use: Use, available: list[str]) -> str:
    candidates = (requested,) if requested else _SPLITS_FOR[use]
    for split in candidates:
        if split in available:
            return split
    dataset = name.partition("@")[0]
    raise InputError(
        f"{dataset} has no split {candidates[0]}. Choose with {dataset}@SPLIT from: {', '.join(available)}."
    )


def _suffix_of(path: str) -> str:
    """Also under a compression that rayft lacks, so that such a file is refused by name and not skipped."""
    suffixes = basename(path).lower().split(".")[1:]
    if suffixes[-1:] and suffixes[-1] in _COMPRESSIONS:
        suffixes.pop()
    return suffixes[-1] if suffixes and suffixes[-1] in (*_KINDS, "feather") else ""


def _choose_subset(repo: str, subset: str | None, card_subsets: Any) -> dict[str, Any]:
    """The subset's entry under `configs` in the dataset card. It is empty if the card has none."""
    configs = TypeAdapter(list[dict]).validate_python(card_subsets or [{}])
    subsets = {str(config.get("config_name", "default")): config for config in configs}
    if subset is None:
        defaults = [name for name, config in subsets.items() if config.get("default") or name == "default"]
        if defaults:
            subset = defaults[0]
        elif len(subsets) == 1:
            subset = next(iter(subsets))
    if subset not in subsets:
        raise InputError(f"Choose a subset of {repo} with {repo}:SUBSET from: {', '.join(subsets)}.")
    return subsets[subset]


def _is_visible(path: str, pattern: str) -> bool:
    """Hidden files, folders such as __MACOSX and a repository's metadata count only if the pattern names them."""

    def special_parts(text: str) -> int:
        *folders, name = text.split("/")
        return sum(folder.startswith((".", "__")) for folder in folders) + name.startswith(".")

    is_metadata = basename(path) in _NEVER_DATA and basename(path) != basename(pattern)
    return not is_metadata and special_parts(path) == special_parts(pattern)


def _as_the_card_says(card_splits: list[_CardSplit], paths: list[str], in_name_order: bool) -> Splits:
    splits = {}
    for entry in card_splits:
        patterns = [entry.path] if isinstance(entry.path, str) else entry.path
        found = [path for pattern in patterns for path in _matching(paths, pattern.removeprefix("./"))]
        if in_name_order:
            splits[str(entry.split)] = sorted(set(found))
            continue
        # A file that the card names must be there. `Hub` reports it if its split is the one that is used.
        named = [normpath(name) for name in patterns if not re.search(r"[*?[]", name)]
        splits[str(entry.split)] = list(dict.fromkeys(found + named))
    return splits


def _matching(paths: list[str], pattern: str) -> Iterable[str]:
    return (path for path in paths if matches_glob(path, pattern) and _is_visible(path, pattern))


def _by_their_names(paths: list[str]) -> Splits:
    """The first rule that finds any file decides: numbered shards, folders, names of files, or all as train."""
    splits: Splits = {}
    for shard in filter(None, map(_SHARDED.fullmatch, paths)):
        splits.setdefault(shard["split"], []).append(shard[0])
    for rule in (_IN_A_FOLDER, _IN_THE_NAME):
        if any(splits.values()):
            break
        for split, words in _SPLIT_WORDS.items():
            pattern = re.compile(rule.format(between=_BREAK, word=f"({'|'.join(words)})"))
            splits[split] = [path for path in paths if pattern.search(path)]
    return splits if any(splits.values()) else {"train": paths}


def _of_one_kind(splits: Splits) -> Splits:
    """In each split, the files of the loader that reads its most common suffix."""
    chosen = {}
    for split, paths in splits.items():
        counts = Counter(_suffix_of(path) for path in paths)
        kind = _KINDS[max(_KINDS, key=lambda suffix: counts[suffix])]
        chosen[split] = [path for path in paths if _KINDS.get(_suffix_of(path)) == kind]
    return chosen


def _as_version_1(paths: list[str]) -> Splits:
    splits = {split: [path for path in paths if in_split(path, split)] for split in _SPLIT_WORDS}
    return splits if any(splits.values()) else {"train": paths}
