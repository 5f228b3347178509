"""Looks up LLaMA-Factory's names of data sets in its dataset_info.json."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from rayft.errors import InputError, first_line
from rayft.recipes.datasets import check_message_keys, check_role, entries_of, name_column
from rayft.recipes.files import load_json
from rayft.recipes.images import ONLY_TEXT_AND_IMAGES
from rayft.recipes.objectives import PAIRED, PREFERENCES
from rayft.recipes.rules import Draft, Settings, as_mapping, as_names, as_number

_INFO_FILE = "dataset_info.json"
# LLaMA-Factory's names of purposes, with rayft's. It reads only the columns that are named, or else its defaults.
_PURPOSES = {
    "prompt": "prompt",
    "query": "input",
    "response": "response",
    "history": "history",
    "messages": "messages",
    "system": "system",
    "tools": "tools",
    "chosen": "chosen",
    "rejected": "rejected",
    "kto_tag": "kto_tag",
}
_DEFAULT_COLUMNS = {"prompt": "instruction", "query": "input", "response": "output", "messages": "conversations"}
_OPTIONAL_COLUMNS = ("input", "history", "system", "tools")
_ROLE_TAGS = {
    "user_tag": "user",
    "assistant_tag": "assistant",
    "system_tag": "system",
    "observation_tag": "tool",
    "function_tag": "call",
}


def read_datasets(key: str, value: Any, draft: Draft) -> None:
    """The rule for dataset and eval_dataset. A name that the file lacks is taken as rayft takes it."""
    setting = "dataset" if key == "dataset" else "val_dataset"
    folder = str(draft.given.get("dataset_dir", "data"))
    problems = []
    for name in [value] if os.path.exists(str(value)) else as_names(value):
        try:
            info = _read_info(folder, name)
            draft.extend(key, setting, [name] if info is None else _entries(info, folder, draft))
        except InputError as error:
            problems.append(f"{key} {name} is refused: {error}.")
    if problems:
        raise InputError("\n".join(problems))


def ignore_unnamed_columns(settings: Settings, draft: Draft) -> None:
    """`columns` holds for all of the data, so a column is left out only if no data set could mean it."""
    if not settings.get("columns") or draft.given.get("stage") == "pt":
        return
    used = [_OPTIONAL_COLUMNS if info is None else _optional_columns(info) for info in _descriptions(draft)]
    in_any = set().union(*used)
    ignored = {name: "ignore" for name in _OPTIONAL_COLUMNS if name not in in_any}
    settings["columns"] = ignored | as_mapping("columns", settings["columns"])
    in_some = [name for name in _OPTIONAL_COLUMNS if name in in_any and any(name not in own for own in used)]
    if in_some:
        draft.differs("dataset", f"a column {' or '.join(in_some)} is used in every data set that has it, named or not")


def names_images(draft: Draft) -> bool | None:
    """Whether a description names a column of images. None if none does, and some data has no description."""
    descriptions = _descriptions(draft)
    if any("images" in as_mapping("columns", info.get("columns", {})) for info in descriptions if info):
        return True
    return None if None in descriptions else False


def _descriptions(draft: Draft) -> list[Settings | None]:
    """Of the run's data sets. None stands for a path or a hub id."""
    folder = str(draft.given.get("dataset_dir", "data"))
    keys = ["dataset", "val_dataset" if "val_dataset" in draft.given else "eval_dataset"]
    names = [name for key in keys for name in as_names(draft.given.get(key, []))]
    descriptions = []
    for name in names:
        with suppress(InputError):  # It has been reported.
            info = _read_info(folder, name)
            as_mapping("columns", (info or {}).get("columns", {}))
            descriptions.append(info)
    return descriptions


def _optional_columns(info: Settings) -> tuple[str, ...]:
    """The purposes among `_OPTIONAL_COLUMNS` that the description names."""
    named = {_PURPOSES.get(purpose) for purpose in as_mapping("columns", info.get("columns", _DEFAULT_COLUMNS))}
    return tuple(name for name in _OPTIONAL_COLUMNS if name in named)


