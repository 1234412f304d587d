"""A real enrichment server and its clients, on loopback."""

import json
import re
import shutil
import socket
import ssl
import subprocess
import sys
import threading
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from http.client import HTTPSConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import numpy as np
import pytest

from opl.daemon.config.credentials import NodeCredentials, create_tls_context, read_member
from opl.daemon.config.settings import StorageSettings
from opl.daemon.config.settings_file import update_settings_file
from opl.daemon.enrichment.credentials import (
    create_client_tls_context,
    create_server_tls_context,
    issue_client_credential,
)
from opl.daemon.enrichment.jobs import DIRECTORY_CACHE_PATH
from opl.daemon.enrichment.spec import ENRICHMENT_HOLDER_ID
from opl.daemon.storage.node_store import NodeStore
from opl.lab.daemons import reserve_port
from opl.protocol.errors import OplError
from opl.protocol.identity import FleetIdentity
from opl.protocol.schema import DataSchema
from opl.protocol.shards import ModelManifest, compute_digest
from opl.trainers.core.model import Head, Model
from opl.trainers.core.serialization import pack_model
from opl.trainers.engines.load import load_engine
from opl.trainers.inference import Classifier
from opl.trainers.models.builtin import build_builtin_trunk
from opl.trainers.models.options import RecipeOptions
from opl.trainers.models.source import load_model
from opl.trainers.strategies.interface import LOCAL_HOLDER_ID, Promotion
from tests import fashion_mnist
from tests.system.driver import (
    get_event_details,
    get_model_labels,
    run_cli,
    run_cli_failure,
    run_cli_json,
    start_node,
    wait_until,
    wait_until_settled,
)
from tests.system.forked_processes import ForkedDaemons
from tests.trainers.camera.scenes import Scene, write_colour_model, write_misleading_cameras

CLIENT_LABELS = ("t-shirt", "pullover", "coat")
POOL_LABELS = (*CLIENT_LABELS, "dress")
SMALL_IMAGE_SCHEMA = DataSchema(kind="image", shape=(8, 8, 1))
# The request line and all the headers that a client may send.
REQUEST_HEAD_PATTERN = re.compile(
    rb"(GET /v1/directory/\w{64}\?have=(\w{64})?|PUT /v1/shard|POST /v1/draw/\w{64}) HTTP/1.1\s+"
    rb"Host: [\d.:]+\s+(Content-Length: \d+\s+)?"
)


class HttpReply(NamedTuple):
    status: int
    body: bytes


class RecordedExchange(NamedTuple):
    request_head: bytes
    request_body: bytes
    reply_body: bytes


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("server")
    pool_path = fashion_mnist.write_npz(root / "pool.npz", POOL_LABELS, 200, 100)
    with ForkedDaemons(root) as daemons:
        server = add_server(daemons, pool_path)
        server.start()
        wait_until_settled(server)
        yield server
    assert "Traceback" not in server.log_path.read_text()


def add_server(daemons, pool_path):
    """Add a server in a fleet of its own, with the attributes `port` and `credential_path`."""
    port = reserve_port()
    settings = {
        "data.path": str(pool_path),
        "enrichment.listen": f"127.0.0.1:{port}",
        "learning.enabled": False,
        "network.mdns": False,
    }
    server = daemons.add_node(settings, FleetIdentity.generate_random())
    member = read_member(server.directory)
    _, credential = issue_client_credential(member.tag, member.enrichment_secrets)
    server.port = port
    server.credential_path = daemons.root / f"{port}.pem"
    server.credential_path.write_bytes(credential)
    return server


def start_client(fleet, server, labels=CLIENT_LABELS, port=None, **overrides):
    """Start a node with five images of each label. `port` replaces that of `server`."""
    settings = {
        "learning_enabled": True,
        "enrichment__server": f"127.0.0.1:{port or server.port}",
        "enrichment__credential": str(server.credential_path),
        "enrichment__quiet_seconds": 0,
        "network__mdns": False,
    }
    return start_node(fleet, labels, count=5, as_directory=True, **settings | overrides)


