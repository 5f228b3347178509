"""`rayft chat`: streamed answers, with the template and the system prompt of training."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import IO, Any

import torch
from jinja2 import TemplateError
from transformers import TextStreamer

from rayft.checkpoint.locate import find_trained
from rayft.data.tokenizer_loading import load_tokenizer
from rayft.errors import InputError, first_line, printable
from rayft.report.logs import Log, captured_output


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: Any, terminal: IO[str]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.terminal, self.answer = terminal, ""

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.answer += text
        print(printable(text), end="\n" * stream_end, file=self.terminal, flush=True)


def chat(
    source: str,
    prompt: str | None,
    system: str | None,
    max_new_tokens: int | None,
    temperature: float | None,
    base_model: str | None,
    trust_remote_code: bool,
) -> None:
    with captured_output() as log:
        trained = find_trained(source, base_model, trust_remote_code)
        tokenizer = load_tokenizer(trained.base, trained.chat_template)[0]
        device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        lm = trained.load(attention=None).to(device, torch.float32 if device.type == "cpu" else None)
        sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
        system = trained.record.get("system") if system is None else system
        messages = [{"role": "system", "content": system}] if system else []
        for question in _questions(log) if prompt is None else [prompt]:
            messages.append({"role": "user", "content": question})
            try:
                inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
            except TemplateError as error:
                raise InputError(f"The chat template refuses this chat: {first_line(error)}") from None
            used, context = (
                inputs["input_ids"].shape[1],
                getattr(lm.config.get_text_config(), "max_position_embeddings", None),
            )
            if (room := min(max_new_tokens or 512, (context or sys.maxsize) - used)) < 1:
                raise InputError(f"The chat has {used:,} tokens, and the model takes {context:,}. Start a shorter one.")
            streamer = _Streamer(tokenizer, log.terminal)
            ids = lm.generate(**inputs.to(device), max_new_tokens=room, streamer=streamer, **sampling)
            if ids.shape[1] == used + room:
                print(f"(Cut off after {room} tokens. See --max_new_tokens.)", file=log.errors, flush=True)
            messages.append({"role": "assistant", "content": streamer.answer.strip()})


def _questions(log: Log) -> Iterator[str]:
    """A line each, until the input ends."""
    asks = sys.stdin.isatty()
    print("Type a message on each line. Ctrl-D ends the chat.\n> " * asks, end="", file=log.errors, flush=True)
    for line in sys.stdin:
        if line.strip():
            yield line.strip()
        print("> " * asks, end="", file=log.errors, flush=True)
