"""Gives messages the form in which one template wants them.

Everywhere else in rayft, content is text, reasoning is in `reasoning_content`, and a call's arguments are an object.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections import deque
from dataclasses import dataclass

from rayft.data.images.references import IMAGES, MARK
from rayft.data.messages import Message
from rayft.data.rows import BadRow
from rayft.data.tools import WrittenArguments

OPEN_THINK = "<think>"
CLOSE_THINK = "</think>"
REASONING = "reasoning_content"
# Two forms of reasoning that are no field of the message.
AS_PART = "a content part"
INLINE = "inline"
# The content as the row had it, with its think block. No template sees this key.
_AS_WRITTEN = "content_as_written"
# The strictest templates take only ids of this many letters and digits.
_ID_LENGTH = 9


@dataclass(frozen=True, kw_only=True)
class Dialect:
    # The roles whose content must be a list of parts.
    roles_with_parts: frozenset[str] = frozenset()
    # The name of a field, AS_PART or INLINE.
    reasoning_form: str = REASONING
    needs_reasoning_field: bool = False
    needs_tools_list: bool = False
    arguments_as_text: bool = False
    needs_call_ids: bool = False
    needs_short_ids: bool = False
    needs_result_names: bool = False
    # What stands for an image, for a template that takes no part for one.
    image_text: str | None = None

    def convert(self, message: Message) -> Message:
        converted = dict(message)
        as_written = converted.pop(_AS_WRITTEN, None)
        reasoning = converted.pop(REASONING, "")
        if self.reasoning_form == INLINE:
            converted["content"] = as_written or _think_block(reasoning) + message["content"]
        has_images = converted.pop(IMAGES, None)
        if has_images and self.image_text:
            converted["content"] = converted["content"].replace(MARK, self.image_text)
        if has_images and not self.image_text:
            converted["content"] = _with_image_parts(converted["content"])
        elif message["role"] in self.roles_with_parts:
            converted["content"] = [{"type": "text", "text": converted["content"]}]
        if reasoning and self.reasoning_form == AS_PART:
            converted["content"] = [{"type": "thinking", "thinking": reasoning}]
            if message["content"]:
                converted["content"].append({"type": "text", "text": message["content"]})
        elif reasoning and self.reasoning_form != INLINE:
            converted[self.reasoning_form] = reasoning
        if self.needs_reasoning_field and message["role"] == "assistant":
            converted.setdefault(REASONING, "")
        if self.arguments_as_text and "tool_calls" in message:
            converted["tool_calls"] = [_with_arguments_as_text(call) for call in message["tool_calls"]]
        return converted

    def link_results(self, messages: list[Message]) -> list[Message]:
        """Adds the ids and names that tie a result to its call. A result without an id answers the oldest open call."""
        if not (self.needs_call_ids or self.needs_short_ids or self.needs_result_names):
            return messages
        linked = []
        # The id that the row gave to each call that has no result yet, and the call as the template gets it.
        open_calls: deque[tuple[str | None, Message]] = deque()
        for index, message in enumerate(messages):
            if "tool_calls" in message:
                given = message["tool_calls"]
                calls = [self._with_id(call, place=(index, number)) for number, call in enumerate(given)]
                open_calls = deque(zip([call.get("id") for call in given], calls, strict=True))
                message = message | {"tool_calls": calls}
            elif message["role"] == "tool" and open_calls:
                same_id = (entry for entry in open_calls if entry[0] == message.get("tool_call_id"))
                answered = next(same_id, open_calls[0])
                open_calls.remove(answered)
                message = self._as_result_of(message, answered[1])
            linked.append(message)
        return linked

    def _with_id(self, call: Message, place: tuple[int, int]) -> Message:
        given = str(call.get("id", ""))
        if not given and not self.needs_call_ids:
            return call
        is_short = len(given) == _ID_LENGTH and given.isalnum()
        if given and (is_short or not self.needs_short_ids):
            return call
        # The same in every epoch, and different between calls, since some templates make the model write it.
        made = hashlib.sha256(ascii((place, call)).encode()).hexdigest()[:_ID_LENGTH]
        return {"id": made, "type": call["type"], "function": call["function"]}

    def _as_result_of(self, result: Message, call: Message) -> Message:
        if "id" in call:
            result = result | {"tool_call_id": call["id"]}
        if self.needs_result_names:
            result = {"name": call["function"]["name"]} | result
        return result


def split_inline_reasoning(message: Message, opening_is_optional: bool, knows_reasoning: bool) -> Message:
    """Moves a think block at the start of an answer to the reasoning field.

    A model whose prompt opens the block writes only its end, and so does data that was sampled from such a model.
    """
    thought, closing, answer = message["content"].partition(CLOSE_THINK)
    opening = re.match(rf"\s*{OPEN_THINK}", thought)
    if not closing:
        if opening and knows_reasoning:
            raise BadRow("unclosed think block", f"an answer has no {CLOSE_THINK}; it may have been cut off")
        return message
    # After a space or a quotation mark, the answer only speaks of the tag.
    is_quoted = thought.endswith((" ", "`", "'", '"', "(")) and not answer.startswith("\n")
    if not opening and (not opening_is_optional or OPEN_THINK in thought or is_quoted):
        return message
    thought = thought[opening.end() if opening else 0 :].strip("\n")
    split = message | {"content": answer.lstrip("\n")}
    if REASONING in message:
        if thought.strip() not in ("", message[REASONING].strip()):
            raise BadRow("two reasonings", "an answer has a think block and another text as its reasoning; keep one")
        return split
    if thought.strip():
        split[REASONING] = thought
    if opening:
        split[_AS_WRITTEN] = message["content"]
    return split


def with_reasoning(message: Message, reasoning: str) -> Message:
    """A copy of the message that has this reasoning, or none if it is empty."""
    changed = {key: value for key, value in message.items() if key not in (REASONING, _AS_WRITTEN)}
    if reasoning:
        changed[REASONING] = reasoning
    return changed


def _with_image_parts(content: str) -> list[Message]:
    pieces = filter(None, re.split(f"({MARK})", content))
    return [{"type": "image"} if piece == MARK else {"type": "text", "text": piece} for piece in pieces]


def _think_block(reasoning: str) -> str:
    if not reasoning:
        return ""
    trimmed = reasoning.strip("\n")
    return f"{OPEN_THINK}\n{trimmed}\n{CLOSE_THINK}\n\n"


def _with_arguments_as_text(call: Message) -> Message:
    arguments = call["function"]["arguments"]
    text = arguments.text if isinstance(arguments, WrittenArguments) else json.dumps(arguments, ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": text}}
