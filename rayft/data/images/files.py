"""Reads the images that rows name. A row is rejected for what is wrong with its image, and never for an outage."""

from __future__ import annotations

import base64
import errno
import os
import posixpath
import time
from dataclasses import dataclass
from functools import lru_cache
from hashlib import blake2b

import requests
from PIL import Image

from rayft import storage
from rayft.credentials import holds_credentials
from rayft.data.examples import ImageFile
from rayft.data.images.decoding import TOO_LARGE, decode, thumbnail_url
from rayft.data.images.references import Reference
from rayft.data.parsing import valid_unicode
from rayft.data.rows import BadRow
from rayft.errors import InputError, TrainingError, first_line
from rayft.storage import hub_files

MOST_BYTES = 128 << 20
MISSING = "missing image"
_DIGEST_BYTES = 16
_STORES = ("s3", "gs", "gcs", "az", "abfs", "abfss")
# What is wrong with one name or one file, and not with the disk.
_ERRNOS_OF_A_FILE = (errno.EACCES, errno.ELOOP, errno.ENAMETOOLONG, errno.ENOENT, errno.ENOTDIR, errno.EISDIR)
# In bytes. Stores refuse a longer one with an error that looks like their own failure.
_LONGEST_NAME = 1024
_KEPT_FILES = 16_384
_KEPT_DOWNLOADS = 16
_DOWNLOAD_ATTEMPTS = 3
_DOWNLOAD_SECONDS = 60
_SILENT_SECONDS = 10
_INLINE = "an image in the row"


@dataclass(frozen=True, kw_only=True)
class ImageRules:
    """Where the images of rows are looked for."""

    # The driver's, at which relative names of data files start.
    working_dir: str
    folder: str | None = None
    fetches_urls: bool = False


class ImageReader:
    def __init__(self, rules: ImageRules) -> None:
        self._rules = rules
        # Many rows may ask about one image.
        self._open_location = lru_cache(_KEPT_FILES)(_open_location)
        self._open_url = lru_cache(_KEPT_DOWNLOADS)(_open_url)

    def open(self, reference: Reference, data_file: str) -> ImageFile:
        """Decodes the image once, to find what is wrong with it."""
        if isinstance(reference, bytes):
            return _checked(reference, _INLINE, source=reference)
        scheme = reference.partition(":")[0].lower()
        if scheme == "data":
            return self.open(_content_of_data_url(reference), data_file)
        if scheme not in ("http", "https"):
            return self._open_path(reference, data_file)
        if not self._rules.fetches_urls:
            raise BadRow("image on the web", f"{_without_secrets(reference)}; add --fetch_image_urls to download it")
        return self._open_url(reference)

    def _open_path(self, path: str, data_file: str) -> ImageFile:
        try:
            return self._open_location(self._locate(path, data_file))
        except BadRow as error:
            if error.reason != MISSING or self._rules.folder or storage.is_uri(path) or os.path.isabs(path):
                raise
            raise BadRow(MISSING, f"{error.detail}; --image_folder says where relative paths start") from None

    def _locate(self, path: str, data_file: str) -> str:
        path = path.removeprefix("file://")
        path = os.path.expanduser(path) if path.startswith("~/") else path
        is_local = not storage.is_uri(data_file)
        data_location = os.path.join(self._rules.working_dir, os.path.expanduser(data_file)) if is_local else data_file
        folder = self._rules.folder or storage.parent(data_location)
        if storage.is_uri(path):
            return _on_a_store(path, folder)
        if os.path.isabs(path):
            return path
        if not storage.is_uri(folder):
            return os.path.join(folder or "/", path)
        if "?" in path:
            raise BadRow(MISSING, f"{path} has a question mark, which a name on a store cannot have")
        return _normalized(storage.join(folder, path))


def _normalized(uri: str) -> str:
    """Stores know neither `..` nor a doubled slash."""
    address, options = storage.split_query(uri)
    scheme, _, path = address.partition("://")
    return f"{scheme}://{posixpath.normpath(path)}{options}"


def _on_a_store(uri: str, folder: str) -> str:
    """The options, such as the endpoint, are those that the user gave. A row cannot send credentials elsewhere."""
    scheme = uri.partition("://")[0]
    if scheme not in _STORES or "?" in uri or holds_credentials(uri):
        raise BadRow(MISSING, f"{_without_secrets(uri)} is no plain address on a store, such as s3://BUCKET/KEY")
    options = storage.split_query(folder)[1] if folder.startswith(f"{scheme}://") else ""
    return _normalized(uri + options)


