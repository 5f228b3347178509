"""Temporary folders that do not pile up when their processes are killed.

A process holds a lock on each of its folders, which the system releases however the process ends. Whoever makes a
folder first removes those that nobody holds.
"""

from __future__ import annotations

import fcntl
import os
import shutil
import socket
import tempfile
import weakref
import zlib
from contextlib import suppress
from pathlib import Path


class ScratchFolder:
    """As `tempfile.TemporaryDirectory`. A `with` block gets its path."""

    def __init__(self, parent: str | Path | None = None) -> None:
        _remove_abandoned(parent)
        self._unmarked = Path(tempfile.mkdtemp(prefix="rayft-", dir=parent))
        self.path = self._unmarked
        self._lock = os.open(self.path, os.O_RDONLY)
        # A file system without locks gets no mark, since no other process could tell that the folder is in use.
        with suppress(OSError):
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.path = self.path.rename(f"{self.path}{_mark()}")
        self._remove = weakref.finalize(self, _remove, self.path, self._lock, os.getpid())

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._remove()

    def keep(self) -> Path:
        """Leaves the files to the user. Returns where they are now."""
        self._remove.detach()
        kept = self.path.rename(self._unmarked)
        os.close(self._lock)
        return kept


def _remove_abandoned(parent: str | Path | None) -> None:
    for folder in Path(parent or tempfile.gettempdir()).glob(f"rayft-*{_mark()}"):
        # It may be in use, or gone by now.
        with suppress(OSError):
            lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
            finally:
                os.close(lock)


def _mark() -> str:
    """It names the machine, since a lock on a shared file system may not show on the others."""
    return f".scratch-{zlib.crc32(socket.gethostname().encode()):08x}"


def _remove(folder: Path, lock: int, owner: int) -> None:
    # A forked process has a copy of the object, and the folder is still its parent's.
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
    os.close(lock)
