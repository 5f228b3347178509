"""Where a command reads its model and writes its results."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from rayft import storage
from rayft.config import Config
from rayft.data.sources import split_count
from rayft.errors import InputError, first_line


def lasting(location: str) -> str:
    """Where to write. What would vanish with a job's folder goes to the same path under ~/rayft."""
    location = storage.absolute(location)
    return (
        storage.absolute(os.path.join("~/rayft", storage.as_shipped(location))) if _is_shipped(location) else location
    )


def findable(location: str) -> str:
    """Where to read. What a job has not shipped may have been written by an earlier one."""
    location = storage.absolute(location)
    if not _is_shipped(location):
        return location
    if os.path.exists(location) and os.path.exists(lasting(location)):
        raise InputError(
            f"{storage.as_shipped(location)} was shipped with this job, and an earlier job wrote {lasting(location)}. "
            "Give that whole path, or rename the one that is shipped."
        )
    return location if os.path.exists(location) else lasting(location)


def _is_shipped(location: str) -> bool:
    return storage.as_shipped(location) != location


def with_absolute_paths(config: Config) -> Config:
    """Workers run in another directory."""
    model = folder if os.path.isdir(folder := findable(config.model)) else config.model
    checkpoint = config.resume_from_checkpoint and findable(config.resume_from_checkpoint)
    paths: dict[str, object] = {"model": model, "resume_from_checkpoint": checkpoint}
    for name in ("dataset", "val_dataset"):
        paths[name] = [_written_earlier(entry) or entry for entry in getattr(config, name)]
    return config.model_copy(update=paths | {"output_dir": lasting(config.output_dir)})


def _written_earlier(entry: str) -> str | None:
    found = findable(name := split_count(entry)[0])
    return found + entry.removeprefix(name) if found != storage.absolute(name) and os.path.exists(found) else None


def moved_output_notice(given: str) -> list[str]:
    if not _is_shipped(storage.absolute(given)):
        return []
    place = f"{lasting(given)} on {socket.gethostname()}"
    cure = "If that machine is itself temporary, give an s3:// or gs:// output_dir."
    return [f"Ray removes a job's folder afterwards, so the output goes to {place}. {cure}"]


@contextmanager
def writing(output_dir: str, failure: type[Exception] = InputError) -> Iterator[None]:
    try:
        if storage.info(output_dir).is_file:
            raise InputError(f"output_dir {output_dir} is a file. Name a folder.")
        yield
    except OSError as error:
        cure = "Check that it can be reached and written, and has room."
        raise failure(f"Cannot use output_dir {output_dir}: {first_line(error)}\n{cure}") from error
