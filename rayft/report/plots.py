"""The plots of one or more runs, as SVG."""

from __future__ import annotations

import io
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rayft.errors import printable
from rayft.report.history import History, Line

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_MOST_POINTS = 500
_STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
Runs = list[tuple[History, str]]


def _series(run: History, value: Callable[[Line], float | None], reduce: Any = np.mean) -> tuple[Any, Any]:
    """A long run's steps are averaged in groups."""
    points = np.array([(line["step"], y) for line in run.steps if (y := value(line)) is not None], float)
    groups = np.array_split(points, min(len(points), _MOST_POINTS)) if len(points) else []
    return [group[-1, 0] for group in groups], [reduce(group[:, 1]) for group in groups]


def _curve(value: Callable[[Line], float | None], reduce: Any = np.mean) -> Callable[[Any, Runs], None]:
    def draw(axes: Any, runs: Runs) -> None:
        for run, colour in runs:
            axes.plot(*_series(run, value, reduce), color=colour, linewidth=1.2, marker="." * (len(run.steps) < 30))
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, nbins=6))
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
        axes.grid(alpha=0.25)

    return draw


def _loss(axes: Any, runs: Runs) -> None:
    _curve(lambda line: line["loss"])(axes, runs)
    for run, colour in runs:
        points = [[line[name] for line in run.evaluations] for name in ("step", "eval_loss")]
        axes.plot(*points, "o--", color=colour, markerfacecolor="white", linewidth=1)
    axes.autoscale(axis="y")


def _memory(axes: Any, runs: Runs) -> None:
    _curve(lambda line: line["peak_memory_bytes"] / 2**30, np.max)(axes, runs)
    for run, colour in runs:
        axes.axhline(planned := run.plan["memory_bytes"]["total"] / 2**30, color=colour, linestyle="--", linewidth=1)
        axes.set_ylim(0, max(axes.get_ylim()[1], 1.1 * planned))


def _bars(counts: Callable[[History], dict[Any, float]], unit: str, name: Callable[[Any], str] = str) -> Any:
    def draw(axes: Any, runs: Runs) -> None:
        tables = [counts(run) for run, _ in runs]
        keys = list(dict.fromkeys(key for table in tables for key in table))
        keys = sorted(keys) if all(isinstance(key, int) for key in keys) else keys
        axes.set_position((0.33, 0.17, 0.64, 0.77))
        height = 0.8 / len(runs)
        for number, (table, (_, colour)) in enumerate(zip(tables, runs, strict=True)):
            places = np.arange(len(keys)) - 0.4 + (number + 0.5) * height
            bars = axes.barh(places, [table.get(key, 0) for key in keys], height, color=colour)
            axes.bar_label(bars, fmt="{:,.0f}", padding=2, fontsize=8)
        axes.set_yticks(range(len(keys)), [printable(name(key))[:22] for key in keys])
        axes.set_ylim(max(len(keys), 3) - 0.5, -0.5)
        axes.set_xlabel(unit)
        axes.margins(x=0.15)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, nbins=5))
        if not keys:
            axes.text(0.5, 0.5, "None", ha="center", transform=axes.transAxes)
            axes.set_axis_off()

    return draw


def _lengths(run: History) -> dict[Any, float]:
    counts: Counter[int] = Counter()
    for line in run.steps:
        counts.update({int(length): count for length, count in line.get("lengths", {}).items()})
    return dict(counts)


def _speed(line: Line) -> float:
    """The first step waits for the tokenizers to start."""
    return line["tokens"] / (line["step_seconds"] - line["data_wait_seconds"] * (line["step"] == 1))


_PLOTS = {
    "Loss: training (line) and validation (circles)": _loss,
    "Learning rate": _curve(lambda line: line["learning_rate"]),
    "Gradient norm, before clipping": _curve(lambda line: line["grad_norm"]),
    "Tokens per second": _curve(_speed),
    "Where the time went": _bars(History.seconds, "seconds"),
    "Peak memory in GiB, and the plan (dashed)": _memory,
    "Lengths of the examples": _bars(_lengths, "examples", lambda length: f"up to {length:,}"),
    "Rejected rows": _bars(lambda run: dict(run.rejected.most_common(8)), "rows"),
}


def plots(runs: Runs) -> Iterator[tuple[str, bytes]]:
    for title, draw in _PLOTS.items():
        with matplotlib.rc_context(_STYLE):
            figure, file = Figure(figsize=(4.4, 2.7)), io.BytesIO()
            # Fixed margins spare matplotlib a second drawing of everything.
            draw(figure.add_axes((0.15, 0.17, 0.82, 0.77)), runs)
            figure.savefig(file, format="svg", metadata={"Date": None})
        yield title, file.getvalue()
