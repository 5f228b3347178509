"""Prints the result of `rayft report`."""

from __future__ import annotations

from rayft.errors import printable
from rayft.run.report import write_report


def report(folders: list[str], output: str | None) -> None:
    written = write_report(folders, output)
    for folder, problems in zip(folders, written.problems, strict=True):
        for problem in problems:
            print(printable(f"{folder}: {problem}"))
    print(printable(f"The report is {written.location}"))
