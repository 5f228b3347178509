"""Turns rows into the prompts that a model is to answer, each with the data's own answer if there is one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from rayft.config.objectives import Feedback
from rayft.data.chat import Marked
from rayft.data.chat.replies import Reply, ReplyParser
from rayft.data.examples import Images, Sequence
from rayft.data.fetching import fetched
from rayft.data.formats import Document, Reading, interpret
from rayft.data.formats.preferences import is_pair
from rayft.data.images.placing import TextImages
from rayft.data.images.references import Reference, images_of
from rayft.data.lines import LineNumbers, line_spans
from rayft.data.messages import Conversation, Message
from rayft.data.parsing import valid_unicode
from rayft.data.rows import TOO_LONG, BadRow, Origin, Reject, Row
from rayft.data.sources.base import Record
from rayft.data.split import Split, content_hash
from rayft.data.tokenization import Encoder, check_unicode, parse_record
from rayft.data.truncation import after_truncation, cut_image
from rayft.data.windows import Corpus, Span

_Answer = TypeVar("_Answer")


@dataclass(frozen=True, kw_only=True)
class Prompt:
    origin: Origin
    # Which of the assistant's turns in the row is asked for, from 1.
    turn: int = 1
    text: str
    input_ids: list[int]
    images: Images | None = None
    # The last message before the answer, for display.
    question: str
    reference: Reply | None = None
    tools: list[Message] | None = None
    # The row as it was parsed.
    row: Any = None


@dataclass(frozen=True, kw_only=True)
class PromptSample:
    prompts: list[Prompt]
    # The number of rows that were passed over as too long.
    too_long: int


@dataclass(frozen=True, kw_only=True)
class Prompter:
    encoder: Encoder
    parser: ReplyParser
    # first, last or all.
    turns: str
    # The most tokens in a prompt.
    max_length: int
    needs_answer: bool
    # For rows without an answer, from which training would tell whether thinking is on.
    usual_template_kwargs: dict[str, Any] = field(default_factory=dict)

    def read(self, corpus: Corpus, line_of: LineNumbers) -> Iterator[tuple[Prompt | Reject, float]]:
        """In the corpus's order, each with the fraction of the corpus that is done after it."""
        for window in fetched(corpus.windows(0)):
            records = window.read()
            line_of.learn(line_spans([Row(origin=record.origin) for record in records]))
            by_record = self.encoder.each(partial(self.prompts, split=corpus.split), records)
            for number, items in enumerate(by_record, start=1):
                for item in items:
                    yield item, _progress(window.span, number / len(records))

    def sample(self, corpus: Corpus, count: int) -> PromptSample:
        """Random ones, which the data and the seed fix. Only as much of the data is read as they need."""
        windows = replace(corpus, shuffle=True).windows(0)
        records = (record for window in windows for record in window.read())
        items = (item for record in records for item in self.prompts(record, corpus.split))
        prompts = []
        too_long = 0
        for item in items:
            if isinstance(item, Prompt):
                prompts.append(item)
            elif item.reason == TOO_LONG:
                too_long += 1
            if len(prompts) == count:
                break
        return PromptSample(prompts=prompts, too_long=too_long)

    def prompts(self, record: Record, split: Split | None = None) -> list[Prompt | Reject]:
        """There are none for a row on the other side of `split`. A `Reject` stands for all turns that are left."""
        items: list[Prompt | Reject] = []
        by_content = split if split and not split.by_place else None
        is_wanted = not by_content or by_content.holds_content(0)
        try:
            value = parse_record(record)
            reading = self._read(value)
            is_wanted = not by_content or by_content.holds_content(content_hash(reading, value))
            if not is_wanted:
                return []
            for prompt in self._prompts_of(reading, record.origin):
                if prompt.reference or not self.needs_answer:
                    items.append(replace(prompt, row=value))
        except BadRow as error:
            items.append(Reject(origin=record.origin, reason=error.reason, detail=valid_unicode(error.detail)))
        return items if is_wanted else []

    def _read(self, value: Any) -> Reading:
        """A pair is answered as its chosen side is. Rows to be answered need no feedback."""
        rules = self.encoder.rules
        if rules.feedback != Feedback.NONE and is_pair(value, rules.renames):
            return rules.read(value)
        if rules.feedback == Feedback.LABELS:
            with suppress(BadRow):
                labelled = rules.read(value)
                if labelled.is_good:
                    return labelled
        return rules.read_with(interpret, value, rules.renames, self.needs_answer)

    def _prompts_of(self, reading: Reading, origin: Origin) -> Iterable[Prompt]:
        content = reading.content
        if isinstance(content, Sequence):
            return self._from_token_ids(content, list(reading.images), origin)
        if isinstance(content, Document):
            if not content.text.strip():
                raise BadRow("no text")
            text = self.encoder.with_begin(content.text)
            input_ids, _ = self._fitted(self._tokenize(text), TextImages())
            return [Prompt(origin=origin, text=text, input_ids=input_ids, question=content.text)]

        self.encoder.prepare_chat(content)
        if not content.learned:
            usual = {
                name: value
                for name, value in self.usual_template_kwargs.items()
                if name not in self.encoder.rules.template_kwargs
            }
            content.template_kwargs = usual | content.template_kwargs
        is_raw = self.encoder.is_raw_completion(content, reading.layout)
        return (self._from_chat(content, index, is_raw, origin) for index in self._indices(content))

    def _indices(self, chat: Conversation) -> list[int]:
        """Those of the answers. One after the last message stands for an answer that the row lacks."""
        indices = chat.learned[-1:] if self.encoder.rules.mask_history else list(chat.learned)
        if not self.needs_answer and chat.messages[-1]["role"] != "assistant":
            indices.append(len(chat.messages))
        return self._wanted(indices)

    def _wanted(self, answers: list[_Answer]) -> list[_Answer]:
        return {"first": answers[:1], "last": answers[-1:], "all": answers}[self.turns]

    def _from_chat(self, chat: Conversation, index: int, is_raw: bool, origin: Origin) -> Prompt:
        question = chat.messages[index - 1]["content"] if index else ""
        text = self.encoder.with_begin(question) if is_raw else self.encoder.template.prompt(chat, index)
        expanded = Marked(text, [])
        text_images = TextImages()
        if self.encoder.images:
            context = chat.messages[:index]
            needed = len(images_of(context))
            expanded, text_images = self.encoder.images.expand(expanded, context, needed, origin.source)
        input_ids, images = self._fitted(self._tokenize(expanded.text, may_cut=not text_images.files), text_images)
        return Prompt(
            origin=origin,
            turn=1 + sum(message["role"] == "assistant" for message in chat.messages[:index]),
            text=text,
            input_ids=input_ids,
            images=images,
            question=question,
            reference=self.parser.reference(chat, index) if index < len(chat.messages) else None,
            tools=chat.tools,
        )

    def _from_token_ids(self, sequence: Sequence, references: list[Reference], origin: Origin) -> Iterator[Prompt]:
        """Each run of labels is an answer. A row that is all labels is continued."""
        input_ids = sequence.input_ids.tolist()
        rows = self.encoder.tokenizer_spec.embedding_rows
        if not input_ids or min(input_ids) < 0 or self._has_unknown_id(input_ids):
            raise BadRow("unknown token id", f"the model has ids 0 to {rows - 1}")
        placer = self.encoder.images
        all_images = placer.attach(sequence, placer.open(references, origin.source)).images if placer else None
        changes = np.flatnonzero(np.diff(sequence.loss_mask != 0, prepend=False, append=False))
        # The first token is never a label, so a run that starts at the second has no prompt.
        runs = [(start, end) for start, end in changes.reshape(-1, 2).tolist() if start > 1]
        empty_answer = (len(input_ids), len(input_ids))
        answers = list(enumerate(runs or [empty_answer], start=1))
        for turn, (start, end) in self._wanted(answers):
            text = self.encoder.tokenizer.decode(input_ids[:start], skip_special_tokens=False)
            answer = self.encoder.tokenizer.decode(input_ids[start:end], skip_special_tokens=False)
            shown = sum(span.start < start for span in all_images.spans) if all_images else 0
            text_images = placer.open(references[:shown], origin.source) if placer else TextImages()
            prompt_ids, images = self._fitted(input_ids[:start], text_images)
            yield Prompt(
                origin=origin,
                turn=turn,
                text=text,
                input_ids=prompt_ids,
                images=images,
                question=text,
                reference=self.parser.parse(self.encoder.template.without_stop(answer), text) if answer else None,
            )

    def _tokenize(self, text: str, may_cut: bool = True) -> list[int]:
        # Tokenizing a huge text could take minutes and gigabytes.
        limit = self.encoder.text_tokenizer.most_characters(self.max_length + 1)
        if len(text) > limit and self.encoder.rules.truncation != "left":
            raise BadRow(TOO_LONG, f"its prompt has {len(text):,} characters, and may have {self.max_length:,} tokens")
        if len(text) > limit and not may_cut:
            raise cut_image(self.max_length)
        check_unicode(text)
        input_ids = self.encoder.tokenizer.encode(text[-limit:], add_special_tokens=False).ids
        if not input_ids:
            raise BadRow("no prompt", "nothing comes before the answer")
        if self._has_unknown_id(input_ids):
            raise BadRow("unknown token id", "the tokenizer has a token that the model lacks")
        return input_ids

    def _has_unknown_id(self, input_ids: list[int]) -> bool:
        spec = self.encoder.tokenizer_spec
        image_token_id = spec.processor and spec.processor.image_token_id
        return any(token_id >= spec.embedding_rows for token_id in set(input_ids) - {image_token_id})

    def _fitted(self, input_ids: list[int], text_images: TextImages) -> tuple[list[int], Images | None]:
        """Only a cut on the left leaves the end of the prompt, which the answer follows."""
        if len(input_ids) > self.max_length and self.encoder.rules.truncation != "left":
            raise BadRow(TOO_LONG, f"its prompt has {len(input_ids):,} tokens, and may have {self.max_length:,}")
        images = None
        if self.encoder.images:
            unlabelled = Sequence(np.array(input_ids, np.int32), np.zeros(len(input_ids), bool))
            images = self.encoder.images.attach(unlabelled, text_images).images
        if images:
            images = after_truncation(images, np.arange(len(input_ids))[-self.max_length :])
        return input_ids[-self.max_length :], images


def _progress(span: Span, fraction: float) -> float:
    return span.start + (span.end - span.start) * fraction
