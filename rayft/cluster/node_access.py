"""Checks, on a node, that it can reach the data, the model and the output folder."""

from __future__ import annotations

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from rayft import storage
from rayft.checkpoint.lease import LEASE_FILE
from rayft.credentials import Credentials
from rayft.errors import first_line
from rayft.storage.retries import has_passing_status

_MOUNT_IT = "Mount it at the same path on every node"
_GIVE_ACCESS = "Give its role or its service account access to the bucket."
_FILES_CHECKED = 32
# A network file system may take a moment to show a new file.
_VISIBILITY_SECONDS = 5
_POLL_SECONDS = 0.5


@dataclass(frozen=True, kw_only=True)
class NodeNeeds:
    """A tokenizer needs only the data. A worker needs everything."""

    credentials: Credentials
    # Locations, with their sizes as the driver saw them.
    data_files: dict[str, int]
    model: str
    revision: str | None = None
    output_dir: str | None = None
    # A checkpoint or an adapter to start from.
    weights: str | None = None
    # A teacher or a reference.
    other_model: str | None = None
    is_worker: bool = True


def sample_files(sizes: dict[str, int]) -> dict[str, int]:
    """A few of a source's files, evenly spread. The hub's are downloaded whole, which is too much for a check."""
    locations = [location for location in sizes if not location.startswith("hf://")]
    stride = len(locations) // _FILES_CHECKED + 1
    chosen = locations[::stride] + locations[-1:]
    return {location: sizes[location] for location in chosen}


def find_problems(needs: NodeNeeds) -> list[str]:
    """Each problem continues the sentence "The node X ...", and ends with its fix."""
    needs.credentials.adopt()
    problems: list[str] = []
    fix = f"{_MOUNT_IT}, ship it with `ray job submit --working-dir`, or use an object store."
    for location, size in needs.data_files.items():
        with _noting_failure(problems, f"cannot read {location}", _GIVE_ACCESS if storage.is_uri(location) else fix):
            _check_file(location, size)
    if not needs.is_worker:
        return problems

    revisions: dict[str, str | None] = {needs.other_model: None} if needs.other_model else {}
    revisions[needs.model] = needs.revision
    for model, revision in revisions.items():
        fix = f"{_MOUNT_IT}." if os.path.isabs(model) else f"Download it to a folder. {_MOUNT_IT}."
        if storage.is_uri(model):
            fix = _GIVE_ACCESS
        with _noting_failure(problems, f"cannot read the model {model}", fix):
            _check_model(model, revision)

    fix = f"{_MOUNT_IT}, or use an object store."
    if needs.output_dir:
        own_fix = _GIVE_ACCESS if storage.is_uri(needs.output_dir) else fix
        with _noting_failure(problems, f"does not share output_dir {needs.output_dir}", own_fix):
            _check_output_dir(needs.output_dir)
    if needs.weights:
        with _noting_failure(problems, f"cannot read {needs.weights}", fix):
            _check_folder(needs.weights)
    return problems


@contextmanager
def _noting_failure(problems: list[str], problem: str, fix: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        problems.append(f"{problem}. {fix}")
    except Exception as error:  # The hub's client passes on the errors of its HTTP library.
        problems.append(f"{problem} ({first_line(error)}). {fix}")


def _check_file(location: str, size: int) -> None:
    with storage.open_file(location) as file:
        if file.size() != size:
            raise ValueError(f"there it has {file.size():,} bytes, not {size:,}")


def _check_folder(location: str) -> None:
    if not storage.children(location):
        raise FileNotFoundError


def _check_model(model: str, revision: str | None) -> None:
    if os.path.isabs(model) or storage.is_uri(model):
        storage.read(storage.join(model, "config.json"))
    else:
        from huggingface_hub import hf_hub_download

        storage.retrying(partial(hf_hub_download, model, "config.json", revision=revision), model, has_passing_status)


def _check_output_dir(output_dir: str) -> None:
    """The driver's lease shows that this is the driver's folder, and not another one with the same path."""
    lease = storage.join(output_dir, LEASE_FILE)
    deadline = time.monotonic() + _VISIBILITY_SECONDS
    while not storage.exists(lease) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    storage.read(lease)

    trial = storage.join(output_dir, f".{uuid.uuid4().hex}")
    storage.write(trial, b"")
    storage.remove(trial)
