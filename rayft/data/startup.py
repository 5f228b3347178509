"""Opens the data and judges it by a small sample, before any worker is requested."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from typing import Any

from rayft.config import Config
from rayft.data.chat import pin_date
from rayft.data.examples import BadRow, Example, Origin, Row, RowOutcomes
from rayft.data.formats import NAMES, interpret, plain_name, purpose_of
from rayft.data.messages import Conversation
from rayft.data.prefixes import sort_by_prefix
from rayft.data.prepared import Stamp
from rayft.data.rejects import RowStats
from rayft.data.sample import Sample, digest_records, draw
from rayft.data.sources import open_source
from rayft.data.sources.base import Record, Source
from rayft.data.sources.caller import CallerDataset
from rayft.data.tokenization import Encoder, RowRules, TokenizerSpec, parsed
from rayft.data.tokenizer_loading import load_model_config, load_tokenizer, make_tokenizer_spec
from rayft.data.windows import Corpus, Split
from rayft.errors import InputError

SHORTEST_DEFAULT = 2048
_UNKNOWN_CONTEXT = 32768
# Fewer are tokenized sooner than a second tokenizer is loaded and checked.
_MANY_TOKENS = 1_000_000
_USUAL_STEP = 32
_AWKWARD_TEXT = " What's 12,345 + 6?\n\n\tÉté 夏 "


@dataclass(frozen=True)
class DataSize:
    """Of an epoch, going by the sample."""

    examples: float
    tokens: float
    # The part of a step's tokens that repeats the beginning of another example.
    shared_part: float = 0


@dataclass(frozen=True)
class Data:
    model_config: Any
    tokenizer: Any
    tokenizer_spec: TokenizerSpec
    rules: RowRules
    stop_ids: list[int]
    train: Corpus
    validation: Corpus | None
    # One for each source: those of `train` first.
    samples: list[Sample]
    warnings: list[str]
    # The system prompt that most of the sampled training chats have.
    system: str | None

    def check(self, config: Config) -> None:
        for sample in self.samples:
            if not sample.rows and sample.share == 1:
                raise InputError(f"{sample.source.name} has no rows.")
            row_stats = RowStats()
            row_stats.add(RowOutcomes.of(sample.rows))
            row_stats.check(sample.source.name, config.max_rejected_ratio, config.strict)
        if self.validation and self.train.split and all(sample.share == 1 for sample in self.samples):
            # The data is small, so a side of the split may be empty.
            for side, corpus in (("training", self.train), ("validation", self.validation)):
                if not any(window.read() for window in corpus.windows(0)):
                    ratio = f"split_dataset_ratio {self.train.split.ratio:g}"
                    raise InputError(f"{ratio} leaves no row for {side}. Change it, or give more data.")

    def estimate(self) -> tuple[float, float]:
        """The examples and tokens in an epoch, going by the sample."""
        share = 1 - self.train.split.ratio if self.train.split else 1
        lengths = [
            (len(example.input_ids), share / sample.share)
            for sample in self.samples[: len(self.train.sources)]
            for row in sample.rows
            for example in row.examples
            if sample.share
        ]
        return sum(weight for _, weight in lengths), sum(length * weight for length, weight in lengths)

    def size(self) -> DataSize:
        rows = [row for sample in self.samples[: len(self.train.sources)] for row in sample.rows]
        examples = [example for row in rows for example in row.examples]
        step = sort_by_prefix(map(Example, examples[:: len(examples) // _USUAL_STEP + 1]))
        tokens = sum(example.tokens for example in step.examples)
        return DataSize(*self.estimate(), shared_part=sum(step.shared_by_sequence()) / max(1, tokens))

    @cached_property
    def special_ids(self) -> list[int]:
        """The tokenizer's added tokens that the sample holds."""
        ids = {i for sample in self.samples for row in sample.rows for e in row.examples for i in e.input_ids.tolist()}
        return sorted(ids & self.tokenizer.added_tokens_decoder.keys())

    def formats(self) -> list[str]:
        counts = Counter(row.format for sample in self.samples for row in sample.rows if row.examples)
        return [name for name, _ in counts.most_common()]


