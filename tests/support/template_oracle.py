"""Judges the examples of a chat by transformers' `apply_chat_template`. It imports nothing from rayft.

Each learned turn must follow the ids of the prompt at inference, hold all of its message and nothing else, and end with
the only token in it at which inference stops.
"""

import json
import re
from itertools import product

from support import tiny

_CONTROL_TOKEN = re.compile(
    r"<\|[\w:|]+\|>|<｜[^｜<>]+｜>|<\|\w+>|<\w+\|>|\[\|\w+\|\]|\[/?[A-Z_]{4,}\]|\[e~\[|\]~b\]"  # noqa: RUF001
    r"|</?think>|</?assistant>|<(?:start|end|beginning)_of_\w+>|<seed:\w+>|<SPECIAL_\d+>|<sep>"
)
# Written from the model families' formats, and not found by probing as rayft does. The first entry whose key is in the
# template's source counts. The tokenizer's EOS token always stops.
_STOP_TOKENS = {
    "<|return|>": ["<|return|>", "<|call|>"],
    "<|content_model_end_sampling|>": ["<|content_model_end_sampling|>"],
    "[gMASK]": ["<|user|>", "<|observation|>"],
    "<turn|>": ["<turn|>", "<|tool_response>"],
    "<|assistant_end|>": ["<|assistant_end|>", "<|tools_suffix|>"],
    "<|calls|>": ["<|calls|>"],
    "<|tool_result|>": [],
    "<|bom|>": ["<|eom|>"],
    "<|eot_id|>": ["<|eot_id|>", "<|eom_id|>"],
    "<｜hy_": ["<｜hy_eos:opensource｜>"],  # noqa: RUF001
}
_COMMON_STOP_TOKENS = [
    *("<|im_end|>", "<|ifm|im_end|>", "<|end|>", "<|eot|>", "<|end_of_text|>", "<|endoftext|>", "<|end_of_turn|>"),
    *("<end_of_turn>", "<end_of_utterance>", "<end_of_sentence>", "<|END_OF_TURN_TOKEN|>", "[|endofturn|]", "[e~["),
    *("</assistant>", "<seed:eos>", "<|message_sep|>", "<|end_of_msg|>", "<SPECIAL_12>", "<sep>", "<|role_end|>"),
    "<|eos|>",
    "<｜end▁of▁sentence｜>",  # noqa: RUF001
]
_EOS = "</s>"
# In a field, in a content part, and in a field that every answer has.
_NATIVE_REASONING = ("field", "part", "always")


class Wrong(AssertionError):
    pass


def byte_tokenizer(source):
    """One token for each byte, and for each control token of the template."""
    tokenizer = tiny.tokenizer(source)
    tokens = sorted(set(_CONTROL_TOKEN.findall(source)))
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": _EOS, "extra_special_tokens": tokens})
    return tokenizer


def _stop_tokens(source):
    family = next((tokens for key, tokens in _STOP_TOKENS.items() if key in source), _COMMON_STOP_TOKENS)
    return {*family, _EOS}


def _spelled(message, content_form, reasoning_form, arguments_form):
    """The message as some client would send it."""
    message = json.loads(json.dumps(message))
    reasoning = message.pop("reasoning_content", "")
    if reasoning and reasoning_form == "inline":
        message["content"] = f"<think>\n{reasoning}\n</think>\n\n{message['content']}"
    parts = [{"type": "text", "text": message["content"]}]
    if content_form == "parts" or content_form == f"{message['role']} parts":
        message["content"] = parts
    if reasoning and reasoning_form == "part":
        message["content"] = [{"type": "thinking", "thinking": reasoning}, *(part for part in parts if part["text"])]
    if message["role"] == "assistant" and (reasoning_form == "always" or (reasoning and reasoning_form == "field")):
        message["reasoning_content"] = message["reasoning"] = reasoning
    for call in message.get("tool_calls", []):
        if arguments_form == "text":
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    return message


def _texts(message):
    """What the model must see or write of a message, in order."""
    texts = [message.get("reasoning_content"), message["content"]]
    for call in message.get("tool_calls", []):
        texts += call["function"]["arguments"].values()
    return [text for text in texts if text]


def _is_printed_as_data(text, messages):
    """Python's spelling of an object, or a content part as JSON, shows that the template did not understand it."""
    has_python_object = any(f": '{part}'}}" in text for message in messages for part in _texts(message))
    return has_python_object or '{"type": "thinking"' in text or '{"type": "text"' in text


