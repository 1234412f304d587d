"""Rewrites `fixtures/` with the daemons and commands of a released commit.

    python -m tests.released.regenerate c9eae50

Keys, timestamps and training order are random, so each run gives different, equivalent files.
The source strings below run in the release's processes, and use that release's module names.
"""

import argparse
import json
import shutil
import sqlite3
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from PIL import Image
from safetensors.numpy import load_file

from tests.released.comparison import collect_field_types
from tests.released.harness import (
    ARCHIVE_NAME,
    FIXTURES,
    ROOT_PLACEHOLDER,
    Workspace,
    count_requests,
    extract_fixtures,
    install_release,
    read_stored_state,
    replace_stored_paths,
    run_superlink,
    wait_until,
)
from tests.released.json_commands import collect_json_outputs

LABELS = ("red", "green", "blue", "amber", "violet", "grey")
COLUMNS = ("x0", "x1", "x2", "x3", "x4", "x5")
STATE_KEYS = {
    *("acquaintances", "board", "claims", "columns", "directories", "drift", "flower node"),
    *("held", "initial", "notes", "spending"),
    *("checkpoint", "pupil", "taught", "trial1", "trial2", "trial3"),
}
ROW_SETTINGS = {"model.source": "../initial.onnx", "learning.blocks": "all", "storage.cache_mb": 0}
IMAGE_SETTINGS = {"model.source": "cnn", "model.size": 8, "learning.max_steps": 0}

# Logs each text frame that a daemon sends, and saves link statistics at once, not after 600 s.
DAEMON_PREAMBLE = """
import aiohttp, aiohttp.web, opl.daemon.surroundings
opl.daemon.surroundings._SAVING = 0.0
def record_frames(websocket_class):
    send_str = websocket_class.send_str
    def send_and_record(self, text):
        with open({log_path!r}, "a") as log:
            log.write(text + "\\n")
        return send_str(self, text)
    websocket_class.send_str = send_and_record
record_frames(aiohttp.ClientWebSocketResponse)
record_frames(aiohttp.web.WebSocketResponse)
"""

DESCRIBE_INTERFACES = """
import json, sys, typing, click
from opl.daemon.cli.main import cli
from opl.daemon.settings import Settings
from opl.protocol import advert, messages
from opl.protocol.identity import Fleet

def describe_commands(command, words=()):
    options = [each for each in command.params if isinstance(each, click.Option)]
    yield " ".join(words), {
        flag: list(getattr(option.type, "choices", ()))
        for option in options for flag in option.opts + option.secondary_opts
    }
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from describe_commands(command.get_command(context, name), (*words, name))

def describe_settings(schema, defaults, prefix=""):
    for name, field in schema["properties"].items():
        if "$ref" in field:
            table = settings_schema["$defs"][field["$ref"].rpartition("/")[2]]
            yield from describe_settings(table, defaults[name], f"{name}.")
        else:
            choices = [x for option in field.get("anyOf", [field]) for x in option.get("enum", [])]
            yield prefix + name, choices or [x for x in [defaults[name]] if x is not None]

token, node_id, labels, constructed = map(json.loads, sys.argv[1:])
fleet, settings_schema = Fleet.from_token(token), Settings.model_json_schema()
default_settings = Settings(name="a").model_dump(mode="json")
print(json.dumps({
    "commands": dict(describe_commands(cli)),
    "settings": dict(describe_settings(settings_schema, default_settings)),
    "message_types": list(messages._parser().json_schema()["discriminator"]["mapping"]),
    "messages": [messages.parse(json.dumps(each)).model_dump_json() for each in constructed] + [
        messages.Close(reason=x, retry_after=1.5).model_dump_json()
        for x in typing.get_args(messages.Reason)
    ],
    "adverts": {
        "token": token, "id": node_id, "labels": labels, "port": 4765,
        "mdns_service": advert.SERVICE_TYPE,
        "mdns_txt": advert.Advert(
            id=node_id, fleet=fleet.tag, counter=7, kind="rows", accepting=True,
            sketch=advert.sketch_labels(fleet, labels),
        ).to_txt(),
        "beacon": advert.write_beacon(fleet, node_id, 4765).hex(),
        "bluetooth_service_data": {
            uuid: data.hex() for uuid, data in
            advert.RadioAdvert.of(fleet, node_id, True, labels).to_service_data().items()
        },
    },
}))
"""

