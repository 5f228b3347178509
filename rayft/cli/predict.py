"""Prints the result of `rayft predict`."""

from __future__ import annotations

import json
from contextlib import closing
from dataclasses import asdict
from typing import Any

from rayft.cli.tables import metric_lines
from rayft.config import Config
from rayft.report.console import Console
from rayft.report.logs import captured_output
from rayft.run import predict as predicting


def predict(config: Config, as_json: bool, **options: Any) -> None:
    with captured_output() as log, closing(Console(log.errors if as_json else log.terminal)) as console:
        result = predicting.predict(config, predicting.PredictOptions(**options), console)
        console.end_progress()
        if as_json:
            print(json.dumps(asdict(result), indent=2), file=log.terminal)
        else:
            _show(result, console)


def _show(result: predicting.Predictions, console: Console) -> None:
    cut_off = result.finish_reasons.get("length", 0)
    console.say(f"Answers         {result.answers:,}, of which {cut_off:,} were cut off (see --max_new_tokens)")
    if result.rejected:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in result.rejected.items())
        console.say(f"Rejected rows   {reasons}")
    for line in metric_lines(result.metrics, result.scored):
        console.say(line)
    console.say(f"The predictions are in {result.output}")
