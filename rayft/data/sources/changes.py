"""Notices that a file has changed since the run began. Its rows would be other rows, or be cut at other places."""

from __future__ import annotations

import os
import socket
from dataclasses import replace

import pyarrow as pa

from rayft import storage
from rayft.data.sources.base import File
from rayft.errors import InputError

# For the files of which this process sees another copy than the driver: the revision that it saw first.
_first_seen: dict[File, str] = {}


def with_revision(file: File) -> File:
    with storage.open_file(file.location) as raw:
        return replace(file, viewer=_viewer(file), revision=_revision(file, raw))


def open_unchanged(file: File, mapped: bool = False) -> pa.NativeFile:
    raw = storage.open_file(file.location, mapped)
    check_unchanged(file, raw)
    return raw


def check_unchanged(file: File, raw: pa.NativeFile) -> None:
    revision = _revision(file, raw)
    expected = file.revision if file.viewer == _viewer(file) else _first_seen.setdefault(file, revision)
    if revision != expected or raw.size() != file.size:
        raise InputError(
            f"{file.name} has changed since the run began. Put it back to resume, or start a new run with "
            "--overwrite_output_dir."
        )


def _viewer(file: File) -> str:
    """Each node may have its own copy of a local file, which was written at its own time."""
    return "" if storage.is_uri(file.location) else f"{socket.gethostname()}:{storage.on_this_node(file.location)}"


def _revision(file: File, raw: pa.NativeFile) -> str:
    if file.location.startswith(storage.HUB_PREFIX):
        return ""  # Its location names a commit.
    if storage.is_uri(file.location):
        metadata = raw.metadata()
        return repr(metadata.get("ETag") or metadata.get("generation"))
    return str(os.stat(storage.on_this_node(file.location)).st_mtime_ns)
