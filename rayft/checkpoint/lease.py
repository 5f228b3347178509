"""Keeps a second run out of an output folder. It needs no lock of the storage's, and no clocks that agree."""

from __future__ import annotations

import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from rayft import storage
from rayft.errors import InputError

LEASE_FILE = "lease.json"
RENEW_SECONDS = 2.0
EXPIRY_SECONDS = 15.0
_CURE = "Let it finish or stop it, or choose another --output_dir."


class Lease:
    """The holder keeps changing a file. One that has stood still for a while is from a run that crashed."""

    def __init__(self, output_dir: str, say: Callable[[str], None]) -> None:
        self._output_dir = output_dir
        self._file = storage.join(output_dir, LEASE_FILE)
        self._holder = {"id": uuid.uuid4().hex, "host": socket.gethostname(), "pid": os.getpid()}
        self._released = threading.Event()
        self.lost = False

        found = self._read()
        if found:
            self._wait_for_expiry(found, say)
        self._write()
        self._renewer = threading.Thread(target=self._renew, daemon=True)
        self._renewer.start()

    def check(self) -> None:
        """Two runs may start at the same moment, or one may have slept for longer than its lease."""
        if self.lost:
            raise InputError(f"Another run has taken over {self._output_dir}. {_CURE}")

    def close(self) -> None:
        self._released.set()
        self._renewer.join(EXPIRY_SECONDS)
        with suppress(OSError):
            if not self._is_taken():
                storage.remove(self._file)

    def _wait_for_expiry(self, found: dict[str, Any], say: Callable[[str], None]) -> None:
        holder = f"process {found.get('pid')} on {found.get('host')}"
        say(f"{self._output_dir} is leased to {holder}. Waiting up to {EXPIRY_SECONDS:g} seconds for that to expire.")
        deadline = time.monotonic() + EXPIRY_SECONDS
        while time.monotonic() < deadline:
            current = self._read()
            if not current:
                return
            if current != found:
                raise InputError(f"Another run is using {self._output_dir}: {holder}. {_CURE}")
            time.sleep(RENEW_SECONDS / 4)

    def _read(self) -> dict[str, Any] | None:
        try:
            return dict(json.loads(storage.read(self._file)))
        except (FileNotFoundError, ValueError, TypeError):
            return None

    def _write(self) -> None:
        storage.write_json(self._file, self._holder | {"renewed": time.time()})

    def _is_taken(self) -> bool:
        current = self._read() or self._holder
        return current.get("id") != self._holder["id"]

    def _renew(self) -> None:
        while not self._released.wait(RENEW_SECONDS):
            # Storage that stays away is reported by those who write the records.
            with suppress(OSError):
                if self._is_taken():
                    self.lost = True
                    return
                self._write()
