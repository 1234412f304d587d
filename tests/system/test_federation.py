"""Real nodes, a real SuperLink with TLS, and the app that `opl-cli flower app` writes."""

import json
import ssl
import urllib.error
import urllib.request
from importlib.util import find_spec

import pytest

from benchmarks.flower_strategies import run_cases
from opl.lab.daemons import reserve_port
from opl.lab.superlink import SuperLinkProcess
from opl.protocol.identity import FleetIdentity
from tests import fashion_mnist
from tests.hwprobe.board_emulation import write_emulated_board
from tests.system.driver import (
    get_event_details,
    get_model_labels,
    get_worker_processes,
    run_cli,
    run_cli_failure,
    wait_until,
)

pytestmark = pytest.mark.skipif(not find_spec("flwr"), reason="Flower needs Python 3.11")

LABELS = ["trouser", "t-shirt", "dress", "coat"]
SHARED_LABELS = ["coat", "t-shirt", "trouser"]


def start_client(fleet, superlink, name, labels, sample_count, extra_settings=None):
    """Start a node in a fleet of its own, so that it can learn only through the server."""
    data_path = fashion_mnist.write_npz(fleet.root / f"{name}.npz", labels, sample_count)
    settings = {
        "name": name,
        "data.path": str(data_path),
        "model.source": "cnn",
        "model.size": fashion_mnist.SMALL_IMAGE_SIZE,
        "learning.enabled": False,
        **superlink.node_settings,
        **(extra_settings or {}),
    }
    daemon = fleet.add_node(settings, FleetIdentity.generate_random())
    daemon.start()
    return daemon


def get_join_events(daemon):
    details = get_event_details(daemon, "federation")
    return [detail for detail in details if detail.startswith("joined")]


def test_nodes_of_separate_fleets_learn_through_flower(fleet, tmp_path):
    app_directory = tmp_path / "app"
    output_path = tmp_path / "global.onnx"
    marker_path = tmp_path / "client_app_ran"
    write_emulated_board(tmp_path / "sys", "pi4").set_temperature(81)
    with SuperLinkProcess(tmp_path / "server") as superlink:
        learner_settings = {"learning.enabled": True, "learning.max_steps": 0}
        learner = start_client(fleet, superlink, "learner", ["trouser"], 30, learner_settings)
        holder_settings = {"data.share": SHARED_LABELS}
        holder = start_client(fleet, superlink, "holder", LABELS, 150, holder_settings)
        overheated_settings = {"hardware.sysfs_root": str(tmp_path / "sys")}
        start_client(fleet, superlink, "overheated", ["dress"], 20, overheated_settings)
        app_options = (
            f"--data={tmp_path}/holder.npz",
            "--model=cnn",
            f"--set=model.size={fashion_mnist.SMALL_IMAGE_SIZE}",
            f"--labels={','.join(LABELS)}",
        )
        app_report = json.loads(run_cli("flower", "app", app_directory, *app_options, "--json"))
        assert list(app_report["arrays"])[::7] == ["conv1.weight", "head.bias"]
        # A node must never run the code that comes with a run.
        client_code = f"open({str(marker_path)!r}, 'w')\napp = None\n"
        (app_directory / "federation/client.py").write_text(client_code)
        wait_until(lambda: get_model_labels(learner) and all(map(get_join_events, fleet)))

        config = {"rounds": 2, "min-nodes": 3, "local-epochs": 5, "out": str(output_path)}
        log = "\n".join(superlink.run_app(app_directory, config | {"evaluate": False}))
        assert log.count("aggregate_train: Received 2 results and 1 failures") == 2, log
        assert "overheated declines: hot: " in log
        assert output_path.exists()
        assert not marker_path.exists()
        # No client contributed samples of `dress`, so the node does not serve that label.
        wait_until(lambda: get_model_labels(learner) == set(SHARED_LABELS))
        assert "Flower run" in get_event_details(learner, "promotion")[-1]
        images = fashion_mnist.load_images("coat", "test")[:20]
        predicted_labels = [learner.client.predict(image)["label"] for image in images]
        assert predicted_labels.count("coat") > 10

        children = get_worker_processes(holder)
        next(child for child in children if "supernode" in str(child.cmdline())).kill()
        wait_until(lambda: len(get_join_events(holder)) == 2)
        first_event, second_event = get_join_events(holder)
        assert first_event == second_event  # with the same Flower node ID


def test_superlink_without_tls_is_joined_only_with_insecure_setting(fleet, tmp_path):
    superlink = SuperLinkProcess(tmp_path / "server")
    node = start_client(fleet, superlink, "client", LABELS[:2], 20)
    superlink.start("--insecure")
    try:
        wait_until(lambda: "federation.insecure=true" in str(get_event_details(node, "problem")))
        assert not get_join_events(node)
        run_cli("-n", node.directory.path, "set", "federation.insecure=true")
        wait_until(lambda: get_join_events(node))
    finally:
        superlink.kill()


def test_registered_node_joins_through_the_proxy_and_clips_as_asked(fleet, tmp_path):
    superlink = SuperLinkProcess(tmp_path / "server")
    key_path = tmp_path / "client.pub"
    superlink.start("--enable-supernode-auth")
    try:
        proxy_address = f"127.0.0.1:{(proxy_port := reserve_port())}"
        superlink.start_fleet_proxy("127.0.0.1", proxy_port)
        context = ssl.create_default_context(cafile=superlink.ca_certificate_path)
        with pytest.raises(urllib.error.HTTPError, match="404"):
            urllib.request.urlopen(
                f"https://{proxy_address}/v1/control/list-runs", b"", context=context
            )
        proxy_settings = {"federation.superlink": proxy_address}
        node = start_client(fleet, superlink, "client", LABELS[:2], 20, proxy_settings)
        key_path.write_text(run_cli("-n", node.directory.path, "flower", "key"))
        wait_until(lambda: "only registered nodes" in str(get_event_details(node, "problem")))
        assert not get_join_events(node)
        output = " ".join(superlink.run_flwr_command("supernode", "register", str(key_path)))
        flower_node_id = wait_until(lambda: get_join_events(node))[0].split()[-1]
        assert flower_node_id in output

        size_option = f"--set=model.size={fashion_mnist.SMALL_IMAGE_SIZE}"
        data_option = f"--data={tmp_path}/client.npz"
        run_cli("flower", "app", tmp_path / "app", data_option, "--model=cnn", size_option)
        names = (
            "DifferentialPrivacyClientSideAdaptiveClipping",
            "dp-epsilon=1.0",
            "clipping_norm=nan",
        )
        results = run_cases(superlink, tmp_path / "app", 1, 1, names)
    finally:
        superlink.kill()
    (clipped,), (unknown,), (invalid,) = (results[name]["replies"] for name in names)
    assert 0.9 * clipped["clipping_norm"] < clipped["norm"] <= clipped["clipping_norm"]
    assert clipped["norm_bit"] == 1
    assert "'dp-epsilon' requests a privacy mechanism" in unknown["error"]
    assert "invalid config: clipping_norm" in invalid["error"]


def test_missing_or_invalid_certificate_is_named_in_error(tmp_path):
    node_directory = tmp_path / "node"
    certificate_path = tmp_path / "ca.crt"
    assignment = f"federation.certificate={certificate_path}"
    assert "ca.crt: No such file" in run_cli_failure("init", node_directory, f"--set={assignment}")
    run_cli("init", node_directory)
    certificate_path.write_text("not a certificate")
    error_line = run_cli_failure("-n", node_directory, "set", assignment)
    assert f"cannot use {certificate_path}: not a PEM certificate" in error_line
