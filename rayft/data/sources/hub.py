"""Finds the files of a dataset on the Hugging Face hub: `owner/name[:subset][@split]`."""

from __future__ import annotations

import os
import re
from typing import Any

from huggingface_hub import HfApi
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from rayft.data.sources.base import File
from rayft.data.sources.listing import data_suffix, in_split, is_data_file, matches_glob
from rayft.errors import InputError, first_line

_HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(:(?P<subset>[^@]+))?(@(?P<split>.+))?")
_TIMEOUT_SECONDS = 30


def could_be_on_hub(name: str) -> bool:
    """False for what looks like a local path, so that a mistyped path is not sent to the hub."""
    if not _HUB_NAME.fullmatch(name) or data_suffix(name):
        return False
    owner = name.partition("/")[0]
    return not os.path.isdir(owner)


def list_hub_files(name: str, validation: bool) -> list[File]:
    match = _HUB_NAME.fullmatch(name)
    assert match
    repo = match["repo"]
    info = _dataset_info(repo)
    sizes = {entry.rfilename: entry.size for entry in info.siblings or () if is_data_file(entry.rfilename)}
    card_configs = info.card_data.get("configs") if info.card_data else None
    subset_config = _choose_subset(repo, match["subset"], card_configs)
    splits = _paths_by_split(subset_config, sorted(sizes))
    if not splits:
        raise InputError(f"{repo} holds no data files that rayft reads, and it runs no loading scripts.")

    split = _choose_split(name, match["split"], validation, available=list(splits))
    files = []
    for path in splits[split]:
        # The revision is pinned, so every node and every epoch reads the same bytes.
        location = f"hf://datasets/{repo}@{info.sha}/{path}"
        files.append(File(name=location, location=location, size=sizes[path]))
    return files


def _dataset_info(repo: str) -> Any:
    try:
        return HfApi().dataset_info(repo, files_metadata=True, timeout=_TIMEOUT_SECONDS)
    except GatedRepoError:
        raise InputError(f"{repo} is gated. Accept its terms on the Hugging Face hub, and set HF_TOKEN.") from None
    except RepositoryNotFoundError:
        raise InputError(
            f"{repo} is neither a path nor a dataset on the Hugging Face hub. A private one needs HF_TOKEN. If it is "
            f"on ModelScope, run `modelscope download --dataset {repo} --local_dir DIR` and give its files."
        ) from None
    except Exception as error:  # The hub's client passes on the errors of its HTTP library.
        raise InputError(f"{repo} is no path, and the Hugging Face hub did not answer: {first_line(error)}") from error


def _choose_subset(repo: str, subset: str | None, card_configs: Any) -> dict[str, Any]:
    """The subset's entry under `configs` in the dataset card. It is empty if the card has none."""
    subsets = {config.get("config_name", "default"): config for config in card_configs or [{}]}
    if subset is None:
        defaults = [name for name, config in subsets.items() if config.get("default") or name == "default"]
        if defaults:
            subset = defaults[0]
        elif len(subsets) == 1:
            subset = next(iter(subsets))
    if subset not in subsets:
        raise InputError(f"Choose a subset of {repo} with {repo}:SUBSET from: {', '.join(subsets)}.")
    return subsets[subset]


def _choose_split(name: str, requested: str | None, validation: bool, available: list[str]) -> str:
    if requested:
        candidates = [requested]
    elif validation:
        candidates = ["validation", "test"]
    else:
        candidates = ["train"]
    for split in candidates:
        if split in available:
            return split
    dataset = name.partition("@")[0]
    raise InputError(
        f"{dataset} has no split {candidates[0]}. Choose with {dataset}@SPLIT from: {', '.join(available)}."
    )


def _paths_by_split(subset_config: dict[str, Any], paths: list[str]) -> dict[str, list[str]]:
    """The files of each split that has any: as the dataset card lists them, or else as their names say."""
    data_dir = subset_config.get("data_dir")
    folder = f"{data_dir.strip('/')}/" if data_dir else ""
    paths = [path for path in paths if path.startswith(folder)]

    splits = {}
    data_files = subset_config.get("data_files")
    if data_files is None:
        for split in ("train", "validation", "test"):
            splits[split] = [path for path in paths if in_split(path, split)]
        if not any(splits.values()):
            splits = {"train": paths}
    else:
        for split, patterns in _patterns_by_split(data_files).items():
            globs = [folder + pattern.removeprefix("./") for pattern in patterns]
            splits[split] = [path for path in paths if any(matches_glob(path, glob) for glob in globs)]
    return {split: split_paths for split, split_paths in splits.items() if split_paths}


def _patterns_by_split(data_files: Any) -> dict[str, list[str]]:
    """A card's `data_files` is one pattern, a list of patterns, or a list of splits with their patterns."""
    if isinstance(data_files, str) or isinstance(data_files[0], str):
        data_files = [{"split": "train", "path": data_files}]
    patterns = {}
    for entry in data_files:
        path = entry["path"]
        patterns[entry["split"]] = [path] if isinstance(path, str) else path
    return patterns
