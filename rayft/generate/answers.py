"""The driver's side of generation: from rows to requests, and from completions to replies."""

from __future__ import annotations

from dataclasses import replace

from rayft.config import Config
from rayft.config.metrics import TOOL_METRICS
from rayft.data.chat.replies import Reply, ReplyParser
from rayft.data.prompts import Prompt, Prompter
from rayft.data.startup import Data
from rayft.data.tokenization import Encoder
from rayft.generate.requests import Completion, Request


def make_prompter(config: Config, data: Data, max_length: int, needs_answer: bool) -> Prompter:
    encoder = Encoder(replace(data.tokenizer_spec, use_fast_tokenizer=False), data.rules)
    turns: str = config.answer_turn
    if turns == "auto":
        # The last answer of a chat is hardly ever a call.
        turns = "all" if any(metric in TOOL_METRICS for metric in config.metrics) else "last"
    return Prompter(
        encoder=encoder,
        parser=ReplyParser(encoder.template),
        turns=turns,
        max_length=max_length,
        needs_answer=needs_answer,
    )


def request_for(prompt: Prompt, number: int, max_new_tokens: int, context: int | None) -> Request:
    if context:
        max_new_tokens = min(max_new_tokens, context - len(prompt.input_ids))
    return Request(number=number, input_ids=prompt.input_ids, max_new_tokens=max_new_tokens, images=prompt.images)


def reply_to(prompt: Prompt, completion: Completion, prompter: Prompter) -> Reply:
    """Its text keeps the special tokens only if they mark reasoning or calls."""
    token_ids = completion.token_ids[:-1] if completion.finish_reason == "stop" else completion.token_ids
    decode = prompter.encoder.tokenizer.decode
    whole = decode(token_ids, skip_special_tokens=False)
    reply = prompter.parser.parse(whole, prompt.text, prompt.tools)
    if reply.content != whole.strip():
        return reply
    plain = decode(token_ids, skip_special_tokens=True)
    return Reply(text=plain, content=plain.strip())
