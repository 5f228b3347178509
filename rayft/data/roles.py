"""The names that data has for the roles in a chat."""

from typing import Any

# "call" is no role of a template. It marks ShareGPT's turns that hold only tool calls.
_ROLE_ALIASES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "ai", "bing", "bard"),
    "call": ("function_call", "tool_call"),
    "tool": ("tool", "observation", "function", "function_response", "tool_response", "ipython"),
}
ROLE_OF_ALIAS = {alias: role for role, aliases in _ROLE_ALIASES.items() for alias in aliases}


def role_of(turn: dict[str, Any]) -> str | None:
    """None if the turn names no role, or an unknown one. Its keys are in lower case."""
    alias = turn.get("role", turn.get("from"))
    return ROLE_OF_ALIAS.get(str(alias).strip().lower())