def open_data(config: Config, date: datetime | None = None, dataset: Any = None, chat_template: Any = None) -> Data:
    train, validation = _corpora(config, dataset)
    sources = [*train.sources, *(validation.sources if validation and config.val_dataset else ())]
    model_config = load_model_config(config)
    tokenizer, warnings = load_tokenizer(config, chat_template)
    warnings += [note for source in sources for note in source.notes]
    tokenizer_spec = make_tokenizer_spec(tokenizer, model_config, date or datetime.now())
    config = _fit_prepared(config, sources, tokenizer)
    max_length = longest_allowed(config, model_config.get_text_config(), warnings)
    rules = RowRules(max_length, config.truncation_strategy, config.system, tuple(config.columns.items()))
    try:
        encoder = Encoder(tokenizer_spec, rules)
    except BadRow as error:
        template = config.chat_template or f"of {config.model}"
        raise InputError(f"The chat template {template} fails on a simple chat: {error.detail}") from None

    records = [draw(source, config.seed) for source in sources]
    samples = _encode(encoder, sources, records)
    if sum(sample.tokens / (sample.share or 1) for sample in samples) > _MANY_TOKENS:
        tokenizer_spec = replace(tokenizer_spec, quick=_quick_agrees(encoder, records, samples))
    if config.max_length is None:
        # Documents are split to fit, so their length says nothing about the limit.
        rows = [row for sample in samples for row in sample.rows if not row.format.startswith("text")]
        longest = max((len(example.input_ids) for row in rows for example in row.examples), default=1)
        if any(row.reject and row.reject.reason == "too long" for row in rows):
            longest = max_length
        encoder.rules = replace(
            rules, max_length=min(max_length, max(SHORTEST_DEFAULT, 1 << (longest - 1).bit_length()))
        )
        if len(rows) < sum(len(sample.rows) for sample in samples):
            samples = _encode(encoder, sources, records)

    _check_parity(encoder, tokenizer)
    warnings += _remarks(config, encoder, samples)
    end = encoder.template.end_of_turn
    stop_ids = [encoder.tokenizer.token_to_id(end)] if end else []
    system = _usual_system([record for drawn, _ in records[: len(train.sources)] for record in drawn[:200]], rules)
    return Data(
        model_config, tokenizer, tokenizer_spec, encoder.rules, stop_ids, train, validation, samples, warnings, system
    )


def _usual_system(records: list[Record], rules: RowRules) -> str | None:
    prompts: Counter[str | None] = Counter()
    for record in records:
        with suppress(BadRow):
            _, chat = interpret(parsed(record), rules.renames, rules.system)
            if isinstance(chat, Conversation):
                prompts[chat.messages[0]["content"] if chat.messages[0]["role"] == "system" else None] += 1
    return next((prompt for prompt, count in prompts.items() if count > prompts.total() / 2), None)


def _corpora(config: Config, dataset: Any) -> tuple[Corpus, Corpus | None]:
    for column, purpose in config.columns.items():
        if purpose_of(purpose) is None and purpose != "ignore":
            known = ", ".join(name for name in NAMES if name != "media")
            raise InputError(f"columns: {column!r} cannot become {purpose!r}. Choose from: {known}, ignore.")
    sources: list[Source] = [open_source(entry, config.seed) for entry in config.dataset]
    if dataset is not None:
        # With max_steps, only mixing needs the Dataset's size, and counting may mean running it.
        sources.append(CallerDataset(dataset, needs_size=bool(sources) or not config.max_steps))
    if not sources:
        raise InputError("dataset is required: give --dataset, or `dataset:` in a recipe.")
    if ratio := config.split_dataset_ratio:
        files = Counter(file.location for source in sources for file in source.files)
        if twice := [location for location, count in files.items() if count > 1]:
            cure = "Name it once, with #N for more of its rows."
            raise InputError(f"{twice[0]} is given twice, so held-out rows would be trained on. {cure}")
        train = Corpus(sources, config.seed, config.shuffle, Split(ratio, config.seed, held_out=False))
        return train, Corpus(sources, config.seed, False, Split(ratio, config.seed, held_out=True))
    held_out = [open_source(entry, config.seed, validation=True) for entry in config.val_dataset]
    return Corpus(sources, config.seed, config.shuffle), Corpus(held_out, config.seed, False) if held_out else None


