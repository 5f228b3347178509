"""The output of `rayft predict`: JSONL that grows, and beside it a hidden folder that says what has written it."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from datetime import datetime
from pathlib import Path
from typing import IO, Any

from rayft import storage
from rayft.checkpoint.lease import Lease, LeaseLost
from rayft.data.sources.own_output import PREDICTIONS_RECORD, predictions_folder
from rayft.errors import InputError
from rayft.ownership import refuse_others_file
from rayft.report.history import Line
from rayft.storage.growing import LocalFile, StoredFile, copy_growing, open_growing, remove_growing

FORMAT_VERSION = 1
_BEGINNING = b'{"source": '
START_AGAIN = "Choose another --output, or replace it with --overwrite."


def _own_folder(location: str) -> str:
    return storage.join(storage.parent(location), predictions_folder(storage.basename(location)))


def read_record(location: str) -> dict[str, Any] | None:
    """That of the answers at `location`. None if there are none. Anything else that is there is refused."""
    info = storage.info(location)
    if not storage.exists(location) or (info.is_file and not info.size):
        return None
    is_newer = False
    with suppress(FileNotFoundError, IsADirectoryError, ValueError, KeyError, TypeError):
        record = json.loads(storage.read(storage.join(_own_folder(location), PREDICTIONS_RECORD)))
        with storage.open_file(location) as file:
            is_ours = _BEGINNING.startswith(file.read(len(_BEGINNING)))
        is_newer = record["format_version"] > FORMAT_VERSION
        if is_ours and not is_newer:
            if record["identity"] is None:
                return None  # It has only rejected rows.
            return {"identity": dict(record["identity"]), "date": datetime.fromisoformat(record["date"])}
    if is_newer:
        raise InputError(f"{location} was written by a newer rayft. Upgrade to resume it, or choose another --output.")
    refuse_others_file(location, "--output")
    return None


class PredictionsFile:
    def __init__(
        self, location: str, identity: dict[str, Any], date: datetime, overwrite: bool, say: Callable[[str], None]
    ) -> None:
        self.location = location
        self._lease = Lease(_own_folder(location), say, flag="--output")
        self._file: LocalFile | StoredFile | None = None
        self._record = {"format_version": FORMAT_VERSION, "identity": identity, "date": date.isoformat()}
        self._has_answers = False
        # Rejected rows wait here while the file still has the answers that are to be overwritten.
        self._held: IO[bytes] | None = None
        self._scratch = storage.ScratchFolder()
        try:
            storage.add_fence(location, self._lease.check)
            earlier = read_record(location)
            if not earlier:
                remove_growing(location)
                self._write_record(self._record | {"identity": None})
            elif overwrite:
                self._held = tempfile.TemporaryFile()  # noqa: SIM115 (`close` closes it)
            else:
                _check_same(earlier["identity"], identity, location)
        except BaseException:
            self.close()
            raise

    def resume(self, renew: Callable[[Line], Line]) -> None:
        """Passes each line that is already there through `renew`, and keeps what that returns."""
        if self._held:
            return
        earlier = self._scratch.path / "earlier"
        renewed = self._scratch.path / "renewed"
        copy_growing(self.location, earlier)
        with renewed.open("wb") as file:
            for line in _whole_lines(earlier, self.location):
                file.write(_encode(renew(line)))
        if earlier.stat().st_size:
            # On a store, the parts first become one file, so that none is left that would not fit the new one.
            with closing(self._open()) as growing:
                growing.save(whole=True)
            self._file = None
            storage.upload(renewed, self.location)
        self._scratch.close()

    def append(self, line: Line) -> None:
        if line["prediction"] is not None and not self._has_answers:
            self._begin_answers()
        if self._held:
            self._held.write(_encode(line))
        else:
            self._open().append(_encode(line))

    def finish(self) -> None:
        if not self._held:
            self._open().save(whole=True)

    def close(self) -> None:
        if self._held:
            self._held.close()
        if self._file:
            with storage.without_waiting(), suppress(OSError, LeaseLost):
                self._file.save(whole=True)
            self._file.close()
        storage.add_fence(self.location, None)
        self._lease.close()
        self._scratch.close()

    def _begin_answers(self) -> None:
        """Old answers go only now, so that a command that cannot answer anything costs none of them."""
        self._has_answers = True
        if self._held:
            remove_growing(self.location)
        self._write_record(self._record)
        if self._held:
            with self._held as held:
                held.seek(0)
                for encoded in held:
                    self._open().append(encoded)
            self._held = None

    def _write_record(self, record: dict[str, Any]) -> None:
        storage.write_json(storage.join(_own_folder(self.location), PREDICTIONS_RECORD), record)

    def _open(self) -> LocalFile | StoredFile:
        self._file = self._file or open_growing(self.location)
        return self._file


def _check_same(earlier: dict[str, Any], now: dict[str, Any], location: str) -> None:
    changes = [
        f"  {name} was {json.dumps(earlier.get(name))}, and is now {json.dumps(now.get(name))}"
        for name in now | earlier
        if earlier.get(name) != now.get(name)
    ]
    if changes:
        raise InputError("\n".join([f"{location} has answers from other settings:", *changes, START_AGAIN]))


def _whole_lines(path: Path, location: str) -> Iterator[Line]:
    with path.open("rb") as file:
        for number, text in enumerate(file, start=1):
            if not text.endswith(b"\n"):
                return  # A kill has cut it.
            try:
                yield dict(json.loads(text))
            except (ValueError, TypeError):
                raise InputError(f"Line {number:,} of {location} is damaged. {START_AGAIN}") from None


def _encode(line: Line) -> bytes:
    """Text stays readable. A lone surrogate, which UTF-8 cannot hold, becomes its JSON escape."""
    text = json.dumps(line, ensure_ascii=False)
    # Some readers take these for the end of a line.
    for separator in "\x85\u2028\u2029":
        text = text.replace(separator, f"\\u{ord(separator):04x}")
    return text.encode(errors="backslashreplace") + b"\n"
