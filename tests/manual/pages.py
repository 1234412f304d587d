"""The project's Markdown pages, split into prose and fenced code blocks."""

import re
from dataclasses import dataclass
from pathlib import Path
from textwrap import dedent

ROOT = Path(__file__).parents[2]
PAGES = [
    *sorted(ROOT.glob("*.md")),
    *sorted((ROOT / "docs").rglob("*.md")),
    *ROOT.glob("benchmarks/*.md"),
]

_FENCED_BLOCK = re.compile(r"^ *```(.*)\n((?:.*\n)*?) *```$", re.MULTILINE)


@dataclass(frozen=True)
class FencedCodeBlock:
    language: str
    text: str
    location: str


def get_page_id(page):
    return str(page.relative_to(ROOT)).removeprefix("docs/")


def parse_code_blocks(page):
    assert not re.search("```|~~~", read_prose(page)), f"{page} has a malformed fence"
    text = page.read_text()
    blocks = []
    for match in _FENCED_BLOCK.finditer(text):
        line_number = text.count("\n", 0, match.start()) + 1
        blocks.append(FencedCodeBlock(match[1], dedent(match[2]), f"{page.name}:{line_number}"))
    return blocks


def read_prose(page):
    return _FENCED_BLOCK.sub("", page.read_text())


def find_inline_code(text):
    return [" ".join(code.split()) for code in re.findall("`([^`]+)`", text)]
