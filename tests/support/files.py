"""Writes rows in every file format, and reads them back through rayft."""

import csv
import gzip
import io
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from rayft import storage
from rayft.data.lines import LineNumbers
from rayft.data.parsing import parse_json
from rayft.data.rows import BadRow
from rayft.data.sources import open_source
from rayft.data.sources.base import Use
from rayft.data.windows import Corpus

ARROW_BATCH_ROWS = 9


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def delimited(rows, delimiter=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, fieldnames=list(rows[0]), delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


def parquet(rows, **options):
    sink = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), sink, **options)
    return sink.getvalue()


def arrow(rows, new_writer, column_type=None):
    tables = []
    for start in range(0, len(rows), ARROW_BATCH_ROWS):
        table = pa.Table.from_pylist(rows[start : start + ARROW_BATCH_ROWS])
        if column_type:
            table = table.cast(pa.schema(dict.fromkeys(rows[0], column_type)))
        tables.append(table)
    sink = io.BytesIO()
    with new_writer(sink, tables[0].schema) as writer:
        for table in tables:
            writer.write_table(table)
    return sink.getvalue()


# For each file name, the function that turns rows into that file's bytes.
WRITERS = {
    "rows.jsonl": jsonl,
    "no-last-newline.jsonl": lambda rows: jsonl(rows)[:-1],
    "compact.json": lambda rows: json.dumps(rows, separators=(",", ":")).encode(),
    "indented.json": lambda rows: json.dumps(rows, indent=2, ensure_ascii=False).encode(),
    "objects.json": lambda rows: "\n".join(json.dumps(row, indent=2) for row in rows).encode(),
    "lines.json": jsonl,
    "rows.csv": delimited,
    "rows.tsv": lambda rows: delimited(rows, delimiter="\t"),
    "rows.parquet": lambda rows: parquet(rows, row_group_size=17),
    "one-group.parquet": parquet,
    "file.arrow": lambda rows: arrow(rows, pa.ipc.new_file),
    "views.arrow": lambda rows: arrow(rows, pa.ipc.new_file, pa.string_view()),
    "stream.arrow": lambda rows: arrow(rows, pa.ipc.new_stream),
    "dictionaries.arrow": lambda rows: arrow(rows, pa.ipc.new_stream, pa.dictionary(pa.int32(), pa.string())),
    "rows.jsonl.gz": lambda rows: gzip.compress(jsonl(rows[:5])) + gzip.compress(jsonl(rows[5:])),
    "rows.json.zst": lambda rows: pa.compress(json.dumps(rows).encode(), "zstd", asbytes=True),
    "rows.csv.gz": lambda rows: gzip.compress(delimited(rows)),
}


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return str(path)


def upload_folder(folder, location):
    for path in storage.file_sizes(str(folder)):
        storage.upload(Path(folder, path), storage.join(location, path))
    return location


def contents(location):
    """Of every file in a folder, by its path there."""
    location = str(location)
    return {path: storage.read(storage.join(location, path)) for path in storage.file_sizes(location)}


def read(*entries, shuffle=False, seed=0, epoch=0, window_chunks=64, validation=False, **options):
    """Each row's line, and its fields or the reason why it has none."""
    use = Use.VALIDATION if validation else Use.TRAINING
    sources = [open_source(str(entry), seed, use, **options) for entry in entries]
    corpus = Corpus(sources=sources, seed=seed, shuffle=shuffle, window_chunks=window_chunks)
    line_number = LineNumbers()
    found = []
    for window in corpus.windows(epoch):
        for record in window.read():
            found.append((line_number(record.origin), _fields_or_reason(record.value)))
    return found


def rows(*entries, **options):
    return [value for _, value in read(*entries, **options)]


def _fields_or_reason(value):
    if isinstance(value, BadRow):
        return value.reason
    if not isinstance(value, bytes):
        return value
    try:
        return parse_json(value)
    except BadRow as error:
        return error.reason
