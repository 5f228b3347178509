"""Reads the manual: its headings, links, code blocks and commands."""

import re
import shlex
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]

_COMMENT = re.compile(r"(^|\s)#.*")
_VARIABLE = re.compile(r"[A-Z_]+=.*")
_FILE_NAME = re.compile(r"# ([\w-]+\.\w+)\n")


@dataclass(frozen=True)
class Block:
    language: str
    text: str

    @property
    def file_name(self):
        """A block that the reader must save has its name in a first comment."""
        match = _FILE_NAME.match(self.text)
        return match[1] if match else None

    @property
    def lines(self):
        """The commands of a shell block, each on one line and without its comment."""
        if self.language != "sh":
            return []
        lines = self.text.replace("\\\n", " ").splitlines()
        commands = [" ".join(_COMMENT.sub("", line).split()) for line in lines]
        return [command for command in commands if command]


@dataclass(frozen=True, kw_only=True)
class Command:
    words: list[str]
    variables: dict[str, str]
    # The file after `>`.
    output_file: str | None


def split_command(line):
    words = shlex.split(line)
    variables = {}
    while words and _VARIABLE.fullmatch(words[0]):
        name, _, value = words.pop(0).partition("=")
        variables[name] = value
    output_file = None
    if words[-2:-1] == [">"]:
        output_file = words[-1]
        words = words[:-2]
    return Command(words=words, variables=variables, output_file=output_file)


def page_named(name):
    [page] = [page for page in PAGES if page.name == name]
    return page


@cache
def _tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def _inline(page):
    return [child for token in _tokens(page) for child in token.children or ()]


def blocks(page):
    return [Block(token.info, token.content) for token in _tokens(page) if token.type in ("fence", "code_block")]


def shell_lines(page):
    return [line for block in blocks(page) for line in block.lines]


def code_spans(page):
    return [token.content for token in _inline(page) if token.type == "code_inline"]


def links(page):
    targets = [token.attrGet("href") or token.attrGet("src") for token in _inline(page)]
    return [target for target in targets if target]


def anchors(page):
    """As GitHub makes them. A repeated heading gets a number."""
    found = []
    tokens = _tokens(page)
    for index, token in enumerate(tokens):
        if token.type != "heading_open":
            continue
        title = "".join(child.content for child in tokens[index + 1].children)
        slug = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
        candidates = [slug, *(f"{slug}-{number}" for number in range(1, len(found) + 1))]
        found.append(next(name for name in candidates if name not in found))
    return found
