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
# While it is renewed, the file is empty for a moment on Azure, and may be missing on a network file system.
_LOOKS = 5
_BEGINNING = b'{\n  "id": "'
_CURE = "Let it finish or stop it, or choose another {flag}."


class LeaseLost(InputError):
    """The run must not change output_dir any more."""


def read_lease(output_dir: str) -> dict[str, Any] | None:
    """None if there is none, and empty if it is being written. Raises `ValueError` for a file that is no lease."""
    try:
        content = storage.read(storage.join(output_dir, LEASE_FILE))
    except FileNotFoundError:
        return None
    if not _BEGINNING.startswith(content[: len(_BEGINNING)]):
        raise ValueError(f"{LEASE_FILE} is no lease")
    try:
        lease = json.loads(content)
    except ValueError:
        return {}
    if "renewed" not in lease:
        raise ValueError(f"{LEASE_FILE} is no lease")
    return lease


def has_others_lease_file(output_dir: str) -> bool:
    """Whether a file has the lease's name, and is not rayft's."""
    try:
        read_lease(output_dir)
    except ValueError:
        return True
    return False


def check_lease(output_dir: str, holder_id: str, flag: str = "--output_dir") -> None:
    """Every process of a run asks before each change, since any of them may have slept for longer than the lease."""
    try:
        for _ in range(_LOOKS):
            lease = read_lease(output_dir)
            if lease:
                break
            time.sleep(RENEW_SECONDS / _LOOKS)
    except ValueError:
        lease = None
    if lease is None:
        raise LeaseLost(
            f"{LEASE_FILE} is gone from {output_dir}: another run has used the folder meanwhile, or it was removed. "
            "So this run writes nothing more there."
        )
    # One that stays empty was cut off while it was renewed. A live run of another holder would have filled it.
    if lease and lease["id"] != holder_id:
        raise LeaseLost(f"Another run has taken over {output_dir}. {_CURE.format(flag=flag)}")


class Lease:
    """The holder keeps changing a file. One that has stood still for a while is from a run that crashed.

    Until it is closed, every change that this process makes in output_dir is checked first, also the lease's own.
    """

    def __init__(self, output_dir: str, say: Callable[[str], None], flag: str = "--output_dir") -> None:
        self._flag = flag
        self.id = uuid.uuid4().hex
        self._output_dir = output_dir
        self._file = storage.join(output_dir, LEASE_FILE)
        self._released = threading.Event()
        self._renewals = 0
        self._loss: str | None = None

        try:
            found = read_lease(output_dir)
        except ValueError:
            raise InputError(f"{self._file} is damaged. Remove it, or choose another {flag}.") from None
        if found is not None:
            self._wait_for_expiry(found, say)
        self._write()
        storage.add_fence(output_dir, self.check)
        self._renewer = threading.Thread(target=self._renew, daemon=True)
        self._renewer.start()

    def check(self) -> None:
        """Asks the storage. A lease that was lost once stays lost."""
        self.raise_if_lost()
        try:
            check_lease(self._output_dir, self.id, self._flag)
        except LeaseLost as error:
            self._loss = str(error)
            raise

    def raise_if_lost(self) -> None:
        """Goes by the last check."""
        if self._loss:
            raise LeaseLost(self._loss)

    def close(self) -> None:
        self._released.set()
        self._renewer.join(EXPIRY_SECONDS)
        with storage.without_waiting(), suppress(OSError, LeaseLost):
            storage.remove(self._file)
        storage.add_fence(self._output_dir, None)

    def _wait_for_expiry(self, found: dict[str, Any], say: Callable[[str], None]) -> None:
        holder = f"process {found.get('pid')} on {found.get('host')}" if found else "another process"
        say(f"{self._output_dir} is leased to {holder}. Waiting up to {EXPIRY_SECONDS:g} seconds for that to expire.")
        # Looks are counted, and not seconds: while the storage is away, the holder cannot renew either.
        pause = RENEW_SECONDS / 4
        for _ in range(round(EXPIRY_SECONDS / pause)):
            time.sleep(pause)
            current = read_lease(self._output_dir)
            if current is None:
                return
            if current != found:
                cure = _CURE.format(flag=self._flag)
                raise InputError(f"Another run is using {self._output_dir}: {holder}. {cure}")

    def _write(self) -> None:
        self._renewals += 1
        # The count makes each renewal differ. All have one length, so that none disturbs a reader.
        holder = {"id": self.id, "host": socket.gethostname(), "pid": os.getpid(), "count": f"{self._renewals:012}"}
        storage.write_json(self._file, holder | {"renewed": int(time.time())})

    def _renew(self) -> None:
        while not self._loss and not self._released.wait(RENEW_SECONDS):
            # Storage that stays away is reported by those who need it.
            with storage.without_waiting(), suppress(OSError, LeaseLost):
                self._write()
