"""Reads Axolotl's lists of data sets: datasets, test_datasets and pretraining_dataset."""

from __future__ import annotations

import re
from typing import Any

from rayft.errors import InputError
from rayft.recipes.datasets import check_message_keys, check_role, entries_of, name_column
from rayft.recipes.objectives import PREFERENCES
from rayft.recipes.rules import Draft, Settings, as_list, as_mapping, is_on
from rayft.recipes.trainer import OWN_TEMPLATE

_COLUMN_KEYS = {
    "field_messages": "messages",
    "field_tools": "tools",
    "field_system": "system",
    "field_instruction": "prompt",
    "field_input": "input",
    "field_output": "response",
    "field": "text",
    "text_column": "text",
}
_PREFERENCE_COLUMN_KEYS = {
    "field_prompt": "prompt",
    "field_chosen": "chosen",
    "field_rejected": "rejected",
    "field_completion": "response",
    "field_label": "kto_tag",
}
# The layouts in types such as chatml.intel, with the columns that rayft might not find by itself.
_PREFERENCE_LAYOUTS: dict[str, dict[str, str]] = {
    **{name: {} for name in ("default", "argilla", "argilla_chat", "prompt_pairs", "ultra")},
    "intel": {"question": "prompt"},
    "icr": {"input": "prompt"},
}
# rayft's readers and the chat template do what these say.
_WITHOUT_EFFECT = ("ds_type", "trust_remote_code", "preprocess_shards", "template_thinking_key", "split_thinking")
# For each key, the values that ask for what rayft does.
_ONLY_VALUES = {
    "train_on_eos": ("turn",),
    "train_on_eot": ("turn",),
    "field_thinking": ("reasoning_content", "reasoning", "thinking"),
    "message_field_training": ("train", "training"),
    "message_field_training_detail": ("train_detail",),
}
_OTHER_PLACEHOLDER = re.compile(r"{(?!(instruction|input|system)})\w+}")


def read_datasets(key: str, value: Any, draft: Draft) -> None:
    setting = "val_dataset" if key == "test_datasets" else "dataset"
    problems = []
    for item in as_list(value):
        entry = {"path": item} if isinstance(item, str) else as_mapping(key, item)
        try:
            draft.extend(key, setting, _read_entry(key, dict(entry), draft))
        except InputError as error:
            problems.append(f"{key}: {entry.get('path', 'an entry')} is refused: {error}.")
    if problems:
        raise InputError("\n".join(problems))


def _read_entry(key: str, entry: Settings, draft: Draft) -> list[str]:
    """Each key is taken out of `entry` as it is read, so that none is overlooked."""
    path = entry.pop("path", None)
    entries = entries_of(path, entry.pop("name", None), entry.pop("split", None), entry.pop("data_files", None))
    if "revision" in entry:
        draft.extend(key, "dataset_revision", [f"{path}={entry.pop('revision')}"])
    if not draft.objective:
        # Its other keys have no meaning without one.
        return entries
    if draft.objective in PREFERENCES:
        _read_preference_type(key, entry, draft)
    else:
        _read_type(key, entry, draft)
    for name, purpose in _COLUMN_KEYS.items():
        if name in entry:
            name_column(draft, entry.pop(name), purpose)
    _check_messages(entry)
    if entry.pop("chat_template", "tokenizer_default") != "tokenizer_default":
        draft.differs(f"{key}: chat_template", OWN_TEMPLATE)
    for name in _WITHOUT_EFFECT:
        if entry.pop(name, None) is not None:
            draft.unused["rayft finds that from the files and the chat template"].append(f"{key}: {name}")
    others = [name for name, value in entry.items() if is_on(value) and value not in _ONLY_VALUES.get(name, ())]
    if others:
        raise InputError(f"rayft has nothing for its {', '.join(others)}")
    return entries


def _read_type(key: str, entry: Settings, draft: Draft) -> None:
    kind = entry.pop("type", "")
    if isinstance(kind, str):
        kind = kind.lower()
    if isinstance(kind, dict):
        own = as_mapping("type", kind)
        entry.update({name: value for name, value in own.items() if not name.endswith("format")})
        if "system_prompt" in entry:
            draft.fallbacks["system"] = entry.pop("system_prompt")
        if any(_OTHER_PLACEHOLDER.search(str(own[name])) for name in own if name.endswith("format")):
            raise InputError("its format takes further columns, and rayft joins only an instruction and an input")
        draft.differs(f"{key}: type", f"its formats are not used: {OWN_TEMPLATE}")
    elif str(kind).partition(":")[0] == "alpaca":
        draft.differs(f"{key}: type {kind}", f"the prompt is not Alpaca's: {OWN_TEMPLATE}")
    elif kind in ("completion", "pretrain") or key == "pretraining_dataset":
        if not entry.keys() & {"field", "text_column"}:
            entry["field"] = "text"
    elif kind not in ("", "chat_template"):
        raise InputError(f"rayft has the types chat_template, alpaca and completion, and not {kind}")


def _read_preference_type(key: str, entry: Settings, draft: Draft) -> None:
    kind = entry.pop("type", "passthrough")
    if isinstance(kind, dict):
        entry.update(as_mapping("type", kind))
        kind = "user_defined"
    family, _, layout = str(kind).partition(".")
    formats = [entry.pop(name) for name in list(entry) if name.endswith("_format")]
    if family in ("user_defined", "passthrough"):
        if all(re.fullmatch(r"{\w+}", str(text)) for text in formats):
            draft.fallbacks["raw_completions"] = True
        else:
            draft.differs(f"{key}: type", f"its formats are not used: {OWN_TEMPLATE}")
    elif family in ("chatml", "llama3") and layout in _PREFERENCE_LAYOUTS:
        draft.differs(f"{key}: type {kind}", OWN_TEMPLATE)
        for column, purpose in _PREFERENCE_LAYOUTS[layout].items():
            name_column(draft, column, purpose)
        if layout == "argilla_chat" and draft.objective == "kto":
            name_column(draft, "completion", "messages")
    elif family != "chat_template":
        known = "chat_template, chatml.*, llama3.*, user_defined and passthrough"
        raise InputError(f"for preferences, rayft has the types {known}, and not {kind}")
    for name, purpose in _PREFERENCE_COLUMN_KEYS.items():
        if name in entry:
            name_column(draft, entry.pop(name), purpose)


def _check_messages(entry: Settings) -> None:
    mappings = as_mapping("message_property_mappings", entry.pop("message_property_mappings", {}))
    role_key = entry.pop("message_field_role", mappings.pop("role", "role"))
    content_key = entry.pop("message_field_content", mappings.pop("content", "content"))
    check_message_keys(role_key, content_key)
    for name, source in mappings.items():
        if name != source:
            raise InputError(f"rayft reads a message's {name} only under that name")
    for role, names in as_mapping("roles", entry.pop("roles", {})).items():
        for name in as_list(names):
            check_role(name, role)
    for name in as_list(entry.pop("roles_to_train", [])):
        try:
            check_role(name, "assistant")
        except InputError:
            raise InputError(
                f"roles_to_train has {name}, and rayft learns the answers, or all with train_on_inputs"
            ) from None