# Values for the settings that have no default, and alternative forms of others.
SETTING_EXAMPLES = {
    "data.path": ["photos"],
    "data.label_column": ["label"],
    "data.columns": [["x0", "x1"]],
    "data.share": [["red"]],
    "model.size": [8, [8, 16]],
    "model.mean": [0.5, [0.4, 0.5, 0.6]],
    "model.std": [0.5, [0.4, 0.5, 0.6]],
    "model.source": ["cnn", "hf:owner/name"],
    "learning.blocks": ["all", ["conv1"]],
    "learning.rate": [0.01],
    "enrichment.credential": ["client.pem"],
    "federation.certificate": ["ca.crt"],
    "edge.deadline": [60.0],
    "edge.most": [5],
    "edge.joules": [100.0],
    "edge.join": ["any"],
    "engine.threads": [2],
    "network.port": [0],
    "network.bluetooth": ["on", "off", "hci1"],
    "network.peers": [["host", "host:4765", "[::1]:4765"]],
    "dashboard.port": [0],
    "hardware.throttle_celsius": [70.0],
    "hardware.memory_reserve_megabytes": [100],
    "hardware.quiet_hours": ["22:00-07:00"],
}

# Messages that need a radio, an edge, a failure or a race. The release's code serialises them.
_NODE_ID, _DIGEST = "a" * 24, "0" * 64
CONSTRUCTED_MESSAGES = [
    {"type": "hello", "port": 4765, "hosts": ["192.0.2.1"]},
    {"type": "profile", "name": "a", "run": "1", "group": {"edge": _NODE_ID, "memory": 1024}},
    {"type": "invite", "labels": ["red"], "round": _DIGEST},
    {"type": "offer"},
    {"type": "want", "digests": [_DIGEST], "held": {_DIGEST: 100}},
    {"type": "shard", "digest": _DIGEST, "more": True, "payload": 100},
    {"type": "summarise", "labels": ["red"], "rank": 4},
    {"type": "gradient", "blocks": [], "batch": 16, "shares": {"red": 1}, "precision": "int8"},
    {"type": "update", "loss": 0.5, "samples": 20, "memory": 1024, "joules": 2.5},
    {
        "type": "classified",
        "number": 1,
        "failure": {"board": _NODE_ID, "cause": {"reason": "hot"}},
    },
]

rng = np.random.default_rng(0)


def write_rows(path, labels, count, names=None):
    """Each label is two opposite clusters, so that training the trunk improves the accuracy."""
    lines = []
    for label, name in zip(labels, names or labels, strict=True):
        rows = rng.normal(0, 0.4, (count, len(COLUMNS)))
        rows[:, LABELS.index(label)] += rng.choice([-2.5, 2.5], count)
        lines += [",".join([*(f"{value:.2f}" for value in row), name]) for row in rows]
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join([",".join([*COLUMNS, "label"]), *rng.permutation(lines), ""]))


def generate_images(label, count):
    pattern = np.random.default_rng(LABELS.index(label)).integers(0, 2, (8, 8)) * 140 + 50
    return np.uint8(np.clip(pattern + rng.normal(0, 50, (count, 8, 8)), 0, 255))


def write_image_array(path, labels, count):
    images = np.concatenate([generate_images(label, count) for label in labels])
    np.savez(path, x=images, y=np.repeat(range(len(labels)), count), classes=labels)


def write_image_files(directory, labels, count, prefix):
    for label in labels:
        (directory / label).mkdir(parents=True, exist_ok=True)
        for index, image in enumerate(generate_images(label, count)):
            Image.fromarray(image).save(directory / label / f"{prefix}{index}.png")


