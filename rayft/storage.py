"""Local paths and object-store URIs, behind `pyarrow.fs`."""

from __future__ import annotations

import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from urllib.parse import urlencode

import pyarrow as pa
import pyarrow.fs as pafs

from rayft.errors import InputError, first_line

# Ray unpacks a job's --working-dir on each node, in a folder that it removes afterwards.
_JOB_FOLDER = re.compile(r"/.*(?P<suffix>/runtime_resources/working_dir_files/[^/]+)/?")
HUB_PREFIX = "hf://datasets/"
# The user in `gs://anonymous@bucket`, which means that no credentials are needed.
_URI_USER = re.compile(r"^[^/]*@")


def is_uri(location: str) -> bool:
    return "://" in location


def absolute(location: str) -> str:
    """Workers run in another directory, so they get no relative paths."""
    location = location.removeprefix("file://")
    if is_uri(location):
        return location
    return os.path.abspath(os.path.expanduser(location))


def as_shipped(location: str) -> str:
    """A path in a job's folder, as it was before `ray job submit` shipped it. Any other location stays as it is."""
    job_folder = _JOB_FOLDER.match(location)
    if not job_folder:
        return location
    return location[job_folder.end() :] or "."


def on_this_node(location: str) -> str:
    """Maps a path in a job's folder to this node's copy of that folder, which Ray puts on `sys.path`."""
    job_folder = _JOB_FOLDER.match(location)
    if not job_folder:
        return location
    for entry in sys.path:
        if entry.endswith(job_folder["suffix"]):
            return os.path.normpath(os.path.join(entry, as_shipped(location)))
    return location


def split_query(location: str) -> tuple[str, str]:
    """The path, and the query with its `?`. A URI's query holds options of the store, such as its endpoint."""
    if not is_uri(location):
        return location, ""
    path, question_mark, query = location.partition("?")
    return path, question_mark + query


def join(location: str, name: str) -> str:
    path, query = split_query(location)
    return f"{path.rstrip('/')}/{name}{query}"


def same(one: str, other: str) -> bool:
    return _canonical(one) == _canonical(other)


def _canonical(location: str) -> str:
    if not is_uri(location):
        return os.path.realpath(location)
    path, _ = split_query(location)
    return path.rstrip("/")


def resolve(location: str) -> tuple[pafs.FileSystem, str]:
    """The location's filesystem, and its path there."""
    if not is_uri(location):
        return pafs.LocalFileSystem(), on_this_node(location)
    uri, query = split_query(location)
    scheme, _, bucket_and_key = uri.partition("://")
    bucket = bucket_and_key.partition("/")[0]
    path = _URI_USER.sub("", bucket_and_key).rstrip("/")
    return _object_store(scheme, bucket, query), path


@lru_cache
def _object_store(scheme: str, bucket: str, query: str) -> pafs.FileSystem:
    if scheme not in ("s3", "gs", "gcs"):
        raise InputError(f"{scheme}:// is not supported. Use a local path, s3:// or gs://.")
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    if scheme == "s3" and region and "region=" not in query:
        # Without a region, Arrow asks AWS for the bucket's, even if the store is elsewhere.
        separator = "&" if query else "?"
        query += separator + urlencode({"region": region})
    try:
        filesystem, _ = pafs.FileSystem.from_uri(f"{scheme}://{bucket}{query}")
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"Cannot open {scheme}://{bucket}: {first_line(error)}") from error
    return filesystem


def info(location: str) -> pafs.FileInfo:
    filesystem, path = resolve(location)
    return filesystem.get_file_info(path)


def exists(location: str) -> bool:
    return info(location).type != pafs.FileType.NotFound


def open_file(location: str, mapped: bool = False) -> pa.NativeFile:
    """Opens a file for random access. With `mapped`, a local file is memory-mapped."""
    if location.startswith("hf://"):
        from rayft import hub_files

        cached = hub_files.cached_path(location)
        if not cached:
            return hub_files.open_by_range(location)
        location = cached
    if mapped and not is_uri(location):
        return pa.memory_map(on_this_node(location))
    filesystem, path = resolve(location)
    return filesystem.open_input_file(path)


def read(location: str) -> bytes:
    with open_file(location) as file:
        return file.read()


def write(location: str, content: bytes) -> None:
    """Atomic: readers see the old content or the new, never a part."""
    filesystem, path = resolve(location)
    if is_uri(location):
        with filesystem.open_output_stream(path, compression=None) as stream:
            stream.write(content)
        return
    os.makedirs(os.path.dirname(path), exist_ok=True)
    partial = Path(f"{path}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(location: str, value: object) -> None:
    write(location, json.dumps(value, indent=2).encode() + b"\n")


def copy(source: str, destination: str) -> None:
    source_filesystem, source_path = resolve(source)
    destination_filesystem, destination_path = resolve(destination)
    pafs.copy_files(source_path, destination_path, source_filesystem, destination_filesystem)


def children(location: str) -> list[str]:
    """The sorted names in a folder. A folder that does not exist has none."""
    filesystem, path = resolve(location)
    entries = filesystem.get_file_info(pafs.FileSelector(path, allow_not_found=True))
    return sorted(entry.base_name for entry in entries)


def remove(location: str) -> None:
    filesystem, path = resolve(location)
    kind = filesystem.get_file_info(path).type
    if kind == pafs.FileType.Directory:
        filesystem.delete_dir(path)
    elif kind != pafs.FileType.NotFound:
        filesystem.delete_file(path)


@contextmanager
def staged_folder(location: str) -> Iterator[Path]:
    """A local folder to fill, which replaces `location` only if the block succeeds."""
    if is_uri(location):
        folder = Path(tempfile.mkdtemp(prefix="rayft-"))
    else:
        location = os.path.realpath(location)
        folder = Path(f"{location}.partial")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    try:
        yield folder
        _apply_umask(folder)
        remove(location)
        if is_uri(location):
            copy(str(folder), location)
        else:
            folder.rename(location)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _apply_umask(folder: Path) -> None:
    """safetensors makes its files private, whatever the umask. The mode of the new folder shows the umask."""
    allowed = folder.stat().st_mode
    for entry in folder.iterdir():
        default_mode = 0o777 if entry.is_dir() else 0o666
        entry.chmod(default_mode & allowed)
