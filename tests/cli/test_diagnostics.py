"""The checks of `opl-cli doctor`, on real nodes with real faults.

Multicast stays on `lo` or in a network namespace of its own.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import closing

import pytest

from opl.cli.diagnostics.board_checks import (
    check_bluetooth,
    check_cores,
    check_engine,
    check_sensors,
)
from opl.cli.diagnostics.findings import DiagnosticContext
from opl.cli.diagnostics.network_checks import check_multicast, check_ports
from opl.cli.diagnostics.node_checks import check_configuration, check_data, check_disk
from opl.daemon.client import Client, NotRunning
from opl.daemon.config.node_directory import NodeDirectory
from opl.daemon.config.settings_file import load_settings, update_settings_file
from opl.daemon.storage.node_creation import create_node
from opl.daemon.storage.node_store import NodeStore
from opl.lab.daemons import reserve_port
from opl.protocol.identity import FleetIdentity
from opl.trainers.strategies.interface import Promotion
from tests.hwprobe.board_emulation import write_emulated_board, write_files
from tests.trainers.data.sample_files import write_file, write_images
from tests.trainers.models.factories import ROWS_SCHEMA, create_builtin_model

DOCTOR_COMMAND = (sys.executable, "-m", "opl.cli.main", "doctor")
DAEMON_COMMAND = (sys.executable, "-c", "from opl.daemon.main import main; main()")
# With any argument, the script first binds the mDNS port exclusively.
MULTICAST_CHECK_SCRIPT = """
import socket, sys
from opl.cli.diagnostics.findings import DiagnosticContext
from opl.cli.diagnostics.network_checks import check_multicast
from opl.daemon.config.settings import Settings
if sys.argv[1:]:
    exclusive_socket = socket.socket(type=socket.SOCK_DGRAM)
    exclusive_socket.bind(("", 5353))
print(*check_multicast(DiagnosticContext(Settings(), None, None)))
"""


@pytest.fixture
def board(tmp_path):
    return write_emulated_board(tmp_path / "sys", "pi4")


@pytest.fixture
def node(tmp_path, board):
    write_images(tmp_path / "data/cat", range(24))
    changes = {
        "data.path": str(tmp_path / "data"),
        "data.cache_mb": 8,
        "storage.cache_mb": 8,
        "learning.enabled": False,
        "network.interfaces": ["lo"],
        "network.port": 0,
        "hardware.sysfs_root": str(board.root),
    }
    directory = NodeDirectory(tmp_path / "node")
    create_node(directory, changes, FleetIdentity.generate_random())
    return directory


def find_problems(node, run_check, changes=None):
    """Apply `changes` to the settings, and return the check's warnings and failures as lines."""
    update_settings_file(node.settings_path, changes or {})
    findings = list(run_check(DiagnosticContext(load_settings(node.settings_path, {}), node, None)))
    assert findings
    assert all(bool(finding.fix) == (finding.level != "ok") for finding in findings)
    return "\n".join(
        f"{finding.level}: {finding.detail}; {finding.fix}"
        for finding in findings
        if finding.level != "ok"
    )