def write_initial_model(path):
    """A perceptron of 400 weights. A checkpoint of the smallest built-in model takes 1 MB."""
    widths, nodes, weights, name = (len(COLUMNS), 16, 16, 2), [], [], "input"
    for layer in range(3):
        matrix = rng.normal(0, widths[layer] ** -0.5, widths[layer : layer + 2][::-1])
        bias = np.full(widths[layer + 1], 0.5)
        names = f"dense{layer}.weight", f"dense{layer}.bias"
        weights += map(numpy_helper.from_array, map(np.float32, (matrix, bias)), names)
        nodes.append(helper.make_node("Gemm", [name, *names], [name := f"sum{layer}"], transB=1))
        if layer < 2:
            nodes.append(helper.make_node("Relu", [name], [name := f"relu{layer}"]))
    inputs, outputs = (
        [helper.make_tensor_value_info(tensor, onnx.TensorProto.FLOAT, ["batch", width])]
        for tensor, width in (("input", widths[0]), (name, widths[-1]))
    )
    graph = helper.make_graph(nodes, "perceptron", inputs, outputs, weights)
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)


def write_inputs(root):
    sensors = {
        "firmware/devicetree/base/model": "Raspberry Pi 4 Model B",
        "firmware/devicetree/base/serial-number": "10000000c0ffee01",
        "class/thermal/thermal_zone0/type": "cpu-thermal",
        "class/thermal/thermal_zone0/temp": "45000",
    }
    for name, text in sensors.items():
        (root / "sys" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "sys" / name).write_text(text)
    write_initial_model(root / "initial.onnx")
    write_rows(root / "test.csv", LABELS[:4], 12)
    write_rows(root / "tree_data.csv", LABELS[:4], 60)
    (root / "malformed.csv").write_text((root / "test.csv").read_text() + "1,2,3,4,5,text,red\n")
    write_image_array(root / "test_images.npz", LABELS[:4], 10)
    write_image_array(root / "images_a.npz", LABELS[:2], 60)
    write_image_array(root / "images_b.npz", LABELS[2:4], 60)
    (root / "scenario.toml").write_text(
        'data = "images_a.npz"\ntest = "test_images.npz"\nsamples = 30\nepochs = 1\n'
        "[settings]\nlearning.max_steps = 0\n[sim]\nduration = 60\n"
        '[[nodes]]\nlabels = ["red"]\n[[nodes]]\nlabels = ["green"]\n'
    )


def create_row_node(workspace, name, labels, settings, token=None, names=None):
    write_rows(workspace.root / f"{name}_data/rows.csv", labels, 100, names)
    settings = ROW_SETTINGS | {"data.path": f"../{name}_data"} | settings
    return workspace.create_node(name, settings, token)


def read_checkpoint_steps(node):
    state_blob = read_stored_state(node.directory)["checkpoint"].split()[1]
    progress = load_file(node.directory / "blobs" / state_blob)["progress"]
    return json.loads(progress.tobytes())["steps"]


