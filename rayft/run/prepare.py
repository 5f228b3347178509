"""Tokenizes all of the data once, and stores it as Parquet."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace

from rayft import storage
from rayft.config import Config
from rayft.data.lines import LineNumbers
from rayft.data.prepared import MANIFEST, PreparedExample, Stamp, write_examples, write_manifest
from rayft.data.startup import Data, open_data
from rayft.data.survey import Survey
from rayft.data.tokenization import Encode
from rayft.data.windows import Corpus
from rayft.errors import InputError
from rayft.paths import with_absolute_paths, writing
from rayft.report.console import Console
from rayft.run.growing_file import GrowingFile, reject_line
from rayft.run.tokenizing import open_tokenizers

_REJECTED_FILE = "rejected.jsonl"
_OUTPUTS = ("train", "validation", _REJECTED_FILE, MANIFEST)


def prepare_data(config: Config, console: Console) -> None:
    config = with_absolute_paths(config)
    if config.dataset_weights:
        raise InputError("Prepared data is one source. Prepare each on its own, and give dataset_weights to train.")
    folder = config.output_dir
    with writing(folder):
        data = open_data(config)
        data.check(config)
        _clear_outputs(config, data)
        for warning in data.warnings:
            console.warn(warning)
        stamp = Stamp.of(data.tokenizer, config.model, data.rules.max_length, config.template_kwargs)
        stamp = replace(stamp, chat_template_kwargs=json.dumps(data.template_kwargs))
        write_manifest(folder, stamp, complete=False)
        rejected = GrowingFile(storage.join(folder, _REJECTED_FILE))
        with closing(rejected), open_tokenizers(config, data) as encode:
            writer = _SplitWriter(config=config, console=console, stamp=stamp, encode=encode, rejected=rejected)
            training = writer.write("train", data.train)
            validation = writer.write("validation", data.validation) if data.validation else Survey()
        write_manifest(folder, stamp, complete=True)

    console.show_accounts(training.row_stats, validation.row_stats)
    flags = f"--dataset {folder}"
    if data.validation:
        flags += f" --val_dataset {folder}"
    console.say(f"Prepared {training.tokens + validation.tokens:,} tokens. Train with {flags}")


@dataclass
class _SplitWriter:
    """Writes a split's examples to a subfolder of output_dir, and its bad rows to `rejected`."""

    config: Config
    console: Console
    stamp: Stamp
    encode: Encode
    rejected: GrowingFile
    line_of: LineNumbers = field(default_factory=LineNumbers)

    def write(self, name: str, corpus: Corpus) -> Survey:
        survey = Survey()
        write_examples(storage.join(self.config.output_dir, name), self._examples(corpus, survey), self.stamp)
        return survey

    def _examples(self, corpus: Corpus, survey: Survey) -> Iterator[PreparedExample]:
        for row in survey.rows(corpus, self.encode):
            self.console.phase(f"tokenizing, at row {survey.row_stats.rows:,}")
            if row.reject:
                self.rejected.append(reject_line(row.reject, self.line_of))
                survey.row_stats.check_so_far("dataset", self.config.max_rejected_ratio, self.config.strict)
            for example in row.examples:
                line = self.line_of(row.origin)
                yield PreparedExample(
                    source=row.origin.source, line=line, content_hash=row.content_hash, example=example
                )


def _clear_outputs(config: Config, data: Data) -> None:
    outputs = [storage.join(config.output_dir, name) for name in _OUTPUTS]
    existing = [location for location in outputs if storage.exists(location)]
    inputs = [file.location for sample in data.samples for file in sample.source.files]
    for location in existing:
        if any(_is_within(path, location) for path in inputs):
            raise InputError(f"Preparing would replace {location}, which it reads. Choose another --output_dir.")
    if existing and not config.overwrite_output_dir:
        raise InputError(f"{existing[0]} exists. Choose another --output_dir, or add --overwrite_output_dir.")
    for location in existing:
        storage.remove(location)


def _is_within(inner: str, outer: str) -> bool:
    """Whether `inner` is `outer` or lies under it. A URI's query is no part of its path."""
    inner_path, _ = storage.split_query(inner)
    outer_path, _ = storage.split_query(outer)
    return f"{inner_path}/".startswith(f"{outer_path}/")
