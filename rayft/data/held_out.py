"""Keeps the rows that `split_dataset_ratio` holds out, so that no evaluation has to search the data for them again.

They are spread over all of the data, and training's first epoch comes across them anyway. An evaluation searches only
the windows that it has not reached. What is found goes to files, which a resumed run uses too.
"""

from __future__ import annotations

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import pyarrow as pa

from rayft import storage
from rayft.data import blocks
from rayft.data.rows import Row
from rayft.data.tokenization import Encode, EncodedWindow
from rayft.data.windows import Corpus, Span
from rayft.errors import TrainingError, first_line
from rayft.storage.retries import announce

# In output_dir. It is removed when the run ends.
_FOLDER = "held_out"
# A part holds the rows of this many windows. A restart costs the search of one part.
_PART_WINDOWS = 32
_PART_NAME = re.compile(r"part-(?P<number>\d{8})(?P<last>-last)?\.arrow")
_ANNOUNCE_SECONDS = 10


class HeldOutRows:
    def __init__(self, train: Corpus, validation: Corpus, encode: Encode, output_dir: str) -> None:
        assert train.split
        # With weights an epoch is not one pass. A split by place takes its rows out before they are shuffled.
        self.come_with_training = not train.passes and not train.split.by_place
        self._corpus = replace(train, split=validation.split) if self.come_with_training else validation
        self._encode = encode
        self._folder = storage.join(output_dir, _FOLDER)
        # By number: a file's name, or the rows of data so small that it has one window.
        self._parts: dict[int, str | list[Row]] = {}
        self._last_part: int | None = None
        # Of the part that is being collected.
        self._rows: list[Row] = []
        self._next_window = 0

        with self._using_storage():
            sizes = storage.file_sizes(self._folder, recursive=False)
        for name, size in sizes.items():
            match = _PART_NAME.fullmatch(name)
            if match and size:
                self._parts[int(match["number"])] = name
                if match["last"]:
                    self._last_part = int(match["number"])

    def add(self, window: EncodedWindow) -> None:
        """The held-out rows of a window of the first epoch."""
        part, position = divmod(window.span.number, _PART_WINDOWS)
        if part in self._parts:
            return
        if position == 0:
            self._rows = []
        elif window.span.number != self._next_window:
            return  # The run was resumed in the middle of this part.
        self._rows += window.rows
        self._next_window = window.span.number + 1
        is_last = window.span.is_last
        if is_last:
            self._last_part = part
        if is_last or position == _PART_WINDOWS - 1:
            # A batch has rows of one source only, so each source's rows stay together.
            rows = sorted(self._rows, key=lambda row: row.origin.entry)
            self._parts[part] = self._store(part, is_last, rows) if window.span.number else rows
            self._rows = []

    def windows(self) -> Iterator[EncodedWindow]:
        """All of the rows, in an order that does not depend on how they were found."""
        if self._last_part is None or len(self._parts) <= self._last_part:
            self._search()
        count = len(self._parts)
        for number, part in sorted(self._parts.items()):
            span = Span(epoch=0, number=number, start=number / count, end=(number + 1) / count)
            yield EncodedWindow(span=span, rows=self._load(part) if isinstance(part, str) else part)

    def _search(self) -> None:
        found = set(self._parts)
        missing = (window for window in self._corpus.windows(0) if window.span.number // _PART_WINDOWS not in found)
        announced_at = time.monotonic()
        for window in self._encode(missing):
            self.add(window)
            if time.monotonic() - announced_at > _ANNOUNCE_SECONDS:
                announce(f"Searching the data for its validation rows, once in this run: {window.span.end:.0%} done.")
                announced_at = time.monotonic()

    def _store(self, part: int, is_last: bool, rows: list[Row]) -> str:
        name = f"part-{part:08}{'-last' if is_last else ''}.arrow"
        table = blocks.rows_to_table(rows)
        sink = pa.BufferOutputStream()
        with pa.ipc.new_file(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
            writer.write_table(table)
        with self._using_storage():
            storage.write(storage.join(self._folder, name), sink.getvalue().to_pybytes())
        return name

    def _load(self, name: str) -> list[Row]:
        location = storage.join(self._folder, name)
        with self._using_storage():
            content = storage.read(location)
        try:
            return blocks.table_to_rows(pa.ipc.open_file(content).read_all())
        except (OSError, pa.ArrowException, KeyError) as error:
            cure = "Remove it. Its rows are then searched for again."
            raise TrainingError(f"{location} is damaged ({first_line(error)}). {cure}") from None

    @contextmanager
    def _using_storage(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cure = "Check that it can be reached and written, and has room."
            raise TrainingError(f"Cannot use {self._folder}: {first_line(error)}\n{cure}") from error


def remove_held_out(output_dir: str) -> None:
    folder = storage.join(output_dir, _FOLDER)
    names = [name for name in storage.children(folder) if _PART_NAME.fullmatch(name)]
    if names:
        storage.remove_files(folder, names)