def generate_learning_nodes(workspace):
    """Write the nodes that learn from rows, the tree and the exported model."""
    root, release = workspace.root, workspace.installation
    no_learning, no_training = {"learning.enabled": False}, {"learning.max_steps": 0}
    learner = create_row_node(workspace, "learner", LABELS[:2], no_training).start()
    token = learner.run_cli("token").strip()
    peer = create_row_node(workspace, "peer", LABELS[2:4], no_learning, token).start()
    blocked = create_row_node(workspace, "blocked", LABELS[4:5], no_learning, token).start()

    learner.wait_until_settled()
    learner.connect_to(peer, blocked)
    learner.wait_until_settled(2)
    learner.run_cli("peers", "block", "blocked")
    learner.wait_until_settled(1)
    learner.connect_to(peer)
    learner.edit_settings({"learning.max_steps": 300})
    learner.wait_until_settled(1)

    options = "--data", root / "tree_data.csv", "--model", root / "initial.onnx", "--boards", 3
    release.run_cli("tree", "plan", root / "tree", *options)
    release.run_cli("tree", "train", root / "tree")
    peer.edit_settings({"tree.serve": True})
    learner.edit_settings({"tree.send": True})
    learner.connect_to(peer)  # a reload may have changed its port
    learner.wait_until_settled(1)
    learner.run_cli("tree", "deploy", root / "tree")
    learner.run_cli("tree", "predict", root / "test.csv")
    learner.run_cli("model", "export", root / "exported.onnx")
    peer.stop()
    wait_until(lambda: learner.get_status()["peers"] == 0)
    learner.stop()
    shutil.copytree(learner.directory, root / "rolled_back")
    workspace.open_node("rolled_back").run_cli("model", "rollback")
    peer.start()

    averaging = create_row_node(
        workspace, "averaging", LABELS[:2], {"learning.strategy": "average"}, token
    )
    averaging.connect_to(peer)
    averaging.start().wait_until_settled(1)
    averaging.stop()

    training = create_row_node(workspace, "training", LABELS[:2], {}, token)
    training.connect_to(peer)
    training.start()
    peer_id = peer.get_status()["id"]
    wait_until(lambda: count_requests(training.client.records(), peer_id, "gradient") >= 100)
    training.stop()

    # Ten partial rounds fill the three slots of trunks that wait for the summary of `peer`.
    others = [
        create_row_node(workspace, name, labels, no_learning, token).start()
        for name, labels in (("other1", LABELS[4:5]), ("other2", LABELS[5:]))
    ]
    partial = create_row_node(workspace, "partial", LABELS[:2], no_training, token)
    partial.connect_to(peer, *others)
    partial.start().wait_until_settled(3)
    for node in (partial, peer, *others):
        node.stop()
    partial.edit_settings({"learning.max_steps": None})
    for index in range(10):
        other = others[index % 2].start()
        partial.connect_to(other)
        partial.start().wait_until_settled(1)
        partial.stop()
        other.stop()
    for node in (blocked, *others):
        node.stop()
        shutil.rmtree(node.directory)
        shutil.rmtree(f"{node.directory}_data")


def generate_ledger_node(workspace):
    """After the first scan, remove one shared sample of `red`, and add five of `green`."""
    node = create_row_node(workspace, "ledger", LABELS[:2], {"learning.enabled": False})
    node.start().wait_until_settled()
    node.stop()
    path = workspace.root / "ledger_data/rows.csv"
    shutil.copy(path, workspace.root / "ledger_original_rows.csv")
    lines = path.read_text().splitlines(keepends=True)
    lines.remove(next(line for line in lines if "red" in line))
    path.write_text("".join(lines))
    write_rows(workspace.root / "ledger_data/new.csv", ["green"], 5)
    data = node.start().wait_until_settled()["data"]
    assert all(data["shared"][label] < data["labels"][label] for label in LABELS[:2]), data
    node.stop()


def generate_enrichment_nodes(workspace):
    root, address = workspace.root, workspace.reserve_address()
    write_image_array(root / "pool.npz", LABELS[:3], 100)
    settings = {"data.path": "../pool.npz", "learning.enabled": False, "enrichment.listen": address}
    server = workspace.create_node("enrichment_server", settings).start()
    server.run_cli("enrich", "grant", root / "granted.pem")
    write_image_files(root / "client_data", LABELS[:2], 5, "first")
    settings = IMAGE_SETTINGS | {"data.path": "../client_data", "enrichment.automatic": False}
    client = workspace.create_node("enrichment_client", settings).start()
    client.run_cli("enrich", "connect", address, root / "granted.pem")
    client.wait_until_settled()
    client.run_cli("enrich")
    write_image_files(root / "client_data", LABELS[:2], 4, "second")
    wait_until(lambda: client.get_status()["data"]["labels"] == dict.fromkeys(LABELS[:2], 9))
    client.wait_until_settled()
    client.run_cli("enrich")
    client.wait_until_settled()
    client.stop()
    server.stop()
    (root / "granted.pem").unlink()
    write_image_files(root / "client_new_data", LABELS[:2], 3, "third")
    return client.run_cli("token").strip()


