"""Opens the data and judges it by a small sample, before any worker is requested."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import islice
from typing import Any

from rayft.config import Config
from rayft.data.encoder import Encoder, RowRules, Vocabulary
from rayft.data.examples import BadRow, Row, Tally
from rayft.data.formats import NAMES, purpose_of
from rayft.data.rejects import Account
from rayft.data.sources import open_source
from rayft.data.sources.base import Record, Source
from rayft.data.vocabulary import load_model_config, load_tokenizer, pack_vocabulary
from rayft.data.windows import Corpus
from rayft.errors import InputError

_SAMPLE_ROWS = 200
_SAMPLE_WINDOWS = 8
_SHORTEST_DEFAULT = 2048
_UNKNOWN_CONTEXT = 32768


@dataclass(frozen=True)
class Sample:
    """Some rows of one source, and the share of it that they are."""

    source: Source
    rows: list[Row]
    share: float


@dataclass(frozen=True)
class Data:
    model_config: Any
    tokenizer: Any
    vocabulary: Vocabulary
    rules: RowRules
    stop_ids: list[int]
    train: Corpus
    validation: Corpus | None
    # One for each source: those of `train` first.
    samples: list[Sample]
    warnings: list[str]

    def check(self, config: Config) -> None:
        for sample in self.samples:
            tally = Tally()
            for row in sample.rows:
                tally.add(row)
            if not sample.rows and sample.share == 1:
                raise InputError(f"{sample.source.name} has no rows.")
            Account([tally]).check(sample.source.name, config.max_rejected_ratio, config.strict)
        if self.validation and self.train.split_ratio and all(sample.share == 1 for sample in self.samples):
            # The data is small, so a side of the split may be empty.
            for side, corpus in (("training", self.train), ("validation", self.validation)):
                if not any(window.read() for window in corpus.windows(0)):
                    ratio = f"split_dataset_ratio {self.train.split_ratio:g}"
                    raise InputError(f"{ratio} leaves no row for {side}. Change it, or give more data.")

    def estimate(self) -> tuple[float, float]:
        """The examples and tokens in an epoch, going by the sample."""
        share = 1 - self.train.split_ratio
        lengths = [
            (len(example.ids), share / sample.share)
            for sample in self.samples[: len(self.train.sources)]
            for row in sample.rows
            for example in row.examples
        ]
        return sum(weight for _, weight in lengths), sum(length * weight for length, weight in lengths)

    def formats(self) -> list[str]:
        counts = Counter(row.format for sample in self.samples for row in sample.rows if row.examples)
        return [name for name, _ in counts.most_common()]


def open_data(config: Config, date: datetime | None = None) -> Data:
    if not config.dataset:
        raise InputError("dataset is required: give --dataset, or `dataset:` in a recipe.")
    for column, purpose in config.columns.items():
        if purpose_of(purpose) is None and purpose != "ignore":
            known = ", ".join(name for name in NAMES if name != "media")
            raise InputError(f"columns: {column!r} cannot become {purpose!r}. Choose from: {known}, ignore.")
    train = Corpus([open_source(name) for name in config.dataset], config.seed, config.shuffle)
    validation = None
    if config.val_dataset:
        validation = Corpus([open_source(name) for name in config.val_dataset], config.seed, shuffle=False)
    sources = [*train.sources, *(validation.sources if validation else ())]
    if config.split_dataset_ratio:
        train = replace(train, split_ratio=config.split_dataset_ratio)
        validation = replace(train, shuffle=False, held_out=True)

    model_config = load_model_config(config)
    tokenizer, warnings = load_tokenizer(config)
    vocabulary = pack_vocabulary(tokenizer, model_config, date or datetime.now())
    max_length = _longest_allowed(config, model_config.get_text_config(), warnings)
    rules = RowRules(max_length, config.truncation_strategy, config.system, tuple(config.columns.items()))
    try:
        encoder = Encoder(vocabulary, rules)
    except BadRow as error:
        template = config.chat_template or f"of {config.model}"
        raise InputError(f"The chat template {template} fails on a simple chat: {error.detail}") from None

    records = [_sample(source, config.seed) for source in sources]
    samples = _encode(encoder, sources, records)
    if config.max_length is None:
        # Documents are split to fit, so their length says nothing about the limit.
        rows = [row for sample in samples for row in sample.rows if not row.format.startswith("text")]
        longest = max((len(example.ids) for row in rows for example in row.examples), default=1)
        encoder.rules = replace(
            rules, max_length=min(max_length, max(_SHORTEST_DEFAULT, 1 << (longest - 1).bit_length()))
        )
        if len(rows) < sum(len(sample.rows) for sample in samples):
            samples = _encode(encoder, sources, records)

    _check_parity(encoder, tokenizer)
    end = encoder.template.end_of_turn
    if end is None:
        warnings.append("The chat template ends an answer with no special token, so the model may not learn to stop.")
    stop_ids = [encoder.tokenizer.token_to_id(end)] if end else []
    return Data(model_config, tokenizer, vocabulary, encoder.rules, stop_ids, train, validation, samples, warnings)


def _longest_allowed(config: Config, text_config: Any, warnings: list[str]) -> int:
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


def _sample(source: Source, seed: int) -> tuple[list[Record], float]:
    """Rows from all over the source. A source of up to one window is read whole."""
    records: list[Record] = []
    for window in islice(Corpus([source], seed, shuffle=True).windows(0), _SAMPLE_WINDOWS):
        records += replace(window, shuffle_seed=None).read()
        if len(records) >= _SAMPLE_ROWS:
            break
    records.sort(key=lambda record: (record.origin.source, record.origin.offset, record.origin.line))
    return records, window.span.end


def _encode(encoder: Encoder, sources: Sequence[Source], samples: list[tuple[list[Record], float]]) -> list[Sample]:
    return [
        Sample(source, list(encoder.encode(records)), share)
        for source, (records, share) in zip(sources, samples, strict=True)
    ]


def _check_parity(encoder: Encoder, tokenizer: Any) -> None:
    """A tokenizer class with Python of its own could make other ids than the actors, which use only its backend."""
    chat = [
        {"role": "user", "content": " What's 12,345 + 6?\n\n\tÉté 夏 "},
        {"role": "assistant", "content": "12,351."},
    ]
    pinned = {"strftime_now": encoder.vocabulary.date.strftime}
    text = encoder.template.render(chat, None)
    wanted = tokenizer.apply_chat_template(chat, return_dict=False, **pinned)
    if encoder.tokenizer.encode(text, add_special_tokens=False).ids != wanted:
        raise InputError(
            f"{type(tokenizer).__name__} makes other ids than its tokenizer.json and chat template, which rayft uses. "
            "Tokenize the data yourself, and give rows with input_ids and labels."
        )
