"""`rayft report`: the page of one run, or of several laid over each other."""

from __future__ import annotations

from rayft import storage
from rayft.errors import InputError, first_line, printable
from rayft.paths import read_path, write_path
from rayft.report.diagnostics import diagnose
from rayft.report.history import History
from rayft.report.page import write_page


def report(folders: list[str], output: str | None) -> None:
    if output and not storage.split_query(output)[0].endswith(".html"):
        raise InputError("--output must name an .html file.")
    runs = [History.read(read_path(folder)) for folder in folders]
    location = write_path(
        output or (storage.join(runs[0].location, "report.html") if len(runs) == 1 else "comparison.html")
    )
    try:
        write_page(runs, location)
    except OSError as error:
        raise InputError(f"Cannot write {location}: {first_line(error)}\nChoose another file with --output.") from None
    except (KeyError, TypeError) as error:
        raise InputError(f"The run's metrics.jsonl or plan.json is damaged ({error!r}).") from None
    for folder, run in zip(folders, runs, strict=True):
        for text in diagnose(run):
            print(printable(f"{folder}: {text}"))
    print(printable(f"The report is {location}"))
