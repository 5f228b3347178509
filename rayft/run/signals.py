"""Ctrl-C and SIGTERM."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass


@dataclass
class Interruption:
    """While there is work to save, the first signal only sets `asked`. Any other raises KeyboardInterrupt."""

    has_work: bool = False
    asked: bool = False

    def _receive(self, *_: object) -> None:
        if self.asked or not self.has_work:
            raise KeyboardInterrupt
        self.asked = True


@contextmanager
def interruptible() -> Iterator[Interruption]:
    interruption = Interruption()
    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ():
            stack.callback(signal.signal, number, signal.signal(number, interruption._receive) or signal.SIG_DFL)
        yield interruption
