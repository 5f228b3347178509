"""Tells the errors that pass from those that last, and waits for the first kind to end."""

from __future__ import annotations

import errno
import logging
import math
import os
import random
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TypeVar

from rayft.errors import InputError, first_line
from rayft.interrupts import interrupts_so_far

logger = logging.getLogger(__name__)

WAIT_VARIABLE = "RAYFT_STORAGE_WAIT_MINUTES"
_DEFAULT_WAIT_MINUTES = 15
_MAX_WAIT_MINUTES = 7 * 24 * 60
_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 8

# Timeouts, throttling and the server's own failures. 501 means not implemented, and 507 means full.
_PASSING_STATUS = r"(408|429|5(?!01|07)\d\d)"
# Arrow gives a store's error only as text.
_PASSING_TEXT = re.compile(
    rf"""
      AWS\ Error\ (NETWORK_CONNECTION|SLOW_DOWN|THROTTLING|SERVICE_UNAVAILABLE|INTERNAL_FAILURE|REQUEST_TIMEOUT)
    | AWS\ Error\ NO_SUCH_UPLOAD                                       # The answer to a finished upload was lost.
    | AWS\ Error\ UNKNOWN\ \(HTTP\ status\ ({_PASSING_STATUS}|409|20\d)\)    # S3 can fail after it has sent 200.
    | google::cloud::Status\((UNAVAILABLE|DEADLINE_EXCEEDED|RESOURCE_EXHAUSTED|INTERNAL|ABORTED|UNKNOWN|DATA_LOSS)
    | Status\((NOT_FOUND|INVALID_ARGUMENT).*retry\.function=UploadChunk      # The upload must begin again.
    | Azure\ Error:\ \[\w*\]\ {_PASSING_STATUS}
    | Azure\ Error:\ \[\]\ (?!\d{{3}})                                 # There was no answer.
    """,
    re.VERBOSE,
)
# These come as failures of the network, and only a person can fix them.
_LASTING_TEXT = re.compile(r"SSL (peer )?certificate|SSL CA cert|Could not create a OAuth2 access token")
# By its words, so that it is also known when it has come from another process.
_GAVE_UP = "it still fails after"
# Those of network file systems, and of buckets that are mounted.
_PASSING_ERRNOS = {
    errno.EAGAIN,
    errno.ECONNABORTED,
    errno.ECONNREFUSED,
    errno.ECONNRESET,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
    errno.EIO,
    errno.ENETUNREACH,
    errno.ENOTCONN,
    errno.ESTALE,
    errno.ETIMEDOUT,
}
# The base classes in which HTTP libraries report a broken connection.
_CONNECTION_ERRORS = {"NetworkError", "TimeoutException", "RemoteProtocolError"}

Listener = Callable[[str], None]
_Result = TypeVar("_Result")
_listeners: list[Listener] = []
_may_wait = ContextVar("may_wait", default=True)


class PassingError(OSError):
    """For code that knows that its failure may not happen again."""


class GaveUp(OSError):
    """A passing error has lasted for too long. An outer `retrying` does not wait for it again."""


def is_passing_status(status: int) -> bool:
    return bool(re.fullmatch(_PASSING_STATUS, str(status)))


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and those that led to it."""
    while error is not None:
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def has_passing_status(error: BaseException) -> bool:
    """Whether an HTTP server has answered that it is busy or broken."""
    responses = [getattr(cause, "response", None) for cause in causes(error)]
    return any(is_passing_status(getattr(response, "status_code", 0)) for response in responses)


def is_passing(error: BaseException) -> bool:
    if any(_GAVE_UP in str(cause) or _LASTING_TEXT.search(str(cause)) for cause in causes(error)):
        return False
    for cause in causes(error):
        if isinstance(cause, PassingError) or _PASSING_TEXT.search(str(cause)):
            return True
        if isinstance(cause, OSError) and cause.errno in _PASSING_ERRNOS:
            return True
        if any(kind.__name__ in _CONNECTION_ERRORS for kind in type(cause).__mro__):
            return True
    return has_passing_status(error)


def retrying(
    action: Callable[[], _Result], location: str, passes: Callable[[BaseException], bool] = is_passing
) -> _Result:
    """Repeats `action` while it fails with an error that `passes`. It must be safe to repeat."""
    minutes = wait_minutes()
    started = time.monotonic()
    interrupts = interrupts_so_far()
    pause = _FIRST_PAUSE_SECONDS
    while True:
        try:
            return action()
        except Exception as error:
            if not passes(error):
                raise
            waited = time.monotonic() - started
            if not _may_wait.get() or waited >= 60 * minutes or interrupts_so_far() > interrupts:
                raise GaveUp(f"{_GAVE_UP} {waited:.0f} seconds: {first_line(error)}") from error
            # One failure that the next attempt fixes is not worth a message.
            if pause > _FIRST_PAUSE_SECONDS:
                announce(f"Waiting up to {minutes:g} minutes for {location}, which fails: {first_line(error)}")
        # Unequal pauses keep the readers of a run from all returning at once.
        time.sleep(pause * random.uniform(0.5, 1))
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def wait_minutes() -> float:
    text = os.environ.get(WAIT_VARIABLE) or str(_DEFAULT_WAIT_MINUTES)
    minutes = math.nan
    with suppress(ValueError):
        minutes = float(text)
    if not 0 <= minutes <= _MAX_WAIT_MINUTES:
        raise InputError(f"{WAIT_VARIABLE} must be a number from 0 to {_MAX_WAIT_MINUTES:,} (got {text!r}).")
    return minutes


@contextmanager
def without_waiting() -> Iterator[None]:
    """In this thread, for what the run can do without: logs, and tidying up after a failure."""
    token = _may_wait.set(False)
    try:
        yield
    finally:
        _may_wait.reset(token)


def announce(text: str) -> None:
    """Tells the user what this process waits for."""
    listener = current_listener() or logger.warning
    listener(text)


def current_listener() -> Listener | None:
    return _listeners[-1] if _listeners else None


def add_listener(listener: Listener) -> None:
    """The newest one gets the announcements of all threads."""
    _listeners.append(listener)


def remove_listener(listener: Listener) -> None:
    with suppress(ValueError):
        _listeners.remove(listener)
