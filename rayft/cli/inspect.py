"""`rayft inspect`: what would be learned. It needs no weights."""

from __future__ import annotations

import json
import os
from collections import deque
from contextlib import ExitStack, closing
from typing import Any

from rayft import storage
from rayft.config import Config
from rayft.data.examples import Row
from rayft.data.lines import LineNumbers
from rayft.data.prepared import labels_of
from rayft.data.rejects import RowStats
from rayft.data.startup import Data, open_data
from rayft.data.survey import Survey
from rayft.errors import InputError
from rayft.paths import moved_output_notice, with_absolute_paths, write_path
from rayft.report.console import Console
from rayft.report.inspection import show_inspection
from rayft.report.logs import captured_output
from rayft.run.tokenizing import encoding

_SHOWN_ROWS = 2


def inspect(config: Config, as_json: bool, dump: str | None) -> None:
    config = with_absolute_paths(config)
    with captured_output() as log, closing(Console(log.errors)) as console, ExitStack() as stack:
        data = open_data(config)
        dump_file = stack.enter_context(_open_dump(dump, data)) if dump else None
        for notice in moved_output_notice(dump) if dump else ():
            console.say(notice)
        trained, held_out, line = Survey(), Survey(), LineNumbers()
        shown: list[Row] = []
        with encoding(config, data) as encode:
            for row in trained.rows(data.train, encode):
                console.phase(f"tokenizing, at row {trained.row_stats.rows:,}")
                if config.strict:
                    trained.row_stats.check("dataset", 1, strict=True)
                if row.examples and len(shown) < _SHOWN_ROWS:
                    shown.append(row)
                if dump_file:
                    dump_file.writelines(_dump_lines(row, line))
            if data.validation:
                deque(held_out.rows(data.validation, encode), maxlen=0)
        report = _report(config, data, trained, held_out)
        if as_json:
            print(json.dumps(report, indent=2), file=log.terminal)
        else:
            show_inspection(log.terminal, report, shown, data.tokenizer)
    trained.row_stats.check("dataset", max_ratio=1, strict=False)
    if not report["rows"]:
        raise InputError("The data has no rows.")


def _open_dump(path: str, data: Data) -> Any:
    if os.path.exists(path) and any(os.path.samefile(path, name) for name in _local_files(data)):
        raise InputError(f"--dump would overwrite {path}, which is part of the data. Choose another file.")
    try:
        if moved_output_notice(path):
            os.makedirs(os.path.dirname(path := write_path(path)), exist_ok=True)
        return open(path, "w", encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None


def _local_files(data: Data) -> list[str]:
    return [file.location for s in data.samples for file in s.source.files if not storage.is_uri(file.location)]


def _dump_lines(row: Row, line: LineNumbers) -> list[str]:
    place = {"source": row.origin.source, "line": line(row.origin)}
    tokens = (
        {"input_ids": example.input_ids.tolist(), "labels": labels_of(example).tolist()} for example in row.examples
    )
    return [json.dumps(place | example) + "\n" for example in tokens]


def _counts(row_stats: RowStats) -> dict[str, Any]:
    line = LineNumbers()
    return {
        "rows": row_stats.rows,
        "kept": row_stats.kept,
        "truncated": row_stats.truncated,
        "rejected": dict(row_stats.reasons.most_common()),
        "first_rejected": {reason: line.describe(reject) for reason, reject in row_stats.first.items()},
    }


def _report(config: Config, data: Data, trained: Survey, held_out: Survey) -> dict[str, Any]:
    """Row counts cover all of `dataset`, and token counts the part of it that is trained on."""
    row_stats = trained.row_stats + held_out.row_stats if data.train.split else trained.row_stats
    warnings = list(data.warnings)
    try:
        data.check(config)
        row_stats.check("dataset", config.max_rejected_ratio, strict=False)
    except InputError as error:
        warnings += [f"Training would stop. {error}"] if row_stats.kept else []
    report = _counts(row_stats) | {
        "held_out": row_stats.kept - trained.row_stats.kept,
        "formats": dict(trained.formats.most_common()),
        "examples": trained.examples,
        "tokens": trained.tokens,
        "label_tokens": trained.label_tokens,
        "max_length": data.rules.max_length,
        "longest": trained.longest,
        "lengths": dict(sorted(trained.lengths.items())),
        "warnings": warnings,
    }
    return report | ({"val_dataset": _counts(held_out.row_stats)} if config.val_dataset else {})