def get_logged_events(daemon, event):
    return re.findall(rf" {event}\b[^:]*: (.*)", daemon.log_path.read_text())


def measure_accuracy(node):
    model = node.load_served_model().filter_labels(lambda label: label in CLIENT_LABELS)
    classifier = Classifier(load_engine("ort", 1), model)
    is_correct = []
    for label in CLIENT_LABELS:
        images = fashion_mnist.load_images(label, "test")[..., None]
        is_correct += [result["label"] == label for result in classifier.classify_batch(images)]
    return np.mean(is_correct)


def wait_for_notice(daemon, text):
    wait_until(lambda: text in " ".join((daemon.get_status() or {}).get("notices", ())))


def send_request(server, method, path, body=None, credential_path=None):
    tls_context = create_client_tls_context(
        credential_path or server.credential_path, FleetIdentity.generate_random()
    )
    connection = HTTPSConnection("127.0.0.1", server.port, context=tls_context, timeout=100)
    with closing(connection):
        connection.request(method, path, body)
        response = connection.getresponse()
        return HttpReply(response.status, response.read())


def pack_headless_model(trunk):
    """Return the ID of `trunk` with an empty head, and its manifest and shards by digest."""
    blobs = {}

    def add_blob(content):
        digest = compute_digest(content)
        blobs[digest] = content
        return digest

    parts = pack_model(Model(trunk, Head.create_empty(trunk.architecture.width)))
    manifest = ModelManifest.from_parts(parts, add_blob)
    return add_blob(manifest.model_dump_json().encode()), blobs


def request_directory(server, trunk):
    """Upload the blobs of `trunk` that `server` asks for, and return its final reply."""
    model_id, blobs = pack_headless_model(trunk)
    while True:
        reply = send_request(server, "GET", f"/v1/directory/{model_id}")
        if reply.status not in (202, 409):
            return reply
        for digest, content in blobs.items():
            if digest.encode() in reply.body:
                assert send_request(server, "PUT", "/v1/shard", content).status == 204


def can_complete_handshake(client_context, server_context):
    to_server, to_client = ssl.MemoryBIO(), ssl.MemoryBIO()
    endpoints = (
        client_context.wrap_bio(to_client, to_server),
        server_context.wrap_bio(to_server, to_client, server_side=True),
    )
    try:
        for endpoint in endpoints * 3:
            with suppress(ssl.SSLWantReadError):
                endpoint.do_handshake()
    except ssl.SSLError:
        return False
    return True


class ProxyRequestHandler(BaseHTTPRequestHandler):
    def forward_request(self):
        proxy = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        reply = send_request(proxy.upstream, self.command, self.path, body)
        for path_fragment, rewrite_reply in proxy.faults.items():
            if path_fragment in self.path:
                reply = rewrite_reply(reply.body)
        head = self.raw_requestline + self.headers.as_bytes()
        proxy.exchanges.append(RecordedExchange(head, body, reply.body))
        self.send_response(reply.status)
        self.send_header("Content-Length", len(reply.body))
        self.end_headers()
        self.wfile.write(reply.body)

    do_GET = do_PUT = do_POST = forward_request

    def log_message(self, *_):
        pass


class RecordingProxy(ThreadingHTTPServer):
    """Terminates TLS with the key of `upstream`, and records each request that it forwards."""

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), ProxyRequestHandler)
        tls_context = create_server_tls_context(upstream.directory)
        self.socket = tls_context.wrap_socket(self.socket, server_side=True)
        self.upstream = upstream
        self.exchanges = []
        self.faults = {}  # by path fragment, a function from the real body to an `HttpReply`

    def pop_exchanges(self):
        exchanges, self.exchanges = self.exchanges, []
        return exchanges


