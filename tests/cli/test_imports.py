"""`opl-cli --help` and `opl-cli status` start quickly, because they import no heavy library."""

import subprocess
import sys

import pytest

HEAVY_LIBRARIES = {"aiohttp", "cryptography", "numpy", "onnx", "onnxruntime", "pydantic", "rich"}
PRINT_MODULES_SCRIPT = """
import atexit, sys
from opl.cli.main import main
atexit.register(lambda: print(*sys.modules))
main()
"""


def list_imported_modules(*arguments):
    command = [sys.executable, "-c", PRINT_MODULES_SCRIPT, *arguments]
    output = subprocess.run(command, capture_output=True, text=True).stdout
    return set(output.splitlines()[-1].split())


@pytest.fixture
def stopped_node_path(tmp_path):
    (tmp_path / "opl.toml").touch()
    return tmp_path


def test_help_imports_no_heavy_library():
    modules = list_imported_modules("--help")
    assert "opl.cli.commands.train" in modules
    assert modules & HEAVY_LIBRARIES == set()


def test_status_imports_no_heavy_library_and_no_other_command(stopped_node_path):
    modules = list_imported_modules("-n", stopped_node_path, "status")
    assert "opl.daemon.client" in modules
    assert modules & HEAVY_LIBRARIES == set()
    command_modules = {name for name in modules if name.startswith("opl.cli.commands.")}
    assert command_modules == {"opl.cli.commands.status"}
