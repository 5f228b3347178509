"""Reads a data set's file on the Hugging Face hub by ranges of bytes, or from the hub's cache if it is there."""

from __future__ import annotations

import io
import os
import re
import time
from contextlib import suppress
from functools import lru_cache
from hashlib import sha256
from tempfile import NamedTemporaryFile
from typing import Any, NamedTuple

import pyarrow as pa
import requests

from rayft.errors import InputError, first_line

_LOCATION = re.compile(r"hf://datasets/(?P<repo>[^@]+)@(?P<commit>\w+)/(?P<path>.+)", re.DOTALL)
_TIMEOUT_SECONDS = 60
# The waits between attempts. The hub counts requests in windows of five minutes.
_RETRY_SECONDS = (0, 1, 2, 4, 8, 15)
_RATE_LIMIT_SECONDS = 300
_TOO_MANY_REQUESTS = 429
_PARTIAL_CONTENT = 206
_CONNECTIONS = 16
_KEPT_BYTES = 512 << 10


class _Address(NamedTuple):
    url: str
    headers: dict[str, str]
    size: int


def gated(repo: str) -> InputError:
    return InputError(
        f"{repo} is gated. Accept its terms on the Hugging Face hub, and then set HF_TOKEN or run `hf auth login`."
    )


def _parts(location: str) -> tuple[str, str, str]:
    match = _LOCATION.fullmatch(location)
    if not match:
        raise InputError(f"{location} is no file of a data set on the hub. Use a local path, s3:// or gs://.")
    return match["repo"], match["commit"], match["path"]


def cached_path(location: str) -> str | None:
    from huggingface_hub import try_to_load_from_cache

    repo, commit, path = _parts(location)
    found = try_to_load_from_cache(repo, path, revision=commit, repo_type="dataset")
    return found if isinstance(found, str) else None


def open_by_range(location: str) -> pa.NativeFile:
    return pa.PythonFile(_RangeReader(location), mode="r")


@lru_cache(maxsize=4096)
def _address(location: str) -> _Address:
    """The hub limits its own requests, and not those to the server to which it sends us. So that address is kept."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url
    from huggingface_hub.errors import GatedRepoError
    from huggingface_hub.utils import build_hf_headers

    repo, commit, path = _parts(location)
    url = hf_hub_url(repo, path, repo_type="dataset", revision=commit)
    try:
        metadata = get_hf_file_metadata(url, timeout=_TIMEOUT_SECONDS)
    except Exception as error:  # The hub's client passes on the errors of its HTTP library.
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, GatedRepoError) or status in (401, 403):
            raise gated(repo) from None
        raise _RequestFailed(first_line(error), status) from error
    is_on_the_hub = metadata.location.split("/")[:3] == url.split("/")[:3]
    # No other server gets the token.
    headers = build_hf_headers(token=None if is_on_the_hub else False)
    return _Address(url=metadata.location, headers=headers, size=metadata.size or 0)


class _RequestFailed(OSError):
    def __init__(self, message: str, status: int | None) -> None:
        super().__init__(message)
        self.status = status


@lru_cache
def _session() -> requests.Session:
    session = requests.Session()
    for scheme in ("http://", "https://"):
        session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=_CONNECTIONS))
    return session


def _with_retries(action: Any, *arguments: Any) -> Any:
    waits = iter(_RETRY_SECONDS)
    deadline = time.monotonic() + _RATE_LIMIT_SECONDS
    while True:
        try:
            return action(*arguments)
        except _RequestFailed as error:
            is_limited = error.status == _TOO_MANY_REQUESTS and time.monotonic() < deadline
            seconds = next(waits, _RETRY_SECONDS[-1] if is_limited else None)
            if seconds is None or error.status == 404:
                raise
            time.sleep(seconds)


def _fetch(location: str, start: int, stop: int) -> bytes:
    """A large range is a part of a row group, which several chunks read. So it is kept on the node's disk."""
    if stop - start < _KEPT_BYTES:
        return _with_retries(_read_range, location, start, stop)
    from huggingface_hub import cached_assets_path

    name = sha256(f"{location} {start} {stop}".encode()).hexdigest()
    path = None
    with suppress(OSError):
        path = cached_assets_path("rayft", namespace="ranges", subfolder=_parts(location)[0]) / name
        return path.read_bytes()
    data = _with_retries(_read_range, location, start, stop)
    if path:
        with suppress(OSError), NamedTemporaryFile(dir=path.parent) as file:
            # Under its name only once it is whole. A full disk costs only speed.
            file.write(data)
            file.flush()
            os.link(file.name, path)
    return data


def _read_range(location: str, start: int, stop: int) -> bytes:
    address = _address(location)
    headers = address.headers | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    try:
        with _session().get(address.url, headers=headers, timeout=_TIMEOUT_SECONDS, stream=True) as response:
            status = response.status_code
            if status == _PARTIAL_CONTENT and len(response.content) == stop - start:
                return response.content
            if status == 200:
                # A mirror may ignore the range.
                return _skip_to(response, start, stop)
    except requests.RequestException as error:
        # Not its text, which has the address with its signature.
        raise _RequestFailed(f"the hub's server failed with {type(error).__name__}", None) from None
    if status in (401, 403):
        _address.cache_clear()  # A signed address expires.
    raise _RequestFailed(f"the hub's server answered with status {status}", status)


def _skip_to(response: requests.Response, start: int, stop: int) -> bytes:
    kept = bytearray()
    position = 0
    for block in response.iter_content(1 << 16):
        kept += block[max(0, start - position) : stop - position]
        position += len(block)
        if position >= stop:
            return bytes(kept)
    raise _RequestFailed("the hub's server sent too few bytes", None)


class _RangeReader(io.RawIOBase):
    """Each read is one request."""

    def __init__(self, location: str) -> None:
        self._location = location
        self._size = _with_retries(_address, location).size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        stop = self._size if size is None or size < 0 else min(self._size, self._position + size)
        if stop <= self._position:
            return b""
        data = _fetch(self._location, self._position, stop)
        self._position = stop
        return data
