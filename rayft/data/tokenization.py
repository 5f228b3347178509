"""Turns records into rows of examples. This is all that a tokenizer actor does, and it imports no torch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np

from rayft.config.objectives import Feedback
from rayft.config.template_kwargs import ENABLE_THINKING
from rayft.data.chat import LengthLimit, Marked
from rayft.data.columns import NO_COLUMN, SIDES
from rayft.data.examples import Sequence
from rayft.data.fitting import Limits, supervised_examples
from rayft.data.formats import Document, Layout, Reading
from rayft.data.formats.chat import add_system_prompt
from rayft.data.images.placing import ImagePlacer, TextImages
from rayft.data.images.references import images_of
from rayft.data.messages import Conversation
from rayft.data.parsing import parse_json, valid_unicode
from rayft.data.preferences import preference_examples
from rayft.data.row_rules import RowRules, TokenizerSpec
from rayft.data.rows import TOO_LONG, BadRow, Reject, Row
from rayft.data.sources.base import Record
from rayft.data.split import Split, content_hash
from rayft.data.text_tokenizer import BATCH_CHARACTERS, TextTokenizer
from rayft.data.truncation import cut_characters, cut_image
from rayft.data.windows import Span, Window

# Reading an image mostly waits, and decoding it lets other threads run.
_IMAGE_THREADS = 8

_Result = TypeVar("_Result")


class EncodedWindow(NamedTuple):
    span: Span
    rows: list[Row]


class _Text(NamedTuple):
    marked: Marked
    images: TextImages = TextImages()


class _Rendered(NamedTuple):
    row: Row
    texts: list[_Text]
    reading: Reading | None


# Encodes windows in their order: `Encoder.map` in this process, or `TokenizerPool.map` on Ray.
Encode = Callable[[Iterable[Window]], Iterator[EncodedWindow]]


class Encoder:
    def __init__(self, tokenizer_spec: TokenizerSpec, rules: RowRules) -> None:
        self.tokenizer_spec = tokenizer_spec
        self.rules = rules
        self.text_tokenizer = TextTokenizer(tokenizer_spec.tokenizer_json, tokenizer_spec.use_fast_tokenizer)
        self.tokenizer = self.text_tokenizer.backend
        added = [token.content for token in self.tokenizer.get_added_tokens_decoder().values()]
        self.template = tokenizer_spec.chat_template(added, rules.template_kwargs)
        self._stops = (*self.template.endings.stops, *tokenizer_spec.declared_stops)
        self.images = None
        if tokenizer_spec.processor and rules.images:
            self.images = ImagePlacer(tokenizer_spec.processor, rules.images)

    def map(self, windows: Iterable[Window]) -> Iterator[EncodedWindow]:
        for window in windows:
            yield EncodedWindow(span=window.span, rows=list(self.encode(window.read(), window.split)))

    def encode(self, records: Iterable[Record], split: Split | None = None) -> Iterator[Row]:
        """One row for each record on the side of `split`. Chats are rendered one by one, and tokenized in batches."""
        pending: list[_Rendered] = []
        characters = 0
        for rendered in filter(None, self.each(partial(self._read_and_render, split=split), records)):
            pending.append(rendered)
            characters += sum(len(text.marked.text) for text in rendered.texts)
            if characters > BATCH_CHARACTERS:
                yield from self._tokenize(pending)
                pending = []
                characters = 0
        yield from self._tokenize(pending)

    def each(self, function: Callable[[Record], _Result], records: Iterable[Record]) -> Iterator[_Result]:
        """As `map`, and in threads if the rows may have images."""
        if not self.images:
            yield from map(function, records)
            return
        threads = ThreadPoolExecutor(_IMAGE_THREADS)
        try:
            yield from threads.map(function, records)
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def _read_and_render(self, record: Record, split: Split | None) -> _Rendered | None:
        row = Row(origin=record.origin)
        reading = self._read(record, row)
        if split and not split.by_place and not split.holds_content(row.content_hash):
            return None
        try:
            return _Rendered(row, self._render(reading, row) if reading else [], reading)
        except BadRow as error:
            _reject(row, error)
            return _Rendered(row, [], reading)

    def _read(self, record: Record, row: Row) -> Reading | None:
        try:
            value = parse_record(record)
            reading = self.rules.read(value)
        except BadRow as error:
            _reject(row, error)
            return None
        row.kind = reading.layout.format.kind
        row.format = reading.layout.description
        row.content_hash = content_hash(reading, value)
        return reading

    def _render(self, reading: Reading, row: Row) -> list[_Text]:
        """The texts of a chat. Other kinds of row have none, and get their examples at once."""
        content = reading.content
        if isinstance(content, Sequence):
            sides = [side for side in (content, reading.rejected) if isinstance(side, Sequence)]
            if self.images:
                images = self.images.open(list(reading.images), row.origin.source)
                sides = [self.images.attach(side, images) for side in sides]
            self._set_examples(row, sides, reading)
            return []
        if isinstance(content, Document):
            self._set_examples(row, self._split_document(content), reading)
            return []
        if self.rules.feedback != Feedback.NONE:
            return self._render_sides(reading, row)
        return [self._limited(text) for text in self._render_chat(content, reading, row)]

    def _render_chat(self, chat: Conversation, reading: Reading, row: Row) -> list[_Text]:
        self.prepare_chat(chat)
        # A pair has no history beside its common beginning.
        if self.rules.mask_history and reading.rejected is None:
            chat.learn_only_last_answer()
        limit = LengthLimit(
            max_length=self.rules.max_length, truncation=self.rules.truncation, is_longer=self.text_tokenizer.is_longer
        )
        texts = self._mark(chat, reading.layout, limit)
        if not self.images:
            return [_Text(marked) for marked in texts]
        # With one text for each learned turn, each has the images before that turn.
        turns = chat.learned if len(texts) == len(chat.learned) else chat.learned[-1:] * len(texts)
        expanded = []
        for marked, turn in zip(texts, turns, strict=True):
            needed = len(images_of(chat.messages[:turn]))
            marked, images = self.images.expand(marked, chat.messages, needed, row.origin.source)
            expanded.append(_Text(marked, images))
        return expanded

    def _render_sides(self, reading: Reading, row: Row) -> list[_Text]:
        """One text for each answer of preference data."""
        chats = [side for side in (reading.content, reading.rejected) if isinstance(side, Conversation)]
        if any(map(self.template.turns_thinking_on, chats)):
            # Both answers must follow the same prompt.
            for chat in chats:
                chat.template_kwargs = chat.template_kwargs | {ENABLE_THINKING: True}
        texts = [text for chat in chats for text in self._render_chat(chat, reading, row)]
        if len(texts) > len(chats):
            raise BadRow(
                "several answers", "a side has several turns, and the template writes earlier turns in another way"
            )
        limited = [self._limited(text) for text in texts]
        was_cut = [text.marked for text in limited] != [text.marked for text in texts]
        if was_cut and self.rules.truncation != "right":
            longest = max(len(text.marked.text) for text in texts)
            raise BadRow(TOO_LONG, f"{longest:,} characters, too many to cut alike")
        return limited

    def prepare_chat(self, chat: Conversation) -> None:
        add_system_prompt(chat, self.rules.system)
        if self.images:
            self.images.check_messages(chat.messages)
        for token in self.tokenizer_spec.sanitized:
            if any(token in message["content"] for message in chat.messages):
                raise BadRow("control token in the text", token)

    def is_raw_completion(self, chat: Conversation, layout: Layout) -> bool:
        columns = [column for purpose, column in layout.columns.items() if purpose not in SIDES]
        has_its_columns = columns in (["prompt", "completion"], ["prompt", NO_COLUMN], ["prompt"])
        return self.rules.raw_completions and chat.is_from_texts and has_its_columns and not images_of(chat.messages)

    def with_begin(self, text: str) -> str:
        begin = "".join(map(self.tokenizer.id_to_token, self.tokenizer_spec.begin_ids))
        return begin + text.removeprefix(begin)

    def _mark(self, chat: Conversation, layout: Layout, limit: LengthLimit) -> list[Marked]:
        rules = self.rules
        is_one_list = "prompt" not in layout.columns and "response" not in layout.columns
        learns_all = is_one_list if rules.train_on_prompt == "messages" else rules.train_on_prompt
        if learns_all and (chat.has_masked_answer or chat.weights):
            raise BadRow("marks beside train_on_prompt", "the row says what to learn; use --train_on_prompt false")
        if learns_all:
            chat.learn_only_last_answer()
        if self.is_raw_completion(chat, layout):
            question, answer = chat.messages[-2:]
            texts = [self._joined(question["content"], answer["content"])]
        else:
            texts = self.template.mark(chat, limit)
        return [Marked(marked.text, [(0, len(marked.text))]) for marked in texts] if learns_all else texts

    def _joined(self, prompt: str, completion: str) -> Marked:
        """As a document, with its tokens of begin and end."""
        end = "".join(map(self.tokenizer.id_to_token, self.tokenizer_spec.end_ids))
        prompt = self.with_begin(prompt)
        text = prompt + completion.removesuffix(end) + end
        return Marked(text, [(len(prompt), len(text))])

    def _limited(self, text: _Text) -> _Text:
        marked = self._limit_characters(text.marked)
        if marked is text.marked:
            return text
        if any(marked.text.count(image.text) < text.marked.text.count(image.text) for image in text.images.expansions):
            raise cut_image(self.rules.max_length)
        return text._replace(marked=marked)

    def _limit_characters(self, marked: Marked) -> Marked:
        """Rejects or cuts a text that is certainly too long. Tokenizing it could take minutes and gigabytes."""
        max_length = self.rules.max_length
        limit = self.text_tokenizer.most_characters(max_length + 1)
        if len(marked.text) > limit:
            if self.rules.truncation == "delete":
                raise BadRow(TOO_LONG, f"{len(marked.text):,} characters; max_length is {max_length}")
            marked = cut_characters(marked, limit, self.rules.truncation)
        check_unicode(marked.text)
        return marked

    def _tokenize(self, pending: list[_Rendered]) -> Iterator[Row]:
        sequences = self.text_tokenizer.label([text.marked for rendered in pending for text in rendered.texts])
        for row, texts, reading in pending:
            if texts and reading:
                own = list(islice(sequences, len(texts)))
                try:
                    if self.images:
                        own = list(map(self.images.attach, own, [text.images for text in texts]))
                    self._set_examples(row, own, reading)
                except BadRow as error:
                    _reject(row, error)
            yield row

    def _split_document(self, document: Document) -> list[Sequence]:
        """Sequences of up to max_length tokens. They overlap by one token, since the first of each is not a label."""
        if not document.text.strip():
            raise BadRow("no text")
        check_unicode(document.text)
        input_ids = self._add_begin_and_end(document, self.text_tokenizer.document_ids(document.text))
        length = self.rules.max_length
        starts = range(0, max(1, len(input_ids) - 1), length - 1)
        parts = [input_ids[start : start + length] for start in starts]
        return [Sequence(input_ids=part, loss_mask=np.ones(len(part), bool)) for part in parts]

    def _add_begin_and_end(self, document: Document, input_ids: np.ndarray) -> np.ndarray:
        """Neither is added a second time if the text already has it."""
        begin = self.tokenizer_spec.begin_ids
        end = self.tokenizer_spec.end_ids
        if not document.begins or input_ids[: len(begin)].tolist() == begin:
            begin = []
        # A chat that was rendered beforehand ends with a stop token, and often with a line break after that.
        if not document.ends or input_ids[-1:].tolist() == end or document.text.rstrip().endswith(self._stops):
            end = []
        return np.concatenate([np.array(begin, np.int32), input_ids, np.array(end, np.int32)])

    def _set_examples(self, row: Row, sequences: list[Sequence], reading: Reading) -> None:
        rules = self.rules
        limits = Limits(rules.max_length, rules.truncation, self.tokenizer_spec.embedding_rows)
        if rules.truncation != "delete":
            row.truncated = any(len(sequence.input_ids) > rules.max_length for sequence in sequences)
        if rules.feedback == Feedback.NONE:
            row.examples = supervised_examples(sequences, reading.weight, limits)
        else:
            row.examples = preference_examples(sequences, reading, rules.feedback, limits)


def parse_record(record: Record) -> Any:
    """The record's value, with JSON text parsed. Raises `BadRow` for a record that could not be read."""
    if isinstance(record.value, BadRow):
        raise record.value
    if isinstance(record.value, bytes):
        return parse_json(record.value)
    return record.value


def _reject(row: Row, error: BadRow) -> None:
    row.reject = Reject(origin=row.origin, reason=error.reason, detail=valid_unicode(error.detail))


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        detail = f"it holds {text[error.start]!a}, which is no character; save the file as UTF-8"
        raise BadRow("not UTF-8", detail) from None
