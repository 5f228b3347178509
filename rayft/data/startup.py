"""Opens the data and checks it on a small sample, before any worker is requested."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property, partial
from typing import Any

from rayft.config import Config
from rayft.config.objectives import Feedback
from rayft.data.column_warnings import unused_column
from rayft.data.columns import IGNORE, check_renames
from rayft.data.corpora import held_out_side, open_corpora, passes_for, with_both_sides_filled
from rayft.data.examples import image_spans
from rayft.data.images.processor import ProcessorSpec
from rayft.data.images.setup import count_images, set_up_images, window_parts
from rayft.data.label_columns import meanings_of_labels
from rayft.data.max_length import default_max_length, longest_allowed
from rayft.data.prefixes import sort_by_prefix
from rayft.data.prepared import Stamp, image_flags
from rayft.data.row_rules import RowRules, TokenizerSpec
from rayft.data.rows import BadRow, RowKind
from rayft.data.sample import Sample, estimate_tokens
from rayft.data.sample_checks import (
    check_both_sides,
    check_margin_can_be_measured,
    check_rows,
    margin_warnings,
    split_warnings,
)
from rayft.data.sample_warnings import sample_warnings
from rayft.data.sources.base import Source, Use
from rayft.data.sources.hub import Hub
from rayft.data.tokenization import Encoder
from rayft.data.tokenizer_checks import check_parity, fast_tokenizer_agrees
from rayft.data.tokenizer_loading import load_model_config, load_stop_ids, load_tokenizer, make_tokenizer_spec
from rayft.data.usual_prompt import prepared_template_kwargs, usual_system_prompt, usual_template_kwargs
from rayft.data.windows import Corpus
from rayft.errors import InputError

# Fewer tokens than this are tokenized sooner than the fast tokenizer is loaded and checked.
_FAST_TOKENIZER_TOKENS = 1_000_000
# Shared prefixes are measured on a step of about this many examples.
_USUAL_BATCH_SIZE = 32


@dataclass(frozen=True)
class DataSize:
    """The size of an epoch, estimated from the sample."""

    examples: float
    tokens: float
    # The fraction of a step's tokens that repeats the beginning of another example.
    shared_part: float = 0
    # The fraction of the tokens that are images'.
    image_part: float = 0


@dataclass(frozen=True)
class Data:
    model_config: Any
    tokenizer: Any
    tokenizer_spec: TokenizerSpec
    rules: RowRules
    # Those that end the template's turns, and those at which the model's own settings stop.
    stop_ids: list[int]
    declared_stop_ids: list[int]
    train: Corpus
    validation: Corpus | None
    # One for each source: those of `train` first.
    samples: list[Sample]
    warnings: list[str]
    # The system prompt that most of the sampled training chats have.
    system: str | None
    # The chat_template_kwargs with which most of them are rendered, wherever those come from.
    template_kwargs: dict[str, Any]
    # Of the data sets on the hub, by "owner/name@revision".
    commits: dict[str, str]
    use: Use

    @property
    def pinned_revisions(self) -> list[str]:
        """dataset_revision, for a recipe that reads the same bytes again."""
        return list(dict.fromkeys(f"{key.partition('@')[0]}={commit}" for key, commit in self.commits.items()))

    @property
    def processor(self) -> ProcessorSpec | None:
        """None for a run without images."""
        return self.tokenizer_spec.processor

    @property
    def file_locations(self) -> list[str]:
        return [file.location for sample in self.samples for file in sample.source.files]

    @property
    def _training_samples(self) -> list[Sample]:
        return self.samples[: len(self.train.sources)]

    def check(self, config: Config) -> None:
        """Raises `InputError` if the samples show that training would stop."""
        for sample in self.samples:
            check_rows(sample, config)
        if self.validation and self.train.split:
            check_both_sides(self.train.split, self.samples, config)
        if self.use == Use.TRAINING:
            check_margin_can_be_measured(config, self.train, self.samples)

    def _examples_and_tokens(self) -> tuple[float, float]:
        """The examples and tokens in an epoch: those of each sample x trained fraction x passes / sampled fraction."""
        trained_fraction = 1 - self.train.split.ratio if self.train.split else 1
        weights = []
        weighted_lengths = []
        for entry, sample in enumerate(self._training_samples):
            if not sample.fraction:
                continue
            weight = trained_fraction * self.train.passes_over(entry) / sample.fraction
            for example in sample.examples:
                weights.append(weight)
                weighted_lengths.append(example.tokens * weight)
        return sum(weights), sum(weighted_lengths)

    def size(self) -> DataSize:
        sampled = [example for sample in self._training_samples for example in sample.examples]
        stride = len(sampled) // _USUAL_BATCH_SIZE + 1
        step = sort_by_prefix(sampled[::stride])
        step_tokens = sum(example.tokens for example in step.examples)
        shared_part = sum(step.shared_by_sequence()) / max(1, step_tokens)
        image_part = sum(map(len, image_spans(sampled))) / max(1, sum(example.tokens for example in sampled))
        examples, tokens = self._examples_and_tokens()
        return DataSize(examples=examples, tokens=tokens, shared_part=shared_part, image_part=image_part)

    def trained_token_ids(self, config: Config) -> list[int]:
        """The tokens whose embeddings an adapter may train."""
        if not config.changes_tokenizer:
            return self.special_ids
        return sorted({*self.tokenizer.new_token_ids, *(self.special_ids if config.train_special_tokens else ())})

    @cached_property
    def special_ids(self) -> list[int]:
        """The tokenizer's added tokens that the samples hold."""
        seen: set[int] = set()
        for sample in self.samples:
            for example in sample.examples:
                for sequence in example.sequences:
                    seen.update(sequence.input_ids.tolist())
        return sorted(seen & self.tokenizer.added_tokens_decoder.keys())

    def describe_mix(self) -> list[str]:
        """A line for each source, if there are several."""
        samples = self._training_samples
        rows = [sample.usable_rows * self.train.passes_over(entry) for entry, sample in enumerate(samples)]
        if len(rows) < 2 or not sum(rows):
            return []
        lines = []
        for entry, name in enumerate(self.train.names):
            about = "" if samples[entry].is_whole_source else "about "
            size = f"{about}{samples[entry].usable_rows:,.0f} rows"
            seen = f"each seen {self.train.passes_over(entry):.3g} times in an epoch"
            lines.append(f"{name}: {size}, {seen}, {100 * rows[entry] / sum(rows):.3g}% of the mix.")
        return lines

    def formats(self) -> list[str]:
        """For display, the most common first."""
        counts = Counter(row.format for sample in self.samples for row in sample.rows if row.examples)
        return [name for name, _ in counts.most_common()]


