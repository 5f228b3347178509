"""Joins many files into one source."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate, chain
from typing import cast

from rayft import storage
from rayft.data.shuffle import derive_seed, order
from rayft.data.sources import mixes
from rayft.data.sources.base import MIB, File, FileChunk, Piece, interleave, shuffle_stream, stream_note
from rayft.data.sources.delimited import Delimited
from rayft.data.sources.file_kinds import FileReader, open_reader
from rayft.data.sources.remote import RangeCache, RemoteChunk
from rayft.data.sources.splitters import PlainText
from rayft.data.sources.spreadsheets import SpreadsheetFile
from rayft.data.sources.tables import LARGE_GROUP_BYTES, TableFile
from rayft.data.sources.texts import RangedFile, ScannedFile, StreamedFile
from rayft.errors import InputError

_OPENING_THREADS = 16
_MAX_OPEN_STREAMS = 8


class FileSource:
    """A source whose sizes are bytes. With `count_rows`, every piece knows its rows, which costs a scan."""

    def __init__(
        self, name: str, files: list[File], notes: list[str], chunk_bytes: int, count_rows: bool, version: int
    ) -> None:
        open_file = partial(open_reader, chunk_bytes=chunk_bytes, count_rows=count_rows, version=version)
        with ThreadPoolExecutor(_OPENING_THREADS) as threads:
            readers = threads.map(open_file, [file for file in files if file.size])
            self.readers = [reader for reader in readers if reader.size]
        if not self.readers:
            raise InputError(f"{name} has no rows.")

        self.name = name
        self._version = version
        self.num_chunks = sum(reader.num_chunks for reader in self.readers)
        self.has_counted_rows = all(reader.num_rows for reader in self.readers)
        self.size = sum(reader.size for reader in self.readers)
        self.files = [reader.file for reader in self.readers]
        self.stamps = {reader.stamp for reader in self.readers if isinstance(reader, TableFile) and reader.stamp}
        self.notes = notes + _notes_on(self.readers)
        read = {file.location for file in self.files}
        empty = [file.name for file in files if file.location not in read]
        if empty:
            self.notes.append(f"Files with no rows are left out: {empty[0]}, {len(empty)} in all.")
        self._rows_before = list(accumulate((reader.num_rows for reader in self.readers), initial=0))
        self.num_rows = self._rows_before[-1]

        # By their indices in `readers`.
        self._seekable = {
            index: reader for index, reader in enumerate(self.readers) if not isinstance(reader, StreamedFile)
        }
        seekable = list(self._seekable.values())
        self._fits_one_mix = sum(map(mixes.stored_bytes, seekable)) <= mixes.mix_bytes(seekable)
        self._cache = RangeCache(capacity=mixes.cache_bytes(seekable))

    def pieces(self, seed: int | None) -> Iterator[Piece]:
        """Files with random access are shuffled as a whole, streamed files within a buffer, and the two are mixed."""
        if seed is None:
            return chain.from_iterable(self._file_in_order(index) for index in range(len(self.readers)))
        streamed = [index for index, reader in enumerate(self.readers) if isinstance(reader, StreamedFile)]
        streamed_size = sum(self.readers[index].size for index in streamed)
        streamed_pieces = shuffle_stream(self._mix_streams(streamed, seed), derive_seed(seed, "stream"), self._version)
        seekable_pieces = self._shuffle_seekable(seed)
        return interleave([(seekable_pieces, self.size - streamed_size), (streamed_pieces, streamed_size)])

    def _file_in_order(self, file_index: int) -> Iterator[Piece]:
        reader = self.readers[file_index]
        if isinstance(reader, StreamedFile):
            pieces = reader.pieces()
        else:
            pieces = (
                self._piece(file_index, index, shuffled=False, with_block=True) for index in range(reader.num_chunks)
            )
        for piece in pieces:
            yield self._with_source_rows(piece, file_index)

    def _shuffle_seekable(self, seed: int) -> Iterator[Piece]:
        """Before data_version 3, all chunks were in one permutation, whatever the size of the data."""
        in_mixes = self._version >= 3 and not self._fits_one_mix
        shuffle = mixes.in_mixes if in_mixes else mixes.in_one_permutation
        file_indices = list(self._seekable)
        for position, index in shuffle(list(self._seekable.values()), seed):
            piece = self._piece(file_indices[position], index, shuffled=True, with_block=in_mixes or self._fits_one_mix)
            yield self._with_source_rows(piece, file_indices[position])

    def _piece(self, file_index: int, index: int, shuffled: bool, with_block: bool) -> Piece:
        """`with_block` says that the other chunks of its block come soon."""
        reader = self._seekable[file_index]
        piece = reader.piece(index, shuffled)
        if isinstance(reader, SpreadsheetFile) or not storage.is_on_a_store(reader.file.location):
            return piece
        block = reader.bytes_of(mixes.block_of(reader, index)) if with_block else None
        return piece._replace(chunk=RemoteChunk(chunk=cast(FileChunk, piece.chunk), cache=self._cache, block=block))

    def _mix_streams(self, file_indices: list[int], seed: int) -> Iterator[Piece]:
        """Takes the files in a seeded order, and reads a few of them side by side."""
        shuffled = [file_indices[position] for position in order(len(file_indices), seed)]
        for start in range(0, len(shuffled), _MAX_OPEN_STREAMS):
            open_now = shuffled[start : start + _MAX_OPEN_STREAMS]
            yield from interleave((self._file_in_order(index), self.readers[index].size) for index in open_now)

    def _with_source_rows(self, piece: Piece, file_index: int) -> Piece:
        """Turns row indices within a file into row indices within the source."""
        if piece.rows is None:
            return piece
        shift = self._rows_before[file_index]
        rows = range(piece.rows.start + shift, piece.rows.stop + shift, piece.rows.step)
        return Piece(chunk=piece.chunk, size=piece.size, rows=rows)


def _notes_on(readers: list[FileReader]) -> list[str]:
    """One note on each topic. The readers are taken in reverse, so the first file's note is the one that stays."""
    by_topic = {}
    for reader in reversed(readers):
        name = reader.file.name
        if isinstance(reader, StreamedFile):
            by_topic["stream"] = stream_note(f"{name} ({reader.packaging})")
        if isinstance(reader, RangedFile | ScannedFile | StreamedFile):
            splitter = reader.splitter
            if isinstance(splitter, Delimited) and splitter.num_title_rows:
                columns = ", ".join(splitter.header)[:80]
                by_topic["titles"] = f"{name}: the rows above the header ({columns}) are skipped."
            if isinstance(splitter, PlainText) and splitter.starts_like_a_table:
                by_topic["table"] = f"{name} is read as one document. If it is a table, give it the ending .tsv."
        elif isinstance(reader, SpreadsheetFile):
            by_topic |= {note: note for note in reader.notes}
        elif isinstance(reader, TableFile):
            largest = max(group.size for group in reader.groups)
            if largest > LARGE_GROUP_BYTES:
                by_topic["row groups"] = (
                    f"{name} has row groups of {largest // MIB} MiB, which are slow to read and shuffle less well. "
                    "Write it with groups of about 1,000 rows."
                )
    return list(by_topic.values())
