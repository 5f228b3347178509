"""Finds how a template turns thinking on, and what it writes around reasoning."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from rayft.data.chat import probes
from rayft.data.chat.dialect import CLOSE_THINK, INLINE, OPEN_THINK
from rayft.data.chat.renderer import Renderer


class ThinkMarkers(NamedTuple):
    opening: str
    closing: str


@dataclass(frozen=True, kw_only=True)
class Thinking:
    # The template's variable for enable_thinking, if it has one.
    switch: str | None
    is_on_by_default: bool
    # For a template that hides the reasoning even of the last answer, which the model writes all the same.
    markers: ThinkMarkers | None

    def is_on(self, variables: dict[str, Any]) -> bool:
        return not self.switch or bool(variables.get(self.switch, self.is_on_by_default))


def find_thinking(renderer: Renderer) -> Thinking:
    switch = probes.find_thinking_switch(renderer)
    thinking = renderer.with_variables({switch: True} if switch else {})
    is_on_by_default = thinking.probe([probes.QUESTION], prompt=True) == renderer.probe([probes.QUESTION], prompt=True)
    if renderer.dialect.reasoning_form == INLINE:
        markers: ThinkMarkers | None = ThinkMarkers(opening=f"{OPEN_THINK}\n", closing=f"\n{CLOSE_THINK}\n\n")
    else:
        markers = _markers_before_a_call(probes.with_probe_tool(thinking))
    return Thinking(switch=switch, is_on_by_default=is_on_by_default, markers=markers)


def _markers_before_a_call(renderer: Renderer) -> ThinkMarkers | None:
    """What reasoning adds to a call, if it only adds a block between the prompt and the call."""
    prompt = renderer.probe([probes.QUESTION], prompt=True)
    plain = renderer.probe([probes.QUESTION, probes.CALL])
    reasoned = renderer.probe([probes.QUESTION, probes.REASONED_CALL])
    call = plain.removeprefix(prompt)
    if not (plain.startswith(prompt) and reasoned.startswith(prompt) and reasoned.endswith(call)):
        return None
    opening, found, closing = reasoned.removeprefix(prompt).removesuffix(call).partition(probes.REASONING_TEXT)
    return ThinkMarkers(opening=opening, closing=closing) if found and opening.strip() and closing.strip() else None
