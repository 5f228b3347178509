"""The `rayft` command. Heavy imports wait until the arguments are known to be good."""

from __future__ import annotations

import sys

from rayft.cli.arguments import build_config, settings_help, split_flags
from rayft.errors import InputError, TrainingError

USAGE = """\
usage: rayft train [RECIPE.yaml] [--setting value ...]

Fine-tunes a Hugging Face causal language model on Ray.

Each setting is a flag and a recipe key, spelled with _ or -. Flags beat the recipe.
Booleans take --x, --x true or --x false.
"""


def main(argv: list[str] | None = None) -> int:
    try:
        _dispatch(sys.argv[1:] if argv is None else argv)
    except (InputError, TrainingError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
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
    if not words or words[0] != "train":
        problem = f"Unknown command {words[0]!r}" if words else "No command given"
        raise InputError(f"{problem}. Try `rayft train --help`.")
    config = build_config(*split_flags(words[1:]))

    from rayft.launch.run import train

    train(config)