def generate_federation_node(workspace, token):
    """Write a Flower app, and a node that learned two labels from another client through it."""
    root, release = workspace.root, workspace.installation
    release.run_cli("flower", "certificates", root / "certificates", "localhost")
    options = "--data", root / "test_images.npz", "--model", "cnn", "--set", "model.size=8"
    release.run_cli("flower", "app", root / "flower_app", *options)
    with run_superlink(workspace) as (address, run_app):
        settings = IMAGE_SETTINGS | {
            "federation.superlink": address,
            "federation.certificate": "../certificates/ca.crt",
            "storage.cache_mb": 0,
        }
        node = workspace.create_node(
            "federated", settings | {"data.path": "../images_a.npz"}, token
        )
        write_image_array(root / "other.npz", LABELS[:4], 60)
        settings |= {"data.path": "../other.npz", "learning.enabled": False}
        other = workspace.create_node("other", settings)
        node.start().wait_until_settled()
        other.start()
        run_config = {"rounds": 5, "local-epochs": 4, "out": str(root / "flower_home/out.onnx")}
        log = run_app(root / "flower_app", run_config)
        assert "Received 2 results and 0 failures" in log, log
        wait_until(lambda: node.get_status()["model"]["labels"], lambda labels: len(labels) == 4)
        node.wait_until_settled()
        node.stop()
        other.stop()
    shutil.rmtree(other.directory)
    (root / "other.npz").unlink()
    shutil.rmtree(root / "flower_home")
    shutil.rmtree(root / "flower_app/federation/__pycache__", ignore_errors=True)


def write_archive(workspace):
    """Remove logs, addresses and the temporary directory's path, then archive the files."""
    root, state_keys = workspace.root, set()
    addresses = "network.peers", "enrichment.server", "enrichment.listen", "federation.superlink"
    for path in root.glob("*/opl.toml"):
        workspace.open_node(path.parent.name).edit_settings(dict.fromkeys(addresses))
        state_keys |= read_stored_state(path.parent).keys()
    assert state_keys == STATE_KEYS, f"missing or unknown state keys: {state_keys ^ STATE_KEYS}"
    for path in root.glob("*.log"):
        path.unlink()
    replace_stored_paths(root, str(root), ROOT_PLACEHOLDER)
    tree_path = root / "tree/tree.json"
    tree_path.write_text(tree_path.read_text().replace(str(root), ROOT_PLACEHOLDER))
    with tarfile.open(FIXTURES / ARCHIVE_NAME, "w:xz", preset=7) as archive:
        for path in sorted(root.rglob("*")):
            assert path.is_dir() or bytes(root) not in path.read_bytes(), f"{path} names {root}"
            archive.add(path, path.relative_to(root), recursive=False, filter=clear_metadata)


def clear_metadata(member):
    member.uid = member.gid = member.mtime = 0
    member.uname = member.gname = ""
    return member


