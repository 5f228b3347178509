"""Where a command reads and writes. Under `ray job submit`, the working directory is removed after the job."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from rayft import storage
from rayft.config import Config
from rayft.data.sources import name_of
from rayft.errors import InputError, first_line


def write_path(location: str) -> str:
    """What would vanish with a job's folder goes to the same path under ~/rayft."""
    location = storage.absolute(location)
    if not _is_in_job_folder(location):
        return location
    return storage.absolute(os.path.join("~/rayft", storage.as_shipped(location)))


def read_path(location: str) -> str:
    """What a job has not shipped may have been written by an earlier one."""
    location = storage.absolute(location)
    if not _is_in_job_folder(location):
        return location
    written_earlier = write_path(location)
    if os.path.exists(location) and os.path.exists(written_earlier):
        raise InputError(
            f"{storage.as_shipped(location)} was shipped with this job, and an earlier job wrote {written_earlier}. "
            "Give that whole path, or rename the one that is shipped."
        )
    return location if os.path.exists(location) else written_earlier


def _is_in_job_folder(location: str) -> bool:
    return storage.as_shipped(location) != location


def with_absolute_paths(config: Config) -> Config:
    """Workers run in another directory."""
    return config.replace(
        model=_find_folder(config.model),
        adapter=config.adapter and _find_folder(config.adapter),
        ref_model=config.ref_model and _find_folder(config.ref_model),
        teacher_model=config.teacher_model and _find_folder(config.teacher_model),
        resume_from_checkpoint=config.resume_from_checkpoint and read_path(config.resume_from_checkpoint),
        dataset=[_find_dataset(entry) for entry in config.dataset],
        val_dataset=[_find_dataset(entry) for entry in config.val_dataset],
        image_folder=config.image_folder and read_path(config.image_folder),
        output_dir=write_path(config.output_dir),
    )


def _find_folder(name: str) -> str:
    """An id on the hub stays as it is."""
    folder = read_path(name)
    return folder if os.path.isdir(folder) else name


def _find_dataset(entry: str) -> str:
    """An entry stays as it was given, unless it names what an earlier job wrote."""
    name = name_of(entry)
    found = read_path(name)
    if found == storage.absolute(name) or not os.path.exists(found):
        return entry
    return found + entry.removeprefix(name)


def moved_output_notice(given: str) -> list[str]:
    if not _is_in_job_folder(storage.absolute(given)):
        return []
    place = f"{write_path(given)} on {socket.gethostname()}"
    cure = "If that machine is itself temporary, give an output_dir on an object store."
    return [f"Ray removes a job's folder afterwards, so the output goes to {place}. {cure}"]


@contextmanager
def writing(output_dir: str, failure: type[Exception] = InputError) -> Iterator[None]:
    """Turns the storage's errors into one that names output_dir."""
    try:
        if storage.info(output_dir).is_file:
            raise InputError(f"output_dir {output_dir} is a file. Name a folder.")
        yield
    except OSError as error:
        cure = "Check that it can be reached and written, and has room."
        raise failure(f"Cannot use output_dir {output_dir}: {first_line(error)}\n{cure}") from error
