"""The `rayft` command. Heavy imports wait until the arguments are known to be good."""

from __future__ import annotations

import signal
import sys
from contextlib import ExitStack
from typing import Any

from rayft.cli.arguments import build_config, settings_help, split_flags, take_options
from rayft.config import Config
from rayft.errors import InputError, TrainingError, printable

USAGE = """\
usage: rayft COMMAND [RECIPE.yaml] [--setting value ...]

Fine-tunes a Hugging Face causal language model on Ray.

  train      train, or go on with the run in output_dir
  plan       show what would run, and why; needs no hardware [--json]
  inspect    show what would be learned; needs no weights    [--json] [--dump FILE]
  prepare    tokenize once, to Parquet in output_dir; optional
  eval       loss, perplexity and accuracy of --model on --dataset [--json] [--base_model DIR]

  report     DIR [DIR ...] [--output FILE.html]
             plot runs, live or not, and say what to mend
  export     SOURCE --output_dir DIR [--merge] [--torch_dtype TYPE]
             write a run or a checkpoint as an adapter or a model
  chat       SOURCE [--prompt TEXT] [--system TEXT] [--max_new_tokens N] [--temperature T]
             talk to the result. Both also take --base_model DIR and --trust_remote_code

Each setting is a flag and a recipe key, spelled with _ or -. Flags beat the recipe.
Booleans take --x, --x true or --x false.
"""
_WITHOUT_SETTINGS = ("report", "export", "chat")
_SOURCE = {"base_model": str, "trust_remote_code": bool}
# Each command, and its flags that are no settings.
_OPTIONS: dict[str, dict[str, type]] = {
    "train": {},
    "plan": {"json": bool},
    "inspect": {"json": bool, "dump": str},
    "prepare": {},
    "eval": {"json": bool, "base_model": str},
    "report": {"output": str},
    "export": {"output_dir": str, "merge": bool, "torch_dtype": str, **_SOURCE},
    "chat": {"prompt": str, "system": str, "max_new_tokens": int, "temperature": float, **_SOURCE},
}


def main(argv: list[str] | None = None) -> int:
    if argv is None:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _dispatch(sys.argv[1:] if argv is None else argv, owns_process=argv is None)
    except (InputError, TrainingError) as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt as interrupt:
        print(f"Interrupted.{interrupt}", file=sys.stderr)
        return 1
    except SystemExit:  # Ray's own handler of SIGTERM.
        print("Interrupted.", file=sys.stderr)
        return 1
    return 0


def _dispatch(words: list[str], owns_process: bool) -> None:
    if {"-h", "--help"} & set(words):
        print(USAGE if words[0] in _WITHOUT_SETTINGS else f"{USAGE}\n{settings_help()}")
        return
    if words == ["--version"]:
        from importlib.metadata import version

        print(f"rayft {version('rayft')}")
        return
    if not words or words[0] not in _OPTIONS:
        problem = f"Unknown command {words[0]!r}" if words else "No command given"
        raise InputError(f"{problem}. Choose from: {', '.join(_OPTIONS)}.")
    command, (leading, flags) = words[0], split_flags(words[1:])
    if command == "export" and "model" in flags:
        flags["base_model"] = flags.pop("model")
    options = take_options(flags, _OPTIONS[command])
    if command in _WITHOUT_SETTINGS:
        _use_result(command, leading, flags, options)
        return
    config = build_config(leading, flags)
    if command == "eval" and "dataset" in flags and not flags.keys() & {"val_dataset", "split_dataset_ratio"}:
        # The data that is named is meant, and not a recipe's validation part.
        config = config.replace(val_dataset=[], split_dataset_ratio=0.0)
    with ExitStack() as stack:
        if owns_process and command in ("train", "eval"):
            from rayft.cluster.head_start import head_start

            stack.enter_context(head_start(config))
        _use_settings(command, config, options)


def _use_settings(command: str, config: Config, options: dict[str, Any]) -> None:
    if command == "train":
        from rayft.run.train import train

        train(config)
    elif command == "plan":
        from rayft.cli.plan import plan

        plan(config, options["json"])
    elif command == "inspect":
        from rayft.cli.inspect import inspect

        inspect(config, options["json"], options["dump"])
    elif command == "eval":
        from rayft.cli.evaluate import evaluate

        evaluate(config, options["json"], options["base_model"])
    else:
        from rayft.cli.prepare import prepare

        prepare(config)


def _use_result(command: str, sources: list[str], unknown: dict[str, list[str]], options: dict[str, Any]) -> None:
    """These commands take folders, and no settings."""
    lacks_output = command == "export" and not options["output_dir"]
    if unknown or lacks_output or not sources or (len(sources) > 1 and command != "report"):
        form = next(line for line in USAGE.splitlines() if line.startswith(f"  {command} "))
        problem = f"{command} has no --{next(iter(unknown))}. " if unknown else ""
        raise InputError(f"{problem}Use: rayft {' '.join(form.split())}")
    if command == "report":
        from rayft.cli.report import report

        report(sources, **options)
    elif command == "export":
        from rayft.cli.export import export

        export(sources[0], **options)
    else:
        from rayft.cli.chat import chat

        chat(sources[0], **options)
