"""Finds the files of a data set on the Hugging Face hub: `owner/name[:subset][@split]`."""

from __future__ import annotations

import os
import re
from typing import Any

from huggingface_hub import HfApi
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from rayft.data.sources.base import File
from rayft.data.sources.listing import data_suffix, in_split, is_data, matches
from rayft.errors import InputError, first_line

_NAME = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(:(?P<subset>[^@]+))?(@(?P<split>.+))?")


def could_be_on_hub(name: str) -> bool:
    """A mistyped path is not sent to the hub."""
    return bool(_NAME.fullmatch(name)) and not data_suffix(name) and not os.path.isdir(name.partition("/")[0])


def hub_files(name: str, validation: bool) -> tuple[list[File], list[str]]:
    parts = _NAME.fullmatch(name)
    assert parts
    repo, info = parts["repo"], _dataset_info(parts["repo"])
    sizes = {entry.rfilename: entry.size for entry in info.siblings or () if is_data(entry.rfilename)}
    splits = _splits(repo, parts["subset"], sorted(sizes), info.card_data.get("configs") if info.card_data else None)
    if not splits:
        raise InputError(f"{repo} holds no data files that rayft reads, and it runs no loading scripts.")
    wanted = [parts["split"]] if parts["split"] else ["validation", "test"] if validation else ["train"]
    split = next((split for split in wanted if split in splits), None)
    if split is None:
        base = name.partition("@")[0]
        raise InputError(f"{base} has no split {wanted[0]}. Choose with {base}@SPLIT from: {', '.join(splits)}.")
    # The revision is pinned, so every node and every epoch reads the same bytes.
    locations = {f"hf://datasets/{repo}@{info.sha}/{path}": sizes[path] for path in splits[split]}
    return [File(location, location, size) for location, size in locations.items()], []


def _dataset_info(repo: str) -> Any:
    try:
        return HfApi().dataset_info(repo, files_metadata=True, timeout=30)
    except GatedRepoError:
        raise InputError(f"{repo} is gated. Accept its terms on the Hugging Face hub, and set HF_TOKEN.") from None
    except RepositoryNotFoundError:
        raise InputError(
            f"{repo} is neither a path nor a data set on the Hugging Face hub. A private one needs HF_TOKEN. If it is "
            f"on ModelScope, run `modelscope download --dataset {repo} --local_dir DIR` and give its files."
        ) from None
    except Exception as error:  # The hub's client passes on the errors of its HTTP library.
        raise InputError(f"{repo} is no path, and the Hugging Face hub did not answer: {first_line(error)}") from error


def _splits(repo: str, subset: str | None, paths: list[str], configs: Any) -> dict[str, list[str]]:
    """The files of each split, as the data set's card lists them, or else as their names say."""
    subsets = {config.get("config_name", "default"): config for config in configs or [{}]}
    if subset is None:
        defaults = [name for name, config in subsets.items() if config.get("default") or name == "default"]
        subset = defaults[0] if defaults else next(iter(subsets)) if len(subsets) == 1 else None
    if subset not in subsets:
        raise InputError(f"Choose a subset of {repo} with {repo}:SUBSET from: {', '.join(subsets)}.")
    folder = f"{directory.strip('/')}/" if (directory := subsets[subset].get("data_dir")) else ""
    paths = [path for path in paths if path.startswith(folder)]
    listed = subsets[subset].get("data_files")
    if listed is None:
        named = {split: [p for p in paths if in_split(p, split)] for split in ("train", "validation", "test")}
        splits = named if any(named.values()) else {"train": paths}
    else:
        if isinstance(listed, str) or isinstance(listed[0], str):
            listed = [{"split": "train", "path": listed}]
        patterns = {e["split"]: [e["path"]] if isinstance(e["path"], str) else e["path"] for e in listed}
        splits = {
            split: [
                path for path in paths if any(matches(path, folder + p.removeprefix("./")) for p in patterns[split])
            ]
            for split in patterns
        }
    return {split: files for split, files in splits.items() if files}
