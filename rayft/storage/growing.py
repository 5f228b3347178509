"""A file that others can read while a command appends to it.

A store cannot append, and uploading the file again each time would cost the square of its size. So there, what is new
goes to small parts beside the file. The file itself is written again only when it has grown by half, and at the end.
"""

from __future__ import annotations

import math
import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import IO

from rayft.storage import operations
from rayft.storage.locations import basename, is_uri, join, parent
from rayft.storage.ranges import download
from rayft.storage.retries import retrying, without_waiting
from rayft.storage.scratch import ScratchFolder

_UPLOAD_SECONDS = 15
_GROWTH = 1.5
# A file up to this size always goes whole.
_SMALL_BYTES = 32 << 10
# A part is named by the byte at which it begins.
_PART_NAME = re.compile(r"\d{15}")


def open_growing(location: str) -> LocalFile | StoredFile:
    """It begins with what the file already holds."""
    return StoredFile(location) if is_uri(location) else LocalFile(location)


def read_growing(location: str) -> bytes:
    """Also while it grows, or after its writer was killed. It is empty if there is no such file."""
    content = bytearray()
    # The parts are listed first. One that is gone by the time it is read has become a part of the file.
    parts = _parts(location) if is_uri(location) else {}
    with suppress(FileNotFoundError):
        content += operations.read(location)
        for name, size in parts.items():
            if int(name) <= len(content) < int(name) + size:
                content[int(name) :] = operations.read(join(_parts_folder(location), name))
    return bytes(content)


def copy_growing(location: str, path: Path) -> None:
    """As `read_growing`, into a local file and in flat memory. Nothing may write to it meanwhile."""
    path.write_bytes(b"")
    parts = _parts(location) if is_uri(location) else {}
    with suppress(FileNotFoundError):
        download(location, path)
        with path.open("r+b") as file:
            for name, size in parts.items():
                if int(name) <= file.seek(0, os.SEEK_END) < int(name) + size:
                    file.seek(int(name))
                    file.write(operations.read(join(_parts_folder(location), name)))


def remove_growing(location: str) -> None:
    if is_uri(location):
        _remove_parts(location)
    operations.remove(location)


def _parts_folder(location: str) -> str:
    return join(parent(location), f".{basename(location)}.parts")


def _parts(location: str) -> dict[str, int]:
    sizes = operations.file_sizes(_parts_folder(location), recursive=False)
    return {name: size for name, size in sizes.items() if _PART_NAME.fullmatch(name)}


def _remove_parts(location: str) -> None:
    parts = _parts(location)
    if parts:
        operations.remove_files(_parts_folder(location), parts)


class LocalFile:
    def __init__(self, location: str) -> None:
        self._location = location
        self._file: IO[bytes] | None = None
        if not operations.exists(location):
            operations.write(location, b"")
        self._size = operations.info(location).size

    def append(self, content: bytes) -> None:
        def write_at_end() -> None:
            operations.check_fence(self._location)
            try:
                self._file = self._file or open(self._location, "r+b")  # noqa: SIM115 (see close)
                self._file.seek(self._size)
                self._file.write(content)
                self._file.flush()
            except OSError:
                self.close()
                raise

        if content:
            retrying(write_at_end, self._location)
            self._size += len(content)

    def content(self) -> bytes:
        return operations.read(self._location)

    def replace(self, content: bytes) -> None:
        """By a new file, so that a process that still has the old one open can do no harm."""
        self.close()
        operations.write(self._location, content)
        self._size = len(content)

    def save(self, whole: bool = False) -> None:
        """Makes sure that what was appended outlasts this machine."""
        if self._file:
            os.fsync(self._file.fileno())

    def close(self) -> None:
        if self._file:
            with suppress(OSError):
                self._file.close()
            self._file = None


class StoredFile:
    def __init__(self, location: str) -> None:
        self._location = location
        self._scratch = ScratchFolder()
        self._copy = (self._scratch.path / "copy").open("w+b")
        copy_growing(location, Path(self._copy.name))
        # How many bytes the store has: in the file itself, and together with its parts. -1 is not known.
        self._whole_size = -1
        self._stored_size = self._copy.seek(0, os.SEEK_END)
        self._tried_at = -math.inf

    def append(self, content: bytes) -> None:
        """It neither waits for the store nor fails with it. The next upload makes up for one that failed."""
        self._copy.write(content)
        is_due = time.monotonic() - self._tried_at >= _UPLOAD_SECONDS
        if is_due and self._copy.tell() > self._stored_size:
            with without_waiting(), suppress(OSError):
                self.save()
            self._tried_at = time.monotonic()

    def content(self, start: int = 0) -> bytes:
        self._copy.seek(start)
        return self._copy.read()

    def replace(self, content: bytes) -> None:
        self._copy.seek(0)
        self._copy.truncate()
        self._copy.write(content)
        self._whole_size = -1
        self.save()

    def save(self, whole: bool = False) -> None:
        """Makes sure that what was appended outlasts this machine. With `whole`, it is all in the file itself."""
        size = self._copy.tell()
        if size == self._whole_size:
            return
        if whole or size <= _SMALL_BYTES or size >= _GROWTH * self._whole_size:
            self._copy.flush()
            operations.upload(Path(self._copy.name), self._location)
            if self._stored_size != self._whole_size:
                _remove_parts(self._location)
            self._whole_size = size
        elif size > self._stored_size:
            name = f"{self._stored_size:015}"
            operations.write(join(_parts_folder(self._location), name), self.content(self._stored_size))
        self._stored_size = size

    def close(self) -> None:
        self._copy.close()
        self._scratch.close()
