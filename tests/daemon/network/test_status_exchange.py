"""Status gossip between registries in one process, over channels that only queue messages."""

import asyncio
import time
from types import SimpleNamespace

import pytest

from opl.daemon.app.fleet_reports import build_fleet_reports
from opl.daemon.config.credentials import NodeCredentials
from opl.daemon.config.node_directory import NodeDirectory
from opl.daemon.network import status_exchange, status_registry
from opl.daemon.network.membership import FleetMembership
from opl.daemon.runtime.concurrency import (
    BackgroundTasks,
    ChangeNotifier,
    await_with_timeout,
    cancel_tasks,
)
from opl.daemon.storage import status_records
from opl.daemon.storage.node_creation import create_node
from opl.protocol.fleet_status import (
    MIN_SELF_SIGNED_COUNTER,
    PublicStatus,
    StatusAge,
    StatusDocument,
    StatusReply,
)
from opl.protocol.identity import FleetIdentity
from opl.protocol.parser import parse_message


class StatusNetwork:
    """Registries, and an uptime that a test advances."""

    def __init__(self, root):
        self.root = root
        self.fleet = FleetIdentity.generate_random()
        self.tasks = BackgroundTasks()
        self.sent_types = []
        self.uptime_seconds = 1000.0
        self.statuses = {}

    def add_registry(self, name, blocked_ids=(), fleet=None):
        directory = NodeDirectory(self.root / name)
        if not directory.path.exists():
            create_node(directory, {}, fleet or self.fleet)
        credentials = NodeCredentials.load(directory)
        self.statuses[name] = PublicStatus(name=name, temperature=50)
        return status_registry.FleetStatusRegistry(
            credentials,
            FleetMembership(credentials),
            SimpleNamespace(peers={}, changed=ChangeNotifier()),
            blocked_ids,
            lambda: self.statuses[name],
        )

    def connect_registries(self, first, second):
        exchanges = {}

        def create_exchange(registry, peer):
            async def send_message(message):
                self.sent_types.append(message.type)
                await exchanges[peer].receive_message(parse_message(message.model_dump_json()))

            channel = SimpleNamespace(
                peer_id=peer.node_id, tunnel=None, is_bluetooth=False, send_message=send_message
            )
            connection = SimpleNamespace(channel=channel, profile=None, has_statuses=True)
            exchanges[registry] = status_exchange.StatusExchange(registry, connection)

        create_exchange(first, second)
        create_exchange(second, first)
        for exchange in exchanges.values():
            self.tasks.start_task(exchange.send_updates())

    async def disconnect_all(self):
        await self.tasks.close()
        self.tasks = BackgroundTasks()


@pytest.fixture
async def network(tmp_path, monkeypatch):
    network = StatusNetwork(tmp_path)
    fake_time = SimpleNamespace(
        CLOCK_BOOTTIME=time.CLOCK_BOOTTIME, clock_gettime=lambda _: network.uptime_seconds
    )
    monkeypatch.setattr(status_records, "time", fake_time)
    monkeypatch.setattr(status_records, "_BOOT_ID_PATH", tmp_path / "boot_id")
    (tmp_path / "boot_id").write_text("first")
    yield network
    await network.tasks.close()


async def wait_for_condition(condition):
    async def poll_condition():
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)

    await await_with_timeout(poll_condition(), 30)


async def get_report(registry, name):
    return next(x for x in await build_fleet_reports(registry) if x["name"] == name)


async def test_each_record_reaches_each_node_of_a_mesh_once(network):
    registries = [network.add_registry(f"node{index}") for index in range(6)]
    for index, registry in enumerate(registries):
        for peer in registries[:index]:
            network.connect_registries(registry, peer)
    await wait_for_condition(lambda: all(len(x.records) == 6 for x in registries))
    assert network.sent_types.count("status") == 6 * 5


async def test_flapping_status_is_signed_once_a_minute_and_drift_is_not_signed(network):
    registry, counters = network.add_registry("board"), set()

    async def count_signings(temperatures):
        counters.clear()
        for temperature in temperatures:
            network.uptime_seconds += 5
            network.statuses["board"] = PublicStatus(name="board", temperature=temperature)
            await registry.refresh_own_record()
            counters.add(registry.records[registry.node_id].content.counter)
        return len(counters)

    assert await count_signings([50, 52] * 100) == 2  # in 1,000 s
    assert 20 <= await count_signings([40, 60, 80] * 80) <= 32  # in 20 minutes


async def test_age_is_a_minimum_after_a_reboot_until_a_peer_knows_it(network):
    dead, witness, laptop = map(network.add_registry, ("dead", "witness", "laptop"))
    network.connect_registries(dead, witness)
    network.connect_registries(witness, laptop)
    await wait_for_condition(lambda: len(laptop.records) == 3)
    network.uptime_seconds += 100
    await network.disconnect_all()
    network.uptime_seconds += 50
    run_task = asyncio.create_task(laptop.run())
    await asyncio.sleep(0)
    await cancel_tasks([run_task])  # saves the records

    network.uptime_seconds += 5000
    report = await get_report(network.add_registry("laptop"), "dead")
    assert (report["status_age_seconds"], report["are_ages_minimum"]) == (5150, False)
    (network.root / "boot_id").write_text("second")
    laptop = network.add_registry("laptop")
    report = await get_report(laptop, "dead")
    assert (report["status_age_seconds"], report["are_ages_minimum"]) == (150, True)
    network.connect_registries(witness, laptop)
    await wait_for_condition(lambda: laptop.offering_peer_ids)
    report = await get_report(laptop, "dead")
    assert (report["last_contact_seconds"], report["are_ages_minimum"]) == (5050, False)


async def test_record_is_not_relayed_to_a_node_that_its_origin_blocks(network):
    relay, blocked = network.add_registry("relay"), network.add_registry("blocked")
    origin = network.add_registry("origin", (blocked.node_id,))
    network.connect_registries(origin, relay)
    await wait_for_condition(lambda: len(relay.records) == 2)
    network.connect_registries(relay, blocked)
    await wait_for_condition(lambda: relay.node_id in blocked.records)
    await asyncio.sleep(0.05)
    assert origin.node_id not in blocked.records


async def test_invalid_records_are_dropped_and_a_neighbours_never_replaces_a_nodes_own(network):
    receiver, member, subject = map(network.add_registry, ("receiver", "member", "subject"))
    outsider = network.add_registry("outsider", fleet=FleetIdentity.generate_random())
    channel = SimpleNamespace(peer_id=member.node_id)
    exchange = status_exchange.StatusExchange(receiver, SimpleNamespace(channel=channel))

    async def send_record(signer, origin, node, counter, name):
        content = StatusDocument.model_construct(
            origin=origin.node_id,
            node=node.node_id,
            counter=counter,
            status=PublicStatus(name=name),
        )
        document = await signer.membership.sign_document(content)
        await exchange.receive_message(StatusReply(document=document, age=StatusAge(0, 0, False)))
        return [record.content.status.name for record in receiver.records.values()]

    assert await send_record(outsider, outsider, outsider, MIN_SELF_SIGNED_COUNTER, "a") == []
    assert await send_record(member, subject, subject, MIN_SELF_SIGNED_COUNTER, "b") == []
    assert await send_record(member, member, subject, MIN_SELF_SIGNED_COUNTER, "c") == []
    assert await send_record(member, member, subject, 1, "d") == ["d"]
    assert await send_record(subject, subject, subject, MIN_SELF_SIGNED_COUNTER, "e") == ["e"]
    assert await send_record(member, member, subject, 2, "f") == ["e"]