def run_command(*command, **variables):
    """Run `command` with `variables` as its only `OPL_*` environment variables."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OPL_")}
    return subprocess.run(command, capture_output=True, text=True, env=environment | variables)


def wait_until_responding(daemon, node):
    with Client(node.path) as client:
        while daemon.poll() is None:
            try:
                client.status()
                return
            except NotRunning:
                time.sleep(0.05)


def test_running_node_passes_every_check(node):
    port = reserve_port()
    update_settings_file(node.settings_path, {"network.port": port})
    with subprocess.Popen([*DAEMON_COMMAND, node.path]) as daemon:
        try:
            wait_until_responding(daemon, node)
            result = run_command(*DOCTOR_COMMAND, "-n", node.path, "--json")
        finally:
            daemon.terminate()
    findings = json.loads(result.stdout)
    assert [finding for finding in findings if finding["level"] != "ok"] == []
    details = {finding["check"]: finding["detail"] for finding in findings}
    assert len(details) == 10
    assert details["ports"] == f"the daemon listens on TCP port {port}"
    assert "trained a step" in details["engine"]
    assert result.returncode == 0


def test_board_is_checked_without_node_and_warnings_exit_zero(board):
    board.set_flags(1)
    (board.root / "firmware/devicetree/base/model").write_text("Raspberry Pi \x1b[31m4")
    result = run_command(
        *DOCTOR_COMMAND,
        OPL_HARDWARE_SYSFS_ROOT=str(board.root),
        OPL_NETWORK_INTERFACES='["lo"]',
        OPL_NETWORK_PORT="0",
    )
    assert "fix: use a stronger supply" in result.stdout
    assert r"Pi \x1b[31m4" in result.stdout
    assert result.returncode == 0


def test_invalid_settings_fail(node):
    node.settings_path.write_text("network.prot = 1")
    result = run_command(*DOCTOR_COMMAND, "-n", node.path)
    assert "the nearest is network.port" in result.stdout
    assert result.returncode == 1


def test_missing_model_and_damaged_credentials_are_reported(node):
    node.membership_path.write_text("{}")
    node.authority_path.unlink()
    problems = find_problems(node, check_configuration, {"model.source": "/gone.onnx"})
    model_problem, token_problem = problems.splitlines()
    assert model_problem.startswith("failure: there is no model")
    assert token_problem.startswith("failure") and "fleet join" in token_problem


def test_unknown_interface_fails(node):
    problems = find_problems(node, check_multicast, {"network.interfaces": ["l0"]})
    assert "failure: there is no interface l0" in problems


def test_disabled_mdns_is_a_warning(node):
    problems = find_problems(node, check_multicast, {"network.mdns": False})
    assert problems.startswith("warning: mDNS is off")
    connected = DiagnosticContext(load_settings(node.settings_path, {}), node, {"peers": 1})
    assert [finding.level for finding in check_multicast(connected)] == ["ok"]


@pytest.mark.parametrize(
    ("link_state", "script_arguments", "expected"),
    [
        ("up", [], "level='ok', detail='mDNS loops back on v0"),
        ("up multicast off", [], "level='warning', detail='v0 (10.9.9.1): multicast is off"),
        ("down", [], "level='warning', detail='the board is on no network"),
        ("up", ["bind"], "another program has bound UDP port 5353"),
    ],
)
def test_multicast_check_in_network_namespace(link_state, script_arguments, expected):
    namespace_shell = ("unshare", "--map-root-user", "--net", "sh", "-c")
    create_link = "ip link add v0 type veth peer name v1 && ip link set v1 up"
    if not shutil.which("unshare") or run_command(*namespace_shell, create_link).returncode:
        pytest.skip("network namespaces are not available")
    configure_link = f"ip address add 10.9.9.1/24 dev v0 && ip link set v0 {link_state}"
    shell_script = f'{create_link} && {configure_link} && "$0" -c "$@"'
    result = run_command(
        *namespace_shell, shell_script, sys.executable, MULTICAST_CHECK_SCRIPT, *script_arguments
    )
    assert expected in result.stdout


def test_configured_port_in_use_fails(node):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        problems = find_problems(node, check_ports, {"network.port": port})
        assert f"failure: TCP port {port} is in use" in problems
    assert not find_problems(node, check_ports)


@pytest.mark.parametrize(
    ("block_type", "expected"), [("soft", "rfkill unblock"), ("hard", "in hardware")]
)
def test_blocked_bluetooth_adapter_is_a_warning(board, node, block_type, expected):
    adapter_files = {"class/bluetooth/hci0/uevent": "", "class/rfkill/rfkill1/name": "hci0"}
    wifi_files = {"class/rfkill/rfkill0/name": "phy0", f"class/rfkill/rfkill0/{block_type}": 1}
    write_files(board.root, adapter_files | wifi_files)
    assert not find_problems(node, check_bluetooth, {"network.bluetooth": "on"})
    write_files(board.root, {f"class/rfkill/rfkill1/{block_type}": 1})
    problems = find_problems(node, check_bluetooth)
    assert problems.startswith("warning: hci0")
    assert expected in problems


def test_refused_advert_is_a_warning_that_names_the_fix(board, node):
    write_files(board.root, {"class/bluetooth/hci0/uevent": ""})
    update_settings_file(node.settings_path, {"network.bluetooth": "on"})
    status = {"bluetooth": "on (hci0), but scanning only: RegisterAdvertisement failed"}
    context = DiagnosticContext(load_settings(node.settings_path, {}), node, status)
    *_, finding = check_bluetooth(context)
    assert finding.level == "warning" and "BlueZ 5.87" in finding.fix


def test_offline_cores_of_a_jetson_are_named(tmp_path, node):
    orin = write_emulated_board(tmp_path / "orin", "orin")
    states = {f"devices/system/cpu/cpu{index}/online": int(index < 8) for index in range(12)}
    write_files(orin.root, states)
    update_settings_file(node.settings_path, {"hardware.sysfs_root": str(orin.root)})
    finding = next(
        check_cores(DiagnosticContext(load_settings(node.settings_path, {}), node, None))
    )
    assert "4 are offline in this power mode" in finding.detail


def test_overheating_and_missing_sensor_are_reported(board, node):
    board.set_temperature(90)
    problems = find_problems(node, check_sensors)
    assert problems.startswith("failure: no work can run: the board is too hot")
    board.get_sensor_path(0).unlink()
    assert "reports no temperature" in find_problems(node, check_sensors)


@pytest.mark.parametrize(
    ("module_source", "expected"),
    [
        (
            "import os, resource, signal\nresource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
            "os.kill(os.getpid(), signal.SIGILL)",
            "illegal",
        ),
        ("raise ImportError('libcudart.so.12 is missing')", "libcudart.so.12 is missing"),
        ("from numpy.core._multiarray_umath import _ARRAY_API", "needs numpy 1"),
    ],
)
def test_broken_onnx_runtime_fails(tmp_path, monkeypatch, node, module_source, expected):
    write_file(tmp_path / "site/onnxruntime.py", module_source)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    problems = find_problems(node, check_engine)
    assert problems.startswith("failure") and expected in problems


def test_gpu_build_without_working_cuda_is_a_warning(tmp_path, monkeypatch, node):
    advertise_cuda = """
