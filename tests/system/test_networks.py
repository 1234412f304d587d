"""Real daemons on networks that change, each in its own network namespace."""

import signal
from functools import partial

import pytest

from tests.system.driver import get_model_labels, start_node, wait_until
from tests.system.host_services import start_avahi
from tests.system.namespaces import NetworkBridge, describe_missing_prerequisites


def skip_without_programs(*programs):
    reason = describe_missing_prerequisites(*programs)
    return pytest.mark.skipif(bool(reason), reason=reason)


pytestmark = skip_without_programs()


def start_idle_node(fleet, host, **other_settings):
    """Start a node on all interfaces, which is safe because its namespace is isolated."""
    settings = {"network.interfaces": [], "network.bluetooth": "off", "learning.enabled": False}
    daemon = fleet.add_node({**settings, **other_settings})
    daemon.start(*host.wrapper)
    return daemon


def list_peers(daemon):
    return daemon.client.peers() if daemon.get_status() else []


def list_peer_addresses(daemon):
    return [peer["address"] for peer in list_peers(daemon)]


def has_resolved_service(avahi, fields):
    return any(all(field in line for field in fields) for line in avahi.list_resolved_services())


def test_peers_connect_over_a_late_ipv6_link_and_follow_address_changes(fleet):
    with NetworkBridge(2, assign_ipv4=False) as (host_a, host_b):
        host_b.run_ip_commands("link set eth0 down")
        node_a = start_idle_node(fleet, host_a)
        node_b = start_idle_node(fleet, host_b, **{"network.interfaces": ["eth0"]})
        wait_until(lambda: "no address on eth0" in str(node_b.get_status()))
        assert list_peers(node_a) == []

        host_b.run_ip_commands("link set eth0 up")
        wait_until(lambda: [peer["via"] for peer in list_peers(node_a)] == [["mdns"]])
        assert list_peer_addresses(node_a)[0].startswith("[fe80:")
        assert "%eth0]:" in wait_until(lambda: list_peer_addresses(node_b))[0]
        assert node_b.get_status()["notices"] == []

        host_a.run_ip_commands(f"address add {host_a.address}/24 dev eth0")
        host_b.run_ip_commands(f"address add {host_b.address}/24 dev eth0")
        host_b.run("sysctl", "-w", "net.ipv6.conf.eth0.disable_ipv6=1")
        wait_until(
            lambda: (
                list_peer_addresses(node_a) == [f"{host_b.address}:{node_b.get_status()['port']}"]
            )
        )

        host_b.run_ip_commands("address flush dev eth0", "address add 10.76.0.99/24 dev eth0")
        wait_until(
            lambda: list_peer_addresses(node_a) == [f"10.76.0.99:{node_b.get_status()['port']}"]
        )
        wait_until(lambda: len(host_b.list_tcp_connections()) == 1)


def test_multihomed_node_ignores_a_docker_address_that_every_host_has(fleet):
    with NetworkBridge(3) as (left, middle, right):
        right.run_ip_commands("link delete eth0")
        middle.run_ip_commands(
            f"link add eth1 up type veth peer name eth1 netns {right.pid}",
            "address add 10.77.0.2/24 dev eth1",
        )
        right.run_ip_commands("link set eth1 up", "address add 10.77.0.3/24 dev eth1")
        for host in (left, middle, right):
            host.run_ip_commands(
                "link add docker0 up type veth peer name inner",
                "link set inner up",
                "address add 10.17.0.1/16 dev docker0",
            )
        nodes = [
            start_idle_node(fleet, host, **{"network.port": 4765}) for host in (left, middle, right)
        ]
        expected_names = [["node2"], ["node1", "node3"], ["node2"]]
        wait_until(
            lambda: (
                [[peer["name"] for peer in list_peers(node)] for node in nodes] == expected_names
            )
        )
        assert "10.17.0.1" not in str([list_peer_addresses(node) for node in nodes])


@skip_without_programs("nft")
def test_beacons_find_peers_when_multicast_is_dropped(fleet):
    with NetworkBridge(2) as (host_a, host_b):
        for host in (host_a, host_b):
            host.run(
                "nft",
                "add table inet test; add chain inet test in { type filter hook input priority 0; }"
                "; add rule inet test in meta pkttype multicast drop",
            )
        neighbour = start_node(
            fleet, ["trouser", "coat"], start=False, network__interfaces=["eth0"]
        )
        learner = start_node(
            fleet, learning_enabled=True, start=False, network__interfaces=["eth0"]
        )
        neighbour.start(*host_a.wrapper)
        learner.start(*host_b.wrapper)
        wait_until(lambda: get_model_labels(learner) == {"trouser", "coat"})
        assert [peer["via"] for peer in list_peers(learner)] == [["beacon"]]


@skip_without_programs("avahi-daemon", "dbus-daemon")
def test_avahi_on_the_same_host_resolves_nodes_without_a_name_conflict(fleet):
    with NetworkBridge(2) as (host_a, host_b), start_avahi(host_a) as avahi:
        nodes = [start_idle_node(fleet, host) for host in (host_a, host_b)]
        for node, host in zip(nodes, (host_a, host_b), strict=True):
            wait_until(lambda node=node: [peer["via"] for peer in list_peers(node)] == [["mdns"]])
            status = node.get_status()  # after the wait, since the port is 0 until it listens
            fields = f";{host.address};{status['port']};", f'"id={status["id"]}"'
            wait_until(partial(has_resolved_service, avahi, fields))
        assert "conflict" not in avahi.read_log().lower()
        nodes[1].stop(signal.SIGKILL)
        wait_until(lambda: list_peers(nodes[0]) == [])
