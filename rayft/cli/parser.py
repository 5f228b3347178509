"""The argparse parser, with a subcommand for each command.

Each flag collects all the words up to the next flag. They are checked afterwards, so that only the last of a repeated
flag counts, and so that a setting gets the same checks from `Config` as it does in a recipe.
"""

from __future__ import annotations

import argparse
import copy
import difflib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NoReturn

from rayft.cli.commands import BOOLEAN_METAVAR, COMMANDS, Command
from rayft.cli.settings import describe_setting, is_boolean, settings_in, takes_list
from rayft.config.aliases import ALIASES, TRANSLATED, WITHOUT_EFFECT
from rayft.config.declaration import Group
from rayft.config.lookup import declaration_of
from rayft.errors import InputError

# Put before every value, so that argparse does not take `-x` for a flag. No real argument can hold this character.
_VALUE_MARK = "\0"
_HELP_COLUMN = 42
_SETTINGS_EPILOG = """\
Each setting is a flag and a recipe key, spelled with _ or -. Flags override the recipe.
A recipe of LLaMA-Factory, Axolotl or TRL, or the flags of `swift sft`, work as they are.
Booleans take --x, --x true or --x false."""


@dataclass(frozen=True, kw_only=True)
class _Flag:
    name: str
    metavar: str = "X"
    help: str = argparse.SUPPRESS
    # A repeated --dataset adds to the list, since dropping a data set in silence would be worse.
    repeats_add: bool = False


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """argparse would print the usage and exit."""
        raise InputError(message)


class _HelpFormatter(argparse.RawDescriptionHelpFormatter):
    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=_HELP_COLUMN)

    def add_argument(self, action: argparse.Action) -> None:
        """Shows a flag's metavar as it is. argparse would show every flag as `--x [X ...]`."""
        shown = copy.copy(action)
        shown.nargs = None
        super().add_argument(shown)


def help_text(command: str) -> str:
    """The help of a command. For any other word, the list of commands."""
    parser, subparsers = _build_parsers()
    return subparsers.get(command, parser).format_help()


def parse_flags(command: str, words: list[str]) -> tuple[list[str], dict[str, list[str]]]:
    """Returns the words before the first flag, and the values of each flag that was given."""
    if command not in COMMANDS:
        hint = _did_you_mean(command, COMMANDS)
        raise InputError(f"Unknown command {command!r}. {hint}Choose from: {', '.join(COMMANDS)}.")
    parser, subparsers = _build_parsers()
    normalized = list(_normalize(words))
    _, unknown = parser.parse_known_args([command, *normalized])
    names = dict.fromkeys(word.removeprefix("--") for word in unknown if word.startswith("--"))
    if names and not COMMANDS[command].takes_settings:
        _refuse_flag(command, next(iter(names)))
    # They may be another tool's. If not, they are reported together with all other problems.
    _add_group(subparsers[command], "Further flags", [_Flag(name=name) for name in names])
    namespace = parser.parse_args([command, *normalized])
    flags = vars(namespace)
    positionals = flags.pop("positionals")
    return positionals, flags


def usage_hint(command: str) -> str:
    return f"Use: rayft {command} {COMMANDS[command].usage}"


def _normalize(words: list[str]) -> Iterator[str]:
    """Spells each flag with underscores, splits `--x=v` in two, and marks each value."""
    for word in words:
        if not word.startswith("--"):
            yield _VALUE_MARK + word
            continue
        flag, equals, value = word.partition("=")
        name = flag.removeprefix("--").replace("-", "_")
        if not name.isidentifier():
            raise InputError(f"{flag!r} is not a flag. Give a value that begins with two dashes as --name=VALUE.")
        yield f"--{name}"
        if equals:
            yield _VALUE_MARK + value


def _unmark(word: str) -> str:
    return word.removeprefix(_VALUE_MARK)


def _refuse_flag(command: str, name: str) -> NoReturn:
    hint = _did_you_mean(f"--{name}", [f"--{option.name}" for option in COMMANDS[command].options])
    raise InputError(f"{command} has no --{name}. {hint}{usage_hint(command)}")


def _did_you_mean(word: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(word, known, n=1)
    return f"Did you mean {nearest[0]}? " if nearest else ""


def _build_parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """The parser of `rayft`, and that of each command."""
    parser = _Parser(
        prog="rayft",
        usage="rayft COMMAND [RECIPE.yaml] [--setting value ...]",
        description="Fine-tunes a Hugging Face causal language model on Ray.",
        epilog="`rayft COMMAND --help` lists what a command takes. `rayft --version` prints the version.",
        formatter_class=_HelpFormatter,
        add_help=False,
        allow_abbrev=False,
    )
    commands = parser.add_subparsers(title="Commands", metavar="rayft COMMAND", prog="rayft")
    subparsers: dict[str, argparse.ArgumentParser] = {}
    for name, command in COMMANDS.items():
        subparser = commands.add_parser(
            name,
            help=command.summary,
            usage=f"rayft {name} {command.usage}",
            description=command.summary,
            epilog=_SETTINGS_EPILOG if command.takes_settings else None,
            formatter_class=_HelpFormatter,
            add_help=False,
            allow_abbrev=False,
        )
        subparser.add_argument("positionals", nargs="*", type=_unmark, help=argparse.SUPPRESS)
        _add_options(subparser, command)
        if command.takes_settings:
            _add_settings(subparser, name)
        subparsers[name] = subparser
    return parser, subparsers


def _add_options(parser: argparse.ArgumentParser, command: Command) -> None:
    flags = [
        _Flag(name=option.name, metavar=option.metavar, help=option.help, repeats_add=option.repeats_add)
        for option in command.options
    ]
    flags += [_Flag(name=option.alias) for option in command.options if option.alias]
    _add_group(parser, "Options", flags)


def _add_settings(parser: argparse.ArgumentParser, command: str) -> None:
    """Every command accepts every setting, so that one set of flags serves all. Help lists those that it uses."""
    for group in Group:
        flags = [_setting_flag(name, command) for name in settings_in(group)]
        _add_group(parser, group.title, flags)
    other_tools = [_Flag(name=name, repeats_add=takes_list(name)) for name in (*ALIASES, *TRANSLATED, *WITHOUT_EFFECT)]
    _add_group(parser, "Flags of other tools", other_tools)


def _setting_flag(name: str, command: str) -> _Flag:
    # A sweep's trials are runs.
    declared_as = "train" if command == "sweep" else command
    if declared_as not in declaration_of(name).commands:
        return _Flag(name=name, repeats_add=takes_list(name))
    metavar = "X"
    if is_boolean(name):
        metavar = BOOLEAN_METAVAR
    elif takes_list(name):
        metavar = "X [X ...]"
    # argparse formats help with the % operator.
    description = describe_setting(name).replace("%", "%%")
    return _Flag(name=name, metavar=metavar, help=description, repeats_add=takes_list(name))


def _add_group(parser: argparse.ArgumentParser, title: str, flags: list[_Flag]) -> None:
    """Help leaves out a group whose flags are all hidden."""
    group = parser.add_argument_group(title)
    for flag in flags:
        group.add_argument(
            f"--{flag.name}",
            action="extend" if flag.repeats_add else "store",
            nargs="*",
            type=_unmark,
            default=argparse.SUPPRESS,
            metavar=flag.metavar,
            help=flag.help,
        )
