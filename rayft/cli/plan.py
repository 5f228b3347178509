"""Prints the result of `rayft plan`."""

from __future__ import annotations

import json
from contextlib import closing
from dataclasses import asdict

from rayft.config import Config
from rayft.report.console import Console
from rayft.report.logs import captured_output
from rayft.run.plan import make_plan


def plan(config: Config, as_json: bool) -> None:
    with captured_output() as log, closing(Console(log.errors if as_json else log.terminal)) as console:
        chosen = make_plan(config)
        if as_json:
            print(json.dumps(asdict(chosen), indent=2), file=log.terminal)
        else:
            console.explain_plan(chosen)