@contextmanager
def run_proxy(server):
    with RecordingProxy(server) as proxy:
        threading.Thread(target=proxy.serve_forever, kwargs={"poll_interval": 0.05}).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()


def test_enrich_command_sends_only_the_initial_trunk_and_cluster_weights(
    seeded_fleet, server, tmp_path
):
    node = start_node(
        seeded_fleet,
        (*CLIENT_LABELS, "trouser", "dress"),
        learning_enabled=True,
        count=5,
        as_directory=True,
        data__share=[*CLIENT_LABELS, "trouser"],
        network__mdns=False,
    )
    wait_until_settled(node)
    initial_accuracy = measure_accuracy(node)
    enrich_command = ("-n", node.directory.path, "enrich")
    assert "has no server" in run_cli_failure(*enrich_command)
    credential_path = tmp_path / "board.pem"
    run_cli("-n", server.directory.path, "enrich", "grant", credential_path)
    assert credential_path.stat().st_mode & 0o077 == 0

    update_settings_file(node.directory.settings_path, {"enrichment.automatic": False})
    with run_proxy(server) as proxy:
        run_cli(*enrich_command, "connect", f"127.0.0.1:{proxy.server_port}", credential_path)
        report = run_cli_json(node, "enrich")
        first_exchanges = proxy.pop_exchanges()
        fashion_mnist.write_image_directory(tmp_path / "data1", CLIENT_LABELS, 5, start_index=50)
        wait_until(lambda: wait_until_settled(node)["data"]["labels"]["coat"] == 10)
        states = [context["state"] for context in node.client.enrich()["contexts"]]
        assert states == ["enriched", "enriched"]
        second_exchanges = proxy.pop_exchanges()

    (context,) = report["contexts"]
    assert context["enriched"] == sorted(CLIENT_LABELS)  # dress is not shared
    assert (report["lacking"], report["promoted"]) == (["trouser"], True)
    assert measure_accuracy(node) > initial_accuracy + 0.05

    # This trunk depends only on the fleet's seed, so it reveals no sample.
    schema = DataSchema(kind="image", shape=(28, 28, 1))
    trunk = load_model("cnn", schema, seed=seeded_fleet.fleet.seed, options=RecipeOptions()).trunk
    _, trunk_blobs = pack_headless_model(trunk)
    public_bodies = {b"", *trunk_blobs.values()}
    for exchanges, max_history_clusters in ((first_exchanges, 0), (second_exchanges, 60)):
        for exchange in exchanges:
            assert REQUEST_HEAD_PATTERN.fullmatch(exchange.request_head), exchange.request_head
        # The only other body is one sample request: 22 bytes a label, and 3 a history cluster.
        bodies = (exchange.request_body for exchange in exchanges)
        (sample_request,) = (body for body in bodies if body not in public_bodies)
        assert sample_request[0] == 3
        assert len(sample_request) <= 1 + 3 * 22 + 3 * max_history_clusters
    assert sum(len(head + body) for head, body, _ in second_exchanges) < 1000
    assert sum(len(exchange.reply_body) for exchange in second_exchanges) <= 13_500

    corrupt_copy_path = node.directory.path / "enrichment/contexts.db.damaged-1"
    corrupt_copy_path.touch()
    assert run_cli_json(node, "enrich", "forget") == {"contexts": 2}
    assert not corrupt_copy_path.exists()
    wait_until_settled(node)
    with closing(NodeStore(node.directory, StorageSettings())) as store:
        assert store.get_summary_sources(trunk.digest).keys() == {LOCAL_HOLDER_ID}


