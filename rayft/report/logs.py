"""Keeps the libraries' chatter off the console."""

from __future__ import annotations

import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from typing import IO

from rayft.credentials import redact


@dataclass
class Log:
    """`terminal` and `errors` are the standard streams of before. Everything else that is printed lands in `file`."""

    terminal: IO[str]
    errors: IO[str]
    file: IO[str]
    taken: int = 0

    def take(self) -> bytes:
        """The lines that have been printed since the last call. They are whole, so no key is cut in two."""
        text = os.pread(self.file.fileno(), os.fstat(self.file.fileno()).st_size - self.taken, self.taken)
        text = text[: text.rfind(b"\n") + 1]
        self.taken += len(text)
        return redact(text.decode(errors="replace")).encode()


_ACTIVE: list[Log] = []


@contextmanager
def captured_output() -> Iterator[Log]:
    """Redirects the file descriptors too, since Ray's C++ core and child processes write to those."""
    if _ACTIVE:
        yield _ACTIVE[0]
        return
    with ExitStack() as stack:
        file = stack.enter_context(tempfile.TemporaryFile("a+", buffering=1, encoding="utf-8", errors="replace"))
        originals = []
        for descriptor, stream in ((1, sys.stdout), (2, sys.stderr)):
            original = stream
            if id(stream) in map(id, (sys.__stdout__, sys.__stderr__)):
                original = open(os.dup(descriptor), "w", encoding=stream.encoding, errors="replace")  # noqa: SIM115
                stack.callback(original.close)
            originals.append(original)
            stream.flush()
            saved = os.dup(descriptor)
            stack.callback(os.close, saved)
            stack.callback(os.dup2, saved, descriptor)
            stack.callback(stream.flush)
            os.dup2(file.fileno(), descriptor)
        stack.callback(_release_handlers, file, sys.stderr)
        stack.enter_context(redirect_stdout(file))
        stack.enter_context(redirect_stderr(file))
        _ACTIVE.append(Log(originals[0], originals[1], file))
        stack.callback(_ACTIVE.clear)
        yield _ACTIVE[0]


def _release_handlers(file: IO[str], stderr: IO[str]) -> None:
    """A library that was first imported meanwhile would go on logging to the closed file."""
    for logger in [logging.root, *logging.root.manager.loggerDict.values()]:
        for handler in getattr(logger, "handlers", ()):
            if isinstance(handler, logging.StreamHandler) and handler.stream is file:
                handler.setStream(stderr)
