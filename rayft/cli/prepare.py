"""`rayft prepare`: tokenizes once, to Parquet."""

from __future__ import annotations

from contextlib import closing

from rayft.config import Config
from rayft.report.console import Console
from rayft.report.logs import captured_output
from rayft.run.prepare import prepare_data


def prepare(config: Config) -> None:
    with captured_output() as log, closing(Console(log.terminal)) as console:
        prepare_data(config, console)
