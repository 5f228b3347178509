"""Where a command reads its model and writes its results."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

from rayft import storage
from rayft.config import Config
from rayft.errors import InputError, first_line


def with_absolute_paths(config: Config) -> Config:
    """Workers run in another directory."""
    folder = storage.absolute(config.model)
    model = folder if os.path.isdir(folder) else config.model
    checkpoint = config.resume_from_checkpoint and storage.absolute(config.resume_from_checkpoint)
    paths = {"model": model, "output_dir": storage.absolute(config.output_dir), "resume_from_checkpoint": checkpoint}
    return config.model_copy(update=paths)


@contextmanager
def writing(output_dir: str, failure: type[Exception] = InputError) -> Iterator[None]:
    try:
        if storage.info(output_dir).is_file:
            raise InputError(f"output_dir {output_dir} is a file. Name a folder.")
        yield
    except OSError as error:
        cure = "Check that it can be reached and written, and has room."
        raise failure(f"Cannot use output_dir {output_dir}: {first_line(error)}\n{cure}") from error
