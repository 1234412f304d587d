"""Several nodes on one board: their selection, ports and devices."""

from pathlib import Path

import pytest

from opl.daemon.config import node_directory
from opl.daemon.config.node_directory import NodeDirectory
from opl.protocol.errors import InvalidInputError


@pytest.fixture
def node_module(import_installer_module, create_service_node, monkeypatch):
    module = import_installer_module("node")
    monkeypatch.setattr(node_directory, "SERVICE_STATE_PATH", module.STATE_DIRECTORY)
    monkeypatch.delenv("OPL_NODE", raising=False)
    return module


def test_installer_and_cli_select_the_same_node(node_module, create_service_node):
    def assert_selected(name, expected_node):
        assert node_module.select_node(name) == expected_node
        directory = NodeDirectory.open_selected(name and Path(name))
        assert directory.path == expected_node.directory
        assert directory.start_command == f"sudo systemctl start {expected_node.service_name}"

    camera = create_service_node("camera")
    assert_selected(None, camera)
    microphone = create_service_node("mic")
    assert_selected("mic", microphone)
    with pytest.raises(node_module.InstallerError, match="nodes camera, mic; select one"):
        node_module.select_node(None)
    with pytest.raises(InvalidInputError, match="nodes camera, mic; select one"):
        NodeDirectory.open_selected(None)
    assert_selected(None, create_service_node(""))


def test_name_yields_only_to_a_directory_that_is_a_node(
    node_module, create_service_node, tmp_path, monkeypatch
):
    camera = create_service_node("camera")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "camera").mkdir()
    assert NodeDirectory.open_selected(Path("camera")).path == camera.directory
    (tmp_path / "camera/opl.toml").touch()
    assert NodeDirectory.open_selected(Path("camera")).service_name is None


def test_upgrade_neither_creates_a_node_nor_installs_a_removed_one(
    node_module, create_service_node
):
    unnamed = node_module.ServiceNode()
    assert node_module.plan_nodes(None, has_changes=False) == (unnamed, [unnamed])
    removed = create_service_node("removed", is_installed=False)
    assert node_module.plan_nodes(None, has_changes=False) == (None, [removed])
    camera = create_service_node("camera")
    assert node_module.plan_nodes(None, has_changes=False) == (None, [camera])
    assert node_module.plan_nodes("removed", has_changes=False) == (removed, [camera, removed])


def test_named_node_avoids_the_ports_and_adapter_of_others(
    node_module, create_service_node, monkeypatch
):
    create_service_node("camera")
    requirements = node_module.NodeRequirements("", [4775, 4776], True, [], False)
    monkeypatch.setattr(node_module, "read_requirements", lambda *_: requirements)
    monkeypatch.setattr(node_module, "_is_port_free", lambda port: port != 4786)
    assignments = node_module._build_named_defaults(None, node_module.ServiceNode("mic"))
    assert assignments[1:] == ["network.port=4795", "dashboard.port=4796", "network.bluetooth=off"]


@pytest.mark.parametrize("needs_gpu", [False, True])
def test_drop_in_records_the_grants(import_installer_module, create_service_node, needs_gpu):
    devices = import_installer_module("devices")
    node = create_service_node("camera")
    text = devices.format_device_drop_in({"picamera", "alsa"}, needs_gpu=needs_gpu)
    node.device_drop_in_file.write_text(text)
    assert devices.read_granted_classes(node) == {"picamera", "alsa"}
    assert "SupplementaryGroups=audio" in text
    # With the policy `auto`, one DeviceAllow line would deny the GPU.
    assert ("DevicePolicy=auto" in text, "DeviceAllow" in text) == (needs_gpu, not needs_gpu)


def test_data_path_cannot_add_a_directive(import_installer_module, create_service_node):
    unit = import_installer_module("unit")
    with pytest.raises(unit.InstallerError, match=r"data\.path"):
        unit.build_unit_files(create_service_node(""), Path("/data\nUser=root"), "")
