"""Reads the questions of `rayft chat`, and prints the answers."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import IO, Any

from rayft.errors import printable
from rayft.report.logs import captured_output
from rayft.run.chat import Chat


def chat(source: str, prompt: str | None, **options: Any) -> None:
    with captured_output() as log:
        conversation = Chat(source, **options)
        questions = _read_questions(log.errors) if prompt is None else [prompt]
        for question in questions:
            answer = conversation.ask(question, on_text=lambda text: _write(log.terminal, printable(text)))
            _write(log.terminal, "\n")
            if answer.is_cut_off:
                _write(log.errors, f"(Cut off after {answer.num_tokens} tokens. See --max_new_tokens.)\n")


def _read_questions(stderr: IO[str]) -> Iterator[str]:
    """One from each line, until the input ends."""
    is_interactive = sys.stdin.isatty()
    if is_interactive:
        _write(stderr, "Type a message on each line. Ctrl-D ends the chat.\n> ")
    for line in sys.stdin:
        if line.strip():
            yield line.strip()
        if is_interactive:
            _write(stderr, "> ")


def _write(stream: IO[str], text: str) -> None:
    print(text, end="", file=stream, flush=True)
