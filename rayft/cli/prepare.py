"""`rayft prepare`: tokenizes once, to Parquet."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing

from rayft import storage
from rayft.config import Config
from rayft.data.examples import Row, Sequence
from rayft.data.lines import LineNumbers
from rayft.data.prepared import MANIFEST, Stamp, write_examples, write_manifest
from rayft.data.startup import Data, open_data
from rayft.data.survey import Survey
from rayft.errors import InputError
from rayft.paths import with_absolute_paths, writing
from rayft.report.console import Console
from rayft.report.logs import captured_output
from rayft.run.growing_file import GrowingFile, reject_line
from rayft.run.tokenizing import encoding

_OUTPUTS = ("train", "validation", "rejected.jsonl", MANIFEST)


def prepare(config: Config) -> None:
    config = with_absolute_paths(config)
    folder = config.output_dir
    with captured_output() as log, closing(Console(log.terminal)) as console, writing(folder):
        data = open_data(config)
        data.check(config)
        _clear(config, data)
        for warning in data.warnings:
            console.warn(warning)
        stamp, line = Stamp.of(data.tokenizer, config.model, data.rules.max_length), LineNumbers()
        write_manifest(folder, stamp, complete=False)
        surveys = {"train": Survey(), "validation": Survey()}

        def examples(rows: Iterator[Row], survey: Survey) -> Iterator[tuple[str, int, Sequence]]:
            for row in rows:
                console.phase(f"tokenizing, at row {survey.row_stats.rows:,}")
                if row.reject:
                    rejected.append(reject_line(row.reject, line))
                    survey.row_stats.judge("dataset", config.max_rejected_ratio, config.strict)
                yield from ((row.origin.source, line(row.origin), example) for example in row.examples)

        with closing(GrowingFile(storage.join(folder, "rejected.jsonl"))) as rejected, encoding(config, data) as encode:
            for (name, survey), corpus in zip(surveys.items(), (data.train, data.validation), strict=True):
                if corpus:
                    write_examples(storage.join(folder, name), examples(survey.rows(corpus, encode), survey), stamp)
        write_manifest(folder, stamp, complete=True)
        console.show_accounts(surveys["train"].row_stats, surveys["validation"].row_stats)
        use = f"--dataset {folder}" + (f" --val_dataset {folder}" if data.validation else "")
        console.say(f"Prepared {sum(survey.tokens for survey in surveys.values()):,} tokens. Train with {use}")


def _clear(config: Config, data: Data) -> None:
    taken = [location for name in _OUTPUTS if storage.exists(location := storage.join(config.output_dir, name))]
    inputs = [storage.split_query(file.location)[0] for sample in data.samples for file in sample.source.files]
    for location in taken:
        if any(f"{path}/".startswith(storage.split_query(location)[0] + "/") for path in inputs):
            raise InputError(f"Preparing would replace {location}, which it reads. Choose another --output_dir.")
    if taken and not config.overwrite_output_dir:
        raise InputError(f"{taken[0]} exists. Choose another --output_dir, or add --overwrite_output_dir.")
    for location in taken:
        storage.remove(location)