def open_data(
    config: Config,
    date: datetime | None = None,
    dataset: Any = None,
    chat_template: Any = None,
    tokenizer_folder: str | None = None,
    commits: dict[str, str] | None = None,
    use: Use = Use.TRAINING,
) -> Data:
    """A resumed run passes the `date`, `chat_template` and `commits` of its first launch."""
    renames = tuple(config.columns.items())
    check_renames(renames)
    hub = Hub(config.dataset_revision, commits)
    train, validation = open_corpora(config, dataset, hub, use)
    hub.check_revisions_were_used()
    sources = list(train.sources)
    if validation and config.val_dataset:
        sources += validation.sources
    model_config = load_model_config(config)
    tokenizer, warnings = load_tokenizer(config, chat_template, tokenizer_folder)
    text_config = model_config.get_text_config()
    text_config.vocab_size = max(text_config.vocab_size, max(tokenizer.new_token_ids, default=0) + 1)
    warnings += [note for source in sources for note in source.notes]
    declared_stop_ids = load_stop_ids(config, model_config)
    config = _with_prepared_length(config, sources)
    limit = longest_allowed(config, text_config, warnings)
    rules = _row_rules(config, max_length=limit)
    samples = [Sample.draw(source, config.seed) for source in sources]
    image_counts = count_images(samples, rules, config, model_config)
    make_spec = partial(make_tokenizer_spec, tokenizer, model_config, date or datetime.now(), declared_stop_ids)
    with _explaining_template_errors(config):
        tokenizer_spec, rules = set_up_images(
            config,
            model_config,
            tokenizer,
            make_spec,
            rules,
            images_per_row=sum(image_counts) / max(1, sum(len(sample.records) for sample in samples)),
        )
        encoder = Encoder(tokenizer_spec, rules)
    _check_stamps(config, sources, tokenizer)
    if any(image_counts) and not rules.images:
        warnings.append(f"The rows that have images are left out. {rules.why_no_images}")
    if rules.images:
        parts = window_parts(samples, image_counts)
        train = replace(train, window_parts=parts)
        validation = validation and replace(validation, window_parts=parts)
        samples = [sample.thinned(config.seed, count) for sample, count in zip(samples, image_counts, strict=True)]

    samples = [sample.encoded(encoder) for sample in samples]
    meanings = {} if rules.feedback == Feedback.LABELS else meanings_of_labels(samples, renames)
    if meanings:
        rules = replace(rules, renames=(*renames, *meanings.items()))
        encoder.rules = rules
        samples = [sample.encoded(encoder) for sample in samples]
        warnings += [unused_column(column) for column, meaning in meanings.items() if meaning == IGNORE]
    if config.dataset_weights:
        train = replace(train, passes=passes_for(config.dataset_weights, samples[: len(train.sources)]))
    if train.split:
        split = with_both_sides_filled(train.split, samples)
        train = replace(train, split=split)
        validation = held_out_side(train, split)
    if estimate_tokens(samples) > _FAST_TOKENIZER_TOKENS and not rules.images:
        tokenizer_spec = replace(tokenizer_spec, use_fast_tokenizer=fast_tokenizer_agrees(encoder, samples))
    if config.max_length is None:
        encoder.rules = replace(rules, max_length=default_max_length(samples, limit))
        samples = [_split_documents_again(sample, encoder) for sample in samples]
    check_parity(encoder, tokenizer)
    warnings += sample_warnings(config, encoder, samples)
    if use == Use.TRAINING:
        warnings += margin_warnings(config, samples[len(train.sources) :])
        warnings += split_warnings(config, validation, samples)

    training_chats = [chat for sample in samples[: len(train.sources)] for chat in sample.chats(rules)]
    return Data(
        model_config=model_config,
        tokenizer=tokenizer,
        tokenizer_spec=tokenizer_spec,
        rules=encoder.rules,
        stop_ids=[encoder.tokenizer.token_to_id(stop) for stop in encoder.template.endings.stops],
        declared_stop_ids=declared_stop_ids,
        train=train,
        validation=validation,
        samples=samples,
        warnings=warnings,
        commits=hub.commits,
        use=use,
        system=usual_system_prompt(training_chats),
        template_kwargs=prepared_template_kwargs(train) | usual_template_kwargs(training_chats, encoder),
    )


