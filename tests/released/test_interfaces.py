"""Every released route, command, flag, setting and JSON field still exists. Additions pass."""

import re

import pytest

from tests.released.comparison import assert_compatible, collect_field_types
from tests.released.harness import Node, load_fixture
from tests.released.json_commands import collect_json_outputs

_PROSE_KEYWORDS = ("description", "summary", "title")


def normalise_openapi(value, parent_key=""):
    """Drop prose, and turn lists whose order has no meaning into objects, which may grow."""
    if isinstance(value, dict):
        return {
            key: normalise_openapi(item, key)
            for key, item in value.items()
            if key not in _PROSE_KEYWORDS or parent_key == "properties"
        }
    if isinstance(value, list) and parent_key in ("required", "enum"):
        return dict.fromkeys(value, True)
    if isinstance(value, list) and parent_key == "parameters":
        return {parameter["name"]: normalise_openapi(parameter) for parameter in value}
    return [normalise_openapi(item) for item in value] if isinstance(value, list) else value


def test_the_openapi_document_keeps_every_operation_and_schema(workspace):
    node = workspace.open_node("peer")
    node.edit_settings({"data.path": None})
    expected, actual = load_fixture("openapi.json"), node.start().get_openapi_document()
    assert_compatible(normalise_openapi(expected), normalise_openapi(actual))


def test_json_outputs_keep_their_fields_and_types(workspace):
    outputs, differences = collect_json_outputs(workspace), []
    for command, expected_types in load_fixture("json_fields.json").items():
        actual_types = collect_field_types(outputs[command])
        for path, expected in expected_types.items():
            actual = actual_types.get(path, "missing")
            if actual == "missing" or expected not in (actual, "null"):
                differences.append(f"{command}: {path} is {actual}, expected {expected}")
    assert not differences, "\n".join(differences)


def test_every_command_flag_and_choice_exists(current):
    for command, flags in load_fixture("commands.json").items():
        help_text = current.run_cli(*command.split(), "--help")
        assert help_text.startswith(f"Usage: opl-cli {command}"), help_text
        # Only the start of an option's line: its flags, and then its metavariable or choices.
        declarations = re.findall(r"^  (-\S+(?: \S+)*)", help_text.partition("Options:")[2], re.M)
        for flag, choices in flags.items():
            matches = [each for each in declarations if flag in re.split("[ ,]+", each)]
            assert matches, f"`opl-cli {command}` has no flag {flag}"
            assert set(choices) <= set(re.findall(r"[\w-]+", matches[0])), matches[0]


def test_every_setting_accepts_its_released_values(current, tmp_path):
    current.run_cli("init", tmp_path / "node")
    node = Node(current, tmp_path / "node")
    for key, values in load_fixture("settings.json").items():
        for value in values:
            node.edit_settings({key: value})
            node.run_cli("model", "list", "--json")
        node.edit_settings({key: None})
    node.edit_settings({"learning.no_such_setting": 1})
    with pytest.raises(AssertionError, match="no_such_setting"):
        node.run_cli("model", "list", "--json")