def test_pool_and_contexts_of_fixed_cameras_are_cropped(fleet, tmp_path):
    """On whole frames, the pool's backgrounds would outweigh the node's own samples."""
    server = add_server(fleet, write_misleading_cameras(tmp_path / "pool"))
    server.start()
    wait_until_settled(server)
    scene = Scene(2)
    node = start_client(
        fleet,
        server,
        labels=(),
        data__path=str(scene.write_objects(tmp_path / "frames", count=5)),
        model__source=str(write_colour_model(tmp_path)),
    )
    wait_until_settled(node)
    run_cli_json(node, "enrich")
    assert run_cli_json(node, "model", "list")[0]["version"] > 1
    predictions = run_cli_json(node, "predict", scene.write_objects(tmp_path / "test"))
    assert [entry["label"] for entry in predictions] == ["blue"] * 10 + ["red"] * 10
    assert sum(entry["unknown"] for entry in predictions) <= 4


def test_enrich_command_needs_samples_and_an_enabled_learner(fleet, server):
    node = start_client(fleet, server, labels=())
    wait_until_settled(node)
    assert "no samples of its own" in run_cli_failure("-n", node.directory.path, "enrich")
    run_cli("-n", node.directory.path, "set", "learning.enabled=false")
    assert "needs learning.enabled" in run_cli_failure("-n", node.directory.path, "enrich")


def test_node_learns_during_a_server_outage_and_keeps_all_contexts(seeded_fleet, tmp_path):
    pool_path = fashion_mnist.write_image_directory(
        tmp_path / "pool", CLIENT_LABELS, 40, start_index=200
    )
    server = add_server(seeded_fleet, pool_path)
    peer = start_node(seeded_fleet, ["trouser"], network__mdns=False)
    node = start_client(
        seeded_fleet,
        server,
        CLIENT_LABELS[:2],
        steps=50,
        storage__summaries=1,
        network__peers=[f"127.0.0.1:{wait_until_settled(peer)['port']}"],
    )
    wait_for_notice(node, "does not answer")
    wait_until(lambda: get_model_labels(node) == {"trouser", *CLIENT_LABELS[:2]})
    wait_until(lambda: "the trunk is frozen" in node.get_status()["activity"])
    peer.stop()
    server.start()
    wait_until(lambda: get_logged_events(node, "enriched"))

    # A second context, after the pool has changed and the first context's files were deleted.
    fashion_mnist.write_image_directory(pool_path, ["dress"], 40, start_index=200)
    wait_until(lambda: server.get_status()["data"]["shared"].get("dress") == 40)
    node.stop()
    data_path = tmp_path / "data3"
    shutil.rmtree(data_path)
    fashion_mnist.write_image_directory(tmp_path / "new", ["coat", "dress"], 5).rename(data_path)
    node.start()
    wait_until(lambda: len(get_logged_events(node, "enriched")) == 2)
    assert "cannot enrich" not in str(wait_until_settled(node)["notices"])
    assert get_model_labels(node) == {*POOL_LABELS, "trouser"}
    assert measure_accuracy(node) > 0.6
    assert len(get_logged_events(server, "directory")) == 2


def test_server_outage_does_not_freeze_a_trunk_that_may_be_sent_once_trained(fleet, server):
    node = start_client(
        fleet,
        server,
        port=reserve_port(),
        steps=2,
        model__size=8,
        enrichment__send_trained_trunk=True,
    )
    wait_for_notice(node, "does not answer")
    wait_until(lambda: wait_until_settled(node)["activity"] == "idle: no peer is in range")


def test_trained_trunk_is_sent_only_when_allowed(fleet, server):
    with run_proxy(server) as proxy:
        node = start_client(fleet, server, port=proxy.server_port, model__size=8)
        wait_until(lambda: get_logged_events(node, "enriched"))
        wait_until_settled(node)
        node.stop()
        proxy.exchanges.clear()

        initial_model = node.load_served_model()
        weight_name = initial_model.trunk.architecture.blocks[0].weights[0]
        trained_model = initial_model.with_weights(
            {weight_name: initial_model.weights[weight_name] * np.float32(1.1)}
        )
        with closing(NodeStore(node.directory, StorageSettings())) as store:
            promotion = Promotion(trained_model, "trained", {}, {})
            store.promote_model(promotion, initial_model.trunk.digest)
        node.start()
        wait_for_notice(node, "enrichment.send_trained_trunk")
        assert not proxy.exchanges

        run_cli("-n", node.directory.path, "set", "enrichment.send_trained_trunk=true")
        wait_until(lambda: len(get_logged_events(node, "enriched")) == 2)
        wait_until_settled(node)
    with closing(NodeStore(node.directory, StorageSettings())) as store:
        for model in (initial_model, trained_model):
            assert ENRICHMENT_HOLDER_ID in store.get_summary_sources(model.trunk.digest)


