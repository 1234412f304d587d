"""The links, commands and messages in the manual's prose exist."""

import ast
import re

import click
import pytest

from tests.manual.pages import PAGES, ROOT, find_inline_code, get_page_id, read_prose
from tests.manual.static_checks import check_command, check_inline_command

SOURCE_DIRECTORIES = ("protocol", "hwprobe", "trainers", "daemon", "lab", "cli", "deploy")
# In the first column of troubleshooting.md: other programs' messages, and a command.
FOREIGN_MESSAGES = ("Watchdog timeout", "readonly database", "Unknown device type", "opl-cli peers")
# What stands there for a value that a message is formatted with.
VARIABLE_PARTS = "…|/var/lib/opl|node3|install opl|[Pp]ermission denied"

for_each_page = pytest.mark.parametrize("page", PAGES, ids=get_page_id)


def find_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def find_source_files():
    return [path for directory in SOURCE_DIRECTORIES for path in (ROOT / directory).rglob("*.py")]


@for_each_page
def test_link_targets_exist(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", read_prose(page)):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in find_anchors(target), f"{name}#{anchor}"


def test_pages_that_the_source_names_exist():
    source = "".join(path.read_text() for path in find_source_files())
    names = set(re.findall(r"\bdocs/[\w/-]+\.md", source))
    assert names
    assert [name for name in names if not (ROOT / name).exists()] == []


def test_readme_links_to_every_page():
    names = re.findall(r"\]\(([^)#]+)", read_prose(ROOT / "README.md"))
    assert set(PAGES) - {ROOT / name for name in names} == {ROOT / "README.md"}


@for_each_page
def test_inline_commands_exist(page):
    for text in find_inline_code(read_prose(page)):
        print(text)
        check_inline_command(text)


def test_troubleshooting_messages_are_in_the_source():
    source_strings = [(ROOT / "deploy/install.sh").read_text()]
    for path in find_source_files():
        nodes = ast.walk(ast.parse(path.read_text()))
        source_strings += [str(node.value) for node in nodes if isinstance(node, ast.Constant)]
    source = "\n".join(source_strings)
    prose = read_prose(ROOT / "docs/troubleshooting.md")
    first_column = "\n".join(re.findall(r"^\|([^|]*)\|", prose, re.MULTILINE))
    messages = [text for text in find_inline_code(first_column) if text not in FOREIGN_MESSAGES]
    parts = [part.strip() for text in messages for part in re.split(VARIABLE_PARTS, text)]
    assert len(parts) > 20
    assert [part for part in parts if part not in source] == []


@pytest.mark.parametrize(
    "command",
    [
        "opl-cli compose overheat node3",
        "opl-cli compose up --boards 3",
        "opl-cli compose slow node3",
        "deploy/install.sh --photos x",
        "make everything",
        "python -m benchmarks.gone",
        "python -m benchmarks.faults --count 3",
        "docker build -f deploy/Containerfile .",
        "rsync a b",
    ],
)
def test_outdated_command_is_detected(command):
    with pytest.raises((AssertionError, click.UsageError)):
        check_command(command.split())
