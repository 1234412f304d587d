"""`opl-cli backup` and `restore` on running nodes."""

import shutil
import stat

from opl.lab.daemons import reserve_port
from tests import fashion_mnist
from tests.system.driver import (
    get_model_labels,
    run_cli,
    run_cli_json,
    start_node,
    wait_until,
    wait_until_settled,
)


def test_running_node_is_restored_in_place_and_on_a_new_card(fleet):
    port, archive_path = reserve_port(), fleet.root / "backup.tar.gz"
    options = {"learning_enabled": True, "network__mdns": False}
    node = start_node(fleet, ["trouser", "coat"], as_directory=True, network__port=port, **options)
    peer = start_node(fleet, network__peers=[f"127.0.0.1:{port}"], **options)
    stolen_id = run_cli_json(
        start_node(fleet, start=False, network__mdns=False), "backup", archive_path
    )["id"]
    data_path = fleet.root / "data1"
    wait_until(lambda: get_model_labels(peer) == get_model_labels(node) == {"trouser", "coat"})
    (image_path, *_) = fashion_mnist.write_image_directory(
        fleet.root / "new", ["coat"], 1, 399
    ).rglob("*.png")
    added_path = node.client.add_sample("coat", image_path)
    status, prediction = wait_until_settled(node), node.client.predict(image_path)
    assert run_cli_json(node, "backup", archive_path)["data_files"] == 121
    assert stat.S_IMODE(archive_path.stat().st_mode) == 0o600

    # In place: the settings go back, but neither a revocation nor the deletion of a sample does.
    run_cli("-n", node.directory.path, "fleet", "revoke", stolen_id)
    run_cli("-n", node.directory.path, "set", "name=renamed")
    node.client.delete_samples(paths=[added_path])
    result = run_cli_json(node, "restore", archive_path)
    assert result["data_files"] == 0 and not added_path.exists()
    assert "renamed" in (node.directory.path / "before-restore-1/opl.toml").read_text()
    assert [node.get_status()[key] for key in ("id", "name", "pid")] == [
        status["id"],
        "node1",
        status["pid"],
    ]
    assert stolen_id in node.directory.fleet_log_path.read_text()

    # On a new card, after the peer has learned a label that the backup lacks.
    fashion_mnist.write_image_directory(data_path, ["dress"], 60, 0)
    wait_until(lambda: get_model_labels(peer) == {"trouser", "coat", "dress"})
    node.stop()
    shutil.rmtree(node.directory.path)
    shutil.rmtree(data_path)
    assert run_cli_json(node, "restore", archive_path)["data_files"] == 121
    assert added_path.read_bytes() == image_path.read_bytes()
    node.start()
    assert wait_until_settled(node)["id"] == status["id"]
    assert node.client.predict(image_path)["label"] == prediction["label"]
    wait_until(lambda: get_model_labels(peer) == {"trouser", "coat"})
    wait_until(lambda: stolen_id in node.directory.fleet_log_path.read_text())
    assert run_cli("-n", node.directory.path, "token").startswith("opl2-")
