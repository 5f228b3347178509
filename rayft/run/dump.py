"""`rayft inspect --dump`: each training sequence as a line of JSON."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from rayft import storage
from rayft.data.prepared import labels_of
from rayft.data.rows import Row
from rayft.data.startup import Data
from rayft.errors import InputError
from rayft.ownership import begins_with, refuse_others_file
from rayft.paths import moved_output_notice, write_path
from rayft.report.console import Console
from rayft.report.logs import captured_output

_STANDARD_OUTPUT = ("/dev/stdout", "/dev/fd/1", "/proc/self/fd/1")
_STANDARD_ERROR = ("/dev/stderr", "/dev/fd/2", "/proc/self/fd/2")
_OPEN_STREAM = re.compile(r"/dev/fd/\d+|/proc/\w+/fd/\d+")
_DUMP_BEGINS = re.compile(rb'\{"source": ".*", "line": \d+, "input_ids": \[')


@contextmanager
def open_dump(path: str, data: Data, console: Console) -> Iterator[IO[str]]:
    if path in (*_STANDARD_OUTPUT, *_STANDARD_ERROR):
        # While a command runs, these paths lead to its log.
        with captured_output() as log:
            yield log.terminal if path in _STANDARD_OUTPUT else log.errors
        return
    if storage.is_uri(path):
        raise InputError("--dump takes a local file. Write it here, and copy it to the store afterwards.")
    try:
        with _open_file(os.path.expanduser(path), data, console) as file:
            yield file
    except OSError as error:
        # The readers of the data report their own failures as `InputError`.
        raise InputError(f"Cannot write {path}: {error.strerror or error}. Choose another file with --dump.") from None


def _open_file(path: str, data: Data, console: Console) -> IO[str]:
    local_inputs = [location for location in data.file_locations if not storage.is_uri(location)]
    if os.path.exists(path) and any(os.path.samefile(path, location) for location in local_inputs):
        raise InputError(f"--dump would overwrite {path}, which is part of the data. Choose another file.")
    for notice in moved_output_notice(path):
        console.say(notice)
    location = write_path(path)
    if location != storage.absolute(path):
        os.makedirs(os.path.dirname(location), exist_ok=True)
    # A link to an open stream leads to wherever the shell has sent that.
    is_file = os.path.isfile(location) and not _OPEN_STREAM.fullmatch(location)
    if is_file and not begins_with(location, _DUMP_BEGINS):
        refuse_others_file(location, "--dump")
    return open(location, "w", encoding="utf-8")


def dump_row(file: IO[str], row: Row, line: int, is_preference: bool) -> None:
    for example in row.examples:
        for index, sequence in enumerate(example.sequences):
            values = {
                "source": row.origin.source,
                "line": line,
                "input_ids": sequence.input_ids.tolist(),
                "labels": labels_of(sequence).tolist(),
            }
            if sequence.images:
                values["images"] = [file.name for file in sequence.images.files]
            if is_preference:
                values["side"] = "chosen" if example.is_good and not index else "rejected"
            if sequence.loss_mask.dtype != bool:
                values["token_weights"] = sequence.loss_mask.tolist()
            file.write(json.dumps(values) + "\n")
