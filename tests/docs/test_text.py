"""The manual's links lead somewhere, and rayft accepts its commands, recipes, rows and flags."""

import json
import re
from urllib.parse import unquote, urlsplit

import pytest
import yaml

from docs import manual, workspace
from rayft import Config
from rayft.cli.arguments import parse_arguments
from rayft.cli.commands import COMMANDS
from rayft.recipes import TOOLS

# Flags that the prose names as another program's.
OTHER_PROGRAMS = {
    "ray": ["--working-dir", "--runtime-env", "--follow", "--head", "--block"],
    "helm": ["--set"],
    "hf": ["--repo-type"],
    "vllm": ["--default-chat-template-kwargs", "--max-lora-rank", "--enable-mixed-moe-lora-format", "--lora-modules"],
}
FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*")


def name_of(flag):
    return flag.removeprefix("--").replace("-", "_")


def flags_of(command):
    names = {"help", *(option.name for option in command.options)}
    if command.takes_settings:
        names |= Config.model_fields.keys()
    return names


def blocks_in(language):
    return [block for page in manual.PAGES for block in manual.blocks(page) if block.language == language]


def leads_somewhere(page, link):
    parts = urlsplit(link)
    target = (page.parent / unquote(parts.path)).resolve() if parts.path else page
    if not target.exists():
        return False
    return not parts.fragment or parts.fragment in manual.anchors(target)


def test_every_relative_link_leads_somewhere():
    links = [(page, link) for page in manual.PAGES for link in manual.links(page) if not urlsplit(link).scheme]
    assert links
    assert [f"{page.name}: {link}" for page, link in links if not leads_somewhere(page, link)] == []


@pytest.mark.parametrize("link", ["docs/absent.md", "docs/data.md#absent", "#absent"])
def test_a_broken_link_is_found(link):
    assert not leads_somewhere(manual.README, link)


def test_the_readme_links_to_every_page():
    pages = {f"docs/{page.name}" for page in manual.PAGES if page != manual.README}
    assert pages - set(manual.links(manual.README)) == set()


def test_every_code_block_has_a_language_that_the_tests_read():
    """Otherwise a command could hide from them. A block without one is a formula, a diagram or output."""
    languages = {block.language for page in manual.PAGES for block in manual.blocks(page)}
    assert languages <= {"sh", "yaml", "json", "python", ""}
    assert [block.text for block in blocks_in("") if re.search(r"^(\$ )?rayft ", block.text, re.MULTILINE)] == []


def rayft_lines():
    lines = [line for page in manual.PAGES for line in manual.shell_lines(page)]
    return [line for line in lines if re.match(r"([A-Z_]+=\S+ )*rayft |ray job submit ", line)]


@pytest.mark.parametrize("line", rayft_lines(), ids=str)
def test_the_parser_accepts_the_command(line, inputs, monkeypatch):
    command = manual.split_command(line)
    words = command.words
    monkeypatch.chdir(inputs)
    if words[0] == "ray":
        monkeypatch.chdir(words[words.index("--working-dir") + 1])
        words = words[words.index("--") + 1 :]
    for name, value in command.variables.items():
        monkeypatch.setenv(name, value)
    assert words[0] == "rayft"
    invocation = parse_arguments(words[1:])
    assert invocation.folders or isinstance(invocation.config, Config)


@pytest.mark.parametrize("block", blocks_in("yaml"), ids=lambda block: block.file_name)
def test_the_recipe_is_valid(block):
    settings = yaml.safe_load(block.text)
    assert Config(**settings).model == settings["model"]


@pytest.mark.parametrize("row", [line for block in blocks_in("json") for line in block.text.splitlines()])
def test_the_row_can_be_trained_on(row, folder, command):
    (folder / "row.jsonl").write_text(row + "\n")
    columns = json.loads(row)
    model = workspace.VISION_MODEL if "images" in columns else workspace.MODEL
    objective = "dpo" if "chosen" in columns else "sft"
    report = json.loads(command("inspect", "--json", model=model, dataset="row.jsonl", objective=objective))
    assert report["kept"] == 1


def test_a_command_in_the_prose_has_the_flags_that_it_is_given():
    spans = [span for page in manual.PAGES for span in manual.code_spans(page) if re.match(r"rayft [a-z]", span)]
    assert spans
    for span in spans:
        name = span.split()[1]
        assert name in COMMANDS, span
        assert {name_of(flag) for flag in FLAG.findall(span)} <= flags_of(COMMANDS[name]), span


def flags_of_scripts():
    """Those of the benchmarks, and of `make test-models`."""
    scripts = [*(manual.ROOT / "benchmarks").glob("*.py"), manual.ROOT / "tests/architectures/sweep.py"]
    source = "".join(path.read_text() for path in scripts)
    return {name_of(flag) for flag in re.findall(r'add_argument\(\s*"(--[\w-]+)"', source)}


def test_every_flag_in_the_prose_exists():
    everywhere = {name for command in COMMANDS.values() for name in flags_of(command)}
    everywhere |= {name_of(flag) for flags in OTHER_PROGRAMS.values() for flag in flags}
    on_one_page = {
        "other-tools.md": {name for tool in TOOLS.values() for name in tool.rules},
        "performance.md": flags_of_scripts(),
        "models.md": flags_of_scripts(),
    }
    unknown = []
    for page in manual.PAGES:
        known = everywhere | on_one_page.get(page.name, set())
        flags = FLAG.findall(" ".join(manual.code_spans(page)))
        unknown += [f"{page.name}: {flag}" for flag in flags if name_of(flag) not in known]
    assert unknown == []


def test_every_make_target_exists():
    targets = set(re.findall(r"^([\w-]+):", (manual.ROOT / "Makefile").read_text(), re.MULTILINE))
    texts = [text for page in manual.PAGES for text in [*manual.code_spans(page), *manual.shell_lines(page)]]
    named = {text.split()[1] for text in texts if text.startswith("make ")}
    assert {"quickstart", "test"} <= named <= targets
