"""`opl-cli doctor --benchmark` on an emulated Pi that cannot reach the hub."""

import json
import os
import socket

from opl.cli.diagnostics import benchmark
from opl.cli.diagnostics.findings import DiagnosticContext
from opl.daemon.config.node_directory import NodeDirectory
from opl.daemon.config.settings_file import build_settings
from opl.daemon.storage.node_creation import create_node
from opl.hwprobe.probe import HardwareProbe
from opl.protocol.identity import FleetIdentity
from tests.hwprobe.board_emulation import SERIAL, write_emulated_board, write_files
from tests.system.driver import run_cli

WIFI_INTERFACE = "wlx02aabbccddee"


def test_report_has_measurements_and_nothing_private(tmp_path):
    board = write_emulated_board(tmp_path / "sys", "pi4", celsius=51)
    write_files(board.root / "class/net" / WIFI_INTERFACE, {"wireless/x": "", "operstate": "up"})
    directory = NodeDirectory(tmp_path / "node")
    changes = {"name": "bedroom", "hardware.sysfs_root": str(board.root), "engine.threads": 1}
    node_id = create_node(directory, changes, FleetIdentity.generate_random())
    report_path = tmp_path / "report.json"
    report_path.write_text("an earlier report")
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub")}
    options = ("--benchmark", "--seconds", 3, "--out", report_path)
    output = run_cli("-n", directory.path, "doctor", *options, env=environment)

    text = report_path.read_text()
    report = json.loads(text)
    assert "trained a step" in report["engine"][0]["detail"]
    assert "cannot download" in report["models"]["image"]["error"]
    for kind in ("rows", "series"):
        figures = report["models"][kind]
        assert figures["prediction_milliseconds"] > 0 and figures["peak_megabytes"] > 20
    assert report["sensors"]["thermal_zones"][0]["millidegrees"] == 51_000
    assert report["heat"]["peak_celsius"] == 51 and "error" not in report["heat"]
    assert report["radios"]["wifi"][0]["state"] == "up"
    assert "projections" in output
    for private_text in ("bedroom", node_id, SERIAL, WIFI_INTERFACE, str(tmp_path)):
        assert private_text not in text
    assert f'"{socket.gethostname()}"' not in text


def test_load_ends_when_the_board_becomes_critically_hot(tmp_path, monkeypatch):
    board = write_emulated_board(tmp_path, "pi4", celsius=70)
    settings = build_settings({"hardware.sysfs_root": str(tmp_path)})
    monkeypatch.setattr(benchmark.time, "sleep", lambda _: board.set_temperature(86))
    context = DiagnosticContext(settings, None, None)
    heat = benchmark._measure_heat(context, HardwareProbe(settings.hardware), 600)
    assert heat["error"] == "the board is too hot (86 °C)"
    assert [reading["celsius"] for reading in heat["readings"]] == [70]
