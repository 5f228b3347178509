"""Reads the questions of `rayft chat`, and prints the answers."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

from rayft.data.chat.dialect import CLOSE_THINK
from rayft.errors import InputError, first_line, printable
from rayft.report.console import Console
from rayft.report.logs import Log, captured_output
from rayft.run.chat import Answer, Chat

_IMAGE_COMMAND = "/image "


def chat(source: str, prompt: str | None, tools: str | None, image: list[str] | None, **options: Any) -> None:
    with captured_output() as log:
        with closing(Console(log.errors)) as console:
            console.phase("loading the model")
            conversation = Chat(source, tools=_read_tools(tools) if tools else None, **options)
        images = list(image or ())
        if prompt is None:
            _converse(conversation, images, log)
        else:
            _show_ending(conversation.ask(prompt, partial(_show, log), images=images), log)


def _converse(conversation: Chat, images: list[str], log: Log) -> None:
    """Until the input ends. `images` go with the next question."""
    results: list[str] = []
    for line in _read_lines(log.errors):
        if line.startswith(_IMAGE_COMMAND) and not results:
            images.append(line.removeprefix(_IMAGE_COMMAND).strip())
            continue
        if conversation.awaited_results:
            results.append(line)
            if len(results) < conversation.awaited_results:
                continue
        with _going_on_at_a_terminal(log.errors):
            if results:
                answer = conversation.give_results(results, partial(_show, log))
            else:
                answer = conversation.ask(line, partial(_show, log), images=images)
            _show_ending(answer, log)
        if not results:
            images = []
        results = []
        if conversation.awaited_results:
            _write(log.errors, "(Give the result of each call on a line of its own.)\n")


@contextmanager
def _going_on_at_a_terminal(stderr: IO[str]) -> Iterator[None]:
    """A person can correct a mistake, and would lose the chat so far. A script must fail."""
    try:
        yield
    except InputError as error:
        if not sys.stdin.isatty():
            raise
        _write(stderr, printable(f"error: {error}\n(That message and its images are left out.)\n"))


def _show(log: Log, text: str) -> None:
    _write(log.terminal, printable(text))


def _show_ending(answer: Answer, log: Log) -> None:
    _show(log, "\n" + _describe_parts(answer))
    if answer.is_cut_off:
        _write(log.errors, f"(Cut off after {answer.num_tokens} tokens. See --max_new_tokens.)\n")


def _describe_parts(answer: Answer) -> str:
    """The streamed text does not always show where its parts end, since it has no special tokens."""
    lines = []
    if answer.reasoning and CLOSE_THINK not in answer.text and answer.content:
        lines += [f"[reasoning] {answer.reasoning}", f"[answer] {answer.content}"]
    for call in answer.tool_calls:
        lines.append(f"[call] {call['name']} {json.dumps(call['arguments'], ensure_ascii=False)}")
    return "".join(f"{line}\n" for line in lines)


def _read_tools(value: str) -> list[Any]:
    is_json = value.lstrip().startswith(("[", "{"))
    try:
        tools = json.loads(value if is_json else Path(value).expanduser().read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"--tools takes a JSON list of schemas, or a file that has one: {first_line(error)}") from None
    # A row of the data, or a request to an API, has them under this key.
    return tools.get("tools", [tools]) if isinstance(tools, dict) else tools


def _read_lines(stderr: IO[str]) -> Iterator[str]:
    """Those that are not blank, until the input ends."""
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
