"""Every command replaces only what it can tell that rayft wrote. This is what the commands have in common for that."""

from __future__ import annotations

import re

from rayft import storage
from rayft.errors import InputError

REPORT_FILE = "report.html"
_REPORT_BEGINS = re.compile(rb'<!doctype html>\n.{,500}content="default-src \'none\'.*\n<title>rayft: ', re.DOTALL)
_ROWS_PAGE_BEGINS = re.compile(rb"<!doctype html>\n.{,500}\n<title>rayft inspect</title>", re.DOTALL)
_HEAD_BYTES = 1024
_NAMED_FILES = 5


def refuse_others_files(folder: str, paths: list[str], flag: str = "--output_dir") -> None:
    """`paths` are in the way, and within `folder`."""
    if not paths:
        return
    names = ", ".join(paths[:_NAMED_FILES])
    if len(paths) > _NAMED_FILES:
        names += f" and {len(paths) - _NAMED_FILES:,} more"
    raise InputError(
        f"{folder} holds {names}, which this command would replace and did not write. "
        f"Move {'it' if len(paths) == 1 else 'them'} elsewhere, or choose another {flag}."
    )


def refuse_others_file(location: str, flag: str) -> None:
    """For the one file that `flag` names."""
    refuse_others_files(storage.parent(location), [storage.basename(location)], flag)


def begins_with(location: str, pattern: re.Pattern[bytes]) -> bool:
    """An empty file counts too, since replacing it loses nothing."""
    if not storage.info(location).is_file:
        return False
    with storage.open_file(location) as file:
        head = file.read(_HEAD_BYTES)
    return not head or bool(pattern.match(head))


def is_report(location: str) -> bool:
    return begins_with(location, _REPORT_BEGINS)


def is_rows_page(location: str) -> bool:
    return begins_with(location, _ROWS_PAGE_BEGINS)
