"""Writes rows in every format, and reads them back through rayft."""

import csv
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq

from rayft.data.examples import BadRow
from rayft.data.lines import LineNumbers
from rayft.data.parsing import parse_json
from rayft.data.sources import open_source
from rayft.data.windows import Corpus


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def delimited(rows, **dialect):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), **{"lineterminator": "\n"} | dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


def parquet(rows, **options):
    pq.write_table(pa.Table.from_pylist(rows), sink := io.BytesIO(), **options)
    return sink.getvalue()


def arrow(rows, new_writer, kind=None):
    tables = [pa.Table.from_pylist(rows[start : start + 9]) for start in range(0, len(rows), 9)]
    tables = [table.cast(pa.schema(dict.fromkeys(rows[0], kind))) if kind else table for table in tables]
    with new_writer(sink := io.BytesIO(), tables[0].schema) as writer:
        for table in tables:
            writer.write_table(table)
    return sink.getvalue()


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


def read(*entries, shuffle=False, seed=0, epoch=0, window_chunks=64, **options):
    """Each row's line, and its fields or the reason why it has none."""
    corpus = Corpus([open_source(str(e), seed, **options) for e in entries], seed, shuffle, window_chunks=window_chunks)
    line = LineNumbers()
    return [(line(origin), _value(value)) for window in corpus.windows(epoch) for origin, value in window.read()]


def rows(*entries, **options):
    return [value for _, value in read(*entries, **options)]


def _value(value):
    try:
        value = parse_json(value) if isinstance(value, bytes) else value
    except BadRow as error:
        value = error
    return value.reason if isinstance(value, BadRow) else value
