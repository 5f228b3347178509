"""`rayft chat`: streamed answers, with the chat template, its variables and the system prompt of training."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import numpy as np
import torch
from transformers import TextStreamer

from rayft.checkpoint.locate import find_trained
from rayft.checkpoint.trained import TrainedModel
from rayft.config.options import check_option
from rayft.config.template_kwargs import ENABLE_THINKING
from rayft.data.chat import Marked
from rayft.data.chat.replies import ReplyParser
from rayft.data.examples import Sequence
from rayft.data.images.placing import ImagePlacer
from rayft.data.images.references import images_of
from rayft.data.images.setup import image_rules, spec_with_processor
from rayft.data.messages import Conversation
from rayft.data.row_rules import TokenizerSpec
from rayft.data.rows import BadRow
from rayft.data.tokenizer_loading import load_tokenizer, make_tokenizer_spec
from rayft.data.tools import tool_calls, tool_schemas
from rayft.errors import InputError
from rayft.model.image_features import on_device, tower_dtype
from rayft.model.vision import vision_modules

_DEFAULT_MAX_NEW_TOKENS = 512


@dataclass(frozen=True, kw_only=True)
class Answer:
    text: str
    num_tokens: int
    # Whether it reached max_new_tokens, or the end of the model's context.
    is_cut_off: bool
    # The parts of `text`. Each call has a name and arguments.
    content: str = ""
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: Any, on_text: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._on_text = on_text
        self.text = ""

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.text += text
        self._on_text(text)


@contextmanager
def _explaining_refusals() -> Iterator[None]:
    try:
        yield
    except BadRow as error:
        if "image" in error.reason:
            raise InputError(f"{error.reason.capitalize()}: {error.detail}.") from None
        raise InputError(f"The chat template refuses this chat: {error.detail}") from None


def _empty_chat(
    tools: list[dict[str, Any]] | None, chat_template_kwargs: dict[str, Any] | None, enable_thinking: bool | None
) -> Conversation:
    given = dict(chat_template_kwargs or {})
    if enable_thinking is not None and given.setdefault(ENABLE_THINKING, enable_thinking) != enable_thinking:
        raise InputError("enable_thinking contradicts the one in chat_template_kwargs: keep one.")
    try:
        return Conversation(template_kwargs=given, tools=tool_schemas(tools))
    except BadRow as error:
        raise InputError(f"tools must be a list of JSON schemas: {error.detail}.") from None


def _load_on(device: torch.device, trained: TrainedModel) -> Any:
    dtype = torch.float32 if device.type == "cpu" else None
    try:
        return trained.load(attention=None).to(device, dtype)
    except torch.OutOfMemoryError:
        cure = "Free its memory, or use `rayft predict`, which spreads a model over several."
        raise InputError(f"{trained.location} does not fit on one device. {cure}") from None


class Chat:
    """One conversation, on one device and without Ray."""

    def __init__(
        self,
        source: str,
        *,
        system: str | None = None,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        enable_thinking: bool | None = None,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        base_model: str | None = None,
        trust_remote_code: bool = False,
        fetch_image_urls: bool = False,
    ) -> None:
        if max_new_tokens is None:
            max_new_tokens = _DEFAULT_MAX_NEW_TOKENS
        self._max_new_tokens = check_option("max_new_tokens", max_new_tokens)
        temperature = check_option("temperature", temperature or 0)
        self._sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
        self._chat = _empty_chat(tools, chat_template_kwargs, enable_thinking)

        trained = find_trained(source, base_model, trust_remote_code)
        self._tokenizer = load_tokenizer(trained.config, trained.chat_template, trained.tokenizer_folder)[0]
        self._device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        self._model = _load_on(self._device, trained)
        if system is None:
            system = trained.record.get("system")
        if system:
            self._chat.say("system", system)

        # The record also has the variables that came from the rows.
        self._trained_kwargs = trained.config.template_kwargs | trained.record.get("chat_template_kwargs", {})
        self._config = trained.config.replace(image_folder=os.getcwd(), fetch_image_urls=fetch_image_urls)
        self._images: ImagePlacer | None = None
        if self._config.use_images:
            self._load_processor()
        else:
            self._use_template(make_tokenizer_spec(self._tokenizer, self._model.config, datetime.now()))
        if self._chat.tools and not self._template.shows_tools:
            raise InputError("The chat template never shows tools to the model. Describe them in --system instead.")
        for name in chat_template_kwargs or ():
            if not self._template.reads(name):
                raise InputError(f"The chat template does not read {name}. Check its spelling, or remove it.")

    def _use_template(self, spec: TokenizerSpec) -> None:
        with _explaining_refusals():
            self._template = spec.chat_template(self._tokenizer.get_added_vocab(), self._trained_kwargs)
        self._parser = ReplyParser(self._template)

    def _load_processor(self) -> None:
        with _explaining_refusals():
            spec = spec_with_processor(self._config, self._model.config, self._tokenizer)
        assert spec.processor
        self._images = ImagePlacer(spec.processor, image_rules(self._config))
        self._use_template(spec)

    @property
    def awaited_results(self) -> int:
        """The number of tool calls that the last answer has made."""
        return len(self._chat.messages[-1].get("tool_calls", ())) if self._chat.messages else 0

    def ask(
        self,
        question: str,
        on_text: Callable[[str], None] = lambda _: None,
        *,
        images: Iterable[str | os.PathLike[str] | bytes] = (),
    ) -> Answer:
        """`on_text` gets each piece of the answer as soon as it is generated.

        `images` are files, or their content. They stand where the question has `<image>`, or else before it.
        """
        if isinstance(images, str | bytes | os.PathLike):
            raise InputError("images must be a list, also for one image.")
        references = [image if isinstance(image, bytes) else os.path.expanduser(image) for image in images]
        if references and not self._images:
            self._load_processor()
        turn = Conversation()
        with _explaining_refusals():
            turn.extend([{"role": "user", "content": question, "images": references}], "the question")
            if self._images:
                self._images.check_messages(turn.messages)
                self._images.open(images_of(turn.messages), data_file="")
        with self._whole_turn():
            self._chat.messages += turn.messages
            return self._answer(on_text)

    def give_results(self, results: list[str], on_text: Callable[[str], None] = lambda _: None) -> Answer:
        """Goes on after an answer with tool calls. `results` has one text for each call."""
        if not results or len(results) != self.awaited_results:
            raise InputError(f"The last answer waits for {self.awaited_results} results, and got {len(results)}.")
        with self._whole_turn():
            for result in results:
                self._chat.say("tool", result)
            return self._answer(on_text)

    @contextmanager
    def _whole_turn(self) -> Iterator[None]:
        """A message that gets no answer is forgotten, so that the chat can go on after a mistake."""
        earlier = list(self._chat.messages)
        try:
            yield
        except BaseException:
            self._chat.messages = earlier
            raise

    def _answer(self, on_text: Callable[[str], None]) -> Answer:
        with _explaining_refusals():
            prompt = self._template.prompt(self._chat, len(self._chat.messages))
            inputs = self._inputs(prompt)
        prompt_tokens = inputs["input_ids"].shape[1]
        limit = self._answer_limit(prompt_tokens)

        streamer = _Streamer(self._tokenizer, on_text)
        output_ids = self._model.generate(**inputs, max_new_tokens=limit, streamer=streamer, **self._sampling)
        new_ids = output_ids[0, prompt_tokens:]
        written = self._template.without_stop(self._tokenizer.decode(new_ids))
        reply = self._parser.parse(written, prompt, self._chat.tools)
        text = streamer.text.strip()
        answer = Answer(
            text=text,
            num_tokens=len(new_ids),
            is_cut_off=len(new_ids) == limit,
            content=reply.content if reply.reasoning or reply.tool_calls else text,
            reasoning=reply.reasoning,
            tool_calls=reply.tool_calls,
        )
        self._remember(answer)
        return answer

    def _inputs(self, prompt: str) -> dict[str, Any]:
        count = len(images_of(self._chat.messages))
        if not self._images or not count:
            inputs = self._tokenizer(prompt, add_special_tokens=False, return_token_type_ids=False, return_tensors="pt")
            return dict(inputs.to(self._device))
        expanded, images = self._images.expand(Marked(prompt, []), self._chat.messages, count, data_file="")
        input_ids = np.array(self._tokenizer.encode(expanded.text, add_special_tokens=False))
        sequence = self._images.attach(Sequence(input_ids, np.zeros(len(input_ids), bool)), images)
        arrays = self._images.processor.process(images.files).inputs_for(sequence)
        return on_device(arrays, self._device, tower_dtype(vision_modules(self._model)))

    def _remember(self, answer: Answer) -> None:
        """By its parts, so that the template writes it as it would in training."""
        if answer.tool_calls and not self._chat.tools:
            # The tools are in the system prompt, and the template may have no place for calls.
            self._chat.say("assistant", answer.text, learn=False)
            return
        parts = {"reasoning_content": answer.reasoning, "tool_calls": tool_calls(answer.tool_calls)}
        self._chat.say("assistant", answer.content, learn=False, **{key: part for key, part in parts.items() if part})

    def _answer_limit(self, prompt_tokens: int) -> int:
        """The most tokens to generate, so that the chat stays within the model's context."""
        context = getattr(self._model.config.get_text_config(), "max_position_embeddings", None)
        if not context:
            return self._max_new_tokens
        if prompt_tokens >= context:
            problem = f"The chat has {prompt_tokens:,} tokens, and the model takes {context:,}."
            raise InputError(f"{problem} Start a shorter one.")
        return min(self._max_new_tokens, context - prompt_tokens)