def _row_rules(config: Config, max_length: int) -> RowRules:
    return RowRules(
        max_length=max_length,
        truncation=config.truncation_strategy,
        system=config.system,
        renames=tuple(config.columns.items()),
        template_kwargs=config.template_kwargs,
        train_on_prompt=config.train_on_prompt,
        mask_history=config.mask_history,
        raw_completions=config.raw_completions,
        feedback=config.traits.feedback,
    )


def _check_stamps(config: Config, sources: list[Source], tokenizer: Any) -> None:
    """Refuses data that was prepared for another model."""
    for source in sources:
        for stamp in source.stamps:
            wanted = Stamp.of(tokenizer, config.model, stamp.max_length, config.template_kwargs)
            stamp.check(source.name, replace(wanted, image_flags=image_flags(config)))


def _with_prepared_length(config: Config, sources: list[Source]) -> Config:
    """The max_length of prepared data is the default, so that no row is lost."""
    stamps = [stamp for source in sources for stamp in source.stamps]
    if stamps and config.max_length is None and all(source.stamps for source in sources):
        return config.replace(max_length=max(stamp.max_length for stamp in stamps))
    return config


@contextmanager
def _explaining_template_errors(config: Config) -> Iterator[None]:
    try:
        yield
    except BadRow as error:
        template = config.chat_template or f"of {config.model}"
        raise InputError(f"The chat template {template} fails on a simple chat: {error.detail}") from None


def _split_documents_again(sample: Sample, encoder: Encoder) -> Sample:
    """After max_length was lowered to its default. That covers all other rows, so only documents can change."""
    if any(row.kind == RowKind.DOCUMENT for row in sample.rows):
        return sample.encoded(encoder)
    return sample
