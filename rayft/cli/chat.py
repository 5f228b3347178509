"""Reads the questions of `rayft chat`, and prints the answers."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any

from rayft.data.chat.dialect import CLOSE_THINK
from rayft.errors import InputError, first_line, printable
from rayft.report.logs import captured_output
from rayft.run.chat import Answer, Chat

_IMAGE_COMMAND = "/image "


def chat(source: str, prompt: str | None, tools: str | None, image: list[str] | None, **options: Any) -> None:
    with captured_output() as log:
        conversation = Chat(source, tools=_read_tools(tools) if tools else None, **options)
        lines = _read_questions(log.errors) if prompt is None else iter([prompt])

        def show(text: str) -> None:
            _write(log.terminal, printable(text))

        images = list(image or ())
        for line in lines:
            if prompt is None and line.startswith(_IMAGE_COMMAND):
                images.append(line.removeprefix(_IMAGE_COMMAND).strip())
                continue
            awaited = conversation.awaited_results
            results = [line, *islice(lines, awaited - 1)] if awaited else []
            if len(results) < awaited:
                return
            answer = (
                conversation.give_results(results, show) if awaited else conversation.ask(line, show, images=images)
            )
            images = images if awaited else []
            show("\n" + _describe_parts(answer))
            if answer.is_cut_off:
                _write(log.errors, f"(Cut off after {answer.num_tokens} tokens. See --max_new_tokens.)\n")
            if conversation.awaited_results and prompt is None:
                _write(log.errors, "(Give the result of each call on a line of its own.)\n")


def _describe_parts(answer: Answer) -> str:
    """The streamed text does not always show where its parts end, since it has no special tokens."""
    lines = []
    if answer.reasoning and CLOSE_THINK not in answer.text and answer.content:
        lines += [f"[reasoning] {answer.reasoning}", f"[answer] {answer.content}"]
    for call in answer.tool_calls:
        lines.append(f"[call] {call['name']} {json.dumps(call['arguments'], ensure_ascii=False)}")
    return "".join(f"{line}\n" for line in lines)


def _read_tools(value: str) -> list[Any]:
    try:
        tools = json.loads(value if value.lstrip().startswith(("[", "{")) else Path(value).expanduser().read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"--tools takes a JSON list of schemas, or a file that has one: {first_line(error)}") from None
    # A row of the data, or a request to an API, has them under this key.
    return tools.get("tools", [tools]) if isinstance(tools, dict) else tools


def _read_questions(stderr: IO[str]) -> Iterator[str]:
    """One from each line, until the input ends."""
    is_interactive = sys.stdin.isatty()
    if is_interactive:
        _write(stderr, "Type a message on each line, or /image FILE to add one to the next. Ctrl-D ends the chat.\n> ")
    for line in sys.stdin:
        if line.strip():
            yield line.strip()
        if is_interactive:
            _write(stderr, "> ")


def _write(stream: IO[str], text: str) -> None:
    print(text, end="", file=stream, flush=True)
