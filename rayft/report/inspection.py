"""Prints what `rayft inspect` found."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import groupby
from typing import IO, Any, NamedTuple

from rich.text import Text

from rayft.data.examples import ImageFile, Sequence
from rayft.data.lines import LineNumbers
from rayft.data.rows import TOO_LONG, Row
from rayft.errors import printable
from rayft.report.console import plain_console

_BAR_WIDTH = 40
# A sequence is shown as runs of tokens that are all learned, or all not learned.
_SHOWN_RUNS = 12
# Of a long run, this many characters are shown at each end, if that hides enough to be worth it.
_SHOWN_CHARACTERS = 300
_MIN_HIDDEN_CHARACTERS = 40


def show_inspection(
    stream: IO[str], report: dict[str, Any], rows: list[Row], tokenizer: Any, is_preference: bool
) -> None:
    out = plain_console(stream)
    lines = [*summary(report), "", *_length_histogram(report)]
    out.print(printable("\n".join(lines)))

    coloured = out.color_system is not None and not out.no_color
    legend = "green is learned" if coloured else "[[this]] is learned"
    line_of = LineNumbers()
    for row in rows:
        out.print(printable(f"\n{row.origin.source}, line {line_of(row.origin)} ({legend})"), style="bold")
        for example in row.examples if is_preference else row.examples[:1]:
            for index, sequence in enumerate(example.sequences):
                if is_preference:
                    out.print("chosen:" if example.is_good and not index else "rejected:", style="bold")
                out.print(_with_labels_marked(sequence, tokenizer, coloured))
    for warning in report["warnings"]:
        out.print(printable(f"warning: {warning}"), style="yellow")


def summary(report: dict[str, Any]) -> list[str]:
    formats = "; ".join(f"{name}: {count:,}" for name, count in report["formats"].items())
    lines = [f"Format      {formats or 'none'}"]
    lines += _row_counts("Rows", report)
    if "val_dataset" in report:
        lines += _row_counts("Validation", report["val_dataset"])
    tokens = report["tokens"]
    if tokens:
        learned = f"{report['label_tokens']:,} of them learned ({report['label_tokens'] / tokens:.0%})"
        lines.append(f"Tokens      {tokens:,} in {report['examples']:,} examples, {learned}")
    if report["images"]:
        each = report["image_tokens"] / report["images"]
        lines.append(f"Images      {report['images']:,} in those examples, of {each:,.0f} tokens on average")
    return lines


def _row_counts(title: str, counts: dict[str, Any]) -> list[str]:
    rejected = counts["rows"] - counts["kept"]
    parts = [f"{counts['rows']:,} read", f"{counts['kept']:,} kept", f"{rejected:,} rejected"]
    if counts.get("held_out"):
        parts.append(f"{counts['held_out']:,} of the kept held out")
    if counts["duplicates"]:
        parts.append(f"{counts['duplicates']:,} of the kept duplicates")
    if counts.get("shared_with_dataset"):
        parts.append(f"{counts['shared_with_dataset']:,} also in dataset")
    if counts["truncated"]:
        parts.append(f"{counts['truncated']:,} of the kept truncated")
    lines = [f"{title:<11} {', '.join(parts)}"]
    for reason, count in counts["rejected"].items():
        lines.append(f"{count:>11,} like {counts['first_rejected'][reason]}")
    if len(counts["sources"]) > 1:
        lines += [_source_line(name, own) for name, own in counts["sources"].items()]
    return lines


def _source_line(name: str, counts: dict[str, Any]) -> str:
    line = f"{counts['kept']:>11,} kept of {counts['rows']:,} in {name}, {counts['tokens']:,} tokens"
    passes = counts["passes_per_epoch"]
    return line if passes == 1 else f"{line}, seen {passes:.3g} times in an epoch"


def _length_histogram(report: dict[str, Any]) -> list[str]:
    max_length = report["max_length"]
    bars = {f"up to {min(limit, max_length):,}": count for limit, count in report["lengths"].items()}
    bars[TOO_LONG] = report["rejected"].get(TOO_LONG, 0)
    largest = max(1, *bars.values())
    lines = [f"Lengths (the longest is {report['longest']:,}, and max_length is {max_length:,})"]
    for name, count in bars.items():
        bar = "#" * math.ceil(_BAR_WIDTH * count / largest)
        lines.append(f"{name:>15} {count:>9,} {bar}".rstrip())
    return lines


class Run(NamedTuple):
    """Tokens that are all learned, or all not learned, or those of one image."""

    text: str
    is_learned: bool = False
    image: ImageFile | None = None


def runs_of(sequence: Sequence, tokenizer: Any) -> Iterator[Run]:
    # For each token: 0, 1 if it is learned, or 2 + the number of its image.
    kinds = (sequence.loss_mask != 0).astype(int)
    for number, span in enumerate(sequence.images.spans if sequence.images else ()):
        kinds[span.start : span.stop] = 2 + number
    tokens = zip(sequence.input_ids.tolist(), kinds.tolist(), strict=True)
    for number, (kind, run) in enumerate(groupby(tokens, key=lambda token: token[1])):
        if number == _SHOWN_RUNS:
            yield Run(" ... (the rest is not shown)")
            return
        input_ids = [token_id for token_id, _ in run]
        if sequence.images and kind >= 2:
            file = sequence.images.files[kind - 2]
            width, height = file.size
            yield Run(printable(f"({file.name}, {width} x {height}, {len(input_ids):,} tokens)"), image=file)
        else:
            text = tokenizer.decode(input_ids, clean_up_tokenization_spaces=False)
            yield Run(_shortened(printable(text)), is_learned=bool(kind))


def _with_labels_marked(sequence: Sequence, tokenizer: Any, coloured: bool) -> Text:
    text = Text()
    for run in runs_of(sequence, tokenizer):
        part = f"[[{run.text}]]" if run.is_learned and not coloured else run.text
        unlearned_style = "cyan" if run.image else "dim"
        text.append(part, style="green" if run.is_learned else unlearned_style)
    return text


def _shortened(text: str) -> str:
    if len(text) < 2 * _SHOWN_CHARACTERS + _MIN_HIDDEN_CHARACTERS:
        return text
    return f"{text[:_SHOWN_CHARACTERS]} ... (shortened) ... {text[-_SHOWN_CHARACTERS:]}"
