"""Runs a chat template, as `apply_chat_template` does."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from rayft.data.chat.dialect import Dialect
from rayft.data.messages import Message
from rayft.data.rows import BadRow
from rayft.errors import first_line

_STRFTIME_CODES = [*"aAbBcdDeFGhHIjmMpRSTuUVwWxXyYzZ", "-d", "-m", "-H", "-I"]


def pin_date(template: str, date: datetime) -> str:
    """Some templates insert today's date, which must not change in the middle of a run.

    transformers passes no functions into a template, so a macro takes the place of its `strftime_now`.
    """
    if "strftime_now" not in template:
        return template
    filters = ""
    for code in _STRFTIME_CODES:
        directive = f"%{code}"
        filters += f" | replace('{directive}', {date.strftime(directive)!r})"
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + template


@dataclass(frozen=True, kw_only=True)
class Renderer:
    """A template, with all that it gets beside the messages."""

    templates: dict[str, str]
    # The special tokens, and chat_template_kwargs.
    variables: dict[str, Any]
    tools: list[Message] | None = None
    dialect: Dialect = field(default_factory=Dialect)

    @property
    def source(self) -> str:
        name = "tool_use" if self.tools and "tool_use" in self.templates else "default"
        return self.templates[name]

    @property
    def tools_argument(self) -> list[Message] | None:
        return self.tools or ([] if self.dialect.needs_tools_list else None)

    def with_variables(self, variables: dict[str, Any]) -> Renderer:
        return replace(self, variables=self.variables | variables)

    def with_dialect(self, **changes: Any) -> Renderer:
        return replace(self, dialect=replace(self.dialect, **changes))

    def render(self, messages: list[Message], prompt: bool = False) -> str:
        """With `prompt`, the text ends with the generation prompt."""
        converted = [self.dialect.convert(message) for message in messages]
        tools = self.tools_argument
        try:
            texts, _ = render_jinja_template(
                [converted], tools, chat_template=self.source, add_generation_prompt=prompt, **self.variables
            )
        except Exception as error:  # A template is a program, and may raise anything on a row that it does not accept.
            raise BadRow("template error", first_line(error)) from None
        return texts[0]

    def probe(self, messages: list[Message], prompt: bool = False) -> str:
        """Like `render`, but a chat that the template refuses gives an empty text."""
        try:
            return self.render(self.dialect.link_results(messages), prompt)
        except BadRow:
            return ""
