"""Tokenizes all of the data once, and stores it as Parquet."""

from __future__ import annotations

import json
from contextlib import closing
from dataclasses import dataclass, replace

from rayft import storage
from rayft.config import Config
from rayft.data.lines import LineNumbers
from rayft.data.prepared import (
    FORMAT_VERSION,
    MANIFEST,
    PREFERENCE_VERSION,
    REJECTED_FILE,
    ExampleWriter,
    PreparedExample,
    Stamp,
    data_file_name,
    image_flags,
    read_manifest,
    write_manifest,
)
from rayft.data.startup import Data, open_data
from rayft.data.survey import Survey, all_rows
from rayft.data.tokenization import Encode
from rayft.errors import InputError
from rayft.ownership import refuse_others_files
from rayft.paths import writing
from rayft.report.console import Console
from rayft.run.record_files import JsonLinesFile, reject_values
from rayft.run.starting_point import settle_starting_point
from rayft.run.tokenizing import open_tokenizers
from rayft.storage.staging import is_partial

_SPLITS = ("train", "validation")


@dataclass(frozen=True, kw_only=True)
class Prepared:
    """The counts are of the training and the validation data together."""

    output_dir: str
    kept: int
    rejected: int
    tokens: int
    has_validation: bool


def prepare_data(config: Config, console: Console) -> Prepared:
    config, _ = settle_starting_point(config)
    if config.dataset_weights:
        raise InputError("Prepared data is one source. Prepare each on its own, and give dataset_weights to train.")
    folder = config.output_dir
    with writing(folder):
        data = open_data(config)
        data.check(config)
        earlier_files = _find_earlier_files(config, data)
        for warning in data.warnings:
            console.warn(warning)
        stamp = Stamp.of(data.tokenizer, config.model, data.rules.max_length, config.template_kwargs)
        stamp = replace(stamp, chat_template_kwargs=json.dumps(data.template_kwargs))
        if data.processor:
            stamp = replace(stamp, format_version=FORMAT_VERSION, image_flags=image_flags(config))
        elif config.traits.is_preference:
            stamp = replace(stamp, format_version=PREFERENCE_VERSION)
        # First, because it shows that the other files are rayft's, and that they are not whole.
        write_manifest(folder, stamp, complete=False)
        for split, names in earlier_files.items():
            storage.remove_files(storage.join(folder, split), names)
        with open_tokenizers(config, data, console) as encode:
            training, validation = _write_rows(config, data, stamp, encode)
        write_manifest(folder, stamp, complete=True)

    console.show_accounts(training.row_stats, validation.row_stats)
    flags = f"--dataset {folder}"
    if data.validation:
        flags += f" --val_dataset {folder}"
    if config.traits.is_preference:
        flags += f" --objective {config.objective}"
    if stamp.image_flags:
        flags += f" {stamp.image_flags}"
    console.say(f"Prepared {training.tokens + validation.tokens:,} tokens. Train with {flags}")
    rows = training.row_stats + validation.row_stats
    return Prepared(
        output_dir=folder,
        kept=rows.kept,
        rejected=rows.rows - rows.kept,
        tokens=training.tokens + validation.tokens,
        has_validation=data.validation is not None,
    )


def _write_rows(config: Config, data: Data, stamp: Stamp, encode: Encode) -> tuple[Survey, Survey]:
    """Writes each split's examples to a subfolder of output_dir, and lists the bad rows."""
    surveys = {split: Survey() for split in _SPLITS}
    line_of = LineNumbers()
    rejected = JsonLinesFile(storage.join(config.output_dir, REJECTED_FILE))
    with closing(rejected.file), storage.ScratchFolder() as scratch:
        rejected.replace([])
        writers = {
            split: ExampleWriter(storage.join(config.output_dir, split), stamp, data.rules.feedback, scratch / split)
            for split in _SPLITS
        }
        try:
            for row, is_validation in all_rows(data.train, data.validation, encode, line_of):
                split = "validation" if is_validation else "train"
                survey = surveys[split]
                survey.add(row)
                line = line_of(row.origin)
                if row.reject:
                    rejected.append([reject_values(row.reject, line)])
                    survey.row_stats.check_so_far("dataset", config.max_rejected_ratio, config.strict, line_of)
                for example in row.examples:
                    writers[split].add(PreparedExample(row.origin.source, line, row.content_hash, example))
        finally:
            rejected.file.save(whole=True)
        for writer in writers.values():
            writer.finish()
    return surveys["train"], surveys["validation"]


def _find_earlier_files(config: Config, data: Data) -> dict[str, list[str]]:
    """By split, those of an earlier `prepare`. Raises `InputError` if they, or other files, must not be replaced."""
    folder = config.output_dir
    entries = storage.children(folder)
    existing = [name for name in (*_SPLITS, REJECTED_FILE, MANIFEST) if name in entries]
    inputs = data.file_locations
    for name in existing:
        location = storage.join(folder, name)
        if any(storage.is_within(path, location) for path in inputs):
            raise InputError(f"Preparing would replace {location}, which it reads. Choose another --output_dir.")
    manifest = read_manifest(folder)
    if not manifest:
        refuse_others_files(folder, existing)
        return {}

    by_split = {split: list(storage.file_sizes(storage.join(folder, split))) for split in _SPLITS}
    # Any other file there would be read as a part of the data.
    others = [f"{split}/{path}" for split, paths in by_split.items() for path in _others_among(paths)]
    refuse_others_files(folder, others)
    if manifest["complete"] and not config.overwrite_output_dir:
        raise InputError(f"{folder} holds prepared data. Choose another --output_dir, or add --overwrite_output_dir.")
    # The last file goes first, so that those that remain after a failure still have no gap.
    return {split: paths[::-1] for split, paths in by_split.items()}


def _others_among(paths: list[str]) -> list[str]:
    """rayft's files are numbered from 0, with no gap."""
    present = set(paths)
    own: set[str] = set()
    while data_file_name(len(own)) in present:
        own.add(data_file_name(len(own)))
    return [path for path in paths if path not in own and not is_partial(path)]
