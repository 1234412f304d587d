import importlib

import pytest


@pytest.fixture
def import_installer_module(monkeypatch, pytestconfig):
    """Return a function that imports a module of the installer, which is not part of `opl`."""
    monkeypatch.syspath_prepend(pytestconfig.rootpath / "deploy")
    return lambda name: importlib.import_module(f"installer.{name}")


@pytest.fixture
def create_service_node(import_installer_module, monkeypatch, tmp_path):
    """Move the installer's paths into `tmp_path`, and return a function that adds a node there."""
    paths = import_installer_module("paths")
    for name, module_names in {
        "STATE_DIRECTORY": ("paths", "node"),
        "UNIT_DIRECTORY": ("paths", "node", "unit"),
    }.items():
        (tmp_path / name).mkdir()
        for module_name in module_names:
            monkeypatch.setattr(import_installer_module(module_name), name, tmp_path / name)

    def create_node(name, *, is_installed=True):
        node = paths.ServiceNode(name)
        node.directory.mkdir()
        node.settings_file.write_text("name = 'old'")
        if is_installed:
            node.unit_file.write_text("old unit")
            node.device_drop_in_file.parent.mkdir()
            node.device_drop_in_file.write_text("old drop-in")
        return node

    return create_node