def test_invalid_server_replies_leave_the_model_unchanged(fleet, server):
    with run_proxy(server) as proxy:
        node = start_client(
            fleet, server, port=proxy.server_port, model__size=8, enrichment__automatic=False
        )
        version = wait_until_settled(node)["model"]["version"]
        all_digests = [path.name for path in node.directory.blobs_path.iterdir()]
        shard_request = json.dumps({"digests": all_digests}).encode()
        cases = [
            ("directory", lambda _: HttpReply(409, shard_request), "not part of the trunk"),
            (
                "directory",
                lambda body: HttpReply(200, body[:-9] or b"?"),
                "directory cannot be used",
            ),
            ("draw", lambda body: HttpReply(200, body[1:]), "samples cannot be used"),
            ("draw", lambda body: HttpReply(200, body * 9), "sent over"),
            ("draw", lambda _: HttpReply(410, b""), "keeps changing"),
        ]
        for path_fragment, rewrite_reply, expected_message in cases:
            proxy.faults = {path_fragment: rewrite_reply}
            with pytest.raises(OplError, match=expected_message):
                node.client.enrich()
        assert not any(exchange.request_head.startswith(b"PUT") for exchange in proxy.exchanges[:2])
        assert node.get_status()["model"]["version"] == version

        proxy.faults = {}
        assert node.client.enrich()["contexts"][0]["state"] == "enriched"


def test_tls_succeeds_only_between_a_server_and_its_clients(fleet, server):
    node = start_client(fleet, server, start=False)
    node_credentials = NodeCredentials.load(node.directory)
    credential_path = server.credential_path
    client_context = create_client_tls_context(credential_path, fleet.fleet)
    server_context = create_server_tls_context(server.directory)
    assert can_complete_handshake(client_context, server_context)

    client_as_server_context = create_tls_context(
        ssl.PROTOCOL_TLS_SERVER, credential_path.read_text(), credential_path, credential_path
    )
    assert not can_complete_handshake(client_context, client_as_server_context)
    assert not can_complete_handshake(client_context, create_server_tls_context(node.directory))

    server_peer_context = NodeCredentials.load(server.directory).client_context
    for outsider_context in (client_context, server_peer_context):
        outsider_context.verify_mode = ssl.CERT_NONE
        assert not can_complete_handshake(outsider_context, node_credentials.server_context)
    node_credentials.client_context.verify_mode = ssl.CERT_NONE
    assert not can_complete_handshake(node_credentials.client_context, server_context)


def test_connect_command_rejects_invalid_credentials_and_swapped_arguments(fleet, tmp_path):
    directory = start_node(fleet, start=False).directory
    member = read_member(directory)
    _, own_fleet_credential = issue_client_credential(member.tag, member.enrichment_secrets)
    credential_path = tmp_path / "member.pem"
    credential_path.write_bytes(own_fleet_credential)
    command = ("-n", directory.path, "enrich", "connect")
    assert "is in this fleet" in run_cli_failure(*command, "127.0.0.1", credential_path)
    assert "address comes first" in run_cli_failure(*command, "opl.toml", "::1", cwd=directory.path)
    assert "is not a credential" in run_cli_failure(
        *command, "127.0.0.1", directory.membership_path
    )


