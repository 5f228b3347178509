"""The rules for chat_template_kwargs, which are the same for the setting and for a row."""

from __future__ import annotations

from typing import Any

from rayft.config.kinds import as_object

ENABLE_THINKING = "enable_thinking"
# Arguments of `apply_chat_template` that are no variables of a template, or that rayft passes itself.
_RESERVED = (
    "messages",
    "conversation",
    "conversations",
    "tools",
    "chat_template",
    "add_generation_prompt",
    "continue_final_message",
    "return_assistant_tokens_mask",
    "tokenize",
    "padding",
    "truncation",
    "max_length",
    "return_tensors",
    "return_dict",
    "tokenizer_kwargs",
)


def parse_template_kwargs(value: Any) -> dict[str, Any]:
    """From an object, or from its JSON text. Raises `ValueError`."""
    given = as_object(value, example='{"reasoning_effort": "high"}')
    # A null counts as not given, since a table fills the keys that only other rows have with it.
    kwargs = {name: item for name, item in given.items() if item is not None}
    for name in kwargs:
        if name in _RESERVED:
            raise ValueError(f"rayft sets {name} itself; remove it")
    # To a template, the text "false" is true.
    if not isinstance(kwargs.get(ENABLE_THINKING, False), bool):
        raise ValueError(f"{ENABLE_THINKING} must be true or false, without quotes")
    return kwargs
