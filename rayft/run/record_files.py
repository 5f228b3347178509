"""The files that grow during a run: metrics.jsonl, rejected.jsonl and run.log."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable
from contextlib import suppress

from rayft import storage
from rayft.checkpoint.format import METRICS_FILE, CheckpointIndex, checkpoint_folder
from rayft.data.lines import LineNumbers, place_by_byte
from rayft.data.prepared import REJECTED_FILE, rejected_file
from rayft.data.rows import Origin, Reject
from rayft.errors import InputError
from rayft.report.history import Line, parse_lines, read_lines
from rayft.report.logs import Log
from rayft.storage.growing import open_growing

_COLOUR_CODES = re.compile(rb"\x1b\[[0-9;]*m")
_PLACE_BY_BYTE = re.compile(r"line (?P<line>\d+) from byte (?P<offset>\d+): (?P<detail>.*)", re.DOTALL)


def json_line(values: Line) -> bytes:
    return json.dumps(values).encode() + b"\n"


def reject_values(reject: Reject, line: int) -> Line:
    """A line of rejected.jsonl. `line` is 0 if it is not known."""
    detail = reject.detail if line else f"{place_by_byte(reject.origin)}: {reject.detail}"
    return {"source": reject.origin.source, "line": line, "reason": reject.reason, "detail": detail}


class JsonLinesFile:
    """A checkpoint keeps no copy of it, only the number of lines that it had."""

    def __init__(self, location: str) -> None:
        self.file = open_growing(location)
        # It is set by `replace`, with which every attempt begins.
        self.count = 0

    def append(self, lines: list[Line]) -> None:
        self.file.append(b"".join(map(json_line, lines)))
        self.count += len(lines)

    def lines(self) -> list[Line]:
        return list(parse_lines(self.file.content()))

    def replace(self, lines: list[Line]) -> None:
        self.file.replace(b"".join(map(json_line, lines)))
        self.count = len(lines)


def lines_at(checkpoint: str, index: CheckpointIndex, warn: Callable[[str], None]) -> tuple[list[Line], list[Line]]:
    """The metrics and the rejected rows as they were at a checkpoint, which may be another run's."""
    if not index.record_lines:
        # Before version 3 it has copies.
        copies = [storage.read(storage.join(checkpoint, name)) for name in (METRICS_FILE, REJECTED_FILE)]
        return list(parse_lines(copies[0])), list(parse_lines(copies[1]))

    metrics: list[Line] = []
    rejected: list[Line] = []
    run_dir = storage.parent(storage.parent(checkpoint))
    step = index.state.cursor.step
    if storage.same(checkpoint_folder(run_dir, step), checkpoint):
        metrics = list(read_lines(run_dir, METRICS_FILE))
        rejected = list(read_lines(run_dir, rejected_file(run_dir)))
    metrics = [line for line in metrics[: index.record_lines[METRICS_FILE]] if line.get("step", math.inf) <= step]
    rejected = rejected[: index.record_lines[REJECTED_FILE]]
    for name, lines in ((METRICS_FILE, metrics), (REJECTED_FILE, rejected)):
        missing = index.record_lines[name] - len(lines)
        if missing:
            warn(f"{missing:,} earlier lines of {name} are not beside the checkpoint. Training does not need them.")
    return metrics, rejected


def fill_in_lines(rejected: JsonLinesFile, line_of: LineNumbers) -> None:
    """A shuffled run meets a row before it has read the lines above it. At its end it has read them."""
    lines = rejected.lines()
    unknown = []
    for index, values in enumerate(lines):
        place = _PLACE_BY_BYTE.fullmatch(values.get("detail", "")) if values.get("line") == 0 else None
        if place:
            origin = Origin(source=values["source"], line=int(place["line"]), offset=int(place["offset"]))
            unknown.append((Reject(origin=origin, reason=values["reason"], detail=place["detail"]), index))
    for reject, index in sorted(unknown, key=lambda pair: pair[0].origin.offset):
        lines[index] = reject_values(reject, line_of(reject.origin))
    if unknown:
        # A part that was left on a store would no longer fit the file.
        rejected.file.save(whole=True)
        rejected.replace(lines)


class RunLog:
    """run.log. The run never waits for it, and never ends because of it."""

    def __init__(self, location: str, log: Log) -> None:
        self._log = log
        self._file = None
        with suppress(OSError):
            self._file = open_growing(location)

    def copy_new_lines(self) -> None:
        lines = _COLOUR_CODES.sub(b"", self._log.take())
        if self._file:
            with storage.without_waiting(), suppress(OSError):
                self._file.append(lines)

    def close(self) -> None:
        if self._file:
            with storage.without_waiting(), suppress(OSError, InputError):
                self.copy_new_lines()
                self._file.save(whole=True)
            self._file.close()