def _without_secrets(address: str) -> str:
    """A query or a user's name may hold a token."""
    scheme, _, rest = address.partition("?")[0].partition("://")
    host, slash, path = rest.partition("/")
    return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}"


def _checked(content: bytes, name: str, source: str | bytes) -> ImageFile:
    return ImageFile(
        name=valid_unicode(name), source=source, digest=digest_of(content), size=decode(content, name).size
    )


def digest_of(content: bytes) -> bytes:
    return blake2b(content, digest_size=_DIGEST_BYTES).digest()


def _content_of_data_url(url: str) -> bytes:
    try:
        return base64.b64decode(url.partition(",")[2] + "==")
    except ValueError as error:
        raise BadRow("broken image", f"a data URL is not in base64: {first_line(error)}") from None


def _open_location(location: str) -> ImageFile:
    return _checked(_read(location), storage.split_query(location)[0], source=location)


def _read(location: str) -> bytes:
    name = storage.split_query(location)[0]
    if "\0" in name or valid_unicode(name) != name or len(name.encode()) > _LONGEST_NAME:
        raise BadRow(MISSING, f"{name!a:.200} is no name of a file")
    try:
        size = _size_of(location)
        if size is None:
            raise BadRow(MISSING, f"there is no file {name}")
        if size > MOST_BYTES:
            raise BadRow(TOO_LARGE, f"{name} has more than {MOST_BYTES >> 20} MiB")
        if not location.startswith(storage.HUB_PREFIX):
            return storage.read(location)
        with storage.open_file(location) as file:
            return file.read()
    except OSError as error:
        if error.errno in _ERRNOS_OF_A_FILE and not storage.is_uri(location):
            raise BadRow(MISSING, f"{os.strerror(error.errno)}: {name}") from None
        raise InputError(f"Cannot read {name}: {first_line(error)}\nCheck that every node can read it.") from error


def _size_of(location: str) -> int | None:
    """None if it is no file."""
    if not location.startswith(storage.HUB_PREFIX):
        found = storage.info(location)
        return found.size if found.is_file else None
    try:
        return hub_files.size_of(location)
    except OSError as error:
        if getattr(getattr(error.__cause__, "response", None), "status_code", None) == 404:
            return None
        raise


def _open_url(url: str) -> ImageFile:
    """The row keeps the content, since the address may give another image, or none, a moment later."""
    name = _without_secrets(url)
    for attempt in range(_DOWNLOAD_ATTEMPTS):
        time.sleep(attempt)
        try:
            content = _download(url, name)
            return _checked(content, name, source=content)
        except requests.HTTPError as error:
            assert error.response is not None
            status = error.response.status_code
            problem = f"status {status}"
            if status < 500 and status not in (408, 429):
                break
        except (requests.RequestException, ValueError) as error:
            # Its text would repeat the whole address.
            problem = type(error).__name__
    raise BadRow(MISSING, f"{name} cannot be downloaded ({problem})")


def _download(url: str, name: str) -> bytes:
    deadline = time.monotonic() + _DOWNLOAD_SECONDS
    content = bytearray()
    with requests.get(url, stream=True, timeout=_SILENT_SECONDS) as response:
        response.raise_for_status()
        for piece in response.iter_content(1 << 14):
            content += piece
            if len(content) > MOST_BYTES:
                raise BadRow(TOO_LARGE, f"{name} has more than {MOST_BYTES >> 20} MiB")
            if time.monotonic() > deadline:
                raise requests.Timeout
    return bytes(content)


def read_again(file: ImageFile) -> bytes:
    """The content that the row was checked with."""
    if isinstance(file.source, bytes):
        return file.source
    cure = "Keep the images as they are until the run has ended, where every node can read them."
    try:
        content = _read(file.source)
    except (BadRow, InputError) as error:
        # Not an `InputError`, which all ranks of a run would have to meet together.
        problem = error.detail if isinstance(error, BadRow) else first_line(error)
        raise TrainingError(f"The image {file.name} can no longer be read ({problem}). {cure}") from None
    if digest_of(content) != file.digest:
        raise TrainingError(f"The image {file.name} has changed. {cure}")
    return content


def load_image(file: ImageFile) -> Image.Image:
    return decode(read_again(file), file.name)


def thumbnail_of(file: ImageFile) -> str:
    """As a data URL."""
    return thumbnail_url(load_image(file))
