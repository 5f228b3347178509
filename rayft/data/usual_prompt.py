"""What the prompts of most training chats have in common. A result records it, so that inference can use the same."""

from __future__ import annotations

import json
from collections import Counter
from contextlib import suppress
from typing import Any

from rayft.data.messages import Conversation
from rayft.data.rows import BadRow
from rayft.data.tokenization import Encoder
from rayft.data.windows import Corpus


def usual_system_prompt(chats: list[Conversation]) -> str | None:
    """The system prompt of more than half of the chats, if there is one."""
    first_messages = [chat.messages[0] for chat in chats]
    prompts = Counter(first["content"] for first in first_messages if first["role"] == "system")
    return next((prompt for prompt, count in prompts.items() if count > len(chats) / 2), None)


def usual_template_kwargs(chats: list[Conversation], encoder: Encoder) -> dict[str, Any]:
    """Those of the settings, and over them each that more than half of the chats share."""
    counts: Counter[tuple[str, str]] = Counter()
    for chat in chats:
        with suppress(BadRow):
            kwargs = encoder.template.kwargs_for(chat)
            counts.update((name, json.dumps(value, default=str)) for name, value in kwargs.items())
    usual = {name: json.loads(value) for (name, value), count in counts.items() if count > len(chats) / 2}
    return encoder.rules.template_kwargs | usual


def prepared_template_kwargs(train: Corpus) -> dict[str, Any]:
    """Those of the prepared data, if all of it has the same."""
    texts = {stamp.chat_template_kwargs for source in train.sources for stamp in source.stamps}
    return json.loads(texts.pop()) if len(texts) == 1 else {}
