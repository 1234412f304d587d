"""`opl-cli fleet status` on real daemons in a line, and on a laptop that runs none."""

import json
import shutil
from importlib.metadata import version

from opl.lab.daemons import reserve_port
from tests.system.driver import run_cli, run_cli_json, start_node, wait_until


def get_reports(node):
    return {report["name"]: report for report in run_cli_json(node, "fleet", "status")}


def get_report(node, name):
    reports = node.client.get_fleet_status() if node.get_status() else []
    return next((report for report in reports if report["name"] == name), {})


def test_laptop_sees_nodes_through_others_and_no_private_name(fleet):
    port, far_name = reserve_port(), "far\x1b[2J"
    options = {"network__mdns": False, "network__peers": [f"127.0.0.1:{port}"]}
    laptop = start_node(fleet, start=False, name="laptop", **options)  # holds the fleet's key
    relay = start_node(fleet, name="relay", network__port=port, network__mdns=False)
    far = start_node(
        fleet,
        ["trouser", "coat", "dress"],
        learning_enabled=True,
        as_directory=True,
        start=False,
        name=far_name,
        data__share=["trouser", "coat", "unheld"],
        **options,
    )
    (fleet.root / "data3/dress/private-name.png").write_bytes(b"not an image")
    far.start()
    wait_until(lambda: get_report(relay, far_name).get("accuracy"))

    reports = get_reports(laptop)
    report = reports[far_name]
    assert reports["laptop"]["is_local"] and reports["relay"]["in_range"]
    assert not report["in_range"] and report["last_contact_seconds"] < 30
    assert report["version"] == version("opl")
    assert report["labels"] == {"coat": 60, "trouser": 60}
    assert report["model_label_count"] == 2
    assert report["disk_total_bytes"] == shutil.disk_usage(fleet.root).total
    assert report["notices"][0] == "1 skipped in its data"
    local_notices = str(far.get_status()["notices"])
    received = laptop.directory.fleet_status_path.read_text()
    assert "private-name" in local_notices and "unheld" in local_notices
    assert not any(text in received for text in ("dress", "private-name", "unheld", "data3"))
    text = run_cli("-n", laptop.directory.path, "fleet", "status")
    assert "far\\x1b[2J: 1 skipped in its data" in text and "\x1b" not in text

    # A node that has lost its counter outranks its own record, which survives the relay's restart.
    far.stop()
    relay.stop()
    relay.start()
    assert wait_until(lambda: get_report(relay, far_name))["in_range"] is False
    far.directory.fleet_status_path.unlink()
    run_cli("-n", far.directory.path, "set", "name=renamed")
    far.start()
    assert wait_until(lambda: get_report(relay, "renamed").get("version"))
    assert get_report(relay, "laptop")["running"] is False

    # The laptop spreads a revocation without a daemon.
    run_cli("-n", laptop.directory.path, "fleet", "revoke", "renamed")
    wait_until(lambda: get_report(relay, "renamed").get("revoked"))
    assert json.loads(run_cli("-n", relay.directory.path, "fleet", "status", "--json"))
