"""An edge and its group, as real daemons."""

import asyncio
import re
from contextlib import asynccontextmanager, closing
from importlib.util import find_spec

import pytest

from opl.daemon.config.settings import StorageSettings
from opl.daemon.federation.round_deduplication import CLAIMS_KEY
from opl.daemon.storage.node_store import NodeStore
from opl.lab.superlink import SuperLinkProcess
from tests.fashion_mnist import SMALL_IMAGE_SIZE
from tests.system.driver import (
    get_event_details,
    run_cli,
    run_cli_failure,
    start_node,
    wait_until,
    wait_until_settled,
)
from tests.system.protocol_client import build_test_model, connect_client, create_credentials

LABELS = ["t-shirt", "trouser", "dress"]


def search_history(daemon, pattern, event="federation"):
    matches = (re.search(pattern, detail) for detail in get_event_details(daemon, event))
    return [match for match in matches if match]


def get_claimed_round_ids(member):
    with closing(NodeStore(member.directory, StorageSettings())) as store:
        return store.get_state(CLAIMS_KEY).keys()


@pytest.mark.skipif(not find_spec("flwr"), reason="Flower needs Python 3.11")
def test_edge_replies_for_its_members_and_trains_offline_without_server(fleet, tmp_path):
    app_directory = tmp_path / "app"
    with SuperLinkProcess(tmp_path / "server") as superlink:
        edge = start_node(
            fleet,
            LABELS[:2],
            count=20,
            edge__enabled=True,
            edge__rounds=2,
            edge__deadline=600,
            model__size=SMALL_IMAGE_SIZE,
            **superlink.node_settings,
        )
        member = start_node(fleet, LABELS[1:], count=30, edge__join="NODE1")
        non_member = start_node(fleet, LABELS, count=100)
        model_options = "--model=cnn", f"--set=model.size={SMALL_IMAGE_SIZE}"
        run_cli("flower", "app", app_directory, f"--data={tmp_path}/data3.npz", *model_options)
        wait_until(
            lambda: (
                wait_until_settled(member)
                and wait_until_settled(edge)["peers"] == 2
                and wait_until_settled(non_member)
            )
        )
        wait_until(lambda: search_history(member, "joined this edge"))

        config = {"rounds": 1, "min-nodes": 1, "selection": "fedcs", "out": f"{tmp_path}/out.onnx"}
        log = "\n".join(superlink.run_app(app_directory, config))
        assert "aggregate_train: Received 1 results and 0 failures" in log, log
        assert "aggregate_evaluate: Received 1 results and 0 failures" in log, log
        online_rounds = search_history(edge, r"2 edge rounds with 2 nodes and (\d+) samples")
        assert online_rounds
        assert 70 < int(online_rounds[0][1]) <= 100
        assert search_history(member, "train", "helped")
        assert not get_event_details(non_member, "helped")
        server_round_ids = get_claimed_round_ids(member)

    wait_until(lambda: search_history(edge, "trains offline"))
    min_round_count = len(online_rounds) + 2
    wait_until(lambda: len(search_history(edge, "edge rounds with 2 nodes")) >= min_round_count)
    # All offline rounds share one ID, so they cannot evict the server's rounds.
    assert len(get_claimed_round_ids(member) - server_round_ids) == 1


@asynccontextmanager
async def announce_edge(member, credentials):
    """Yield a presence connection to `member` from a scripted edge."""
    port = member.get_status()["port"]
    async with connect_client(port, credentials.client_context, "presence") as presence:
        await presence.send_message("hello", port=1)
        await presence.receive_message()
        await presence.send_message("profile", name="edge", run="0", group={"edge": credentials.id})
        yield presence


async def request_training(member, credentials, round_id):
    """Return the member's update, or the message with which it refuses the invitation."""
    async with connect_client(member.get_status()["port"], credentials.client_context) as session:
        reply = await session.send_request("invite", labels=LABELS, round=round_id)
        if reply["type"] != "accept":
            return reply
        await session.upload_model(build_test_model(LABELS, image_size=SMALL_IMAGE_SIZE))
        return await session.send_request(
            "train", blocks=[], batch=16, optimiser="sgd", rate=0.1, epochs=1
        )


async def wait_for_membership(presence, edge_id):
    while True:
        membership = (await presence.receive_message()).get("group")
        if membership and membership["edge"] == edge_id:
            return


async def test_member_counts_through_one_edge_per_round_even_after_restart(fleet):
    member = start_node(fleet, LABELS, count=20, edge__join="any")
    first_edge, second_edge = create_credentials(fleet.fleet), create_credentials(fleet.fleet)
    await asyncio.to_thread(wait_until_settled, member)
    refusal = await request_training(member, first_edge, "round 1")
    assert f"not in the group of the edge {first_edge.id}" in refusal["detail"]
    assert "no edge is in range" in member.get_status()["activity"]
    async with announce_edge(member, first_edge) as presence:
        await wait_for_membership(presence, first_edge.id)
        assert "in the group of the edge edge" in member.get_status()["activity"]
        async with announce_edge(member, second_edge):
            refusal = await request_training(member, second_edge, "round 1")
            assert f"not in the group of the edge {second_edge.id}" in refusal["detail"]
            update = await request_training(member, first_edge, "round 1")
    assert 40 < update["samples"] <= 60
    assert update["memory"] > 1 << 20

    member.stop()
    member.start()
    await asyncio.to_thread(wait_until_settled, member)
    async with announce_edge(member, second_edge) as presence:
        await wait_for_membership(presence, second_edge.id)
        refusal = await request_training(member, second_edge, "round 1")
        assert "already counted" in refusal["detail"]
        assert (await request_training(member, second_edge, "round 2"))["type"] == "update"


def test_node_cannot_be_both_member_and_client(tmp_path):
    conflicting_options = "--set=edge.join=any", "--set=federation.superlink=127.0.0.1:1"
    error_line = run_cli_failure("init", tmp_path / "node", *conflicting_options)
    assert re.search(r"\w: set edge.*count twice", error_line)
