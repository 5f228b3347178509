"""report.html: one page that needs no other file, and runs no script."""

from __future__ import annotations

import base64
from dataclasses import dataclass
from datetime import timedelta
from importlib.resources import files
from posixpath import basename
from typing import Any

import jinja2

from rayft import storage
from rayft.data.images.decoding import THUMBNAIL_BEGINNING
from rayft.errors import printable
from rayft.ownership import is_report, refuse_others_file
from rayft.report.diagnostics import all_problems
from rayft.report.history import History, Line, task_metrics
from rayft.report.plots import draw_plots, run_color

_AVERAGED_STEPS = 10


@dataclass(frozen=True, kw_only=True)
class _Answers:
    """A table of generated answers."""

    headings: list[str]
    rows: list[list[str]]
    # For each row, as data URLs.
    thumbnails: list[list[str]]


@dataclass(frozen=True, kw_only=True)
class _Row:
    """A run, as page.html shows it."""

    name: str
    color: str
    run: History
    # The text under each heading of the first table, or None if the run has none.
    summary: dict[str, str | None]
    problems: list[str]
    answers: _Answers | None


def write_page(runs: list[History], location: str) -> None:
    names = _run_names(runs)
    rows = [
        _Row(
            name=names[index],
            color=run_color(index),
            run=run,
            summary=_summary(run),
            problems=all_problems(run),
            answers=_answers(run),
        )
        for index, run in enumerate(runs)
    ]
    headings = dict.fromkeys(heading for row in rows for heading in row.summary)
    columns = [heading for heading in headings if any(row.summary.get(heading) for row in rows)]
    # The plots are embedded as images, in which nothing can run, whatever a label holds.
    plots = {title: base64.b64encode(svg).decode() for title, svg in draw_plots(runs).items()}
    settings = _settings_table(runs)
    differing = {name: values for name, values in settings.items() if any(value != values[0] for value in values)}
    page = _template().render(rows=rows, columns=columns, plots=plots, settings=settings, differing=differing)
    if storage.exists(location) and not is_report(location):
        refuse_others_file(location, "--output")
    storage.write(location, page.encode())


def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, finalize=_as_text)
    return environment.from_string(files("rayft.report").joinpath("page.html").read_text("utf-8"))


def _as_text(value: Any) -> str:
    return "" if value is None else printable(str(value))


def _run_names(runs: list[History]) -> list[str]:
    """The names of the runs' folders, or their whole paths if two names are the same."""
    paths = [storage.split_query(run.location)[0] for run in runs]
    names = [storage.basename(path) for path in paths]
    return names if len(set(names)) == len(names) else paths


def _settings_table(runs: list[History]) -> dict[str, list[Any]]:
    """For each setting that any run has, its value in every run."""
    names = [name for run in runs for name in run.settings]
    return {name: [run.settings.get(name) for run in runs] for name in names}


def _answers(run: History) -> _Answers | None:
    """Those of the result, beside those from before the first step if they are to the same questions."""
    first = run.evaluations[0] if run.evaluations and not run.evaluations[0]["step"] else None
    lines = [line for line in (first, run.result_evaluation()) if line and "eval_samples" in line]
    if not lines:
        return None

    def questions(line: Line) -> list[list[str]]:
        return [[sample["question"], sample["reference"]] for sample in line["eval_samples"]]

    lines = [line for line in lines if questions(line) == questions(lines[-1])]
    rows = [
        [*question, *(line["eval_samples"][index]["prediction"] for line in lines)]
        for index, question in enumerate(questions(lines[-1]))
    ]
    models = [f"Tuned (step {line['step']:,})" if line["step"] else "Base (step 0)" for line in lines]
    thumbnails = [
        [url for url in sample.get("thumbnails", ()) if url.startswith(THUMBNAIL_BEGINNING)]
        for sample in lines[-1]["eval_samples"]
    ]
    return _Answers(headings=["Last message", "Reference", *models], rows=rows, thumbnails=thumbnails)


def _summary(run: History) -> dict[str, str | None]:
    plan = run.plan
    last_step = run.steps[-1] if run.steps else {}
    losses = [line["loss"] for line in run.steps[-_AVERAGED_STEPS:] if line["loss"] is not None]
    breakdown = run.time_breakdown()
    training_seconds = breakdown.compute + breakdown.data_wait
    return {
        "Model": basename(str(run.settings["model"])),
        "Workers": f"{plan['num_workers']} x {plan['accelerator']}, {plan['strategy']}, {plan['torch_dtype']}",
        "Steps": f"{last_step.get('step', 0):,} ({last_step.get('epoch', 0):.2f} epochs)",
        f"Loss, last {_AVERAGED_STEPS} steps": f"{sum(losses) / len(losses):.4f}" if losses else None,
        "Last validation loss": f"{run.evaluations[-1]['eval_loss']:.4f}" if run.evaluations else None,
        **{name: f"{value:.4f}" for name, value in task_metrics(run.result_evaluation() or {}).items()},
        "Tokens/s": f"{run.total('tokens') / training_seconds:,.0f}" if training_seconds else None,
        "FLOPs utilization": f"{run.total('mfu') / len(run.steps):.0%}" if "mfu" in last_step else None,
        "Time": str(timedelta(seconds=round(breakdown.total))),
    }
