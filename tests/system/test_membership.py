"""Joining a fleet, being revoked from it, its settings, and leaving an enrichment server."""

import json
import shutil
import signal
from contextlib import closing

from opl.daemon.config.credentials import NodeCredentials, read_member
from opl.daemon.config.fleet_log_file import read_fleet_log
from opl.daemon.config.node_directory import NodeDirectory
from opl.daemon.config.settings import StorageSettings
from opl.daemon.config.settings_file import update_settings_file
from opl.daemon.enrichment.spec import ENRICHMENT_HOLDER_ID
from opl.daemon.storage.node_store import BOARD_SERIAL_KEY, NodeStore
from opl.protocol.certificates import NodeKey
from opl.protocol.documents import sign_document
from opl.protocol.identity import FleetIdentity
from opl.protocol.relay import DataAnnouncement
from opl.trainers.strategies.interface import LOCAL_HOLDER_ID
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
from tests.system.protocol_client import connect_client, create_credentials
from tests.system.topology import add_learner, set_links, start_linked


def add_row_learner(fleet, label, **settings):
    data_path = fleet.root / f"{label}.csv"
    rows = (f"{ord(label) + row * 7 % 10 / 10},{row * row % 23},{label}" for row in range(40))
    data_path.write_text("\n".join(["x,y,label", *rows]))
    return add_learner(fleet, data_path, model__source="mlp", **settings)


def get_node_id(daemon):
    return read_member(daemon.directory).identity.node_id


def get_peer_names(daemon):
    return {peer["name"] for peer in daemon.client.peers()} if daemon.get_status() else None


def get_notices(daemon):
    return "\n".join((daemon.get_status() or {}).get("notices", ()))


def run_fleet_command(daemon, *arguments, **options):
    return run_cli("-n", daemon.directory.path, "fleet", *arguments, **options)


def test_revocation_and_settings_reach_nodes_that_never_meet_the_owner(fleet):
    owner = add_learner(fleet, learning__enabled=False)
    courier, remote = (add_row_learner(fleet, label) for label in "bc")
    stolen = add_row_learner(fleet, "d", learning__enabled=False)
    start_linked(fleet, [(0, 1), (1, 2), (2, 3)])
    assert get_model_labels(courier) == set("bcd")
    assert "run this on node1" in run_cli_failure("-n", stolen.directory.path, "token")
    assert "is this node" in run_cli_failure("-n", owner.directory.path, "fleet", "revoke", "node1")

    # The courier meets the owner and the remote node at different times, across a power cut.
    remote.stop()
    assert "Revoked node4" in run_fleet_command(owner, "revoke", "node4")
    run_fleet_command(owner, "set", "learning.goal=b,c,d,e", "learning.max_steps=5")
    wait_until(lambda: get_model_labels(courier) == set("bc"))
    wait_until(lambda: (courier.get_status() or {}).get("goal"))
    owner.stop()
    courier.stop(signal.SIGKILL)
    remote.start()
    wait_until(lambda: get_peer_names(remote) == {"node4"})
    courier.start()
    wait_until(lambda: get_peer_names(remote) == {"node2"})
    wait_until(lambda: get_model_labels(remote) == set("bc"))
    wait_until(lambda: "has revoked node" in get_notices(stolen))
    assert "revoked node4" in get_event_details(remote, "fleet")[0]
    assert wait_until_settled(remote)["goal"] == list("bcde")
    states = {x["key"]: x["state"] for x in run_cli_json(remote, "fleet", "settings")}
    assert (states["learning.goal"], states["learning.max_steps"]) == ("applied", "overridden")
    notes = {peer["name"]: peer["note"] for peer in run_cli_json(remote, "peers", "--all")}
    assert notes["node4"] == "revoked"

    # The board is recovered, and the second node is retired with its summaries kept.
    run_fleet_command(stolen, "join", "--new-key", input=fleet.token)
    wait_until(lambda: get_model_labels(remote) == set("bcd"))
    run_fleet_command(owner, "revoke", "node2", "--keep-summaries")
    set_links(fleet, [(0, 2), (1, 2), (2, 3)])
    owner.start()
    wait_until(lambda: get_peer_names(remote) == {"node1", "node4"})
    wait_until_settled(remote)
    assert get_model_labels(remote) == set("bcd")