def _read_info(folder: str, name: str) -> Settings | None:
    is_a_location = "/" in name or "." in name or os.path.exists(name)
    if folder == "ONLINE":
        return None
    if folder.startswith("REMOTE:") and is_a_location:
        return None
    try:
        described = load_json(Path(_info_path(folder)).read_bytes())
    except (OSError, ValueError) as error:
        if is_a_location:
            return None
        cure = "Give its folder as dataset_dir, or the data as --dataset FILE"
        raise InputError(f"{folder}/{_INFO_FILE} cannot be read ({first_line(error)}). {cure}") from None
    if isinstance(described, dict) and name in described:
        return as_mapping("its description", described[name])
    if is_a_location:
        return None
    raise InputError(f"{folder}/{_INFO_FILE} has no such name")


def _info_path(folder: str) -> str:
    if not folder.startswith("REMOTE:"):
        return os.path.join(folder, _INFO_FILE)
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(folder.removeprefix("REMOTE:"), _INFO_FILE, repo_type="dataset")
    except Exception as error:  # The hub's client passes on the errors of its HTTP library.
        raise OSError(first_line(error)) from error


def _entries(info: Settings, folder: str, draft: Draft) -> list[str]:
    columns = as_mapping("columns", info.get("columns", _DEFAULT_COLUMNS))
    _check_feedback(info, columns, draft.objective)
    for medium in ("audios", "videos"):
        if medium in columns:
            raise InputError(f"it has {medium}: {ONLY_TEXT_AND_IMAGES}")
    _name_columns(info, columns, draft)

    if "hf_hub_url" in info:
        entries = entries_of(info["hf_hub_url"], info.get("subset"), info.get("split"), folder=info.get("folder"))
    elif "cloud_file_name" in info:
        entries = [str(info["cloud_file_name"])]
    elif "file_name" in info:
        root = folder.replace("REMOTE:", "hf://datasets/", 1)
        entries = [os.path.join(root, str(info["file_name"]))]
    else:
        raise InputError("it is on ModelScope or behind a script. Download it, and give the files as --dataset")
    if "num_samples" not in info:
        return entries
    count = as_number("num_samples", info["num_samples"])
    if not count.is_integer():
        raise InputError(f"its num_samples, {count}, is no whole number")
    return [f"{entry}#{count:.0f}" for entry in entries]


def _check_feedback(info: Settings, columns: Settings, objective: str | None) -> None:
    has_pairs = info.get("ranking") or columns.keys() & {"chosen", "rejected"}
    has_labels = "kto_tag" in columns
    if objective in PAIRED and not has_pairs:
        raise InputError(f"{objective} needs pairs, and its description has no ranking, chosen and rejected")
    if objective == "kto" and not (has_pairs or has_labels):
        raise InputError("kto needs good and bad answers, and its description has no kto_tag")
    if objective and objective not in PREFERENCES and (has_pairs or has_labels):
        raise InputError(f"it holds preferences, which are for stage {'dpo' if has_pairs else 'kto'}")


def _name_columns(info: Settings, columns: Settings, draft: Draft) -> None:
    if draft.given.get("stage") == "pt":
        if "images" in columns:
            raise InputError("it has images, and stage pt reads only text. Give stage sft")
        name_column(draft, columns.get("prompt", "text"), "text")
        return
    is_chat = info.get("formatting", "alpaca") != "alpaca"
    used = _PURPOSES.keys() - ({"prompt", "query", "response", "history"} if is_chat else {"messages"})
    if info.get("ranking"):
        used.discard("response")
    for purpose in _PURPOSES:
        if purpose in used and purpose in columns:
            name_column(draft, columns[purpose], _PURPOSES[purpose])
    if columns.get("images", "images") != "images":
        # Under this name, rayft takes one image or a list, as LLaMA-Factory does.
        name_column(draft, columns["images"], "image")
    tags = as_mapping("tags", info.get("tags", {}))
    check_message_keys(tags.get("role_tag", "from"), tags.get("content_tag", "value"))
    for tag, role in _ROLE_TAGS.items():
        if tag in tags:
            check_role(tags[tag], role)