def record_results(workspace):
    """Return what the release reports for the extracted fixtures, and its OpenAPI document."""
    root, release, nodes = workspace.root, workspace.installation, {}
    for name in sorted(path.parent.name for path in root.glob("*/opl.toml")):
        node = workspace.open_node(name)
        with closing(sqlite3.connect(node.directory / "opl.db")) as database:
            holders = [row[0] for row in database.execute("SELECT DISTINCT holder FROM summaries")]
        (records,) = node.run_cli_json("report")
        nodes[name] = {
            "versions": node.run_cli_json("model", "list"),
            "history": node.get_history(),
            "records": records,
            "token": node.run_cli("token").strip(),
            "flower_key": node.run_cli("flower", "key"),
            "summary_holders": sorted(holders),
        }
        if nodes[name]["versions"]:
            is_image_node = name in ("enrichment_client", "federated")
            samples = "test_images.npz" if is_image_node else "test.csv"
            nodes[name]["samples"] = samples
            nodes[name]["predictions"] = node.run_cli_json("predict", root / samples)[::4]

    results = {"nodes": nodes}
    learner, ledger = (workspace.open_node(name).start() for name in ("learner", "ledger"))
    status = learner.wait_until_settled()
    results["learner_status"] = {key: status[key] for key in ("id", "columns", "model", "data")}
    openapi_document = learner.get_openapi_document()
    learner.stop()
    results["predictions_by_version"] = {}
    for version in nodes["learner"]["versions"]:
        learner.run_cli("model", "rollback", version["version"])
        predictions = learner.run_cli_json("predict", root / "test.csv")[::4]
        results["predictions_by_version"][version["version"]] = predictions
    results["ledger_data"] = ledger.wait_until_settled()["data"]
    results["checkpoint_steps"] = read_checkpoint_steps(workspace.open_node("training"))

    address = workspace.reserve_address()
    server, client = map(workspace.open_node, ("enrichment_server", "enrichment_client"))
    server.edit_settings({"enrichment.listen": address})
    client.edit_settings({"enrichment.server": address})
    server.start().wait_until_settled()
    client.start().wait_until_settled()
    results["enrichment"] = client.run_cli_json("enrich")

    samples = root / "test.csv"
    results["exported_predictions"] = release.run_cli_json(
        "predict", samples, "--model", root / "exported.onnx"
    )[::4]
    results["tree"] = release.run_cli_json("tree", "inspect", root / "tree")
    results["tree_predictions"] = release.run_cli_json(
        "tree", "predict", samples, "--tree", root / "tree"
    )[::4]
    return results, openapi_document


def select_messages(frames):
    """Keep the last frame of each type for each set of non-empty fields."""
    selected = {}
    for frame in frames:
        message = json.loads(frame)
        fields = sorted(key for key, value in message.items() if value)
        selected[(message["type"], message.get("reason", ""), *fields)] = frame
    return [selected[key] for key in sorted(selected)]


def write_json(name, value):
    (FIXTURES / name).write_text(json.dumps(value, indent=1, ensure_ascii=False) + "\n")


def write_interfaces(release, results, frames):
    labels = {f"label {index}": 3**index % 2000 for index in range(40)}
    token, node_id = results["nodes"]["learner"]["token"], results["learner_status"]["id"]
    arguments = map(json.dumps, (token, node_id, labels, CONSTRUCTED_MESSAGES))
    interfaces = json.loads(release.run_python(DESCRIBE_INTERFACES, *arguments))
    messages = select_messages(frames) + interfaces["messages"]
    message_types = {json.loads(frame)["type"] for frame in messages}
    assert message_types == set(interfaces["message_types"]), f"recorded only {message_types}"
    (FIXTURES / "messages.jsonl").write_text("\n".join([*messages, ""]))
    settings = {
        key: values + SETTING_EXAMPLES.get(key, [])
        for key, values in interfaces["settings"].items()
    }
    assert all(settings.values()), f"SETTING_EXAMPLES lacks a value: {settings}"
    write_json("settings.json", settings)
    write_json("commands.json", interfaces["commands"])
    write_json("adverts.json", interfaces["adverts"])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("commit", help="the released commit")
    commit = parser.parse_args().commit
    FIXTURES.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name).resolve()
        release, frame_log = install_release(commit, directory / "release"), directory / "frames"
        release.daemon_preamble = DAEMON_PREAMBLE.format(log_path=str(frame_log))
        with Workspace(release, directory / "generated") as workspace:
            write_inputs(workspace.root)
            generate_learning_nodes(workspace)
            generate_ledger_node(workspace)
            generate_federation_node(workspace, generate_enrichment_nodes(workspace))
            write_archive(workspace)
        release.daemon_preamble = ""
        with Workspace(release, extract_fixtures(directory / "results")) as workspace:
            results, openapi_document = record_results(workspace)
        with Workspace(release, extract_fixtures(directory / "outputs")) as workspace:
            outputs = collect_json_outputs(workspace)
        write_json("results.json", results)
        write_json("openapi.json", openapi_document)
        write_json("json_fields.json", {key: collect_field_types(x) for key, x in outputs.items()})
        write_interfaces(release, results, frame_log.read_text().splitlines())


if __name__ == "__main__":
    main()