def test_server_rejects_invalid_requests(server):
    trunk = build_builtin_trunk("cnn", SMALL_IMAGE_SCHEMA, 0)
    unsupported_trunk = replace(trunk, graph=trunk.graph.replace(b"Relu", b"Loop"))
    assert request_directory(server, unsupported_trunk).status == 422
    table_trunk = build_builtin_trunk("mlp", DataSchema(kind="rows", shape=(3,)), 0)
    assert b"kind rows, got image" in request_directory(server, table_trunk).body

    status, directory = request_directory(server, trunk)
    assert status == 200
    draw_path = f"/v1/draw/{compute_digest(directory)}"
    assert send_request(server, "POST", draw_path, b"\x01\x02").status == 422
    assert send_request(server, "POST", f"/v1/draw/{compute_digest(b'')}", b"").status == 410
    assert send_request(server, "PUT", "/v1/shard", b"not requested").status == 422


def test_server_rejects_a_blocked_credential(server, tmp_path):
    credential_path = tmp_path / "revoked.pem"
    client_id = run_cli_json(server, "enrich", "grant", credential_path)["id"]
    update_settings_file(server.directory.settings_path, {"network.blocked": [client_id]})
    server.client.reload()
    wait_until_settled(server)
    assert send_request(server, "PUT", "/v1/shard", b"", credential_path).status == 403


def test_server_hides_paths_of_storage_errors_and_rebuilds_only_after_damage(fleet, tmp_path):
    server = add_server(fleet, fashion_mnist.write_npz(tmp_path / "pool.npz", POOL_LABELS, 20))
    server.start()
    wait_until_settled(server)
    trunk = build_builtin_trunk("cnn", SMALL_IMAGE_SCHEMA, 0)
    cache_path = server.directory.path / DIRECTORY_CACHE_PATH

    # The build fails in the worker.
    cache_path.rmdir()
    expected_reply = (503, b"cannot use the disk: No such file or directory")
    assert request_directory(server, trunk) == expected_reply
    assert str(cache_path) in server.log_path.read_text()
    cache_path.mkdir()
    status, directory = request_directory(server, trunk)
    assert status == 200

    # The cached blob is unreadable. Unlike a permission, this also stops root.
    blob_path = cache_path / compute_digest(directory)
    moved_path = blob_path.rename(tmp_path / "blob")
    blob_path.mkdir()
    assert request_directory(server, trunk) == (503, b"cannot use the disk: Is a directory")
    blob_path.rmdir()
    moved_path.rename(blob_path)
    assert request_directory(server, trunk) == (200, directory)
    assert len(get_event_details(server, "directory")) == 1

    blob_path.write_bytes(b"corrupt")
    assert request_directory(server, trunk) == (200, directory)
    assert len(get_event_details(server, "directory")) == 2


def test_server_reports_a_port_in_use_and_listens_once_it_is_free(fleet, tmp_path):
    server = add_server(fleet, fashion_mnist.write_npz(tmp_path / "pool.npz", POOL_LABELS, 20))
    address = f"127.0.0.1:{server.port}"
    with socket.create_server(("127.0.0.1", server.port)):
        server.start()
        wait_for_notice(server, f"cannot listen on {address} (EADDRINUSE)")
        assert "as a pool" not in server.get_status()["activity"]
    wait_until(
        lambda: f"serving its data as a pool at {address}" in server.get_status()["activity"]
    )
    assert send_request(server, "POST", f"/v1/draw/{compute_digest(b'')}", b"").status == 410


def test_daemon_imports_only_the_spec_of_disabled_enrichment_roles():
    code = (
        "import sys, opl.daemon.app.node, opl.daemon.app.role_registry, opl.daemon.api.server\n"
        "print(*sys.modules)"
    )
    module_names = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    enrichment_modules = {name for name in module_names if "enrichment" in name}
    assert enrichment_modules == {"opl.daemon.enrichment", "opl.daemon.enrichment.spec"}
