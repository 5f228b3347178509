"""Opens the filesystem of a location, and runs an operation on it until that succeeds or fails for good."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from functools import lru_cache
from typing import TypeVar
from urllib.parse import parse_qsl, urlencode

import pyarrow as pa
import pyarrow.fs as pafs

from rayft import credentials
from rayft.errors import InputError
from rayft.storage import azure
from rayft.storage.locations import is_uri, on_this_node, split_query
from rayft.storage.retries import retrying

SUPPORTED = "a local path, s3://, gs:// or abfs://"
GCS_SCHEMES = ("gs", "gcs")
# Google's client would retry for 15 minutes without a word.
_GCS_RETRY_SECONDS = 2
_WRONG_REGION = re.compile(r"HTTP status (301|400)|bucket is located in")
_BUCKETS_REGION = re.compile(r"bucket is located in '([\w-]+)'")
_DENIED = re.compile(r"AWS Error (ACCESS_DENIED|INVALID_ACCESS_KEY_ID|SIGNATURE_DOES_NOT_MATCH)|ExpiredToken")

_Result = TypeVar("_Result")
# Of the buckets that turned out not to be in AWS_REGION.
_regions: dict[str, str] = {}


def operate(location: str, operation: Callable[[pafs.FileSystem, str], _Result]) -> _Result:
    """`operation` gets the location's filesystem and its path there. It must be safe to repeat."""

    def attempt() -> _Result:
        filesystem, path = _resolve(location)
        try:
            return operation(filesystem, path)
        except OSError as error:
            if not location.startswith("s3://"):
                raise
            if "NO_SUCH_BUCKET" in str(error):
                cure = "Create it, or check its name and the store's endpoint."
                raise OSError(f"The bucket does not exist. {cure}") from error
            _adapt_to(error, filesystem, bucket=path.partition("/")[0])
            # Another thread may have made the change.
            if _resolve(location)[0] is filesystem:
                raise
        return attempt()

    try:
        return retrying(attempt, location)
    except pa.ArrowException as error:
        # Some of these are a ValueError, which callers take for a damaged file.
        raise OSError(str(error)) from error


def _adapt_to(error: OSError, filesystem: pafs.FileSystem, bucket: str) -> None:
    """Takes the bucket's own region, or else the driver's keys, if that may help."""
    if _WRONG_REGION.search(str(error)):
        region = _ask_for_region(filesystem, bucket, error)
        if region:
            _regions[bucket] = region
            return
    if _DENIED.search(str(error)):
        credentials.borrow_aws_keys()


def _ask_for_region(filesystem: pafs.FileSystem, bucket: str, error: OSError) -> str | None:
    """S3 names it in the answer to a misdirected request. Arrow passes that on for only some requests."""
    named = _BUCKETS_REGION.search(str(error))
    if not named:
        try:
            filesystem.get_file_info(bucket)
        except OSError as answer:
            named = _BUCKETS_REGION.search(str(answer))
    return named[1] if named else None


def _resolve(location: str) -> tuple[pafs.FileSystem, str]:
    if not is_uri(location):
        return pafs.LocalFileSystem(), on_this_node(location)
    uri, query = split_query(location)
    scheme, _, rest = uri.partition("://")
    authority, _, key = rest.partition("/")
    options = dict(parse_qsl(query.removeprefix("?")))
    if scheme in azure.SCHEMES:
        return azure.resolve(authority, key.rstrip("/"), options)

    # `gs://anonymous@bucket` means that no credentials are needed.
    bucket = authority.rpartition("@")[2]
    if scheme in GCS_SCHEMES:
        options.setdefault("retry_limit_seconds", str(_GCS_RETRY_SECONDS))
    elif scheme == "s3":
        # A small file is then one request, and not three.
        options.setdefault("allow_delayed_open", "true")
        guess = options.get("region") or os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        # With neither a region nor an endpoint, Arrow asks AWS.
        if guess or bucket in _regions:
            options["region"] = _regions.get(bucket) or str(guess)
    else:
        raise InputError(f"{scheme}:// is not supported. Use {SUPPORTED}.")
    filesystem = _from_uri(f"{scheme}://{authority}?{urlencode(options)}", credentials.aws_environment())
    return filesystem, f"{bucket}/{key}".rstrip("/")


@lru_cache
def _from_uri(uri: str, environment: tuple[str, ...]) -> pafs.FileSystem:
    """Arrow reads the environment once, so another one needs another filesystem."""
    return pafs.FileSystem.from_uri(uri)[0]
