"""The commands, and their options: the flags that are not settings of `Config`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rayft.config.options import check_option
from rayft.config.template_kwargs import parse_template_kwargs
from rayft.errors import InputError

BOOLEAN_METAVAR = "[true|false]"


def one_value(name: str, values: list[str]) -> str:
    if not values:
        raise InputError(f"--{name} needs a value.")
    if len(values) > 1:
        raise InputError(f"--{name} takes one value, and got {len(values)}. Quote spaces; a recipe goes first.")
    return values[0]


def _values(name: str, values: list[str]) -> list[str]:
    if not values:
        raise InputError(f"--{name} needs a value.")
    return values


def _boolean(name: str, values: list[str]) -> bool:
    if values not in ([], ["true"], ["false"]):
        raise InputError(f"--{name} takes true, false or nothing. A recipe or a folder goes before the flags.")
    return values != ["false"]


def _template_kwargs(name: str, values: list[str]) -> dict[str, Any]:
    try:
        return parse_template_kwargs(one_value(name, values))
    except ValueError as error:
        raise InputError(f"--{name}: {error}.") from None


def _number(name: str, values: list[str]) -> Any:
    return check_option(name, one_value(name, values))


def _grid(name: str, entries: list[str]) -> dict[str, list[str]]:
    grid = {}
    for entry in entries:
        key, _, text = entry.partition("=")
        key = key.replace("-", "_")
        values = [value.strip() for value in text.split(",")]
        if not key.isidentifier() or not all(values):
            raise InputError(
                f"--{name} takes SETTING=VALUE,VALUE without spaces, as in lora_rank=8,32 (got {entry!r})."
            )
        if key in grid:
            raise InputError(f"--{name} has {key} twice. Give all of its values together, as in {key}=A,B.")
        grid[key] = values
    return grid


@dataclass(frozen=True, kw_only=True)
class Option:
    name: str
    metavar: str
    help: str
    # Turns the flag's name and the words after it into the option's value.
    convert: Callable[[str, list[str]], Any] = one_value
    default: Any = None
    required: bool = False
    # Another name for the flag. It wins if both are given.
    alias: str | None = None
    # Whether a repeated flag adds its values.
    repeats_add: bool = False


def _switch(name: str, description: str) -> Option:
    return Option(name=name, metavar=BOOLEAN_METAVAR, help=description, convert=_boolean, default=False)


@dataclass(frozen=True, kw_only=True)
class Command:
    summary: str
    usage: str = "[RECIPE.yaml] [--setting value ...]"
    options: tuple[Option, ...] = ()
    # A command takes either a recipe and settings, or folders.
    takes_settings: bool = True
    takes_many_folders: bool = False


_JSON = _switch("json", "print the result as JSON")
_FROM = Option(
    name="from",
    metavar="TOOL",
    help="llamafactory | axolotl | trl | swift | rayft: whose settings these are (default: found from the keys)",
)
_TRUST_REMOTE_CODE = _switch("trust_remote_code", "run the Python code that comes with the model")
_TEMPERATURE_HELP = "sample at this temperature (default: greedy decoding)"
_BASE_MODEL_HELP = "the model that was fine-tuned, if it has moved"
_BASE_MODEL = Option(name="base_model", metavar="DIR", help=_BASE_MODEL_HELP)

COMMANDS = {
    "train": Command(summary="train, or resume the run in output_dir", options=(_FROM,)),
    "plan": Command(summary="show what would run, and why; needs no hardware", options=(_JSON, _FROM)),
    "inspect": Command(
        summary="show what would be learned; needs no weights",
        options=(
            _JSON,
            _FROM,
            Option(name="dump", metavar="FILE", help="write the tokenized examples to this file"),
            Option(name="page", metavar="FILE.html", help="write a page of the first rows, with their images"),
        ),
    ),
    "prepare": Command(summary="tokenize once, to Parquet in output_dir; optional", options=(_FROM,)),
    "eval": Command(
        summary="loss, perplexity, accuracy and --metrics of --model on --dataset",
        options=(_JSON, _FROM, _BASE_MODEL, _switch("compare_base", "also evaluate its base model, and compare")),
    ),
    "predict": Command(
        summary="write the answers of --model to the rows of --dataset, or resume that",
        usage="[RECIPE.yaml] --model MODEL --dataset DATA --output FILE.jsonl [--setting value ...]",
        options=(
            Option(name="output", metavar="FILE.jsonl", help="the file to write (required)", required=True),
            _switch("overwrite", "replace earlier predictions in that file"),
            Option(name="temperature", metavar="T", help=_TEMPERATURE_HELP, convert=_number, default=0.0),
            Option(
                name="top_p",
                metavar="P",
                help="sample only from the likeliest tokens that have this probability together",
                convert=_number,
                default=1.0,
            ),
            Option(name="top_k", metavar="K", help="sample only from this many tokens", convert=_number, default=0),
            Option(
                name="devices_per_worker",
                metavar="N",
                help="devices that one copy of the model is spread over (default: as few as it needs)",
                convert=_number,
            ),
            _JSON,
            _FROM,
            _BASE_MODEL,
        ),
    ),
    "sweep": Command(
        summary="train with each combination of some settings, and name the best",
        usage="[RECIPE.yaml] --grid SETTING=A,B [SETTING=A,B ...] [--setting value ...]",
        options=(
            Option(
                name="grid",
                metavar="SETTING=A,B ...",
                help="the values to try; + joins the items of a list (required)",
                convert=_grid,
                required=True,
                repeats_add=True,
            ),
            _switch("stop_poor_trials", "stop a trial that is in the worse half at evaluation 1, 2, 4, 8 and so on"),
            Option(
                name="max_concurrent_trials",
                metavar="N",
                help="trials at a time (default: as many as the cluster has room for, up to 8)",
                convert=_number,
            ),
            _JSON,
            _FROM,
        ),
    ),
    "convert": Command(summary="print another tool's recipe or flags as a recipe of rayft's", options=(_FROM,)),
    "report": Command(
        summary="plot runs, finished or not, and list their problems",
        usage="DIR [DIR ...] [--output FILE.html]",
        options=(
            Option(
                name="output",
                metavar="FILE.html",
                help="the page to write (default: report.html in the run, or comparison.html for several runs)",
            ),
        ),
        takes_settings=False,
        takes_many_folders=True,
    ),
    "export": Command(
        summary="write a run or a checkpoint as an adapter or a model",
        usage="SOURCE --output_dir DIR [--merge] [--torch_dtype TYPE]",
        options=(
            Option(name="output_dir", metavar="DIR", help="a new or empty folder (required)", required=True),
            _switch("merge", "merge the adapter into its base model"),
            Option(name="torch_dtype", metavar="TYPE", help="precision of the weights (default: that of training)"),
            Option(name="base_model", metavar="DIR", help=_BASE_MODEL_HELP, alias="model"),
            _TRUST_REMOTE_CODE,
        ),
        takes_settings=False,
    ),
    "chat": Command(
        summary="talk to a run, a checkpoint, an adapter or a model",
        usage="SOURCE [--prompt TEXT] [--image FILE] [--system TEXT] [--tools FILE] [--temperature T]",
        options=(
            Option(name="prompt", metavar="TEXT", help="answer this and exit (default: read a message from each line)"),
            Option(
                name="image",
                metavar="FILE ...",
                help="images for the first message; later, a line /image FILE adds one",
                convert=_values,
                repeats_add=True,
            ),
            _switch("fetch_image_urls", "download images that are given as http or https addresses"),
            Option(name="system", metavar="TEXT", help="system prompt (default: that of training)"),
            Option(name="tools", metavar="FILE", help="the tools' JSON schemas, in a file or as text"),
            Option(
                name="chat_template_kwargs",
                metavar="JSON",
                help="variables for the chat template, over those of training",
                convert=_template_kwargs,
            ),
            Option(
                name="enable_thinking",
                metavar=BOOLEAN_METAVAR,
                help="turn the chat template's thinking on or off (default: as in training)",
                convert=_boolean,
            ),
            Option(
                name="max_new_tokens",
                metavar="N",
                help="most tokens in an answer (default: 512)",
                convert=_number,
            ),
            Option(
                name="temperature",
                metavar="T",
                help=_TEMPERATURE_HELP,
                convert=_number,
            ),
            _BASE_MODEL,
            _TRUST_REMOTE_CODE,
        ),
        takes_settings=False,
    ),
}
