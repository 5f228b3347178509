"""A small process that runs the private head, and removes every trace of it when the driver ends.

Usage: python head_keeper.py FOLDER COMMAND [ARGUMENT ...]

Its standard input is a pipe from the driver. The system closes that pipe however the driver ends, even by SIGKILL.
It must be started in a session of its own: all processes of that session are taken to be Ray's.
"""

from __future__ import annotations

import os
import select
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil

_POLL_SECONDS = 0.2
_KILL_POLL_SECONDS = 0.02
# A process that waits for a device's driver may not die at once.
_KILL_TIMEOUT_SECONDS = 30


def keep(folder: str, command: list[str]) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        head = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=0)
        while head.poll() is None:
            driver_is_done, _, _ = select.select([sys.stdin], [], [], _POLL_SECONDS)
            if driver_is_done:
                break
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        _kill_session()
        shutil.rmtree(folder, ignore_errors=True)


def _kill_session() -> None:
    """Killing the head's process group is not enough, since Ray gives each worker a group of its own."""
    deadline = time.monotonic() + _KILL_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        members = _other_session_members()
        if not members:
            return
        for process in members:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(_KILL_POLL_SECONDS)


def _other_session_members() -> list[psutil.Process]:
    leader = os.getpid()
    members = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            is_member = process.pid != leader and os.getsid(process.pid) == leader
            if is_member and process.status() != psutil.STATUS_ZOMBIE:
                members.append(process)
    return members


if __name__ == "__main__":
    keep(folder=sys.argv[1], command=sys.argv[2:])
