"""A location is a local path or a URI. These functions work on its text alone."""

from __future__ import annotations

import os
import re
import sys

from rayft.credentials import URI_WITH_CREDENTIALS, holds_credentials
from rayft.errors import InputError

# Ray unpacks a job's --working-dir on each node, in a folder that it removes afterwards.
_JOB_FOLDER = re.compile(r"/.*(?P<suffix>/runtime_resources/working_dir_files/[^/]+)/?")
HUB_PREFIX = "hf://datasets/"


def is_uri(location: str) -> bool:
    return "://" in location


def absolute(location: str) -> str:
    """Workers run in another directory, so they get no relative paths."""
    if holds_credentials(location):
        raise InputError(URI_WITH_CREDENTIALS)
    location = location.removeprefix("file://")
    if is_uri(location):
        return location
    return os.path.abspath(os.path.expanduser(location))


def is_on_a_store(location: str) -> bool:
    """On S3, GCS or Azure."""
    return is_uri(location) and not location.startswith("hf://")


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


def parent(location: str) -> str:
    path, query = split_query(location)
    return path.rstrip("/").rpartition("/")[0] + query


def basename(location: str) -> str:
    """The name of the file or folder, without a URI's query."""
    path, _ = split_query(location)
    return path.rstrip("/").rpartition("/")[2]


def is_within(inner: str, outer: str) -> bool:
    """Whether `inner` is `outer` or lies under it."""
    return f"{_canonical(inner)}/".startswith(f"{_canonical(outer)}/")


def same(one: str, other: str) -> bool:
    return _canonical(one) == _canonical(other)


def _canonical(location: str) -> str:
    if not is_uri(location):
        return os.path.realpath(location)
    path, _ = split_query(location)
    return path.rstrip("/")