def _fit_prepared(config: Config, sources: list[Source], tokenizer: Any) -> Config:
    """Refuses data that was prepared for another model. Its max_length is the default, so that no row is lost."""
    stamps = {stamp: source.name for source in sources for stamp in source.stamps}
    for stamp, name in stamps.items():
        stamp.check(name, Stamp.of(tokenizer, config.model, stamp.max_length))
    if stamps and config.max_length is None and all(source.stamps for source in sources):
        return config.replace(max_length=max(stamp.max_length for stamp in stamps))
    return config


def _remarks(config: Config, encoder: Encoder, samples: list[Sample]) -> Iterator[str]:
    """Things that are allowed, and probably not meant."""
    end = encoder.template.end_of_turn
    rows = [row for sample in samples for row in sample.rows if row.examples]
    chats = [example for row in rows if row.format.startswith(("messages", "prompt")) for example in row.examples]
    if chats and end is None:
        yield "The chat template ends an answer with no special token, so the model may not learn to stop."
    if config.system and not chats:
        yield "--system has no effect on raw text or on prepared data."
    template = "".join([*encoder.tokenizer_spec.templates.values(), end or ""])
    learned = {number for example in chats for number in example.input_ids[example.loss_mask].tolist()}
    for number, added in encoder.tokenizer.get_added_tokens_decoder().items():
        if number in learned and added.special and (token := added.content) not in template:
            yield f"Some answers hold the special token {token}, which is learned. Remove it if that is not meant."
    for column in dict.fromkeys(column for row in rows for column in row.overlooked):
        cure = f"""Give it a purpose with --columns, or '{{"{column}": "ignore"}}' if that is meant."""
        yield f"The column {column} is not used. {cure}"
    seen = plain_name("".join({row.format.partition("; not ")[0] for row in rows}))
    for column, purpose in config.columns.items():
        if rows and purpose != "ignore" and plain_name(column) not in seen:
            yield f"columns: no sampled row uses a column named {column!r}."


def longest_allowed(config: Config, text_config: Any, warnings: list[str]) -> int:
    context = getattr(text_config, "max_position_embeddings", None)
    if config.max_length is None:
        return context or _UNKNOWN_CONTEXT
    if context is None or config.max_length <= context:
        return config.max_length
    beyond = f"max_length {config.max_length:,} is beyond the model's context of {context:,} tokens"
    if getattr(text_config, "rope_parameters", None) or getattr(text_config, "rope_theta", None):
        warnings.append(f"{beyond}: longer examples would train positions that it has never seen.")
        return config.max_length
    warnings.append(f"{beyond}, and it has no further positions, so {context:,} is used.")
    return context


def _encode(encoder: Encoder, sources: Sequence[Source], drawn: list[tuple[list[Record], float]]) -> list[Sample]:
    return [
        Sample(source, list(encoder.encode(records)), share, digest_records(records))
        for source, (records, share) in zip(sources, drawn, strict=True)
    ]


def _quick_agrees(encoder: Encoder, drawn: list[tuple[list[Record], float]], samples: list[Sample]) -> bool:
    try:
        quick = Encoder(replace(encoder.tokenizer_spec, quick=True), encoder.rules)
    except (ImportError, ValueError):
        return False

    def content(rows: Iterable[Row]) -> list[list[bytes]]:
        return [[part.tobytes() for example in row.examples for part in example] for row in rows]

    awkward = [Record(Origin("", 1), {"text": _AWKWARD_TEXT})]
    wanted = [*(row for sample in samples for row in sample.rows), *encoder.encode(awkward)]
    return content(quick.encode([*(record for part, _ in drawn for record in part), *awkward])) == content(wanted)


def _check_parity(encoder: Encoder, tokenizer: Any) -> None:
    """A tokenizer class with Python of its own could make other ids than the actors, which use only its backend."""
    chat = [
        {"role": "user", "content": _AWKWARD_TEXT},
        {"role": "assistant", "content": "12,351."},
    ]
    pinned = pin_date(encoder.tokenizer_spec.templates["default"], encoder.tokenizer_spec.date)
    text = encoder.template.render(chat, None)
    wanted = tokenizer.apply_chat_template(chat, chat_template=pinned, return_dict=False)
    if encoder.tokenizer.encode(text, add_special_tokens=False).ids != wanted:
        raise InputError(
            f"{type(tokenizer).__name__} makes other ids than its tokenizer.json and chat template, which rayft uses. "
            "Tokenize the data yourself, and give rows with input_ids and labels."
        )
