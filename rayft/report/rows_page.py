"""The page of `rayft inspect --page`: rows as the model gets them, with thumbnails of their images."""

from __future__ import annotations

from functools import cache
from importlib.resources import files
from typing import Any

import jinja2

from rayft import storage
from rayft.data.images.files import thumbnail_of
from rayft.data.lines import LineNumbers
from rayft.data.rows import Row
from rayft.errors import InputError, first_line, printable
from rayft.ownership import is_rows_page, refuse_others_file
from rayft.report.inspection import runs_of, summary

PAGE_ROWS = 50


def check_page_location(location: str) -> None:
    try:
        is_in_the_way = storage.exists(location) and not is_rows_page(location)
    except OSError as error:
        raise InputError(f"Cannot write {location}: {first_line(error)}\nChoose another file with --page.") from None
    if is_in_the_way:
        refuse_others_file(location, "--page")


def write_rows_page(
    location: str, report: dict[str, Any], rows: list[Row], tokenizer: Any, line_of: LineNumbers
) -> None:
    sections = []
    for row in rows:
        sequences = [sequence for example in row.examples for sequence in example.sequences]
        heading = printable(f"{row.origin.source}, line {line_of(row.origin)}")
        sections.append((heading, [list(runs_of(sequence, tokenizer)) for sequence in sequences]))
    source = files("rayft.report").joinpath("rows_page.html").read_text("utf-8")
    template = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(source)
    lines = printable("\n".join([*summary(report), *report["warnings"]]))
    page = template.render(summary=lines, sections=sections, thumbnail=cache(thumbnail_of))
    try:
        storage.write(location, page.encode())
    except OSError as error:
        raise InputError(f"Cannot write {location}: {first_line(error)}\nChoose another file with --page.") from None
