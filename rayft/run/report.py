"""`rayft report`: the page of one run, or of several in the same plots. It imports no torch."""

from __future__ import annotations

from dataclasses import dataclass

from rayft import storage
from rayft.errors import InputError, first_line
from rayft.ownership import REPORT_FILE
from rayft.paths import read_path, write_path
from rayft.report.diagnostics import all_problems
from rayft.report.history import History
from rayft.report.page import write_page


@dataclass(frozen=True, kw_only=True)
class Report:
    location: str
    # The problems of each run, in the order in which the runs were given.
    problems: list[list[str]]


def write_report(folders: list[str], output: str | None = None) -> Report:
    if output and not storage.split_query(output)[0].endswith(".html"):
        raise InputError("--output must name an .html file.")
    runs = [History.read(read_path(folder)) for folder in folders]
    location = write_path(output or _default_output(runs))
    try:
        write_page(runs, location)
    except OSError as error:
        raise InputError(f"Cannot write {location}: {first_line(error)}\nChoose another file with --output.") from None
    except (KeyError, TypeError) as error:
        cure = "Undo any edits to those files, or leave that run out."
        raise InputError(f"The run's metrics.jsonl or plan.json is damaged ({error!r}). {cure}") from None
    return Report(location=location, problems=[all_problems(run) for run in runs])


def _default_output(runs: list[History]) -> str:
    if len(runs) == 1:
        return storage.join(runs[0].location, REPORT_FILE)
    return "comparison.html"
