"""Prints settings.md from the declarations in `Config`. `make docs` runs it."""

from rayft.cli.settings import describe_setting, settings_in
from rayft.config.declaration import Group, OnResume
from rayft.config.lookup import declaration_of, ranges

INTRODUCTION = """\
# Settings

Look up a setting here, or with `rayft train --help`. Each is a recipe key, a flag and a field of `rayft.Config`.
A key or a flag may have `-` in place of `_`. A boolean flag takes `true`, `false` or no value, as in `--packing`.
A command also accepts the settings that it does not use, so one recipe serves all commands.

The last column says whether a run may be [resumed](resuming.md) with another value. "Same content" means that the
files may move, but not change. `make docs` writes this page from the code."""

ON_RESUME = {
    OnResume.MAY_CHANGE: "may change",
    OnResume.NOT_STORED: "may change",
    OnResume.FIXED: "fixed",
    OnResume.SAME_CONTENT: "same content",
}


def table_row(name: str, group: Group) -> str:
    declaration = declaration_of(name)
    # A bar would end the cell.
    meaning = describe_setting(name).replace(" | ", ", ")
    other_commands = [f"`{command}`" for command in declaration.commands if command not in group.commands]
    if other_commands:
        meaning += f"; also for {', '.join(other_commands)}"
    return f"| `{name}` | {meaning} | {ranges().get(name, '')} | {ON_RESUME[declaration.on_resume]} |"


def main() -> None:
    print(INTRODUCTION)
    for group in Group:
        commands = ", ".join(f"`{command}`" for command in group.commands)
        print(f"\n## {group.title}\n\nFor {commands}.\n")
        print("| Setting | Meaning | Range | On resume |\n|---|---|---|---|")
        for name in settings_in(group):
            print(table_row(name, group))


if __name__ == "__main__":
    main()
