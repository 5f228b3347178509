"""Refuses data at start-up if its samples show that training would stop later."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from rayft.config import Config
from rayft.data.rejects import RowStats
from rayft.data.rows import LEFT_OUT, Row, RowOutcomes
from rayft.data.sample import Sample
from rayft.data.split import Split
from rayft.data.windows import Corpus
from rayft.errors import InputError

_MARGIN = "rewards/margins"


def check_rows(sample: Sample, config: Config) -> None:
    rows = sample.rows
    if not sample.is_whole_source:
        # A part of a source may hold only rows that are marked to be left out.
        rows = [row for row in rows if not row.reject or row.reject.reason not in LEFT_OUT]
    elif not rows:
        raise InputError(f"{sample.source.name} has no rows.")
    row_stats = RowStats()
    row_stats.add(RowOutcomes.of(rows))
    row_stats.check(sample.source.name, config.max_rejected_ratio, config.strict)


def check_both_sides(split: Split, samples: list[Sample], config: Config) -> None:
    """In small data, a side of the split may be empty."""
    if not _are_whole(samples):
        return
    for side, held_out in (("training", False), ("validation", True)):
        rows = _rows_on_side(replace(split, held_out=held_out), samples)
        if not any(row.examples for row in rows):
            ratio = f"split_dataset_ratio {config.split_dataset_ratio:g}"
            raise InputError(f"{ratio} leaves no row for {side}. Change it, or give more data.")


def check_margin_can_be_measured(config: Config, train: Corpus, samples: list[Sample]) -> None:
    """`samples` are those of `train`, and then those of val_dataset."""
    if not train.split:
        samples = samples[len(train.sources) :]
    if not _picks_best_by_kto_margin(config) or not _are_whole(samples):
        return
    rows = [row for sample in samples for row in sample.rows]
    if train.split:
        rows = _rows_on_side(replace(train.split, held_out=True), samples)
    lacking = _lacking_kind(rows)
    if lacking:
        raise InputError(_describe_lack("the validation data", lacking))


def margin_warnings(config: Config, validation_samples: list[Sample]) -> list[str]:
    """For a val_dataset that is too large to be sampled whole, so that the rest may have the other kind."""
    if not _picks_best_by_kto_margin(config) or _are_whole(validation_samples):
        return []
    lacking = _lacking_kind(row for sample in validation_samples for row in sample.rows)
    return [_describe_lack("a sample of the validation data", lacking)] if lacking else []


def split_warnings(config: Config, validation: Corpus | None, samples: list[Sample]) -> list[str]:
    """Each row's side is drawn alone, so a small data set may get far fewer validation rows than were asked for."""
    if not (validation and validation.split and _are_whole(samples)):
        return []
    asked = config.split_dataset_ratio * sum(bool(row.examples) for sample in samples for row in sample.rows)
    held_out = sum(bool(row.examples) for row in _rows_on_side(validation.split, samples))
    if held_out >= asked / 2:
        return []
    return [
        f"By chance, split_dataset_ratio holds out only {held_out} of the rows, and not about {asked:.0f}. "
        "Raise it, change --seed, or give --val_dataset."
    ]


def _are_whole(samples: list[Sample]) -> bool:
    return all(sample.is_whole_source for sample in samples)


def _rows_on_side(split: Split, samples: list[Sample]) -> list[Row]:
    rows = []
    for sample in samples:
        for record, row in zip(sample.records, sample.rows, strict=True):
            is_on_side = split.holds_place(record) if split.by_place else split.holds_content(row.content_hash)
            if is_on_side:
                rows.append(row)
    return rows


def _picks_best_by_kto_margin(config: Config) -> bool:
    return config.objective == "kto" and config.metric_for_best_model == _MARGIN


def _lacking_kind(rows: Iterable[Row]) -> str | None:
    """If all answers are of the other kind."""
    kinds = {example.is_good for row in rows for example in row.examples}
    if len(kinds) != 1:
        return None
    return "bad" if kinds == {True} else "good"


def _describe_lack(where: str, lacking: str) -> str:
    return (
        f"{_MARGIN} compares good answers with bad ones, and {where} has no {lacking} answer. "
        "Add some, or choose another --metric_for_best_model."
    )
