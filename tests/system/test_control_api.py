"""The control API, through the Python client."""

import io
import json
import os
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from opl.daemon.client import Client, NotRunning, OplError
from opl.protocol.errors import UnavailableError
from tests import fashion_mnist
from tests.system.driver import (
    get_event_details,
    get_model_labels,
    request_api,
    run_cli,
    start_node,
    wait_until,
    wait_until_settled,
)

EXAMPLE_PATH = Path(__file__).parents[2] / "examples" / "camera_loop.py"


def encode_png(pixels):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    return buffer.getvalue(), "png"


def test_program_adds_samples_to_an_empty_node_and_gets_predictions(seeded_fleet, tmp_path):
    (data_path := tmp_path / "samples").mkdir()
    node = start_node(
        seeded_fleet, learning_enabled=True, data__path=str(data_path), network__mdns=False
    )
    wait_until_settled(node)
    assert stat.S_IMODE((node.directory.path / "control.sock").stat().st_mode) == 0o660
    client, frame = Client(node.directory.path), fashion_mnist.load_images("trouser", "test")[0]
    events = client.events()
    for trouser, coat in zip(
        *(fashion_mnist.load_images(label)[:100] for label in ("trouser", "coat")), strict=True
    ):
        client.add_sample("Trouser", encode_png(trouser))
        assert client.add_sample("../coat", coat).parent.parent == data_path
    assert next(event for event in events if event["event"] == "promotion")
    wait_until(
        lambda: wait_until_settled(node)["data"]["labels"] == {"../coat": 100, "trouser": 100}
    )

    prediction = client.predict(frame)
    assert (prediction["label"], prediction["unknown"]) == ("trouser", False)
    assert client.predict(encode_png(frame)) == prediction
    noise = np.random.default_rng(0).integers(0, 256, (20, 28, 28), np.uint8)
    assert sum(client.predict(pixels)["unknown"] for pixels in noise) >= 15
    assert client.predict(np.kron(frame, np.ones((16, 16), np.uint8)))["label"] == "trouser"
    with pytest.raises(OplError, match="image"):
        client.predict((b"not a picture", "png"))
    with pytest.raises(OplError, match=r"got text; .* give a file as Path\("):
        client.predict(str(next((data_path / "trouser").iterdir())))

    frames = (
        fashion_mnist.write_image_directory(tmp_path / "frames", ["trouser"], 5, 300) / "trouser"
    )
    command = [sys.executable, EXAMPLE_PATH, node.directory.path, frames, "--fps", "100"]
    assert "trouser" in subprocess.run(command, capture_output=True, text=True, check=True).stdout

    node.stop()
    with pytest.raises(NotRunning):
        client.status()
    node.start()
    wait_until_settled(node)
    assert client.predict(frame)["label"] == "trouser"
    client.close()


def test_arrays_keep_the_order_of_the_nodes_own_columns(fleet, tmp_path):
    def write_table(name, columns):
        noise = np.random.default_rng(0).normal(size=(80, 2)) / 10
        rows = [
            f"{a + n % 2:.3f},{b + 1 - n % 2:.3f},{columns[1 - n % 2]}"
            for n, (a, b) in enumerate(noise)
        ]
        (tmp_path / name).write_text("\n".join([f"{columns[0]},{columns[1]},label", *rows]))
        return str(tmp_path / name)

    # Each label is the name of the column that is high. The model takes the peer's order.
    start_node(fleet, data__path=write_table("theirs.csv", ["wind", "rain"]))
    node = start_node(fleet, learning_enabled=True, model__source="mlp")
    wait_until(lambda: get_model_labels(node))
    run_cli(
        "-n", node.directory.path, "set", f"data.path={write_table('ours.csv', ['rain', 'wind'])}"
    )
    assert wait_until_settled(node)["columns"] == ["rain", "wind"]
    assert node.client.predict(np.array([1.0, 0.0]))["label"] == "rain"
    assert node.client.predict({"Wind": 1.0, "rain": 0.0})["label"] == "wind"


def test_empty_node_describes_its_api_and_predicts_nothing(fleet):
    node = start_node(fleet)
    status, document = wait_until_settled(node), request_api(node, "GET", "/v1/openapi.json")[1]
    assert set(document["components"]["schemas"]["Status"]["required"]) == status.keys()
    operations = {path: item.get("post") for path, item in document["paths"].items()}
    assert [parameter["name"] for parameter in operations["/v1/adapt"]["parameters"]] == ["block"]
    for path in ("/v1/predict", "/v1/tree/shards", "/v1/tree/deploy", "/v1/tree/classify"):
        assert operations[path]["requestBody"]["content"]
    with pytest.raises(OplError, match="no label has been learned"):
        node.client.predict(fashion_mnist.load_images("trouser")[0])


def test_damage_is_recorded_and_the_newest_intact_model_is_served(fleet):
    node = start_node(fleet, ["trouser", "coat"], learning_enabled=True)
    wait_until_settled(node)
    neighbour = start_node(fleet, ["dress"])
    wait_until(lambda: len(get_model_labels(node)) == 3)
    neighbour.stop()
    node.stop()

    node.directory.database_path.write_bytes(b"bad" * 5000)
    node.start()
    wait_until_settled(node)
    assert len(get_model_labels(node)) == 3
    assert "opl.db is damaged" in get_event_details(node, "damage")[0]

    manifests = (
        json.loads(path.read_bytes())
        for path in node.directory.blobs_path.iterdir()
        if path.read_bytes().startswith(b'{"parts"')
    )
    heads = {manifest["parts"]["head"]["shards"][0] for manifest in manifests}
    for head in heads:
        if b"dress" in (node.directory.blobs_path / head).read_bytes():
            (node.directory.blobs_path / head).write_bytes(b"bad")
    assert node.client.predict(fashion_mnist.load_images("trouser")[0])["label"] == "trouser"
    assert "version 2 was dropped" in get_event_details(node, "damage")[1]


def test_unreadable_blobs_are_reported_kept_and_retried(fleet):
    node = start_node(fleet, ["trouser", "coat"], learning_enabled=True)
    model = wait_until_settled(node)["model"]
    image = fashion_mnist.load_images("trouser")[0]
    node.stop()
    backup_path = node.directory.path / "opl.db.spare"
    backup = backup_path.read_bytes()
    blob_paths = list(node.directory.blobs_path.iterdir())
    for path in blob_paths:
        path.chmod(0)

    # Permissions bind root only once it has lost these capabilities.
    wrapper = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"]
    node.start(*(wrapper if os.geteuid() == 0 else []))
    (notice,) = wait_until(node.get_status)["notices"]
    assert "cannot read the stored models" in notice
    assert "Permission denied" in notice
    with pytest.raises(UnavailableError, match="Permission denied"):
        node.client.predict(image)

    for path in blob_paths:
        path.chmod(0o644)
    assert node.client.predict(image)["label"] == "trouser"
    wait_until(lambda: not node.get_status()["notices"])
    assert wait_until_settled(node)["model"] == model
    assert backup_path.read_bytes() == backup
    assert get_event_details(node, "damage") == []
