"""The references cover every command, setting and API operation."""

import re
from importlib import import_module

from docs.generate_references import iter_commands, render_pages
from opl.cli.main import COMMAND_NAMES_BY_MODULE
from opl.daemon.api.routes import CORE_ROUTES
from opl.daemon.app.role_registry import ROLE_SPECS
from tests.manual.pages import ROOT


def test_lazy_command_table_matches_the_modules():
    for module_name, names in COMMAND_NAMES_BY_MODULE.items():
        commands = import_module(f"opl.cli.commands.{module_name}").COMMANDS
        assert {command.name for command in commands} == set(names)


def test_every_command_has_help():
    assert [words for words, command in iter_commands() if not command.help] == []


def test_generated_references_are_current():
    for path, expected_text in render_pages().items():
        assert path.read_text() == expected_text, "run `make docs`"
        assert "||\n" not in expected_text, "a command or setting has no description"


def test_every_api_operation_is_listed():
    page = (ROOT / "docs/api.md").read_text()
    first_column = "".join(re.findall(r"^\|([^|]*)\|", page, re.MULTILINE))
    routes = [*CORE_ROUTES, *(route for spec in ROLE_SPECS for route in spec.routes)]
    expected_paths = {"/v1/openapi.json", *(route.path for route in routes)}
    assert set(re.findall(r"/v1/[\w/.]+", first_column)) == expected_paths