class Oracle:
    def __init__(self, source):
        self.source = source
        self.tokenizer = byte_tokenizer(source)
        self.stop_ids = {self.tokenizer.get_vocab().get(token) for token in _stop_tokens(source)}

    def renderings(self, messages, tools, reasoning_forms=(*_NATIVE_REASONING, "inline"), **options):
        """The text for each spelling of the messages that the template takes."""
        seen = []
        forms = (("text", "parts", "user parts"), reasoning_forms, ("object", "text"))
        for spelling, tools_argument in product(product(*forms), [tools] if tools else [None, []]):
            spelled = [_spelled(message, *spelling) for message in messages]
            if (spelled, tools_argument) in seen:
                continue
            seen.append((spelled, tools_argument))
            try:
                text = self.tokenizer.apply_chat_template(spelled, tools_argument, tokenize=False, **options)
            except Exception:  # A template may raise anything.
                continue
            if not _is_printed_as_data(text, messages):
                yield text

    def can_show(self, row):
        """Whether the template shows each turn, and its context, in some spelling. Reasoning is not asked for."""
        messages = [{key: value for key, value in m.items() if key != "reasoning_content"} for m in row["messages"]]
        for end, message in enumerate(messages, start=1):
            if message["role"] != "assistant":
                continue
            wanted = [text for shown in messages[:end] if shown["role"] != "system" for text in _texts(shown)]
            texts = self.renderings(messages[:end], row.get("tools"))
            if not any(all(part in text for part in wanted) for text in texts):
                return False
        if messages[0]["role"] != "system":
            return True
        prompts = self.renderings(messages[:2], row.get("tools"), add_generation_prompt=True)
        return any(messages[0]["content"] in prompt for prompt in prompts)

    def judge(self, row, sequences, kwargs):
        """Raises `Wrong`. `sequences` are pairs of ids and loss mask, and `kwargs` are those of inference."""
        messages = row["messages"]
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        runs = []
        for ids, loss_mask, *_ in sequences:
            flags = "".join(str(int(flag)) for flag in loss_mask)
            runs += [(ids[: run.start()], ids[run.start() : run.end()]) for run in re.finditer("1+", flags)]
        if len(runs) != len(turns):
            raise Wrong(f"{len(runs)} runs of labels for {len(turns)} turns")
        for index, (prompt_ids, label_ids) in zip(turns, runs, strict=True):
            prompt = self.tokenizer.decode(prompt_ids)
            learned = self.tokenizer.decode(label_ids)
            self._judge_prompt(prompt, messages[:index], row.get("tools"), kwargs)
            self._judge_content(prompt, learned, messages, index)
            self._judge_spelling(prompt, learned, messages[: index + 1], row.get("tools"), kwargs)
            stops = [position for position, token in enumerate(label_ids) if token in self.stop_ids]
            if stops != [len(label_ids) - 1]:
                raise Wrong(f"inference would not stop at the end of {learned!r}")

    def _judge_prompt(self, prompt, context, tools, kwargs):
        if context[-1]["content"] not in prompt:
            raise Wrong(f"the last message is not in {prompt[-200:]!r}")
        if prompt not in self.renderings(context, tools, add_generation_prompt=True, **kwargs):
            raise Wrong(f"inference has another prompt than {prompt[-200:]!r}")

    def _judge_content(self, prompt, learned, messages, index):
        for position, message in enumerate(messages):
            for text in _texts(message):
                if learned.count(text) != (position == index):
                    raise Wrong(f"{text!r} is {learned.count(text)} times in {learned!r}")
        reasoning = messages[index].get("reasoning_content")
        if reasoning and reasoning in learned.partition(_texts(messages[index])[1])[2]:
            raise Wrong(f"the reasoning follows the answer in {learned!r}")
        turn = prompt.rpartition(messages[index - 1]["content"])[2] + learned
        tags = re.findall("</?think>", turn)
        if tags not in ([], ["</think>"], ["<think>", "</think>"]):
            raise Wrong(f"the think block is broken in {turn!r}")
        if reasoning and tags and (len(tags) < 2 or reasoning not in turn.partition("</think>")[0]):
            raise Wrong(f"the reasoning is outside the think block in {turn!r}")

    def _judge_spelling(self, prompt, learned, messages, tools, kwargs):
        """Wherever the template itself writes the whole turn after the prompt, the labels must be that text."""
        completions = []
        for text in self.renderings(messages, tools, _NATIVE_REASONING, **kwargs):
            completion = text.removeprefix(prompt)
            is_whole = text.startswith(prompt) and all(part in completion for part in _texts(messages[-1]))
            turn = prompt.rpartition(messages[-2]["content"])[2] + completion
            if is_whole and turn.partition(learned[-4:])[0].count("<think>") <= min(1, turn.count("</think>")):
                completions.append(completion)
        if completions and not any(
            text.startswith(learned) or learned.startswith(text.rstrip()) for text in completions
        ):
            raise Wrong(f"the template writes {completions[0]!r}, and not {learned!r}")
