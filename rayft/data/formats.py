"""Recognizes a row by its columns, and turns it into a conversation, a document or ready token ids."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from rayft.data.examples import BadRow, Sequence
from rayft.data.messages import Conversation, as_list, tool_schemas
from rayft.data.parsing import as_text, is_missing

# What a column is for, and the names it goes by. `input` and `text` depend on the company they keep.
NAMES = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "instruction", "question", "query", "problem", "user", "human", "inputs"),
    "response": ("response", "output", "completion", "answer", "solution", "target", "assistant", "targets"),
    "context": ("context", "passage"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "reasoning": ("reasoning", "reasoning_content", "thinking"),
    "input": ("input",),
    "text": ("text",),
    "input_ids": ("input_ids",),
    "labels": ("labels",),
    "attention_mask": ("attention_mask",),
    "label_mask": ("label_mask", "completion_mask", "assistant_masks", "loss_mask"),
    "media": ("image", "images", "image_url", "image_path", "audio", "audios", "video", "videos"),
}
_PURPOSES = {name: purpose for purpose, names in NAMES.items() for name in names}
_USES = {
    "token ids": ("input_ids", "labels", "attention_mask", "label_mask"),
    "messages": ("messages", "response", "system", "tools"),
    "prompt and response": ("prompt", "input", "context", "response", "reasoning", "system", "history", "tools"),
    "text": ("text",),
}
# Unused columns of these names, or of any above, probably hold something that the user means to be learned.
_MEANINGFUL = re.compile(r"choices|options|summary|title|label|chosen|rejected|(^|_)cot($|_)|rationale|explanation")
_CURE = """--columns '{"COLUMN": "prompt", "COLUMN": "response"}'"""


class Document(NamedTuple):
    """Raw text. A large file is a series of parts, of which only the first begins it and only the last ends it."""

    text: str
    begins: bool = True
    ends: bool = True


@dataclass(frozen=True)
class RowFormat:
    format: str
    columns: dict[str, str]  # by purpose
    media: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()

    def __str__(self) -> str:
        unused = f"; not {', '.join(self.unused)[:80]}" if self.unused else ""
        return f"{self.format} ({', '.join(self.columns.values())}{unused})"

    def overlooked(self, row: dict[str, Any]) -> list[str]:
        """The unused columns whose names suggest that they matter."""
        named = (column for column in self.unused if purpose_of(column) or _MEANINGFUL.search(plain_name(column)))
        return [column for column in named if not is_missing(row[column]) and row[column] not in ("", [])]


def plain_name(column: str) -> str:
    return column.strip().lower().replace(" ", "_")


def purpose_of(name: str) -> str | None:
    return _PURPOSES.get(plain_name(name))


@lru_cache(maxsize=1024)
def detect(columns: tuple[str, ...], renames: tuple[tuple[str, str], ...]) -> RowFormat:
    renamed = {plain_name(old): purpose_of(new) for old, new in renames}
    chosen = {renamed.get(plain_name(column)) for column in columns} - {None}
    found: dict[str, list[str]] = {}
    for column in columns:
        # A column that the user named for a purpose displaces those that merely have the name for it.
        purpose = renamed.get(plain_name(column), None if purpose_of(column) in chosen else purpose_of(column))
        if purpose:
            found.setdefault(purpose, []).append(column)
    if "prompt" not in found and "input" in found:
        found["prompt"] = found.pop("input")

    pair = "prompt" in found and "response" in found
    if "input_ids" in found and not chosen - set(_USES["token ids"]):
        kind = "token ids"
    elif "text" in chosen:
        kind = "text"
    elif "messages" in found and not (pair and chosen & {"prompt", "response"} and "messages" not in chosen):
        kind = "messages"
    elif pair:
        kind = "prompt and response"
    elif "text" in found and not found.keys() & {"prompt", "response"}:
        kind = "text"
    elif "prompt" in found and len(columns) == sum(map(len, found.values())) and "text" not in found:
        raise BadRow("no answer", f"the row has only: {', '.join(columns)}")
    else:
        raise BadRow("unknown columns", f"{', '.join(columns)[:180] or 'none'}; name them with {_CURE}")
    for purpose in _USES[kind]:
        if len(candidates := found.get(purpose, [])) > 1 and not (kind == "messages" and purpose == "response"):
            cure = f"""--columns '{{"{candidates[0]}": "{purpose}"}}'"""
            raise BadRow("ambiguous columns", f"{' or '.join(candidates)} could be the {purpose}; choose with {cure}")
    used = {purpose: found[purpose][0] for purpose in _USES[kind] if purpose in found}
    unused = (column for column in columns if column not in used.values() and plain_name(column) not in renamed)
    return RowFormat(kind, used, tuple(found.get("media", ())), tuple(unused))


def interpret(
    row: Any, renames: tuple[tuple[str, str], ...], system: str | None
) -> tuple[RowFormat, Conversation | Document | Sequence]:
    if isinstance(row, Document):
        return RowFormat("text", {"text": "plain file"}), row
    if isinstance(row, list) and row and isinstance(row[0], dict):
        row = {"messages": row}
    if not isinstance(row, dict):
        raise BadRow("not an object", "each row must be a JSON object")
    try:
        layout = detect(tuple(row), renames)
    except BadRow:
        # A table that joins several formats has all their columns, and nulls in those that a row does not use.
        if (layout_of_filled := _detect_filled(row, renames)) is None:
            _refuse_wrapped_rows(row)
            raise
        layout = layout_of_filled
    if is_missing(row[next(iter(layout.columns.values()))]):
        layout = _detect_filled(row, renames) or layout
    for column in layout.media:
        if row[column] and not is_missing(row[column]):
            raise BadRow(f"has {plain_name(column)[:5]}", f"in the column {column}")
    fields = {purpose: row[column] for purpose, column in layout.columns.items()}
    if layout.format == "token ids":
        return layout, _token_ids(fields)
    if layout.format == "text":
        return layout, Document(as_text(fields["text"], layout.columns["text"]))
    return layout, _conversation(layout, fields, system)


def _refuse_wrapped_rows(row: dict[str, Any]) -> None:
    for key, value in row.items():
        if _is_messages(value) and _detect_filled(value[0], ()) and not value[0].keys() & {"role", "from"}:
            raise BadRow("rows inside an object", f"save the list under {key!r} as a JSON array or JSONL of its own")


def _detect_filled(row: dict[str, Any], renames: tuple[tuple[str, str], ...]) -> RowFormat | None:
    try:
        return detect(tuple(column for column, value in row.items() if not is_missing(value)), renames)
    except BadRow:
        return None


def _conversation(layout: RowFormat, fields: dict[str, Any], default_system: str | None) -> Conversation:
    def text(purpose: str) -> str:
        return as_text(fields.get(purpose), layout.columns.get(purpose, purpose))

    def refuse_beside_messages(*purposes: str) -> None:
        for column in (layout.columns[purpose] for purpose in purposes if text(purpose).strip()):
            cure = f"""put it in them, or use --columns '{{"{column}": "ignore"}}'"""
            raise BadRow("ambiguous columns", f"{column} has no place beside a list of messages; {cure}")

    chat = Conversation(tools=tool_schemas(fields.get("tools")))
    if layout.format == "messages":
        chat.extend(fields["messages"], layout.columns["messages"])
        answered = not chat.messages or chat.messages[-1]["role"] == "assistant"
    else:
        for exchange in as_list(fields.get("history"), "history"):
            if not isinstance(exchange, list) or len(exchange) != 2:
                raise BadRow("malformed messages", "an item of history is not a pair of texts")
            chat.say("user", as_text(exchange[0], "history"))
            chat.say("assistant", as_text(exchange[1], "history"))
        if _is_messages(fields["prompt"]):
            refuse_beside_messages("context", "input")
            chat.extend(fields["prompt"], layout.columns["prompt"], learn=False)
        elif prompt := "\n".join(part for part in map(text, ("context", "prompt", "input")) if part.strip()):
            chat.say("user", prompt)
        else:
            raise BadRow("no prompt", f"{layout.columns['prompt']} is empty")
        answered = False
    if not answered and _is_messages(fields.get("response")):
        refuse_beside_messages("reasoning")
        chat.extend(fields["response"], layout.columns["response"])
    elif not answered and "response" in fields and (text("response") or layout.format != "messages"):
        chat.say("assistant", text("response"))
        if reasoning := text("reasoning"):
            chat.messages[-1]["reasoning_content"] = reasoning

    if not chat.learned:
        raise BadRow("no answer", "no assistant message to learn")
    for message in (chat.messages[index] for index in chat.learned):
        if not (message["content"].strip() or "tool_calls" in message or "reasoning_content" in message):
            raise BadRow("no answer", "an answer is empty")
    if chat.messages[0]["role"] != "system" and (system := text("system") or default_system):
        chat.messages.insert(0, {"role": "system", "content": system})
        chat.learned = [index + 1 for index in chat.learned]
    return chat


def _is_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _token_ids(fields: dict[str, Any]) -> Sequence:
    arrays = {}
    for name, value in fields.items():
        if is_missing(value) and name != "labels":
            continue
        values: list[Any] = as_list(value, name) if isinstance(value, list | str) else [None]
        if not all(type(item) in (int, bool) and abs(item) < 2**31 for item in values):
            raise BadRow("malformed token ids", f"{name} is not a list of integers")
        arrays[name] = np.array(values, np.int32)
    if not len(arrays.get("input_ids", ())) or len({len(array) for array in arrays.values()}) > 1:
        raise BadRow("malformed token ids", f"{', '.join(fields)} must have one length, above 0")
    real = arrays["attention_mask"] != 0 if "attention_mask" in arrays else slice(None)
    ids, labels = arrays["input_ids"][real], arrays.get("labels", arrays["input_ids"])[real]
    learned = labels != -100
    if (labels != ids)[learned].any():
        raise BadRow("malformed token ids", "labels must be unshifted: each is its input id, or -100")
    return Sequence(ids, learned & (arrays["label_mask"][real] != 0) if "label_mask" in arrays else learned)
