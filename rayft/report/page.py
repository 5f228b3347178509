"""report.html: one page that needs no other file, and runs no script."""

from __future__ import annotations

import base64
from datetime import timedelta
from importlib.resources import files
from itertools import cycle
from posixpath import basename
from typing import Any

import jinja2

from rayft import storage
from rayft.errors import printable
from rayft.report.diagnostics import diagnose
from rayft.report.history import History
from rayft.report.plots import COLOURS, plots


def _figures(run: History) -> dict[str, Any]:
    plan, seconds, last = run.plan, run.seconds(), run.steps[-1] if run.steps else {}
    losses = [line["loss"] for line in run.steps[-10:] if line["loss"] is not None]
    training = seconds["compute"] + seconds["waiting for data"]
    return {
        "Model": basename(str(run.settings["model"])),
        "Workers": f"{plan['num_workers']} x {plan['accelerator']}, {plan['strategy']}, {plan['torch_dtype']}",
        "Steps": f"{last.get('step', 0):,} ({last.get('epoch', 0):.2f} epochs)",
        "Loss, last 10 steps": f"{sum(losses) / len(losses):.4f}" if losses else None,
        "Last validation loss": f"{run.evaluations[-1]['eval_loss']:.4f}" if run.evaluations else None,
        "Tokens/s": f"{run.total('tokens') / training:,.0f}" if training else None,
        "FLOPs utilization": f"{run.total('mfu') / len(run.steps):.0%}" if "mfu" in last else None,
        "Time": str(timedelta(seconds=round(sum(seconds.values())))),
    }


def write_page(runs: list[History], location: str) -> None:
    names = [basename(storage.split_query(run.location)[0].rstrip("/")) for run in runs]
    names = names if len(set(names)) == len(names) else [storage.split_query(run.location)[0] for run in runs]
    coloured = list(zip(runs, cycle(COLOURS)))
    rows: list[dict[str, Any]] = [
        {"name": name, "colour": colour, "run": run, "figures": _figures(run), "findings": diagnose(run)}
        for name, (run, colour) in zip(names, coloured, strict=True)
    ]
    settings = {name: [run.settings.get(name) for run in runs] for each in runs for name in each.settings}
    environment = jinja2.Environment(
        autoescape=True, finalize=lambda value: "" if value is None else printable(str(value))
    )
    page = environment.from_string(files("rayft.report").joinpath("page.html").read_text("utf-8")).render(
        rows=rows,
        columns=[name for name in rows[0]["figures"] if any(row["figures"][name] for row in rows)],
        # As images, in which nothing can act, whatever a label holds.
        plots=[(title, base64.b64encode(svg).decode()) for title, svg in plots(coloured)],
        settings=settings,
        differing={name: values for name, values in settings.items() if any(value != values[0] for value in values)},
    )
    storage.write(location, page.encode())
