"""Reading, overriding and writing the settings file."""

import os
from pathlib import Path

import pytest

from opl.daemon.config.settings_file import (
    build_settings,
    load_settings,
    parse_assignments,
    resolve_relative_paths,
    update_settings_file,
)
from opl.protocol.errors import InvalidInputError
from tests.system.driver import run_cli, run_cli_failure

SETTINGS_TEXT = """# The shed
name = "café"  # by the door

[network]
port = 4000  # open in the firewall
"""


@pytest.fixture
def settings_path(tmp_path):
    return tmp_path / "opl.toml"


@pytest.fixture
def load_text(settings_path):
    def load_text(text, **environment):
        settings_path.write_bytes(text.encode() if isinstance(text, str) else text)
        return load_settings(settings_path, environment)

    return load_text


def build_from_assignments(*assignments):
    return build_settings(resolve_relative_paths(parse_assignments(assignments), Path("/here")))


@pytest.mark.parametrize(
    ("text", "nearest_key"),
    [
        ("network.prot = 1", "network.port"),
        ("[netwrok]\nport = 1", "network.port"),
        ("[Network]\nPort = 1", "network.port"),
        ("[data]\ngoal = []", "learning.goal"),
        ("hardware.cpu-share = 1", "hardware.cpu_share"),
        ("nmae = 'x'", "name"),
    ],
)
def test_unknown_key_error_suggests_the_nearest_key(load_text, text, nearest_key):
    with pytest.raises(
        InvalidInputError, match=f"opl.toml: there is no setting .* nearest is {nearest_key}$"
    ):
        load_text(text)


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("network.port = 'any'", "network.port should be an integer, not 'any'"),
        ("network.port = true", "network.port should be a number, not true or false"),
        ("model.size = [8, true]", "model.size should be a number, not true or false"),
        ("network.port = 70000", "network.port should be less than or equal to 65535, not 70000"),
        ("network.mdns = 'maybe'", "network.mdns should be true or false, not 'maybe'"),
        ("network.peers = ['a b']", "network.peers: 'a b' is not HOST"),
        ("network.blocked = ['shed']", "network.blocked should be an ID"),
        ("learning.goal = 'cat'", "learning.goal should be a list, such as"),
        ("learning.blocks = 3", "learning.blocks should be a list, such as"),
        ("engine.name = 'torch'", "engine.name should be 'ort' or 'ort-training', not 'torch'"),
        ("hardware.cpu_share = '50%'", "hardware.cpu_share should be a number, not '50%'"),
        ("hardware.quiet_hours = 22:00:00", "should be a quoted string, not 22:00:00"),
        ("data = 'photos'", "data should be a table of settings, not 'photos'"),
        ("data.path = 7", "data.path should be a path in quotes, not 7"),
        ("data.path = ''", "data.path should be a path"),
        (r'data.path = "a\u0000"', "data.path should be a path"),
        ("data.path = '~nobody-here/x'", "the home of no known user"),
        ("name = ''", "name should not be empty"),
        ("'network.port' = 1", "write network.port without quotes"),
        ("\nname = “shed”", "line 2 .* in 'name = “shed”'"),
        ("name = 'a'\nname = 'b'", "not valid TOML"),
        pytest.param("name = " + "[" * 5000, "not valid TOML", id="deep"),
        ("name = 'é'".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_invalid_value_error_names_key_and_expectation(load_text, text, expected_error):
    with pytest.raises(InvalidInputError, match=expected_error):
        load_text(text)


def test_byte_order_mark_and_crlf_are_accepted(load_text):
    assert load_text(SETTINGS_TEXT.replace("\n", "\r\n").encode("utf-8-sig")) == load_text(
        SETTINGS_TEXT
    )


def test_environment_overrides_the_file(load_text):
    settings = load_text(SETTINGS_TEXT, OPL_NETWORK_PORT="0", OPL_HARDWARE__CPU_SHARE="0.5")
    assert (settings.name, settings.network.port, settings.hardware.cpu_share) == ("café", 0, 0.5)


def test_assignments_override_the_file_and_the_environment(settings_path):
    settings_path.write_text("engine.threads = 4\nnetwork.port = 1\nname = 'shed'")
    assignments = ["engine.threads=1", "network.port=3"]
    settings = load_settings(settings_path, {"OPL_NETWORK_PORT": "2"}, assignments)
    assert (settings.engine.threads, settings.network.port, settings.name) == (1, 3, "shed")


def test_empty_and_unrelated_variables_are_ignored(load_text):
    assert load_text(SETTINGS_TEXT, OPL_NETWORK_PORT="", OPL_NODE="x", NAME="y") == load_text(
        SETTINGS_TEXT
    )


def test_unknown_variable_error_names_the_environment(load_text):
    with pytest.raises(
        InvalidInputError, match=r"^the OPL_\* variables: .* nearest is network.port"
    ):
        load_text(SETTINGS_TEXT, OPL_NETWORK_PROT="0")


def test_relative_paths_resolve_against_the_file_directory(load_text, tmp_path):
    settings = load_text("data.path = '../photos'\nmodel.source = '~/m.onnx'")
    assert settings.data.path == tmp_path.parent / "photos"
    assert settings.model.source == str(Path.home() / "m.onnx")


@pytest.mark.parametrize("source", ["cnn", "hf:timm/resnet18"])
def test_model_name_is_not_resolved_as_a_path(load_text, source):
    assert load_text(f"model.source = '{source}'").model.source == source


@pytest.mark.parametrize("text", ["1.10", "true", "2024-01-01", "0x10", "my shed", "a=b"])
def test_unquoted_text_setting_is_kept_verbatim(text):
    settings = build_from_assignments(f"name={text}", f"data.path={text}")
    assert (settings.name, settings.data.path) == (text, Path("/here", text))


def test_assignments_accept_toml_values():
    settings = build_from_assignments(
        'learning.goal=["Cat", 7]', " name = 'a b' ", 'data={path="x"}'
    )
    assert settings.learning.goal == ("cat", "7")
    assert (settings.name, settings.data.path) == ("a b", Path("/here/x"))


@pytest.mark.parametrize(
    ("assignment", "expected_error"),
    [("port", "write KEY=VALUE"), ("data.path=\udcff", "UTF-8"), ("name=\udcff", "UTF-8")],
)
def test_invalid_assignment_is_rejected(assignment, expected_error):
    with pytest.raises(InvalidInputError, match=expected_error):
        build_from_assignments(assignment)


def test_update_preserves_comments_and_layout(load_text, settings_path):
    load_text(SETTINGS_TEXT)
    update_settings_file(settings_path, {"network.port": 0, "learning.goal": ["cat"]})
    assert settings_path.read_text("utf-8").startswith(SETTINGS_TEXT.replace("4000", "0"))
    assert load_settings(settings_path, {}).learning.goal == ("cat",)


@pytest.mark.parametrize("mode", [0o600, 0o666])
def test_update_preserves_mode_owner_and_symlink(load_text, settings_path, mode):
    load_text(SETTINGS_TEXT)
    owner = (os.getuid(), os.getgid()) if os.getuid() else (1234, 1235)
    os.chown(settings_path, *owner)
    settings_path.chmod(mode)
    link = settings_path.with_name("link.toml")
    link.symlink_to(settings_path)
    update_settings_file(link, {"name": "barn"})
    stat = settings_path.stat()
    assert (stat.st_mode & 0o777, stat.st_uid, stat.st_gid) == (mode, *owner)
    assert load_settings(settings_path, {}).name == "barn"


@pytest.mark.parametrize("change", [{"network.port": -1}, {"name.first": "a"}, {"prot": 1}])
def test_rejected_update_leaves_the_file_unchanged(load_text, settings_path, change):
    load_text(SETTINGS_TEXT)
    with pytest.raises(InvalidInputError):
        update_settings_file(settings_path, change)
    assert settings_path.read_text("utf-8") == SETTINGS_TEXT


def test_unset_restores_the_default_and_preserves_other_keys(tmp_path):
    node = tmp_path / "node"
    run_cli("init", node, "--set", "federation.superlink=example.org")
    settings_path = node / "opl.toml"
    settings_path.write_text(
        f"{settings_path.read_text()}\n[network]\nport = 4000  # open in the firewall\n"
    )
    run_cli("-n", node, "unset", "federation.superlink", "edge.rounds")
    settings = load_settings(settings_path, {})
    assert (settings.federation.superlink, settings.network.port) == ("", 4000)
    assert "# open in the firewall" in settings_path.read_text()
    assert "there is no setting network.prot" in run_cli_failure(
        "-n", node, "unset", "network.prot"
    )


def test_unset_removes_a_misspelled_key_from_the_file(tmp_path):
    node = tmp_path / "node"
    run_cli("init", node)
    settings_path = node / "opl.toml"
    settings_path.write_text(f"{settings_path.read_text()}\n[network]\nprot = 1\nport = 4000\n")
    settings_path.write_text(f"{settings_path.read_text()}\n[lerning]\nenabled = true\n")
    run_cli("-n", node, "unset", "network.prot", "lerning.enabled")
    assert load_settings(settings_path, {}).network.port == 4000
