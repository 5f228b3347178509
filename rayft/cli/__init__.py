"""The `rayft` command. Heavy imports wait until the arguments are known to be good."""

from __future__ import annotations

import signal
import sys

from rayft.cli.arguments import build_config, settings_help, split_flags, take_options
from rayft.errors import InputError, TrainingError, printable

USAGE = """\
usage: rayft COMMAND [RECIPE.yaml] [--setting value ...]

Fine-tunes a Hugging Face causal language model on Ray.

  train      train, or go on with the run in output_dir
  plan       show what would run, and why; needs no hardware [--json]
  inspect    show what would be learned; needs no weights    [--json] [--dump FILE]
  prepare    tokenize once, to Parquet in output_dir; optional
  export     CHECKPOINT --output_dir DIR [--model BASE] [--trust_remote_code]: write it as a model

Each setting is a flag and a recipe key, spelled with _ or -. Flags beat the recipe.
Booleans take --x, --x true or --x false.
"""
# Each command, and its flags that are no settings.
_OPTIONS: dict[str, dict[str, type]] = {
    "train": {},
    "plan": {"json": bool},
    "inspect": {"json": bool, "dump": str},
    "prepare": {},
    "export": {"output_dir": str, "model": str, "trust_remote_code": bool},
}


def main(argv: list[str] | None = None) -> int:
    if argv is None:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _dispatch(sys.argv[1:] if argv is None else argv)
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


def _dispatch(words: list[str]) -> None:
    if {"-h", "--help"} & set(words):
        print(f"{USAGE}\n{settings_help()}")
        return
    if words == ["--version"]:
        from importlib.metadata import version

        print(f"rayft {version('rayft')}")
        return
    if not words or words[0] not in _OPTIONS:
        problem = f"Unknown command {words[0]!r}" if words else "No command given"
        raise InputError(f"{problem}. Choose from: {', '.join(_OPTIONS)}.")
    command, (leading, flags) = words[0], split_flags(words[1:])
    options = take_options(flags, _OPTIONS[command])
    if command == "export":
        if len(leading) != 1 or flags or not options["output_dir"]:
            raise InputError("Use: rayft export CHECKPOINT --output_dir DIR [--model BASE] [--trust_remote_code]")
        from rayft.cli.export import export

        export(leading[0], **options)
        return
    config = build_config(leading, flags)
    if command == "train":
        from rayft.launch.run import train

        train(config)
    elif command == "plan":
        from rayft.cli.plan import plan

        plan(config, options["json"])
    elif command == "inspect":
        from rayft.cli.inspect import inspect

        inspect(config, options["json"], options["dump"])
    else:
        from rayft.cli.prepare import prepare

        prepare(config)