async def test_revocations_close_sessions_and_refuse_invented_origins(fleet):
    node = start_node(fleet, ["coat", "dress"], count=20, network__mdns=False)
    port = wait_until_settled(node)["port"]
    member, intruder = create_credentials(fleet.fleet), create_credentials(fleet.fleet)

    def sign_announcement(key_pem, chain, name):
        origin = NodeKey.from_pem(key_pem).node_id
        fields = {"counter": 1, "withdrawal_counter": 1, "data_version": "1", "labels": {"x": 20}}
        content = DataAnnouncement(origin=origin, name=name, **fields)
        return sign_document(content, key_pem, chain).model_dump(mode="json")

    chain = member.member.certificate_chain
    async with connect_client(port, member.client_context, "presence") as presence:
        await presence.send_message("hello", port=1)
        await presence.send_message("profile", name="member", run="1")
        for document in (
            sign_announcement(NodeKey.generate_random().pem, (), "invented"),
            sign_announcement(NodeKey.generate_random().pem, chain, "invented"),
            sign_announcement(member.member.key_pem.encode(), chain, "member"),
        ):
            await presence.send_message("announce", document=document)
        await presence.send_message(
            "log_entries", entries=[{"content": "", "signature": "0" * 128}]
        )
        while (message := await presence.receive_message())["type"] != "close":
            assert message["type"] == "profile"
        assert "has not signed" in message["detail"]
    assert [peer["name"] for peer in run_cli_json(node, "peers", "--all")] == ["member"]

    async def request_session(credentials):
        async with connect_client(port, credentials.client_context) as client:
            return await client.send_request("invite", labels=["coat"])

    async with connect_client(port, intruder.client_context) as session:
        assert (await session.send_request("invite", labels=["coat"]))["type"] == "accept"
        result = json.loads(run_fleet_command(node, "revoke", "--token", "--json"))
        assert (await session.receive_message())["type"] == "close"
    assert set(result["kept"]) == {member.id, get_node_id(node)}
    wait_until_settled(node)
    assert (await request_session(intruder))["reason"] == "blocked"
    assert (await request_session(create_credentials(fleet.fleet)))["reason"] == "blocked"
    assert (await request_session(member))["type"] == "accept"

    token = run_cli("-n", node.directory.path, "token")
    run_cli("init", fleet.root / "late", "--join", input=token)
    late_member = NodeCredentials.load(NodeDirectory(fleet.root / "late"))
    assert (await request_session(late_member))["type"] == "accept"
    assert read_fleet_log(late_member.directory).mode == "trusted"


def test_moved_card_keeps_its_id_and_a_clone_waits_for_its_own_key(fleet):
    sysfs_root = fleet.root / "sys"
    serial_path = sysfs_root / "firmware/devicetree/base/serial-number"
    serial_path.parent.mkdir(parents=True)
    serial_path.write_text("1234")
    owner, original, clone = (add_learner(fleet) for _ in range(3))
    for name in ("fleet.member", "node.key"):
        shutil.copy(original.directory.path / name, clone.directory.path)
    update_settings_file(clone.directory.settings_path, {"hardware.sysfs_root": str(sysfs_root)})
    with closing(NodeStore(clone.directory, StorageSettings())) as store:
        store.set_state(BOARD_SERIAL_KEY, "5678")
    set_links(fleet, [(0, 1), (0, 2), (1, 2)])
    owner.start()
    clone.start()
    wait_until(lambda: get_peer_names(owner) == {"node3"})
    assert clone.get_status()["id"] == get_node_id(original)

    original.start()
    wait_until(lambda: "another node is running with the key" in get_notices(clone))
    wait_until(lambda: get_peer_names(owner) == {"node2"})
    run_fleet_command(clone, "join", input=fleet.token)
    wait_until(lambda: get_peer_names(owner) == {"node2", "node3"})
    assert get_node_id(clone) != get_node_id(original)


def test_fleet_join_reads_the_token_from_standard_input(fleet):
    directory = start_node(fleet, start=False).directory
    other_fleet = FleetIdentity.generate_random()
    assert "token" in run_cli_failure("-n", directory.path, "fleet", "join", input="")
    assert read_member(directory).tag == fleet.fleet.tag
    run_cli("-n", directory.path, "fleet", "join", input=f"{other_fleet.token}\r\n")
    assert read_member(directory).tag == other_fleet.tag


def test_enrich_forget_removes_summaries_without_a_configured_server(fleet):
    node = start_node(fleet, ["coat", "dress"], learning_enabled=True, count=20)
    wait_until_settled(node)
    with closing(NodeStore(node.directory, StorageSettings())) as store:
        model = store.get_served_model()
        local_summary = store.load_summary(model.trunk, LOCAL_HOLDER_ID, model.architecture.width)
        store.set_summary(
            model.trunk,
            ENRICHMENT_HOLDER_ID,
            (store.get_summary_sources(model.trunk)[LOCAL_HOLDER_ID], local_summary),
        )
        run_cli("-n", node.directory.path, "enrich", "forget")
        wait_until_settled(node)
        assert store.get_summary_sources(model.trunk).keys() == {LOCAL_HOLDER_ID}
    assert get_model_labels(node) == {"coat", "dress"}
