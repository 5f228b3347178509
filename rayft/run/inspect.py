"""Tokenizes all of the data, and counts what would be learned from it."""

from __future__ import annotations

from array import array
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from rayft.config import Config
from rayft.data.lines import LineNumbers
from rayft.data.rejects import RowStats
from rayft.data.rows import Row
from rayft.data.startup import Data, open_data
from rayft.data.survey import Survey, all_rows
from rayft.data.windows import Corpus
from rayft.errors import InputError
from rayft.paths import write_path
from rayft.report.console import Console
from rayft.report.rows_page import PAGE_ROWS, check_page_location, write_rows_page
from rayft.run.dump import dump_row, open_dump
from rayft.run.starting_point import settle_starting_point
from rayft.run.tokenizing import open_tokenizers

_SHOWN_ROWS = 2


@dataclass(frozen=True)
class Inspection:
    # What --json prints.
    report: dict[str, Any]
    # The first rows that have examples, and the tokenizer to decode them.
    first_rows: list[Row]
    tokenizer: Any
    training_rows: RowStats

    def check_usable(self) -> None:
        """Raises `InputError` if there is nothing to train on. The report is worth showing before that."""
        self.training_rows.check("dataset", max_ratio=1, strict=False)
        if not self.report["rows"]:
            raise InputError("The data has no rows. Check the files of --dataset.")


def inspect_data(config: Config, console: Console, dump: str | None, page: str | None = None) -> Inspection:
    """With `dump`, it also writes each training sequence to that file, as a line of JSON."""
    config, _ = settle_starting_point(config)
    page = page and write_path(page)
    if page:
        check_page_location(page)
    data = open_data(config)
    training = Survey(hashes=array("q"))
    validation = Survey(hashes=array("q"))
    line_of = LineNumbers()
    first_rows: list[Row] = []
    with ExitStack() as stack:
        dump_file = stack.enter_context(open_dump(dump, data, console)) if dump else None
        encode = stack.enter_context(open_tokenizers(config, data, console))
        for row, is_validation in all_rows(data.train, data.validation, encode, line_of):
            if is_validation:
                validation.add(row)
                continue
            training.add(row)
            if config.strict:
                training.row_stats.check("dataset", max_ratio=1, strict=True, line_of=line_of)
            if row.examples and len(first_rows) < (PAGE_ROWS if page else _SHOWN_ROWS):
                first_rows.append(row)
            if dump_file:
                dump_row(dump_file, row, line_of(row.origin), config.traits.is_preference)
    report = _report(config, data, training, validation, line_of)
    if page:
        write_rows_page(page, report, first_rows, data.tokenizer, line_of)
        console.say(f"The first {len(first_rows):,} rows are in {page}")
    return Inspection(
        report=report,
        first_rows=first_rows[:_SHOWN_ROWS],
        tokenizer=data.tokenizer,
        training_rows=training.row_stats,
    )


def _report(config: Config, data: Data, training: Survey, validation: Survey, line_of: LineNumbers) -> dict[str, Any]:
    """Row counts cover all of `dataset`, and token counts the part of it that is trained on."""
    row_stats = training.row_stats
    if data.train.split:
        row_stats = training.row_stats + validation.row_stats
    warnings = list(data.warnings)
    try:
        data.check(config)
        row_stats.check("dataset", config.max_rejected_ratio, strict=False, line_of=line_of)
    except InputError as error:
        # With no row kept, the command ends with an error that says the same.
        if row_stats.kept:
            warnings.append(f"Training would stop. {error}")
    training_hashes = np.array(training.hashes, np.int64)
    validation_hashes = np.array(validation.hashes, np.int64)
    all_hashes = np.concatenate([training_hashes, validation_hashes]) if data.train.split else training_hashes
    shared = int(np.isin(validation_hashes, training_hashes).sum())
    if shared:
        warnings.append(f"{shared:,} validation rows are also trained on, so their loss says little. Remove them.")
    report = _row_counts(row_stats, line_of) | {
        "duplicates": _count_duplicates(all_hashes),
        "held_out": row_stats.kept - training.row_stats.kept,
        "formats": dict(training.formats.most_common()),
        "examples": training.examples,
        "tokens": training.tokens,
        "label_tokens": training.label_tokens,
        "images": training.images,
        "image_tokens": training.image_tokens,
        "max_length": data.rules.max_length,
        "longest": training.longest,
        "lengths": dict(sorted(training.lengths.items())),
        "sources": _by_source(data.train, training, validation if data.train.split else Survey()),
        "warnings": warnings,
    }
    if data.validation and config.val_dataset:
        report["val_dataset"] = _row_counts(validation.row_stats, line_of) | {
            "duplicates": _count_duplicates(validation_hashes),
            "shared_with_dataset": shared,
            "sources": _by_source(data.validation, validation, Survey()),
        }
    return report


def _count_duplicates(hashes: np.ndarray) -> int:
    """The rows that repeat an earlier one."""
    return len(hashes) - len(np.unique(hashes))


def _by_source(corpus: Corpus, survey: Survey, held_out: Survey) -> dict[str, dict[str, Any]]:
    by_name = {}
    for entry, name in enumerate(corpus.names):
        counts = survey.sources[entry]
        kept = counts.rows + held_out.sources[entry].rows
        by_name[name] = asdict(counts) | {
            "rows": kept + survey.rejected_by_source[entry] + held_out.rejected_by_source[entry],
            "kept": kept,
            "held_out": kept - counts.rows,
            "passes_per_epoch": corpus.passes_over(entry),
        }
    return by_name


def _row_counts(row_stats: RowStats, line_of: LineNumbers) -> dict[str, Any]:
    return {
        "rows": row_stats.rows,
        "kept": row_stats.kept,
        "truncated": row_stats.truncated,
        "rejected": dict(row_stats.reasons.most_common()),
        "first_rejected": {reason: line_of.describe(reject) for reason, reject in row_stats.first.items()},
    }
