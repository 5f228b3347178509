"""Small chats whose rendering shows what a template wants, and the search for its `Dialect`."""

from __future__ import annotations

from dataclasses import replace
from itertools import product

from rayft.data.chat.dialect import AS_PART, INLINE, REASONING
from rayft.data.chat.renderer import Renderer
from rayft.data.messages import Message
from rayft.data.rows import BadRow

# Texts that no template holds, and that none would escape.
QUESTION_TEXT = "RayftQuestion"
ANSWER_TEXT = "RayftAnswer"
FOLLOW_UP_TEXT = "RayftFollowUp"
REASONING_TEXT = "RayftReasoning"
RESULT_TEXT = "RayftResult"
_RULE_TEXT = "RayftRule"
_DOCUMENT_TEXT = "RayftDocument"
VALUE_TEXT = "RayftValue"
_TOOL_NAME = "rayft_tool"

QUESTION: Message = {"role": "user", "content": QUESTION_TEXT}
ANSWER: Message = {"role": "assistant", "content": ANSWER_TEXT}
FOLLOW_UP: Message = {"role": "user", "content": FOLLOW_UP_TEXT}
REASONED_ANSWER: Message = ANSWER | {REASONING: REASONING_TEXT}
_FUNCTION = {"name": _TOOL_NAME, "arguments": {"key": VALUE_TEXT}}
CALL: Message = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": _FUNCTION}]}
REASONED_CALL: Message = CALL | {REASONING: REASONING_TEXT}
RESULT: Message = {"role": "tool", "content": RESULT_TEXT}
_PARAMETERS = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "A key."}},
    "required": ["key"],
}
_TOOL = {"type": "function", "function": {"name": _TOOL_NAME, "description": "A tool.", "parameters": _PARAMETERS}}

_ALL_ROLES = frozenset({"system", "user", "assistant", "tool"})
_REASONING_FORMS = (REASONING, "thinking", "reasoning", "thought", AS_PART)
THINKING_SWITCHES = ("enable_thinking", "thinking")


def with_probe_tool(renderer: Renderer) -> Renderer:
    return replace(renderer, tools=[_TOOL])


def shows_tools(renderer: Renderer) -> bool:
    return _TOOL_NAME in with_probe_tool(renderer).probe([QUESTION], prompt=True)


def shows_documents(renderer: Renderer) -> bool:
    documents = [{"title": "Title", "text": _DOCUMENT_TEXT}]
    return _DOCUMENT_TEXT in renderer.with_variables({"documents": documents}).probe([QUESTION], prompt=True)


def shows_calls(renderer: Renderer) -> bool:
    return VALUE_TEXT in with_probe_tool(renderer).probe([QUESTION, CALL])


def find_thinking_switch(renderer: Renderer) -> str | None:
    """The variable that turns thinking on and off, if the template has one."""
    for name in THINKING_SWITCHES:
        when_on = renderer.with_variables({name: True}).probe([QUESTION], prompt=True)
        when_off = renderer.with_variables({name: False}).probe([QUESTION], prompt=True)
        if when_on != when_off:
            return name
    return None


def find_dialect(renderer: Renderer) -> Renderer:
    """In each respect, the first form that the template shows. Raises `BadRow` if it shows no simple chat."""
    renderer = _find_content_form(renderer)
    renderer = _find_parts_of_role(renderer, "system", [{"role": "system", "content": _RULE_TEXT}, QUESTION])
    renderer = _find_call_form(with_probe_tool(renderer))
    renderer = _find_parts_of_role(renderer, "tool", [QUESTION, CALL, RESULT])
    return _find_reasoning_form(replace(renderer, tools=None))


def _shows(rendered: str, text: str) -> bool:
    """A template that prints a list or an object as Python does has not understood it."""
    return text in rendered and f": {text!r}}}" not in rendered


def _find_content_form(renderer: Renderer) -> Renderer:
    role_sets: tuple[frozenset[str], ...] = (frozenset(), _ALL_ROLES, frozenset({"user"}))
    for needs_tools_list, needs_reasoning_field, roles in product((False, True), (False, True), role_sets):
        candidate = renderer.with_dialect(
            roles_with_parts=roles, needs_tools_list=needs_tools_list, needs_reasoning_field=needs_reasoning_field
        )
        shows_question = _shows(candidate.probe([QUESTION], prompt=True), QUESTION_TEXT)
        if shows_question and _shows(candidate.probe([QUESTION, ANSWER]), ANSWER_TEXT):
            return candidate
    # The template's own error says more, if it has one.
    renderer.render([QUESTION], prompt=True)
    renderer.render([QUESTION, ANSWER])
    raise BadRow("template error", "it does not show the content of messages")


def _find_parts_of_role(renderer: Renderer, role: str, chat: list[Message]) -> Renderer:
    """A template may want parts from some roles, and text from others."""
    text = next(message["content"] for message in chat if message["role"] == role)
    other_form = renderer.with_dialect(roles_with_parts=renderer.dialect.roles_with_parts ^ {role})
    for candidate in (renderer, other_form):
        if _shows(candidate.probe(chat, prompt=True), text):
            return candidate
    return renderer


def _find_call_form(renderer: Renderer) -> Renderer:
    # A template that shows no result can still teach a call.
    for chat in ([QUESTION, CALL, RESULT], [QUESTION, CALL]):
        for needs_names, needs_ids, as_text in product((False, True), repeat=3):
            candidate = renderer.with_dialect(
                arguments_as_text=as_text, needs_call_ids=needs_ids, needs_result_names=needs_names
            )
            if _shows(candidate.probe(chat), VALUE_TEXT):
                return candidate.with_dialect(needs_short_ids=_refuses_long_ids(candidate, chat))
    return renderer


def _refuses_long_ids(renderer: Renderer, chat: list[Message]) -> bool:
    long_id = "call_0123456789abcdef"
    call = CALL | {"tool_calls": [{"id": long_id} | CALL["tool_calls"][0]]}
    result = RESULT | {"tool_call_id": long_id}
    return not renderer.probe([QUESTION, call, result][: len(chat)])


def _find_reasoning_form(renderer: Renderer) -> Renderer:
    """Some templates show reasoning only while thinking is on, or only before a call."""
    switch = find_thinking_switch(renderer)
    thinking = renderer.with_variables({switch: True} if switch else {})
    for base, turn in ((thinking, REASONED_ANSWER), (with_probe_tool(thinking), REASONED_CALL)):
        for form in _REASONING_FORMS:
            rendered = base.with_dialect(reasoning_form=form).probe([QUESTION, turn])
            is_printed_as_data = f'"{REASONING_TEXT}"' in rendered or repr(REASONING_TEXT) in rendered
            if REASONING_TEXT in rendered and not is_printed_as_data:
                return renderer.with_dialect(reasoning_form=form)
    return renderer.with_dialect(reasoning_form=INLINE)
