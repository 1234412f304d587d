"""Real transports on loopback, with idle clients, forged adverts and wrong addresses."""

import asyncio
import socket
from contextlib import AsyncExitStack

import pytest

from opl.daemon.network.interfaces import InterfaceAddress
from opl.daemon.network.listener import ListenError
from opl.daemon.network.membership import FleetMembership
from opl.daemon.network.peer_candidates import DiscoveredEndpoint
from opl.daemon.network.peer_connector import (
    MAX_CANDIDATES,
    MAX_OTHER_FLEET_CANDIDATES,
    PeerConnector,
)
from opl.daemon.network.peer_registry import PeerRegistry
from opl.daemon.network.presence import PresenceService
from opl.daemon.network.status_registry import FleetStatusRegistry
from opl.daemon.network.transport import MAX_PENDING_HANDSHAKES, PRESENCE_PATH, PeerTransport
from opl.daemon.runtime.concurrency import ChangeNotifier, await_with_timeout, cancel_tasks
from opl.protocol.advert import MdnsAdvert
from opl.protocol.fleet_status import PublicStatus
from opl.protocol.identity import FleetIdentity
from opl.protocol.messages import NodeProfile
from tests.system.driver import wait_until
from tests.system.protocol_client import create_credentials

FLEET = FleetIdentity(bytes(range(32)))
HOST = "127.0.0.1"
UNKNOWN_NODE_ID = "a" * 24


class LoopbackNode:
    """A node's transport, presence service and peer connector, without discovery."""

    def __init__(self):
        credentials = create_credentials(FLEET)
        profile = NodeProfile(name="node", run="run")
        self.id = credentials.id
        self.accepted_count = 0
        self.transport = PeerTransport(credentials)
        self.registry = PeerRegistry(credentials, self.transport, lambda _: None)
        membership = FleetMembership(credentials)
        status = PublicStatus(name="node")
        self.presence = PresenceService(
            self.transport,
            self.registry,
            lambda: profile,
            lambda: None,
            (),
            ChangeNotifier(),
            membership,
            FleetStatusRegistry(credentials, membership, self.registry, (), lambda: status),
        )
        self.connector = PeerConnector(self.presence, self.registry)
        self.connector.set_local_addresses({InterfaceAddress(HOST, "lo")})

    async def start_listening(self, stack):
        await stack.enter_async_context(self.transport)
        self.transport.set_handlers({PRESENCE_PATH: self._accept_connection})
        await self.transport.bind_hosts({HOST}, 0)
        stack.push_async_callback(cancel_tasks, [asyncio.create_task(self.presence.run())])
        stack.push_async_callback(self.connector.close)

    def build_endpoint(self, source, peer_id=None):
        return DiscoveredEndpoint(source, (HOST,), self.transport.port, peer_id)

    async def _accept_connection(self, channel):
        self.accepted_count += 1
        await self.presence.accept_connection(channel)


@pytest.fixture
async def nodes():
    async with AsyncExitStack() as stack:
        nodes = LoopbackNode(), LoopbackNode()
        for node in nodes:
            await node.start_listening(stack)
        yield nodes


async def wait_in_thread(condition):
    await asyncio.to_thread(wait_until, condition)


async def connect_nodes(client, server):
    client.connector.update_candidate("server", server.build_endpoint("static"))
    await wait_in_thread(lambda: server.id in client.registry.peers)


async def test_oldest_idle_connections_are_dropped_for_a_member(nodes):
    client, server = nodes
    idle_streams = [
        await asyncio.open_connection(HOST, server.transport.port)
        for _ in range(MAX_PENDING_HANDSHAKES + 5)
    ]
    readers, writers = zip(*idle_streams, strict=True)
    await connect_nodes(client, server)
    await wait_in_thread(lambda: all(reader.at_eof() for reader in readers[:6]))
    assert not readers[-1].at_eof()
    for writer in writers:
        writer.close()


async def test_forged_adverts_do_not_displace_other_sources(nodes):
    client, server = nodes
    for fleet_tag in ("0" * 16, FLEET.tag):
        advert = MdnsAdvert(
            id=UNKNOWN_NODE_ID, fleet=fleet_tag, counter=0, kind="", accepting=True, sketch=b""
        )
        endpoint = DiscoveredEndpoint("mdns", (), 1, UNKNOWN_NODE_ID, advert)
        for index in range(MAX_CANDIDATES + 10):
            client.connector.update_candidate(f"{fleet_tag} {index}", endpoint)
    assert len(client.registry.candidates) == MAX_CANDIDATES + MAX_OTHER_FLEET_CANDIDATES
    await connect_nodes(client, server)


async def test_reconnection_ends_when_another_node_has_the_address(nodes):
    client, server = nodes
    client.connector.update_candidate("lost", server.build_endpoint("incoming", UNKNOWN_NODE_ID))
    candidate = client.registry.candidates["lost"]
    await wait_in_thread(lambda: "lost" not in client.registry.candidates)
    assert server.accepted_count == 1
    assert candidate.last_error == (
        f"node {server.id} answers at {HOST}:{server.transport.port}, expected {UNKNOWN_NODE_ID}"
    )


async def test_candidate_whose_id_changes_during_another_handshake_is_withdrawn(nodes):
    client, server = nodes
    client.connector.update_candidate("beacon", server.build_endpoint("beacon", server.id))
    for peer_id in (server.id, UNKNOWN_NODE_ID):
        client.connector.update_candidate("advert", server.build_endpoint("mdns", peer_id))
    candidate = client.registry.candidates["advert"]
    await wait_in_thread(lambda: "advert" not in client.registry.candidates)
    assert candidate.last_error.endswith(f"expected {UNKNOWN_NODE_ID}")
    assert server.id in client.registry.peers


async def test_port_in_use_on_one_host_does_not_prevent_binding_another(nodes):
    client, server = nodes
    port = server.transport.port
    with (
        socket.create_server(("127.0.0.2", port)),
        pytest.raises(ListenError, match=rf"port {port} of 127.0.0.2 \(EADDRINUSE\)"),
    ):
        await server.transport.bind_hosts({"127.0.0.2", "127.0.0.3"}, 0)
    client.connector.update_candidate("server", DiscoveredEndpoint("static", ("127.0.0.3",), port))
    await wait_in_thread(lambda: client.registry.peers)
    assert client.registry.peers[server.id].address == f"127.0.0.3:{port}"


async def test_timeout_keeps_a_cancellation_that_arrives_with_the_result():
    result = asyncio.get_running_loop().create_future()
    waiter = asyncio.create_task(await_with_timeout(result, 60))
    await asyncio.sleep(0)
    result.set_result(1)
    waiter.cancel()
    with pytest.raises(asyncio.CancelledError):
        await waiter
    with pytest.raises(TimeoutError):
        await await_with_timeout(asyncio.Event().wait(), 0)