import opl.trainers, onnxruntime
onnxruntime.get_available_providers = lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"]
"""
    write_file(tmp_path / "site/sitecustomize.py", advertise_cuda)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    assert find_problems(node, check_engine).startswith("warning: the GPU is not used")


def test_uninstalled_engine_fails(tmp_path, node):
    changes = {"engine.name": "ort-training", "engine.environment": str(tmp_path / "none")}
    problems = find_problems(node, check_engine, changes)
    assert "failure: the ort-training engine is not installed" in problems


def test_caches_larger_than_free_space_are_reported(node):
    assert "the caches may take" in find_problems(node, check_disk, {"data.cache_mb": 10**12})


def test_damaged_or_missing_database_is_reported_and_not_modified(node):
    corrupt_content = b"junk" * 2000
    node.database_path.write_bytes(corrupt_content)
    problems = find_problems(node, check_disk)
    assert problems.startswith(f"failure: the database {node.database_path} is damaged")
    assert node.database_path.read_bytes() == corrupt_content
    node.database_path.unlink()
    assert "opl.db is missing" in find_problems(node, check_disk)
    assert not node.database_path.exists()


def test_damaged_blob_fails_only_if_served_model_needs_it(node):
    with closing(NodeStore(node, load_settings(node.settings_path, {}).storage)) as store:
        promotion = Promotion(
            model=create_builtin_model("mlp", ROWS_SCHEMA), summaries={}, reason="", accuracies={}
        )
        store.promote_model(promotion, "origin")
        served_digest = store.blob_store.read_manifest(store.get_served_model().id).digests[-1]
        store.blob_store.save_partial_shards({"1" * 64: bytearray(b"an interrupted transfer")})
    assert not find_problems(node, check_disk)
    (node.blobs_path / ("0" * 64)).write_bytes(b"corrupt")
    assert find_problems(node, check_disk).startswith("warning: 1 of")
    (node.blobs_path / served_digest).unlink()
    assert find_problems(node, check_disk).startswith("failure: the served model cannot be loaded")


def test_data_problems_are_reported(tmp_path, node):
    write_images(tmp_path / "data/dog", range(30, 33))
    write_file(tmp_path / "data/cat/truncated.png", b"\x89PNG")
    problems = find_problems(node, check_data, {"data.share": ["dog", "fxo"]})
    skipped_problem, absent_problem, scarce_problem = problems.splitlines()
    assert "1 skipped" in skipped_problem and "cat/truncated.png" in skipped_problem
    assert "the data lacks: fxo" in absent_problem
    assert "too few samples to offer to peers: dog;" in scarce_problem
    shutil.rmtree(tmp_path / "data")
    problems = find_problems(node, check_data)
    assert problems.startswith(f"failure: {tmp_path / 'data'} does not exist")
