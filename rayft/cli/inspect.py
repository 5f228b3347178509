"""`rayft inspect`: shows what would be learned. It needs no weights."""

from __future__ import annotations

import json
from contextlib import closing

from rayft.config import Config
from rayft.report.console import Console
from rayft.report.inspection import show_inspection
from rayft.report.logs import captured_output
from rayft.run.inspect import inspect_data


def inspect(config: Config, as_json: bool, dump: str | None, page: str | None) -> None:
    with captured_output() as log, closing(Console(log.errors)) as console:
        inspection = inspect_data(config, console, dump, page)
        if as_json:
            print(json.dumps(inspection.report, indent=2), file=log.terminal)
        else:
            rows = inspection.first_rows
            show_inspection(log.terminal, inspection.report, rows, inspection.tokenizer, config.traits.is_preference)
    inspection.check_usable()
