"""The view of `rayft inspect`."""

from __future__ import annotations

import re
from itertools import groupby
from typing import IO, Any

from rich.text import Text

from rayft.data.examples import Row, Sequence
from rayft.data.lines import LineNumbers
from rayft.errors import printable
from rayft.report.console import plain_console

_BAR = 40
_LONGEST_RUN = 600
_LONGEST_EXAMPLE_RUNS = 12


def show_inspection(stream: IO[str], report: dict[str, Any], rows: list[Row], tokenizer: Any) -> None:
    out = plain_console(stream)
    formats = "; ".join(f"{name}: {count:,}" for name, count in report["formats"].items())
    lines = [f"Format      {formats or 'none'}", *_rows("Rows", report)]
    if "val_dataset" in report:
        lines += _rows("Validation", report["val_dataset"])
    if tokens := report["tokens"]:
        learned = f"{report['label_tokens']:,} of them learned ({report['label_tokens'] / tokens:.0%})"
        lines.append(f"Tokens      {tokens:,} in {report['examples']:,} examples, {learned}")
    lines += ["", f"Lengths (the longest is {report['longest']:,}, and max_length is {report['max_length']:,})"]
    bars = {f"up to {min(limit, report['max_length']):,}": count for limit, count in report["lengths"].items()}
    bars["too long"] = report["rejected"].get("too long", 0)
    for name, count in bars.items():
        lines.append(f"{name:>15} {count:>9,} {'#' * -(-_BAR * count // max(1, *bars.values()))}".rstrip())
    out.print(printable("\n".join(lines)))

    coloured = out.color_system is not None and not out.no_color
    for row in rows:
        legend = "green is learned" if coloured else "[[this]] is learned"
        out.print(printable(f"\n{row.origin.source}, line {LineNumbers()(row.origin)} ({legend})"), style="bold")
        out.print(_marked(row.examples[0], tokenizer, coloured))
    for warning in report["warnings"]:
        out.print(printable(f"warning: {warning}"), style="yellow")


def _rows(title: str, counts: dict[str, Any]) -> list[str]:
    parts = [f"{counts['rows']:,} read", f"{counts['kept']:,} kept", f"{counts['rows'] - counts['kept']:,} rejected"]
    parts += [
        f"{counts[name]:,} of the kept {name.replace('_', ' ')}"
        for name in ("held_out", "truncated")
        if counts.get(name)
    ]
    reasons = [f"{count:>11,} like {counts['first_rejected'][reason]}" for reason, count in counts["rejected"].items()]
    return [f"{title:<11} {', '.join(parts)}", *reasons]


def _marked(example: Sequence, tokenizer: Any, coloured: bool) -> Text:
    text = Text()
    runs = groupby(zip(example.input_ids.tolist(), example.loss_mask.tolist(), strict=True), key=lambda token: token[1])
    for number, (learned, run) in enumerate(runs):
        if number == _LONGEST_EXAMPLE_RUNS:
            return text.append(" ... (the rest is not shown)", style="italic")
        part = printable(tokenizer.decode([token for token, _ in run], clean_up_tokenization_spaces=False))
        half = _LONGEST_RUN // 2
        part = re.sub(rf"^(.{{{half}}}).{{40,}}(.{{{half}}})$", r"\1 ... (shortened) ... \2", part, flags=re.S)
        text.append(f"[[{part}]]" if learned and not coloured else part, style="green" if learned else "dim")
    return text
