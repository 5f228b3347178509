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
_JOB_FOLDER = re.compile(r"/.*(/runtime_resources/working_dir_files/[^/]+)/?")


def is_uri(location: str) -> bool:
    return "://" in location


def absolute(location: str) -> str:
    """Workers run in another directory, so they get no relative paths."""
    location = location.removeprefix("file://")
    return location if is_uri(location) else os.path.abspath(os.path.expanduser(location))


def as_shipped(location: str) -> str:
    """A path in a job's folder, as it was before `ray job submit` shipped it. Any other location stays as it is."""
    found = _JOB_FOLDER.match(location)
    return location[found.end() :] or "." if found else location


def on_this_node(location: str) -> str:
    """A path in a job's folder, in this node's copy of that, which Ray puts on Python's path."""
    found = _JOB_FOLDER.match(location)
    copies = [entry for entry in sys.path if entry.endswith(found[1])] if found else []
    return os.path.normpath(os.path.join(copies[0], as_shipped(location))) if copies else location


def split_query(location: str) -> tuple[str, str]:
    """A URI's query holds options of the store, such as its endpoint."""
    path, mark, query = location.partition("?") if is_uri(location) else (location, "", "")
    return path, mark + query


def join(location: str, name: str) -> str:
    path, query = split_query(location)
    return f"{path.rstrip('/')}/{name}{query}"


def same(one: str, other: str) -> bool:
    paths = [split_query(name)[0].rstrip("/") if is_uri(name) else os.path.realpath(name) for name in (one, other)]
    return paths[0] == paths[1]


def resolve(location: str) -> tuple[pafs.FileSystem, str]:
    if not is_uri(location):
        return pafs.LocalFileSystem(), on_this_node(location)
    path, query = split_query(location)
    scheme, _, key = path.partition("://")
    # `gs://anonymous@bucket` asks for no credentials.
    return _store(scheme, key.partition("/")[0], query), re.sub(r"^[^/]*@", "", key).rstrip("/")


@lru_cache
def _store(scheme: str, bucket: str, query: str) -> pafs.FileSystem:
    if scheme not in ("s3", "gs", "gcs"):
        raise InputError(f"{scheme}:// is not supported. Use a local path, s3:// or gs://.")
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    if scheme == "s3" and region and "region=" not in query:
        # Without a region, Arrow asks AWS for the bucket's, even if the store is elsewhere.
        query += ("&" if query else "?") + urlencode({"region": region})
    try:
        return pafs.FileSystem.from_uri(f"{scheme}://{bucket}{query}")[0]
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"Cannot open {scheme}://{bucket}: {first_line(error)}") from error


def info(location: str) -> pafs.FileInfo:
    filesystem, path = resolve(location)
    return filesystem.get_file_info(path)


def exists(location: str) -> bool:
    return info(location).type != pafs.FileType.NotFound


@lru_cache
def _download(location: str) -> str:
    """A hub file is fetched whole, once per node: the hub limits requests too tightly for reading it in chunks."""
    from huggingface_hub import hf_hub_download

    found = re.fullmatch(r"hf://datasets/([^@]+)@(\w+)/(.+)", location)
    assert found
    try:
        return hf_hub_download(found[1], found[3], repo_type="dataset", revision=found[2])
    except Exception as error:  # The hub's client passes on the errors of its HTTP library.
        raise OSError(first_line(error)) from error


def open_file(location: str, mapped: bool = False) -> pa.NativeFile:
    if location.startswith("hf://"):
        location = _download(location)
    if mapped and not is_uri(location):
        return pa.memory_map(on_this_node(location))
    filesystem, path = resolve(location)
    return filesystem.open_input_file(path)


def read(location: str) -> bytes:
    with open_file(location) as file:
        return file.read()


def write(location: str, content: bytes) -> None:
    """Readers see the old content or the new, never a part."""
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
    (source_system, source_path), (destination_system, destination_path) = resolve(source), resolve(destination)
    pafs.copy_files(source_path, destination_path, source_system, destination_system)


def children(location: str) -> list[str]:
    filesystem, path = resolve(location)
    return sorted(entry.base_name for entry in filesystem.get_file_info(pafs.FileSelector(path, allow_not_found=True)))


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
    location = location if is_uri(location) else os.path.realpath(location)
    folder = Path(tempfile.mkdtemp(prefix="rayft-") if is_uri(location) else f"{location}.partial")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    try:
        yield folder
        for file in folder.iterdir():
            # safetensors makes its files private, whatever the umask. The folder's mode has the umask in it.
            file.chmod(folder.stat().st_mode & (0o777 if file.is_dir() else 0o666))
        remove(location)
        if is_uri(location):
            copy(str(folder), location)
        else:
            folder.rename(location)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
