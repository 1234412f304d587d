"""Writes the generated parts of the command and settings references. Run it with `make docs`."""

import inspect
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import get_args, get_origin

import click
from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from opl.cli.main import cli
from opl.daemon.config.settings import Settings

DOCS_DIRECTORY = Path(__file__).parent
MARKER = "<!-- `make docs` generates the rest of this page from the source. -->\n"

# The page's introduction describes these once.
_COMMON_OPTIONS = ("--node", "--json", "--set", "--help")


def iter_commands(
    group: click.Group = cli, words: tuple[str, ...] = ()
) -> Iterator[tuple[str, click.Command]]:
    """Yield each command that can be run, with its words."""
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        assert command
        if not isinstance(command, click.Group) or command.invoke_without_command:
            yield " ".join((*words, name)), command
        if isinstance(command, click.Group):
            yield from iter_commands(command, (*words, name))


def format_usage(words: str, command: click.Command) -> str:
    context = click.Context(command)
    parts = [words]
    for parameter in command.params:
        if isinstance(parameter, click.Argument):
            parts += parameter.get_usage_pieces(context)
        elif isinstance(parameter, click.Option) and not parameter.hidden:
            flag = max(parameter.opts, key=len)
            if flag not in _COMMON_OPTIONS:
                text = flag if parameter.is_flag else f"{flag} {parameter.make_metavar(context)}"
                text = re.sub(r"(INTEGER|FLOAT)( RANGE)?", "N", text).strip()
                parts.append(text if parameter.required else f"[{text}]")
    return " ".join(parts)


def build_command_reference() -> str:
    rows = []
    for words, command in iter_commands():
        summary = inspect.cleandoc(command.help or "").partition("\n\n")[0]
        rows.append((f"`{format_usage(words, command)}`", summary))
    return format_table(("Command", "Purpose"), rows)


def build_settings_reference() -> str:
    tables: dict[str, dict[str, FieldInfo]] = {"Top level": {}}
    for name, field in Settings.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            tables[name] = field.annotation.model_fields
        elif get_origin(field.annotation) is dict:
            tables[f"{name}.NAME"] = get_args(field.annotation)[1].model_fields
        else:
            tables["Top level"][name] = field
    sections = []
    for title, fields in tables.items():
        rows = [
            (f"`{name}`", format_default(field), field.description or "")
            for name, field in fields.items()
        ]
        sections.append(f"## {title}\n\n{format_table(('Key', 'Default', 'Meaning'), rows)}")
    return "\n".join(sections)


def format_default(field: FieldInfo) -> str:
    """Return "" for a setting that is unset or computed by default, as its description says."""
    if field.is_required() or field.default_factory or field.default in (None, "", ()):
        return ""
    return f"`{json.dumps(to_jsonable_python(field.default))}`"


def format_table(header: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    def format_row(cells: tuple[str, ...]) -> str:
        return "|".join(["", *(" ".join(cell.split()).replace("|", r"\|") for cell in cells), "\n"])

    return "".join(map(format_row, [header, ("---",) * len(header), *rows]))


def render_pages() -> dict[Path, str]:
    """Return each reference page with its generated part brought up to date."""
    pages = {}
    for name, build_reference in (
        ("commands.md", build_command_reference),
        ("settings.md", build_settings_reference),
    ):
        path = DOCS_DIRECTORY / name
        introduction = path.read_text().partition(MARKER)[0]
        pages[path] = f"{introduction}{MARKER}\n{build_reference()}"
    return pages


if __name__ == "__main__":
    for page_path, page_text in render_pages().items():
        page_path.write_text(page_text)
