"""Listing, adding, relabelling and deleting samples, through `opl-cli`, HTTP and the client."""

import base64
import hashlib
import json

import pytest

from opl.protocol.errors import InvalidInputError
from opl.trainers.data.paths import encode_label_directory
from tests import fashion_mnist
from tests.system.driver import (
    request_api,
    run_cli_failure,
    run_cli_json,
    start_node,
    wait_until,
    wait_until_settled,
)


def get_label_counts(node):
    return wait_until_settled(node)["data"]["labels"]


def test_files_are_added_moved_and_removed(fleet, tmp_path):
    root = fashion_mnist.write_image_directory(tmp_path / "data", ["coat", "dress"], 5, 0)
    outside = (
        fashion_mnist.write_image_directory(tmp_path / "outside", ["trouser"], 4, 0) / "trouser"
    )
    new_paths = sorted(outside.iterdir())
    coat_paths = sorted((root / "coat").iterdir())
    node = start_node(fleet, data__path=str(root))
    wait_until_settled(node)
    client = node.client

    added = run_cli_json(node, "sample", "add", "trouser", *new_paths[:2])
    assert added[0]["id"] == hashlib.blake2b(new_paths[0].read_bytes(), digest_size=8).hexdigest()
    assert str(client.add_sample("trouser", new_paths[0])) == added[0]["path"]
    assert get_label_counts(node) == {"trouser": 2, "coat": 5, "dress": 5}
    listed = run_cli_json(node, "sample", "list", "trouser")
    assert listed == [{**result, "label": "trouser", "line": None} for result in added]

    # The user's own file moves, although the directory has another file with its name.
    content = coat_paths[0].read_bytes()
    (root / "dress" / "taken.png").write_bytes(new_paths[3].read_bytes())
    coat_paths[0].rename(root / "coat" / "taken.png")
    assert client.add_sample("dress", (content, "png")).read_bytes() == content
    assert get_label_counts(node) == {"trouser": 2, "coat": 4, "dress": 7}

    # No scan comes between these.
    for label in ("coat", "dress", "trouser"):
        client.add_sample(label, new_paths[2])
    assert get_label_counts(node) == {"trouser": 3, "coat": 4, "dress": 7}

    selection = (added[0]["id"], coat_paths[1], new_paths[1])
    changes = run_cli_json(node, "sample", "relabel", "../Shirt", *selection)
    assert [change["action"] for change in changes] == ["moved"] * 3
    assert (root / encode_label_directory("../shirt") / coat_paths[1].name).exists()
    assert get_label_counts(node) == {"../shirt": 3, "trouser": 1, "coat": 3, "dress": 7}

    assert "no sample has the ID" in run_cli_failure(
        "-n", node.directory.path, "sample", "delete", coat_paths[2], "0" * 16
    )
    for selection, message in [
        ({"paths": [f"../outside/trouser/{new_paths[0].name}"]}, "outside the data directory"),
        ({"paths": [root]}, "no sample is in the file"),
        ({"labels": "coat"}, "must be a list"),
        ({"ids": ["x"]}, "16 hexadecimal digits"),
        ({}, "no sample is selected"),
    ]:
        with pytest.raises(InvalidInputError, match=message):
            client.delete_samples(**selection)
    assert request_api(node, "POST", "/v1/samples/delete", b'{"label": "coat"}')[0] == 400

    body = json.dumps({"contents": [base64.b64encode(coat_paths[2].read_bytes()).decode()]})
    assert request_api(node, "POST", "/v1/samples/delete", body)[1][0]["action"] == "removed"
    run_cli_json(node, "sample", "delete", "--label", "dress")
    assert get_label_counts(node) == {"../shirt": 3, "trouser": 1, "coat": 2}
    assert len(list(root.glob("*/*"))) == 6

    # A link leads out of the data directory, so its files stay.
    (root / "linked").symlink_to(outside)
    wait_until(lambda: "linked" in get_label_counts(node))
    assert {change["action"] for change in client.delete_samples(labels=["linked"])} == {
        "overridden"
    }
    assert "linked" not in get_label_counts(node)
    assert sorted(outside.iterdir()) == new_paths


def test_sample_is_not_added_to_an_empty_mount_point(fleet, tmp_path):
    root = fashion_mnist.write_image_directory(tmp_path / "data", ["coat", "dress"], 5, 0)
    node = start_node(fleet, data__path=str(root))
    wait_until_settled(node)
    sample_path = root.rename(tmp_path / "drive") / "coat" / "0.png"
    root.mkdir()
    with pytest.raises(InvalidInputError, match=r"check that it is mounted.*source\.json"):
        node.client.add_sample("coat", sample_path)
    assert not any(root.iterdir())

    (node.directory.path / "index" / "source.json").unlink()
    node.client.add_sample("coat", sample_path)
    assert get_label_counts(node) == {"coat": 1}


def test_table_rows_get_overrides_that_survive_a_rebuilt_index(fleet, tmp_path):
    table_path = tmp_path / "log.csv"
    rows = [f"{index * 7 % 20}.5,{index % 7},{'ab'[index % 2]}\n" for index in range(20)]
    table_path.write_text("".join(["x,y,label\n", *rows]))
    content = table_path.read_bytes()
    node = start_node(fleet, data__path=str(table_path))
    wait_until_settled(node)
    id_by_line = {sample["line"]: sample["id"] for sample in node.client.list_samples()}
    assert list(id_by_line) == list(range(2, 22))

    node.client.delete_samples(ids=[id_by_line[2]])
    for label in ("b", "c"):
        node.client.relabel_samples(label, ids=[id_by_line[4], id_by_line[6]])
    node.client.relabel_samples("a", ids=[id_by_line[6]])
    node.client.relabel_samples("d", labels=["b"])
    assert get_label_counts(node) == {"a": 8, "c": 1, "d": 10}
    assert table_path.read_bytes() == content

    node.stop()
    (node.directory.index_path / "index.db").unlink()
    node.start()
    assert get_label_counts(node) == {"a": 8, "c": 1, "d": 10}


def test_label_of_an_archive_is_deleted(fleet):
    node = start_node(fleet, ["coat", "dress"], count=5)
    wait_until_settled(node)
    node.client.delete_samples(labels=["coat"])
    assert get_label_counts(node) == {"dress": 5}
