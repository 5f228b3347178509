"""Prints the result of `rayft export`."""

from __future__ import annotations

from contextlib import closing
from typing import Any

from rayft.report.console import Console
from rayft.report.logs import captured_output
from rayft.run import export as exporting


def export(source: str, output_dir: str, **options: Any) -> None:
    with captured_output() as log, closing(Console(log.terminal)) as console:
        exported = exporting.export(source, output_dir, console, **options)
        of_step = "" if exported.step is None else f" of step {exported.step}"
        console.say(f"The {exported.kind}{of_step} is in {exported.output_dir}")
