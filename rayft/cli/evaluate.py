"""Prints the result of `rayft eval`: loss, perplexity, token accuracy and metrics."""

from __future__ import annotations

import json
from contextlib import closing
from typing import Any

from rayft.cli.tables import aligned, metric_lines
from rayft.config import Config
from rayft.report.console import Console
from rayft.report.logs import captured_output
from rayft.run import evaluate as evaluation

_SHOWN_REJECTS = 5


def evaluate(config: Config, as_json: bool, base_model: str | None, compare_base: bool) -> None:
    with captured_output() as log, closing(Console(log.errors if as_json else log.terminal)) as console:
        scores = evaluation.evaluate(config, base_model, console, compare_base=compare_base)
        if as_json:
            print(json.dumps(scores, indent=2), file=log.terminal)
        else:
            _show_scores(scores, console)


def _show_scores(scores: dict[str, Any], console: Console) -> None:
    truncated = f" ({scores['truncated']:,} cut to max_length)" if scores["truncated"] else ""
    rejected = scores["rows"] - scores["kept"]
    console.say(f"Rows            {scores['kept']:,} used{truncated}, {rejected:,} rejected")
    for row in scores["rejected_rows"][:_SHOWN_REJECTS]:
        console.say(f"                {row['source']}, line {row['line']}: {row['reason']}")
    console.say(f"Label tokens    {scores['label_tokens']:,}")
    objective = f" ({scores['objective']})" if "objective" in scores else ""
    console.say(f"Loss            {scores['loss']:.4f}{objective}")
    if scores["perplexity"] is not None:
        console.say(f"Perplexity      {scores['perplexity']:,.3f}")
    if scores["token_accuracy"] is not None:
        console.say(f"Token accuracy  {scores['token_accuracy']:.2%}")
    for name, value in scores.get("preferences", {}).items():
        console.say(f"{name:<20}{value:>10.4f}")
    for name, own in scores.get("sources", {}).items():
        console.say(f"Loss            {own['loss']:.4f} on {name}")
    if "metrics" in scores:
        console.say(f"Answers         {scores['answers']:,}, of which {scores['cut_off']:,} were cut off")
        for line in metric_lines(scores["metrics"], scores["scored"]):
            console.say(line)
    if "comparison" in scores:
        _show_comparison(scores, console)


def _show_comparison(scores: dict[str, Any], console: Console) -> None:
    rows = [["", "base", "tuned", "change", "95% interval", ""]]
    for name, own in scores["comparison"].items():
        figures = [f"{own['base']:.4f}", f"{own['tuned']:.4f}", f"{own['difference']:+.4f}"]
        interval = f"{own['low']:+.4f} to {own['high']:+.4f}" if own["rows"] > 1 else "none"
        rows.append([name, *figures, interval, _doubt(own)])
    for line in ["", *aligned(rows)]:
        console.say(line)


def _doubt(comparison: dict[str, Any]) -> str:
    if not comparison["may_be_chance"]:
        return ""
    return "may be chance" if comparison["low"] <= 0 <= comparison["high"] else "may be chance: too few rows differ"
