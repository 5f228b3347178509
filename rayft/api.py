"""A function for each command but `train`, which is in `run/train.py`. They print progress and warnings to stderr."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

from rayft.config import Config
from rayft.config.grid import Grid, expand_grid
from rayft.errors import InputError
from rayft.plan.choice import Plan
from rayft.recipes import Translation, translate
from rayft.report.console import Console
from rayft.report.logs import captured_output
from rayft.run import evaluate as evaluating
from rayft.run import export as exporting
from rayft.run import plan as planning
from rayft.run import predict as predicting
from rayft.run import report as reporting
from rayft.run.chat import Chat
from rayft.run.export import Exported
from rayft.run.inspect import inspect_data
from rayft.run.predict import Predictions, PredictOptions
from rayft.run.prepare import Prepared, prepare_data
from rayft.run.report import Report
from rayft.run.sweep_files import Sweep

Location = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class Scores:
    """The fields are the keys of `rayft eval --json`."""

    loss: float
    # Under an objective of preferences, the first is of the chosen answers, and the second is None.
    perplexity: float | None
    token_accuracy: float | None
    examples: int
    label_tokens: int
    rows: int
    kept: int
    truncated: int
    # The number of rows by reason, and the first of those rows.
    rejected: dict[str, int]
    rejected_rows: list[dict[str, Any]]
    objective: str = "sft"
    # Rewards and log-probabilities, by their names in metrics.jsonl.
    preferences: dict[str, float] = field(default_factory=dict)
    # By name, if there are several.
    sources: dict[str, dict[str, Any]] = field(default_factory=dict)
    # With the setting metrics: each one's mean and its number of answers, and what was generated.
    metrics: dict[str, float | None] = field(default_factory=dict)
    scored: dict[str, int] = field(default_factory=dict)
    answers: int = 0
    too_long_to_answer: int = 0
    cut_off: int = 0
    samples: list[dict[str, Any]] = field(default_factory=list)
    # With compare_base: the base model's own figures, and the comparison of the loss and of each metric.
    base: dict[str, Any] = field(default_factory=dict)
    comparison: dict[str, dict[str, Any]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Inspection:
    """The fields are the keys of `rayft inspect --json`."""

    rows: int
    kept: int
    truncated: int
    # By reason.
    rejected: dict[str, int]
    first_rejected: dict[str, str]
    duplicates: int
    held_out: int
    formats: dict[str, int]
    examples: int
    tokens: int
    label_tokens: int
    max_length: int
    longest: int
    # The number of examples up to each power of two.
    lengths: dict[int, int]
    sources: dict[str, dict[str, Any]]
    warnings: list[str]
    # In the examples that are trained on. Each use of an image counts.
    images: int = 0
    image_tokens: int = 0
    val_dataset: dict[str, Any] | None = None


@contextmanager
def _console() -> Iterator[Console]:
    with captured_output() as log, closing(Console(log.errors)) as console:
        yield console


def _optional(location: Location | None) -> str | None:
    return None if location is None else os.fspath(location)


def convert(recipe: Location | None = None, *, tool: str | None = None, **flags: Any) -> Translation:
    """Reads a recipe of rayft's or of another tool. `tool` is a value of --from, and `flags` override the recipe."""
    return translate(_optional(recipe), flags, tool, notes=[])


def make_plan(config: Config) -> Plan:
    """What would run, and why. It needs no hardware."""
    with _console():
        return planning.make_plan(config)


def inspect(config: Config, *, dump: Location | None = None, page: Location | None = None) -> Inspection:
    """What would be learned. `dump` is a file for the tokenized examples, and `page` one for a page of rows."""
    with _console() as console:
        inspected = inspect_data(config, console, _optional(dump), _optional(page))
    inspected.check_usable()
    return Inspection(**inspected.report)


def prepare(config: Config) -> Prepared:
    """Tokenizes once, to Parquet in output_dir."""
    with _console() as console:
        return prepare_data(config, console)


def evaluate(config: Config, *, base_model: Location | None = None, compare_base: bool = False) -> Scores:
    """`config.model` may be a run, a checkpoint, an adapter or a model."""
    with _console() as console:
        return Scores(**evaluating.evaluate(config, _optional(base_model), console, compare_base=compare_base))


def predict(
    config: Config,
    output: Location,
    *,
    overwrite: bool = False,
    temperature: float = 0.0,
    top_p: float = 1.0,
    top_k: int = 0,
    devices_per_worker: int | None = None,
    base_model: Location | None = None,
) -> Predictions:
    """Writes the answers of `config.model` to a JSONL file, or resumes that."""
    options = PredictOptions(
        output=os.fspath(output),
        overwrite=overwrite,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        devices_per_worker=devices_per_worker,
        base_model=_optional(base_model),
    )
    with _console() as console:
        return predicting.predict(config, options, console)


def sweep(
    config: Config, grid: Grid, *, stop_poor_trials: bool = False, max_concurrent_trials: int | None = None
) -> Sweep:
    """Trains with each combination of the values in `grid`, such as {"lora_rank": [8, 32]}, or resumes that."""
    # Imported only here, since Ray Tune takes a second.
    from rayft.run import sweep as sweeping

    points = expand_grid(grid, lambda values: config.replace(**values))
    options = sweeping.SweepOptions(stop_poor_trials=stop_poor_trials, max_concurrent_trials=max_concurrent_trials)
    with _console() as console:
        return sweeping.sweep(points, options, console)


def write_report(*runs: Location, output: Location | None = None) -> Report:
    """One page with the plots of these runs."""
    if not runs:
        raise InputError("write_report needs at least one run.")
    return reporting.write_report([os.fspath(run) for run in runs], _optional(output))


def export(
    source: Location,
    output_dir: Location,
    *,
    merge: bool = False,
    torch_dtype: str | None = None,
    base_model: Location | None = None,
    trust_remote_code: bool = False,
) -> Exported:
    """Writes a run or a checkpoint as an adapter or a model."""
    with _console() as console:
        return exporting.export(
            os.fspath(source),
            os.fspath(output_dir),
            console,
            merge=merge,
            torch_dtype=torch_dtype,
            base_model=_optional(base_model),
            trust_remote_code=trust_remote_code,
        )


def chat(source: Location, **options: Any) -> Chat:
    """Loads a model for one conversation. `options` are those of `Chat`, which are the flags of `rayft chat`."""
    with _console() as console:
        console.phase("loading the model")
        return Chat(os.fspath(source), **options)
